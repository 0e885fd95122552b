"""SQLAlchemy engines whose connections are loans from a pool. See docs/sqlalchemy.rst."""

from __future__ import annotations

from typing import Any

from .. import ConnectionPool, Router
from .._config.text import equivalent_option

try:
    import sqlalchemy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "syncpool.sqlalchemy needs SQLAlchemy 2.0 or later: pip install 'syncpool[sqlalchemy]'",
        name=error.name,
    ) from error

from .retry import run
from .shared import SharedLender

__all__ = ["create_engine", "engine_options", "run"]


def create_engine(
    pool: ConnectionPool[Any] | Router[Any], *, replica: bool = False, **options: Any
) -> sqlalchemy.Engine:
    """Return an engine that borrows from a pool which you have made, and which others may use too.

    An engine with a pool of its own needs only a URL that starts with ``postgresql+syncpool://``.

    :param pool: A `ConnectionPool`, `FailoverPool` or `Router`, without ``close_returns``.
    :param replica: Read from a router's replicas, as `Router.replica` does.
    :param options: Those of `sqlalchemy.create_engine`, such as ``echo`` and ``isolation_level``.
    :raises TypeError: An option is about connecting or pooling. The message names the pool's own.
    """
    return sqlalchemy.create_engine(**engine_options(pool, replica=replica, **options))


def engine_options(
    pool: ConnectionPool[Any] | Router[Any], *, replica: bool = False, **options: Any
) -> dict[str, Any]:
    """Return the arguments of `create_engine`'s engine, for a library that makes the engine itself.

    Pass the dict on whole, as in Flask-SQLAlchemy's ``SQLALCHEMY_ENGINE_OPTIONS``, and set no other URL.

    :param pool: The pool to borrow from, as for `create_engine`.
    :param replica: Read from a router's replicas.
    :param options: Options of `sqlalchemy.create_engine`, as for `create_engine`.
    """
    for name in options:
        if ours := equivalent_option(name):
            raise TypeError(f"the engine takes no {name!r}: set {ours!r} on the pool instead")
        if name in ("poolclass", "pool_use_lifo"):
            raise TypeError(f"the engine takes no {name!r}: it borrows from the pool that it is given")
    return {**options, **SharedLender(pool, replica).engine_arguments()}


# The entry point does this too, but a frozen application may have none.
sqlalchemy.dialects.registry.register("postgresql.syncpool", f"{__name__}.dialect", "Dialect")
