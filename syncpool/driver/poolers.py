"""What changes behind PgBouncer and its like."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from psycopg.abc import PQGen

from ..errors import ConnectionRejected
from . import wire
from .session import Session

_OUTLIVES = re.compile(
    rb"(?:\A|;)\s*(?:set\s+(?!local\b|transaction\b|constraints\b)|listen\b|prepare\b|create\s+temp)"
    rb"|\bset_config\s*\(|\bpg_(?:try_)?advisory_lock",
    re.I,
)


def unannounced() -> ConnectionRejected:
    return ConnectionRejected(
        "a pooler such as PgBouncer is in the path, and resetting a session there could harm its other "
        "clients. Pass pooler='transaction' or pooler='session', to match its pool_mode."
    )


@contextmanager
def refusing_session_state(session: Session) -> Iterator[None]:
    """Keep `configure` inside transactions, and commit none that would change a shared session."""
    conn, pgconn = session.conn, session.pgconn
    exec_command = conn._exec_command
    transcript = session.statements.transcript = []

    def start_query() -> PQGen[None]:
        if pgconn.transaction_status == wire.IDLE:
            yield from exec_command(b"BEGIN")

    def checked_command(command: Any, *args: Any, **kwargs: Any) -> Any:
        if command == b"COMMIT" and any(map(_OUTLIVES.search, transcript)):
            raise ConnectionRejected(
                "configure changes the session, which with pooler='transaction' would reach other clients. "
                "Use `settings`, which apply to each transaction, or ALTER ROLE ... SET."
            )
        return exec_command(command, *args, **kwargs)

    vars(conn).update(_start_query=start_query, _exec_command=checked_command)
    try:
        yield
    finally:
        del vars(conn)["_start_query"], vars(conn)["_exec_command"]
        session.statements.transcript = None
