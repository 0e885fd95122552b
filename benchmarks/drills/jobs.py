"""A job that must run only once loses its lock."""

from __future__ import annotations

import secrets

from .kit import Site, Verdict, ends, error_of, start, unless
from .pools import Contender, Pool

#: When the lock is lost, with what the job is then running and whether that is in autocommit.
_MOMENTS = [
    ("a transaction", "insert into {0} select {1} from pg_sleep(1)", False),
    ("a commit", "insert into {0} values ({1})", False),
    ("an autocommit statement", "insert into {0} select {1} from pg_sleep(1)", True),
]


def lost_lock(make: Contender, site: Site) -> Verdict:
    """The first run goes on to a further transaction, whatever became of the one that it was in."""
    table, faults = site.slow_table(), []

    def first_run(pool: Pool, key: int, statement: str, autocommit: bool, number: int) -> None:
        with pool.job(key) as borrow:

            def write(statement: str, autocommit: bool) -> None:
                with borrow() as loan:
                    loan.driver.autocommit = autocommit
                    loan.sql(statement)

            error_of(write, statement.format(table, number), autocommit)
            write(f"insert into {table} values ({number + 1})", False)

    for number, (moment, statement, autocommit) in enumerate(_MOMENTS):
        key = secrets.randbits(31)
        first, second = (make(site.login(), size=2).warm() for _ in range(2))
        run = start(first_run, first, key, statement, autocommit, 2 * number)
        site.await_sleep()
        holders = f"pg_locks where locktype = 'advisory' and classid = 0 and objid = {key} and objsubid = 1"
        if site.sql(f"select pg_terminate_backend(pid, 5000) from {holders}") != [(True,)]:
            raise RuntimeError("the lock had no holder to kill")
        with second.job(key):
            found = site.ids()
            if not ends(run, 20):
                raise TimeoutError("the first run never ended")
            late = set(site.ids()) - set(found)
        faults += [f"finished {moment}"] * (2 * number in late) + ["went on"] * (2 * number + 1 in late)
        first.close()
        second.close()
    return unless(faults)
