"""More work than the pool can do. Requests arrive at random, and don't wait for earlier ones to end."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial

from tests.testbed.arrivals import Call, offering, percentile, poisson

from .kit import Site, Verdict, error_of, now, start, unless, until
from .pools import Contender, Pool

SIZE = 4
#: Long enough that five times the capacity is few requests a second, which a small machine can send on time.
QUERY = 0.1
TARGET = 0.1
#: A flood is judged between these times. Before that, a pool may still take it for a burst.
SINCE, UNTIL = 2, 10
REPORTS = 20
REPORT_LIMIT = 2


def _sleep(pool: Pool, seconds: float) -> None:
    pool.sql(f"select pg_sleep({seconds})")


def flood(multiple: int, make: Contender, site: Site) -> Verdict:
    """Offer a multiple of the pool's capacity, and return the p99 of the answers.

    Capacity is what a twin of the pool serves meanwhile, so that a slow machine slows both alike.
    """
    pool = make(site.login(), size=SIZE, queue_target=TARGET).warm()
    twin = make(site.login(), size=SIZE, timeout=60).warm()
    started = now()

    def keep_busy() -> int:
        served = 0
        while now() < started + UNTIL:
            _sleep(twin, QUERY)
            served += SINCE < now() - started <= UNTIL
        return served

    callers = [start(keep_busy) for _ in range(2 * SIZE)]
    with offering(partial(_sleep, pool, QUERY), poisson(multiple * SIZE / QUERY, UNTIL)) as calls:
        capacity = sum(caller.result() for caller in callers)
    return judge_flood(calls, capacity)


def judge_flood(calls: Sequence[Call], capacity: int) -> Verdict:
    """Judge the calls that ended in the timed stretch, or were still waiting at its end.

    Refusals have a p99 of their own, so that many quick ones can't hide slow answers. The note also
    gives the p99 of the whole run, which shows what it costs to wait and see whether a flood is a burst.
    """
    served = [call.seconds for call in calls if SINCE < call.ended <= UNTIL and call.served]
    refused = [call.seconds for call in calls if SINCE < call.ended <= UNTIL and not call.served]
    waiting = [UNTIL - call.due for call in calls if call.ended > UNTIL]
    p99 = max(percentile(served + waiting, 99), percentile(refused, 99))
    share = len(served) / capacity
    lag = percentile((min(call.began, UNTIL) - call.due for call in calls), 99)
    overall = percentile((min(call.ended, UNTIL) - call.due for call in calls if not call.error), 99)
    note = (
        f"{share:.0%} served; {overall:.2f} s from the start"
        + ", on a machine too busy to send on time" * (lag > TARGET)
    )
    return Verdict(share >= 0.9 and p99 < 3 * TARGET + QUERY, p99, note)


def bursts(make: Contender, site: Site) -> Verdict:
    """Send three bursts, each 0.6 s of work, to a pool with the settings that it has for a flood."""
    pool = make(site.login(), size=SIZE, queue_target=TARGET).warm()
    with offering(partial(_sleep, pool, QUERY), [0, 2, 4] * round(0.6 * SIZE / QUERY)) as calls:
        _await(calls)
    failed = sum(not call.served for call in calls)
    return Verdict(not failed, failed)


def starvation(make: Contender, site: Site) -> Verdict:
    """Keep 20 reports asking, and return the other requests' p99. A twin gets those requests alone."""
    pool, twin = (make(site.login(), size=SIZE, report_limit=REPORT_LIMIT).warm() for _ in range(2))
    seconds = 15
    end = now() + seconds + 0.5
    errors: list[Exception | None] = []

    def ask_for_reports() -> None:
        while now() < end:
            errors.append(error_of(pool.report, "select pg_sleep(1)"))

    for _ in range(REPORTS):
        start(ask_for_reports)
    time.sleep(0.5)
    times = poisson(20, seconds)
    with (
        offering(partial(_sleep, pool, 0.02), times) as beside,
        offering(partial(_sleep, twin, 0.02), times) as alone,
    ):
        time.sleep(seconds)
        reports = errors.count(None)
        _await(beside + alone)
    p99, usual = (percentile((call.seconds for call in calls), 99) for calls in (beside, alone))
    verdict = unless(
        ["requests failed"] * any(call.error for call in beside)
        + ["reports starved"] * (reports < 0.8 * REPORT_LIMIT * seconds),
        p99,
    )
    note = verdict.note or f"{p99 / usual:.1f} times the usual"
    return Verdict(verdict.held and p99 <= 2 * usual, p99, note)


def _await(calls: Sequence[Call]) -> None:
    if not until(lambda: all(call.served or call.error for call in calls), 90):
        raise TimeoutError("a request never ended")
