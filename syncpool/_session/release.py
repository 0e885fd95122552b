"""Ends a loan on the server: the commit or rollback, and the reset."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import psycopg
from psycopg.pq.abc import PGresult

from .._config.options import Options
from .._runtime.clock import Clock
from .._runtime.deadlines import current_limit
from .._sql.settings import IDENTITY, apply_sql
from ..events import CloseReason
from . import cancel, outcome, protocol
from . import deadline as deadlines
from .connection import PooledConnection
from .lending import connection_maker, detach_statements, disarm, is_in_block
from .protocol import ACTIVE, FATAL_ERROR, IDLE, INERROR, UNKNOWN
from .reset import DISCARD_ALL, RESEED, is_answer
from .session import Session
from .statements import DISCARD_PLANS, UNSETTLED

#: The least time that a rollback or a reset is given, however short the pool's `timeout` is.
MIN_CLEANUP_TIME = 5.0

#: Hears of a clean-up that failed. The session is invalid by then, and the borrower is not told.
OnFailure = Callable[[Exception], None]


def end_loan(
    session: Session, conn: PooledConnection, commit: bool, options: Options, on_failure: OnFailure
) -> psycopg.Error | None:
    """Clean up after a disarmed connection. Return the error that the borrower must see, if any."""
    failure = None
    try:
        if session.is_used:
            failure = _end_transaction(session, conn, commit, options, on_failure)
        session.take_back()
        if options.reset and not session.invalid_reason:
            try:
                call_with_connection(session, options.reset, options, _deadline(options))
            except Exception as error:
                _give_up(session, error, on_failure)
        if options.reset_session and "dblink" in session.statements.leftovers:
            session.invalidate(CloseReason.RESET_FAILED, "no reset can end a dblink connection")
        if session.is_used and not session.invalid_reason:
            _reset(session, options)
    except psycopg.Error as error:
        _give_up(session, error, on_failure)
    session.loan_ended()
    return failure


def call_with_connection(
    session: Session, callback: Callable[[Any], object], options: Options, deadline: float
) -> None:
    """Run `check` or `reset` on a connection object of its own, and commit what it did."""
    conn = connection_maker(options.connection_class)()
    lent = session.lend_to_callback(conn)
    session.activity.limit_waits(deadline)
    try:
        callback(lent)
        if session.is_used:
            if _is_in_use(session):
                raise psycopg.ProgrammingError("the callback left a query running")
            conn.commit()
            if session.activity.has_streamed:  # any plain message takes libpq out of single-row mode
                protocol.execute(session.pgconn, b"", deadline)
    finally:
        disarm(conn)
        session.take_back()
        session.activity.limit_waits(protocol.NEVER)
        detach_statements(conn, session)
    if session.invalid_reason:
        raise psycopg.OperationalError(
            f"the callback left the connection unfit for use ({session.invalid_reason})"
        )


def _end_transaction(
    session: Session, conn: PooledConnection, commit: bool, options: Options, on_failure: OnFailure
) -> psycopg.Error | None:
    """Commit or roll back, if possible with the reset. Return the error for the borrower, if any."""
    if session.pending_result:  # query() has sent its reset already
        detach_statements(conn, session)
        session.mark_clean()
        return None
    if _is_in_use(session):
        pending = (
            session.activity.in_transaction
            or not conn.autocommit
            or session.pgconn.transaction_status == ACTIVE
        )
        _stop_query(session)
        return _still_in_use() if commit and pending else None
    detach_statements(conn, session)
    status = session.pgconn.transaction_status
    if status == IDLE:
        return None
    if status == UNKNOWN or (commit and not session.is_open()):
        session.invalidate(CloseReason.LOST, "closed")
        return (
            outcome.lost(session.close_detail)
            if commit and (session.activity.in_transaction or status != UNKNOWN)
            else None
        )

    failure = None
    if commit and status == INERROR:
        failure = outcome.aborted()
    elif commit and is_in_block(conn):
        failure = psycopg.ProgrammingError(
            "nothing was committed: the loan ended inside a transaction() block or a two-phase transaction"
        )
    elif commit:
        limit = current_limit()
        # With no deadline there is no limit: a commit may rightly wait for a trigger or a standby.
        cut_at = protocol.NEVER if limit is None else deadlines.cut_time(limit)
        if limit is not None and Clock.now() >= limit.expires_at:
            failure = deadlines.rolled_back(session, limit)
        elif session.activity.has_stray_cancel:
            failure = deadlines.stray_cancel()
        elif not (session.fence_reason and (failure := _refuse_write(session, cut_at))):
            return _commit(session, options, on_failure, cut_at)
        if session.invalid_reason and session.pgconn.transaction_status in (ACTIVE, UNKNOWN):
            return failure
    # A statement prepared in the transaction may refer to a table that the rollback removes.
    session.statements.forget()
    try:
        message = b";".join(_ending(session, b"ROLLBACK", options))
        _ended(session, protocol.execute(session.pgconn, message, _deadline(options)))
    except psycopg.Error as error:
        _give_up(session, error, on_failure)
    return failure


def _refuse_write(session: Session, deadline: float) -> psycopg.Error | None:
    """Return an error unless the transaction, which is on a former primary, has only read."""
    try:
        if not protocol.drive(session.pgconn, outcome.has_written(session), deadline):
            session.statements.transaction_ended()
            return None
    except psycopg.Error as error:
        session.invalidate(CloseReason.LOST, error)
    return outcome.fenced(session.fence_reason)


def _stop_query(session: Session) -> None:
    """Cut a session that came back in use, and wait briefly for the cancel: the process may end next."""
    canceller = session.cut(CloseReason.INTERRUPTED, "it was returned while in use")
    session.close()  # the cancel may need its descriptor
    if canceller is not None:
        canceller.join(cancel.BRIEF_WAIT)


def _commit(session: Session, options: Options, on_failure: OnFailure, cut_at: float) -> psycopg.Error | None:
    """Commit and reset in one message. The commit's own result decides, whatever follows it."""
    pgconn = session.pgconn
    steps = _ending(session, b"COMMIT", options)
    results: list[PGresult] = []
    trouble: psycopg.Error | None = None
    try:
        session.activity.wait_began()
        pgconn.send_query(b";".join(steps))
        protocol.drive(pgconn, protocol.answers(pgconn, results), cut_at)
        if results[-1].status != FATAL_ERROR:
            _ended(session, results[-1])
            return _doubt(session)
    except protocol.NoAnswer as error:
        session.activity.deadline_struck(deadlines.CUT_DETAIL)
        session.cut(CloseReason.CUT, deadlines.CUT_DETAIL)
        trouble = error
    except psycopg.Error as error:
        trouble = error
    finally:
        session.activity.wait_ended(pgconn.transaction_status)
    trouble = protocol.first_error(pgconn, results) or trouble
    assert trouble is not None
    if len(results) > (own := steps.index(b"COMMIT")) and results[own].status != FATAL_ERROR:
        _give_up(session, trouble, on_failure)
        return _doubt(session)
    # The server skipped the reset, and any clean-up of statements with it.
    session.statements.forget(server_may_hold_more=True)
    if pgconn.transaction_status == IDLE:
        return trouble
    session.invalidate(CloseReason.LOST, trouble)
    return trouble if outcome.is_verdict(trouble) else outcome.unknown(trouble)


