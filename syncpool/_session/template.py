"""The attributes of a configured connection, from which each lent connection object starts."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from copy import copy
from types import MemberDescriptorType
from typing import Any

import psycopg
from psycopg.adapt import AdaptersMap

from .private_names import closed_pgconn
from .statements import Statements

#: The slots of a lent connection.
OWN_SLOTS = ("_loan", "_checkout", "_pool")
#: psycopg's lists of handlers, and its backlog of notifications. A loan gets a copy of each that it reads.
COPIES = tuple(
    name
    for name, value in vars(psycopg.Connection(closed_pgconn())).items()
    if isinstance(value, (list, deque))
)


def freeze(conn: psycopg.Connection[Any], statements: Statements) -> dict[str, Any]:
    """Return the connection's attributes as they are now, and make it refuse any further use."""
    conn._get_tx_start_command()  # psycopg keeps the answer, so no loan need work it out
    template = {name: getattr(conn, name) for name in slots(type(conn)) if hasattr(conn, name)} | vars(conn)
    template |= _originals(conn) | {"_prepared": statements}
    statements.prepare_threshold, statements.prepared_max = template["_limits"] = _limits(conn)
    vars(conn)["wait"] = _refuse
    return {name: value for name, value in template.items() if name not in ("pgconn", *COPIES, *OWN_SLOTS)}


def changes_since(conn: Any, before: Mapping[str, Any]) -> dict[str, Any]:
    """Return what has been set on a lent connection object since its attributes were `before`."""
    left_out = (*COPIES, "_own_adapters", "_last_pgconn")
    changed = {
        name: value
        for name, value in vars(conn).items()
        if name not in left_out and before.get(name, before) is not value
    }
    changed |= _originals(conn)
    vars(conn).pop("_own_adapters")
    vars(conn).update(changed)
    return changed if _limits(conn) == conn._limits else changed | {"_other_limits": _limits(conn)}


def apply(conn: Any, changes: Mapping[str, Any]) -> None:
    """Give a new loan what `changes_since` has returned for an earlier one of the same session."""
    vars(conn).update(changes)
    if "_other_limits" in changes:
        conn.prepare_threshold, conn.prepared_max = changes["_other_limits"]


def slots(cls: type) -> list[str]:
    """Return the names of the slots of a class and its bases."""
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [name for name, value in members if isinstance(value, MemberDescriptorType)]


def _originals(conn: psycopg.Connection[Any]) -> dict[str, Any]:
    """Return what a loan's own adapters and handlers are copied from."""
    handlers = {name: getattr(conn, name) for name in COPIES}
    originals = {name: copy(each) if type(each) is list else deque() for name, each in handlers.items()}
    return {"_originals": originals, "_original_adapters": AdaptersMap(conn.adapters)}


def _limits(conn: psycopg.Connection[Any]) -> tuple[int | None, int]:
    return conn._prepared.prepare_threshold, conn._prepared.prepared_max


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise psycopg.InterfaceError(
        "the connection that `configure` was given can't be used afterwards: borrow one from the pool"
    )
