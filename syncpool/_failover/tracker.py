"""Keeps track of which server is the primary, and retires the pool's connections when that changes.

Each change starts a new generation of the pool. So whatever a connection of an older generation reports is
about a server that has been left, and is ignored.

The tracker has a lock of its own. It decides under that, and calls the pool only after releasing it. In
between, `generation` is already the new one, so no report can slip through the gap.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from .._connect.addresses import Address
from .._connect.server import Identity
from .._connect.target import Target
from .._pool.source import PoolLink
from .._runtime import threads
from .._runtime.clock import Clock
from .._runtime.locks import new_lock
from ..events import EventKind
from .selector import Failover, Primary, PrimarySelector


class Verdict(NamedTuple):
    """What the tracker makes of a connection's report."""

    #: Why the connection is not to be used. Empty if it may be.
    reject_reason: str
    #: The generation that the report holds for. It is newer than the connection's if the report began one.
    generation: int


class Route(NamedTuple):
    """What is known of the primary at one moment."""

    generation: int
    last: Primary | None
    #: Where the primary may be: one address if it is trusted.
    candidates: list[Address]


class _Retirement(NamedTuple):
    """The start of a generation, which the pool has yet to be told of."""

    generation: int
    cut_at: float
    #: Which server has replaced that of the older generations. Empty if none has.
    replaced: str


