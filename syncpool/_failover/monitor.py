"""The thread that checks names and servers, in rounds, while a pool is in use.

Other threads reach it through its inbox, which is safe in a signal handler, and read its `findings`.
"""

from __future__ import annotations

import math
import queue
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from .._connect.addresses import Address
from .._connect.target import Target
from .._pool.source import PoolLink
from .._runtime import fork, threads
from .._runtime.bounded import BoundedCalls, Run, outcome_of
from .._runtime.clock import Clock
from .._runtime.worker import Worker
from .silence import STALL, SilenceWatch
from .stalls import Stalls
from .topology import READ_CONNINFO, Call, Topology
from .tracker import PrimaryTracker

#: The longest that a round waits for answers. Later ones are acted on as they come.
ROUND_TIME = 1.0
#: The least time between rounds that errors ask for, and between probes while there is no primary.
QUICK = 0.1
#: How often a pool that is in use is looked at for loans that get no answer.
STALL_CHECK = STALL / 2
#: A pool counts as in use for this many intervals after a loan.
INTERVALS_IN_USE = 5
#: Asks for a round, with nobody waiting for it.
_ALARM = object()
#: Says that the pool is no longer in use.
_REST = object()


@dataclass
class _Request:
    """Asks for a round. Its event is released when one ends."""

    target: Target | None
    event: threading.Lock = field(default_factory=lambda: threading.Lock())  # gevent replaces the name


@dataclass(frozen=True)
class Findings:
    """What a round leaves for other threads to read."""

    listed: list[Address]
    #: The pool's generation that the findings hold for.
    generation: int
    #: Why there is no primary, if there is none.
    failure: Exception
    #: Some answers are still to come.
    is_pending: bool


