"""Pools that pass as psycopg_pool's, for libraries that test for its class or catch its errors.

This module needs the ``compat`` extra. The pools behave as syncpool's own do::

    from syncpool.compat import ConnectionPool

    saver = PostgresSaver(ConnectionPool(url, kwargs={"autocommit": True}))
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from inspect import getattr_static, signature
from types import MappingProxyType
from typing import Any, ClassVar, NoReturn, cast

import psycopg

from . import ConnectionPool as PlainPool
from . import FailoverPool as PlainFailoverPool
from . import errors
from ._config.options import MAX_COUNT
from .pool import Conn

try:
    import psycopg_pool
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "syncpool.compat needs psycopg_pool: pip install 'syncpool[compat]'", name=error.name
    ) from error

__all__ = [
    "ConnectionPool",
    "ConnectionRejected",
    "FailoverPool",
    "NullConnectionPool",
    "PoolClosed",
    "PoolTimeout",
    "TooManyRequests",
]


class PoolTimeout(errors.PoolTimeout, psycopg_pool.PoolTimeout):
    """No connection could be lent in time. It is both libraries' ``PoolTimeout``."""


class PoolClosed(errors.PoolClosed, psycopg_pool.PoolClosed):
    """The pool is closed, or has not been opened. It is both libraries' ``PoolClosed``."""


class TooManyRequests(errors.TooManyRequests, psycopg_pool.TooManyRequests):
    """The pool is overloaded, and has turned the caller away. It is both libraries' ``TooManyRequests``."""


class ConnectionRejected(errors.ConnectionRejected, PoolTimeout):
    """The server refused the login. It is also a `PoolTimeout`, which is what psycopg_pool would raise."""


def _option(name: str) -> Any:
    """Return a property for an option that psycopg_pool has as an attribute."""
    default = signature(PlainPool).parameters[name].default

    def read(self: ConnectionPool[Any]) -> Any:
        return self._given.get(name, default)

    return property(read, doc=f"The ``{name}`` that the pool was made with. It can't be changed.")


class ConnectionPool(PlainPool[Conn], psycopg_pool.ConnectionPool[Conn]):  # type: ignore[misc, override]
    """A `syncpool.ConnectionPool` that is also an instance of ``psycopg_pool.ConnectionPool``.

    It raises this module's errors, which belong to both libraries. The defaults and the behaviour are
    syncpool's, and none of psycopg_pool's code runs.

    :param conninfo: A ``postgresql://`` URL or a ``key=value`` string, or a function that returns one.
    :param connection_class: A subclass of ``psycopg.Connection`` to connect with.
    :param options: The other options of `syncpool.ConnectionPool`.
    """

    _error_classes: ClassVar = {
        error.__base__: error for error in (PoolTimeout, PoolClosed, TooManyRequests, ConnectionRejected)
    }

    conninfo = _option("conninfo")
    connection_class = _option("connection_class")
    kwargs = _option("kwargs")
    max_idle = _option("max_idle")
    max_lifetime = _option("max_lifetime")
    max_waiting = _option("max_waiting")
    num_workers = _option("num_workers")
    reconnect_timeout = _option("reconnect_timeout")

    def __init__(
        self,
        conninfo: str | Callable[[], str] = "",
        *,
        connection_class: type[Conn] = cast("Any", psycopg.Connection),  # noqa: B008
        **options: Any,
    ) -> None:
        self._given = {**options, "conninfo": conninfo, "connection_class": connection_class}
        if isinstance(kwargs := options.get("kwargs"), Mapping):
            # The pool has its own copy, so a change to this one must not seem to work.
            self._given["kwargs"] = MappingProxyType(dict(kwargs))
        super().__init__(conninfo, connection_class=connection_class, **options)

    def __del__(self) -> None:
        """Keep psycopg_pool's finalizer from looking for its workers."""


class _Absent:
    """Hides a member of psycopg_pool's class, which would run on state that these pools don't have."""

    def __init__(self, name: str) -> None:
        self._member = name

    def __get__(self, pool: object, owner: type) -> NoReturn:
        raise AttributeError(f"{self._member!r} belongs to psycopg_pool's machinery, which syncpool lacks")


# Found by looking, so that what a later psycopg_pool adds is hidden too.
for _member in dir(psycopg_pool.NullConnectionPool):
    _theirs = getattr_static(psycopg_pool.ConnectionPool, _member, None)
    if not _member.startswith("_") and getattr_static(ConnectionPool, _member, None) is _theirs:
        setattr(ConnectionPool, _member, _Absent(_member))


class FailoverPool(PlainFailoverPool[Conn], ConnectionPool[Conn]):  # type: ignore[misc, override]
    """A `syncpool.FailoverPool` that passes as psycopg_pool's, as this module's `ConnectionPool` does.

    :param conninfo: The primary's DNS name, or a list of every member of the cluster, or a function that
        returns the present conninfo.
    :param check_interval: How often, in seconds, to check names and roles while the pool is in use.
    :param grace: How long, in seconds, loans on the old primary may go on before they are cut.
    :param connection_class: A subclass of ``psycopg.Connection`` to connect with.
    :param options: The other options of `syncpool.ConnectionPool`.
    """


class NullConnectionPool(ConnectionPool[Conn], psycopg_pool.NullConnectionPool[Conn]):  # type: ignore[misc, override]
    """A pool that keeps no connection: it connects for each loan, and closes the connection afterwards.

    If callers are waiting because of `max_size`, a returned connection is reset and goes to the first. It
    is an instance of ``psycopg_pool.NullConnectionPool``.

    :param conninfo: A ``postgresql://`` URL or a ``key=value`` string, or a function that returns one.
    :param min_size: It must be 0.
    :param max_size: The most connections at a time. ``None`` and 0 mean no limit.
    :param connection_class: A subclass of ``psycopg.Connection`` to connect with.
    :param options: The other options of `syncpool.ConnectionPool`.
    """

    _most_idle = 0

    def __init__(
        self,
        conninfo: str | Callable[[], str] = "",
        *,
        min_size: int = 0,
        max_size: int | None = None,
        connection_class: type[Conn] = cast("Any", psycopg.Connection),  # noqa: B008
        **options: Any,
    ) -> None:
        options |= _null_sizes(min_size, max_size)
        super().__init__(conninfo, connection_class=connection_class, **options)

    @property
    def max_size(self) -> int:
        """The most connections at a time, or 0 if there is no limit. `resize` changes it."""
        size = super().max_size
        return 0 if size == MAX_COUNT else size

    def resize(self, min_size: int, max_size: int | None = None) -> None:
        """Change the limit on connections.

        :param min_size: It must be 0.
        :param max_size: The most connections at a time. ``None`` and 0 mean no limit.
        """
        super().resize(**_null_sizes(min_size, max_size))

    def get_stats(self) -> dict[str, int]:
        """Return the main metrics under psycopg_pool's names. ``pool_max`` is 0 if there is no limit."""
        return super().get_stats() | {"pool_max": self.max_size}

    def pop_stats(self) -> dict[str, int]:
        """Return `get_stats`, and start its counters again."""
        return super().pop_stats() | {"pool_max": self.max_size}


def _null_sizes(min_size: int, max_size: int | None) -> dict[str, int]:
    """Return the sizes for the underlying pool, in which `MAX_COUNT` stands for no limit."""
    if min_size != 0:
        raise ValueError("min_size must be 0, since a null pool keeps no connection: use ConnectionPool")
    return {"min_size": 0, "max_size": MAX_COUNT if max_size is None or max_size == 0 else max_size}
