"""Throughput and round trips, beside the peers."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from syncpool import ConnectionPool, Router
from tests.testbed import Pair, Relay

from .bench import Bench, Figures
from .contenders import SQL, contenders, new_psycopg_pool, new_syncpool
from .results import LOOPBACK
from .timing import Pace, Work, rate, rounded, throughput

#: The connections in each pool.
SIZE = 4
#: Makes the rivals, given a conninfo and a stack for what must be closed.
Rivals = Callable[[str, ExitStack], dict[str, Work]]
_SET = "select set_config('app.tenant', %s, true)"


def compare(bench: Bench, rivals: Rivals, threads: int, pace: Pace) -> Figures:
    return bench.on_both_links(lambda conninfo: throughput(partial(rivals, conninfo), threads, pace))


def _transactions(conninfo: str, stack: ExitStack, size: int = SIZE) -> dict[str, Work]:
    pools = contenders(stack, conninfo, size)
    works: dict[str, Work] = {}
    for pool in pools:
        works[pool.name] = pool.transaction
        if pool.query:
            works["query()"] = pool.query
    return works


def _with_a_setting(conninfo: str, stack: ExitStack, size: int = SIZE) -> dict[str, Work]:
    ours = new_syncpool(stack, conninfo, size)
    plain, pipelined = (new_psycopg_pool(stack, conninfo, size) for _ in range(2))

    def settings() -> None:
        with ours.connection(settings={"app.tenant": "7"}) as conn:
            conn.execute(SQL, [1]).fetchone()

    def set_config() -> None:
        with plain.connection() as conn:
            conn.execute(_SET, ["7"])
            conn.execute(SQL, [1]).fetchone()

    def pipeline() -> None:
        with pipelined.connection() as conn:
            with conn.pipeline():
                conn.execute(_SET, ["7"])
                cursor = conn.execute(SQL, [1])
            cursor.fetchone()

    return {
        "syncpool": settings,
        "psycopg_pool, bare": set_config,
        "psycopg_pool in a pipeline, bare": pipeline,
    }


def transaction(bench: Bench) -> Figures:
    return compare(bench, _transactions, 4, bench.pace(5, 4, 0.06))


def one_thread(bench: Bench) -> Figures:
    return compare(bench, _transactions, 1, bench.pace(3, 3, 0.05))


def queue(bench: Bench) -> Figures:
    return compare(bench, _transactions, 32, bench.pace(4, 4, 0.08))


def free_threaded(bench: Bench) -> Figures:
    if getattr(sys, "_is_gil_enabled", lambda: True)():
        raise SystemExit("the part free-threaded needs a free-threaded Python, with the GIL off")
    return queue(bench)


def settings(bench: Bench) -> Figures:
    return compare(bench, _with_a_setting, 4, bench.pace(5, 4, 0.08))


def mixed(bench: Bench) -> Figures:
    def rivals(conninfo: str, stack: ExitStack) -> dict[str, Work]:
        return {pool.name: pool.mixed for pool in contenders(stack, conninfo, SIZE)}

    return compare(bench, rivals, 4, bench.pace(3, 3, 0.06))


def empty(bench: Bench) -> Figures:
    def rivals(stack: ExitStack) -> dict[str, Work]:
        return {pool.name: pool.empty for pool in contenders(stack, bench.server.conninfo(), SIZE)}

    return {LOOPBACK: throughput(rivals, 1, bench.pace(3, 6, 0.03))}


def replica(bench: Bench) -> Figures:
    """Race empty checkouts from a router with two replicas, and from a plain pool."""

    def lend(block: Callable[[], AbstractContextManager[object]]) -> None:
        with block():
            pass

    def check(router: Router[Any]) -> None:
        if any(router.metrics().fallbacks.values()):
            raise RuntimeError("replica() fell back to the primary, so it was not what was measured")

    def rivals(stack: ExitStack) -> dict[str, Work]:
        pool = stack.enter_context(ConnectionPool(pair.standby.conninfo()))
        router = stack.enter_context(Router(pair.primary.conninfo(), [pair.standby.conninfo()] * 2))
        stack.callback(check, router)
        blocks = {"connection()": pool.connection, "replica()": router.replica, "primary()": router.primary}
        return {name: partial(lend, block) for name, block in blocks.items()}

    with Pair() as pair:
        return {LOOPBACK: throughput(rivals, 1, bench.pace(3, 8, 0.03))}


def trips(bench: Bench, calls: int = 8) -> Figures:
    """Count round trips on the wire."""

    def count(work: Work) -> float:
        for _ in range(8):  # past the point where psycopg prepares the statement
            work()
        time.sleep(0.03)  # psycopg_pool resets on a worker thread
        before = relay.round_trips
        for _ in range(calls):
            work()
        time.sleep(0.03)
        return (relay.round_trips - before) / calls

    figures = {}
    with Relay((bench.server.host, bench.server.port), delay=0.002) as relay:
        for kind, rivals in (("transaction", _transactions), ("settings", _with_a_setting)):
            with ExitStack() as stack:
                works = rivals(bench.server.conninfo(port=relay.port), stack, 1)
                # FailoverPool's periodic probe crosses the same relay, and can add to any one count.
                figures[kind] = {name: min(count(work), count(work)) for name, work in works.items()}
    return figures


def link(bench: Bench) -> Figures:
    """Measure the slow link itself: its delay, and the processor time that its relay takes."""
    slow = bench.link
    figures: Figures = {"added_ms": [], "cpu_micros": [], "cpu_percent": []}
    with ExitStack() as stack:
        work = contenders(stack, slow.conninfo, SIZE)[0].transaction
        for _ in range(bench.scaled(3)):
            before = slow.cpu_seconds()
            figures["added_ms"].append(rounded(1000 * slow.added(2000)))
            figures["cpu_micros"].append(rounded(1e6 * (slow.cpu_seconds() - before) / 2000))
            before = slow.cpu_seconds()
            rate(work, 4, 1.0)
            figures["cpu_percent"].append(
                rounded(100 * (slow.cpu_seconds() - before) / (os.cpu_count() or 1))
            )
    return figures
