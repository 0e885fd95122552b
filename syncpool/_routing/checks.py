"""The checks of the primary and of each replica. Each has a thread and a connection to itself."""

from __future__ import annotations

import logging
import math
import queue
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import psycopg

from .._connect import addresses
from .._connect.addresses import Address
from .._connect.login import LoginRefused
from .._connect.positions import Progress, ProgressReader
from .._connect.server import STANDBY, WITHHELD, Identity
from .._connect.side import Answer, SideConnection
from .._failover.source import PrimarySource
from .._pool.local import LocalPool
from .._pool.records import Attempt, Reserved, Waiter
from .._pool.validation import MAX_PROBE_TIMEOUT
from .._runtime.backoff import REJECTED_REFILL_DELAY
from .._runtime.clock import Clock
from .._runtime.worker import Inbox
from .._session.protocol import NoAnswer
from .._session.session import Session
from ..errors import ConnectionRejected, one_line
from ..events import CloseReason
from .lag import NO_HISTORY, Sample
from .replica import CHECK_NOW, WENT_BACK, Replica

#: The least time between checks of a replica that has yet to replay the newest sample.
SOON = 0.02
_HISTORY_WITHHELD = (
    "can't be shown to follow this primary, because the role can't read the cluster and the timeline. "
    "Grant it EXECUTE on pg_control_system, pg_control_checkpoint, pg_control_recovery and "
    "pg_stat_get_wal_receiver"
)


class Check(ABC):
    """What one of the monitor's threads does over and over. Only that thread calls these methods."""

    def __init__(self, inbox: Inbox, interval: float) -> None:
        self.inbox = inbox
        self.interval = interval
        self.connection = SideConnection()
        self._reader = ProgressReader()
        self._rejected_until = -math.inf

    def run(self) -> float:
        """Check the server, and return how long to wait for the next time."""
        started_at, pause = Clock.now(), self.interval
        if started_at >= self._rejected_until:
            try:
                pause = self.check()
            except Exception as error:
                self.connection.disconnect()
                # A refused login has a pause of its own, which ends when the credentials change.
                is_rejected = isinstance(error, ConnectionRejected) and not isinstance(error, LoginRefused)
                if is_rejected or (isinstance(error, psycopg.Error) and error.sqlstate in WITHHELD):
                    self._rejected_until = Clock.now() + REJECTED_REFILL_DELAY
                self.failed(error)
        return self.finished(started_at, pause)

    @abstractmethod
    def check(self) -> float:
        """Ask the server, record the answer, and return how long to wait for the next time."""

    @abstractmethod
    def failed(self, error: Exception) -> None: ...

    @abstractmethod
    def finished(self, started_at: float, pause: float) -> float:
        """Record that a run has ended, however it went. Return the pause to make."""


