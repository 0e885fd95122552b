"""Ends a loan on the server: the commit or rollback, and the reset."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import psycopg
from psycopg.pq.abc import PGresult

from .._config.options import Options
from .._runtime.clock import Clock
from .._runtime.deadlines import current_limit
from .._runtime.scope import Scope
from .._sql.settings import IDENTITY, apply_sql
from ..errors import CommitOutcomeUnknown
from ..events import CloseReason
from . import cancel, outcome, protocol
from . import deadline as deadlines
from .connection import NO_STATEMENTS, connection_maker
from .loan import Loan
from .protocol import ACTIVE, FATAL_ERROR, IDLE, INERROR, UNKNOWN
from .reset import DISCARD_ALL, DISCARD_PLANS, RESEED, is_answer
from .session import Session
from .statements import UNSETTLED

#: The least time that a rollback or a reset is given, however short the pool's `timeout` is.
MIN_CLEANUP_TIME = 5.0


def end_loan(
    loan: Loan, conn: Any, commit: bool, options: Options, troubles: list[Exception]
) -> psycopg.Error | None:
    """Clean up after a disarmed connection. Return the error that the borrower must see, if any.

    A clean-up that fails is added to `troubles`. The session is invalid then, and the borrower is not told.
    """
    session, failure, is_write_pending = loan.session, None, loan.is_write_pending
    try:
        if loan.is_used:
            failure = _end_transaction(loan, conn, commit, options, troubles)
        session.borrower = loan.commit_watch = None
        if is_write_pending and commit and (failure is None or isinstance(failure, CommitOutcomeUnknown)):
            loan.note_commit(conn)
        # With an answer pending, a router has given the loan up before any borrower saw it.
        if options.reset and not (session.invalid_reason or session.pending_result):
            # The callback's commit is not the borrower's, and settings that the server refused would fail it.
            loan.nothing_pending()
            if loan.settings:
                loan.settings.unsent = ()
            try:
                call_with_connection(session, options.reset, options, _deadline(options))
            except Exception as error:
                _give_up(session, error, troubles)
        if options.reset_session and "dblink" in loan.leftovers:
            session.invalidate(CloseReason.RESET_FAILED, "no reset can end a dblink connection")
        if loan.is_used and not session.invalid_reason:
            _reset(loan, options)
    except psycopg.Error as error:
        _give_up(session, error, troubles)
    loan.is_used, session.loan = False, None
    if session.waiting_threads:  # an interrupt has kept this thread from saying that its wait is over
        session.waiting_threads.discard(threading.get_ident())
    return failure


def call_with_connection(
    session: Session, callback: Callable[[Any], object], options: Options, deadline: float
) -> None:
    """Run `check` or `reset` on a connection object of its own, and commit what it did."""
    conn: Any = connection_maker(options.connection_class)()  # type: ignore[arg-type]
    lent = session.lend(conn, weakref.ref(conn), None)
    loan = conn._loan
    loan.time_limit = deadline
    try:
        callback(lent)
        if loan.is_used:
            if _is_in_use(session, conn):
                raise psycopg.ProgrammingError("the callback left a query running")
            conn.commit()
            if loan.has_streamed:  # any plain message takes libpq out of single-row mode
                protocol.execute(session.pgconn, b"", deadline)
    finally:
        conn._loan = session.borrower = None
        loan.time_limit = protocol.NEVER
        _take_statements_back(session, conn)
    if session.invalid_reason:
        raise psycopg.OperationalError(
            f"the callback left the connection unfit for use ({session.invalid_reason})"
        )


def leave_check_pending(session: Session, options: Options) -> bool:
    """Take over the statement that a `check` was waiting for. Return False if that can't be done."""
    loan = session.loan
    if (
        not loan
        or loan.is_mid_protocol
        or session.invalid_reason
        or session.pgconn.transaction_status != ACTIVE
    ):
        return False
    session.leave_pending()
    session.statements.forget(server_may_hold_more=True)  # one may be half prepared
    if session.is_shared:
        session.statements.all_deallocated()
    session.undo = session.take_reset(loan) if options.reset_session else session.take_cleanup()
    session.loan = None
    return True


