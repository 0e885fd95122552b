"""Runs a function in a transaction, again if nothing can have been committed and another try may work."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import psycopg
from psycopg.errors import DeadlockDetected, ReadOnlySqlTransaction, SerializationFailure

from .._connect import server
from .._runtime.backoff import backoff
from .._runtime.clock import Clock
from .._runtime.scope import Scope, current_scope
from .._session import protocol
from .._session.connection import loan_of
from .._session.loan import Loan
from .._session.outcome import CommitWatch, Fenced
from .._session.release import MIN_CLEANUP_TIME
from .._session.statements import is_stale
from ..errors import CommitOutcomeUnknown, DeadlineExceeded, one_line
from ..events import CloseReason
from .checkout import binding_deadline
from .context import CheckoutContext
from .handle import PoolHandle

_TRANSACTION_TIMEOUT = "25P04"
_Value = TypeVar("_Value")


def run(
    handle: PoolHandle, context: CheckoutContext, function: Callable[[Any], _Value], attempts: int
) -> _Value:
    scope = Scope(current_scope())  # it hears of commits on other connections too
    try:
        scope.open()
        return _run(handle, context, function, attempts, scope)
    finally:
        scope.close()


def _run(
    handle: PoolHandle,
    context: CheckoutContext,
    function: Callable[[Any], _Value],
    attempts: int,
    scope: Scope,
) -> _Value:
    failures = 0
    while True:
        loan, watch, is_demoted = None, CommitWatch(), False
        try:
            with context as conn:
                loan, conn._autocommit = conn._loan, False
                loan.commit_watch = watch
                try:
                    return function(conn)
                except ReadOnlySqlTransaction:
                    is_demoted = _is_demoted(conn)
                    raise
        except psycopg.Error as error:
            failures += 1
            # With no loan, it is the checkout that failed, and that has had its whole timeout.
            if loan is None or failures >= attempts or scope.has_committed or watch.may_have_committed:
                raise
            if not (is_demoted if isinstance(error, ReadOnlySqlTransaction) else _may_pass(error, loan)):
                raise
            if is_demoted and (local := handle.existing()) and not local.source.follows_primary:
                local.connector.drain()  # new connections look the name up again
            pause = backoff(failures - 1)
            if binding_deadline(Clock.now() + pause):  # this error says more than the next attempt's would
                raise
            handle.reporter.error(f"run() is trying again after: {one_line(error)}", error, logging.INFO)
        time.sleep(pause)


def _may_pass(error: psycopg.Error, loan: Loan) -> bool:
    """Return whether another attempt may not meet this error."""
    session = loan.session
    if isinstance(error, (CommitOutcomeUnknown, DeadlineExceeded)):
        return False
    if session.fatal_sqlstate == _TRANSACTION_TIMEOUT:  # the next attempt would run as long
        return False
    if isinstance(error, (SerializationFailure, DeadlockDetected, Fenced)) or is_stale(error):
        return True
    is_lost = session.invalid_reason in (CloseReason.LOST, CloseReason.CUT, CloseReason.UNRESPONSIVE)
    return is_lost and (
        error.diag.severity_nonlocalized == "FATAL" or isinstance(error, psycopg.OperationalError)
    )


def _is_demoted(conn: Any) -> bool:
    """Return whether a write failed because the server no longer takes any.

    What a pooler reports may be another server's greeting, so there this asks by SQL. Sharing a message with
    the rollback keeps the question on the server that refused the write.
    """
    if (loan := loan_of(conn)) is None or not loan.is_demoted:
        return False
    session = loan.session
    if not session.route.has_pooler:
        return True
    if not conn.lock.locked() and session.pgconn.transaction_status in (protocol.IDLE, protocol.INERROR):
        session.statements.forget()
        with suppress(psycopg.Error):
            answer = protocol.execute(
                session.pgconn, b"rollback;" + server.ROLE, Clock.now() + MIN_CLEANUP_TIME
            )
            loan.is_demoted = bool(server.read(answer).refusal)
            return loan.is_demoted
    return False
