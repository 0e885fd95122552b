"""Makes a session of a connection that has logged in, and brings it to its baseline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import psycopg

from .._config.options import Options
from .._runtime.clock import Clock
from .._session import guards, protocol, tracers
from .._session.baseline import read_baseline, refuse_leftovers
from .._session.configuring import limiting_waits, record, refusing_lasting_sql, take_transcript
from .._session.custom_settings import custom_names
from .._session.reset import DISCARD_ALL, Reset
from .._session.session import Session
from .._sql.settings import apply_sql
from ..errors import ConnectionRejected, one_line
from . import path, poolers
from .target import Target

#: How long one statement in `configure` may take, unless `connect_timeout` is longer.
CONFIGURE_TIMEOUT = 30.0
_UNRESTORABLE = "the session's settings can't be restored"


def new_session(conn: psycopg.Connection[Any], target: Target, options: Options) -> Session:
    """Return a session with no transaction open, for a connection that has just logged in."""
    session = Session(conn, options.route, target.silence_limit, options.family)
    if options.route.shares_sessions and conn.pgconn.transaction_status != protocol.IDLE:
        raise poolers.changes_session("the connect() of connection_class runs SQL")
    if session.conn.__class__ is not psycopg.Connection:  # its connect() may have left a transaction open
        _run_callback(session, lambda conn: None, target.connect_timeout)
    return session


def bring_to_baseline(session: Session, target: Target, options: Options) -> None:
    """Make a new session ready to lend. Raise `ConnectionRejected` if it can't be lent safely."""
    is_plain = not _may_change_session(session, options)
    facts = path.inspect(
        session.pgconn,
        options.route,
        lambda sql: protocol.execute(session.pgconn, sql, Clock.now() + target.connect_timeout),
        trial=session.reset.whole if is_plain and options.reset_session is True else b"",
    )
    if options.route.shares_sessions:
        _set_up_shared(session, target, options)
    elif facts.role or not facts.has_passed_trial:
        _set_up(session, target, options, facts.role)
    take_transcript(session.conn)
    session.is_direct, session.backend_pid = facts.is_direct, facts.backend_pid
    session.last_response_at = Clock.now()
    session.freeze()


def _may_change_session(session: Session, options: Options) -> bool:
    """Return whether a session's baseline may differ from the server's defaults, its role aside."""
    # A session pooler passes on the client's encoding and name with SET, which a reset would undo.
    is_subclassed = session.conn.__class__ is not psycopg.Connection
    return bool(options.settings or options.configure or options.route.has_pooler or is_subclassed)


def _set_up(session: Session, target: Target, options: Options, role: str | None) -> None:
    """Apply `settings` and `configure`, and make what they leave the session's baseline."""
    pgconn, limit = session.pgconn, target.connect_timeout
    if options.settings:
        _execute_or_reject(session, apply_sql(options.settings), limit, "the server refused `settings`")
    if options.configure:
        record(session.conn)
        _run_callback(session, options.configure, max(limit, CONFIGURE_TIMEOUT))
        if options.reset_session:
            refuse_leftovers(pgconn, Clock.now() + limit)
    if role or _may_change_session(session, options):
        custom = custom_names(
            pgconn, take_transcript(session.conn), limit, must_find_all=bool(options.reset_session)
        )
        session.adopt_baseline(read_baseline(pgconn, [*custom, *options.settings], Clock.now() + limit))
    if options.reset_session:
        _try_reset(session, options.reset_session == "discard", limit)


def _try_reset(session: Session, discards: bool, limit: float) -> None:
    """Reset the new session, so that a reset that can't work fails now, and not after every loan.

    The first borrower then also sees just what later ones will.
    """
    reset = session.reset
    error = _refusal(session, DISCARD_ALL if discards else reset.whole, limit)
    if error is None and not discards:
        return
    if error and (discards or not reset.restore or _refusal(session, Reset({}).whole, limit)):
        cure = "reset_session=False, if no borrower leaves settings or other state on a session"
        if not _refusal(session, Reset({}).whole if discards else DISCARD_ALL, limit):
            cure = f"reset_session={True if discards else 'discard'!r}, which this server can run"
        raise ConnectionRejected(
            f"the server can't run the session reset that follows each loan: {one_line(error)}. Pass {cure}."
        ) from error
    if error:
        raise ConnectionRejected(f"{_UNRESTORABLE}: {one_line(error)}") from error
    if reset.restore:
        _execute_or_reject(session, reset.restore, limit, _UNRESTORABLE)


def _set_up_shared(session: Session, target: Target, options: Options) -> None:
    """Set up a session behind a transaction pooler, where it is shared and nothing may be set on it."""
    limit = target.connect_timeout
    if "prepare_threshold" not in target.kwargs:
        session.conn.prepare_threshold = None
    if options.configure:
        try:
            with refusing_lasting_sql(session.conn):
                _run_callback(session, options.configure, max(limit, CONFIGURE_TIMEOUT))
        except guards.OutlivesTransaction as error:
            raise poolers.changes_session("configure changes the session") from error
    if options.settings:
        try:
            session.adopt_baseline(options.settings)
        except psycopg.ProgrammingError as error:
            raise ConnectionRejected(str(error)) from None
        trial = apply_sql(options.settings, local=True)
        _execute_or_reject(session, trial, limit, "the server refused `settings`")


def _run_callback(
    session: Session, callback: Callable[[psycopg.Connection[Any]], object], limit: float
) -> None:
    """Call `callback` with the real connection, under a limit for each wait, and commit what it did."""
    conn = tracers.unwrap(session.conn)
    with limiting_waits(conn, limit):
        callback(session.conn)
        if conn.pgconn.transaction_status == protocol.INERROR:
            raise ConnectionRejected(
                "configure caught an error and left its transaction aborted: roll it back"
            )
        conn.commit()


def _execute_or_reject(session: Session, sql: bytes, limit: float, problem: str) -> None:
    if error := _refusal(session, sql, limit):
        raise ConnectionRejected(f"{problem}: {one_line(error)}") from error


def _refusal(session: Session, sql: bytes, limit: float) -> psycopg.Error | None:
    """Run `sql`, and return the server's error if it refuses it."""
    try:
        protocol.execute(session.pgconn, sql, Clock.now() + limit)
    except psycopg.Error as error:
        # Lost, not answering, or cancelled: none of these is a verdict on the SQL.
        if session.pgconn.transaction_status != protocol.IDLE or error.sqlstate == "57014":
            raise
        return error
    return None
