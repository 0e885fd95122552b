"""Whole exchanges of one round trip: `query()` with its commit and reset, and a bare question."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import psycopg
from psycopg.abc import Params
from psycopg.pq.abc import PGresult

from .._config.options import Options
from .._runtime.deadlines import current_limit
from . import protocol


def run_query(conn: Any, query: Any, params: Params | None, options: Options) -> list[Any]:
    """Run a statement and return its rows. The caller then ends the loan, and commits unless this raises."""
    loan, cursor = conn._loan, conn.cursor()
    if options.reset_session and not loan.is_sandbox:
        loan.final = query
    # `configure` may have chosen an isolation level or read-only mode, which only a BEGIN carries.
    if conn._autocommit or conn._get_tx_start_command() == b"BEGIN":
        conn._autocommit = loan.is_alone = True
        # A tracer's `execute` may run more statements than this one. And a deadline's cancel could hit a
        # reset that is sent along, which would cost the connection.
        is_plain = _is_unobserved(type(cursor)) and not current_limit()
        loan.resets_along = is_plain and options.resets_inline
    try:
        cursor.execute(query, params)
    finally:
        loan.is_alone = loan.resets_along = False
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

    def exchange() -> protocol.Exchange[PGresult]:
        results = yield from protocol.exchange(conn.pgconn, sql)
        protocol.deliver_notifications(conn.pgconn)
        return results[-1]

    with conn.lock:
        return conn.wait(exchange())


def _is_unobserved(cursor_class: type) -> bool:
    """Return whether the class's `execute` is psycopg's own, which no subclass or tracer has replaced."""
    execute = getattr(cursor_class, "execute", None)
    return type(execute) is FunctionType and execute.__globals__.get("__name__") == "psycopg.cursor"
