"""A pooler stands between the pool and the server."""

from __future__ import annotations

import itertools
import threading
import time

import psycopg

from tests.testbed import Pair
from tests.testbed.pgbouncer import PgBouncer
from tests.testbed.pgpool import Pgpool

from .kit import Site, Verdict, error_of, start, unless, until
from .pools import CONTENDERS, ERRORS, Contender, Pool

_TENANTS = """
    create table orders (tenant text);
    insert into orders values ('A');
    alter table orders enable row level security;
    create policy own on orders using (tenant = current_setting('app.tenant', true));
    -- The superuser is exempt from the policy, but a view reads with its owner's rights.
    create role shop;
    grant select on orders to shop;
    create view my_orders as select * from orders;
    alter view my_orders owner to shop;
"""


def pgpool(phase: float) -> list[Verdict]:
    with Pair() as pair:
        pair.primary.sql(_TENANTS)
        pair.catch_up()
        # With no weight on the primary, every session reads from the standby, and nothing is left to chance.
        with Pgpool(*pair.servers, backend_weight0=0) as proxy:
            return [_keeps_tenants_apart(make(proxy.conninfo(), size=1)) for make in CONTENDERS]


def _keeps_tenants_apart(pool: Pool) -> Verdict:
    faults = []
    try:
        for _ in range(3):
            with pool.borrow() as loan:
                loan.sql("set local app.tenant = 'A'")
                if loan.sql("select count(*) from my_orders") != 1:
                    faults.append("own row missed")
            if pool.sql("select count(*) from my_orders"):
                faults.append("row leaked")
    except ERRORS as error:
        if not faults and "pgpool" in str(error).lower():
            return Verdict(True, note="refused")
        faults.append("a request failed")
    finally:
        pool.close()
    return unless(faults)


def busy_pgbouncer(make: Contender, site: Site) -> Verdict:
    with PgBouncer(site, default_pool_size=3) as bouncer:
        pool = make(bouncer.conninfo(), size=3, failover=True, shared=True, timeout=5).warm()
        clients = _clients(pool)
        done = threading.Event()
        numbers = itertools.count(10)  # no text is repeated, so that psycopg prepares none

        def crowd() -> None:
            with psycopg.connect(bouncer.conninfo(), autocommit=True, prepare_threshold=None) as conn:
                while not done.is_set():
                    conn.execute("select pg_sleep(0.5)")

        def work() -> list[Exception | None]:
            errors = []
            for _ in range(3):
                time.sleep(1.2)  # long enough for a pool to check the connection again
                errors.append(error_of(pool.sql, f"select {next(numbers)}"))
            return errors

        # Three of these run and twelve wait, so a newcomer waits for four rounds of 0.5 s.
        others = [start(crowd) for _ in range(15)]
        if not until(lambda: sum(row["cl_waiting"] for row in bouncer.command("SHOW POOLS")) >= 12, 20):
            raise TimeoutError("no queue formed")
        errors = [error for worker in [start(work) for _ in range(3)] for error in worker.result()]
        done.set()
        for other in others:
            other.result()
        return unless(
            ["requests failed"] * any(errors) + ["connections closed"] * (_clients(pool) != clients)
        )


def _clients(pool: Pool) -> set[int]:
    """Return the process ids that PgBouncer made up for the pool's connections."""
    loans = [pool.take() for _ in range(pool.needs.size)]
    found = {loan.driver.info.backend_pid for loan in loans}
    for loan in loans:
        pool.give(loan)
    return found
