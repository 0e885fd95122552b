"""``connection.run()``: the pool's retries, on the loan that Django keeps between queries."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import psycopg
from django.db import Error, connections
from django.db.transaction import TransactionManagementError, atomic

from .._config.options import plain_function
from .._pool import retry
from .._runtime.scope import Scope
from .._session import holdings as state
from .._session.connection import loan_of
from . import config, requests

_Value = TypeVar("_Value")


def run(
    self: Any,
    fn: Callable[[], _Value],
    attempts: int = 3,
    *,
    isolation_level: psycopg.IsolationLevel | str | None = None,
) -> _Value:
    """Call ``fn()`` inside ``atomic()``, and return the result. Try again where `ConnectionPool.run` would.

    :param fn: The work. It may run more than once, so leave other effects to ``on_commit()``.
    :param attempts: The most times to call it.
    :param isolation_level: That of each attempt's transaction, such as ``"serializable"``.
    :raises TransactionManagementError: A transaction is open, other than a ``TestCase``'s own.
    """
    return retry.run(partial(_once, self, plain_function("fn", fn)), attempts, isolation_level, Error)


def _once(wrapper: Any, function: Callable[[], _Value], attempt: retry.Attempt) -> _Value:
    # What an attempt writes in another alias's open transaction would not be rolled back either.
    for other in connections.all(initialized_only=True):
        if _is_in_transaction(other) or (other is wrapper and other.in_atomic_block and attempt.level):
            raise TransactionManagementError(
                f"run() needs a transaction of its own, and {other.alias!r} has one open or autocommit off. "
                "Call it outside atomic(). Under ATOMIC_REQUESTS, mark the view with non_atomic_requests. To "
                "test an isolation_level, use TransactionTestCase."
            )
    if wrapper.in_atomic_block:  # a TestCase's, which no attempt can begin again
        with atomic(wrapper.alias):
            return _call(wrapper, function)
    wrapper.close_if_health_check_failed()
    wrapper.get_autocommit()  # which borrows, as atomic() would
    if (loan := loan_of(conn := wrapper.connection)) is None:
        raise config.refusal(wrapper, "run() needs a connection from the pool, and this one is not")
    attempt.scope.has_committed = False  # the receivers of `connection_created` run for every loan anyway
    attempt.has_state, usual_level = _has_state(conn), conn.isolation_level
    attempt.watch(conn)
    try:
        with atomic(wrapper.alias):
            try:
                with wrapper.wrap_database_errors:
                    conn.isolation_level = attempt.level or usual_level
                result: _Value = attempt.call(_call, wrapper, function)
                # The transaction ends here, so that no error of a hook is taken for the commit's.
                with wrapper.wrap_database_errors:
                    conn.commit()
                attempt.commits.may_have_committed = True  # whatever a hook raises
                hooks, wrapper.run_on_commit = wrapper.run_on_commit, []
                if conn.closed:  # lost just after the commit, which stands
                    _return_if_unfit(wrapper, attempt)
            except BaseException:
                with suppress(psycopg.Error):
                    conn.rollback()
                _return_if_unfit(wrapper, attempt)
                raise
            finally:
                loan.commit_watch = None
                with suppress(psycopg.Error):
                    conn.isolation_level = usual_level
    finally:
        if loan.commit_watch:  # atomic() could not begin
            loan.commit_watch, attempt.commits.may_have_committed = None, False
            _return_if_unfit(wrapper, attempt)
    wrapper.run_on_commit = hooks
    wrapper.run_and_clear_commit_hooks()
    return result


def _call(wrapper: Any, function: Callable[[], _Value]) -> _Value:
    result = function()
    if wrapper.needs_rollback:
        raise TransactionManagementError(
            "nothing was committed: run()'s function has marked the transaction for rollback, or has caught "
            "an error that did. To carry on after an error, catch it outside an inner atomic()."
        )
    return result


def _is_in_transaction(wrapper: Any) -> bool:
    if wrapper.atomic_blocks:
        return not wrapper.atomic_blocks[-1]._from_testcase
    is_manual = not (wrapper.autocommit if wrapper.connection else wrapper.settings_dict["AUTOCOMMIT"])
    return is_manual or state.is_in_transaction(wrapper.connection)


def _has_state(conn: Any) -> bool:
    """Return whether the caller's SQL has left anything on the session. If in doubt, it has."""
    found = Scope(None)
    with suppress(psycopg.Error):
        if not (state.traces_of(conn).session_names or state.held(conn)) and state.hand_over(conn, found):
            return any(layer.settings for layer in found.layers)
    return True


def _return_if_unfit(wrapper: Any, attempt: retry.Attempt) -> None:
    """End an attempt's loan, unless it can serve the next attempt or has what the caller counts on."""
    conn = wrapper.connection
    if conn.closed and attempt.has_state and (request := requests.current_request()):
        state.refuse_more(conn, request, "a setting, a lock or the like")
    if conn.closed or (
        not attempt.has_state and (attempt.needs_new_connection or state.traces_of(conn).locks)
    ):
        wrapper.close()
