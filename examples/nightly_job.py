"""A cron job that folds old page views into daily totals. Two runs never overlap, even on two machines.

    15 3 * * *  DATABASE_URL=postgresql://app@db/shop python nightly_job.py

Exit status: 0 done, 1 failed and changed nothing, 2 unknown whether it committed, 75 another run is at work.
"""

from __future__ import annotations

import os
import sys

import psycopg

import syncpool

SCHEMA = """
create table if not exists page_views (path text not null, at timestamptz not null default now());
create table if not exists daily_views (day date, path text, views bigint not null, primary key (day, path));
"""
FOLD = """
with old as (delete from page_views where at < current_date returning at::date as day, path)
insert into daily_views select day, path, count(*) from old group by day, path
on conflict (day, path) do update set views = daily_views.views + excluded.views
"""


def fold(conn: psycopg.Connection) -> int:
    conn.execute(SCHEMA)
    return conn.execute(FOLD).rowcount


def complain(status: int, message: str) -> int:
    print(f"nightly_job: {message}", file=sys.stderr)
    return status


def main() -> int:
    if not (url := os.environ.get("DATABASE_URL")):
        return complain(1, "set DATABASE_URL to the database's address")
    totals = None
    try:
        with (
            syncpool.ConnectionPool(
                url,
                min_size=0,
                max_size=1,
                timeout=float(os.environ.get("DATABASE_WAIT", "60")),  # how long a restart may take
                settings={"statement_timeout": "30min", "idle_in_transaction_session_timeout": "1min"},
            ) as pool,
            pool.lock("nightly_job"),
        ):
            totals = pool.run(fold)  # starts again after a deadlock, but commits only under the lock
    except syncpool.LockUnavailable as error:
        return complain(os.EX_TEMPFAIL, f"another run is at work: {error}")
    except syncpool.LockLost as error:
        if totals is None:  # or else it was lost only after the commit
            return complain(1, str(error))
    except syncpool.CommitOutcomeUnknown as error:
        return complain(2, str(error))
    except (psycopg.Error, ValueError) as error:
        return complain(1, str(error))
    print(f"updated {totals} daily totals")
    return 0


if __name__ == "__main__":
    sys.exit(main())
