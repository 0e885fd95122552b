"""The source of one replica's pool, and what is known of its server.

Every connection goes to the very server that is measured, which is a stronger thing than its name. Behind a
transaction pooler a connection has no server of its own, so there each transaction is checked.

When one of a standby's backends crashes, the server keeps its identity, but its replay may start again from
an earlier position. The crash ends every session. So what has been measured holds for any session that is
alive, provided that none is opened while the server is behind the furthest position that it has shown.
"""

from __future__ import annotations

import logging
import math
import queue
from collections import deque
from functools import partial
from typing import Any, NamedTuple

import psycopg

from .._connect import addresses, positions, server
from .._connect.addresses import Address
from .._connect.dialer import OnLogin
from .._connect.positions import Progress
from .._connect.server import Identity
from .._connect.target import Target
from .._pool.breaker import ConnectFailure
from .._pool.local import LocalPool
from .._pool.records import Attempt
from .._pool.source import PoolLink, ServerSource
from .._runtime.backoff import MAX_DELAY
from .._runtime.clock import Clock
from .._runtime.locks import new_lock
from .._runtime.worker import Inbox
from .._session.session import Session
from ..errors import ConnectionRejected, one_line
from ..events import CloseReason
from ..metrics import Role
from ..pool import ConnectionPool
from .lag import Lag

#: Put in a check's inbox, it has the server looked at.
CHECK_NOW = object()
#: How long an address is left after it has gone back and forth between servers.
BALANCED_FOR = 600.0
WENT_BACK = "has restarted after a crash, and has yet to replay all that it had before"
BALANCED = (
    "has an address that leads to several servers behind a transaction pooler, so that a measure of one says "
    "nothing of the next transaction. List each replica on its own, not a load balancer"
)


class ReplicaStatus(NamedTuple):
    """What is known of a replica. It is replaced as a whole, so any thread may read it."""

    role: Role = "unknown"
    #: Why it is not used, unless its role is "replica".
    why: str = "has not been checked yet"
    address: Address | None = None
    identity: Identity | None = None
    lag: Lag = Lag()
    #: Until then it serves reads on the router's own `max_lag`.
    healthy_until: float = -math.inf
    #: The furthest WAL position at which this server has been seen. 0 if it is measured by snapshots.
    furthest: int = 0

    def describe(self, now: float) -> str:
        """Return a clause that says how far behind it is, or why it is not used."""
        if self.role != "replica":
            return self.why
        lag = self.lag.at(now)
        return f"is {lag:.1f} s behind" if lag < math.inf else "is waiting for its lag to be measured again"

    def can_serve(self, now: float, max_lag: float | None = None) -> bool:
        """Return whether it is fresh enough for a read, on `max_lag` or else on the router's own."""
        return now < (self.healthy_until if max_lag is None else self.lag.usable_until(max_lag))

    def unmeasured(self) -> ReplicaStatus:
        return self._replace(lag=Lag(), healthy_until=-math.inf)


