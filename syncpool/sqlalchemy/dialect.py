"""The dialect behind ``postgresql+syncpool://``, which is psycopg's with our pool in place of QueuePool."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from psycopg.adapt import PyFormat
from psycopg.pq import Format
from psycopg.types.hstore import register_hstore
from psycopg.types.json import Json, Jsonb
from sqlalchemy import URL, Engine, NullPool, QueuePool, exc
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from .._session.connection import checkout_of, loan_of
from . import sessions, shared
from .lender import Connection, Lender, is_on_psycopg, own_lender, split_options
from .pool import Pool


class Dialect(PGDialect_psycopg):
    supports_statement_cache = True
    _shared: shared.SharedLender | None = None

    @classmethod
    def import_dbapi(cls) -> Any:
        return super().import_dbapi()  # type: ignore[no-untyped-call]

    @classmethod
    def get_async_dialect_cls(cls, url: URL) -> Any:
        raise exc.ArgumentError("syncpool is synchronous: for an async engine, use postgresql+psycopg://")

    def create_connect_args(self, url: URL) -> Any:
        return super().create_connect_args(split_options(url)[0])  # type: ignore[no-untyped-call]

    @classmethod
    def engine_created(cls, engine: Engine) -> None:
        """Replace the pool that SQLAlchemy has made from the engine's options, and which is still empty."""
        dialect, usual = engine.dialect, engine.pool
        assert isinstance(dialect, Dialect)
        if type(usual) not in (QueuePool, NullPool, Pool):
            raise exc.ArgumentError(
                f"postgresql+syncpool has a pool of its own, and can't use a {type(usual).__name__}. Leave "
                "poolclass out, or use postgresql+psycopg://"
            )
        engine.pool = pool = usual if isinstance(usual, Pool) else Pool(usual, dialect._lender(engine))
        if isinstance(lender := pool.lender, shared.SharedLender):
            dialect._shared = lender
            lender.add_engine(engine)

    def _lender(self, engine: Engine) -> Lender:
        usual: Any = engine.pool
        arguments = None
        # SQLAlchemy shows connect_args only to its own creator, which passes them to `connect`.
        if getattr(usual._creator, "__module__", None) == "sqlalchemy.engine.create":
            vars(self).update(_has_events=False, connect=lambda *args, **kwargs: (args, kwargs))
            arguments = usual._creator()
            del self._has_events, self.connect
        marked = arguments and arguments[1].pop(shared.MARK, None)
        if not (marked or shared.KEY in engine.url.query):
            return own_lender(engine.url, usual, self, arguments)
        is_plain = arguments is not None and arguments[1] == self.create_connect_args(engine.url)[1]
        is_plain &= is_on_psycopg(self)
        if isinstance(usual, QueuePool):
            is_plain &= (usual.size(), usual._max_overflow, usual.timeout()) == (5, 10, 30)
        return shared.shared_lender(
            engine.url, marked, is_plain and usual._recycle < 0 and not usual._pre_ping
        )

    def set_engine_execution_options(self, engine: Engine, opts: Mapping[str, Any]) -> None:
        super().set_engine_execution_options(engine, opts)
        if self._shared is not None:  # this is a copy of the engine, with a URL of its own
            self._shared.add_engine(engine)

    def add_adapters(self, conn: Connection) -> None:
        """Add the adapters that the engine's options call for to those that the pool has registered."""
        context: Any = self._psycopg_adapters_map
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

    def add_hstore(self, conn: Connection) -> None:
        """Register hstore if the engine's first connect has found it, which may be after this one's login."""
        context: Any = self._psycopg_adapters_map
        if (hstore := context.types.get("hstore")) and not conn.adapters.types.get("hstore"):
            register_hstore(hstore, conn)

    def do_commit(self, dbapi_connection: Any) -> None:
        if not sessions.end_with_reset(dbapi_connection, commit=True):
            dbapi_connection.commit()

    def do_rollback(self, dbapi_connection: Any) -> None:
        conn = getattr(dbapi_connection, "dbapi_connection", dbapi_connection)
        if loan_of(conn) is None:  # the loan has ended, or is the parent process's
            return
        sessions.spare_stream(conn)
        if not sessions.end_with_reset(dbapi_connection, commit=False):
            super().do_rollback(dbapi_connection)  # type: ignore[no-untyped-call]

    def is_disconnect(self, e: Any, connection: Any, cursor: Any) -> bool:
        if connection is not None and checkout_of(connection):  # `closed` is true after `end_with_reset` too
            return isinstance(e, self.loaded_dbapi.Error) and bool(connection.broken)
        return bool(super().is_disconnect(e, connection, cursor))  # type: ignore[no-untyped-call]
