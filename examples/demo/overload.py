"""The act in which two pools, one with ``queue_target``, are offered the same excess of requests."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial

from rich.console import Console

from syncpool import ConnectionPool, TooManyRequests
from tests.testbed.arrivals import Call, offering, percentile, poisson
from tests.testbed.server import Server

from . import report
from .timeline import ticks
from .workload import Pool

MAX_SIZE = 4
QUERY = 0.1
CAPACITY = MAX_SIZE / QUERY
RATE = 3 * CAPACITY
QUEUE_TARGET = 0.1
#: An answer is in time if it takes no longer than this.
IN_TIME = 1.0
SECONDS = 6

_HALF = "{:>7} {:<10} {:>7} {:>7}"
_ROW = "{:>4}  {:<34}  |  {}"


def overload(console: Console, server: Server) -> bool:
    """Show the two pools side by side. Returns whether the target made its pool refuse and still serve."""
    console.rule("Overload, without queue_target and with it")
    console.print(
        f"Two pools can each serve {CAPACITY:.0f} requests a second, and each is offered {RATE:.0f}."
    )
    console.print(f"An answer is in time if it comes within {IN_TIME:g} s.\n")
    headings = _HALF.format("in time", "", "median", "refused")
    console.print(_ROW.format("", "on the defaults", f"with queue_target={QUEUE_TARGET}"), style="bold")
    console.print(_ROW.format("time", headings, headings), style="bold")
    with ExitStack() as stack:
        pools = [stack.enter_context(closing(_pool(server, target))) for target in (None, QUEUE_TARGET)]
        for pool in pools:
            pool.wait()
        requests = [partial(pool.query, "select pg_sleep(%s)", [QUERY]) for pool in pools]
        loads = [stack.enter_context(offering(request, poisson(RATE, SECONDS))) for request in requests]
        for second in ticks(SECONDS):
            halves = (_half(console, _ended(calls, second - 1, second)) for calls in loads)
            console.print(_ROW.format(f"{second} s", *halves))
    plain, targeted = loads
    refusals = [call.ended for call in targeted if _is_refused(call)]
    served_on = any(call.served and call.ended > min(refusals, default=math.inf) for call in targeted)
    passed = served_on and not any(map(_is_refused, plain))
    console.print("\nOn the defaults the queue grows, until every answer is late. With a target,")
    console.print("the excess gets TooManyRequests quickly, which a web application turns into 503.")
    return report.verdict(
        console, passed, "with queue_target, the pool must refuse the excess and go on serving."
    )


def _pool(server: Server, target: float | None) -> Pool:
    return ConnectionPool(server.conninfo(), min_size=MAX_SIZE, max_size=MAX_SIZE, queue_target=target)


def _ended(calls: Sequence[Call], since: float, until: float) -> list[Call]:
    return [call for call in calls if since < call.ended <= until]


def _is_refused(call: Call) -> bool:
    return isinstance(call.error, TooManyRequests)


def _in_time(calls: Sequence[Call]) -> int:
    return sum(call.served and call.seconds <= IN_TIME for call in calls)


def _half(console: Console, calls: Sequence[Call]) -> str:
    times = [call.seconds for call in calls if call.served]
    median = report.duration(percentile(times, 50)) if times else "-"
    refused = sum(map(_is_refused, calls))
    return _HALF.format(_in_time(calls), report.bar(console, _in_time(calls), CAPACITY), median, refused)
