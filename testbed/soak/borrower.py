"""Does one job through the pool. It looks for what others left on its session, and leaves the same."""

from __future__ import annotations

import signal
import time
from contextlib import suppress
from typing import Any

import psycopg

from syncpool import CommitOutcomeUnknown, PoolTimeout

from ..demo.workload import Outcome, Pool
from .terms import Job, Receipt

_LOOK = """
select %(n)s::bigint, current_user::text, current_setting('statement_timeout'),
    coalesce(current_setting('soak.owner', true), ''), coalesce(current_setting('soak.tenant', true), ''),
    (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()),
    (select count(*) from pg_listening_channels()), to_regclass('pg_temp.scrap')::text
"""
_WRITE = "insert into ledger select %(n)s from pg_sleep(%(nap)s) returning request"
_LITTER = """
select set_config('soak.owner', %(n)s::text, false), set_config('statement_timeout', '61s', false),
    pg_advisory_lock(%(n)s), set_config('role', 'pg_monitor', false)
"""
_AT_ONCE = f"""
with written as ({_WRITE})
select request, coalesce(current_setting('soak.owner', true), ''),
    set_config('soak.owner', request::text, false) from written
"""


class ChangeOfMind(Exception):
    """Raised in a block, which must then roll back."""


class Borrower:
    def __init__(self, pool: Pool, job: Job) -> None:
        self.receipt = Receipt(job.number)
        self._pool = pool
        self._job = job
        self._params = {"n": job.number, "nap": job.nap}
        self._tenant = str(job.number) if job.number % 3 == 0 else ""
        self._kept: psycopg.Connection[Any] | None = None
        self._armed = self._interrupted = False

    def work(self) -> None:
        """A job with an interrupt needs the main thread."""
        receipt = self.receipt
        try:
            try:
                if self._job.interrupt:
                    signal.signal(signal.SIGALRM, self._interrupt)
                    self._armed = True
                    signal.setitimer(signal.ITIMER_REAL, self._job.interrupt)
                receipt.outcome = self._borrow()
            finally:
                self._armed = False
        except BaseException as error:
            self._classify(error)
        if self._job.interrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)
        kept, self._kept = self._kept, None
        if kept is not None and receipt.outcome is Outcome.OK:
            with suppress(psycopg.Error):
                kept.execute("select 1")
                receipt.findings.append(("isolation", "its connection still worked after the return"))

    def _interrupt(self, *_: object) -> None:
        if self._armed:
            self._armed, self._interrupted = False, True
            raise KeyboardInterrupt

    def _classify(self, error: BaseException) -> None:
        receipt = self.receipt
        receipt.error = type(error).__name__
        if isinstance(error, PoolTimeout):
            self._answered()
        if self._interrupted or isinstance(error, CommitOutcomeUnknown):
            receipt.outcome = Outcome.UNKNOWN
        # InternalError covers a write on a standby, and the idle-in-transaction timeout.
        elif isinstance(error, (ChangeOfMind, psycopg.OperationalError, psycopg.InternalError)):
            receipt.outcome = Outcome.FAILED
        else:
            receipt.findings.append(("errors", repr(error)))

    def _borrow(self) -> Outcome:
        pool, style = self._pool, self._job.style
        settings = {"soak.tenant": self._tenant} if self._tenant else None
        self.receipt.asked = time.monotonic()
        if style == "query":
            number = self._job.number
            self._expect(pool.query(_AT_ONCE, self._params), (number, "", str(number)))
        elif style == "run":
            pool.run(self._transact, settings=settings)
        elif style == "getconn":
            conn = pool.getconn(settings=settings)
            try:
                self._transact(conn)
                conn.commit()
            finally:
                pool.putconn(conn)
        elif style == "knock":
            with pool.connection():
                self._answered()
            return Outcome.FAILED
        elif style == "abandon":
            self._transact(pool.getconn(settings=settings))
            self.receipt.error = "abandoned"
            return Outcome.FAILED
        else:
            with pool.connection(settings=settings) as conn:
                self._transact(conn)
                if style == "rollback":
                    raise ChangeOfMind
        return Outcome.OK

    def _transact(self, conn: psycopg.Connection[Any]) -> None:
        self._answered()
        self._kept = conn
        number = self._job.number
        self._expect([(conn.prepare_threshold, conn.isolation_level)], (5, None))
        conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        clean = (number, "postgres", "1min", "", self._tenant, 0, 0, None)
        self._expect(conn.execute(_LOOK, self._params).fetchall(), clean)
        self._expect(conn.execute(_WRITE, self._params).fetchall(), (number,))
        if number % 11 == 0:
            conn.execute("listen soak; create temp table if not exists scrap ()")
        conn.execute(_LITTER, self._params)
        conn.prepare_threshold = 6

    def _answered(self) -> None:
        self.receipt.answered = self.receipt.answered or time.monotonic()

    def _expect(self, rows: list[Any], row: tuple[object, ...]) -> None:
        if rows != [row]:
            self.receipt.findings.append(("isolation", f"it saw {rows}, not {[row]}"))