def resets_inline(session: Session, options: Options) -> bool:
    """Return whether the reset can travel with the loan's last statement."""
    return options.reset_session is True and options.reset is None and session.invalid_reason is None


def _doubt(session: Session) -> psycopg.Error | None:
    """Return an error if a commit that the server has confirmed may yet be lost."""
    if session.activity.is_unreplicated:
        return outcome.unreplicated()
    if session.fence_reason and session.statements.is_write_pending:
        return outcome.on_old_primary(session.fence_reason)
    return None


def _ending(session: Session, end: bytes, options: Options) -> tuple[bytes, ...]:
    """Return the loan's COMMIT or ROLLBACK, among all that goes in one message with it."""
    if resets_inline(session, options):
        return end, session.take_cleanup() + b";".join(session.reset.after(session.statements))
    return session.closing(end)


def _ended(session: Session, last: PGresult) -> None:
    """Take in the last result of that message."""
    if is_answer(last):
        session.mark_clean()
        session.server_answered(Clock.now())
        session.reset_answered(last, has_dropped_temp=False)
    else:
        protocol.deliver_notifications(session.pgconn)


def _reset(session: Session, options: Options) -> None:
    """Reset a session that has no transaction open."""
    statements = session.statements
    if not (options.reset_session or session.is_shared) and statements.next_scope is UNSETTLED:
        statements.forget()  # what the loan has set stays, and they were prepared without it
    cleanup = session.take_cleanup()
    if options.reset_session == "discard":
        deadline = _deadline(options)
        protocol.execute(session.pgconn, DISCARD_ALL, deadline)
        session.drop_notifications()
        statements.all_deallocated()
        if rest := session.reset.restore + (b";select " + RESEED) * ("seed" in statements.leftovers):
            protocol.execute(session.pgconn, rest, deadline)
        session.server_answered(Clock.now())
    elif options.reset_session:
        session.send(cleanup + b";".join(session.take_reset_steps()))
    elif (session.loan_names or statements.has_own_plans) and not session.is_shared:
        session.send(cleanup + _undo_settings(session))
    elif cleanup or session.is_pinned or session.activity.has_streamed:
        session.send(cleanup)  # even an empty query releases a pin, and takes libpq out of single-row mode
    else:
        session.server_answered(max(session.last_response_at, session.activity.last_wait_ended_at))


