"""Whole exchanges of one round trip: `query()` with its commit and reset, and a bare question."""

from __future__ import annotations

from functools import lru_cache
from types import FunctionType
from typing import Any

import psycopg
from psycopg.abc import Params, PQGen
from psycopg.pq.abc import PGresult

from . import protocol, tracers
from .connection import PooledConnection
from .cursor import run_alone


def run_statement(conn: PooledConnection, query: Any, params: Params | None, resets: bool) -> list[Any]:
    """Run a statement and return its rows. The caller then ends the loan, and commits unless this raises.

    With `resets`, the session's reset is sent along where it can be, and its answer is left pending.
    """
    cursor = conn.cursor()
    if conn._autocommit or conn._get_tx_start_command() == b"BEGIN":
        conn._autocommit = True
        if _is_unobserved(type(cursor)):
            conn.wait(run_alone(cursor, query, params, resets=resets))
        else:
            # Its `execute` may run more statements than this one, so the reset waits for the loan's end.
            inner: Any = tracers.unwrap(cursor)
            inner.__class__ = _pipelining(inner.__class__)
            cursor.execute(query, params)
    else:  # `configure` chose an isolation level or read-only mode, which only a BEGIN carries
        cursor.execute(query, params)
    result = cursor.pgresult
    try:
        return cursor.fetchall() if result is not None and result.status == protocol.TUPLES_OK else []
    except Exception as error:
        if not conn.autocommit:
            raise
        raise psycopg.DataError(
            f"the statement was committed, but its rows can't be loaded: {error}"
        ) from error


def ask(conn: psycopg.Connection[Any], sql: bytes) -> PGresult:
    """Make one round trip on any connection, without starting a transaction."""

    def exchange() -> PQGen[PGresult]:
        results = yield from protocol.exchange(conn.pgconn, sql)
        protocol.deliver_notifications(conn.pgconn)
        return results[-1]

    with conn.lock:
        return conn.wait(exchange())


def _is_unobserved(cursor_class: type) -> bool:
    """Return whether the class's `execute` is psycopg's own, which no subclass or tracer has replaced."""
    execute = getattr(cursor_class, "execute", None)
    return type(execute) is FunctionType and execute.__globals__.get("__name__") == "psycopg.cursor"


@lru_cache(maxsize=256)  # OpenTelemetry makes a class for each connection
def _pipelining(base: Any) -> Any:
    """Return a subclass of a cursor class whose `execute` sends a statement as `query()` does."""

    def _execute_gen(self: Any, query: Any, params: Any = None, **options: Any) -> Any:
        conn = self.connection
        if conn._session is None or conn._pipeline or conn._num_transactions:
            return base._execute_gen(self, query, params, **options)
        return run_alone(self, query, params, **options)

    members = {"__slots__": (), "__module__": base.__module__, "_execute_gen": _execute_gen}
    return type(base.__name__, (base,), members)
