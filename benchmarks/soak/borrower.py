"""Does one job through the pool. It looks for what others left on its session, and leaves the same."""

from __future__ import annotations

import contextvars
import itertools
import signal
import time
from contextlib import suppress
from typing import Any

import gevent
import psycopg

from examples.demo.workload import Outcome, Pool
from syncpool import CommitOutcomeUnknown, DeadlineExceeded, PoolTimeout, TooManyRequests, deadline

from .terms import DIRECT, GEVENT, REPORT, TIMEOUT, Job, Receipt, Strike

_LOOK = """
select %(n)s::bigint, current_user::text, current_setting('statement_timeout'),
    coalesce(current_setting('soak.owner', true), ''), coalesce(current_setting('soak.tenant', true), ''),
    (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()),
    (select count(*) from pg_listening_channels()), to_regclass('pg_temp.scrap')::text
"""
_WRITE = "insert into ledger select %(n)s from pg_sleep(%(nap)s) returning request"
# Behind PgBouncer the pool refuses whatever would outlive the transaction.
_LOCAL, _LOCK = ("true", "pg_advisory_xact_lock") if DIRECT else ("false", "pg_advisory_lock")
_LITTER = f"""
select set_config('soak.owner', %(n)s::text, {_LOCAL}), set_config('statement_timeout', '61s', {_LOCAL}),
    {_LOCK}(%(n)s), set_config('role', 'pg_monitor', {_LOCAL})
"""
_SCRAP = "create temp table if not exists scrap ()"
_AT_ONCE = f"""
with written as ({_WRITE})
select request, coalesce(current_setting('soak.owner', true), ''),
    set_config('soak.owner', request::text, {_LOCAL}) from written
"""


class ChangeOfMind(Exception):
    """Raised in a block, which must then roll back."""


