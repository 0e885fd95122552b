"""Runs rivals in turn, round after round, so that a slow spell of the machine hits them all."""

from __future__ import annotations

import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

Work = Callable[[], object]


@dataclass
class Sample:
    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def show(self, digits: int = 0) -> str:
        return f"{self.median:,.{digits}f} ({min(self.values):,.{digits}f} to {max(self.values):,.{digits}f})"

    def over(self, other: Sample) -> Sample:
        """The ratio in each round."""
        return Sample([ours / theirs for ours, theirs in zip(self.values, other.values, strict=True)])


def rate(work: Work, threads: int, seconds: float) -> float:
    """Calls per second."""
    ready = threading.Barrier(threads + 1)
    running = True

    def loop() -> int:
        ready.wait()
        calls = 0
        while running:
            work()
            calls += 1
        return calls

    with ThreadPoolExecutor(threads) as executor:
        counts = [executor.submit(loop) for _ in range(threads)]
        started = time.perf_counter()
        ready.wait()
        time.sleep(seconds)
        running = False
        return sum(count.result() for count in counts) / (time.perf_counter() - started)


def turns(rivals: int, rounds: int) -> Iterator[int]:
    """Each round has a new order, so that none always runs in the wake of the same other."""
    order = random.Random(0)
    for _ in range(rounds):
        yield from order.sample(range(rivals), rivals)


def interleaved(works: Sequence[Work], threads: int, rounds: int, seconds: float) -> list[Sample]:
    samples = [Sample([]) for _ in works]
    for work in works:
        rate(work, threads, seconds / 3)  # opens connections and prepares statements
    for index in turns(len(works), rounds):
        samples[index].values.append(rate(works[index], threads, seconds))
    return samples
