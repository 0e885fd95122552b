"""Runs a function in a transaction, again if nothing can have been committed and another try may work."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import psycopg
from psycopg import IsolationLevel
from psycopg.errors import DeadlockDetected, PipelineAborted, ReadOnlySqlTransaction, SerializationFailure

from .._config import options as checked
from .._connect import server
from .._runtime.backoff import backoff
from .._runtime.clock import Clock
from .._runtime.scope import Scope, current_scope
from .._session import protocol
from .._session.connection import is_in_use, pool_of
from .._session.loan import Loan
from .._session.outcome import CommitWatch, Fenced
from .._session.release import MIN_CLEANUP_TIME
from .._session.statements import is_stale
from ..errors import CommitOutcomeUnknown, ConnectionClosed, DeadlineExceeded, one_line
from ..events import CloseReason
from .checkout import binding_deadline
from .context import CheckoutContext

_TRANSACTION_TIMEOUT = "25P04"
_LOST = CloseReason.LOST, CloseReason.CUT, CloseReason.UNRESPONSIVE
_LINK_ERRORS = psycopg.OperationalError, PipelineAborted, ConnectionClosed, protocol.NoAnswer
_Value = TypeVar("_Value")


class Attempt:
    """One call of the function, and the loans that it runs on."""

    #: The caller has left settings, a lock or the like on a connection, which no other would have.
    has_state = is_demoted = False

    def __init__(self, level: IsolationLevel | None, wrapper: type[Exception], scope: Scope) -> None:
        self.level, self.scope, self._wrapper = level, scope, wrapper
        self.commits = CommitWatch()
        self.loans: dict[Any, Loan] = {}
        self._writers = scope.writers = set()

    def watch(self, conn: Any) -> None:
        """Note a connection that the function is about to use."""
        self.loans[conn], conn._loan.commit_watch = conn._loan, self.commits

    def call(self, function: Callable[..., _Value], *args: object) -> _Value:
        """Call a function. If a write is refused, find out why while its connection is still on loan."""
        try:
            return function(*args)
        except Exception as error:
            if isinstance(self.cause_of(error), ReadOnlySqlTransaction):
                self.is_demoted = any(_is_demoted(*each) for each in self.loans.items())
            raise

    def cause_of(self, error: Exception) -> object:
        """Return the driver's error inside an ORM's, or else the error itself."""
        return (
            error
            if isinstance(error, psycopg.Error)
            else isinstance(error, self._wrapper) and error.__cause__
        )

    @property
    def needs_new_connection(self) -> bool:
        sessions = [loan.session for loan in self.loans.values()]
        return self.is_demoted or any(each.fence_reason or each.invalid_reason in _LOST for each in sessions)

    def may_repeat(self, error: psycopg.Error) -> bool:
        if self.scope.has_committed or self.commits.may_have_committed:
            return False
        # The rollback has not undone a write on another loan, which its borrower is still going to commit.
        for loan in self._writers - {*self.loans.values()}:
            is_read_only = loan.is_read_only or loan.session.is_read_only
            if loan.is_write_pending and loan.session.loan is loan and not is_read_only:
                return False
        if self.has_state and self.needs_new_connection:
            return False
        if isinstance(error, ReadOnlySqlTransaction):
            return self.is_demoted
        # With no loan, it is the checkout that failed, and that has had its whole timeout.
        return any(_may_pass(error, loan) for loan in self.loans.values())


def run(
    once: Callable[[Attempt], _Value],
    attempts: int,
    level: object,
    wrapper: type[Exception] = psycopg.Error,
    timeout: float | None = None,
) -> _Value:
    """Call `once` until it works or must not be repeated. An ORM wraps the driver's errors in `wrapper`."""
    attempts, level, failures = checked.count("attempts", attempts, 1), checked_level(level), 0
    scope = Scope(current_scope())  # it hears of commits on other connections too
    try:
        scope.open()
        while True:
            attempt = Attempt(level, wrapper, scope)
            try:
                return once(attempt)
            except Exception as error:
                cause, pause, failures = attempt.cause_of(error), backoff(failures), failures + 1
                if failures >= attempts or not (
                    isinstance(cause, psycopg.Error) and attempt.may_repeat(cause)
                ):
                    raise
                for conn, loan in attempt.loans.items():
                    handle = pool_of(conn)._handle
                    local = attempt.is_demoted and loan.is_demoted and handle.existing()
                    if local and not local.source.follows_primary:
                        local.connector.drain()  # new connections look the name up again
                    if not _await_server(conn, loan, timeout):
                        raise
                if binding_deadline(
                    Clock.now() + pause
                ):  # this error says more than the next attempt's would
                    raise
                handle.reporter.error(f"run() is trying again after: {one_line(cause)}", cause, logging.INFO)
            time.sleep(pause)
    finally:
        scope.close()