def _end_transaction(
    loan: Loan, conn: Any, commit: bool, options: Options, troubles: list[Exception]
) -> psycopg.Error | None:
    """Commit or roll back, if possible with the reset. Return the error for the borrower, if any."""
    session = loan.session
    pgconn = session.pgconn
    if not session.pending_result and _is_in_use(session, conn):
        is_pending = loan.in_transaction or not conn.autocommit or pgconn.transaction_status == ACTIVE
        _stop_query(session)
        return _still_in_use() if commit and is_pending else None
    _take_statements_back(session, conn)
    if session.pending_result:  # query() has sent its reset already
        loan.is_used = False
        return None
    if (status := pgconn.transaction_status) == IDLE:
        return None
    if status == UNKNOWN or (commit and not session.is_open()):
        session.invalidate(CloseReason.LOST, "closed")
        is_lost = commit and (loan.in_transaction or status != UNKNOWN)
        return outcome.lost(session.close_detail) if is_lost else None

    failure = None
    if commit and status == INERROR:
        failure = outcome.aborted()
    elif commit and (conn._num_transactions or loan.has_xid):
        failure = psycopg.ProgrammingError(
            "nothing was committed: the loan ended inside a transaction() block or a two-phase transaction"
        )
    elif commit:
        limit = current_limit()
        # With no deadline there is no limit: a commit may rightly wait for a trigger or a standby.
        cut_at = protocol.NEVER if limit is None else deadlines.cut_time(limit)
        if limit is not None and Clock.now() >= limit.expires_at:
            failure = deadlines.rolled_back(loan, limit)
        elif loan.has_stray_cancel:
            failure = deadlines.stray_cancel()
        elif not (
            (Scope.has_any_guards or session.fence_reason) and (failure := _refusal(conn, loan, cut_at))
        ):
            return _commit(loan, options, troubles, cut_at)
        if session.invalid_reason and pgconn.transaction_status in (ACTIVE, UNKNOWN):
            return failure
    # A statement prepared in the transaction may refer to a table that the rollback removes.
    session.statements.forget()
    try:
        message = b";".join(_ending(loan, b"ROLLBACK", options))
        _ended(loan, protocol.execute(pgconn, message, _deadline(options)))
    except psycopg.Error as error:
        _give_up(session, error, troubles)
    return failure


def _commit(loan: Loan, options: Options, troubles: list[Exception], cut_at: float) -> psycopg.Error | None:
    """Commit and reset in one message. The commit's own result decides, whatever follows it."""
    session, steps, thread = loan.session, _ending(loan, b"COMMIT", options), threading.get_ident()
    pgconn = session.pgconn
    results: list[PGresult] = []
    trouble: psycopg.Error | None = None
    try:
        session.waiting_threads.add(thread)
        pgconn.send_query(b";".join(steps))
        protocol.drive(pgconn, protocol.answers(pgconn, results), cut_at)
        if results[-1].status != FATAL_ERROR:
            _ended(loan, results[-1])
            return _doubt(loan) if loan.is_write_pending or loan.is_unreplicated else None
    except protocol.NoAnswer as error:
        loan.deadline_struck(deadlines.CUT_DETAIL)
        session.cut(CloseReason.CUT, deadlines.CUT_DETAIL)
        trouble = error
    except psycopg.Error as error:
        trouble = error
    finally:
        session.last_wait_ended_at = Clock.now()
        session.waiting_threads.discard(thread)
    trouble = protocol.first_error(pgconn, results) or trouble
    assert trouble is not None
    if len(results) > (own := steps.index(b"COMMIT")) and results[own].status != FATAL_ERROR:
        _give_up(session, trouble, troubles)
        return _doubt(loan)
    # The server skipped the reset, and any clean-up of statements with it.
    session.statements.forget(server_may_hold_more=True)
    if pgconn.transaction_status == IDLE:
        return trouble
    session.invalidate(CloseReason.LOST, trouble)
    return trouble if outcome.is_verdict(trouble) else outcome.unknown(trouble)


def _ending(loan: Loan, end: bytes, options: Options) -> tuple[bytes, ...]:
    """Return the loan's COMMIT or ROLLBACK, among all that goes in one message with it."""
    session = loan.session
    if not options.resets_inline or session.invalid_reason:
        return loan.closing(end)
    cleanup = session.take_cleanup() if session.statements.has_orphans else b""
    return end, cleanup + b";".join(session.reset.after(loan))


