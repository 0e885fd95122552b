"""How the peers clean a session."""

from __future__ import annotations

from typing import Any

import psycopg
from psycopg import generators

# The cheapest reset that leaves nothing behind: unlike DISCARD ALL, it keeps prepared statements.
RESET = (
    b"close all; set session authorization default; reset all; unlisten *; "
    b"select pg_advisory_unlock_all(); discard temp; discard sequences"
)


def reset(conn: psycopg.Connection[Any], sql: bytes = RESET) -> None:
    """Reset the session in one message, with no cursor and no switch to autocommit."""
    conn.pgconn.send_query(sql)
    conn.wait(generators.execute(conn.pgconn))