class PrimarySampler(Check):
    """Notes the primary's WAL position over time. Any thread may read its public fields."""

    def __init__(self, primary: LocalPool, replicas: list[Replica], interval: float) -> None:
        super().__init__(queue.SimpleQueue(), interval)
        self.source = cast(PrimarySource, primary.source)
        #: Holds the generation that the connection is good for.
        self._attempt = Attempt(0)
        self._can_connect = True
        self.history = NO_HISTORY
        self.tried_at = -math.inf
        #: Why the last sample could not be taken. Empty if it was.
        self.failure = ""
        self._primary = primary
        self._replicas = replicas
        self._server_started = ""

    def use_snapshots(self) -> None:
        """Sample by snapshot from now on, because a replica can give nothing else to compare."""
        if not self._reader.by_snapshot:
            self._reader.by_snapshot = True
            self.inbox.put(CHECK_NOW)

    def forget_history(self) -> None:
        self.history = NO_HISTORY

    def check(self) -> float:
        source = self.source
        if not source.monitor.is_fresh():  # reads alone don't keep the primary's name checked
            source.monitor.await_round(Clock.now() + MAX_PROBE_TIMEOUT)
        if self._attempt.generation != source.tracker.generation:
            self.connection.disconnect()
        try:
            progress, asked_at = self.connection.ask(self._question, self._connect, self.failed)
        except psycopg.OperationalError as error:
            if self._can_connect or isinstance(error, ConnectionRejected):
                raise
            # The primary may only be out of connection slots, and then the pool's own connections still work.
            self._attempt.renew(source.tracker.generation)
            if (answer := self._ask_on_pooled_connection()) is None:
                raise
            progress, asked_at = answer
        verdict = source.observe(self._attempt.generation, progress.server, asked_at)
        if verdict.reject_reason:
            raise psycopg.OperationalError(f"the server {verdict.reject_reason}")
        self._attempt.renew(verdict.generation)
        if verdict.generation == source.tracker.generation:
            # After a restart it may have come back at an earlier position.
            if progress.server.started != self._server_started:
                self._server_started, self.history = progress.server.started, NO_HISTORY
            self.history = self.history.extended(progress, asked_at)
            self.failure = ""
        return self.interval

    def failed(self, error: Exception) -> None:
        if not (self.failure or self._primary.state.closed):
            message = (
                f"can't read the primary's position, so replicas will count as lagging: {one_line(error)}"
            )
            self._primary.reporter.log(logging.WARNING, message)
        self.failure = one_line(error)

    def finished(self, started_at: float, pause: float) -> float:
        self.tried_at = Clock.now()
        for replica in self._replicas:
            replica.source.inbox.put(CHECK_NOW)
        return max(0.0, started_at + pause - Clock.now())

    def _connect(self) -> Session:
        self._can_connect = False
        session = self.source.open_spare(self._attempt)
        self._can_connect = True
        return session

    def _question(self, session: Session) -> tuple[Progress, float]:
        """Return the primary's progress, and when the question was sent."""
        asked_at = Clock.now()
        return self._reader.read(session, asked_at + MAX_PROBE_TIMEOUT), asked_at

    def _ask_on_pooled_connection(self) -> tuple[Progress, float] | None:
        """Ask on the next of the pool's connections to be free, ahead of any borrower. This is not a loan.

        An answer that comes too late is left for the next checkout, and the connection stays in the pool.
        """
        pool, owner, answer = self._primary, Reserved[Session](), None
        if not pool.state.size:
            return None
        deadline = Clock.now() + MAX_PROBE_TIMEOUT
        waiter = Waiter[Session](owner, Clock.now() - pool.options.timeout)
        try:
            pool.state.enqueue(waiter)
            if waiter.entry is None:
                waiter.event.acquire(timeout=MAX_PROBE_TIMEOUT)
                pool.state.withdraw(waiter)
            entry = waiter.entry
            is_current = entry and entry.generation == pool.state.generation
            if entry and is_current and pool.validator.validate(waiter, deadline) is None:
                answer = answer_or_none(self._question, entry.resource)
            pool.connector.put_back(waiter, Clock.now())
        except BaseException:
            pool.state.withdraw(waiter)
            pool.connector.cut(waiter, CloseReason.INTERRUPTED, "an exception interrupted the pool")
            raise
        return answer


