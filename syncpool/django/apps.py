"""Lets ``"syncpool.django"`` be an installed app, which sets up its check and deadline at the start."""

from __future__ import annotations

from importlib import import_module

from django.apps import AppConfig


class SyncpoolConfig(AppConfig):
    name = "syncpool.django"
    label = "syncpool"

    def ready(self) -> None:
        import_module(f"{self.name}.base")
