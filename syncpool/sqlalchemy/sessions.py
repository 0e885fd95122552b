"""What the end of an ORM session's transaction does to its loan.

As a rule the session returns its connection there, so the reset can travel with the commit. But a
session whose own SQL has left state there, such as a role or a lock, keeps it until ``close()``.
"""

from __future__ import annotations

import inspect
import traceback
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

import psycopg
from sqlalchemy import event
from sqlalchemy.orm import Session, SessionTransaction

from .._pool.context import end_early
from .._session import holdings as state
from .._session.connection import checkout_of
from .lender import Lender
from .record import Record

_Kept = dict[Lender, Record]
#: Each session that has ever kept a connection, with those that it has just now.
_kept: weakref.WeakKeyDictionary[Session, _Kept] = weakref.WeakKeyDictionary()


@event.listens_for(Session, "after_begin")
def _note_transaction(session: Session, transaction: SessionTransaction, connection: Any) -> None:
    record = getattr(connection._dbapi_connection, "_connection_record", None)
    # A session that is bound to a Connection leaves that open.
    if isinstance(record, Record) and transaction.parent is None and transaction._connections[connection][3]:
        record.transaction = weakref.ref(transaction)


def end_with_reset(proxy: Any, *, commit: bool) -> bool:
    """Commit or roll back in one message with the reset, if nothing more can run. Return whether it has."""
    record = getattr(proxy, "_connection_record", None)
    transaction = isinstance(record, Record) and record.transaction and record.transaction()
    if not (record and transaction):
        return False
    session, listeners = transaction.session, proxy._pool.dispatch
    if commit:  # the transaction is still active if the application commits the session's Connection itself
        hooks = session.dispatch.after_commit or proxy._pool._dialect.dispatch.handle_error
        goes_on = transaction.is_active or bool(hooks)
    else:  # it lets go of its transaction just before it returns the connection
        goes_on = session.get_transaction() is transaction
    if goes_on or listeners.reset or listeners.checkin or state.is_lasting(record.loan):
        return False
    if (end := end_early(record.loan)) is None:
        return False
    record.forget_what_the_return_clears()
    record.finalize_callback.clear()  # they restore options, which end with the loan
    end(commit)
    return True


def watch(conn: Any) -> None:
    """Leave out of a new loan's state what event listeners set, since they do so for each loan."""
    conn._loan.is_renewed = _is_in_listener


def resume(lender: Lender) -> Record | None:
    """Return the record of the connection that has been kept for the session which is asking for one."""
    if not (_kept and any(_kept.get(each) for ref in _kept.keyrefs() if (each := ref()) is not None)):
        return None
    session = _calling_session("_connection_for_bind")
    return None if session is None else _kept.get(session, {}).pop(lender, None)


def keep(lender: Lender, record: Record, transaction: SessionTransaction | None) -> bool:
    """Keep a connection whose session has only ended a transaction. Return False if it is to be returned."""
    conn = record.loan
    if transaction is None or not state.is_lasting(conn) or state.is_in_transaction(conn):
        return False
    # A listener or the garbage collector may be returning it in the middle of another session's commit.
    if (session := transaction.session) is not _calling_session("commit", "rollback"):
        return False
    try:
        if not (state.traces_of(conn).session_names or state.held(conn)):
            return False
    except psycopg.Error:
        return False
    if (kept := _kept.get(session)) is None:
        kept = _kept[session] = {}
        weakref.finalize(session, give_all_back, kept).atexit = False
        for name in ("close", "reset", "invalidate"):  # with no transaction open, these send no event
            if method := getattr(type(session), name, None):
                setattr(session, name, partial(_close, weakref.ref(session), method, kept))
    if (other := kept.pop(lender, None)) is not None:
        other._owner.give_back(other)
    kept[lender] = record
    if (scope := checkout_of(conn).loan.scope) is not None and scope.unit.is_request:
        scope.unit.finishers.append(partial(give_all_back, kept))
    return True


def kept_for(session: Session) -> _Kept:
    """Return the connections that a session has kept beyond its last transaction."""
    return _kept.get(session, {})


def spare_stream(conn: Any) -> None:
    """Pass a loan's state on, if the framework is closing its session before the request's stream."""
    if (
        (scope := checkout_of(conn).loan.scope) is not None
        and scope.unit.awaits_stream
        and not scope.unit.is_over
    ):
        state.hand_over(conn, scope.unit)
        with suppress(psycopg.Error):
            if state.traces_of(conn).leftovers and (found := state.held(conn)):
                state.refuse_more(conn, scope, found[0])
        state.forget_traces(conn)


def _close(session: weakref.ref[Any], method: Any, kept: _Kept) -> None:
    try:
        method(session())
    finally:
        give_all_back(kept)


def give_all_back(kept: _Kept) -> None:
    with suppress(KeyError):  # of threads that race here, one gets each
        while True:
            record = kept.popitem()[1]
            record._owner.give_back(record)


def _calling_session(*methods: str) -> Any:
    """Return the session whose transaction is running one of these methods. SQLAlchemy doesn't say."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name in methods and frame.f_globals.get("__name__") == "sqlalchemy.orm.session":
            return getattr(frame.f_locals.get("self"), "session", None)
    return None


def _is_in_listener() -> bool:
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == "sqlalchemy.event.attr" for frame, _ in frames)
