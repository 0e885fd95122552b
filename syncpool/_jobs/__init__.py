"""Locks and listeners, each on a connection of its own."""
