"""A request has half a second for all its work, and needs more."""

from __future__ import annotations

import math
import time

from tests.testbed import Relay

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
