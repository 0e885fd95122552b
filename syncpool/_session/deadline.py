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
from psycopg import generators
from psycopg.abc import PQGen
from psycopg.pq.abc import PGconn, PGresult

from .._runtime.clock import Clock
from .._runtime.deadlines import Limit, current_limit
from ..errors import CommitOutcomeUnknown, DeadlineExceeded
from ..events import CloseReason
from . import outcome
from .driver_session import DriverSession
from .protocol import ACTIVE, IDLE, INTRANS, NEVER, NoAnswer, answers, ask, raise_first_error, until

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
_ROW_READS = ("_stream_fetchone_gen", "_read_gen", "_read_row_gen")
#: The waits that end with a Sync, when they are in a pipeline.
_SYNCS = ("_sync_gen", "_enter_gen", "_exit_gen", "_commit_gen", "_rollback_gen", "_tpc_prepare_gen")


def passed_limit() -> Limit | None:
    """Return the caller's deadline, if it has passed."""
    limit = current_limit()
    return limit if limit is not None and Clock.now() >= limit.expires_at else None


def cut_time(limit: Limit) -> float:
    """Return when to give up on an exchange that begins now."""
    return max(limit.expires_at, Clock.now()) + GRACE


def exceeded(session: DriverSession, limit: Limit, consequence: str) -> DeadlineExceeded:
    """Return the error for a deadline that has passed, and note it on the session."""
    message = f"the deadline of {limit.seconds:g} s has passed, so {consequence}"
    session.activity.deadline_struck(message)
    return DeadlineExceeded(message)


def has_ended(conn: Any, pgconn: PGconn, wait: str) -> bool:
    """Return whether the wait of this name, which is over, has left no transaction open."""
    if conn._pipeline is None:  # a pipeline that is not the borrower's holds the reset of a query()
        return pgconn.transaction_status == IDLE or bool(pgconn.pipeline_status)
    return wait in _SYNCS and pgconn.transaction_status == IDLE and not conn._pipeline.result_queue


def refuse_statement(
    conn: Any, session: DriverSession, limit: Limit, consequence: str = "the statement was not sent"
) -> PQGen[NoReturn]:
    """Abort the open transaction, and raise."""
    has_committed = conn._pipeline and _procedure_may_have_committed(session)
    yield from _abort(conn, session)
    if has_committed:
        raise _unknown(session, limit, "was stopped, and a procedure may have committed some of its work")
    raise exceeded(session, limit, consequence)


def refuse_commit(conn: Any, session: DriverSession, limit: Limit) -> PQGen[NoReturn]:
    """Roll back in place of a commit, and raise."""
    if conn._pipeline:
        yield from _abort(conn, session)
    if session.pgconn.transaction_status == IDLE:
        raise exceeded(session, limit, "nothing was committed")
    session.statements.forget()
    yield from conn._exec_command(b"ROLLBACK")
    if conn._pipeline:
        yield from conn._pipeline._sync_gen()
    raise rolled_back(session, limit)


def rolled_back(session: DriverSession, limit: Limit) -> DeadlineExceeded:
    return exceeded(session, limit, "the transaction was rolled back, and not committed")


def bounded(conn: Any, gen: PQGen[_Value], session: DriverSession, limit: Limit) -> PQGen[_Value]:
    """Run one of psycopg's exchanges under a deadline, which may have passed already."""
    pgconn, name = session.pgconn, getattr(gen, "__name__", "")
    if name == "notifies":
        with suppress(NoAnswer):
            if Clock.now() < limit.expires_at:
                return (yield from until(gen, limit.expires_at))
        gen = refuse_statement(conn, session, limit, "the wait for notifications has ended")
    elif Clock.now() >= limit.expires_at:
        if name in ("copy_to", "copy_end"):
            if pgconn.transaction_status != ACTIVE:
                raise exceeded(session, limit, "the COPY was cancelled")
            gen = generators.copy_end(pgconn, b"the deadline has passed")  # type: ignore[assignment]
        elif name in _ROW_READS and pgconn.transaction_status == ACTIVE:
            gen = _stop_reading(conn, session, limit, name)
    cancels = _Cancels(session, limit)
    try:
        value = yield from cancels.run(gen)
        if cancels.sent and name in _ROW_READS and pgconn.transaction_status == ACTIVE:
            yield from cancels.run(_stop_reading(conn, session, limit, name))
    except Exception as error:
        is_cancel = isinstance(error, psycopg.errors.QueryCanceled) and not isinstance(
            error, DeadlineExceeded
        )
        is_cancel = is_cancel and Clock.now() >= limit.expires_at
        if is_cancel and pgconn.transaction_status == ACTIVE and not pgconn.pipeline_status:
            # stream() stops reading at the error, and would then send a cancel of its own.
            yield from cancels.run(answers(pgconn, []))
        # psycopg trips over a cancel's error that follows the end of a COPY, and so perhaps its commit.
        is_after_copy = "cannot mix COPY" in str(error) or (
            name == "copy_end" and isinstance(error, ValueError)
        )
        may_have_committed = cancels.sent and _may_have_committed(session, is_after_copy)
        if session.is_lost:
            raise
        if not cancels.settle(spent=is_cancel and "user request" in str(error)):
            _give_up(conn, session)
        if may_have_committed:
            raise _unknown(
                session, limit, "was cancelled, and may have committed some or all of its work"
            ) from error
        if is_cancel:
            raise exceeded(session, limit, "the statement was cancelled") from error.with_traceback(None)
        raise
    if cancels.sent:
        yield from _after_vain_cancel(conn, session, cancels, name)
    return value


