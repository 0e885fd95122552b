"""The work that no caller is there to do: closing old connections, refilling, and looking after loans.

Checkouts test expiry and liveness for themselves, so nothing unhealthy is lent if this thread hasn't run.
"""

from __future__ import annotations

import logging
from collections.abc import Callable

from .._runtime import gevent
from .._runtime.clock import Clock
from .._runtime.worker import Inbox, Worker
from .._session.session import Session
from ..events import CloseReason
from . import leaks
from .checkout import loans
from .connector import Connector
from .records import Entry, Snapshot
from .validation import drain_idle

MAX_INTERVAL = 0.5
MIN_INTERVAL = 0.01
#: Reading an idle connection's last answer takes a moment. After this long, waiters get a new connection.
DRAIN_TIME = 1.0

#: Is shown the pool's state, and the time, at each sweep.
Observer = Callable[[Snapshot[Session], float], object]


class Maintenance:
    def __init__(self, connector: Connector, inbox: Inbox, observer: Observer) -> None:
        self.worker = Worker(connector.reporter.thread_name("maintenance"), self, Maintenance._step, inbox)
        #: Its thread has begun, and gevent has not since replaced the kinds of lock and thread that it uses.
        self.is_running = False
        self._was_patched_too_late = False
        self._connector = connector
        self._observer = observer
        self._began_patched = gevent.is_patched("threading")
        options = connector.options
        shortest = min(options.max_idle, options.max_lifetime, options.leak_threshold)
        self._interval = min(max(shortest / 4, MIN_INTERVAL), MAX_INTERVAL)

    def was_patched_too_late(self) -> bool:
        """Return whether gevent has patched the process since the pool was first used in it."""
        if not (self._began_patched or self._was_patched_too_late) and gevent.is_patched("threading"):
            self._was_patched_too_late, self.is_running = True, False
            self._connector.reporter.log(logging.ERROR, gevent.TOO_LATE)
        return self._was_patched_too_late

    def sweep(self) -> None:
        connector, state, now = self._connector, self._connector.state, Clock.now()
        leaks.reclaim_abandoned(connector, now)
        state.free_abandoned_places()
        leaks.report_leaks(connector, now)
        self._observer(state.snapshot(), now)
        self.evict(now)

        def is_undrained(entry: Entry[Session]) -> bool:
            return bool(entry.resource.pending_result) and now - entry.idle_since > MAX_INTERVAL

        for holder in state.reserve_idle(lambda idle: filter(is_undrained, idle), now + DRAIN_TIME):
            drain_idle(connector, holder)
        self._cut_what_must_end(now)
        connector.fill()

    def evict(self, now: float) -> None:
        """Close the idle connections that are retired, too old, over `max_size`, or unused for `max_idle`."""
        connector, state, max_idle = self._connector, self._connector.state, self._connector.options.max_idle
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

    def _cut_what_must_end(self, now: float) -> None:
        snapshot = self._connector.state.snapshot()
        for checkout, _ in loans(snapshot):
            if (entry := checkout.entry) is not None and now >= entry.cut_at:
                leaks.cut_loan(self._connector, checkout, entry.cut_why)
        for holding in snapshot.held:
            session = holding.entry.resource
            if session.is_querying and not session.invalid_reason and session.is_silent():
                session.cut(CloseReason.UNRESPONSIVE, "the server stopped acknowledging what was sent to it")

    def _step(self, message: object) -> float | None:
        state = self._connector.state
        if state.closed or self.was_patched_too_late():
            return None
        self.is_running = True
        for _ in range(self.worker.inbox.qsize()):  # this sweep answers them all
            self.worker.inbox.get()
        self.sweep()
        next_cut = min((holding.entry.cut_at for holding in state.snapshot().held), default=float("inf"))
        return min(self._interval, max(next_cut - Clock.now(), MIN_INTERVAL))
