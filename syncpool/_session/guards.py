"""Refuses SQL whose effect would end too soon, or reach other clients. Nothing has been sent for it yet."""

from __future__ import annotations

from collections.abc import Sequence

import psycopg
from psycopg.pq.abc import PGconn

from .._sql import reader
from .._sql.reader import Change, Effects
from .._sql.settings import DATE_FORMATS, PER_TRANSACTION, QUOTING
from . import protocol

#: In these encodings, the second byte of a character can look like a backslash.
_AMBIGUOUS_ENCODINGS = (b"SJIS", b"SHIFT_JIS_2004", b"BIG5", b"GBK", b"GB18030", b"UHC", b"JOHAB")
#: A RESET of these would lose what the client logged in with, for all its later loans too.
_OF_THE_LOGIN = {"all", "application_name", *(name.lower() for name in (*DATE_FORMATS, *QUOTING))}
#: For each thing that outlives its transaction: what to call it, and what to do behind a transaction pooler.
_LASTING = {
    "setting": (
        "a SET or set_config() for the session",
        "Use SET LOCAL, set_config(..., true) or `settings`",
    ),
    "reset": ("a RESET of what the client logged in with", "Use SET LOCAL ... TO DEFAULT"),
    "temp": ("a temporary table", "Create it ON COMMIT DROP, in the transaction that uses it"),
    "lock": ("a session's advisory lock", "Use pool.lock(), or pg_advisory_xact_lock() in a transaction"),
    "cursor": ("a cursor WITH HOLD", "Declare it without, and read it inside its transaction"),
    "prepare": ("PREPARE", "Execute the statement itself, with parameters"),
    "listen": ("LISTEN", "Use pool.listen(), with a direct address"),
    "seed": ("a random seed", "Set it on a connection that goes straight to the server"),
    "dblink": ("a dblink connection", "Give the connection string to dblink() itself"),
}


class OutlivesTransaction(psycopg.ProgrammingError):
    """SQL was not sent, because it would have left something on a session that others share."""


def read(sql: bytes, pgconn: PGconn) -> Effects:
    """Return what SQL may do, as this connection's server will read it."""
    has_escapes = b"\\" in sql and pgconn.parameter_status(b"standard_conforming_strings") == b"off"
    if pgconn.parameter_status(b"client_encoding") in _AMBIGUOUS_ENCODINGS:
        return reader.read(sql.decode(protocol.encoding(pgconn), "replace"), has_escapes)
    return reader.read(sql.decode("latin-1"), has_escapes)


def refuse_if_lasting(effects: Effects, changes: Sequence[Change]) -> None:
    """Raise if SQL would leave something on a session that a transaction pooler shares."""
    lasting: list[str] = [*effects.leftovers]
    for name, is_local, is_reset, _ in changes:
        if not (is_local or name in PER_TRANSACTION or (is_reset and name not in _OF_THE_LOGIN)):
            lasting.append("reset" if is_reset else "setting")
    if lasting:
        what, cure = _LASTING[lasting[0]]
        raise OutlivesTransaction(
            f"{what} would outlive its transaction, and with pooler='transaction' would reach the "
            f"pooler's other clients, so this SQL was not sent. {cure}."
        )


def refuse_if_pointless(sql: bytes, effects: Effects, changes: Sequence[Change]) -> None:
    """Raise if the statement of `query()` is there to leave something that the reset would clear at once."""
    left: list[str] = [each for each in effects.leftovers if each != "seed" and not effects.unlocks]
    if only_sets(effects) and b"from" not in sql.lower():
        left += ["setting" for change in changes if not (change.is_local or change.is_reset)]
    if left and effects.command != "do":
        what = {"setting": "the setting", "cursor": "the cursor"}.get(left[0], _LASTING[left[0]][0])
        raise psycopg.ProgrammingError(
            f"query() returns its connection at once, and {what} would end there, so this "
            "SQL was not sent. Keep a connection with `with pool.connection()`, or use use_settings() for a "
            "setting, pool.lock() for a lock, or pool.listen()."
        )


def only_sets(effects: Effects) -> bool:
    return effects.count == 1 and bool(effects.changes) and not effects.writes
