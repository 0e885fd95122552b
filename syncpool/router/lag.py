"""Works out a replica's lag from the primary's positions over time. No I/O and no clock."""

from __future__ import annotations

import bisect
import math
from operator import attrgetter
from typing import NamedTuple

from ..driver.positions import Progress, Snapshot

MOST_SAMPLES = 2048
PAGE = 8192
#: The longest start of a record that a replica is taken to be waiting on.
LONGEST_CUT = 2 * PAGE


class Sample(NamedTuple):
    lsn: int
    #: When the primary was first and last seen there.
    first: float
    last: float
    snapshot: Snapshot

    def is_only_cut_short_on(self, replica: Progress) -> bool:
        """Whether the replica has all but the start of a record, which can't be replayed without its end.

        With no commit to hurry it, a primary flushes whole pages, and the rest some 20 s later. A replica
        that has stopped just before a commit is as near, but it has not seen that transaction end.
        """
        return (
            self.lsn % PAGE == 0
            and self.lsn <= min(replica.received, replica.lsn + LONGEST_CUT)
            and self.snapshot.xmin <= replica.snapshot.xmin
            and self.snapshot.xmax <= replica.snapshot.xmax
        )


class History(NamedTuple):
    """One timeline's samples, oldest first. It never changes, so any thread may read it."""

    cluster: int
    timeline: int
    samples: tuple[Sample, ...]

    def extended(self, primary: Progress, now: float) -> History:
        cluster, timeline, lsn = primary.server.cluster, primary.server.timeline, primary.lsn
        samples = self.samples if (cluster, timeline) == self[:2] else ()
        # A commit that waits for a synchronous standby shows in the snapshot later, at the same position.
        if samples and (lsn, primary.snapshot) <= (samples[-1].lsn, samples[-1].snapshot):
            return History(cluster, timeline, (*samples[:-1], samples[-1]._replace(last=now)))
        newest = Sample(lsn, now, now, primary.snapshot)
        return History(cluster, timeline, (*samples[1 - MOST_SAMPLES :], newest))

    def count_reached(self, replica: Progress) -> int:
        samples = self.samples
        count = bisect.bisect_right(samples, replica.lsn, key=attrgetter("lsn"))
        while count < len(samples) and samples[count].is_only_cut_short_on(replica):
            count += 1
        return count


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
    #: The same, or the position of a sample that is only cut short. A token is never held against this one.
    reached: int = 0
    looked_at: float = -math.inf
    #: `Sample.last` of the newest one that it has replayed.
    caught_up_to: float = -math.inf

    def at(self, now: float) -> float:
        return max(self.delay, now - self.since)

    def usable_until(self, max_lag: float) -> float:
        return self.since + max_lag if self.proven and self.delay <= max_lag else -math.inf

    def updated(self, history: History, replica: Progress, now: float, spacing: float, max_lag: float) -> Lag:
        """`spacing` is the longest that should pass between samples."""
        samples, count = history.samples, history.count_reached(replica)
        since = samples[count].first if count < len(samples) else math.inf
        reached = max(replica.lsn, samples[count - 1].lsn if count else 0)
        lag = Lag(since, replayed=replica.lsn, reached=reached, looked_at=now)
        if count:
            newest = samples[count - 1]
            if self.reached < newest.lsn:
                delay = max(0.0, self.looked_at - newest.last)
            else:
                delay = self.delay if self.caught_up_to == newest.last else 0.0
            since = min(since, newest.last + spacing)
            lag = lag._replace(since=since, delay=delay, proven=True, caught_up_to=newest.last)
        was_over = self.benched or (self.proven and self.at(now) > max_lag)
        return lag._replace(benched=lag.at(now) > (max_lag / 2 if was_over else max_lag))
