"""Finds the SQLSTATE of a failed login, which is the same in every language.

libpq shows it only in the message, and only if asked to before the login, so the login is made once more.
Where it can't be asked, one code still shows in what it does: only after 57P03, from a server that is
starting or stopping, does it go on to the next host. `PQping` tells no more than that, and blocks.
"""

from __future__ import annotations

import re

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGconn

from .._runtime.clock import Clock
from .._session import libpq, protocol

CANNOT_CONNECT_NOW = "57P03"
#: Stands for any other code, where libpq can't be made to show it.
HIDDEN = ""

# In every language, libpq puts two spaces after the severity of a server's error, and in none of its own.
_SERVER_ERROR = re.compile(rb"\S:  (.+)")
_VERBOSE_ERROR = re.compile(rb"\S:  ([0-9A-Z]{5}): (.+)")
#: libpq refuses this port before any lookup or connect.
_NO_PORT = b"0"

_show_sqlstate = libpq.find_sqlstate_switch()


def server_message(failed: PGconn) -> bytes | None:
    """Return the error that the server sent, or None if it sent none."""
    found = _SERVER_ERROR.search(failed.error_message)
    return found[1] if found else None


def ask_again(failed: PGconn, limit: float) -> tuple[bytes, str] | None:
    """Repeat a failed login, and return the server's message and its SQLSTATE, which may be `HIDDEN`.

    Return None if the server sends no error this time.
    """
    parameters = {option.keyword: option.val for option in failed.info if option.val is not None}
    if _show_sqlstate is None:
        _add_unusable_host(parameters)
    pgconn = pq.PGconn.connect_start(
        b" ".join(b"%s='%s'" % (key, re.sub(rb"['\\]", rb"\\\g<0>", val)) for key, val in parameters.items())
    )
    try:
        if _show_sqlstate is not None:
            _show_sqlstate(pgconn)
        if protocol.handshake(pgconn.connect_poll, pgconn, Clock.now() + limit):
            return None
        if _show_sqlstate is not None:
            found = _VERBOSE_ERROR.search(pgconn.error_message)
            return (found[2], found[1].decode()) if found else None
        message = server_message(pgconn)
        return (
            None if message is None else (message, CANNOT_CONNECT_NOW if pgconn.port == _NO_PORT else HIDDEN)
        )
    except psycopg.OperationalError:
        return None
    finally:
        pgconn.finish()


def _add_unusable_host(parameters: dict[bytes, bytes]) -> None:
    """Add a last host at `_NO_PORT`, so that the connection's port shows whether libpq got to it."""
    count = 1 + (parameters.get(b"hostaddr") or parameters.get(b"host", b"")).count(b",")
    for key in (b"host", b"hostaddr"):
        if parameters.get(key):
            parameters[key] += b"," + parameters[key].rpartition(b",")[2]
    if not parameters.get(b"hostaddr"):
        parameters[b"host"] = parameters.get(b"host") or b","
    ports = parameters.get(b"port", b"").split(b",")
    parameters[b"port"] = b",".join([*(ports * count)[:count], _NO_PORT])
    parameters.pop(b"load_balance_hosts", None)
