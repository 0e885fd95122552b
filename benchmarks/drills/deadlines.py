"""A request has half a second for all its work, and needs more."""

from __future__ import annotations

import math
import time

from tests.testbed import Relay
from tests.testbed.hosts.proxy import Proxy

from .kit import Site, Verdict, ends, error_of, now, start, unless, until
from .pools import Contender, Pool

BUDGET = 0.5
#: The seconds that a request spends in the queue, and that each of its statements needs.
_REQUESTS: list[tuple[float, list[float]]] = [(0, [2]), (0, [0.3, 0.3, 0.3]), (0.3, [0.4])]


def _request(pool: Pool, *statements: str) -> float:
    """Run a transaction under the deadline. Returns how late its error came, or infinity if it had none."""

    def transact() -> None:
        with pool.borrow_within(BUDGET) as loan:
            for statement in statements:
                loan.sql(statement)

    started = now()
    return now() - started - BUDGET if error_of(transact) else math.inf


def slow_work(make: Contender, site: Site) -> Verdict:
    """The time goes on one statement, on several that each fit, or on the queue and then a statement."""
    pool = make(site.login(), size=1, deadline=BUDGET).warm()
    write, sessions = f"insert into {site.table()} values ({{}})", site.sessions()
    faults, delays = [], []
    for number, (queued, naps) in enumerate(_REQUESTS * 3):
        if queued:
            holder = pool.take()
        request = start(_request, pool, write.format(number), *(f"select pg_sleep({nap})" for nap in naps))
        if queued:
            time.sleep(queued)
            pool.give(holder)
        delays.append(request.result())
        if not until(lambda: not site.sessions("wait_event = 'PgSleep'"), 0.1):
            faults.append("work went on")
    pool.sql("select pg_sleep(0.6)")  # raises if a limit or a cancel reaches the next borrower
    faults += ["committed late"] * bool(site.ids()) + ["reconnected"] * (site.sessions() != sessions)
    faults += ["failed early"] * (min(delays) < -0.01)
    verdict = unless(faults, max(delays))
    verdict.held = verdict.held and max(delays) < 0.1
    return verdict


def frozen_link(make: Contender, site: Site) -> Verdict:
    """The link stops in the middle of a statement, so no error from the server can arrive."""
    with Relay((site.host, site.port)) as relay:
        pool = make(site.login(port=relay.port), size=1, deadline=BUDGET).warm()
        request = start(_request, pool, "select pg_sleep(2)")
        site.await_sleep()
        relay.hang_new = True
        relay.freeze()
        late = request.result() if ends(request, 12) else math.inf
        return Verdict(late < 1.5, late)


def late_cancel(make: Contender, site: Site) -> Verdict:
    """A proxy holds cancels back until the next borrower is at work. The figure is how late answers came.

    A write that outlasts its limit may succeed or fail, if its caller is told which.
    """
    with Proxy(site) as proxy:
        pool = make(site.login(port=proxy.port, sslmode="disable"), size=1, proxied=True).warm()
        table = site.table()
        faults, delays, sessions = [], [], site.sessions()

        def write(number: int, autocommit: bool) -> None:
            with pool.borrow_cancelling(BUDGET, autocommit) as loan:
                loan.sql(f"insert into {table} select {number} from pg_sleep({BUDGET + 0.4})")

        for number, autocommit in enumerate((False, True)):
            started = now()
            error = error_of(write, number, autocommit)
            delays.append(now() - started - BUDGET)
            later = start(pool.sql, "select pg_sleep(1.5)")
            if not until(lambda: site.sessions("wait_event = 'PgSleep' and query not like 'insert%%'"), 20):
                raise TimeoutError("the next borrower never began")
            proxy.pass_cancels()
            faults += ["hit the next borrower"] * bool(later.exception())
            if (number in site.ids()) == bool(error):
                faults.append("commit hidden" if error else "write lost")
        verdict = unless(faults, max(delays))
        verdict.note = verdict.note or "reconnected" * (site.sessions() != sessions)
        return verdict