class PrimaryMonitor:
    def __init__(
        self, pool: PoolLink, tracker: PrimaryTracker, read_target: Callable[[], Target], interval: float
    ) -> None:
        self._pool = pool
        self._tracker = tracker
        self._read_target = read_target
        self._interval = interval
        self._slack = min(interval / 4, 0.5)
        self._worker = Worker(pool.reporter.thread_name("monitor"), self, PrimaryMonitor._step)
        # Only the monitor's thread uses these.
        self._topology = Topology(pool.dialer, tracker.selector)
        self._calls = BoundedCalls(pool.reporter.thread_name("check"))
        self.stalls = Stalls(pool, tracker.selector, self._topology, self._worker.inbox.put)
        self._requests: list[_Request] = []
        self._is_alarmed = False
        self._round_at = self._probed_at = self._used_at = -math.inf
        self._loans = 0
        # Any thread may read these.
        self.findings = Findings([], -1, self._topology.failure(), False)
        #: From then on, a checkout waits for a round.
        self.fresh_until = -math.inf

    def is_fresh(self) -> bool:
        return Clock.now() < self.fresh_until

    def ask_for_round(self) -> None:
        self._worker.wake(_ALARM)

    def rest(self) -> None:
        if self._worker.thread:
            self._worker.wake(_REST)

    def await_round(self, deadline: float, target: Target | None = None) -> bool:
        """Ask for a round, and wait until it ends or `deadline` passes. Return False if none is coming."""
        if not self._worker.start():
            return False
        request = _Request(target)
        request.event.acquire()
        self._worker.wake(request)
        self._worker.start()  # it may have found nothing to do just now, and ended
        # Looked at after the request is sent: either the thread's last act sees that, or this sees the close.
        if not self._pool.state.closed:
            request.event.acquire(timeout=threads.waitable(deadline - Clock.now()))
        return True

    def make_round_here(self) -> None:
        """Make each call of a round in turn on this thread, unless the last round still holds."""
        generation = self._tracker.generation
        if self.is_fresh() and self.findings.generation == generation and self._tracker.selector.trusted:
            return
        topology = Topology(self._pool.dialer, self._tracker.selector)
        try:
            for calls in (lambda: [(READ_CONNINFO, self._read_target)], topology.lookups, topology.probes):
                for key, call in list(calls()):
                    topology.record(key, outcome_of(call))
            self._conclude(topology, generation, is_pending=False)
        finally:
            topology.close_probes()
        self.fresh_until = Clock.now() + self._interval

    def stop(self) -> list[threading.Thread]:
        self._worker.wake()
        return [self._worker.thread] if self._worker.thread else []

    def _step(self, message: object) -> float | None:
        self._receive(message)
        if not self._pool.state.closed:
            self._receive_all()
            pause = self._do_what_is_due()
            if not self._pool.state.closed:  # a round may have taken the message that says so
                return pause
        self._topology.close_probes()
        self._receive_all()
        self._answer_requests()
        return None

    def _do_what_is_due(self) -> float:
        """Make a round, or act on late answers. Return how long to sleep, or `math.inf` to end."""
        topology, now = self._topology, Clock.now()
        is_in_use = self._is_in_use(now)
        trusted = self._tracker.selector.trusted
        is_searching = is_in_use and (trusted is None or bool(trusted.identity.refusal))
        self.stalls.check()

        def round_due() -> float:
            interval = min(self._interval, STALL) if self.stalls.is_primary_suspect else self._interval
            return self._round_at + (QUICK if self._is_alarmed else interval)

        if self._requests or (now >= round_due() and (is_in_use or self._is_alarmed)):
            self._make_round()
        elif topology.has_news or self.findings.is_pending:  # answers that came after their round
            if self.findings.listed != topology.listed():
                self._gather(topology.probes)
            self._conclude(topology, self.findings.generation, bool(self._calls.running))
        if is_searching and now >= self._probed_at + QUICK:  # no connects: the pool's backoff paces those
            self._probed_at = now
            for key, call in topology.probes(connected_only=True):
                self._calls.start(key, call, self._worker.inbox.put)
        if not is_in_use:
            topology.close_probes()
            # Once the findings are stale, the next connect asks for a round, which starts the thread again.
            is_busy = self._is_alarmed or self._calls.running or self.is_fresh()
            if not is_busy and self._pool.state.is_dormant(self._pool.options.is_min_size_given):
                return math.inf
        wake_at = round_due() if is_in_use or self._is_alarmed else now + self._interval
        if is_in_use:
            is_urgent = is_searching or self.stalls.has_any
            wake_at = min(wake_at, Clock.now() + (QUICK if is_urgent else STALL_CHECK))
        return max(0.0, wake_at - Clock.now())

    def _is_in_use(self, now: float) -> bool:
        snapshot = self._pool.state.snapshot()
        has_loans = snapshot.counters.loans != self._loans or any(
            e.lent_at is not None for e in snapshot.held
        )
        if self._requests or snapshot.waiting or has_loans:
            self._used_at, self._loans = now, snapshot.counters.loans
        return now < self._used_at + INTERVALS_IN_USE * self._interval

    def _make_round(self) -> None:
        topology, generation = self._topology, self._tracker.generation
        started_at = self._round_at = Clock.now()
        self._is_alarmed = False
        if self.is_fresh():  # a slow answer must not hold up a pool that is in steady use
            self.fresh_until = max(self.fresh_until, started_at + ROUND_TIME + self._slack)
        reading = [] if self._has_target() else [(READ_CONNINFO, self._read_target)]
        self._gather(
            lambda: [*reading, *topology.lookups(), *topology.probes(for_a_connect=self._has_target())]
        )
        self._conclude(topology, generation, bool(self._calls.running))
        ended_at = min(Clock.now(), started_at + 2 * ROUND_TIME)  # any later, and the process was frozen
        self.fresh_until = max(started_at + self._interval, ended_at) + self._slack
        self._answer_requests()

    def _gather(self, calls: Callable[[], Iterable[Call]]) -> None:
        """Make each call once, and those that the answers lead to. One that hung earlier isn't waited for."""
        deadline = Clock.now() + min(ROUND_TIME, max(self._pool.options.timeout / 2, QUICK))
        begun: dict[Hashable, Run | None] = {}
        while not (self._pool.state.closed or self._topology.has_seen_promotion()):
            for key, call in calls():
                if key not in begun:
                    begun[key] = self._calls.start(key, call, self._worker.inbox.put)
            left = deadline - Clock.now()
            if left <= 0 or not any(run in self._calls.running for run in begun.values()):
                return
            try:
                self._receive(threads.next_message(self._worker.inbox, min(left, QUICK), fork.process_mark()))
            except queue.Empty:
                if left <= QUICK:
                    return
                self.stalls.check()  # a call that hangs must not put off a cut

    def _conclude(self, topology: Topology, generation: int, is_pending: bool) -> None:
        generation = self._tracker.select(
            topology.listed(), topology.take_news(), topology.target_for, topology.has_no_rival, generation
        )
        topology.tidy()
        self.findings = Findings(topology.listed(), generation, topology.failure(), is_pending)

    def _receive_all(self) -> None:
        for _ in range(self._worker.inbox.qsize()):
            self._receive(self._worker.inbox.get())

    def _receive(self, message: object) -> None:
        if message is _ALARM:
            self._is_alarmed = True
        elif message is _REST:
            self._used_at, self._loans = -math.inf, self._pool.state.snapshot().counters.loans
        elif isinstance(message, Run) and isinstance(message.key, SilenceWatch):
            self.stalls.finish(message)
        elif isinstance(message, Run):
            if self._calls.finish(message):
                self._topology.record(message.key, message.outcome)
        elif isinstance(message, _Request):
            self._requests.append(message)
            if message.target is not None:
                self._topology.aim(message.target)

    def _answer_requests(self) -> None:
        while self._requests:
            self._requests.pop().event.release()

    def _has_target(self) -> bool:
        return any(request.target for request in self._requests)
