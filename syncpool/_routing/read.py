"""Chooses the server for one read: a replica if one will do, and else the primary. Its pool does the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .._connect import positions
from .._connect.positions import Position, is_reached
from .._connect.server import Identity
from .._pool.checkout import CallSite, CheckoutOptions, binding_deadline
from .._pool.context import roll_back_and_return
from .._pool.validation import LEAST_PROBE_TIME, MAX_PROBE_TIMEOUT
from .._runtime.clock import Clock
from .._runtime.deadlines import current_limit
from .._session.connection import PooledConnection
from .._session.pinning import pin
from ..errors import ConnectionRejected, NoReplica, PoolTimeout
from ..metrics import Fallback
from .checks import answer_or_none
from .monitor import ReplicaMonitor
from .replica import Replica
from .writes import OwnWrites

READ_ONLY = {"default_transaction_read_only": "on"}


@dataclass(slots=True)
class Read:
    """What a `Router.replica` call asks for, beyond the options of any checkout."""

    get_monitor: Callable[[], ReplicaMonitor]
    max_lag: float | None
    after: Position | None
    fallback: bool
    own_writes: OwnWrites

    def acquire(self, pool: object, options: CheckoutOptions, site: CallSite) -> PooledConnection:
        """Lend a read-only connection. One deadline covers every server that is tried."""
        monitor, now = self.get_monitor(), Clock.now()
        deadline, untried = now + options.timeout, monitor.replicas
        if (limit := current_limit()) is not None:
            if now >= limit.expires_at:
                raise monitor.primary.refusals.too_late(options, limit)
            deadline = min(deadline, limit.expires_at)
        reason: Fallback | None = None
        may_wake = True
        while True:
            turn = monitor.note_read(now)
            replica = (
                choose_replica(untried, turn, now, self.max_lag, self.after) if monitor.is_awake else None
            )
            if replica is not None:
                outcome = self._try(replica, options, site, now, deadline)
                if not isinstance(outcome, str):
                    return outcome
                reason, untried = outcome, [other for other in untried if other is not replica]
            elif may_wake:
                monitor.await_lag(deadline)
            else:
                return self._fall_back(monitor, options, site, reason, deadline)
            may_wake, now = False, min(Clock.now(), deadline)

    def _try(
        self, replica: Replica, options: CheckoutOptions, site: CallSite, now: float, deadline: float
    ) -> PooledConnection | Fallback:
        """Return a connection to the replica, or the reason why it can't serve this read."""
        state, after = replica.local.state, self.after
        # The generation is read first. If it is the same after the checkout, the status was of that server.
        generation, status, is_full = state.generation, replica.source.status, state.is_full
        assert status.identity is not None
        # A pool that is full, or at a label's limit, is only busy. Any other wait may be for a dead server,
        # so time is kept back.
        pattern = None if replica.local.options in options.placed_in else options.pattern
        is_busy = is_full or (pattern is not None and state.is_at_limit(pattern))
        timeout = (deadline - now) / (1 if is_busy else 2)
        if after is None or is_reached(status.identity, status.lag.replayed, after):
            after = None  # there is no need to ask
        elif is_busy or status.lag.snapshot:  # a snapshot can't be compared with a token
            return "behind_token"
        else:  # no read waits long for a replica that may turn out to be behind
            timeout = min(timeout, MAX_PROBE_TIMEOUT)
        # `dataclasses.replace` would add a third to the cost of a plain checkout.
        options = CheckoutOptions(
            timeout, options.leak_threshold, options.settings, options.label, options.stack, pattern
        )
        try:
            conn = replica.local.acquire(replica.pool, options, site)
        except (PoolTimeout, ConnectionRejected) as error:
            if isinstance(error, PoolTimeout) and (is_busy or binding_deadline(Clock.now())):
                raise
            return "unavailable"
        reason: Fallback | None = "unavailable"
        try:
            reason = self._judge(replica, conn, status.identity, after, deadline)
            if reason is None and generation != state.generation:
                reason = "unavailable"
        finally:
            if reason:
                roll_back_and_return(conn)
        return reason or conn

    def _judge(
        self, replica: Replica, conn: Any, server: Identity, after: Position | None, deadline: float
    ) -> Fallback | None:
        """Return why a loan can't serve this read, or None if it can. With `after`, its server is asked."""
        source, conn._loan.own_writes = replica.source, self.own_writes
        if after is not None:
            limit = min(_halfway_to(deadline), Clock.now() + MAX_PROBE_TIMEOUT)
            progress = answer_or_none(lambda session: positions.progress(session, limit), conn._loan.session)
            if progress is None or not source.is_still(server, progress.server.started):
                return "unavailable"
            source.note_replayed(progress)
            if not is_reached(progress.server, progress.lsn, after):
                return "behind_token"
        if replica.local.options.route.shares_sessions and not pin(
            conn, partial(source.is_still, server), source.status.furthest, _halfway_to(deadline)
        ):
            return "unavailable"
        # It may have fallen behind during the wait.
        return None if source.status.can_serve(Clock.now(), self.max_lag) else "lagging"

    def _fall_back(
        self,
        monitor: ReplicaMonitor,
        options: CheckoutOptions,
        site: CallSite,
        reason: Fallback | None,
        deadline: float,
    ) -> PooledConnection:
        history = monitor.sampler.history
        if self.after is not None and history.samples and self.after[:2] != history[:2]:
            reason = "foreign_token"
        elif reason is None:
            has_replica = any(replica.source.status.role == "replica" for replica in monitor.replicas)
            reason = "lagging" if has_replica else "unavailable"
        monitor.count_fallback(reason)
        if not self.fallback:
            raise NoReplica(
                f"pool {monitor.primary_pool.name!r}: no replica can serve this read ({reason}), and "
                f"fallback=False keeps it off the primary. Try again later, or allow more lag."
                + _states(monitor)
            )
        settings = options.settings
        # Behind a transaction pooler, only BEGIN READ ONLY counts, and a setting would pin on RDS Proxy.
        if not monitor.primary.options.route.shares_sessions:
            settings = {**(settings or {}), **READ_ONLY}
        options = replace(options, timeout=max(0.0, deadline - Clock.now()), settings=settings)
        try:
            conn: Any = monitor.primary.acquire(monitor.primary_pool, options, site)
        except (PoolTimeout, ConnectionRejected) as error:
            if monitor.replicas:
                error.args = (f"{error}\nNo replica could serve this read ({reason}):{_states(monitor)}",)
            raise
        conn.read_only = conn._loan.is_read_only = True
        return conn  # type: ignore[no-any-return]


