"""Finds out what a new session has been set to, so that each reset can restore it."""

from __future__ import annotations

from collections.abc import Iterable

from psycopg.pq.abc import PGconn

from .._sql.settings import IDENTITY, literal
from ..errors import ConnectionRejected
from . import protocol

# Hex keeps the values clear of the client encoding. The transaction_* settings end with each transaction.
_SETTINGS = b"""
select pg_catalog.encode(pg_catalog.convert_to(name, 'UTF8'), 'hex'),
       pg_catalog.encode(pg_catalog.convert_to(pg_catalog.current_setting(name, true), 'UTF8'), 'hex')
from (select name from pg_catalog.pg_settings
      where source = 'session'
        and name not in ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable')
      union select pg_catalog.unnest(array[%s]::pg_catalog.text[])) as names
where pg_catalog.current_setting(name, true) is not null
order by name
"""

_LEFTOVERS = b"""
select exists (select from pg_catalog.pg_listening_channels()),
       exists (select from pg_catalog.pg_depend
               where refclassid = 'pg_catalog.pg_namespace'::pg_catalog.regclass
                 and refobjid = pg_catalog.pg_my_temp_schema()),
       exists (select from pg_catalog.pg_locks
               where locktype = 'advisory' and pid = pg_catalog.pg_backend_pid()),
       exists (select from pg_catalog.pg_cursors where is_holdable)
"""
_LEFTOVER_NAMES = ("a LISTEN", "a temporary table or function", "an advisory lock", "a cursor WITH HOLD")


def read_baseline(pgconn: PGconn, candidates: Iterable[str], deadline: float) -> dict[str, str]:
    """Return the settings that have been made on the session. A custom one must be among `candidates`."""
    names = {name.lower() if name.isascii() else name for name in (*candidates, *IDENTITY)}
    result = protocol.execute(pgconn, _SETTINGS % b",".join(map(literal, names)), deadline)
    found = {}
    for row in range(result.ntuples):
        name, value = (bytes.fromhex((result.get_value(row, i) or b"").decode()).decode() for i in (0, 1))
        found[name] = value
    identity = {name: found.pop(name) for name in IDENTITY}
    if identity["session_authorization"] == pgconn.user.decode():
        del identity["session_authorization"]
    return found | {name: value for name, value in identity.items() if value != "none"}


def leftovers(pgconn: PGconn, deadline: float) -> list[str]:
    """Return what the session holds that a reset would remove, other than settings."""
    result = protocol.execute(pgconn, _LEFTOVERS, deadline)
    return [name for column, name in enumerate(_LEFTOVER_NAMES) if result.get_value(0, column) == b"t"]


def refuse_leftovers(pgconn: PGconn, deadline: float) -> None:
    """Raise `ConnectionRejected` if `configure` has left something that the reset would remove."""
    if left := leftovers(pgconn, deadline):
        raise ConnectionRejected(
            f"configure left {' and '.join(left)} on the session, which the reset after each loan would "
            "remove. Make it inside the loan that needs it, use pool.lock() or pool.listen(), or pass "
            "reset_session=False."
        )
