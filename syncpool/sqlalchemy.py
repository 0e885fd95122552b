"""An SQLAlchemy engine whose connections are loans from a pool. See docs/sqlalchemy.rst."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Mapping
from typing import Any, cast
from weakref import WeakKeyDictionary

import psycopg
from psycopg.adapt import AdaptersMap, PyFormat
from psycopg.pq import Format
from psycopg.rows import tuple_row
from psycopg.types import TypeInfo
from psycopg.types.hstore import register_hstore
from psycopg.types.json import Json, Jsonb

from . import ConnectionPool
from ._core.scoping import ORM_LABEL
from ._web import sessions
from ._web.options import equivalent_option
from .events import logger

try:
    import sqlalchemy
    from sqlalchemy.dialects import registry
    from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "syncpool.sqlalchemy needs SQLAlchemy 2.0 or later: pip install 'syncpool[sqlalchemy]'",
        name=error.name,
    ) from error

__all__ = ["create_engine", "engine_options"]

#: If another URL replaces ours, as SQLALCHEMY_DATABASE_URI does, the driver's error shows this name.
_POOL_ARGUMENT = "to_use_syncpool_leave_the_engine_url_unset"
#: The pool to return each borrowed connection to. One that is missing here is closed instead.
_pools: WeakKeyDictionary[psycopg.Connection[Any], ConnectionPool[Any]] = WeakKeyDictionary()


def create_engine(pool: ConnectionPool[Any], **options: Any) -> sqlalchemy.Engine:
    """Return an engine that borrows each connection from `pool`, and keeps none of its own.

    The pool's errors arrive as `sqlalchemy.exc.OperationalError`, with the original in ``orig``.

    :param pool: A `ConnectionPool` or `FailoverPool` without ``close_returns``. Others may use it too.
    :param options: Those of `sqlalchemy.create_engine`, such as ``echo`` and ``isolation_level``.
    :raises TypeError: An option is about connecting or pooling. The message names the pool's own.
    """
    return sqlalchemy.create_engine(**engine_options(pool, **options))


def engine_options(pool: ConnectionPool[Any], **options: Any) -> dict[str, Any]:
    """Return the arguments of `create_engine`'s engine, for a library that makes the engine itself.

    Pass the dict on whole, as in Flask-SQLAlchemy's ``SQLALCHEMY_ENGINE_OPTIONS``, and set no other URL.

    :param pool: The pool to borrow from, as for `create_engine`.
    :param options: Options of `sqlalchemy.create_engine`, as for `create_engine`.
    """
    if not isinstance(pool, ConnectionPool):
        raise TypeError(f"pool must be a syncpool.ConnectionPool, not a {type(pool).__name__}")
    if pool.close_returns:
        raise ValueError(
            "the pool has close_returns=True, so an invalidated connection would be lent again. "
            "Leave that option out: the engine returns its connections itself."
        )
    for name in options:
        if ours := equivalent_option(name):
            raise TypeError(f"the engine takes no {name!r}: set {ours!r} on the pool instead")
        if name in ("poolclass", "pool_use_lifo"):
            raise TypeError(f"the engine takes no {name!r}: it keeps no connections of its own")
    return {
        **options,
        "url": "postgresql+syncpool://",
        "connect_args": {_POOL_ARGUMENT: pool},
        "poolclass": sqlalchemy.NullPool,
        "pool_reset_on_return": None,  # the pool rolls back, in one message with its reset
    }


class _TypeWatch:
    """Warns, once for an engine, of a ``connect`` listener that registers types for every loan.

    Listing a connection's types is too slow for every loan, so only loans 2, 4, 8 and so on are looked at.
    That still finds a listener that is added late.
    """

    def __init__(self) -> None:
        self._loans = itertools.count(1)
        self._before: WeakKeyDictionary[psycopg.Connection[Any], set[TypeInfo]] = WeakKeyDictionary()
        self._warned = threading.Lock()  # taken by the thread that warns, and never released

    def before_listeners(self, conn: psycopg.Connection[Any]) -> None:
        number = next(self._loans)
        if number > 1 and number.bit_count() == 1:
            self._before[conn] = set(conn.adapters.types)

    def after_listeners(self, conn: psycopg.Connection[Any], record: object, proxy: object) -> None:
        if (before := self._before.pop(conn, None)) is None:
            return
        # SQLAlchemy registers hstore itself, on whichever loan is the first to reach its listener.
        added = {info.name for info in conn.adapters.types if info not in before} - {"hstore"}
        if added and self._warned.acquire(blocking=False):
            logger.warning(
                "an SQLAlchemy 'connect' listener registers the types %s. It runs for every loan, which "
                "costs queries and can leak memory. Register them in the pool's 'configure' instead, as in "
                "ConnectionPool(..., configure=register_vector)",
                sorted(added),
            )


class _Address:
    """Keeps the URL of an engine, and of its copies, on the server of the latest loan. Tracers read it.

    An ``engine_connect`` listener could do this, but any listener on an engine slows all its statements.
    """

    def __init__(self) -> None:
        self._engines: WeakKeyDictionary[sqlalchemy.Engine, None] = WeakKeyDictionary()
        self._last: object = None

    def add(self, engine: sqlalchemy.Engine) -> None:
        self._engines[engine] = None
        self._last = None  # so that the next loan fills in its URL

    def note(self, conn: psycopg.Connection[Any]) -> None:
        raw = conn.pgconn
        if (address := (raw.user, raw.host, raw.port, raw.db)) == self._last:
            return
        self._last, info = address, conn.info
        for reference in self._engines.keyrefs():  # a list, so other threads may add to the engines
            if (engine := reference()) is not None:
                engine.url = engine.url.set(
                    username=info.user, host=info.host, port=info.port, database=info.dbname
                )
        if self._last != address:  # another thread was at work too, and either may have written last
            self._last = None


class _Dialect(PGDialect_psycopg):
    """To connect is to borrow, to close is to return, and to terminate is to have the session replaced."""

    supports_statement_cache = True
    address: _Address
    type_watch: _TypeWatch

    def connect(self, *conninfo: Any, **arguments: Any) -> Any:
        pool, context = arguments.pop(_POOL_ARGUMENT), arguments.pop("context")
        if arguments or any(conninfo):
            raise TypeError(
                "this engine borrows from a syncpool pool, and would ignore its URL and connect arguments: "
                "give them to the pool instead"
            )
        if (kept := sessions.resume(pool)) is not None:
            _pools[kept] = pool
            return kept
        conn = pool.getconn(label=ORM_LABEL)
        try:
            _pools[conn] = pool
            sessions.watch(conn)
            # All that is set on `conn` ends with the loan, so the pool's other borrowers see none of it.
            conn.row_factory = tuple_row
            if issubclass(conn.cursor_factory, psycopg.RawCursor):
                conn.cursor_factory = psycopg.Cursor
            if conn.autocommit:  # or rollback() would undo nothing
                conn.autocommit = False
            self._copy_adapters(context, conn)
            self.address.note(conn)
            self.type_watch.before_listeners(conn)
        except BaseException:
            pool.putconn(conn)
            raise
        return conn

    def _copy_adapters(self, context: AdaptersMap, conn: psycopg.Connection[Any]) -> None:
        """Add the engine's adapters to those that the pool's `configure` has registered."""
        loaded = ["json", "jsonb"] if self._json_deserializer else []
        if getattr(self, "_native_inet_types", None) is False:  # early 2.0 releases lack the option
            loaded += ["inet", "cidr"]
        for name in loaded:
            oid = context.types[name].oid
            for format in Format:
                if loader := context.get_loader(oid, format):
                    conn.adapters.register_loader(oid, loader)
        if self._json_serializer:
            for cls in (Json, Jsonb):
                for style in (PyFormat.BINARY, PyFormat.TEXT):
                    conn.adapters.register_dumper(cls, context.get_dumper(cls, style))
        if hstore := context.types.get("hstore"):  # found at the engine's first connect
            register_hstore(hstore, conn)

    def do_rollback(self, dbapi_connection: Any) -> None:
        sessions.spare_stream(getattr(dbapi_connection, "dbapi_connection", dbapi_connection))
        dbapi_connection.rollback()

    def do_close(self, dbapi_connection: Any) -> None:
        if (pool := _pools.pop(dbapi_connection, None)) is not None:
            sessions.keep_or_return(pool, dbapi_connection)
        else:
            self.do_terminate(dbapi_connection)

    def do_terminate(self, dbapi_connection: Any) -> None:
        dbapi_connection.close()

    def set_engine_execution_options(self, engine: sqlalchemy.Engine, opts: Mapping[str, Any]) -> None:
        super().set_engine_execution_options(engine, opts)
        if hasattr(self, "address"):  # the first engine's own options come before `engine_created`
            self.address.add(engine)

    @classmethod
    def engine_created(cls, engine: sqlalchemy.Engine) -> None:
        dialect = cast(_Dialect, engine.dialect)
        dialect.address, dialect.type_watch = _Address(), _TypeWatch()
        dialect.address.add(engine)
        sqlalchemy.event.listen(engine, "soft_invalidate", _replace_on_return)
        sqlalchemy.event.listen(engine, "reset", _skip_restoring)
        sqlalchemy.event.listen(engine, "checkout", dialect.type_watch.after_listeners)


def _replace_on_return(conn: Any, record: object, error: object) -> None:
    _pools.pop(conn, None)


def _skip_restoring(conn: object, record: Any, state: object) -> None:
    """Stop SQLAlchemy from restoring the isolation level. The return does that, even in a transaction."""
    if record is not None:
        record.finalize_callback.clear()


registry.register("postgresql.syncpool", __name__, "_Dialect")
