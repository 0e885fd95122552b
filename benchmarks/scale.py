"""What grows with the size of a pool, and what a pool costs a short script."""

from __future__ import annotations

import compileall
import gc
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psycopg_pool
from rich.table import Table

import syncpool
from syncpool import ConnectionPool
from testbed import Server

from .timing import Sample, interleaved

SCRIPTS = {
    "syncpool": "import sys, syncpool; syncpool.ConnectionPool(sys.argv[1]).query('select 1')",
    "psycopg": "import sys, psycopg; psycopg.connect(sys.argv[1], autocommit=True).execute('select 1')",
}


def ten_times_larger(server: Server, rounds: int, seconds: float) -> Table:
    costs = ("µs, alone", "µs, queueing", "psycopg_pool, queueing")
    table = Table("Connections", "Threads", *costs, "KiB a connection", "KiB a waiter")
    table.title = "The cost of a checkout and return, and Python's memory"
    for size, threads in [(10, 32), (100, 320)]:
        tracemalloc.start()
        with ConnectionPool(server.conninfo(), min_size=size, timeout=60, ping_after=600, open=True) as pool:
            per_connection = _traced() / size
            per_waiter = _memory_of_waiters(pool, threads)
            tracemalloc.stop()
            with psycopg_pool.ConnectionPool(server.conninfo(), min_size=size, open=False) as peer:
                peer.wait()
                rates = interleaved([partial(_lend, pool)], 1, rounds, seconds)
                queues = [partial(_lend_and_yield, each) for each in (pool, peer)]
                rates += interleaved(queues, threads, rounds, 3 * seconds)
        times = (Sample([1e6 / value for value in sample.values]).show(1) for sample in rates)
        memory = (f"{each / 1024:.1f}" for each in (per_connection, per_waiter))
        table.add_row(str(size), str(threads), *times, *memory)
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