class _Cancels:
    """Runs the parts of one exchange. It cancels them at the deadline, and cuts them if no answer follows."""

    def __init__(self, session: DriverSession, limit: Limit) -> None:
        self._session = session
        self.limit = limit
        self._cancel_at, self._cut_at = 0.0, NEVER
        #: Behind a proxy, a cancel that comes too late costs the connection, so a short statement may finish.
        self._lag = 0.0 if session.is_direct else _FIRST_PAUSE
        #: For each cancel, what `start_cancel` has returned.
        self.sent: list[Callable[[float], bool]] = []

    def run(self, gen: PQGen[_Value]) -> PQGen[_Value]:
        session, limit = self._session, self.limit
        activity = session.activity
        # Anything but a clean-up that such an exchange may send is refused.
        is_clean_up = Clock.now() >= limit.expires_at and session.pgconn.transaction_status != ACTIVE
        try:
            wanted = next(gen)
            while True:
                wanted = gen.send((yield wanted))
                if (now := Clock.now()) < limit.expires_at + self._lag or activity.is_two_phase:
                    continue
                self._cut_at = min(self._cut_at, now + GRACE)
                if now >= self._cut_at:
                    activity.deadline_struck(CUT_DETAIL)
                    session.cut(CloseReason.CUT, CUT_DETAIL)  # so the next read fails
                    self._cut_at = now + GRACE
                elif now >= self._cancel_at and not (is_clean_up or activity.is_committing):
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


def _may_have_committed(session: DriverSession, is_after_copy: bool) -> bool:
    """Return whether the statement that has just failed may have committed something first."""
    statements = session.statements
    if statements.last.commits:
        return statements.last.count > 1 and statements.is_write_pending
    if is_after_copy:
        return statements.is_write_pending and session.pgconn.transaction_status == IDLE
    return _procedure_may_have_committed(session)


def _procedure_may_have_committed(session: DriverSession) -> bool:
    activity = session.activity
    return session.statements.is_procedure_pending and not (activity.in_transaction or activity.is_wrapped)


def _after_vain_cancel(conn: Any, session: DriverSession, cancels: _Cancels, wait: str) -> PQGen[None]:
    """Deal with an exchange that has succeeded in spite of a cancel."""
    pgconn, statements = session.pgconn, session.statements
    is_settled, is_over = cancels.settle(spent=False), has_ended(conn, pgconn, wait)
    is_doubtful = False
    # The server takes a commit for a success even if the cancel has ended its wait for a standby.
    if statements.is_write_pending and (is_over or statements.last.commits):
        try:
            is_doubtful = yield from cancels.run(ask(pgconn, _HAS_STANDBY))
        except psycopg.Error:
            is_doubtful = True
    if not is_settled:
        _give_up(conn, session)
    if is_doubtful:
        session.activity.take_unreplicated()
        session.activity.deadline_struck("the deadline ended a commit's wait for a synchronous standby")
        raise outcome.unreplicated()
    if session.is_lost and not is_over:
        raise _unknown(session, cancels.limit, "was cut in a pipeline, and may have been committed")


def _give_up(conn: Any, session: DriverSession) -> None:
    """Keep a cancel that may yet arrive from hitting a statement or a commit."""
    session.invalidate(CloseReason.CUT, _STRAY_DETAIL)
    session.activity.cancel_went_astray()
    is_uncommitted = session.statements.is_write_pending and session.pgconn.transaction_status == ACTIVE
    if conn._pipeline and conn._autocommit and is_uncommitted:  # its next Sync would commit
        session.hang_up(CloseReason.CUT, _STRAY_DETAIL)


def stray_cancel() -> psycopg.Error:
    """Return the error for work that is refused on a connection which a late cancel may reach."""
    return psycopg.OperationalError(
        f"the pool ended this loan, since {_STRAY_DETAIL}. Nothing more was run or committed. Borrow again."
    )


def _unknown(session: DriverSession, limit: Limit, what: str) -> CommitOutcomeUnknown:
    message = f"the deadline of {limit.seconds:g} s has passed, so the statement {what}"
    session.activity.deadline_struck(message)
    return CommitOutcomeUnknown(f"{message}. Look in the database before you repeat it.")


def _abort(conn: Any, session: DriverSession) -> PQGen[None]:
    """Make the open transaction fail. In a pipeline, a Sync would commit even one that had no BEGIN."""
    if conn._pipeline or session.pgconn.transaction_status == INTRANS:
        with suppress(psycopg.DataError, psycopg.errors.InFailedSqlTransaction):
            yield from conn._exec_command(_ABORT)
            if conn._pipeline:
                yield from conn._pipeline._sync_gen()


def _stop_reading(conn: Any, session: DriverSession, limit: Limit, wait: str) -> PQGen[NoReturn]:
    """Drop the rows that a stream() or a COPY has yet to read, abort the transaction, and raise."""
    pgconn, results = session.pgconn, list[PGresult]()
    while wait != "_stream_fetchone_gen" and pgconn.transaction_status == ACTIVE:
        yield from generators.copy_from(pgconn)
    yield from answers(pgconn, results)
    raise_first_error(pgconn, results)
    if pgconn.transaction_status == IDLE and session.statements.is_write_pending:
        raise _unknown(session, limit, "lost its remaining rows, though whatever it wrote was committed")
    yield from _abort(conn, session)
    raise exceeded(session, limit, "the remaining rows were dropped")
