"""What grows with the size of a pool, and what a pool costs a short script."""

from __future__ import annotations

import compileall
import gc
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import psycopg_pool
from rich.table import Table

import syncpool
from syncpool import ConnectionPool
from testbed import Server

from .timing import Sample, rate, turns

#: Connections, and threads.
SIZES = [(10, 32), (100, 320)]
SCRIPTS = {
    "syncpool": "import sys, syncpool; syncpool.ConnectionPool(sys.argv[1]).query('select 1')",
    "psycopg": "import sys, psycopg; psycopg.connect(sys.argv[1], autocommit=True).execute('select 1')",
}


def ten_times_larger(server: Server, rounds: int, seconds: float) -> Table:
    table = Table(
        "", *(f"{size} connections, {threads} threads" for size, threads in SIZES), "Larger ÷ smaller"
    )
    table.title = "The cost of a checkout and return, and Python's memory"
    with ExitStack() as stack:
        pools, peers, memory = [], [], []
        for size, threads in SIZES:
            tracemalloc.start()
            pool = ConnectionPool(server.conninfo(), min_size=size, timeout=60, ping_after=600, open=True)
            pools.append(stack.enter_context(pool))
            memory.append((_traced() / size / 1024, _memory_of_waiters(pool, threads) / 1024))
            tracemalloc.stop()
            peers.append(
                stack.enter_context(psycopg_pool.ConnectionPool(server.conninfo(), min_size=size, open=False))
            )
            peers[-1].wait()
        queues = [threads for _, threads in SIZES]
        for name, works, callers in [
            ("µs, one thread", [partial(_lend, pool) for pool in pools], [1, 1]),
            ("µs, queueing", [partial(_lend_and_yield, pool) for pool in pools], queues),
            ("psycopg_pool, queueing", [partial(_lend_and_yield, peer) for peer in peers], queues),
        ]:
            small, large = costs = Sample([]), Sample([])
            for index in turns(len(SIZES), rounds):
                costs[index].values.append(1e6 / rate(works[index], callers[index], 3 * seconds))
            table.add_row(name, small.show(1), large.show(1), large.over(small).show(2))
    for name, less, more in zip(("KiB a connection", "KiB a waiter"), *memory, strict=True):
        table.add_row(name, f"{less:.1f}", f"{more:.1f}", f"{more / less:.2f}")
    return table


def _lend(pool: ConnectionPool) -> None:
    with pool.connection():
        pass


def _lend_and_yield(pool: Any) -> None:
    with pool.connection():
        time.sleep(0)  # lets the others in, so that there is a queue


def _memory_of_waiters(pool: ConnectionPool, threads: int) -> float:
    """It includes Python's record of each thread."""
    loans = [pool.getconn() for _ in range(pool.max_size)]
    before = _traced()
    with ThreadPoolExecutor(threads) as executor:
        for _ in range(threads):
            executor.submit(lambda: pool.putconn(pool.getconn()))
        while pool.metrics().waiting < threads:
            time.sleep(0.01)
        used = _traced() - before
        for conn in loans:
            pool.putconn(conn)
    return used / threads


def _traced() -> int:
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


def script(server: Server, rounds: int) -> Table:
    compileall.compile_dir(syncpool.__path__[0], quiet=1)  # as an install would
    times = {name: Sample([]) for name in SCRIPTS}
    for _ in range(rounds):
        for name, source in SCRIPTS.items():
            started = time.perf_counter()
            subprocess.run([sys.executable, "-c", source, server.conninfo()], check=True)
            times[name].values.append(1000 * (time.perf_counter() - started))
    table = Table("With", "Milliseconds", "÷ psycopg", title="A script: import, one query, exit")
    for name, sample in times.items():
        table.add_row(name, sample.show(), sample.over(times["psycopg"]).show(2))
    return table
