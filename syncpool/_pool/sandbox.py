"""For tests: lends one session again and again, inside a transaction that is never committed."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from typing import Any

import psycopg

from .._runtime.scope import Guard
from .._session.connection import PooledConnection, checkout_of
from .._session.deadline import passed_for, rolled_back
from .._session.loan import Loan
from .._session.outcome import guards_of
from .._session.protocol import INERROR
from .._session.query import ask
from .checkout import CallSite, CheckoutOptions, ThreadId, current_thread_id

# Runs the checks that a commit would, and leaves them deferred for the next loan.
_CHECK_DEFERRED = "savepoint checks; set constraints all immediate; rollback to checks; release checks"


@dataclass(eq=False)
class _Borrower:
    lender: Sandbox
    session: Any
    options: CheckoutOptions
    thread: ThreadId
    conn: Any = None
    loan: Any = None
    #: Where its present transaction began.
    savepoint: str = ""
    is_dirty: bool = False
    #: The locks under which that has written.
    guards: Sequence[Guard] = ()


class Sandbox:
    """Stands in for a pool. Each loan has a connection object of its own, and a savepoint for a transaction.

    A rollback undoes all that has been written since its savepoint, so a loan that has written nothing sends
    none.
    """

    def __init__(self, conn: Any) -> None:
        self._conn, self._loan, self._session = conn, conn._loan, conn._loan.session
        self.options = checkout_of(conn).lender.options
        self._numbers = itertools.count()
        self._borrowers: list[_Borrower] = []
        self._lock = threading.RLock()
        conn.autocommit = False
        # With the transaction begun, no transaction() block can commit.
        Context().run(conn.execute, "savepoint syncpool_base")
        self._loan.is_sandbox = True
        self._loan.take_settings()

    def acquire(self, pool: object, options: CheckoutOptions, site: CallSite) -> PooledConnection:
        borrower = _Borrower(self, self._session, options, current_thread_id())
        conn = borrower.conn = self._session.lend(
            object.__new__(self._conn.__class__), self._session.borrower, pool
        )
        # The borrowers share the lock and the loan, except for each one's scope and settings.
        conn._loan, conn._checkout, conn.lock = Loan(self._session), borrower, self._conn.lock
        conn._loan.__dict__, conn._loan.own_settings = self._loan.__dict__, options.settings or {}
        conn._autocommit, borrower.loan = False, conn._loan
        conn.commit, conn.rollback = partial(self._commit, borrower), partial(self._roll_back, borrower)
        conn.wait = partial(self._wait, borrower, conn.wait)
        with self._lock:
            self._begin(borrower)
            self._borrowers.append(borrower)
        return borrower.conn  # type: ignore[no-any-return]

    def release(self, conn: PooledConnection, borrower: _Borrower, commit: bool) -> None:
        with self._lock:
            if borrower not in self._borrowers or self._conn.closed:
                return
            try:
                self._loan.commit_watch = self._loan.final = None
                (self._commit if commit else self._roll_back)(borrower)
            finally:
                self._borrowers.remove(borrower)
                if not (self._borrowers or self._conn.closed):
                    self._loan.traces = None
                    self._run("release syncpool_base; savepoint syncpool_base")

    def close(self) -> None:
        """Stop the loans that are still open from reaching the session."""
        with self._lock:
            while self._borrowers:
                self._borrowers.pop().conn._loan = None

    def _wait(self, borrower: _Borrower, wait: Any, *args: Any, **kwargs: Any) -> Any:
        self._loan.nothing_pending()
        try:
            return wait(*args, **kwargs)
        finally:
            borrower.is_dirty |= self._loan.is_write_pending
            borrower.guards = [*dict.fromkeys([*borrower.guards, *self._loan.guards])]

    def _begin(self, borrower: _Borrower) -> None:
        borrower.savepoint, borrower.is_dirty, borrower.guards = f"syncpool_{next(self._numbers)}", False, ()
        self._run(f"savepoint {borrower.savepoint}")

    def _commit(self, borrower: _Borrower) -> None:
        with self._lock:
            if borrower not in self._borrowers or not (borrower.is_dirty or self._has_failed()):
                return
            try:
                self._run(_CHECK_DEFERRED, in_time=True)
                self._check_locks(borrower)
            except psycopg.Error:
                self._roll_back(borrower)
                raise
            borrower.loan.note_commit(borrower.conn)
            for each in self._borrowers:
                if each is borrower or not (each.is_dirty or each.conn._num_transactions):
                    self._begin(each)

    def _check_locks(self, borrower: _Borrower) -> None:
        """Raise if a lock is known to be lost. Asking the server would hold up the lock's next holder."""
        self._loan.nothing_pending()
        for guard in (*borrower.guards, *guards_of(borrower.conn, borrower.loan)):
            if error := guard.failure():
                raise error

    def _roll_back(self, borrower: _Borrower) -> None:
        with self._lock:
            if (
                borrower not in self._borrowers
                or self._conn.closed
                or not (borrower.is_dirty or self._has_failed())
            ):
                return
            self._run(f"rollback to {borrower.savepoint}")
            self._loan.unwound()
            self._session.statements.forget()
            borrower.is_dirty, borrower.guards = False, ()
            for each in self._borrowers:  # the later savepoints have gone
                if int(each.savepoint.rpartition("_")[2]) > int(borrower.savepoint.rpartition("_")[2]):
                    self._begin(each)

    def _has_failed(self) -> bool:
        return bool(self._session.pgconn.transaction_status == INERROR)

    def _run(self, sql: str, in_time: bool = False) -> None:
        """Run SQL with no deadline, which would abort the test's work. With `in_time`, raise after one."""
        if in_time and (limit := passed_for(self._conn)):
            raise rolled_back(self._loan, limit)
        Context().run(ask, self._conn, sql.encode())
