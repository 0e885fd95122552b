"""`query()`: a statement with its commit and the reset, in one round trip."""

from __future__ import annotations

from typing import Any

from psycopg.abc import Params

from .._config.options import Options
from .._runtime.deadlines import current_limit
from .connection import PooledConnection
from .query import run_statement
from .release import resets_inline
from .session import lent_session


def run_query(conn: PooledConnection, query: Any, params: Params | None, options: Options) -> list[Any]:
    """Run a statement and return its rows. The caller then ends the loan, and commits unless this raises."""
    session = lent_session(conn)
    if options.reset_session and not session.is_sandbox:
        session.statements.end_with(query)
    # A deadline's cancel could hit a reset that is sent along, which would cost the connection.
    return run_statement(conn, query, params, resets_inline(session, options) and not current_limit())