def on_new_loan(context: CheckoutContext, function: Callable[[Any], _Value], attempt: Attempt) -> _Value:
    """Make one attempt of a pool's own `run`."""
    with context as conn:
        conn._autocommit = False
        if attempt.level:
            conn.isolation_level = attempt.level
        attempt.watch(conn)
        return attempt.call(function, conn)


def checked_level(level: object) -> IsolationLevel | None:
    if level is None or isinstance(level, IsolationLevel):
        return level
    if found := IsolationLevel.__members__.get(str(level).upper().replace(" ", "_")):
        return found
    raise ValueError(
        f"isolation_level must be 'read committed', 'repeatable read' or 'serializable', not {level!r}"
    )


def _await_server(conn: Any, loan: Loan, timeout: float | None) -> bool:
    """Wait for a lost server that is behind a pooler. Return False if it isn't back in time.

    A checkout waits for any other. But a pooler lets clients in without its server, and fails them at once,
    which would use up the attempts. A replica's next loan may be on another server.
    """
    if not (loan.session.route.has_pooler and loan.session.invalid_reason in _LOST) or conn.read_only:
        return True
    pool, failures = pool_of(conn), 0
    end = Clock.now() + (pool.timeout if timeout is None else timeout)
    while not pool.closed:
        with suppress(psycopg.OperationalError):
            return bool(pool.query("select 1", timeout=max(end - Clock.now(), 0)))
        pause, failures = backoff(failures), failures + 1
        if Clock.now() + pause > end or binding_deadline(Clock.now() + pause):
            break
        time.sleep(pause)
    return False


def _may_pass(error: psycopg.Error, loan: Loan) -> bool:
    """Return whether another attempt may not meet this error."""
    session = loan.session
    if isinstance(error, (CommitOutcomeUnknown, DeadlineExceeded)):
        return False
    if session.fatal_sqlstate == _TRANSACTION_TIMEOUT:  # the next attempt would run as long
        return False
    if isinstance(error, (SerializationFailure, DeadlockDetected, Fenced)) or is_stale(error):
        return True
    # An error of another class has a cause of its own, even if the connection has been lost as well.
    is_of_link = type(error) in _LINK_ERRORS or (
        error.sqlstate and isinstance(error, psycopg.OperationalError)
    )
    return session.invalid_reason in _LOST and bool(is_of_link or error.diag.severity_nonlocalized == "FATAL")


def _is_demoted(conn: Any, loan: Loan) -> bool:
    """Return whether a write failed because the server no longer takes any.

    What a pooler reports may be another server's greeting, so there this asks by SQL. Sharing a message with
    the rollback keeps the question on the server that refused the write.
    """
    if conn.read_only or not loan.is_demoted:
        return False
    session = loan.session
    if not session.route.has_pooler:
        return True
    if not is_in_use(conn):
        session.statements.forget()
        with suppress(psycopg.Error):
            answer = protocol.execute(
                session.pgconn, b"rollback;" + server.ROLE, Clock.now() + MIN_CLEANUP_TIME
            )
            loan.is_demoted = bool(server.read(answer).refusal)
            return loan.is_demoted
    return False
