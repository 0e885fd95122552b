"""Keeps a connection for an SQLAlchemy session whose own SQL has left state on it, such as a role or a lock.

A session lets go of its connection at each commit, and tells the engine neither why nor who it is. So this
looks for the session on the stack, and only for a connection that has such state.
"""

from __future__ import annotations

import inspect
import traceback
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

import psycopg

from .. import ConnectionPool
from .._postgres import state
from .._psycopg.lending import is_in_transaction, scope_of

_Kept = dict[ConnectionPool[Any], psycopg.Connection[Any]]
_kept: weakref.WeakKeyDictionary[Any, _Kept] = weakref.WeakKeyDictionary()


def watch(conn: psycopg.Connection[Any]) -> None:
    """Leave out of a new loan's state what event listeners set, since they do so for each loan."""
    state.traces_of(conn).is_renewed = _is_in_listener


def resume(pool: ConnectionPool[Any]) -> psycopg.Connection[Any] | None:
    """Return the connection that has been kept for the session which is asking for one."""
    if not any(_kept.get(session) for reference in _kept.keyrefs() if (session := reference()) is not None):
        return None
    session = _calling_session("_connection_for_bind")
    return None if session is None else _kept.get(session, {}).pop(pool, None)


def keep_or_return(pool: ConnectionPool[Any], conn: psycopg.Connection[Any]) -> None:
    """Return a connection, unless its session has only ended a transaction and still counts on its state."""
    traces, is_kept = state.traces_of(conn), False
    try:
        if (
            traces.is_certain
            and not is_in_transaction(conn)
            and (session := _calling_session("commit", "rollback"))
        ):
            with suppress(psycopg.Error):
                if traces.session_names or state.held(conn):
                    _keep(session, pool, conn)
                    is_kept = True
    finally:
        if not is_kept:
            _give_back(pool, conn)


def spare_stream(conn: psycopg.Connection[Any]) -> None:
    """Pass a loan's state on, if the framework is closing its session before the request's stream."""
    if (scope := scope_of(conn)) is not None and scope.unit.awaits_stream and not scope.unit.is_over:
        state.hand_over(conn, scope.unit)
        with suppress(psycopg.Error):
            if state.traces_of(conn).leftovers and (found := state.held(conn)):
                state.refuse_more(conn, scope, found[0])
        state.forget_traces(conn)


def _keep(session: Any, pool: ConnectionPool[Any], conn: psycopg.Connection[Any]) -> None:
    if (kept := _kept.get(session)) is None:
        kept = _kept[session] = {}
        weakref.finalize(session, _give_all_back, kept).atexit = False
        for name in ("close", "reset", "invalidate"):  # with no transaction open, these send no event
            if method := getattr(type(session), name, None):
                setattr(session, name, partial(_close, weakref.ref(session), method, kept))
    conn.autocommit, conn.isolation_level, conn.read_only, conn.deferrable = False, None, None, None
    if (other := kept.pop(pool, None)) is not None:
        _give_back(pool, other)
    kept[pool] = conn
    if (scope := scope_of(conn)) is not None and scope.unit.is_request:
        scope.unit.finishers.append(partial(_give_all_back, kept))


def _close(session: weakref.ref[Any], method: Any, kept: _Kept) -> None:
    try:
        method(session())
    finally:
        _give_all_back(kept)


def _give_all_back(kept: _Kept) -> None:
    with suppress(KeyError):  # of threads that race here, one gets each
        while True:
            _give_back(*kept.popitem())


def _give_back(pool: ConnectionPool[Any], conn: psycopg.Connection[Any]) -> None:
    try:
        spare_stream(conn)
    finally:
        pool.putconn(conn)


def _calling_session(*methods: str) -> Any:
    """Return the session whose transaction is running one of these methods, on this thread."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name in methods and frame.f_globals.get("__name__") == "sqlalchemy.orm.session":
            return getattr(frame.f_locals.get("self"), "session", None)
    return None


def _is_in_listener() -> bool:
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == "sqlalchemy.event.attr" for frame, _ in frames)
