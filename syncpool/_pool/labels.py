"""Who holds a place under each of `label_limits`, and who waits for one. It does no I/O."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from .records import Waiter


class LabelLimits:
    """`PoolState` owns it, and calls it under its lock.

    Each pattern has one line of callers, in order of arrival. The first `limit` of them have a place, and
    may queue for a connection or hold one. The rest are held back, and the pool's queue knows nothing of
    them. There is no count to go wrong, so joining and leaving are one step each.
    """

    def __init__(self, limits: Mapping[str, int]) -> None:
        self._limits = limits
        #: Each caller's lock is released when it gets a place, or the pool closes.
        self._lines: dict[str, dict[Waiter[Any], threading.Lock]] = {pattern: {} for pattern in limits}

    @property
    def held_back(self) -> int:
        return sum(max(0, len(line) - self._limits[pattern]) for pattern, line in self._lines.items())

    def is_reached(self, pattern: str) -> bool:
        return len(self._lines[pattern]) >= self._limits[pattern]

    def join(self, waiter: Waiter[Any], pattern: str) -> threading.Lock | None:
        """Put the caller in line, unless it is there. Return a lock to wait on, or None if it has a place."""
        line, event = self._lines[pattern], threading.Lock()
        event.acquire()
        event = line.setdefault(waiter, event)
        return None if waiter in list(islice(line, self._limits[pattern])) else event

    def leave(self, waiter: Waiter[Any]) -> None:
        """Take the caller out of its line, if it is in one, and wake whoever gets its place."""
        for pattern, line in self._lines.items():
            if line.pop(waiter, None) is not None:
                limit = self._limits[pattern]
                _wake(list(islice(line.values(), limit - 1, limit)))

    def drop_abandoned(self) -> None:
        """Take out the callers whose owners are gone, and who hold no connection."""
        for line in self._lines.values():
            for waiter in list(line):
                if waiter.entry is None and waiter.owner() is None:
                    self.leave(waiter)

    def wake_all(self) -> None:
        for line in self._lines.values():
            _wake(list(line.values()))


def _wake(events: list[threading.Lock]) -> None:
    for event in events:
        with suppress(RuntimeError):  # it has been woken already
            event.release()
