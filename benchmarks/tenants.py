"""What a process pays for having a pool for each of many tenants."""

from __future__ import annotations

import threading
import time
from contextlib import ExitStack
from typing import Any

import syncpool

from .bench import Bench, Figures
from .timing import rounded

LOANS = 5000


def many_pools(bench: Bench) -> Figures:
    """Measure idle CPU and the cost of a loan, among 10 pools and among 1,000."""
    return {
        f"{count:,} of {kind.__name__}": _among(bench, kind, count)
        for kind in (syncpool.ConnectionPool, syncpool.FailoverPool)
        for count in (10, max(20, min(1000, bench.scaled(1000))))
    }


def _among(bench: Bench, kind: type[Any], count: int) -> Figures:
    conninfo, before = bench.server.conninfo(), set(threading.enumerate())
    with ExitStack() as stack:
        for _ in range(count):
            pool = kind(conninfo, min_size=0, max_idle=0.2)
            stack.callback(pool.close)
            pool.query("select 1")
        limit = time.monotonic() + 30
        while (threads := len(set(threading.enumerate()) - before)) and time.monotonic() < limit:
            time.sleep(0.1)
        seconds, began = bench.scaled(30) / 10, time.process_time()
        time.sleep(seconds)
        idle = (time.process_time() - began) / seconds
        busy = stack.enter_context(kind(conninfo, open=True))
        loans = [_microseconds_a_loan(busy) for _ in range(bench.scaled(21))]
    return {"loan_us": loans, "threads": threads, "idle_cpu_ms": rounded(1000 * idle)}


def _microseconds_a_loan(pool: syncpool.ConnectionPool) -> float:
    began = time.thread_time()
    for _ in range(LOANS):
        with pool.connection():
            pass
    return rounded((time.thread_time() - began) / LOANS * 1e6)
