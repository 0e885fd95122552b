"""The source of a `FailoverPool`: it connects only to the primary, and keeps checking that it still is."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import psycopg
from psycopg.pq.abc import PGresult

from .._connect import addresses, server
from .._connect.addresses import Address
from .._connect.dialer import OnLogin
from .._connect.refusals import is_out_of_slots
from .._connect.server import Identity
from .._connect.target import Target
from .._pool.records import Attempt, Entry
from .._pool.source import PoolLink, ServerSource
from .._runtime.clock import Clock
from .._session.session import Session
from ..errors import ConnectionRejected, one_line
from ..events import CloseReason
from .monitor import ROUND_TIME, PrimaryMonitor
from .selector import Primary
from .tracker import PrimaryTracker, Verdict

#: How often a connect looks for answers that came after the round.
POLL = 0.01


class Standbys(Protocol):
    """What a `Router` tells its primary's pool, and is told by it."""

    def promoted(self) -> Iterable[Address]:
        """Return more addresses at which to look for the primary."""

    def start_checks(self) -> None:
        """Start to check the standbys, if that has stopped."""

    def are_checked(self) -> bool:
        """Return whether the checks are running, and have had their chance to find a promoted standby."""

    def await_checks(self, deadline: float) -> None:
        """Wait until they have had it, for at most half of the time to `deadline`."""

    def after_failover(self) -> None: ...


@dataclass
class PrimaryPolicy:
    """What the sources of one pool share, in all of its processes."""

    check_interval: float
    grace: float
    #: A router sets this, before the pool's first use.
    standbys: Standbys | None = None
    #: The highest timeline that has been followed, for each cluster. A forked child inherits it.
    timelines: dict[int, int] = field(default_factory=dict)

    def check_target(self, target: Target) -> None:
        addresses.check_wants_primary(target)
        addresses.entries(target)

    def complete(self, target: Target) -> Target:
        """Return the target with the promoted standbys added. Raises `ConnectionRejected` if it won't do."""
        try:
            self.check_target(target)
        except ValueError as error:
            raise ConnectionRejected(str(error)) from None
        return replace(target, also=tuple(self.standbys.promoted())) if self.standbys else target


