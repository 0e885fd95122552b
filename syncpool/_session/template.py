"""The attributes of a configured connection, from which each lent connection object starts."""

from __future__ import annotations

from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any

import psycopg

#: The slots of a lent connection.
OWN_SLOTS = ("_session", "_checkout", "_pool")
#: These lead to the session, so reading one marks it as used.
LINKS = ("pgconn", "lock", "_prepared")
#: A loan gets a copy of each of these, if it reads it.
COPIES = ("_notice_handlers", "_notify_handlers", "_notifies_backlog")
#: With these, transactions begin read-only, and behind a transaction pooler so do autocommit statements.
READ_ONLY = {"_read_only": True, "_begin_statement": b"", "_is_read_only_loan": True}


def freeze(conn: psycopg.Connection[Any], pooled_cursor: Callable[[Any], Any]) -> dict[str, Any]:
    """Return the connection's attributes as they are now, and make it refuse any further use."""
    conn._get_tx_start_command()  # psycopg keeps the answer, so no loan need work it out
    template = {name: getattr(conn, name) for name in slots(type(conn)) if hasattr(conn, name)} | vars(conn)
    for factory in ("cursor_factory", "server_cursor_factory"):
        template[factory] = pooled_cursor(template[factory])
    template["_adapters"] = conn.adapters
    template["_configured_handlers"] = (tuple(conn._notice_handlers), tuple(conn._notify_handlers))
    vars(conn)["wait"] = _refuse
    return {name: value for name, value in template.items() if name not in (*LINKS, *COPIES, *OWN_SLOTS)}


def slots(cls: type) -> list[str]:
    """Return the names of the slots of a class and its bases."""
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [name for name, value in members if isinstance(value, MemberDescriptorType)]


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise psycopg.InterfaceError(
        "the connection that `configure` was given can't be used afterwards: borrow one from the pool"
    )