def _ended(loan: Loan, last: PGresult) -> None:
    """Take in the last result of that message."""
    session, loan.pin = loan.session, None
    if is_answer(last):
        loan.is_used, session.last_response_at = False, Clock.now()
        session.reset_answered(last, False)
    else:
        protocol.deliver_notifications(session.pgconn)


def _doubt(loan: Loan) -> psycopg.Error | None:
    """Return an error if a commit that the server has confirmed may yet be lost."""
    if loan.is_unreplicated:
        return outcome.unreplicated()
    if loan.session.fence_reason and loan.is_write_pending:
        return outcome.on_old_primary(loan.session.fence_reason)
    return None


def _refusal(conn: Any, loan: Loan, deadline: float) -> psycopg.Error | None:
    """Return the error for a commit that must not be sent, or whose server can't be asked about that."""
    session = loan.session
    try:
        return protocol.drive(session.pgconn, outcome.refusal(outcome.guards_of(conn, loan), loan), deadline)
    except psycopg.Error as error:
        session.invalidate(CloseReason.LOST, error)
    return (
        outcome.fenced(session.fence_reason) if session.fence_reason else outcome.lost(session.close_detail)
    )


def _reset(loan: Loan, options: Options) -> None:
    """Reset a session that has no transaction open."""
    session = loan.session
    if options.reset_session is True:
        session.send(session.take_reset(loan))
        return
    if options.reset_session:
        deadline = _deadline(options)
        protocol.execute(session.pgconn, DISCARD_ALL, deadline)
        while session.pgconn.notifies():
            pass
        session.statements.all_deallocated()
        if rest := session.reset.restore + (b";select " + RESEED) * ("seed" in loan.leftovers):
            protocol.execute(session.pgconn, rest, deadline)
        session.last_response_at = Clock.now()
        return
    if loan.meaning is UNSETTLED and not session.is_shared:
        session.statements.forget()  # what the loan has set stays, and they were prepared without it
    cleanup, names = session.take_cleanup(), loan.settings.names if loan.settings else ()
    if (names or loan.has_own_plans) and not session.is_shared:
        session.send(cleanup + _undo_settings(loan, names))
    elif cleanup or loan.pin or loan.has_streamed:
        session.send(cleanup)  # even an empty query releases a pin, and takes libpq out of single-row mode
    else:
        session.last_response_at = max(session.last_response_at, session.last_wait_ended_at)


def _undo_settings(loan: Loan, names: tuple[str, ...]) -> bytes:
    """Return the SQL that takes back the loan's own `settings`, and leaves all else on the session."""
    baseline = loan.session.settings
    values = {name: baseline.get(name) for name in names if name not in IDENTITY}
    steps = [DISCARD_PLANS] * loan.has_own_plans
    if not {*names}.isdisjoint(
        IDENTITY
    ):  # the loan's role goes first, as it may not be allowed to set the rest
        steps.append(b"set session authorization default; reset role")
        values |= {name: baseline[name] for name in IDENTITY if name in baseline}
    return b";".join([*steps, apply_sql(values)])


def _take_statements_back(session: Session, conn: Any) -> None:
    """Put the session's prepared statements out of a connection object's reach, and restore its limits."""
    conn._prepared = NO_STATEMENTS
    session.statements.prepare_threshold, session.statements.prepared_max = conn._limits


def _is_in_use(session: Session, conn: Any) -> bool:
    """Return whether a query, COPY, stream or pipeline is unfinished, here or on another thread.

    A thread enters `waiting_threads`, and as a rule takes the lock, before `wait` looks whether the
    connection is armed. So one that has done neither by now will be refused.
    """
    waiting, pgconn = session.waiting_threads, session.pgconn
    if conn.lock.locked() or (waiting and waiting - {threading.get_ident()}):
        return True
    status = pgconn.transaction_status
    return status == ACTIVE or (status != UNKNOWN and bool(pgconn.pipeline_status))


def _stop_query(session: Session) -> None:
    """Cut a session that came back in use, and wait briefly for the cancel: the process may end next."""
    canceller = session.cut(CloseReason.INTERRUPTED, "it was returned while in use")
    session.close()  # the cancel may need its descriptor
    if canceller is not None:
        canceller.join(cancel.BRIEF_WAIT)


def _give_up(session: Session, error: Exception, troubles: list[Exception]) -> None:
    session.invalidate(CloseReason.LOST if session.is_lost else CloseReason.RESET_FAILED, error)
    troubles.append(error)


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
