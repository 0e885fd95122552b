"""One router in one process: its replicas, and the threads that check them while it is in use."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from .._connect.addresses import Address
from .._failover.source import PrimarySource
from .._runtime import threads
from .._runtime.clock import Clock
from .._runtime.locks import new_lock
from .._runtime.worker import Worker
from ..metrics import Fallback
from ..pool import ConnectionPool, handle_of
from .checks import Check, PrimarySampler, ReplicaCheck
from .replica import CHECK_NOW, Replica, ReplicaSource

#: Checks go on for this many intervals after a loan.
INTERVALS_IN_USE = 15
#: How long after waking callers wait for the first checks, and for a replica that is a little behind.
WARM_UP = 1.0
CATCH_UP = 0.1
JOIN_TIME = 0.5


class ReplicaMonitor:
    def __init__(
        self,
        primary: ConnectionPool[Any],
        replicas: list[ConnectionPool[Any]],
        interval: float,
        max_lag: float,
        on_promotion: Callable[[str, Address], object],
    ) -> None:
        self.primary_pool = primary
        self.primary = handle_of(primary).local()
        self.primary_source = cast(PrimarySource, self.primary.source)
        locals_ = [(pool, handle_of(pool).local()) for pool in replicas]
        self.replicas = [Replica(pool, local, cast(ReplicaSource, local.source)) for pool, local in locals_]
        self.sampler = PrimarySampler(self.primary, self.replicas, interval)
        self._checks: list[Check] = [
            self.sampler,
            *(ReplicaCheck(each, self.sampler, interval, max_lag, on_promotion) for each in self.replicas),
        ]
        name = self.primary.reporter.thread_name("lag")
        self._workers = [
            Worker(name, self, partial(ReplicaMonitor._step, index=index), check.inbox)
            for index, check in enumerate(self._checks)
        ]
        self._idle_after = INTERVALS_IN_USE * interval
        # Reads write these two with no lock. A lost update costs nothing.
        self._turn = 0
        self._used_at = -math.inf
        self._lock = new_lock()
        # The lock guards all that follows. The public fields may be read without it.
        self.is_awake = False
        self.woke_at = -math.inf
        self.fallbacks: Counter[Fallback] = Counter()
        self._loans = 0
        self._stepped_at = -math.inf

    def note_read(self, now: float) -> int:
        """Record that the router is in use. Return a number that goes up with each read."""
        self._used_at = now
        self._turn += 1
        return self._turn

    def wake(self) -> None:
        """Start the checks if they have stopped."""
        if self.replicas and not all(worker.start() for worker in self._workers):
            return  # reads go to the primary until the threads can start
        now = Clock.now()
        with self._lock:
            # A frozen process wakes with no thread having noticed the pause.
            if not self.is_awake or now - self._stepped_at > self._idle_after:
                self.sampler.forget_history()
                for replica in self.replicas:
                    replica.source.forget_lag()
                self.woke_at = self._stepped_at = now
                self._check_now()
            self.is_awake, self._used_at = True, now
        for worker in self._workers if self.replicas else ():
            worker.start()  # it may have found the router asleep just now, and ended

    def await_lag(self, deadline: float) -> None:
        """Start the checks if they have stopped, and wait a little for a replica that can serve."""
        self.wake()
        threads.wait_until(self._has_measured_lag, self.woke_at + WARM_UP, deadline)

    def await_roles(self, deadline: float) -> None:
        """Wait a little for the checks to show whether a replica has been promoted, if they can yet."""
        if self.is_awake and self._comparable_since() < math.inf and not self.has_checked_roles():
            for replica in self.replicas:
                replica.source.inbox.put(CHECK_NOW)
            threads.wait_until(self.has_checked_roles, self._comparable_since() + WARM_UP, deadline)

    def has_checked_roles(self) -> bool:
        """Return whether each replica has been compared with the primary, or has had its time to answer."""
        since = self._comparable_since()
        is_overdue = Clock.now() >= since + WARM_UP
        return all(
            self.is_awake and (is_overdue or each.source.checked_at >= since) for each in self.replicas
        )

    def count_fallback(self, reason: Fallback) -> None:
        with self._lock:
            self.fallbacks[reason] += 1

    def after_failover(self) -> None:
        """Forget what was measured against the old primary."""
        for replica in self.replicas:
            replica.source.forget_lag()
        self.sampler.inbox.put(CHECK_NOW)

    def rest(self) -> None:
        """Stop the checks, and close their connections, until the router is used again."""
        with self._lock:
            self.is_awake = False
        for worker in self._workers:
            if worker.thread:
                worker.wake()

    def stop(self) -> None:
        """Wait briefly for the threads, which end because the pools are closed."""
        self._check_now()
        threads.join_all([worker.thread for worker in self._workers], Clock.now() + JOIN_TIME)

    def _check_now(self) -> None:
        if self.replicas:  # with none, no thread reads the inboxes
            for worker in self._workers:
                worker.wake(CHECK_NOW)

    def _comparable_since(self) -> float:
        """Return since when the checks have run with a primary to compare with. Infinite if there is none."""
        return max(self.woke_at, self.primary_source.tracker.first_found_at)

    def _has_measured_lag(self) -> bool:
        sources, tried_at = [replica.source for replica in self.replicas], self.sampler.tried_at
        if any(source.status.can_serve(Clock.now()) for source in sources):
            return True
        if sources and tried_at < self.woke_at:
            return False
        return all(
            source.checked_at >= tried_at + (CATCH_UP if source.status.role == "replica" else 0)
            for source in sources
        )

    def _step(self, message: object, index: int) -> float | None:
        check = self._checks[index]
        for _ in range(check.inbox.qsize()):  # this step answers them all
            message = check.inbox.get()
        if self.primary.state.closed:
            check.connection.close()
            return None
        self._sleep_if_unused()
        # A replica's own pool may ask for a check while the router is idle, as after a restart.
        is_asked = message is CHECK_NOW and check is not self.sampler
        pause = check.run() if self.is_awake or is_asked else math.inf
        if self.is_awake:
            return min(pause, self._idle_after)
        check.connection.disconnect()
        pools = (self.primary, *(replica.local for replica in self.replicas))
        is_empty = all(each.state.is_dormant(each.options.is_min_size_given) for each in pools)
        return math.inf if is_empty else self._idle_after

    def _sleep_if_unused(self) -> None:
        snapshots = [each.state.snapshot() for each in (self.primary, *(r.local for r in self.replicas))]
        loans = snapshots[0].counters.loans
        # A connection that a check has taken from the pool is held but not lent, and is no use of the router.
        has_loans = any(holding.lent_at is not None for each in snapshots for holding in each.held)
        with self._lock:
            now = self._stepped_at = Clock.now()
            if self.is_awake and (has_loans or loans != self._loans):
                self._used_at, self._loans = now, loans
            self.is_awake &= now < self._used_at + self._idle_after
