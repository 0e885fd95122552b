"""One pool in one process: the path of a checkout, and of a return.

Every path that holds an entry ends in one of three ways. The entry is given back; or an `except
BaseException` discards it; or, if an interrupt slips past even that, its connection object is collected, and
maintenance reclaims the entry.
"""

from __future__ import annotations

import logging
import math
import queue
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from .._config.options import Options
from .._runtime import fork, gevent
from .._runtime.backoff import backoff
from .._runtime.clock import Clock
from .._runtime.deadlines import current_limit
from .._runtime.scope import current_scope
from .._runtime.worker import Inbox
from .._session import cursor as cursor  # which makes the cursors of a lent connection ours
from .._session.connection import FormerPool, PooledConnection, connection_maker, take_checkout
from .._session.cooperation import cooperate
from .._session.release import end_loan
from .._session.session import Session
from ..errors import DeadlineExceeded
from ..events import CloseReason, EventKind, is_reporting
from .breaker import Outage
from .checkout import CallSite, Checkout, CheckoutOptions, current_thread_id
from .connector import Connector
from .maintenance import Maintenance, Observer
from .records import Entry
from .refusals import pool_closed
from .reporter import Reporter
from .source import SourceFactory
from .validation import Validator, report_failed_reset

#: How often a waiter makes sure that the connects which it needs are under way.
POLL = 0.5
#: Where no thread may start: how often it looks for room that another has freed, or for the end of a backoff.
THREADLESS_POLL = 0.005


