"""Which replica a read goes to."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .._connect.positions import Position
from .replica import Replica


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