class Borrower:
    def __init__(self, pool: Pool, job: Job) -> None:
        self.receipt = Receipt(job.number)
        #: When the statements of its last transaction began, and when it turned to the commit.
        self.began = self.worked = 0.0
        self._pool = pool
        self.job = job
        self._params = {"n": job.number, "nap": job.nap}
        self._tenant = str(job.number) if job.number % 3 == 0 else ""
        self._kept: psycopg.Connection[Any] | None = None
        self._armed = self._interrupted = False
        self._timer: Any = None

    def work(self) -> None:
        """A job with an interrupt needs the main thread."""
        receipt = self.receipt
        time.sleep(self.job.delay)
        try:
            try:
                self._arm()
                # An interrupt can skip the exit of any `with` block, so each job gets its own context.
                receipt.outcome = contextvars.copy_context().run(self._borrow_in_time)
            finally:
                self._armed = False
                self._disarm()
        except BaseException as error:
            self._classify(error)
        receipt.ended = time.monotonic()
        kept, self._kept = self._kept, None
        if kept is not None and receipt.outcome is Outcome.OK:
            with suppress(psycopg.Error):
                kept.execute("select 1")
                receipt.findings.append(("isolation", "its connection still worked after the return"))

    def _arm(self) -> None:
        """Have the job interrupted. Under gevent a signal could strike any greenlet, so a timeout does it."""
        if self.job.interrupt and GEVENT:
            self._timer = gevent.Timeout.start_new(self.job.interrupt, KeyboardInterrupt)
        elif self.job.interrupt:
            signal.signal(signal.SIGALRM, self._interrupt)
            self._armed = True
            signal.setitimer(signal.ITIMER_REAL, self.job.interrupt)

    def _disarm(self) -> None:
        if self._timer is not None:
            self._interrupted = not self._timer.pending
            self._timer.close()
        elif self.job.interrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _interrupt(self, *_: object) -> None:
        if self._armed:
            self._armed, self._interrupted = False, True
            raise KeyboardInterrupt

    def _classify(self, error: BaseException) -> None:
        receipt = self.receipt
        receipt.error = type(error).__name__
        if isinstance(error, (PoolTimeout, TooManyRequests)):
            self._answered()
        receipt.strike = self._strike(error)
        if self._interrupted or isinstance(error, CommitOutcomeUnknown):
            receipt.outcome = Outcome.UNKNOWN
        elif isinstance(error, psycopg.errors.QueryCanceled):
            receipt.outcome = Outcome.FAILED
            if not isinstance(error, DeadlineExceeded) or time.monotonic() < receipt.expires_at:
                receipt.findings.append(("cancels", f"{error!r}, which its deadline doesn't explain"))
        # InternalError covers a write on a standby, and the idle-in-transaction timeout.
        elif isinstance(error, (ChangeOfMind, psycopg.OperationalError, psycopg.InternalError)):
            receipt.outcome = Outcome.FAILED
        else:
            receipt.findings.append(("errors", repr(error)))

    def _strike(self, error: BaseException) -> Strike | None:
        if isinstance(error, DeadlineExceeded):
            return Strike.BEFORE_COMMIT if self.worked else Strike.STATEMENT
        if isinstance(error, (PoolTimeout, TooManyRequests)) and "label_limits" in str(error):
            return Strike.LABEL_LIMIT
        if isinstance(error, TooManyRequests):
            return Strike.QUEUE_TARGET
        if isinstance(error, PoolTimeout) and (self.job.deadline or TIMEOUT) < TIMEOUT:
            return Strike.QUEUE
        return None

    def _borrow_in_time(self) -> Outcome:
        """Do the job under its deadline, if it has one."""
        receipt, seconds = self.receipt, self.job.deadline
        receipt.asked = time.monotonic()
        if seconds is None:
            return self._borrow()
        # The pool reads the clock between these two readings, so each check takes the one that favours it.
        receipt.expires_at = receipt.asked + seconds
        with deadline(seconds):
            expired_by = time.monotonic() + seconds
            outcome = self._borrow()
        if outcome is Outcome.OK and self.worked > expired_by:
            receipt.findings.append(("expired", "its commit was begun after its deadline"))
        elif outcome is Outcome.OK and self.worked and time.monotonic() > expired_by:
            receipt.strike = Strike.DURING_COMMIT
        return outcome

    def _time_to_commit(self) -> float:
        """Return how long a job that aims its commit at the deadline has yet to wait."""
        lead = self.job.commit_lead
        return 0.0 if lead is None else max(0.0, self.receipt.expires_at - lead - time.monotonic())

    def _borrow(self) -> Outcome:
        pool, style, label = self._pool, self.job.style, self.job.label
        settings = {"soak.tenant": self._tenant} if self._tenant else None
        if style == "query":
            number = self.job.number
            params = {"n": number, "nap": self.job.nap + self._time_to_commit()}
            self._expect(pool.query(_AT_ONCE, params, label=label), (number, "", str(number)))
        elif style == "run":
            pool.run(self._transact, settings=settings, label=label)
        elif style == "getconn":
            conn = pool.getconn(settings=settings, label=label)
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
            self._transact(pool.getconn(settings=settings, label=label))
            self.receipt.error = "abandoned"
            return Outcome.FAILED
        else:
            with pool.connection(settings=settings, label=label) as conn:
                self._transact(conn)
                if style == "rollback":
                    raise ChangeOfMind
        return Outcome.OK

    def _transact(self, conn: psycopg.Connection[Any]) -> None:
        self._answered()
        self._kept, self.began, self.worked = conn, time.monotonic(), 0.0
        number = self.job.number
        self._expect([(conn.prepare_threshold, conn.isolation_level)], (None if DIRECT else 5, None))
        conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        clean = (number, "postgres", "1min", "", self._tenant, 0, 0, None)
        self._expect(conn.execute(_LOOK, self._params).fetchall(), clean)
        self._expect(conn.execute(_WRITE, self._params).fetchall(), (number,))
        if number % 11 == 0:
            conn.execute(f"{_SCRAP} on commit drop" if DIRECT else f"listen soak; {_SCRAP}")
        conn.execute(_LITTER, self._params)
        conn.prepare_threshold = 6
        time.sleep(self._time_to_commit())
        self.worked = time.monotonic()

    def _answered(self) -> None:
        self.receipt.answered = self.receipt.answered or time.monotonic()

    def _expect(self, rows: list[Any], row: tuple[object, ...]) -> None:
        if rows != [row]:
            self.receipt.findings.append(("isolation", f"it saw {rows}, not {[row]}"))


def check_label_limit(borrowers: list[Borrower]) -> None:
    """Add a finding to each report that held a connection while another did.

    Only those that committed count, since a loan that was cut no longer holds its connection.
    """
    reports = [each for each in borrowers if each.job.label == REPORT and each.receipt.outcome is Outcome.OK]
    for first, second in itertools.pairwise(sorted(reports, key=lambda each: each.began)):
        if second.began < first.worked:
            second.receipt.findings.append(("labels", f"it ran beside report {first.job.number}"))
