"""Asks what a loan holds on the server, before an integration ends it or its transaction."""

from __future__ import annotations

from typing import Any

import psycopg

from .._runtime.clock import Clock
from .._runtime.scope import Scope
from .._sql.settings import IDENTITY, normalized
from ..errors import ConnectionRejected
from . import following, outcome, protocol
from .baseline import leftovers, read_baseline
from .custom_settings import custom_names
from .driver_session import DriverSession
from .lending import is_in_use, live_session
from .release import MIN_CLEANUP_TIME
from .session import lent_session as lent_session
from .traces import Traces

#: State that the server can't be asked about.
_UNLISTED = {"prepare", "seed", "dblink"}


def traces_of(conn: object) -> Traces:
    """Return what the SQL of a loan shows, which is nothing if the loan has ended."""
    session = live_session(conn)
    return Traces() if session is None else session.statements.take_traces()


def forget_traces(conn: object) -> None:
    """Stop counting what the loan has done so far, which is done again for each loan."""
    if session := live_session(conn):
        session.statements.drop_traces()


def is_lasting(conn: object) -> bool:
    """Return whether the SQL of a loan itself shows state that outlives a transaction."""
    session = live_session(conn)
    return session is not None and (traces := session.statements.traces) is not None and traces.is_certain


def is_changed(conn: object) -> bool:
    """Return whether a loan may have settings, locks, adapters or the like that its return will clear."""
    session = live_session(conn)
    traces = session and session.statements.traces
    return bool(traces and traces.has_any) or "adapters" in vars(conn)


def keep_settings(conn: Any) -> tuple[dict[str, str], bool]:
    """Commit, and make the settings that a loan's SQL has made its defaults, under those of its scope.

    Return them, and whether they are known to be all that the SQL has left.
    """
    traces, session = traces_of(conn), lent_session(conn)
    names, made, is_all = traces.session_names | traces.local_names, {}, True
    if (names or traces.calls) and session.pgconn.transaction_status != protocol.INERROR:
        found, is_all = _read_settings(conn, session, traces)
        given = normalized({**session.statements.pool_settings, **session.settings})
        # A pooler makes some settings of its own, and other clients leave some.
        is_own = not session.is_shared and not session.is_sandbox
        made = {
            name: value
            for name, value in found.items()
            if name in names or (is_own and name not in session.loan_names and value != given.get(name, ""))
        }
    is_all = is_all and "" not in names and not held(conn)
    conn.commit()
    if is_all:
        forget_traces(conn)
    if made:
        traces.settings_left()
        following.set_defaults(conn, made)
    return made, is_all


def held(conn: Any) -> list[str]:
    """Return what the session holds besides settings, such as "an advisory lock". Raises if it is lost."""
    traces, session = traces_of(conn), live_session(conn)
    if session is None or session.is_shared or not (traces.leftovers or traces.calls):
        return []
    if is_in_use(conn) or session.pgconn.transaction_status == protocol.INERROR:
        return ["an advisory lock"] * traces.has_lock
    found = leftovers(session.pgconn, Clock.now() + MIN_CLEANUP_TIME)
    return found + ["a PREPARE, a seed or a dblink connection"] * bool(traces.leftovers & _UNLISTED)


def has_written(conn: Any) -> bool:
    """Return whether the loan's open transaction has anything to commit. If in doubt, it has."""
    session = live_session(conn)
    if session is None or is_in_use(conn) or session.pgconn.transaction_status != protocol.INTRANS:
        return True
    try:
        return protocol.drive(session.pgconn, outcome.has_written(session), Clock.now() + MIN_CLEANUP_TIME)
    except psycopg.Error:
        return True


def hand_over(conn: Any, scope: Scope, *, keeps_session: bool = False) -> bool:
    """Give the rest of a request the settings that a loan's own SQL has made, or else no more statements.

    Return whether that is known to be all of them. With `keeps_session`, only the transaction is to end.
    """
    traces, session = traces_of(conn), live_session(conn)
    names = traces.session_names | traces.local_names
    if session is None or session.is_sandbox or not (names or traces.calls):
        return True
    if session.is_shared and session.pgconn.transaction_status == protocol.IDLE:
        return True  # nothing of the loan is left
    try:
        found, is_all = _read_settings(conn, session, traces)
    except psycopg.Error:
        if lost := sorted(filter(_is_scoping, traces.local_names if keeps_session else names)):
            refuse_more(conn, scope, f"the setting {lost[0] or 'that it made'}")
        return False
    given = normalized({**session.statements.pool_settings, **session.settings})
    # The server has yet to hear of these, or a rollback has taken them back.
    stale = {name for name, value in scope.settings_for(session.family).items() if given.get(name) != value}
    if session.unsent_settings or (session.statements.is_provisional and session.statements.has_unwound):
        stale |= {*lent_session(conn).loan_names} - names
    made = {
        name: value
        for name, value in found.items()
        # A pooler makes some settings of its own, for the client's login.
        if name in names or (value != given.get(name, "") and (_is_scoping(name) or not session.is_shared))
    }
    scope.use(session.family, {name: value for name, value in made.items() if name not in stale})
    traces.settings_left()
    return is_all and "" not in names


def undo_settings(conn: Any) -> None:
    """Take back, from the loan's next statement, the settings that its own SQL is known to have made."""
    traces, session = traces_of(conn), lent_session(conn)
    names = traces.session_names - {""}
    if traces.calls:
        names |= {name for name in _read_settings(conn, session, traces)[0] if "." in name}
    traces.settings_left()
    if names:
        session.set_again(names)


def _read_settings(conn: Any, session: DriverSession, traces: Traces) -> tuple[dict[str, str], bool]:
    """Return the settings that have been made on a session, and whether no name can be hidden."""
    pgconn, is_all = session.pgconn, traces.has_every_call
    if is_in_use(conn) or pgconn.transaction_status not in (protocol.IDLE, protocol.INTRANS):
        raise psycopg.OperationalError("the session can't be asked for its settings")
    try:
        maybe = custom_names(pgconn, traces.calls, MIN_CLEANUP_TIME, must_find_all=True)
    except ConnectionRejected:
        maybe, is_all = custom_names(pgconn, traces.calls, MIN_CLEANUP_TIME, must_find_all=False), False
    names = (traces.session_names | traces.local_names | maybe) - {""}
    return normalized(read_baseline(pgconn, names, Clock.now() + MIN_CLEANUP_TIME)), is_all


def refuse_more(conn: Any, scope: Scope, what: str) -> None:
    """Have the request's further statements raise, since they would lack `what`."""
    if session := live_session(conn):
        scope.unit.losses[session.family] = what


def _is_scoping(name: str) -> bool:
    """Return whether a setting may decide which rows a statement sees."""
    return "." in name or name in ("", "search_path", *IDENTITY)
