"""Holds a borrower's statements to its `syncpool.deadline`.

After the deadline nothing new is sent, except to roll back or to finish a two-phase commit. A statement that
is running is cancelled, and its answer is still read, so the caller hears what really happened. The
connection is used again only once no cancel can still be on its way to it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import psycopg
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from .._runtime.clock import Clock
from .._runtime.deadlines import Limit, current_limit
from ..errors import CommitOutcomeUnknown, DeadlineExceeded
from ..events import CloseReason
from . import outcome, protocol
from .loan import Loan
from .protocol import ACTIVE, IDLE, INTRANS, NEVER, Exchange

_Value = TypeVar("_Value")

#: How long after the deadline the server has to answer. Then the loan is cut.
GRACE = 1.0
CUT_DETAIL = f"the server had not answered {GRACE:g} s after the deadline"
_STRAY_DETAIL = "a deadline's cancel may still be on its way to it"
#: A server ignores a cancel that comes between two statements, so it is repeated after this long at first.
_FIRST_PAUSE = 0.04
#: How long a proxy gets to hang up on a cancel that has had its effect. Pgpool-II takes seconds.
_PROXY_WAIT = 0.1
#: Fails, as a cancelled statement would have, so that the work before it can't be committed.
_ABORT = b"select 'syncpool: the deadline has passed'::int"
#: The server warns of a cancelled wait for a standby, but `client_min_messages` can hide that.
_HAS_STANDBY = b"select pg_catalog.current_setting('synchronous_standby_names') <> ''"


def passed_for(conn: Any) -> Limit | None:
    """Return the caller's deadline if it has passed. `check` and `reset` have a limit of their own."""
    limit = current_limit()
    return limit if limit is not None and Clock.now() >= limit.expires_at and conn._pool is not None else None


def cut_time(limit: Limit) -> float:
    """Return when to give up on an exchange that begins now."""
    return max(limit.expires_at, Clock.now()) + GRACE


def exceeded(loan: Loan, limit: Limit, consequence: str) -> DeadlineExceeded:
    """Return the error for a deadline that has passed, and note it on the loan."""
    message = f"the deadline of {limit.seconds:g} s has passed, so {consequence}"
    loan.deadline_struck(message)
    return DeadlineExceeded(message)


def refuse_statement(
    conn: Any, loan: Loan, limit: Limit, consequence: str = "the statement was not sent"
) -> Exchange[NoReturn]:
    """Abort the open transaction, and raise."""
    has_committed = conn._pipeline and _procedure_may_have_committed(loan)
    yield from _abort(conn, loan)
    if has_committed:
        raise _unknown(loan, limit, "was stopped, and a procedure may have committed some of its work")
    raise exceeded(loan, limit, consequence)


def refuse_commit(conn: Any, loan: Loan, limit: Limit) -> Exchange[NoReturn]:
    """Roll back in place of a commit, and raise."""
    if conn._pipeline:
        yield from _abort(conn, loan)
    if loan.session.pgconn.transaction_status == IDLE:
        raise exceeded(loan, limit, "nothing was committed")
    loan.session.statements.forget()
    yield from protocol.command(conn, b"ROLLBACK")
    raise rolled_back(loan, limit)


def rolled_back(loan: Loan, limit: Limit) -> DeadlineExceeded:
    return exceeded(loan, limit, "the transaction was rolled back, and not committed")