class PrimarySource(ServerSource):
    follows_primary = True

    def __init__(self, pool: PoolLink, policy: PrimaryPolicy) -> None:
        self.probe_due = -math.inf
        self._pool = pool
        self._policy = policy
        self.read_target: Callable[[], Target] = lambda: policy.complete(pool.dialer.read_target())
        on_failover = policy.standbys.after_failover if policy.standbys else lambda: None
        self.tracker = PrimaryTracker(pool, policy.grace, policy.timelines, on_failover)
        self.monitor = PrimaryMonitor(pool, self.tracker, self.read_target, policy.check_interval)

    def open(self, attempt: Attempt, target: Target, on_login: OnLogin) -> Session:
        return self._open(attempt, self._policy.complete(target), on_login)

    def open_spare(self, attempt: Attempt) -> Session:
        return self._open(attempt, self.read_target(), None)

    def keep_checking(self, deadline: float) -> None:
        if self._policy.standbys:
            self._policy.standbys.start_checks()
        if not self.monitor.is_fresh():
            self.monitor.await_round(deadline)

    def before_checkout(self, deadline: float) -> None:
        if standbys := self._policy.standbys:
            standbys.start_checks()
            standbys.await_checks(deadline)
        state, now = self._pool.state, Clock.now()
        # Half of the caller's time is kept back, so that a hung lookup fails nobody.
        limit = now + min((deadline - now) / 2, ROUND_TIME)
        # With no connection to lend, it is the connect that checks.
        while not self.monitor.is_fresh() and state.size and not state.closed:
            if not self.monitor.await_round(limit) or Clock.now() >= limit - POLL:
                break

    def refresh(self) -> None:
        self.monitor.make_round_here()

    def judge_probe(self, entry: Entry[Session], answer: list[PGresult], asked_at: float) -> None:
        if reason := self.observe(entry.generation, server.read(answer[-1]), asked_at).reject_reason:
            entry.resource.invalidate(CloseReason.DRAINED, f"the server {reason}")
            raise psycopg.OperationalError(entry.resource.close_detail)

    def connection_failed(self, reason: CloseReason | None, generation: int) -> None:
        self.probe_due = -math.inf
        if reason is CloseReason.UNRESPONSIVE:
            self.tracker.suspect("stopped answering", generation)
        self.monitor.ask_for_round()

    def explain_full(self) -> str:
        return self.monitor.stalls.explanation

    def rest(self) -> None:
        self.monitor.rest()

    def stop(self) -> list[threading.Thread]:
        return self.monitor.stop()

    def reconnect(self, grace: float, force: bool) -> None:
        """Replace every connection. This does no I/O, since a signal handler may be the caller."""
        self.tracker.reconnect(grace, force)
        self.monitor.ask_for_round()

    def observe(
        self, generation: int, seen: Identity, asked_at: float, new: Primary | None = None
    ) -> Verdict:
        """Take in what a connection has found of its server, in answer to a question sent at `asked_at`."""
        verdict = self.tracker.observe(generation, seen, new, self.monitor.findings.listed)
        is_current = (
            verdict.generation == self.tracker.generation and asked_at > self._pool.state.suspect_before
        )
        # A stale primary answers like any other. So each checkout waits until the standbys are checked.
        standbys = self._policy.standbys
        if is_current and not verdict.reject_reason and (standbys is None or standbys.are_checked()):
            # From the answer on: the question may have waited in a pooler's queue.
            self.probe_due = min(Clock.now() + self._policy.check_interval, self.monitor.fresh_until)
        return verdict

    def _open(self, attempt: Attempt, target: Target, on_login: OnLogin | None) -> Session:
        while True:
            generation = attempt.generation
            address, target = self._route(attempt, target)
            if attempt.generation == generation:
                break
            target = (
                self.read_target()
            )  # it was read before drain() or reconnect(), and may have changed since
        attempt.expect_by(Clock.now() + target.connect_limit)
        admit, dialer = partial(self._admit, attempt, address, target, Clock.now()), self._pool.dialer
        try:
            if on_login is None:
                return dialer.open_bare(target, admit)
            session = dialer.open_session(target, on_login=on_login, admit=admit)
        except psycopg.Error as error:
            if not isinstance(error, ConnectionRejected):
                problem = "is out of connection slots" if is_out_of_slots(error) else "can't be reached"
                self.tracker.suspect(f"{problem} ({one_line(error)})", attempt.generation)
            raise
        # A standby can be compared only with a primary that has been found, which this connect may be the
        # first to do. If one has been promoted, the wait ends in a new generation, and this is never lent.
        if self._policy.standbys:
            self._policy.standbys.await_checks(Clock.now() + self._pool.options.timeout)
        return session

    def _route(self, attempt: Attempt, target: Target) -> tuple[Address, Target]:
        """Return where to connect, after a round unless all is as it was at the last one."""
        monitor, entries = self.monitor, addresses.entries(target)
        deadline = Clock.now() + target.connect_timeout

        def is_named(address: Address) -> bool:
            return any(address.comes_from(entry) for entry in entries)

        trusted = self.tracker.selector.trusted
        needs_round = trusted is None or not is_named(trusted.address) or not monitor.is_fresh()
        while True:
            may_learn_more = not needs_round or monitor.await_round(deadline, target)
            findings = monitor.findings
            generation, last, candidates = self.tracker.route(findings.listed)
            attempt.renew(generation)
            needs_round = findings.generation != generation
            if len(candidates) == 1 and not needs_round:
                (address,) = candidates
                if last and address == last.address and not is_named(address):
                    return address, last.target
                return address, addresses.aimed(target, address)
            may_learn_more = may_learn_more and (needs_round or findings.is_pending)
            if self._pool.state.closed or Clock.now() >= deadline or not may_learn_more:
                raise type(findings.failure)(str(findings.failure))
            if not needs_round:
                time.sleep(POLL)

    def _admit(
        self, attempt: Attempt, address: Address, target: Target, began_at: float, session: Session
    ) -> None:
        """Raise unless a new session's server is the primary. This comes before `configure`."""
        asked_at = Clock.now()
        seen = server.identify(session, asked_at + target.connect_timeout)
        reached = Primary(address, seen, target)
        self.monitor.stalls.note_login(session, reached, Clock.now() - began_at)
        verdict = self.observe(attempt.generation, seen, asked_at, reached)
        attempt.renew(verdict.generation)
        if verdict.reject_reason:
            raise psycopg.OperationalError(f"no server takes writes: {address} {verdict.reject_reason}")
