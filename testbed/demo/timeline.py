"""Runs a workload, sets off events at their times, and prints a line for each second."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from logging.handlers import QueueHandler
from queue import SimpleQueue

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from syncpool import Metrics

from .workload import Outcome, Request, Workload

_ROW = "{:>4} {:>6} {:>7} {:>8} {:>9}  {:>7} {:>5} {:>8} {:>7} {:>7}"
_HEADINGS = ("time", "ok", "failed", "unknown", "slowest", "in use", "idle", "waiting", "opened", "closed")


@dataclass(frozen=True)
class Cue:
    """Something that is done to the server or the pool, so many seconds in."""

    second: int
    description: str
    action: Callable[[], object]


def play(console: Console, workload: Workload, seconds: int, cues: Sequence[Cue]) -> list[int]:
    """Gives how many requests succeeded in each second."""
    served = []
    console.print(_ROW.format(*_HEADINGS), style="bold")
    before, shown = workload.pool.metrics(), 0
    actions: list[Future[object]] = []
    # Cues take turns on a thread of their own, so a slow one doesn't hold up the clock.
    with _pool_log() as log, ThreadPoolExecutor(1, thread_name_prefix="cue") as stagehand, workload:
        started = time.monotonic()
        for second in range(1, seconds + 1):
            time.sleep(max(0.0, started + second - time.monotonic()))
            requests, metrics = workload.requests[shown:], workload.pool.metrics()
            while not log.empty():
                _remark(console, log.get().getMessage(), "dim")
            _row(console, second, requests, before, metrics)
            served.append(sum(request.outcome is Outcome.OK for request in requests))
            before, shown = metrics, shown + len(requests)
            for cue in cues:
                if cue.second == second:
                    _remark(console, f">>> {cue.description}", "bold cyan")
                    actions.append(stagehand.submit(cue.action))
        for action in actions:
            action.result()
    return served


def _row(console: Console, second: int, requests: Sequence[Request], before: Metrics, now: Metrics) -> None:
    counts = Counter(request.outcome for request in requests)
    slowest = f"{max(request.seconds for request in requests) * 1000:.0f} ms" if requests else "-"
    outcomes = (counts[Outcome.OK], counts[Outcome.FAILED], counts[Outcome.UNKNOWN])
    state = (now.in_use, now.idle, now.waiting)
    turnover = (now.connects - before.connects, sum(now.closes.values()) - sum(before.closes.values()))
    healthy = 0 < counts[Outcome.OK] == len(requests)
    line = _ROW.format(f"{second} s", *outcomes, slowest, *state, *turnover)
    console.print(line, style=None if healthy else "yellow")


def _remark(console: Console, text: str, style: str) -> None:
    console.print(Padding.indent(Text(text, style), 5))


@contextmanager
def _pool_log() -> Iterator[SimpleQueue[logging.LogRecord]]:
    records: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logger, handler = logging.getLogger("syncpool"), QueueHandler(records)
    logger.addHandler(handler)
    try:
        yield records
    finally:
        logger.removeHandler(handler)
