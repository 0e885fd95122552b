"""Watches a pool's load, and warns once for each spell in which callers keep waiting."""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Mapping

from .._pool.records import Snapshot
from .._pool.reporter import Reporter
from .._session.session import Session
from .advice import Advice, advise
from .load import Reading, take_reading

SPACING = 0.25
#: At maintenance's usual pace, ten minutes.
READINGS = 1200
WARN_WHEN_FULL_FOR = 5.0
WARN_WHEN_WAITING_FOR = 30.0
#: An episode is over once nobody has waited for this long.
CALM = 10.0


class Episode:
    """Says when a condition has held for `limit` seconds on end, once until it has been absent a while."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._since = math.inf
        self._last = -math.inf
        self._told = False

    def begins(self, holds: bool, now: float) -> bool:
        if not holds:
            self._since = math.inf
            self._told &= now - self._last < CALM
            return False
        self._since, self._last = min(self._since, now), now
        if self._told or now - self._since < self._limit:
            return False
        self._told = True
        return True


class LoadWatch:
    """Keeps the recent readings. Only maintenance's thread adds one, at a sweep, and any may copy them."""

    def __init__(self, reporter: Reporter, label_limits: Mapping[str, int]) -> None:
        self._label_limits = label_limits
        self._readings: deque[Reading] = deque(maxlen=READINGS)
        self._reporter = reporter
        self._full = Episode(WARN_WHEN_FULL_FOR)
        self._waiting = Episode(WARN_WHEN_WAITING_FOR)

    def advice(self, snapshot: Snapshot[Session]) -> Advice:
        return advise(snapshot, list(self._readings.copy()), self._label_limits)

    def __call__(self, snapshot: Snapshot[Session], now: float) -> None:
        if self._readings and now - self._readings[-1].at < SPACING:
            return
        self._readings.append(reading := take_reading(snapshot, now))
        if self._full.begins(reading.is_full, now):
            symptom = f"the pool has been at max_size={reading.max_size} with callers waiting"
            self._warn(f"{symptom} for {WARN_WHEN_FULL_FOR:g} s", snapshot)
        if self._waiting.begins(reading.waiting > 0, now):
            symptom = f"callers have been waiting for {WARN_WHEN_WAITING_FOR:g} s on end"
            self._warn(f"{symptom}, {reading.waiting} of them now", snapshot)

    def _warn(self, symptom: str, snapshot: Snapshot[Session]) -> None:
        advice = self.advice(snapshot)
        self._reporter.log(logging.WARNING, f"{symptom}. Advice ({advice.verdict}): {advice.reason}")