class ReplicaSource(ServerSource):
    """Its lock is never held while it calls the pool."""

    def __init__(self, pool: PoolLink) -> None:
        #: The inbox of the thread that checks this replica.
        self.inbox: Inbox = queue.SimpleQueue()
        #: When the last finished check began.
        self.checked_at = -math.inf
        self._pool = pool
        self._lock = new_lock()
        # The lock guards all that follows. `status` may be read without it.
        self.status = ReplicaStatus()
        #: Until then, the address is taken to be a load balancer's, behind a transaction pooler.
        self._balanced_until = -math.inf
        #: The start times of the servers that have last answered there, the newest at the end.
        self._seen: deque[str] = deque(maxlen=64)

    def open(self, attempt: Attempt, target: Target, on_login: OnLogin) -> Session:
        status = self.status
        assert status.address and status.identity  # nobody borrows before the first check
        is_shared = self._pool.options.route.shares_sessions
        admit = None if is_shared else partial(self._admit, status.identity, target.connect_timeout)
        target = addresses.aimed(target, status.address)
        session = self._pool.dialer.open_session(target, on_login=on_login, admit=admit)
        session.make_read_only()
        return session

    def connection_failed(self, reason: CloseReason | None, generation: int) -> None:
        if reason is CloseReason.UNRESPONSIVE:
            with self._lock:
                self.status = self.status._replace(healthy_until=-math.inf)
        if reason:
            self.inbox.put(CHECK_NOW)

    def connect_failed(self, attempt: Attempt, failure: ConnectFailure) -> None:
        state = self._pool.state
        if attempt.generation == state.generation and not state.size:
            self.rule_out_for(failure.error)
        # A check that works ends the backoff, so one at every failure would leave no pause between connects.
        if failure.started_at >= self.checked_at + MAX_DELAY or state.outage is None:
            self.inbox.put(CHECK_NOW)

    def checked(self, started_at: float) -> None:
        self.checked_at = started_at

    def found(self, address: Address, progress: Progress) -> None:
        """Record which server a check has reached. Connections to any other are retired."""
        identity = progress.server
        self._note_start_time(identity.started)
        with self._lock:
            old = self.status
            is_other = old.identity is not None and not old.identity.is_same_server(identity)
            furthest = progress.lsn if is_other or progress.snapshot else max(old.furthest, progress.lsn)
            kept = old.unmeasured() if is_other else old
            self.status = kept._replace(address=address, identity=identity, furthest=furthest)
        # No read can choose the replica until this same thread has measured it, which comes after this.
        if is_other:
            self._pool.retire()

    def note_replayed(self, progress: Progress) -> None:
        """Record a position that a read has asked for, and is about to rely on."""
        with self._lock:
            old = self.status
            if old.identity and old.identity.is_same_server(progress.server):
                self.status = old._replace(furthest=max(old.furthest, progress.lsn))

    def measured(self, lag: Lag, max_lag: float) -> None:
        with self._lock:
            old = self.status
            if Clock.now() < self._balanced_until:
                self.status = old._replace(role="unknown", why=BALANCED)
                return
            healthy_until = -math.inf if lag.excluded else lag.usable_until(max_lag)
            self.status = old._replace(role="replica", lag=lag, healthy_until=healthy_until)
        if lag.excluded and not old.lag.excluded:
            self._warn(f"not using the replica, which is {lag.at(Clock.now()):.1f} s behind")
        elif not lag.excluded and (old.lag.excluded or old.role not in ("replica", "unknown")):
            self._warn("the replica is back")
        if (outage := self._pool.state.outage) and not outage.last.is_rejection:
            self._pool.end_backoff()

    def forget_lag(self) -> None:
        with self._lock:
            self.status = self.status.unmeasured()

    def rule_out(self, role: Role, why: str, *, warn: bool = False) -> None:
        """Stop using the replica. Callers who are waiting for it are sent on, to try another server.

        A new role is logged, unless it is "unknown". With `warn`, a new reason is logged whatever the role.
        """
        with self._lock:
            is_news = why != self.status.why if warn else role not in (self.status.role, "unknown")
            self.status = self.status.unmeasured()._replace(role=role, why=why)
        self._pool.state.refuse(ConnectionRejected(f"the replica {why}"))
        if is_news:
            self._warn(f"not using the replica, which {why}")

    def rule_out_for(self, error: Exception) -> None:
        problem = "refuses logins" if isinstance(error, ConnectionRejected) else "can't be reached"
        self.rule_out("down", f"{problem}: {one_line(error)}")

    def is_still(self, expected: Identity, started: str) -> bool:
        """Take note of the server that answered, by its start time. Return whether it is the expected one."""
        if started:  # a server whose replay has gone back gives none
            self._note_start_time(started)
        if started != expected.started:
            self.inbox.put(CHECK_NOW)
        return started == expected.started

    def _admit(self, expected: Identity, timeout: float, session: Session) -> None:
        """Raise unless a new session's server is the one that was measured, and has not gone back since."""
        furthest, deadline = self.status.furthest, Clock.now() + timeout
        if furthest:
            found = positions.progress(session, deadline)
        else:  # the server may withhold its position
            found = Progress(server.identify(session, deadline), 0)
        if not found.server.is_same_server(expected):
            raise psycopg.OperationalError(
                "the address led to another server than the one that was measured. If it is a load "
                "balancer's, list each replica on its own."
            )
        if found.lsn < furthest:
            self.rule_out("down", WENT_BACK)
            raise psycopg.OperationalError(f"the replica {WENT_BACK}")

    def _note_start_time(self, started: str) -> None:
        """Look for a load balancer. A server that restarted never answers again, so none may come back."""
        if not self._pool.options.route.shares_sessions:
            return
        with self._lock:
            if self._seen and self._seen[-1] == started:
                return
            is_back, now = started in self._seen, Clock.now()
            self._seen.append(started)
            if not is_back:
                return
            is_news, self._balanced_until = now >= self._balanced_until, now + BALANCED_FOR
        self.rule_out("unknown", BALANCED)
        if is_news:
            self._warn(f"not using the replica, which {BALANCED}")

    def _warn(self, message: str) -> None:
        self._pool.reporter.log(logging.WARNING, message)


class Replica(NamedTuple):
    """One replica in one process."""

    pool: ConnectionPool[Any]
    local: LocalPool
    source: ReplicaSource
