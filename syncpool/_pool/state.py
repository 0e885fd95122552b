"""The locked state of one pool in one process: what is idle, lent or being opened, and who waits.

This module alone takes the pool's lock. It does no I/O, calls nothing of the user's and reads no clock.
Others call its methods, or read a `Snapshot`. Between calls these hold:

- every entry is either idle or has one holder, whose `entry` points back at it;
- entries and connect attempts together are at most `max_size`, except while a pool shrinks;
- no caller is in the queue while an entry is idle;
- a caller whose label has a limit is in the queue, or holds an entry, only with a place under that limit.

CPython runs signal handlers only where a function is entered, a C call returns or the code jumps. So each
change of ownership is written as plain assignments with at most one call, at the end: an interrupt finds
it either not begun or done. The lock is reentrant because a signal handler or a finalizer may use the pool
at those same points, while its thread is in here.
"""

from __future__ import annotations

import bisect
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Generic

from .._runtime.locks import is_held, new_lock
from ..events import CloseReason
from .breaker import CircuitBreaker, ConnectFailure, Outage
from .labels import LabelLimits
from .overload import RELIEF_NEEDED, OverloadDetector
from .records import Attempt, Counters, Entry, Holding, Incident, Reserved, Resource, Snapshot, Waiter

#: While the pool has connections, a waiter gets this long to be served by one before it hears of a rejection.
REJECTION_GRACE = 0.5


