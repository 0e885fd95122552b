"""Faults, run on syncpool and on its peers. docs/drills.rst has the method."""
