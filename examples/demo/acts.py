"""Each act is a pool, a job, some cues and a check. It returns whether the check passed."""

from __future__ import annotations

from contextlib import closing
from functools import partial
from typing import Any

import psycopg
from rich.console import Console

from syncpool import ConnectionPool, FailoverPool
from syncpool.errors import one_line
from tests.testbed.pair import Pair
from tests.testbed.server import Server

from . import ledger, report
from .timeline import Cue, play
from .workload import Outcome, Pool, Workload

THREADS = 8
MAX_SIZE = 4
SECONDS = 8


class BadURL(ValueError):
    """The pool refused the user's URL."""


def restart(console: Console, server: Server) -> bool:
    """Write all the while, as the server is stopped and started again."""
    ledger.create(server)
    with ConnectionPool(server.conninfo(), name="demo", max_size=MAX_SIZE) as pool:
        _introduce(console, pool, "A restart under load", "inserts a row, with no retry")
        workload = Workload(pool, ledger.write, THREADS, pause=0.01)
        cues = [Cue(3, "the server stops", server.stop), Cue(5, "the server starts", server.start)]
        play(console, workload, SECONDS, cues)
        report.summary(console, workload)
    audit = ledger.audit(workload.requests, ledger.read(server))
    report.writes(console, audit)
    passed = audit.passed and workload.requests[-1].outcome is Outcome.OK
    return report.verdict(
        console, passed, "service must resume, with each acknowledged write stored exactly once."
    )


def failover(console: Console, pair: Pair) -> bool:
    """Write all the while, as the primary crashes and its synchronous standby is promoted."""

    def promote() -> None:
        pair.standby.alter(synchronous_standby_names="")  # it has no standby of its own to wait for
        pair.promote()

    ledger.create(pair.primary)
    with FailoverPool(pair.conninfo(), name="demo", max_size=MAX_SIZE) as pool:
        _introduce(console, pool, "A failover under load", "inserts a row, through pool.run()")
        workload = Workload(pool, ledger.write, THREADS, pause=0.01, retry=True)
        crash = Cue(3, "the primary crashes", partial(pair.primary.stop, "immediate"))
        rates = play(console, workload, SECONDS, [crash, Cue(4, "the standby is promoted", promote)])
        report.summary(console, workload)
    report.rates(console, {"before": rates[:3], "during": rates[3:5], "after": rates[5:]})
    audit = ledger.audit(workload.requests, ledger.read(pair.primary))
    report.writes(console, audit)
    passed = audit.passed and pool.metrics().failovers == 1 and workload.requests[-1].outcome is Outcome.OK
    return report.verdict(
        console, passed, "writes must follow the primary, each acknowledged one stored exactly once."
    )


def read_only(console: Console, url: str) -> bool:
    """Read lightly from the user's own server. The only upset is to the pool's own connections."""
    try:
        pool = ConnectionPool(
            url, name="demo", max_size=MAX_SIZE, kwargs={"fallback_application_name": "syncpool demo"}
        )
    except ValueError as error:
        raise BadURL(f"the URL can't be used: {error}") from None
    with closing(pool):
        _introduce(console, pool, "Your server, read only", "is a read-only transaction")
        workload = Workload(pool, _read, THREADS, pause=0.05)
        play(console, workload, SECONDS, [Cue(4, "pool.drain() replaces every connection", pool.drain)])
        report.summary(console, workload)
    served = {request.outcome for request in workload.requests} == {Outcome.OK}
    return report.verdict(console, served, "every request must be served.")


def _read(conn: psycopg.Connection[Any], number: int) -> None:
    conn.read_only = True  # the server holds the transaction to this, and the session is left as it was
    conn.execute("select %s from pg_catalog.pg_sleep(0.005)", [number])


def _introduce(console: Console, pool: Pool, title: str, request: str) -> None:
    """Print the act's heading. Raises, with nothing printed, if the server can't be used."""
    with pool.connection() as conn:
        info = conn.info
        server = (
            f"PostgreSQL {info.server_version // 10000} at {info.host}:{info.port}, database {info.dbname}"
        )
    console.rule(title)
    console.print(one_line(server), style="dim")
    console.print(f"{THREADS} threads share {MAX_SIZE} connections. Each request {request}.")
    console.print()