def choose_replica(
    replicas: Sequence[Replica], turn: int, now: float, max_lag: float | None, after: Position | None
) -> Replica | None:
    """Return the least busy of the replicas that are fresh enough, or None if none is.

    With a token, one that is known to have reached it comes first. The search starts at `turn`, so that
    equally busy replicas take turns.
    """
    best, least, count = None, math.inf, len(replicas)
    for index in range(turn, turn + count):
        replica = replicas[index % count]
        status, state = replica.source.status, replica.local.state
        if not status.can_serve(now, max_lag):
            continue
        load = state.demand
        if after is not None:
            if status.identity is None or after[:2] != (status.identity.cluster, status.identity.timeline):
                continue
            if status.lag.replayed < after.lsn:
                load += state.max_size
        if load < least:
            best, least = replica, load
    return best


def _halfway_to(deadline: float) -> float:
    """Return the limit for a question to a replica. The other half of the time is kept for the primary."""
    now = Clock.now()
    return now + max((deadline - now) / 2, LEAST_PROBE_TIME)


def _states(monitor: ReplicaMonitor) -> str:
    """Return a line on each replica, and one on the primary if its position can't be read."""
    lines = []
    for replica in monitor.replicas:
        lines.append(f"{replica.pool.name} {replica.source.status.describe(Clock.now())}")
    if failure := monitor.sampler.failure:
        lines.append(f"the primary's position can't be read: {failure}")
    return "".join(f"\n  {line}" for line in lines)
