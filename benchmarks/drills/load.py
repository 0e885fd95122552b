"""Too many callers, and then too few."""

from __future__ import annotations

import math
import time

import psycopg

from testbed import Relay

from .kit import Site, Verdict, now, start, until
from .pools import Contender, SQLAlchemy


def fairness(make: Contender, site: Site) -> Verdict:
    pool = make(site.login()).warm()
    waits = []
    started = now()

    def work() -> None:
        while (asked := now()) < started + 4:
            with pool.borrow() as loan:
                waits.append(now() - asked)
                loan.sql("select pg_sleep(0.05)")

    for worker in [start(work) for _ in range(32)]:
        worker.result()
    turns = max(waits) / (32 * (now() - started) / len(waits))
    return Verdict(turns < 2, turns)


def shrink(make: Contender, site: Site) -> Verdict:
    pool = make(site.login(), size=10, elastic=True, max_idle=2).warm()
    started = now()

    def shrunk() -> bool:
        pool.sql("select 1")
        time.sleep(0.15)
        return len(site.sessions()) <= 2

    seconds = now() - started if until(shrunk, 25) else math.inf
    return Verdict(seconds < 4, seconds)


def cold_burst(make: Contender, site: Site) -> Verdict:
    with Relay((site.host, site.port), delay=0.3) as relay:
        conninfo = site.login(port=relay.port)
        started = now()
        psycopg.connect(conninfo).close()
        one = now() - started
        pool = make(conninfo, size=10)
        if isinstance(pool, SQLAlchemy):  # its first connect ever also studies the server: leave that out
            pool.give(pool.take())
            pool.close()
        started = now()
        loans = [start(pool.take) for _ in range(10)]  # kept, so that no return is timed
        for loan in loans:
            loan.result()
        connects = (now() - started) / one
        return Verdict(connects < 2, connects)
