"""Open-loop load: requests arrive on a schedule, whether or not the earlier ones have been answered."""

from __future__ import annotations

import _thread
import math
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Call:
    """One request. Its times are in seconds from the start of the load."""

    due: float
    #: Each is infinite until it has happened.
    began: float = math.inf
    ended: float = math.inf
    error: Exception | None = None

    @property
    def served(self) -> bool:
        return self.ended < math.inf and self.error is None

    @property
    def seconds(self) -> float:
        """The time from when it was due, so that a late start counts as a slow answer."""
        return self.ended - self.due


def poisson(rate: float, seconds: float) -> list[float]:
    """Return the arrival times of independent users, at `rate` a second. Every call returns the same ones."""
    dice = random.Random(0)
    times = [0.0]
    while (due := times[-1] + dice.expovariate(rate)) < seconds:
        times.append(due)
    return times


@contextmanager
def offering(request: Callable[[], object], times: Iterable[float]) -> Iterator[list[Call]]:
    """Run `request` at each of the times, on a new thread. Yields the calls, which fill in as they end.

    Leaving the block stops the arrivals, and doesn't wait for the calls that are under way.
    """
    calls = [Call(due) for due in sorted(times)]
    stop = threading.Event()
    started = time.monotonic()

    def answer(call: Call) -> None:
        call.began = time.monotonic() - started
        try:
            request()
        except Exception as error:
            call.error = error
        call.ended = time.monotonic() - started

    def arrive() -> None:
        for call in calls:
            if stop.wait(max(0.0, started + call.due - time.monotonic())):
                return
            # `Thread.start()` waits for the thread to run, which delays the arrivals on a busy machine.
            _thread.start_new_thread(answer, (call,))

    arrivals = threading.Thread(target=arrive, name="arrivals", daemon=True)
    arrivals.start()
    try:
        yield calls
    finally:
        stop.set()
        arrivals.join()


def percentile(values: Iterable[float], percent: float) -> float:
    """Return the least value that `percent` of them don't exceed, or 0 if there are none."""
    ordered = sorted(values)
    return ordered[math.ceil(len(ordered) * percent / 100) - 1] if ordered else 0.0
