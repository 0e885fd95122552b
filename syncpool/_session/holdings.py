"""Asks what a loan holds on the server, before an integration ends it or its transaction."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import psycopg

from .._runtime.clock import Clock
from .._runtime.scope import Scope
from .._sql.reader import read_stored
from .._sql.settings import IDENTITY, normalized
from ..errors import ConnectionRejected
from . import outcome, protocol
from .baseline import leftovers, read_baseline
from .connection import is_in_use, loan_of
from .custom_settings import custom_names, reachable
from .loan import Loan
from .release import MIN_CLEANUP_TIME
from .session import Session
from .traces import Traces

#: State that the server can't be asked about.
_UNLISTED = {"prepare", "seed", "dblink"}
#: The longest for which stored code that leaves no state is not read again. A migration may replace it.
_HARMLESS_FOR = 2.0


def traces_of(conn: object) -> Traces:
    """Return what the SQL of a loan shows, which is nothing if the loan has ended."""
    loan = loan_of(conn)
    return Traces() if loan is None else loan.take_traces()


def forget_traces(conn: object) -> None:
    """Stop counting what the loan has done so far, which is done again for each loan."""
    if loan := loan_of(conn):
        loan.traces = None


def is_lasting(conn: object) -> bool:
    """Return whether a loan's SQL, or the code that it calls, shows state that outlives a transaction."""
    if (loan := loan_of(conn)) is None or (traces := loan.traces) is None:
        return False
    if traces.has_unread_call and not loan.session.is_shared:
        with suppress(psycopg.Error):
            traces.has_unread_call = not _read_calls(conn, loan.session, traces)
        return traces.has_unread_call or traces.is_certain
    return traces.is_certain


def has_gained_state(conn: Any) -> bool:
    """Return whether an idle loan may have state that it lacked when an ORM session last kept it."""
    if (since := traces_of(conn).since_kept) and not since.has_any:
        with suppress(psycopg.Error):
            return not _read_calls(conn, conn._loan.session, since) or since.is_certain
    return True


def _read_calls(conn: Any, session: Session, traces: Traces) -> bool:
    """Add what the stored code behind a loan's calls may have left. Return False if it can't be read now."""
    if (now := Clock.now()) >= session.harmless_until:
        session.harmless_calls, session.harmless_until = set(), now + _HARMLESS_FOR
    if not traces.has_every_call:
        traces.session_names.add("")
    elif unread := [sql for sql in traces.calls if sql not in session.harmless_calls]:
        if is_in_use(conn) or session.pgconn.transaction_status != protocol.IDLE:  # a failure would abort it
            return False
        for place, source, _ in reachable(session.pgconn, unread, MIN_CLEANUP_TIME):
            if place:
                traces.note_stored(read_stored(source))
        if not traces.is_certain:
            session.harmless_calls.update(unread)
    return True


def is_changed(conn: Any) -> bool:
    """Return whether a loan may have settings, locks, adapters or the like that its return will clear."""
    loan, adapters = conn._loan, conn._own_adapters
    return bool((loan and loan.traces and loan.traces.has_any) or (adapters and adapters.is_changed))


def is_in_transaction(conn: object) -> bool:
    """Return whether a connection is on loan with a transaction open."""
    loan = loan_of(conn)
    return loan is not None and loan.session.pgconn.transaction_status in (protocol.INTRANS, protocol.INERROR)


def held(conn: Any) -> list[str]:
    """Return what the session holds besides settings, such as "an advisory lock". Raises if it is lost."""
    traces, loan = traces_of(conn), loan_of(conn)
    if loan is None or loan.session.is_shared or not (traces.leftovers or traces.calls):
        return []
    if is_in_use(conn) or loan.session.pgconn.transaction_status == protocol.INERROR:
        return ["an advisory lock"] * bool(traces.locks)
    found = leftovers(loan.session.pgconn, Clock.now() + MIN_CLEANUP_TIME)
    traces.locks = max(traces.locks, 1) if "an advisory lock" in found else 0
    return found + ["a PREPARE, a seed or a dblink connection"] * bool(traces.leftovers & _UNLISTED)


def has_written(conn: Any) -> bool:
    """Return whether the loan's open transaction has anything to commit. If in doubt, it has."""
    loan = loan_of(conn)
    if loan is None or is_in_use(conn) or loan.session.pgconn.transaction_status != protocol.INTRANS:
        return True
    try:
        return protocol.drive(loan.session.pgconn, outcome.has_written(loan), Clock.now() + MIN_CLEANUP_TIME)
    except psycopg.Error:
        return True