def bounded(conn: Any, gen: Exchange[_Value], loan: Loan, limit: Limit) -> Exchange[_Value]:
    """Run one of psycopg's exchanges under a deadline, which may have passed already."""
    session, cancels = loan.session, _Cancels(loan, limit)
    pgconn = session.pgconn
    try:
        if Clock.now() >= limit.expires_at and _is_mid_transfer(loan):
            yield from cancels.run(_stop_transfer(conn, loan, limit))
        try:
            value = yield from cancels.run(gen)
        except _OnlyListening:
            yield from cancels.run(
                refuse_statement(conn, loan, limit, "the wait for notifications has ended")
            )
        if cancels.sent and _is_mid_transfer(loan):
            yield from cancels.run(_stop_transfer(conn, loan, limit))
    except Exception as error:
        is_cancel = type(error) is psycopg.errors.QueryCanceled and Clock.now() >= limit.expires_at
        if is_cancel and _is_mid_transfer(loan):
            # stream() stops reading at the error, and would then send a cancel of its own.
            yield from cancels.run(protocol.answers(pgconn, []))
        if session.is_lost:
            raise
        is_copy_gone = loan.was_copy_cancelled and Clock.now() >= limit.expires_at
        if is_copy_gone and type(error) is psycopg.OperationalError:  # libpq has no COPY to go on with
            raise exceeded(loan, limit, "the COPY was cancelled") from None
        # psycopg trips over a cancel's error that follows the end of a COPY, and so perhaps its commit.
        is_after_copy = loan.last.command == "copy" and type(error) in (ValueError, psycopg.ProgrammingError)
        may_have_committed = cancels.sent and _may_have_committed(loan, is_after_copy)
        if not cancels.settle(spent=is_cancel and "user request" in str(error)):
            _give_up(conn, loan)
        if may_have_committed:
            raise _unknown(
                loan, limit, "was cancelled, and may have committed some or all of its work"
            ) from error
        if is_cancel:
            raise exceeded(loan, limit, "the statement was cancelled") from error.with_traceback(None)
        raise
    if cancels.sent:
        yield from _after_vain_cancel(conn, loan, cancels)
    return value


class _OnlyListening(Exception):
    """The deadline has passed in an exchange that has asked the server nothing."""


class _Cancels:
    """Runs the parts of one exchange. It cancels them at the deadline, and cuts them if no answer follows."""

    def __init__(self, loan: Loan, limit: Limit) -> None:
        self._loan, self._session = loan, loan.session
        self.limit = limit
        self._cancel_at, self._cut_at = 0.0, NEVER
        #: Behind a proxy, a cancel that comes too late costs the connection, so a short statement may finish.
        self._lag = 0.0 if loan.session.is_direct else _FIRST_PAUSE
        #: For each cancel, what `start_cancel` has returned.
        self.sent: list[Callable[[float], bool]] = []

    def run(self, gen: Exchange[_Value]) -> Exchange[_Value]:
        loan, session, limit = self._loan, self._session, self.limit
        # Anything but a clean-up that such an exchange may send is refused.
        is_clean_up = Clock.now() >= limit.expires_at and session.pgconn.transaction_status != ACTIVE
        try:
            wanted = next(gen)
            while True:
                if Clock.now() >= limit.expires_at and _is_listening(session):
                    raise _OnlyListening
                wanted = gen.send((yield wanted))
                if (now := Clock.now()) < limit.expires_at + self._lag or loan.is_two_phase:
                    continue
                self._cut_at = min(self._cut_at, now + GRACE)
                if now >= self._cut_at:
                    loan.deadline_struck(CUT_DETAIL)
                    session.cut(CloseReason.CUT, CUT_DETAIL)  # so the next read fails
                    self._cut_at = now + GRACE
                elif now >= self._cancel_at and not (
                    is_clean_up or loan.is_committing or _is_listening(session)
                ):
                    # Behind a proxy, a second cancel costs the connection, so the first is given longer.
                    pause = _FIRST_PAUSE * 2 ** len(self.sent) if session.is_direct else GRACE / 2
                    self._cancel_at = now + pause
                    self.sent.append(session.start_cancel())
        except StopIteration as stop:
            value: _Value = stop.value
            return value

    def settle(self, *, spent: bool) -> bool:
        """Return whether no cancel can still arrive. With `spent`, one has made a statement fail.

        PostgreSQL hangs up on a cancel once it has signalled the backend, which ignores a signal that finds
        it idle. A proxy may hang up first and pass the cancel on later, so there only its effect is proof.
        """
        is_settled = len(self.sent) <= spent
        if self._session.is_direct:
            return all([has_hung_up(self._cut_at) for has_hung_up in self.sent]) or is_settled
        if self.sent and is_settled:  # the server signals twice, and the second signal may be a moment late
            self.sent[0](Clock.now() + _PROXY_WAIT)
        return is_settled


def _may_have_committed(loan: Loan, is_after_copy: bool) -> bool:
    """Return whether the statement that has just failed may have committed something first."""
    if loan.last.commits:
        return loan.last.count > 1 and loan.is_write_pending
    if is_after_copy:
        return loan.is_write_pending and loan.session.pgconn.transaction_status == IDLE
    return _procedure_may_have_committed(loan)


def _procedure_may_have_committed(loan: Loan) -> bool:
    return loan.is_procedure_pending and not (loan.in_transaction or loan.is_wrapped)


