"""How long the pool takes to get over faults, on default options."""

from __future__ import annotations

import random
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
from rich.table import Table

from syncpool import ConnectionPool
from testbed import Relay, Server

from .timing import Sample, rate


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def idle_sessions_ended(server: Server) -> float:
    with ConnectionPool(server.conninfo(application_name="drill"), min_size=10, open=True) as pool:
        server.sql(
            "select pg_terminate_backend(pid, 5000) from pg_stat_activity where application_name = 'drill'"
        )
        return _timed(lambda: pool.query("select 1"))


def long_outage(server: Server) -> float:
    with ConnectionPool(server.conninfo(), open=True) as pool, ThreadPoolExecutor(1) as executor:
        server.stop()

        def first_success(ask: Callable[[], object]) -> float:
            while True:
                with suppress(psycopg.OperationalError):
                    ask()
                    return time.perf_counter()
                time.sleep(0.01)

        served = executor.submit(first_success, lambda: pool.query("select 1"))
        time.sleep(random.uniform(7, 9))  # long enough to open the breaker
        with ThreadPoolExecutor(1) as watcher:
            returned = watcher.submit(first_success, lambda: server.sql("select 1"))
            server.start()
        return max(0.0, served.result() - returned.result())


def idle_sessions_frozen(server: Server) -> float:
    with Relay((server.host, server.port)) as relay:
        with ConnectionPool(server.conninfo(port=relay.port), min_size=10, open=True) as pool:
            relay.freeze()
            time.sleep(1.1)
            return _timed(lambda: pool.query("select 1"))


def worst_wait(server: Server) -> float:
    with ConnectionPool(server.conninfo(), min_size=4, open=True) as pool:
        per_second = rate(lambda: pool.query("select pg_sleep(0.01)"), threads=32, seconds=2)
        return pool.metrics().wait_time.max / (32 / per_second)


def cold_burst(server: Server) -> float:
    with Relay((server.host, server.port), delay=0.1) as relay:
        conninfo = server.conninfo(port=relay.port)
        with ConnectionPool(conninfo) as alone:
            one = _timed(lambda: alone.putconn(alone.getconn()))
        with ConnectionPool(conninfo) as pool, ThreadPoolExecutor(10) as executor:
            for conn in list(executor.map(lambda _: pool.getconn(), range(10))):
                pool.putconn(conn)
            return pool.metrics().wait_time.max / one


def shrink_after_burst(server: Server) -> float:
    with ConnectionPool(server.conninfo(), max_idle=2) as pool:
        for conn in [pool.getconn() for _ in range(10)]:
            pool.putconn(conn)
        started = time.perf_counter()
        while pool.metrics().total > 1:
            pool.query("select 1")
            time.sleep(0.02)
        return time.perf_counter() - started - 2


def exit_without_close(server: Server) -> float:
    script = (
        "import sys, syncpool; pool = syncpool.ConnectionPool(sys.argv[1]); pool.query('select 1'); print()"
    )
    with subprocess.Popen(
        [sys.executable, "-uc", script, server.conninfo()], stdout=subprocess.PIPE
    ) as child:
        assert child.stdout is not None
        child.stdout.readline()
        return _timed(child.wait)


DRILLS = (
    (idle_sessions_ended, "The server ends 10 idle sessions", "seconds to serve the next request"),
    (long_outage, "The server is down for 7 to 9 s", "seconds from its return to service"),
    (idle_sessions_frozen, "10 idle sessions freeze", "seconds to serve the next request"),
    (worst_wait, "32 threads on 4 connections", "worst wait, in fair turns"),
    (cold_burst, "10 callers, a cold pool, a 100 ms link", "worst wait, in single connects"),
    (shrink_after_burst, "A burst, then a trickle", "seconds past max_idle=2 to shrink"),
    (exit_without_close, "A script never closes its pool", "seconds to exit"),
)


def recovery(server: Server, rounds: int) -> Table:
    table = Table("Fault", "Measure", "Result", title="Faults")
    for drill, fault, measure in DRILLS:
        table.add_row(fault, measure, Sample([drill(server) for _ in range(rounds)]).show(2))
    return table