class ReplicaCheck(Check):
    """Finds out what one replica is, and measures its lag against the primary's samples."""

    def __init__(
        self,
        replica: Replica,
        sampler: PrimarySampler,
        interval: float,
        max_lag: float,
        on_promotion: Callable[[str, Address], object],
    ) -> None:
        super().__init__(replica.source.inbox, interval)
        self._dialer = replica.local.connector.dialer
        self._name = replica.pool.name
        self._replica = replica.source
        self._sampler = sampler
        self._max_lag = max_lag
        self._on_promotion = on_promotion
        #: The longest that should pass between samples.
        self._spacing = interval + min(interval / 2, 0.5)
        self._last: tuple[Progress, float] | None = None
        #: A server that has replayed what the primary never wrote.
        self._diverged: Identity | None = None

    def check(self) -> float:
        history = self._sampler.history  # a sample taken after the question would seem not to be replayed
        self._reader.by_snapshot |= history.is_of_snapshots
        furthest = self._replica.status.furthest  # a read may raise it during the question
        progress, address = self.connection.ask(self._question, self._connect, self.failed)
        replica, server = self._replica, progress.server
        replica.found(address, progress)
        selector = self._sampler.source.tracker.selector
        primary, timeline = selector.primary, selector.timelines.get(server.cluster)
        if primary and primary.identity.cluster != server.cluster:
            why = f"is of another cluster: its system identifier is {server.cluster}"
            replica.rule_out("foreign", f"{why}, and the primary's is {primary.identity.cluster}")
        elif timeline is None:
            replica.rule_out("unknown", "can't be measured, as the primary has not been reached")
        elif server.refusal != STANDBY:
            replica.rule_out("promoted", "is not a standby")
            if server.timeline > timeline or (primary is None and server.timeline == timeline):
                self._nominate(address)
        elif progress.lsn < min(furthest, replica.status.furthest):  # `found` lowers it for another server
            replica.rule_out("down", WENT_BACK)
        elif not (server.cluster and (progress.shares_storage or (timeline and server.timeline))):
            replica.rule_out("unknown", _HISTORY_WITHHELD, warn=True)
        elif server.timeline != timeline and not progress.shares_storage:
            replica.rule_out("diverged", _on_other_timeline(progress, timeline))
        elif history[:2] != (server.cluster, timeline) or not history.samples:
            replica.rule_out("unknown", "can't be measured, as the primary has not been sampled")
        elif history.is_of_snapshots != (progress.snapshot is not None):
            self._sampler.use_snapshots()
            replica.rule_out("unknown", "can't be measured until the primary's snapshot has been taken")
        elif self._has_diverged(progress, history.samples[-1]):
            replica.rule_out(
                "diverged", "has replayed past the primary's own position, so it must be rebuilt"
            )
        else:
            now = Clock.now()
            lag = replica.status.lag.updated(history, progress, now, self._spacing, self._max_lag)
            replica.measured(lag, self._max_lag)
            if lag.caught_up_to < history.samples[-1].last:
                return min(max(SOON, (now - lag.since) / 4), self.interval / 4)
        return self._spacing  # the sampler's call comes first, unless it is stuck

    def failed(self, error: Exception) -> None:
        self._replica.rule_out_for(error)

    def finished(self, started_at: float, pause: float) -> float:
        self._replica.checked(started_at)
        return pause

    def _connect(self) -> Session:
        return self._dialer.open_bare(self._dialer.read_target())

    def _question(self, session: Session) -> tuple[Progress, Address]:
        return self._reader.read(session, Clock.now() + MAX_PROBE_TIMEOUT), addresses.reached(session.pgconn)

    def _has_diverged(self, progress: Progress, sample: Sample) -> bool:
        """Return whether the replica has been ahead of the primary, as after a restore from a snapshot."""
        if self._last is None or self._last[0].server != progress.server:
            self._last = progress, Clock.now()
        elif self._last[1] < sample.last:  # the sample is the later of the two
            if sample.is_passed_by(self._last[0]):
                self._diverged = progress.server
            self._last = progress, Clock.now()
        return self._diverged == progress.server

    def _nominate(self, address: Address) -> None:
        """Offer a promoted replica to the primary's pool, which decides by its own look at the server."""
        source = self._sampler.source
        self._on_promotion(self._name, address)
        with suppress(psycopg.Error):
            source.monitor.await_round(Clock.now() + MAX_PROBE_TIMEOUT, source.read_target())


def answer_or_none(question: Callable[[Session], Answer], session: Session) -> Answer | None:
    """Ask on one of a pool's own sessions. If that fails, leave the session fit to be given back."""
    try:
        return question(session)
    except NoAnswer:
        return None
    except psycopg.Error as error:
        if session.is_lost or session.pending_result:
            session.invalidate(CloseReason.LOST, error)
        return None


def _on_other_timeline(replica: Progress, primary_timeline: int) -> str:
    """Return why a replica that doesn't show the primary's timeline is not used."""
    shown = replica.server.timeline
    if replica.timeline_may_trail and shown < primary_timeline:
        return (
            f"may be following the primary's timeline {primary_timeline}, but shows {shown} to this role "
            "until its next restartpoint. That keeps reads off it for about checkpoint_timeout (5 minutes by "
            "default) after each failover. To use it at once, run: GRANT pg_read_all_stats TO <role>"
        )
    return f"is on timeline {shown}, and the primary on {primary_timeline}"
