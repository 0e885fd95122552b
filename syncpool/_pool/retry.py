"""Runs a function in a transaction, again if nothing can have been committed and another try may work."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

import psycopg
from psycopg.errors import DeadlockDetected, ReadOnlySqlTransaction, SerializationFailure

from .._runtime.backoff import backoff
from .._runtime.clock import Clock
from .._runtime.scope import Scope, current_scope
from .._session.outcome import Fenced
from .._session.release import MIN_CLEANUP_TIME
from .._session.statements import is_stale
from ..errors import CommitOutcomeUnknown, DeadlineExceeded, one_line
from . import control
from .attempt import RetryAttempt
from .checkout import binding_deadline
from .context import CheckoutContext
from .handle import PoolHandle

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
        attempt = None
        try:
            with context as conn:
                attempt = RetryAttempt.begin(conn)
                try:
                    return function(conn)
                except ReadOnlySqlTransaction:
                    attempt.ask_why_write_was_refused(conn, Clock.now() + MIN_CLEANUP_TIME)
                    raise
        except psycopg.Error as error:
            failures += 1
            # With no attempt, it is the checkout that failed, and that has had its whole timeout.
            if (
                attempt is None
                or failures >= attempts
                or scope.has_committed
                or not _is_worth_retrying(error, attempt)
            ):
                raise
            if attempt.demoted and (local := handle.existing()) and not local.source.follows_primary:
                control.drain(local)  # new connections look the name up again
            pause = backoff(failures - 1)
            if binding_deadline(Clock.now() + pause):  # this error says more than the next attempt's would
                raise
            handle.reporter.error(f"run() is trying again after: {one_line(error)}", error, logging.INFO)
        time.sleep(pause)


def _is_worth_retrying(error: psycopg.Error, attempt: RetryAttempt) -> bool:
    if (
        attempt.committed
        or attempt.ran_too_long
        or isinstance(error, (CommitOutcomeUnknown, DeadlineExceeded))
    ):
        return False
    if isinstance(error, ReadOnlySqlTransaction):
        return attempt.demoted
    if isinstance(error, (SerializationFailure, DeadlockDetected, Fenced)) or is_stale(error):
        return True
    is_fatal = error.diag.severity_nonlocalized == "FATAL"
    return attempt.lost and (is_fatal or isinstance(error, psycopg.OperationalError))
