"""A cron job that folds old page views into daily totals. Two runs never overlap, even on two machines.

    15 3 * * *  DATABASE_URL=postgresql://app@db/shop python nightly_job.py

Exit status: 0 done, 1 failed and changed nothing, 2 unknown whether it committed, 75 another run is at work.
"""

from __future__ import annotations

import os
import sys

import psycopg

import syncpool

#: Any number that no other job in this database uses.
LOCK = 7_310_001
SCHEMA = """
create table if not exists page_views (path text not null, at timestamptz not null default now());
create table if not exists daily_views (day date, path text, views bigint not null, primary key (day, path));
"""
FOLD = """
with old as (delete from page_views where at < current_date returning at::date as day, path)
insert into daily_views select day, path, count(*) from old group by day, path
on conflict (day, path) do update set views = daily_views.views + excluded.views
"""


class AlreadyRunning(Exception):
    pass


def fold(conn: psycopg.Connection) -> int:
    # The lock ends with the transaction, so the work can't go on without it, and a crash can't leave it held.
    if conn.execute("select pg_try_advisory_xact_lock(%s)", [LOCK]).fetchone() != (True,):
        raise AlreadyRunning
    conn.execute(SCHEMA)
    return conn.execute(FOLD).rowcount


def complain(status: int, message: str) -> int:
    print(f"nightly_job: {message}", file=sys.stderr)
    return status


def main() -> int:
    if not (url := os.environ.get("DATABASE_URL")):
        return complain(1, "set DATABASE_URL to the database's address")
    try:
        with syncpool.ConnectionPool(
            url,
            min_size=0,
            max_size=1,
            timeout=float(os.environ.get("DATABASE_WAIT", "60")),  # how long a restart may take
            settings={"statement_timeout": "30min", "idle_in_transaction_session_timeout": "1min"},
        ) as pool:
            totals = pool.run(fold)  # starts again if a restart interrupts it
    except AlreadyRunning:
        return complain(os.EX_TEMPFAIL, "another run is at work")
    except syncpool.CommitOutcomeUnknown as error:
        return complain(2, str(error))
    except (psycopg.Error, ValueError) as error:
        return complain(1, str(error))
    print(f"updated {totals} daily totals")
    return 0


if __name__ == "__main__":
    sys.exit(main())
