"""Tells a standing queue from a burst or an outage, for `queue_target`. It does no I/O and reads no clock.

A pool is *pressed* while callers wait and every connection that it may have is open and at work. All other
time is *relief*: the queue is empty, or its callers are waiting for the server to take connections.
"""

from __future__ import annotations

import math

#: An overload begins when the pool has been pressed for this long, and the queue has never been empty.
OVERLOAD_AFTER = 1.0
#: It ends after this much relief with nobody turned away. Turning callers away empties the queue for
#: moments, and if one of those ended it, the queue would grow for another `OVERLOAD_AFTER` each time.
RELIEF_NEEDED = 0.5
#: How often a waiter who is past the target looks again, while the pool is not pressed.
POLL = 0.05


class OverloadDetector:
    """`PoolState` owns it, and calls it under its lock. It learns of time from the samples it is given."""

    def __init__(self, target: float) -> None:
        self._target = target
        self._pressure = self._relief = 0.0
        self._sampled_at = -math.inf
        self._was_pressed = False

    @property
    def is_overloaded(self) -> bool:
        return self._pressure >= OVERLOAD_AFTER and self._target < math.inf

    def overloaded_until(self, is_queue_empty: bool) -> float:
        """Return when the overload ends if nothing changes. With no overload, that is in the past."""
        if not self.is_overloaded:
            return -math.inf
        if self._was_pressed and not is_queue_empty:
            return math.inf
        return self._sampled_at + RELIEF_NEEDED - self._relief

    def sample(self, now: float, is_pressed: bool) -> None:
        """Account for the time since the last sample. It is pressure if the pool was pressed at both ends."""
        elapsed = max(0.0, now - self._sampled_at)  # threads read the clock before they take the lock
        self._sampled_at = max(now, self._sampled_at)
        if is_pressed and self._was_pressed:
            self._pressure += elapsed
        else:
            self._relief += elapsed
            if self._relief >= RELIEF_NEEDED:
                self.reset()
        self._was_pressed = is_pressed

    def queue_was_empty(self) -> None:
        """Record that the queue has been empty since the last sample."""
        self._was_pressed = False
        if not self.is_overloaded:
            self.reset()

    def reset(self) -> None:
        self._pressure = self._relief = 0.0

    def time_left(self, waited: float) -> float:
        """Return the least time before a caller who has waited so long can be turned away, or 0 for now."""
        if self._was_pressed and self.is_overloaded:
            return max(0.0, self._target - waited)
        return max(
            self._target - waited, OVERLOAD_AFTER - self._pressure, 0.001 if self._was_pressed else POLL
        )

    def turned_away(self) -> None:
        self._relief = 0.0