class LocalPool:
    def __init__(
        self,
        options: Options,
        reporter: Reporter,
        make_source: SourceFactory,
        on_long_outage: Callable[[], object],
        observer: Observer,
    ) -> None:
        if warning := cooperate():
            reporter.log(logging.ERROR, warning)
        self._inbox: Inbox = queue.SimpleQueue()
        self.options = options
        self.reporter = reporter
        self.connector = Connector(
            options, reporter, make_source, partial(self._inbox.put, None), on_long_outage
        )
        self.state = self.connector.state
        self.source = self.connector.source
        self.refusals = self.connector.refusals
        self.validator = Validator(self.connector)
        self.maintenance = Maintenance(self.connector, self.validator, self._inbox, observer)
        self.observer = observer
        # The collector may run anywhere, perhaps under the lock. So its callback only fills a queue.
        self.on_collected: Callable[[Any], object] = self._inbox.put
        self._new_connection = connection_maker(options.connection_class)  # type: ignore[arg-type]
        self._threads = threading.local()
        self.is_current_process = fork.process_mark().is_current_process

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Close the idle connections of a dropped pool, to which returned objects may still refer."""
        if not is_finalizing() and hasattr(self, "is_current_process") and self.is_current_process():
            self.state.close()
            for holder in self.state.reserve_idle(lambda idle: idle):
                if holder.entry is not None:
                    holder.entry.resource.close()

    def acquire(self, pool: object, options: CheckoutOptions, site: CallSite) -> PooledConnection:
        """Lend a connection. `pool` is the public object that it is to belong to."""
        if is_reporting():
            raise self.refusals.borrowed_in_report()
        now = Clock.now()
        if (limit := current_limit()) is not None and now >= limit.expires_at:
            raise self.refusals.too_late(options, limit)
        conn: Any = self._new_connection()
        try:
            thread = self._threads.id
        except AttributeError:  # each thread is looked up once
            thread = self._threads.id = current_thread_id()
        if self.options in options.placed_in:
            options = replace(options, pattern=None)
        checkout = Checkout(conn, options, site, self, thread, now)
        try:
            entry = None if options.pattern else self.state.take(checkout)
            is_plain = entry is not None and self.maintenance.is_running and not options.ping
            if not (is_plain and self.validator.is_ready(checkout, now)):
                self._find(checkout)
                now = Clock.now()
            assert checkout.entry is not None
            session = checkout.session = checkout.entry.resource
            lent: PooledConnection = session.lend(conn, checkout.owner, pool)
            loan = checkout.loan = conn._loan
            if options.settings:
                loan.own_settings = options.settings
            conn._checkout = checkout
            checkout.lent_at = now  # only the holder writes this, so it needs no lock
            if self.reporter.listeners:
                # Only `enqueue` gives a checkout its event.
                queued = hasattr(checkout, "event")
                self.reporter.emit(
                    EventKind.CHECKOUT, now - checkout.asked_at, label=options.label, queued=queued
                )
            return lent
        except BaseException:
            self._abort(conn, checkout)
            raise

    def release(self, conn: Any, checkout: Checkout, commit: bool, keeps_entry: bool = False) -> None:
        """End a loan whose checkout has been taken from its connection. Raises only if the commit fails.

        With `keeps_entry` the checkout has not been taken, and all is done but to pass the connection on.
        """
        if not self.is_current_process():  # inherited through a fork: the loan is still the parent's
            return
        failure = None
        troubles: list[Exception] = []
        try:
            conn._loan, loan, session, lent_at = None, checkout.loan, checkout.session, checkout.lent_at
            # An unused loan has an answer pending only if a router gave it up, and no borrower has seen it.
            if not (loan.is_used or (self.options.reset and not session.pending_result)):
                session.borrower = session.loan = None
            elif not commit and self.state.is_locked_by_caller():
                # A finalizer or a signal handler is returning it, and I/O under the lock would hold up all.
                session.cut(CloseReason.INTERRUPTED, "it was returned by a finalizer")
            else:
                failure = end_loan(loan, conn, commit, self.options, troubles)
                if session.invalid_reason or loan.is_demoted or loan.deadline_report:
                    self._learn_from(conn, checkout)
            now = Clock.now()
            if not keeps_entry:
                conn._pool = FormerPool(conn._pool)
                if session.invalid_reason or not self.state.give_back(checkout, now):
                    self.connector.put_back(checkout, now)
                    if session.is_detached:
                        session.close()
        except BaseException:
            self._abort(conn, checkout)
            raise
        while troubles:  # only now that the room is free, which a log handler may be waiting for
            report_failed_reset(self.connector, troubles.pop(0))
        if (checkout.is_reported or self.reporter.listeners) and not keeps_entry:
            held = 0.0 if lent_at is None else now - lent_at
            if checkout.is_reported:
                self.maintenance.report_late_return(checkout, held)
            self.reporter.emit(EventKind.RETURN, held, label=checkout.options.label)
        if failure is not None:
            try:
                raise failure
            finally:
                del failure  # its traceback holds this frame

    def open_breaker(self, now: float, timeout: float) -> Outage | None:
        """Return the outage, if a caller who would wait for `timeout` seconds is better failed at once."""
        outage = self.state.outage
        # A rejection fails callers by itself, and with the better error.
        if outage is None or outage.last.is_rejection or not outage.has_lasted(timeout, now):
            return None
        return (
            outage if all(entry.resource.invalid_reason for entry in self.state.snapshot().entries) else None
        )

    def _find(self, checkout: Checkout) -> Entry[Session]:
        """Return an entry that is ready to lend. Waits if need be, and tries one after another."""
        state, options = self.state, checkout.options
        if not self.maintenance.is_running:
            self._start_maintenance(checkout)
        was_held_back = options.pattern is not None and self._wait_for_place(checkout, options.pattern)
        if Clock.now() >= self.source.probe_due:
            self.source.before_checkout(checkout.deadline)
        last_error, failures = None, 0
        while True:
            # A caller who has had its turn once is not a new one for `max_waiting` to turn away.
            max_waiting = 0 if last_error or was_held_back else self.options.max_waiting
            entry = checkout.entry or state.take(checkout) or self._wait(checkout, max_waiting, last_error)
            # One that was passed straight on has just been looked at, and serves however short its lifetime.
            now = Clock.now()
            has_expired = now >= entry.expires_at and entry.idle_since <= checkout.asked_at
            if has_expired or entry.generation != state.generation:
                self.connector.put_back(checkout, now)
                continue
            last_error = self.validator.validate(checkout, checkout.deadline, options.ping)
            if entry.generation != state.generation:  # it was retired meanwhile
                self.connector.put_back(checkout, Clock.now())
            elif last_error is None:
                return entry
            elif not entry.resource.invalid_reason:  # it was only slow, and the time is up
                raise self.refusals.timed_out(checkout, last_error)
            if last_error and entry.resource.invalid_reason and entry.created_at >= checkout.asked_at:
                # Even a new connection was unhealthy. Without a pause this would open them as fast as it
                # could.
                time.sleep(max(0.0, min(backoff(failures), checkout.deadline - Clock.now())))
                failures += 1
            if options.timeout and Clock.now() >= checkout.deadline:
                raise self.refusals.timed_out(checkout, last_error)

    def _start_maintenance(self, checkout: Checkout) -> bool:
        """Return whether its thread runs. If that can't start, this does the urgent part of its work."""
        if self.maintenance.was_patched_too_late():
            self.connector.put_back(checkout, Clock.now())
            raise RuntimeError(f"pool {self.reporter.name!r}: {gevent.TOO_LATE}")
        if self.state.closed or self.maintenance.worker.start():
            return True
        self.source.refresh()
        self.maintenance.reclaim_abandoned(Clock.now())
        return False

    def _wait_for_place(self, checkout: Checkout, pattern: str) -> bool:
        """Wait until the label is under its limit. Return whether there was a wait."""
        has_waited = False
        while event := self.state.take_place(checkout, pattern):
            # With no thread for maintenance, this takes back the places of abandoned loans.
            poll = POLL if self._start_maintenance(checkout) else THREADLESS_POLL
            left = checkout.deadline - Clock.now()
            if left <= 0:
                raise self.refusals.held_back(checkout, pattern)
            event.acquire(timeout=min(left, poll))
            has_waited = True
        if self.state.closed:
            raise pool_closed(self.reporter.name)
        return has_waited

    def _wait(self, checkout: Checkout, max_waiting: int, last_error: Exception | None) -> Entry[Session]:
        """Queue for an entry, and return it."""
        connector, state, options, now = self.connector, self.state, checkout.options, Clock.now()
        poll = POLL if self._start_maintenance(checkout) else THREADLESS_POLL
        if not self._inbox.empty():  # a connection object may have been collected
            self.maintenance.reclaim_abandoned(now)
        if self.open_breaker(now, max(options.timeout, self.options.timeout)):
            connector.fill_or_connect(floor=1)
            # That may have been a connect on this thread, which worked or has a better error to give.
            if (outage := state.outage) and not outage.last.is_rejection:
                raise self.refusals.breaker_open(checkout, outage)
        # A request that has committed can't be sent away to try again.
        is_spared = (
            (scope := current_scope()) is not None and scope.unit.is_request and scope.unit.has_committed
        )
        if not state.enqueue(checkout, 0 if is_spared else max_waiting):
            raise self.refusals.queue_too_long(checkout)
        while checkout.entry is None:
            connector.fill_or_connect()
            pause = poll if is_spared else min(poll, self._time_to_shed(checkout, now))
            if not pause:
                raise self.refusals.overloaded(checkout)
            left = checkout.deadline - Clock.now()
            if checkout.event.acquire(timeout=max(0.0, min(left, pause))):
                break
            if left <= pause:
                state.withdraw(checkout)
                break
        if checkout.entry is not None:
            return checkout.entry
        if state.closed:
            raise pool_closed(self.reporter.name)
        if checkout.refusal is not None:
            raise self.refusals.rejected(checkout.refusal)
        raise self.refusals.timed_out(checkout, last_error)

    def _time_to_shed(self, checkout: Checkout, queued_at: float) -> float:
        """Return how long the caller is safe from `queue_target`. At 0 it has been taken out of the queue."""
        if self.options.queue_target == math.inf:
            return math.inf
        return self.state.shed_if_due(checkout, queued_at, Clock.now(), bool(self.source.explain_full()))

    def _learn_from(self, conn: PooledConnection, checkout: Checkout) -> None:
        """Act on what has gone wrong in a loan that has ended."""
        loan, reason = checkout.loan, checkout.session.invalid_reason
        if conn._fate is None and reason in (CloseReason.LOST, CloseReason.UNRESPONSIVE, CloseReason.CUT):
            conn._fate = "lost"  # so that it stays `broken`
        if loan.is_demoted:
            self.connector.suspect(None, self.state.generation)
        if loan.deadline_report:
            error, duration = DeadlineExceeded(loan.deadline_report), Clock.now() - checkout.asked_at
            self.refusals.report("deadline", checkout.options.label, duration, error)

    def _abort(self, conn: PooledConnection, checkout: Checkout) -> None:
        """Give up a checkout or a return that an exception has stopped at some unknown point."""
        conn._loan = None
        take_checkout(conn)
        if self.is_current_process():
            self.state.withdraw(checkout)
            self.connector.cut(checkout, CloseReason.INTERRUPTED, "an exception interrupted the pool")
            self.state.give_up_place(checkout)
            checkout.stop_watching(conn)
