"""Runs a workload, sets off events at their times, and prints a line for each second."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from rich.console import Console

from syncpool import Metrics

from . import report
from .workload import Outcome, Request, Workload

_ROW = "{:>4}  {:>6} {:<10}  {:>6}  {:>7}  {:>7}  {}"
_HEADINGS = ("time", "served", "", "errors", "slowest", "waiting", "what the pool did")
_OVERTIME = 30


@dataclass(frozen=True)
class Cue:
    """Something that is done to the server or the pool, so many seconds in."""

    second: int
    description: str
    action: Callable[[], object]


def play(console: Console, workload: Workload, seconds: int, cues: Sequence[Cue]) -> list[int]:
    """Run the workload and the cues. Returns how many requests were served in each second.

    On a slow machine it goes on past `seconds`, until a second that began after the last cue has no error.
    """
    served: list[int] = []
    console.print(_ROW.format(*_HEADINGS), style="bold")
    before, shown = workload.pool.metrics(), 0
    actions: list[Future[object]] = []
    # Cues take turns on a thread of their own, so a slow one doesn't hold up the clock.
    with ThreadPoolExecutor(1, thread_name_prefix="cue") as stagehand, workload:
        cues_done = False
        for second in ticks(seconds + _OVERTIME):
            requests, metrics = workload.requests[shown:], workload.pool.metrics()
            served.append(sum(request.outcome is Outcome.OK for request in requests))
            _row(console, served, requests, before, metrics)
            before, shown = metrics, shown + len(requests)
            if second >= seconds and cues_done and 0 < served[-1] == len(requests):
                break
            for cue in cues:
                if cue.second == second:
                    console.print(f"      >>> {cue.description}", style="bold cyan")
                    actions.append(stagehand.submit(cue.action))
            cues_done = len(actions) == len(cues) and all(action.done() for action in actions)
            if cues_done and any(action.exception() for action in actions):
                break
        for action in actions:
            action.result()
    return served


def ticks(seconds: int) -> Iterator[int]:
    """Yield 1, 2 and so on up to `seconds`, each when that many seconds have passed."""
    started = time.monotonic()
    for second in range(1, seconds + 1):
        time.sleep(max(0.0, started + second - time.monotonic()))
        yield second


def _row(
    console: Console, served: Sequence[int], requests: Sequence[Request], before: Metrics, now: Metrics
) -> None:
    count = served[-1]
    errors = len(requests) - count
    slowest = report.duration(max(request.seconds for request in requests)) if requests else "-"
    bar = report.bar(console, count, full=served[0])
    line = _ROW.format(f"{len(served)} s", count, bar, errors, slowest, now.waiting, _changes(before, now))
    console.print(line.rstrip(), style="yellow" if errors or not count else None)


def _changes(before: Metrics, now: Metrics) -> str:
    """Return a few words on what the pool did between two readings."""
    closed = sum(now.closes.values()) - sum(before.closes.values())
    opened = now.connects - before.connects
    happened = {
        f"closed {closed}": closed,
        "failed over": now.failovers - before.failovers,
        f"opened {opened}": opened,
        "kept trying": now.connect_errors > before.connect_errors and not opened,
    }
    return ", ".join(words for words, count in happened.items() if count)
