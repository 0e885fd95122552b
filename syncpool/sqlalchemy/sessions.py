"""What the end of an ORM session's transaction does to its loan.

As a rule the session returns its connection there, so the reset can travel with the commit. But a
session whose own SQL has left state there, such as a role or a lock, keeps it until ``close()``.
"""

from __future__ import annotations

import inspect
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import psycopg
from sqlalchemy import Connection, Engine, event, exc
from sqlalchemy.orm import Session, SessionTransaction

from .._pool.context import end_early
from .._runtime.scope import Scope, current_scope
from .._session import holdings as state
from .._session.connection import checkout_of
from .._session.traces import Traces
from .lender import Lender
from .record import Record

#: Connections in the order in which they were kept, each with its lender. Its steps are atomic.
_Kept = dict[Record, Lender]
#: Each session that has ever kept a connection, with those that it has just now.
_kept: weakref.WeakKeyDictionary[Session, _Kept] = weakref.WeakKeyDictionary()
#: Those whose earlier state has to end with a request, because that has added its own.
_ends_with: weakref.WeakKeyDictionary[Session, Scope] = weakref.WeakKeyDictionary()
#: A session that has kept a connection, and the bind that it is asking for one.
_asking: ContextVar[tuple[Session, Any] | None] = ContextVar("syncpool.sqlalchemy.asking", default=None)


@event.listens_for(Session, "after_begin")
def _note_transaction(session: Session, transaction: SessionTransaction, connection: Any) -> None:
    record = getattr(connection._dbapi_connection, "_connection_record", None)
    # A session that is bound to a Connection leaves that open.
    if isinstance(record, Record) and transaction.parent is None and transaction._connections[connection][3]:
        record.transaction, record.bind = weakref.ref(transaction), _original(connection.engine)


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
    """Leave out of a new loan's state what its event listeners set, since they do so for each loan."""
    conn._loan.is_renewed = _is_in_listener


def resume(lender: Lender) -> Record | None:
    """Return the record of the connection that has been kept for the session which is asking for one."""
    if (asking := _asking.get()) is None:
        return None
    _asking.set(None)  # a listener may connect too
    session, bind = asking
    kept, binds = kept_for(session), [session.bind, *_binds_of(session).values()]
    found = [record for record, other in kept.copy().items() if other is lender]
    # Each of the session's binds has its own. One that has been replaced hands its connection on.
    for record in sorted(found, key=lambda record: record.bind is not bind):
        if (record.bind is not bind and record.bind in binds) or not kept.pop(record, None):
            continue
        if not _is_of_other_request(record):
            return record
        record._owner.give_back(record)
    return None


def stand_in(bind: Engine, **options: Any) -> Engine:
    """Return a copy of an engine with other options, which gets the connection that is kept for that one."""
    vars(copy := bind.execution_options(**options))["_syncpool_original"] = _original(bind)
    return copy


def _original(bind: object) -> Any:
    return getattr(bind, "_syncpool_original", bind)


def _binds_of(session: Session) -> Any:
    return vars(session).get("binds") or vars(session).get("_Session__binds", {})  # the latter before 2.1


def _is_of_other_request(record: Record) -> bool:
    origin, scope = _request_of(record), current_scope()
    if origin is None or (scope and origin in scope.chain()):
        return False
    return origin.is_over or bool(scope and scope.unit.is_request)


def keep(lender: Lender, record: Record, transaction: SessionTransaction | None) -> bool:
    """Keep a connection whose session has ended a transaction. Return False if it is to be returned."""
    conn = record.loan
    if transaction is None or not state.is_lasting(conn) or state.is_in_transaction(conn):
        return False
    try:
        if not (state.traces_of(conn).session_names or state.held(conn)):
            return False
    except psycopg.Error:
        return False
    if (kept := _kept.get(session := transaction.session)) is None:
        kept = _kept[session] = {}
        weakref.finalize(session, give_all_back, kept).atexit = False
    kept[record] = lender
    request, traces = _request_of(record), state.traces_of(conn)
    around = scope.chain() if request is None and (scope := current_scope()) else ()
    served = [each for each in around if each.is_request and not each.is_nested]
    if served and state.has_gained_state(conn):
        request = checkout_of(conn).loan.scope = served[0]  # from now on it may have this request's state
        if traces.since_kept:
            _ends_with[session] = request
    traces.since_kept = Traces()
    if request:
        request.finishers.append(partial(_end_request, kept, threading.get_ident()))
    return True


def _request_of(record: Record) -> Scope | None:
    scope = (checkout := checkout_of(record.loan)) and checkout.loan.scope
    return scope.unit if scope and scope.unit.is_request else None


def _end_request(kept: _Kept, thread: int) -> None:
    if thread == threading.get_ident():  # a thread that the request has started may still be at work
        give_all_back(kept)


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


def give_all_back(kept: _Kept) -> None:
    with suppress(KeyError):  # of threads that race here, one gets each
        while True:
            record = kept.popitem()[0]
            record._owner.give_back(record)


def _is_in_listener(loan: object) -> bool:
    """Return whether the running code is a listener that has been given this loan's connection."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == "sqlalchemy.event.attr":
            for given in frame.f_locals.get("args", ()):
                proxy = given._dbapi_connection if isinstance(given, Connection) else None
                if getattr(getattr(proxy, "dbapi_connection", given), "_loan", None) is loan:
                    return True
    return False


# SQLAlchemy doesn't tell a pool which session is asking, and has no event for a session's close.


def _offering_kept(connect: Callable[..., Any]) -> Any:
    @wraps(connect)
    def for_bind(transaction: SessionTransaction, bind: Any, *args: Any, **kwargs: Any) -> Any:
        if _kept and (request := _ends_with.get(transaction.session)):
            _refuse_outside(request)
        if not (_kept and _kept.get(transaction.session)):
            return connect(transaction, bind, *args, **kwargs)
        token = _asking.set((transaction.session, _original(bind)))
        try:
            return connect(transaction, bind, *args, **kwargs)
        finally:
            _asking.reset(token)

    return for_bind


def _refuse_outside(request: Scope) -> None:
    if not ((scope := current_scope()) and request in scope.chain()):
        raise exc.InvalidRequestError(
            "this session had a setting or a lock from before a request, whose SQL may have left more. All "
            "of it ends with that request. Close the session, and give lasting settings to the pool."
        )


def _giving_back(close: Callable[[Session], None]) -> Any:
    @wraps(close)
    def close_all(self: Session) -> None:
        try:
            close(self)
        finally:
            if _kept:
                _ends_with.pop(self, None)
                give_all_back(kept_for(self))

    return close_all


SessionTransaction._connection_for_bind = _offering_kept(SessionTransaction._connection_for_bind)  # type: ignore[method-assign]
for _name in {"close", "reset", "invalidate"} & vars(Session).keys():  # early 2.0 releases have no reset()
    setattr(Session, _name, _giving_back(getattr(Session, _name)))