def _undo_settings(session: Session) -> bytes:
    """Return the SQL that takes back the loan's own `settings`, and leaves all else on the session."""
    baseline = {name.lower(): value for name, value in session.reset.baseline.items()}
    names = [name.lower() for name in session.loan_names]
    values = {name: baseline.get(name) for name in names if name not in IDENTITY}
    steps = [DISCARD_PLANS] * session.statements.has_own_plans
    if len(values) < len(names):  # the loan's role goes first, as it may not be allowed to set the rest
        steps.append(b"set session authorization default; reset role")
        values |= {name: baseline[name] for name in IDENTITY if name in baseline}
    return b";".join([*steps, apply_sql(values)])


def _is_in_use(session: Session) -> bool:
    """Return whether a query, COPY, stream or pipeline is unfinished, here or on another thread.

    A thread enters `waiting_threads`, and as a rule takes the lock, before `wait` looks whether the
    connection is armed. So one that has done neither by now will be refused.
    """
    activity = session.activity
    if session.is_borrower_locked() or (activity.waiting_threads and activity.has_other_thread()):
        return True
    pgconn = session.pgconn
    status = pgconn.transaction_status
    return status == ACTIVE or (status != UNKNOWN and bool(pgconn.pipeline_status))


def _give_up(session: Session, error: Exception, on_failure: OnFailure) -> None:
    session.invalidate(CloseReason.LOST if session.is_lost else CloseReason.RESET_FAILED, error)
    on_failure(error)


def _deadline(options: Options) -> float:
    """Return when to give up on a rollback or a reset."""
    usual, limit = Clock.now() + max(options.timeout, MIN_CLEANUP_TIME), current_limit()
    return usual if limit is None else min(usual, deadlines.cut_time(limit))


def _still_in_use() -> psycopg.Error:
    return psycopg.ProgrammingError(
        "the loan ended while a query, COPY, stream() or pipeline was still running on it, so the connection "
        "was closed without a commit; in autocommit mode that statement may or may not have taken effect. "
        "Finish or close it first."
    )
