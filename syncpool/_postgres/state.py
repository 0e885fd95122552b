"""Asks what a loan holds on the server, before an integration ends it or its transaction."""

from __future__ import annotations

from typing import Any

import psycopg

from .._psycopg import outcome, protocol
from .._psycopg.lending import is_in_use, live_session
from .._psycopg.traces import Traces
from .._runtime.clock import Clock
from .._runtime.scope import Scope, normalized
from .._sql.settings import IDENTITY
from .baseline import leftovers, read_baseline
from .custom_settings import custom_names
from .release import MIN_CLEANUP_TIME

#: State that the server can't be asked about.
_UNLISTED = {"prepare", "seed", "dblink"}


def traces_of(conn: object) -> Traces:
    """Return what the SQL of a loan shows, which is nothing if the loan has ended."""
    session = live_session(conn)
    return Traces() if session is None else session.statements.take_traces()


def forget_traces(conn: object) -> None:
    """Stop counting what the loan has done so far, which is done again for each loan."""
    if session := live_session(conn):
        session.statements.traces = None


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


def hand_over(conn: Any, scope: Scope) -> None:
    """Give the rest of a request the settings that a loan's own SQL has made, or else no more loans."""
    traces, session = traces_of(conn), live_session(conn)
    names = traces.session_names | traces.local_names
    if session is None or session.is_sandbox or not (names or traces.calls):
        return
    try:
        if not is_in_use(conn) and session.pgconn.transaction_status in (protocol.IDLE, protocol.INTRANS):
            maybe = custom_names(session.pgconn, traces.calls, MIN_CLEANUP_TIME, must_find_all=False)
            found = normalized(
                read_baseline(session.pgconn, {*names, *maybe} - {""}, Clock.now() + MIN_CLEANUP_TIME)
            )
            given = normalized({**session.statements.pool_settings, **session.settings})
            made = {
                name: value for name, value in found.items() if name in names or value != given.get(name, "")
            }
            if session.is_shared:  # a pooler sets some of its own, for the client's login
                made = {name: value for name, value in made.items() if name in names or _is_scoping(name)}
            scope.use_in_unit(session.family, made)
            return
    except psycopg.Error:
        pass
    if lost := sorted(name for name in names if _is_scoping(name)):
        refuse_more(conn, scope, f"the setting {lost[0] or 'that it made'}")


def refuse_more(conn: Any, scope: Scope, what: str) -> None:
    """Have the request's further checkouts raise, since they would lack `what`."""
    if session := live_session(conn):
        scope.unit.losses[session.family] = what


def _is_scoping(name: str) -> bool:
    """Return whether a setting may decide which rows a statement sees."""
    return "." in name or name in ("", "search_path", *IDENTITY)
