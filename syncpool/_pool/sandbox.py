"""For tests: lends one session again and again, inside a transaction that is never committed."""

from __future__ import annotations

import itertools
import threading
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from typing import Any

import psycopg

from .._session import following
from .._session.connection import PooledConnection
from .._session.deadline import passed_limit, rolled_back
from .._session.holdings import forget_traces
from .._session.lending import checkout_of, disarm, is_in_block, lend_again
from .._session.protocol import INERROR
from .._session.query import ask
from .._session.session import lent_session
from .checkout import CallSite, CheckoutOptions, ThreadId, current_thread_id

# Runs the checks that a commit would, and leaves them deferred for the next loan.
_CHECK_DEFERRED = "savepoint checks; set constraints all immediate; rollback to checks; release checks"


@dataclass(eq=False)
class _Loan:
    lender: Sandbox
    session: Any
    options: CheckoutOptions
    thread: ThreadId
    conn: Any = None
    owner: Any = None
    #: Where its present transaction began.
    savepoint: str = ""
    is_dirty: bool = False


class Sandbox:
    """Stands in for a pool. Each loan has a connection object of its own, and a savepoint for a transaction.

    A rollback undoes all that has been written since its savepoint, so a loan that has written nothing sends
    none.
    """

    def __init__(self, conn: PooledConnection) -> None:
        self._conn, self._session = conn, lent_session(conn)
        self.options = checkout_of(conn).lender.options
        self._numbers = itertools.count()
        self._loans: list[_Loan] = []
        self._lock = threading.RLock()
        conn.autocommit = False
        # With the transaction begun, no transaction() block can commit.
        Context().run(conn.execute, "savepoint syncpool_base")
        self._session.become_sandbox()

    def acquire(self, pool: object, options: CheckoutOptions, site: CallSite) -> PooledConnection:
        loan = _Loan(self, self._session, options, current_thread_id())
        conn = loan.conn = lend_again(self._conn, loan)
        conn.commit, conn.rollback = partial(self._commit, loan), partial(self._roll_back, loan)
        conn.wait = partial(self._wait, loan, conn.wait)
        with self._lock:
            self._begin(loan)
            self._loans.append(loan)
        return loan.conn  # type: ignore[no-any-return]

    def release(self, conn: PooledConnection, loan: _Loan, commit: bool) -> None:
        with self._lock:
            if loan not in self._loans or self._conn.closed:
                return
            try:
                (self._commit if commit else self._roll_back)(loan)
            finally:
                self._loans.remove(loan)
                if not (self._loans or self._conn.closed):
                    forget_traces(self._conn)
                    self._run("release syncpool_base; savepoint syncpool_base")

    def close(self) -> None:
        """Stop the loans that are still open from reaching the session."""
        with self._lock:
            while self._loans:
                disarm(self._loans.pop().conn)

    def _wait(self, loan: _Loan, wait: Any, *args: Any, **kwargs: Any) -> Any:
        statements = self._session.statements
        statements.transaction_ended()
        try:
            return wait(*args, **kwargs)
        finally:
            loan.is_dirty |= statements.is_write_pending

    def _begin(self, loan: _Loan) -> None:
        loan.savepoint, loan.is_dirty = f"syncpool_{next(self._numbers)}", False
        self._run(f"savepoint {loan.savepoint}")

    def _commit(self, loan: _Loan) -> None:
        with self._lock:
            if loan not in self._loans or not (loan.is_dirty or self._has_failed()):
                return
            try:
                self._run(_CHECK_DEFERRED, in_time=True)
            except psycopg.Error:
                self._roll_back(loan)
                raise
            following.note_commit(loan.conn, self._session)
            for each in self._loans:
                if each is loan or not (each.is_dirty or is_in_block(each.conn)):
                    self._begin(each)

    def _roll_back(self, loan: _Loan) -> None:
        with self._lock:
            if loan not in self._loans or self._conn.closed or not (loan.is_dirty or self._has_failed()):
                return
            self._run(f"rollback to {loan.savepoint}")
            self._session.statements.unwound()
            self._session.statements.forget()
            loan.is_dirty = False
            for each in self._loans:  # the later savepoints have gone
                if int(each.savepoint.rpartition("_")[2]) > int(loan.savepoint.rpartition("_")[2]):
                    self._begin(each)

    def _has_failed(self) -> bool:
        return self._session.pgconn.transaction_status == INERROR

    def _run(self, sql: str, in_time: bool = False) -> None:
        """Run SQL with no deadline, which would abort the test's work. With `in_time`, raise after one."""
        if in_time and (limit := passed_limit()):
            raise rolled_back(self._session, limit)
        Context().run(ask, self._conn, sql.encode())
