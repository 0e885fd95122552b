"""What grows with the size of a pool, and what a pool costs a short script."""

from __future__ import annotations

import compileall
import gc
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

from rich.table import Table

import syncpool
from syncpool import ConnectionPool
from testbed import Server

from .timing import Sample, rate

SCRIPTS = {
    "syncpool": "import sys, syncpool; syncpool.ConnectionPool(sys.argv[1]).query('select 1')",
    "psycopg": "import sys, psycopg; psycopg.connect(sys.argv[1], autocommit=True).execute('select 1')",
}


def ten_times_larger(server: Server, rounds: int, seconds: float) -> Table:
    table = Table("Connections", "Threads", "µs, alone", "µs, queueing", "KiB a connection", "KiB a waiter")
    table.title = "The cost of a checkout and return, and Python's memory"
    for size, threads in [(10, 32), (100, 320)]:
        tracemalloc.start()
        with ConnectionPool(server.conninfo(), min_size=size, timeout=60, ping_after=600, open=True) as pool:
            per_connection = _traced() / size
            per_waiter = _memory_of_waiters(pool, threads)
            tracemalloc.stop()

            def lend(pool: ConnectionPool = pool) -> None:
                with pool.connection():
                    pass

            def lend_and_yield(pool: ConnectionPool = pool) -> None:
                with pool.connection():
                    time.sleep(0)  # lets the others in, so that there is a queue

            alone = Sample([1e6 / rate(lend, 1, seconds) for _ in range(rounds)])
            queueing = Sample([1e6 / rate(lend_and_yield, threads, 3 * seconds) for _ in range(rounds)])
        memory = (f"{each / 1024:.1f}" for each in (per_connection, per_waiter))
        table.add_row(str(size), str(threads), alone.show(1), queueing.show(1), *memory)
    return table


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
