"""When to try connecting again, and when to stop making callers wait. It does no I/O and reads no clock."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._connect.refusals import is_out_of_slots
from .._runtime.backoff import MAX_DELAY, REJECTED_REFILL_DELAY, backoff


class ConnectFailure(NamedTuple):
    error: Exception
    started_at: float
    ended_at: float
    #: Waiting won't cure it, as with a wrong password.
    is_rejection: bool = False
    #: False if no login was made, because the address is being left alone after a refusal.
    was_tried: bool = True
    #: The pause before the next attempt, in place of the usual random one.
    pause: float | None = None


class Outage(NamedTuple):
    """A run of failed connects, as of the last of them."""

    last: ConnectFailure
    since: float
    failures: int
    #: The last failure ended another `reconnect_timeout` of them.
    is_long: bool

    @property
    def current_until(self) -> float:
        """The time by which another attempt would have failed, if the pool were still trying."""
        return 2 * self.last.ended_at - self.last.started_at + 2 * MAX_DELAY

    @property
    def is_at_limit(self) -> bool:
        """Whether the server is up, and allows the pool no more connections than it has."""
        return is_out_of_slots(self.last.error)

    def has_lasted(self, seconds: float, now: float) -> bool:
        """Return whether connects have failed for `seconds` on end, and were still failing just now."""
        return now - self.since >= seconds and now <= self.current_until


class CircuitBreaker:
    """`PoolState` owns it, and calls it under its lock."""

    def __init__(self, max_connects: int, reconnect_timeout: float) -> None:
        #: None once a connect has succeeded.
        self.outage: Outage | None = None
        self.retry_at = -math.inf
        #: How many connects may run side by side.
        self.window = self._max_connects = max_connects
        self._reconnect_timeout = reconnect_timeout
        self._long_at = 0.0

    def failed(self, failure: ConnectFailure) -> Outage:
        since, failures, now = failure.started_at, 0, failure.ended_at
        # Nothing is known of a long stretch with no attempt in it, so after one the count starts again.
        gap = failure.started_at - self.outage.current_until if self.outage else math.inf
        if self.outage and gap <= 0:
            since, failures = self.outage.since, self.outage.failures
        # After a rejection the pool itself leaves such a stretch, and `reconnect_timeout` runs on through it.
        elif not (self.outage and self.outage.last.is_rejection and gap <= REJECTED_REFILL_DELAY):
            self._long_at = since + self._reconnect_timeout
        if is_long := now >= self._long_at:
            self._long_at = now + self._reconnect_timeout
        self.retry_at = now + (backoff(failures) if failure.pause is None else failure.pause)
        self.window = 1
        self.outage = Outage(failure, since, failures + 1, is_long)
        return self.outage

    def succeeded(self, *, is_demand_met: bool) -> Outage | None:
        """Return the outage that has ended, if any.

        Each success lets one more connect run, so the rate doubles by rounds until demand is met.
        """
        ended, self.outage = self.outage, None
        self.retry_at = -math.inf
        self.window = self._max_connects if is_demand_met else min(self.window + 1, self._max_connects)
        return ended

    def try_one_first(self) -> None:
        self.window = 1

    def end_backoff(self) -> None:
        self.retry_at = -math.inf

    def may_refill(self, now: float) -> bool:
        """Return whether to connect with nobody waiting. After a rejection that is seldom."""
        last = self.outage and self.outage.last
        if not (last and last.is_rejection):
            return True
        return now >= min(last.ended_at + REJECTED_REFILL_DELAY, self._long_at)
