"""Works out a replica's lag from the primary's positions over time. No I/O and no clock."""

from __future__ import annotations

import bisect
import math
from typing import NamedTuple

from .._connect.positions import Progress
from .._connect.snapshots import Snapshot

MOST_SAMPLES = 2048


def bytes_behind(replayed: int, flushed: int) -> int:
    """Return how much of the primary's WAL a replica has yet to replay. Only 0 counts as caught up.

    This is the one rule for lag, and the doctor's too. A primary may flush the start of a record some 20 s
    before its end. A replica that waits for that end can't be told from one that has stopped just short of a
    commit, so both are behind.
    """
    return max(flushed - replayed, 0)


def has_committed(replica: Snapshot, primary: Snapshot) -> bool:
    """Return whether a replica is certain to have every commit that the primary had.

    This takes the place of `bytes_behind` where the WAL functions are withheld. To compare `xmax` alone would
    miss a transaction that commits after one with a higher id.
    """
    # A transaction that got its id after the primary's snapshot ends later in the WAL than all before it.
    if replica.xmax > primary.next_xid:
        return True
    missing = {xid for xid in replica.uncommitted if xid < primary.xmax}
    return replica.is_complete and replica.xmax >= primary.xmax and missing.issubset(primary.uncommitted)


class Sample(NamedTuple):
    """Where the primary was: at a WAL position, or else at a snapshot."""

    lsn: int
    #: When the primary was first and last seen there.
    first: float
    last: float
    snapshot: Snapshot | None = None

    def is_reached_by(self, lsn: int, snapshot: Snapshot | None) -> bool:
        """Return whether a replica that has got so far has all that the primary had here."""
        if self.snapshot is None:
            return snapshot is None and not bytes_behind(lsn, self.lsn)
        return snapshot is not None and has_committed(snapshot, self.snapshot)

    def is_passed_by(self, replica: Progress) -> bool:
        """Return whether the replica has something that the primary had not written here."""
        if self.snapshot and replica.snapshot:
            return replica.snapshot.xmax > self.snapshot.next_xid
        return self.snapshot is None and replica.lsn > self.lsn

    def is_still_current(self, primary: Progress) -> bool:
        """Return whether the primary has nothing new for a replica since."""
        old, new = self.snapshot, primary.snapshot
        if old is None or new is None:
            return old is new and primary.lsn <= self.lsn
        return old == new


class History(NamedTuple):
    """One timeline's samples, oldest first. It never changes, so any thread may read it."""

    cluster: int
    timeline: int
    samples: tuple[Sample, ...]

    @property
    def is_of_snapshots(self) -> bool:
        return bool(self.samples) and self.samples[-1].snapshot is not None

    def extended(self, primary: Progress, now: float) -> History:
        cluster, timeline, lsn = primary.server.cluster, primary.server.timeline, primary.lsn
        is_alike = (cluster, timeline) == self[:2] and self.is_of_snapshots == (primary.snapshot is not None)
        samples = self.samples if is_alike else ()
        if samples and samples[-1].is_still_current(primary):
            return History(cluster, timeline, (*samples[:-1], samples[-1]._replace(last=now)))
        newest = Sample(lsn, now, now, primary.snapshot)
        return History(cluster, timeline, (*samples[1 - MOST_SAMPLES :], newest))

    def count_reached(self, replica: Progress) -> int:
        """Return how many samples the replica has. The last of them was tested, and it implies the rest."""
        return bisect.bisect_right(
            self.samples, False, key=lambda sample: not sample.is_reached_by(replica.lsn, replica.snapshot)
        )


NO_HISTORY = History(0, 0, ())


class Lag(NamedTuple):
    """What the last check of a replica showed. It grows by itself, so a measure that is old counts as lag."""

    #: When the oldest sample that is not replayed was taken, or else when the next one falls overdue.
    since: float = -math.inf
    #: How long it took over the newest sample that it has replayed. This bridges the time between samples.
    delay: float = 0.0
    #: It has replayed a sample. Until then it may be any distance behind, and `at` is only a lower bound.
    proven: bool = False
    #: It has been over the limit, and has not come back to half of it.
    excluded: bool = False
    replayed: int = 0
    checked_at: float = -math.inf
    #: `Sample.last` of the newest one that it has replayed.
    caught_up_to: float = -math.inf
    #: Takes the place of `replayed` where the WAL functions are withheld.
    snapshot: Snapshot | None = None

    def at(self, now: float) -> float:
        return max(self.delay, now - self.since)

    def usable_until(self, max_lag: float) -> float:
        return self.since + max_lag if self.proven and self.delay <= max_lag else -math.inf

    def updated(self, history: History, replica: Progress, now: float, spacing: float, max_lag: float) -> Lag:
        """Return the lag after a new check. `spacing` is the longest that should pass between samples."""
        samples, count = history.samples, history.count_reached(replica)
        since = samples[count].first if count < len(samples) else math.inf
        lag = Lag(since, replayed=replica.lsn, checked_at=now, snapshot=replica.snapshot)
        if count:
            newest = samples[count - 1]
            if not newest.is_reached_by(self.replayed, self.snapshot):
                delay = max(0.0, self.checked_at - newest.last)
            else:
                delay = self.delay if self.caught_up_to == newest.last else 0.0
            since = min(since, newest.last + spacing)
            lag = lag._replace(since=since, delay=delay, proven=True, caught_up_to=newest.last)
        was_over = self.excluded or (self.proven and self.at(now) > max_lag)
        return lag._replace(excluded=lag.at(now) > (max_lag / 2 if was_over else max_lag))
