"""Too many callers, and then too few."""

from __future__ import annotations

import math
import threading
import time
from concurrent.futures import Future

import psycopg

from tests.testbed import Relay

from .kit import Site, Verdict, error_of, now, start, unless, until
from .pools import Contender, Pool, SQLAlchemy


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


def overload(make: Contender, site: Site) -> Verdict:
    """Capacity is what a twin of the pool serves meanwhile, so that a slow machine slows both alike."""
    address = site.host, site.port
    with Relay(address, delay=0.07) as relay, Relay(address, delay=0.07) as twins_relay:
        pool = make(site.login(port=relay.port), timeout=1)
        twin = make(site.login(port=twins_relay.port), timeout=60).warm()
        if not until(lambda: error_of(pool.warm) is None, 20):
            raise TimeoutError("the pool did not fill")
        opened, started = len(relay.links), now()
        since, end = started + 3, started + 15  # the queue is full by then
        served = {pool: 0.0, twin: 0.0}
        counting = threading.Lock()

        def request(lender: Pool) -> None:
            with lender.borrow_with("app.tenant", "7") as loan:
                lent = now()
                loan.sql("select 1")
            # A loan that lies across an edge of the timed stretch counts in part.
            done = now()
            with counting:
                served[lender] += max(0, min(done, end) - max(lent, since)) / (done - lent)

        def keep_busy() -> None:
            while now() < end:
                request(twin)

        callers: list[Future[object]] = [start(keep_busy) for _ in range(8)]
        for number in range(15 * 40):
            time.sleep(max(0, started + number / 40 - now()))
            callers.append(start(error_of, request, pool))
        for caller in callers:
            caller.result()
        is_short = served[pool] < 0.9 * served[twin]
        return unless(["under 90% served"] * is_short + ["connections closed"] * (len(relay.links) > opened))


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