def hand_over(conn: Any, scope: Scope, *, keeps_session: bool = False) -> bool:
    """Give the rest of a request the settings that a loan's own SQL has made, or else no more statements.

    Return whether that is known to be all of them. With `keeps_session`, only the transaction is to end.
    """
    traces, loan = traces_of(conn), loan_of(conn)
    names = traces.session_names | traces.local_names
    if loan is None or loan.is_sandbox or not (names or traces.calls):
        return True
    session, settings = loan.session, loan.take_settings()
    if session.is_shared and session.pgconn.transaction_status == protocol.IDLE:
        return True  # nothing of the loan is left
    try:
        found, is_all = _read_settings(conn, loan)
    except psycopg.Error:
        if lost := sorted(filter(_is_scoping, traces.local_names if keeps_session else names)):
            refuse_more(conn, scope, f"the setting {lost[0] or 'that it made'}")
        return False
    given = {**session.settings, **settings.values}
    # The server has yet to hear of these, or a rollback has taken them back.
    stale = {name for name, value in scope.settings_for(session.family).items() if given.get(name) != value}
    if settings.unsent or settings.may_be_undone:
        stale |= {*settings.names} - names
    made = {
        name: value
        for name, value in found.items()
        # A pooler makes some settings of its own, for the client's login.
        if name in names or (value != given.get(name, "") and (_is_scoping(name) or not session.is_shared))
    }
    scope.use(session.family, {name: value for name, value in made.items() if name not in stale})
    traces.settings_left()
    return is_all and "" not in names


def keep_settings(conn: Any) -> tuple[dict[str, str], bool]:
    """Commit, and make the settings that a loan's SQL has made its defaults, under those of its scope.

    Return them, and whether they are known to be all that the SQL has left.
    """
    traces, loan = traces_of(conn), conn._loan
    session, names, made, is_all = loan.session, traces.session_names | traces.local_names, {}, True
    if (names or traces.calls) and session.pgconn.transaction_status != protocol.INERROR:
        found, is_all = _read_settings(conn, loan)
        # A pooler makes some settings of its own, and other borrowers leave some.
        others = found if session.is_shared or loan.is_sandbox else loan.take_settings().names
        made = {
            name: value
            for name, value in found.items()
            if name in names or (name not in others and value != session.settings.get(name, ""))
        }
    is_all = is_all and "" not in names and not held(conn)
    conn.commit()
    if made and not (session.is_shared or loan.is_sandbox):
        # Those that outlast the commit aren't sent again, which a role among them might not allow.
        found, settings = _read_settings(conn, loan)[0], loan.take_settings()
        settings.values = settings.values | {name: found[name] for name in made.keys() & found.keys()}
    traces.settings_left()
    loan.defaults, loan.traces = made, None if is_all else traces
    return made, is_all


def undo_settings(conn: Any) -> None:
    """Take back, from the loan's next statement, the settings that its own SQL is known to have made."""
    traces, loan = traces_of(conn), conn._loan
    names = traces.session_names - {""}
    if traces.calls:
        names |= {name for name in _read_settings(conn, loan)[0] if "." in name}
    traces.settings_left()
    if names:
        loan.take_settings().set_again(names)


def refuse_more(conn: Any, scope: Scope, what: str) -> None:
    """Have the request's further statements raise, since they would lack `what`."""
    if loan := loan_of(conn):
        scope.unit.losses[loan.session.family] = what
        Scope.has_any_settings = True


def refuse_unaware(conn: Any, rollback: int) -> None:
    """Have a loan's further statements raise in each context that doesn't know of a rollback."""
    if (loan := loan_of(conn)) and not loan.is_sandbox:
        loan.rollback, Scope.has_any_settings = rollback, True


def _read_settings(conn: Any, loan: Loan) -> tuple[dict[str, str], bool]:
    """Return the settings that have been made on a session, and whether no name can be hidden."""
    pgconn, traces = loan.session.pgconn, loan.take_traces()
    if is_in_use(conn) or pgconn.transaction_status not in (protocol.IDLE, protocol.INTRANS):
        raise psycopg.OperationalError("the session can't be asked for its settings")
    is_all = traces.has_every_call
    try:
        maybe = custom_names(pgconn, traces.calls, MIN_CLEANUP_TIME, must_find_all=True)
    except ConnectionRejected:
        maybe, is_all = custom_names(pgconn, traces.calls, MIN_CLEANUP_TIME, must_find_all=False), False
    names = (traces.session_names | traces.local_names | maybe) - {""}
    return normalized(read_baseline(pgconn, names, Clock.now() + MIN_CLEANUP_TIME)), is_all


def _is_scoping(name: str) -> bool:
    """Return whether a setting may decide which rows a statement sees."""
    return "." in name or name in ("", "search_path", *IDENTITY)