class PrimaryTracker:
    def __init__(
        self, pool: PoolLink, grace: float, timelines: dict[int, int], on_failover: Callable[[], object]
    ) -> None:
        self._pool = pool
        self._grace = grace
        self._on_failover = on_failover
        #: From this generation on, the next choice may go back to an older timeline.
        self._forced_from = math.inf
        self._warned_of: Identity | None = None
        self._lock = new_lock()
        # The lock guards all that follows. Others may read the selector without it, and never change it.
        self.selector = PrimarySelector(timelines)
        self._generation = 0
        #: When a primary was first found.
        self.first_found_at = math.inf
        #: The last primary that was left before its successor took writes.
        self._left: Primary | None = None
        #: Each stays until it has been carried out, in case an interrupt strikes.
        self._retirements: list[_Retirement] = []
        #: Lines to log once the lock is released.
        self._warnings: list[str] = []

    @property
    def generation(self) -> int:
        return max(self._pool.state.generation, self._generation)

    def route(self, listed: Sequence[Address]) -> Route:
        with self._lock:
            trusted = self.selector.trusted
            candidates = [trusted.address] if trusted else self.selector.candidates(listed)
            return Route(self.generation, self.selector.primary, candidates)

    def reconnect(self, grace: float, force: bool) -> None:
        """Retire every connection. A signal handler may call this, so it leaves the tracker's lock alone."""
        following = self.generation + 1
        if force:
            self._forced_from = following
        self._pool.retire(Clock.now() + grace, "reconnect() was called", following)

    def suspect(self, reason: str, generation: int) -> None:
        """Stop trusting the primary, on the word of a connection of that generation."""
        with self._lock:
            if generation == self.generation and not self.selector.suspect_reason:
                self.selector.suspect(reason)

    def observe(
        self, generation: int, seen: Identity, new: Primary | None, listed: Sequence[Address]
    ) -> Verdict:
        """Take in what a connection has found. `new` is where it was just opened, if it is a new one."""
        selector, failover = self.selector, None
        with self._lock:
            last, reject_reason = selector.primary, selector.reject_reason(seen)
            if generation == self.generation:
                selector.note_read_only(seen, Clock.now())
                generation = self._leave_if_replaced(generation)
                if reject_reason:
                    # Even an empty pool may have a router's check connected, which would go on vouching.
                    has_connections = selector.trusted is not None or self._pool.state.size > 0
                    selector.suspect(reject_reason)
                    if last and seen.is_same_server(last.identity) and has_connections:
                        generation = self._retire()
                else:
                    if new is None:  # behind a pooler, the server can change under a connection
                        assert last is not None
                        new = Primary(last.address, seen, last.target)
                    failover, generation = self._follow(new, listed, generation)
        self._act(failover)
        return Verdict(reject_reason, generation)

    def select(
        self,
        listed: Sequence[Address],
        seen: Mapping[Address, Identity],
        target_for: Callable[[Address, Primary | None], Target],
        has_no_rival: Callable[[Identity], bool],
        generation: int,
    ) -> int:
        """Act on what a round that began in `generation` saw. Return the generation that it now holds for."""
        selector, failover = self.selector, None
        with self._lock:
            is_current = generation == self.generation
            if is_forced := is_current and generation >= self._forced_from:
                self._forced_from = math.inf
                selector.forget_timelines()
            for address in listed:
                if address in seen:
                    selector.note_read_only(seen[address], Clock.now())
            following = self._leave_if_replaced(generation)
            generation = following if is_current else generation
            is_accepted = self._accept_read_only(has_no_rival)
            chosen = selector.choose(listed, seen, is_forced=is_forced)
            if is_found := chosen in seen:
                assert chosen is not None
                primary = Primary(chosen, seen[chosen], target_for(chosen, selector.primary))
                failover, following = self._follow(primary, listed, generation)
                generation = following if is_current else generation
            stale = [
                (a, i, why) for a, i in seen.items() if not i.refusal and (why := selector.reject_reason(i))
            ]
        self._act(failover)
        if is_found or is_accepted:
            self._pool.end_backoff()
        # A failover's own line has said that the old primary is behind, so it gets this only if it returns.
        for address, server, why in stale[:1]:
            if server != self._warned_of and selector.primary and selector.primary.address not in listed:
                self._warned_of = server
                self._pool.reporter.log(logging.WARNING, f"not following {address}, which {why}")
        return generation

    def _leave_if_replaced(self, generation: int) -> int:
        """Leave a primary whose successor is still read-only, under the lock. Return the generation after."""
        selector, last = self.selector, self.selector.primary
        if last is None or last is self._left or not selector.is_stale(last.identity):
            return generation
        self._left = last
        selector.suspect(selector.suspect_reason or selector.reject_reason(last.identity))
        return self._retire("another server has replaced the primary")

    def _accept_read_only(self, has_no_rival: Callable[[Identity], bool]) -> bool:
        """Settle for a read-only server if no switchover seems to be coming, under the lock. Return if so."""
        spell = self.selector.read_only
        if spell is None or spell.is_accepted or self.selector.trusted:
            return False
        if Clock.now() < spell.since + self._pool.options.timeout or not has_no_rival(spell.identity):
            return False
        self.selector.accept_read_only()
        return True

    def _follow(
        self, new: Primary, listed: Sequence[Address], generation: int
    ) -> tuple[Failover | None, int]:
        """Make `new` the primary, under the lock. Return any failover, and the generation after it."""
        old = self.selector.primary
        failover = self.selector.follow(new, listed)
        self.first_found_at = min(self.first_found_at, Clock.now())
        was_read_only = bool(old and old.identity.refusal)
        if new.identity.refusal and not was_read_only:
            self._warnings.append(
                f"{new.address} has been read-only for a whole `timeout`, and no other server takes writes. "
                "Reads go on there, and writes get the server's error. Its disk may be full."
            )
        if failover:
            return failover, self._retire(f"the primary moved to {new.address}")
        if old and not old.identity.is_same_server(new.identity) and self._pool.state.size:
            return None, self._retire()  # it restarted
        if was_read_only and not new.identity.refusal:
            self._warnings.append(f"{new.address} takes writes again")
            return None, self._retire()  # a session may have to log in again to learn that
        return None, generation

    def _retire(self, replaced: str = "") -> int:
        """Begin a new generation, under the lock, and return it.

        If a clause says that the server has been `replaced`, its loans are fenced, and cut after their grace.
        """
        generation = self.generation + 1
        cut_at = Clock.now() + self._grace if replaced else math.inf
        self._retirements.append(_Retirement(generation, cut_at, replaced))
        self._generation = generation
        return generation

    def _act(self, failover: Failover | None) -> None:
        """Tell the pool what was decided under the lock."""
        pool, retirements = self._pool, self._retirements.copy()
        # The fence comes before any sign of the failover: the count, or a loan on the new primary.
        for retirement in retirements:
            self._fence(retirement)
        if failover:
            pool.state.count("failovers")
        for retirement in retirements:  # doing one twice does no harm
            pool.retire(retirement.cut_at, retirement.replaced, retirement.generation)
            self._fence(retirement)  # a connect may have ended meanwhile. One that ends later is never lent.
            with suppress(ValueError):
                self._retirements.remove(retirement)
        while self._warnings:
            with suppress(IndexError):  # another thread took the last
                pool.reporter.log(logging.WARNING, self._warnings.pop(0))
        if failover:
            self._on_failover()
            old, new, why = str(failover.old), str(failover.new), failover.why
            pool.reporter.log(logging.WARNING, f"failover from {old} to {new}: {why}")
            emit = partial(
                pool.reporter.emit, EventKind.FAILOVER, from_server=old, to_server=new, message=why
            )
            # A listener may want a connection, which this thread is needed to get.
            threads.start_or_call(pool.reporter.thread_name("event"), emit)

    def _fence(self, retirement: _Retirement) -> None:
        """Fence every session of a replaced server, whether it is idle, lent or about to be lent."""
        if retirement.replaced:
            for entry in self._pool.state.snapshot().entries:
                if entry.generation < retirement.generation:
                    entry.resource.fence(retirement.replaced)
