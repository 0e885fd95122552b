"""Asks a server which transactions it has seen commit, for where the WAL functions are withheld."""

from __future__ import annotations

from typing import NamedTuple

from psycopg.pq.abc import PGresult

from .._session import protocol

#: The most transaction ids whose status one question looks up.
MAX_LOOKUPS = 1000

# A standby's snapshot lists no running transaction, even where there are some, so each id is looked up.
# age() gives the distance to the next id without using one up.
QUESTION = (
    b"""select high, high + pg_catalog.age(pg_catalog.xid(pg_catalog.pg_snapshot_xmax(taken))), is_near,
pg_catalog.array_to_string(case when is_near
    then array(select id::text from pg_catalog.generate_series(low, high - 1) id
               where pg_catalog.pg_xact_status(id::text::xid8) is distinct from 'committed')
    else array(select pg_catalog.pg_snapshot_xip(taken)::text) end, ' ')
from pg_catalog.pg_current_snapshot() taken,
lateral (select pg_catalog.pg_snapshot_xmin(taken)::text::int8,
                pg_catalog.pg_snapshot_xmax(taken)::text::int8) bounds (low, high),
lateral (select high - low <= %d) span (is_near)"""
    % MAX_LOOKUPS
)


class Snapshot(NamedTuple):
    """A server's progress, in transaction ids. These have 64 bits, so they don't wrap."""

    #: One more than the highest id that has ended. Lower ones may still be running.
    xmax: int
    #: On a primary, the first id that has not been given out.
    next_xid: int
    #: Ids below `xmax` that have not committed, from the oldest that is running.
    uncommitted: tuple[int, ...]
    #: Whether `uncommitted` has them all.
    is_complete: bool


def read(answer: PGresult) -> Snapshot:
    """Return the snapshot in the answer to `QUESTION`."""
    xmax, next_xid, is_near, uncommitted = protocol.first_row(answer)
    return Snapshot(int(xmax), int(next_xid), tuple(map(int, uncommitted.split())), is_near == "t")
