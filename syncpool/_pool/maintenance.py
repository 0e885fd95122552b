"""Looks after a pool as a whole: fills, resizes and closes it, closes old connections, and finds leaks.

A thread sweeps the pool for what no caller is there to do. Checkouts test expiry and liveness for themselves,
so nothing unhealthy is lent if it hasn't run.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable

from .._runtime import gevent, threads
from .._runtime.clock import Clock
from .._runtime.worker import Inbox, Worker
from .._session import cancel
from .._session.session import Session
from ..events import CloseReason, EventKind
from .checkout import Checkout, binding_deadline, loans, within_deadline
from .connector import MAX_UNUSED, Connector
from .records import Entry, Snapshot
from .refusals import pool_closed
from .validation import Validator, drain_idle

MAX_INTERVAL = 0.5
MIN_INTERVAL = 0.01
#: Reading an idle connection's last answer takes a moment. After this long, waiters get a new connection.
DRAIN_TIME = 1.0
#: wait() and close() are rare, so they poll and spare checkouts and returns any signalling.
POLL = 0.005
#: How long close() waits for the pool's threads. A connect that outlasts it closes what it opens.
JOIN_TIME = 0.5

#: Is shown the pool's state, and the time, at each sweep.
Observer = Callable[[Snapshot[Session], float], object]


class Maintenance:
    def __init__(self, connector: Connector, validator: Validator, inbox: Inbox, observer: Observer) -> None:
        self.worker = Worker(connector.reporter.thread_name("maintenance"), self, Maintenance._step, inbox)
        connector.start_maintenance = self.worker.start
        self._has_run = False
        #: Its thread runs, and gevent has not since replaced the kinds of lock and thread that it uses.
        self.is_running = False
        self._was_patched_too_late = False
        self._connector = connector
        self._state = connector.state
        self._reporter = connector.reporter
        self._validator = validator
        self._observer = observer
        self._began_patched = gevent.is_patched("threading")
        options = connector.options
        shortest = min(options.max_idle, options.max_lifetime, options.leak_threshold)
        self._interval = min(max(shortest / 4, MIN_INTERVAL), MAX_INTERVAL)

    def start(self) -> None:
        """Start the thread and the first connects, unless that has been done."""
        if self.worker.thread is None:
            self.worker.start()
            self._connector.fill()

    def wait_until_ready(self, timeout: float) -> None:
        """Wait until there are `min_size` connections, and at least one."""
        started_at, before = Clock.now(), self._state.snapshot()
        self.worker.start()
        while not self._state.closed:
            snapshot = self._state.snapshot()
            wanted = max(snapshot.min_size, 1)
            if _count_ready(before, snapshot) >= wanted:
                return
            failure = snapshot.outage and snapshot.outage.last
            if failure and failure.is_rejection and failure.ended_at >= started_at:
                raise self._connector.refusals.rejected(failure.error)
            if (now := Clock.now()) >= within_deadline(started_at + timeout):
                raise self._connector.refusals.explain_timeout(timeout, binding_deadline(now), None)
            self._connector.fill_or_connect(wanted)
            time.sleep(POLL)
        raise pool_closed(self._reporter.name)

    def check_idle(self) -> None:
        """Ping each idle connection, and close those that fail."""
        self._evict(Clock.now())
        for entry in self._state.snapshot().idle:  # one at a time, so that the rest can be lent meanwhile
            for holder in self._state.reserve_idle(lambda idle, only=entry: [only]):  # type: ignore[misc]
                try:
                    self._validator.validate(holder, Clock.now() + self._connector.options.timeout, ping=True)
                    self._connector.put_back(holder, Clock.now())
                except BaseException:
                    self._connector.cut(holder, CloseReason.INTERRUPTED, "an exception interrupted the pool")
                    raise

    def resize(self) -> None:
        """Take on the sizes that the options now have."""
        self._state.resize(self._connector.options.sizes)
        self._evict(Clock.now())
        snapshot = self._state.snapshot()
        if self._has_run or snapshot.entries or snapshot.attempts:  # a lazy pool stays lazy
            self.worker.start()  # after a rejection, `fill` leaves the connects to a later sweep
            self._connector.fill()

    def shut_down(self, grace: float | None) -> None:
        """Close the pool, and cut other threads' loans after `grace`. With None, none is cut."""
        connector, state, deadline = self._connector, self._state, Clock.now() + (grace or 0)
        state.close()
        background = connector.stop()
        self.worker.wake()
        connector.discard_retired()

        # This thread's own loans can't come back while it waits here. They are closed when they do.
        def is_elsewhere(holder: object) -> bool:
            return isinstance(holder, Checkout) and holder.thread[1] != threading.get_ident()

        while True:
            self.reclaim_abandoned(Clock.now())
            holders = [each.holder for each in state.snapshot().held]
            if Clock.now() >= deadline or not any(map(is_elsewhere, holders)):
                break
            time.sleep(POLL)
        # A checkout that is still validating its connection notices by itself that the entry is retired.
        for checkout, _ in loans(state.snapshot()):
            if (grace is not None and is_elsewhere(checkout)) or checkout.session.has_orphan_query:
                self.cut_loan(checkout, "the pool was closed")
        deadline = Clock.now() + JOIN_TIME
        cancel.wait_for_all(JOIN_TIME)
        threads.join_all([*background, self.worker.thread], deadline)

    def was_patched_too_late(self) -> bool:
        """Return whether gevent has patched the process since the pool was first used in it."""
        if not (self._began_patched or self._was_patched_too_late) and gevent.is_patched("threading"):
            self._was_patched_too_late, self.is_running = True, False
            self._reporter.log(logging.ERROR, gevent.TOO_LATE)
        return self._was_patched_too_late

    def sweep(self) -> None:
        connector, state, now = self._connector, self._state, Clock.now()
        self.reclaim_abandoned(now)
        state.free_abandoned_places()
        self._report_leaks(now)
        self._observer(state.snapshot(), now)
        self._evict(now)

        def is_undrained(entry: Entry[Session]) -> bool:
            return bool(entry.resource.pending_result) and now - entry.idle_since > MAX_INTERVAL

        for holder in state.reserve_idle(lambda idle: filter(is_undrained, idle), now + DRAIN_TIME):
            drain_idle(connector, holder)
        self._cut_what_must_end(now)
        connector.fill()

    def report_late_return(self, checkout: Checkout, age: float) -> None:
        message = f"the connection reported as a leak came back after {age:.1f} s."
        self._reporter.log(logging.WARNING, f"{message} Holder: {checkout.describe()}")

    def reclaim_abandoned(self, now: float) -> None:
        """Close the connections whose holders' owners have been collected."""
        for holding in self._state.snapshot().held:
            holder = holding.holder
            if holder.owner() is not None or not (reserved := self._state.reserve_from(holder)):
                continue
            # Cut, not closed: the garbage collector clears weak references before it runs finalizers, so
            # one of those may be using the connection still.
            self._connector.cut(reserved[0], CloseReason.ABANDONED, "it was abandoned")
            if not isinstance(holder, Checkout) or holder.lent_at is None:
                continue
            message = (
                "a connection was never returned. It has been closed, and any open transaction rolled back. "
                "Use `with pool.connection()`, or call putconn()."
            )
            if holder.is_reported:
                self._reporter.log(logging.INFO, f"{message} Holder: {holder.describe()}")
            else:
                self._report_leak(holder, now - holder.lent_at, message)

    def report_collected(self, checkout: Checkout, holder: str) -> None:
        """Report a loan that is being returned only because `holder` has been garbage-collected."""
        if checkout.lent_at is not None and not checkout.is_reported:
            problem = (
                f"a connection was never returned: {holder} was garbage-collected, and any open transaction "
                "rolled back. Close it, as a `with` block does."
            )
            self._report_leak(checkout, Clock.now() - checkout.lent_at, problem)

    def report_uncommitted(self, checkout: Checkout) -> None:
        """Report a loan whose transaction may have written, and ends with the process."""
        problem = "the process is ending with a transaction open, so any write in it is not committed"
        self._reporter.log(logging.WARNING, f"{problem}. Holder: {checkout.describe()}")

    def cut_loan(self, checkout: Checkout, why: str) -> None:
        """End a loan under its borrower, and cancel its query. Does nothing if the loan has ended."""
        for holder in self._state.reserve_from(checkout):
            self._connector.cut(holder, CloseReason.CUT, why)
            self._reporter.log(logging.WARNING, f"cut a loan because {why}. Holder: {checkout.describe()}")

    def _report_leaks(self, now: float) -> None:
        for checkout, lent_at in loans(self._state.snapshot()):
            age = now - lent_at
            unused = now - max(lent_at, checkout.session.active_at)
            if unused > checkout.options.leak_threshold and self._state.report_leak(checkout):
                self._report_leak(
                    checkout,
                    age,
                    f"possible leak: a connection has been on loan for {age:.1f} s and unused for "
                    f"{unused:.1f} s. Return it sooner, or pass leak_threshold=None if that is meant.",
                )

    def _report_leak(self, checkout: Checkout, age: float, problem: str) -> None:
        message = f"{problem} Holder: {checkout.describe(with_stack=True)}"
        self._state.count("leaks")
        self._reporter.log(logging.WARNING, message)
        self._reporter.emit(EventKind.LEAK, age, label=checkout.options.label, message=message)

    def _evict(self, now: float) -> None:
        """Close the idle connections that are retired, too old, over `max_size`, or unused for `max_idle`."""
        connector, state, max_idle = self._connector, self._state, self._connector.options.max_idle
        connector.discard_retired()
        expired = state.reserve_idle(lambda idle: [entry for entry in idle if now >= entry.expires_at])
        connector.discard_all(expired, CloseReason.LIFETIME)
        surplus = state.reserve_idle(lambda idle: idle[: max(0, state.size - state.max_size)])
        connector.discard_all(surplus, CloseReason.RESIZED)
        unused = state.reserve_idle(
            lambda idle: [
                e for e in idle[: max(0, state.size - state.min_size)] if now - e.idle_since >= max_idle
            ]
        )
        connector.discard_all(unused, CloseReason.IDLE)
        for entry in () if connector.options.is_min_size_given else state.idle:
            if now - entry.idle_since >= max(max_idle, MAX_UNUSED):
                connector.give_up(entry, CloseReason.IDLE)

    def _cut_what_must_end(self, now: float) -> None:
        snapshot = self._state.snapshot()
        for checkout, _ in loans(snapshot):
            if (entry := checkout.entry) is not None and now >= entry.cut_at:
                self.cut_loan(checkout, entry.cut_why)
        for holding in snapshot.held:
            session = holding.entry.resource
            if session.is_querying and not session.invalid_reason and session.is_silent():
                session.cut(CloseReason.UNRESPONSIVE, "the server stopped acknowledging what was sent to it")

    def _step(self, message: object) -> float | None:
        state = self._state
        if state.closed or self.was_patched_too_late():
            return None
        self.is_running = self._has_run = True
        for _ in range(self.worker.inbox.qsize()):  # this sweep answers them all
            self.worker.inbox.get()
        self.sweep()
        if state.is_dormant(self._connector.options.is_min_size_given):
            self.is_running = False
            return math.inf
        next_cut = min((holding.entry.cut_at for holding in state.snapshot().held), default=math.inf)
        return min(self._interval, max(next_cut - Clock.now(), MIN_INTERVAL))


def _count_ready(before: Snapshot[Session], after: Snapshot[Session]) -> int:
    # An entry that the connector still holds is not ready yet.
    ready = len(after.idle) + sum(isinstance(holding.holder, Checkout) for holding in after.held)
    # With a short `max_idle` or `max_lifetime`, a new connection may be closed before it is seen here.
    closes = after.counters.closes - before.counters.closes
    aged_out = closes[CloseReason.IDLE] + closes[CloseReason.LIFETIME]
    return ready + min(aged_out, after.counters.connects - before.counters.connects)