def _after_vain_cancel(conn: Any, loan: Loan, cancels: _Cancels) -> Exchange[None]:
    """Deal with an exchange that has succeeded in spite of a cancel."""
    pgconn = loan.session.pgconn
    is_settled, is_over = cancels.settle(spent=False), outcome.has_ended(conn, loan)
    is_doubtful = False
    # The server takes a commit for a success even if the cancel has ended its wait for a standby.
    if loan.is_write_pending and (is_over or loan.last.commits):
        try:
            is_doubtful = yield from cancels.run(protocol.ask(pgconn, _HAS_STANDBY))
        except psycopg.Error:
            is_doubtful = True
    if not is_settled:
        _give_up(conn, loan)
    if is_doubtful:
        loan.is_unreplicated = False
        loan.deadline_struck("the deadline ended a commit's wait for a synchronous standby")
        raise outcome.unreplicated()
    if loan.session.is_lost and not is_over:
        raise _unknown(loan, cancels.limit, "was cut in a pipeline, and may have been committed")


def _give_up(conn: Any, loan: Loan) -> None:
    """Keep a cancel that may yet arrive from hitting a statement or a commit."""
    loan.session.invalidate(CloseReason.CUT, _STRAY_DETAIL)
    loan.has_stray_cancel = True
    is_uncommitted = loan.is_write_pending and loan.session.pgconn.transaction_status == ACTIVE
    if conn._pipeline and conn._autocommit and is_uncommitted:  # its next Sync would commit
        loan.session.hang_up(CloseReason.CUT, _STRAY_DETAIL)


def stray_cancel() -> psycopg.Error:
    """Return the error for work that is refused on a connection which a late cancel may reach."""
    return psycopg.OperationalError(
        f"the pool ended this loan, since {_STRAY_DETAIL}. Nothing more was run or committed. Borrow again."
    )


def _unknown(loan: Loan, limit: Limit, what: str) -> CommitOutcomeUnknown:
    message = f"the deadline of {limit.seconds:g} s has passed, so the statement {what}"
    loan.deadline_struck(message)
    return CommitOutcomeUnknown(f"{message}. Look in the database before you repeat it.")


def _abort(conn: Any, loan: Loan) -> Exchange[None]:
    """Make the open transaction fail. In a pipeline, a Sync would commit even one that had no BEGIN."""
    if conn._pipeline or loan.session.pgconn.transaction_status == INTRANS:
        with suppress(psycopg.DataError, psycopg.errors.InFailedSqlTransaction):
            yield from protocol.command(conn, _ABORT)


def _is_listening(session: Any) -> bool:
    """Return whether an exchange that is waiting has asked for nothing, and so waits for notifications."""
    return session.pgconn.transaction_status != ACTIVE and not session.pgconn.pipeline_status


def _is_mid_transfer(loan: Loan) -> bool:
    """Return whether a stream() or a COPY is under way between two exchanges."""
    pgconn = loan.session.pgconn
    return pgconn.transaction_status == ACTIVE and not pgconn.pipeline_status


def _stop_transfer(conn: Any, loan: Loan, limit: Limit) -> Exchange[NoReturn]:
    """Fail a COPY, or drop the rows that have yet to be read. Then abort the transaction, and raise."""
    pgconn, results = loan.session.pgconn, list[PGresult]()
    while True:
        if pgconn.is_busy():
            is_waiting = True
        elif (result := pgconn.get_result()) is None:
            break
        elif result.status == ExecStatus.COPY_OUT:
            is_waiting = pgconn.get_copy_data(1)[0] == 0
        elif result.status == ExecStatus.COPY_IN:
            is_waiting, loan.was_copy_cancelled = False, True
            pgconn.put_copy_end(b"the deadline has passed")
            yield from protocol.flush(pgconn)
        else:
            is_waiting, results = False, [result] if result.status == protocol.FATAL_ERROR else results
        if is_waiting and (yield protocol.READABLE):
            pgconn.consume_input()
    protocol.raise_first_error(pgconn, results)
    if pgconn.transaction_status == IDLE and loan.is_write_pending:
        raise _unknown(loan, limit, "lost its remaining rows, though whatever it wrote was committed")
    yield from _abort(conn, loan)
    raise exceeded(loan, limit, "the remaining rows were dropped")
