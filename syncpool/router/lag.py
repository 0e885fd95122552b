"""Works out a replica's lag from the primary's positions over time. No I/O and no clock."""

from __future__ import annotations

import bisect
import math
from operator import attrgetter
from typing import NamedTuple

MOST_SAMPLES = 2048


class Sample(NamedTuple):
    lsn: int
    #: When the primary was first and last seen there.
    first: float
    last: float


class History(NamedTuple):
    """One timeline's samples, oldest first. It never changes, so any thread may read it."""

    cluster: int
    timeline: int
    samples: tuple[Sample, ...]

    def extended(self, cluster: int, timeline: int, lsn: int, now: float) -> History:
        samples = self.samples if (cluster, timeline) == self[:2] else ()
        if samples and lsn <= samples[-1].lsn:
            return History(cluster, timeline, (*samples[:-1], samples[-1]._replace(last=now)))
        return History(cluster, timeline, (*samples[1 - MOST_SAMPLES :], Sample(lsn, now, now)))


NO_HISTORY = History(0, 0, ())


class Lag(NamedTuple):
    """What the last look at a replica showed. It grows by itself, so a measure that is old counts as lag."""

    #: When the oldest sample that is not replayed was taken, or else when the next one falls overdue.
    since: float = -math.inf
    #: How long it took over the newest sample that it has replayed. This bridges the time between samples.
    delay: float = 0.0
    #: It has replayed a sample. Until then it may be any distance behind, and `at` is only a lower bound.
    proven: bool = False
    #: It has been over the limit, and has not come back to half of it.
    benched: bool = False
    replayed: int = 0
    looked_at: float = -math.inf
    #: `Sample.last` of the newest one that it has replayed.
    caught_up_to: float = -math.inf

    def at(self, now: float) -> float:
        return max(self.delay, now - self.since)

    def usable_until(self, max_lag: float) -> float:
        return self.since + max_lag if self.proven and self.delay <= max_lag else -math.inf

    def updated(self, history: History, replayed: int, now: float, spacing: float, max_lag: float) -> Lag:
        """`spacing` is the longest that should pass between samples."""
        samples = history.samples
        count = bisect.bisect_right(samples, replayed, key=attrgetter("lsn"))
        lag = Lag(
            samples[count].first if count < len(samples) else math.inf, replayed=replayed, looked_at=now
        )
        if count:
            reached = samples[count - 1]
            if self.replayed < reached.lsn:
                delay = max(0.0, self.looked_at - reached.last)
            else:
                delay = self.delay if self.caught_up_to == reached.last else 0.0
            since = min(lag.since, reached.last + spacing)
            lag = lag._replace(since=since, delay=delay, proven=True, caught_up_to=reached.last)
        was_over = self.benched or (self.proven and self.at(now) > max_lag)
        return lag._replace(benched=lag.at(now) > (max_lag / 2 if was_over else max_lag))
