"""A table with a row for each request, and an audit of it against what the clients were told."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import psycopg

from tests.testbed.server import Server

from .workload import Outcome, Request


@dataclass(frozen=True)
class Audit:
    acknowledged: int
    #: Acknowledged, and not in the table.
    missing: int
    duplicated: int
    #: In the table, though the client was told that the write had failed, or no client made it.
    unexpected: int
    unknown: int
    unknown_committed: int

    @property
    def passed(self) -> bool:
        return self.acknowledged > 0 and not (self.missing or self.duplicated or self.unexpected)


def create(server: Server) -> None:
    server.sql("create table ledger (request bigint not null)")  # no key, which would hide a double write


def write(conn: psycopg.Connection[Any], number: int) -> None:
    conn.execute("insert into ledger select %s from pg_sleep(0.005)", [number])


def read(server: Server) -> list[int]:
    return [number for (number,) in server.sql("select request from ledger")]


def audit(requests: Sequence[Request], rows: Iterable[int]) -> Audit:
    stored = Counter(rows)
    acknowledged = {request.number for request in requests if request.outcome is Outcome.OK}
    unknown = {request.number for request in requests if request.outcome is Outcome.UNKNOWN}
    return Audit(
        acknowledged=len(acknowledged),
        missing=len(acknowledged - stored.keys()),
        duplicated=sum(copies > 1 for copies in stored.values()),
        unexpected=len(stored.keys() - acknowledged - unknown),
        unknown=len(unknown),
        unknown_committed=len(unknown & stored.keys()),
    )
