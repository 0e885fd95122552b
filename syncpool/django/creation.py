"""Keeps pools off the real database during tests, and off a test database that is copied or dropped."""

from __future__ import annotations

from typing import Any

from django.db import connections
from django.db.backends.postgresql import creation

from . import pools


class DatabaseCreation(creation.DatabaseCreation):
    def create_test_db(self, *args: Any, **kwargs: Any) -> str:
        real = self.connection.settings_dict["NAME"]
        _leave(real)  # it may be the template
        name = super().create_test_db(*args, **kwargs)
        if name != real:
            pools.close_database(real)  # another thread may have borrowed before the name changed
        return name

    def set_as_test_mirror(self, primary_settings_dict: dict[str, Any]) -> None:
        real = self.connection.settings_dict["NAME"]
        super().set_as_test_mirror(primary_settings_dict)
        if real != primary_settings_dict["NAME"]:
            self.connection.close()  # Django leaves it open
            pools.close_database(real)

    def _clone_test_db(self, *args: Any, **kwargs: Any) -> None:
        _leave(self.connection.settings_dict["NAME"])
        super()._clone_test_db(*args, **kwargs)  # type: ignore[misc]

    def _destroy_test_db(self, test_database_name: str, verbosity: int) -> None:
        _leave(test_database_name)
        super()._destroy_test_db(test_database_name, verbosity)  # type: ignore[misc]


def _leave(database: str) -> None:
    """End this process's pooled sessions on a database, under whichever alias."""
    for wrapper in connections.all(initialized_only=True):
        ours = isinstance(wrapper.creation, DatabaseCreation)
        if ours and wrapper.settings_dict["NAME"] == database and not wrapper.in_atomic_block:
            wrapper.close()
    pools.close_database(database)