class PoolState(Generic[Resource]):
    def __init__(
        self,
        min_size: int,
        max_size: int,
        breaker: CircuitBreaker,
        most_idle: float = math.inf,
        queue_target: float = math.inf,
        label_limits: Mapping[str, int] | None = None,
    ) -> None:
        self._lock = new_lock()
        # The lock guards all that follows. The public fields may be read without it, and never written.
        self.min_size = min_size
        self.max_size = max_size
        self.closed = False
        #: Goes up when every connection is to be replaced. An entry of an older generation is never lent.
        self.generation = 0
        #: A connection that has not answered since then is probed before it is lent.
        self.suspect_before = -math.inf
        #: When the last caller who had to queue asked.
        self.queued_at = -math.inf
        self._entries: set[Entry[Resource]] = set()
        #: A stack, so that spare connections sink to the bottom and age out.
        self._idle: list[Entry[Resource]] = []
        self._waiters: deque[Waiter[Resource]] = deque()
        self._attempts: set[Attempt] = set()
        self._breaker = breaker
        self._most_idle = most_idle
        #: `min_size` is set aside until a caller has to queue.
        self._is_resting = False
        #: It has planned a connect. Until then it is lazy, and nothing fills it.
        self._has_begun = False
        self._counters = Counters()
        self._loans_at_last_connect = -1
        self._overload = OverloadDetector(queue_target)
        self._labels = LabelLimits(label_limits or {})
        self._has_limits = queue_target < math.inf or bool(label_limits)
        #: When a loan last ended. It is kept only in a pool that has limits.
        self._returned_at = -math.inf

    # Quick readings. Each may be out of date by the time that it is used, so none needs the lock.

    @property
    def size(self) -> int:
        return len(self._entries)

    @property
    def demand(self) -> int:
        """How many connections are in use, and how many more callers are waiting for."""
        return len(self._entries) - len(self._idle) + len(self._waiters)

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    @property
    def idle(self) -> list[Entry[Resource]]:
        return self._idle.copy()

    @property
    def is_full(self) -> bool:
        """Whether a new caller must wait for a return: nothing is idle, and there is no room to connect."""
        return not self._idle and len(self._entries) >= self.max_size

    @property
    def outage(self) -> Outage | None:
        """The present run of failed connects, if the last one failed."""
        return self._breaker.outage

    def is_at_limit(self, pattern: str) -> bool:
        """Return whether a new caller whose label matches this pattern would be held back."""
        return self._labels.is_reached(pattern)

    def is_locked_by_caller(self) -> bool:
        """Return whether the caller is a finalizer or a signal handler that has interrupted this module."""
        return is_held(self._lock)

    def snapshot(self) -> Snapshot[Resource]:
        with self._lock:
            entries = tuple(self._entries)
            return Snapshot(
                min_size=self.min_size,
                max_size=self.max_size,
                is_full=self.is_full,
                entries=entries,
                idle=tuple(self._idle),
                held=tuple(Holding(e, e.holder, e.holder.lent_at) for e in entries if e.holder is not None),
                waiting=len(self._waiters),
                attempts=tuple(self._attempts),
                outage=self._breaker.outage,
                counters=self._counters.copy(),
                held_back=self._labels.held_back,
                overloaded_until=self._overload.overloaded_until(not self._waiters),
            )

    # Checkouts and returns.

    def take(self, waiter: Waiter[Resource]) -> Entry[Resource] | None:
        """Give the waiter the most recently used idle entry, if there is one, and return it."""
        # Here and in `give_back`, this form costs half of what `with` does. The release fails only if an
        # interrupt ended the wait for the lock.
        try:
            self._lock.acquire()
            if not self._idle:
                return None
            entry = waiter.entry = self._idle[-1]
            entry.holder = waiter
            del self._idle[-1]
            return entry
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass

    def enqueue(self, waiter: Waiter[Resource], max_waiting: int = 0) -> bool:
        """Put the waiter in line, or return False if too many wait. Its event is released as it leaves."""
        event = threading.Lock()
        with self._lock:
            waiter.event = event
            waiter.refusal = None
            self._is_resting, self.queued_at = False, waiter.asked_at
            if self.take(waiter) or self.closed:
                return True
            waiters = self._waiters
            # Callers for whom there is room are waiting for a connect, not for one another.
            if max_waiting and len(waiters) >= max_waiting + max(0, self.max_size - len(self._entries)):
                return False
            if not waiters:
                self._overload.queue_was_empty()
            event.acquire()
            self._counters.queued += 1
            if waiters and waiter.asked_at < waiters[-1].asked_at:
                # A caller whose connection turned out to be dead keeps its place.
                bisect.insort(waiters, waiter, key=attrgetter("asked_at"))
            else:
                waiters.append(waiter)
            if self._idle or self.closed:  # only if a signal handler or a finalizer came by just now
                self.withdraw(waiter)
                self.take(waiter)
                event.release()
            return True

    def withdraw(self, waiter: Waiter[Resource]) -> None:
        """Take the waiter out of the line. It may have been served meanwhile, so then look at its entry."""
        with self._lock:
            if waiter in self._waiters:
                self._waiters.remove(waiter)

    def refuse(self, error: Exception | None, asked_before: float = math.inf) -> None:
        """Send waiters away with no connection."""
        with self._lock:
            waiters = self._waiters
            while waiters and waiters[0].asked_at <= asked_before:
                waiter = waiters[0]
                waiter.refusal = error
                del waiters[0]
                waiter.event.release()

    def give_back(self, holder: Waiter[Resource], now: float) -> bool:
        """Pass the holder's entry on. On False the holder keeps it, to close and then `remove`."""
        try:
            self._lock.acquire()
            is_surplus = len(self._entries) > self.max_size or not (
                len(self._idle) < self._most_idle or self._is_awaited(holder)
            )
            # No call comes between these tests and the handover: close() may run in a signal handler.
            entry = holder.entry
            if entry is None or is_surplus or now >= entry.expires_at or entry.generation != self.generation:
                return False
            lent_at = holder.lent_at
            holder.lent_at = None
            if lent_at is not None:  # the pool's own work doesn't count as use
                entry.idle_since = now
            if self._waiters:
                next_waiter = entry.holder = self._waiters[0]
                next_waiter.entry = entry
                holder.entry = None
                del self._waiters[0]
                next_waiter.event.release()
            else:
                holder.entry = entry.holder = None
                self._idle.append(entry)
            if lent_at is None:
                self._idle.sort(key=attrgetter("idle_since"))
            else:
                self._counters.loan_ended(holder.asked_at, lent_at, now)
                if self._has_limits:
                    self._note_return(holder, now)
            return True
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass

    def _is_awaited(self, holder: Waiter[Resource]) -> bool:
        """Return whether a null pool passes an entry on: a used one goes only to a caller who has no room."""
        room = 0 if holder.lent_at is None else self.max_size - len(self._entries)
        return len(self._waiters) > room

    def remove(self, holder: Waiter[Resource], reason: CloseReason, now: float) -> bool:
        """Free the room of a connection that has been closed. Return False if the holder has none."""
        with self._lock:
            entry, lent_at = holder.entry, holder.lent_at
            if entry is None:
                return False
            holder.entry = holder.lent_at = entry.holder = None
            self._entries.remove(entry)
            self._counters.closes[reason] += 1
            if lent_at is not None:
                self._counters.closes_on_loan[reason] += 1
                self._counters.loan_ended(holder.asked_at, lent_at, now)
                self._labels.leave(holder)
            return True

    def report_leak(self, holder: Waiter[Resource]) -> bool:
        """Mark a loan as reported. Return False if it was already, or has ended.

        Under the lock, a return either comes first and there is no warning, or sees the mark.
        """
        with self._lock:
            if holder.is_reported or holder.lent_at is None or holder.entry is None:
                return False
            holder.is_reported = True
            return True

    # `label_limits` and `queue_target`.

    def take_place(self, waiter: Waiter[Resource], pattern: str) -> threading.Lock | None:
        """Ask for a place under a label's limit. If there is none yet, return a lock to wait on.

        Then ask again. The place is kept until the loan ends, or else until `give_up_place`.
        """
        with self._lock:
            event = self._labels.join(waiter, pattern)
            return None if self.closed else event

    def give_up_place(self, waiter: Waiter[Resource]) -> None:
        with self._lock:
            self._labels.leave(waiter)

    def free_abandoned_places(self) -> None:
        with self._lock:
            self._labels.drop_abandoned()

    def shed_if_due(self, waiter: Waiter[Resource], since: float, now: float, is_stalled: bool) -> float:
        """Take a waiter out of the queue and return 0, if it has waited too long `since` in an overload.

        Otherwise return how soon to ask again. `is_stalled` says that the server has stopped answering.
        """
        with self._lock:
            self._overload.sample(now, not is_stalled and self._is_pressed(now))
            left = self._overload.time_left(now - since)
            if not left:
                if waiter not in self._waiters:  # it has been served or sent away, and has yet to notice
                    return math.inf
                self._overload.turned_away()
                self.withdraw(waiter)
            return left

    def _note_return(self, holder: Waiter[Resource], now: float) -> None:
        self._labels.leave(holder)
        self._returned_at = now
        if len(self._idle) == len(self._entries):  # with nothing on loan, the queue has cleared beyond doubt
            self._overload.reset()
        elif self._waiters or self._overload.is_overloaded:
            self._overload.sample(now, self._is_pressed(now))

    def _is_pressed(self, now: float) -> bool:
        """Return whether callers are waiting for one another, not for a connect, a probe or a failover."""
        if not self._waiters:
            return False
        if len(self._entries) < self.max_size and not (self.outage and self.outage.is_at_limit):
            return False
        entries = self._entries.copy()
        is_lending = now - self._returned_at < RELIEF_NEEDED or any(map(attrgetter("is_lent"), entries))
        return is_lending and not [entry for entry in entries if entry.cut_at < math.inf]

    # Taking entries for the pool's own work.

    def reserve_idle(
        self, choose: Callable[[list[Entry[Resource]]], Iterable[Entry[Resource]]], back_by: float = -math.inf
    ) -> Reserved[Resource]:
        """Take some idle entries. `choose` is given them all, longest idle first, and must not block.

        Until `back_by`, waiters count on getting these entries, and no connect is made in their place.
        """
        reserved = Reserved[Resource]()
        with self._lock:
            for entry in list(choose(self._idle.copy())):
                waiter = Waiter[Resource](reserved)
                if entry.holder is None and entry in self._entries:  # unless a signal handler has taken it
                    entry.holder = entry.brief_holder = waiter
                    entry.overdue_at = back_by
                    waiter.entry = entry
                    self._idle.remove(entry)
                    reserved.append(waiter)
        return reserved

    def reserve_from(self, holder: Waiter[Resource]) -> Reserved[Resource]:
        """Take an entry away from its holder, unless that has let go of it."""
        reserved = Reserved[Resource]()
        waiter = Waiter[Resource](reserved, holder.asked_at)
        with self._lock:
            if (entry := holder.entry) is not None:
                waiter.lent_at = holder.lent_at
                holder.entry = None
                entry.holder = waiter
                waiter.entry = entry
                reserved.append(waiter)
                self._labels.leave(holder)
        return reserved

    # Connects.

    def plan_connect(self, attempt: Attempt, now: float, floor: int = 0, refill_unused: bool = True) -> bool:
        """Make room for one more connect, if waiters, `min_size` or a size of `floor` call for it.

        Without `refill_unused`, `min_size` counts only if there has been a loan since the last connect. So a
        pool that nobody uses doesn't keep waking a server that scales to zero.
        """
        with self._lock:
            if self.closed or len(self._entries) + len(self._attempts) >= self.max_size:
                return False
            refills = self._keeps_min_size(refill_unused) and self._breaker.may_refill(now)
            size = max(floor, self.min_size if refills else 0)
            wanted = min(max(self._unprovided(now), size - len(self._entries)), self._breaker.window)
            counted = [
                a for a in self._attempts.copy() if a.generation == self.generation and now < a.overdue_at
            ]
            if len(counted) >= wanted:
                return False
            attempt.schedule(self.generation, max(now, self._breaker.retry_at))
            self._has_begun = True
            self._attempts.add(attempt)
            return True

    def _keeps_min_size(self, refill_unused: bool) -> bool:
        is_used = self._counters.loans > self._loans_at_last_connect
        return (refill_unused or is_used) and not self._is_resting

    def is_dormant(self, refill_unused: bool) -> bool:
        """Return whether the pool is empty, and will stay so until somebody asks it for a connection."""
        with self._lock:
            is_busy = self._entries or self._attempts or self._waiters or self._labels.held_back
            will_refill = self._has_begun and self.min_size and self._keeps_min_size(refill_unused)
            return not (is_busy or will_refill)

    def _unprovided(self, now: float) -> int:
        """Return how many waiters have no entry on its way to them."""
        if not self._waiters:
            return 0
        coming = [e for e in self._entries.copy() if e.is_on_its_way(now) and e.generation == self.generation]
        return len(self._waiters) - len(coming)

    def begin_connect(self, attempt: Attempt) -> float | None:
        """Return the time at which the attempt may go ahead, or None if it has been abandoned."""
        with self._lock:
            if attempt not in self._attempts:
                return None
            attempt.has_begun = True
            return min(attempt.starts_at, self._breaker.retry_at)

    def abandon_connect(self, attempt: Attempt) -> None:
        """Free the room of an attempt unless its thread has begun. One that begins later does nothing."""
        with self._lock:
            if not attempt.has_begun:
                self._attempts.discard(attempt)

    def end_connect(self, attempt: Attempt) -> None:
        with self._lock:
            self._attempts.discard(attempt)

    def admit(
        self, attempt: Attempt, entry: Entry[Resource], holder: Waiter[Resource], took: float
    ) -> Outage | None:
        """Turn an attempt into an entry, which `holder` then gives back. Return the outage that this ends."""
        with self._lock:
            entry.generation = attempt.generation
            entry.holder = entry.brief_holder = holder
            entry.overdue_at = attempt.overdue_at
            holder.entry = entry
            self._entries.add(entry)
            self._attempts.discard(attempt)
            self._counters.connected(took)
            self._loans_at_last_connect = self._counters.loans
            is_demand_met = len(self._waiters) <= 1 and len(self._entries) >= self.min_size
            return self._breaker.succeeded(is_demand_met=is_demand_met)

    def connect_failed(self, attempt: Attempt, failure: ConnectFailure) -> Outage | None:
        """Record a failed connect. Return the outage, or None if the failure no longer matters."""
        with self._lock:
            if self.closed:  # which may be why it failed
                return None
            self._counters.incidents["connect_errors"] += failure.was_tried
            if attempt.generation != self.generation:  # it was aimed at a server that the pool has since left
                return None
            outage = self._breaker.failed(failure)
            self._attempts.discard(attempt)
            if failure.is_rejection:
                # Those who came after the attempt began get one of their own: the password may have changed.
                latest = failure.ended_at - REJECTION_GRACE if self._entries else math.inf
                self.refuse(failure.error, min(failure.started_at, latest))
            return outage

    def end_backoff(self) -> None:
        """Let the next connect start at once."""
        with self._lock:
            self._breaker.end_backoff()

    # The whole pool.

    def suspect(self, now: float, *, may_be_restarting: bool) -> None:
        """Have every connection probed before it is next lent."""
        with self._lock:
            self.suspect_before = now
            if may_be_restarting:
                self._breaker.try_one_first()

    def retire(self, cut_at: float = math.inf, why: str = "", generation: int | None = None) -> None:
        """Start the next generation, or the given one. Loans of older ones are to be cut at `cut_at`."""
        with self._lock:
            following = self.generation + 1 if generation is None else generation
            if following > self.generation:
                self.generation = following
            for entry in self._entries.copy():
                if entry.generation < following and cut_at < entry.cut_at:
                    entry.cut_why, entry.cut_at = why, cut_at

    def stop_refilling(self) -> None:
        """Set `min_size` aside until a caller has to queue."""
        with self._lock:
            self._is_resting = True

    def rest(self) -> None:
        """Retire every connection, and open no other until a caller waits for one."""
        with self._lock:
            self._is_resting = True
            self.retire()

    def cut_sooner(self, holder: Waiter[Resource], now: float, because: str) -> None:
        """Have the holder's loan cut now, if it is to be cut later. `because` is added to the reason."""
        with self._lock:
            if (entry := holder.entry) is not None and now < entry.cut_at < math.inf:
                entry.cut_why, entry.cut_at = f"{entry.cut_why}, and {because}", now

    def resize(self, read_sizes: Callable[[], tuple[int, int]]) -> None:
        """Set `min_size` and `max_size`. They are read under the lock, so the newest win."""
        with self._lock:
            self.min_size, self.max_size = read_sizes()
            self._is_resting = False

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self.retire()
            self.refuse(None)
            self._labels.wake_all()

    def count(self, incident: Incident) -> None:
        with self._lock:
            self._counters.incidents[incident] += 1

    def count_timeout(self, waited: float) -> None:
        with self._lock:
            self._counters.incidents["timeouts"] += 1
            self._counters.timed_out_total += waited
