"""The database router for read replicas. See docs/django.rst."""

from __future__ import annotations

from typing import Any, cast

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import Model
from django.utils.deprecation import MiddlewareMixin

from . import replicas, requests
from .base import DatabaseWrapper

__all__ = ["ReadYourWritesMiddleware", "ReplicaRouter"]


class ReplicaRouter:
    """Sends the ORM's reads to the alias with ``REPLICA_OF``. List it in ``DATABASE_ROUTERS``.

    Reads stay on the primary outside a request, inside ``atomic()``, and for as long as the thread holds the
    primary's connection. A user reads their own writes, in the same request and in later ones.
    """

    def __init__(self) -> None:
        entries = connections.settings.items()
        self._primaries = {alias: entry["REPLICA_OF"] for alias, entry in entries if entry.get("REPLICA_OF")}
        if not self._primaries:
            raise ImproperlyConfigured(
                "ReplicaRouter needs an entry in DATABASES such as "
                "'replica': {'ENGINE': 'django.db.backends.postgresql', 'REPLICA_OF': 'default'}"
            )
        self._replicas = {_wrapper(alias)._replica_of: alias for alias in reversed(self._primaries)}

    def db_for_read(self, model: type[Model], **hints: Any) -> str | None:
        """Return the replica alias, or the primary's if a replica can't serve this thread now."""
        home = self._home(hints.get("instance"))
        if home not in self._replicas:
            return None
        if requests.current_request() is None:  # a job can't know which writes it was sent to look at
            return home
        primary, replica = _wrapper(home), _wrapper(self._replicas[home])
        # With both in hand, threads whose reads fall back could fill the pool and wait for each other.
        if primary.connection is not None or primary.in_atomic_block:
            return home
        if replicas.is_under_test(primary.settings_dict) or (replica._is_behind() and replica._is_busy()):
            return home
        return replica.alias

    def db_for_write(self, model: type[Model], **hints: Any) -> str | None:
        """Return the primary's alias for an object that was read from a replica."""
        instance = hints.get("instance")
        return None if instance is None else self._primaries.get(instance._state.db)

    def allow_relation(self, obj1: Model, obj2: Model, **hints: Any) -> bool | None:
        """Allow a relation between objects that come from one primary or its replicas."""
        home = self._home(obj1)
        return True if home in self._replicas and home == self._home(obj2) else None

    def allow_migrate(self, db: str, app_label: str, **hints: Any) -> bool | None:
        """Refuse to migrate a replica alias."""
        return False if db in self._primaries else None

    def _home(self, instance: Model | None) -> str:
        alias = (None if instance is None else instance._state.db) or DEFAULT_DB_ALIAS
        return str(self._primaries.get(alias, alias))


class ReadYourWritesMiddleware(MiddlewareMixin):
    """Does nothing, since the engine sets the cookie by itself. Remove it from ``MIDDLEWARE``."""


def _wrapper(alias: str) -> DatabaseWrapper:
    wrapper = cast("object", connections[alias])
    if not isinstance(wrapper, DatabaseWrapper):
        raise ImproperlyConfigured(f"DATABASES[{alias!r}]: replicas need 'syncpool.django' in INSTALLED_APPS")
    return wrapper
