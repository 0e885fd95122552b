"""What each part of the benchmarks is given."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from tests.testbed import Server

from .link import Link, calibrated
from .results import LOOPBACK, NETWORK
from .timing import Pace, Samples, rounded

#: What a part returns, in the types of JSON.
Figures = dict[str, Any]
ITEMS = 10_000


class Bench:
    """A server that holds the table ``items``, and a slow link to it that starts when first used."""

    def __init__(self, stack: ExitStack, server: Server, effort: float) -> None:
        self.server = server
        self._stack = stack
        self._effort = effort
        server.sql(
            "create table items (id int primary key, name text not null, stock int not null);"
            f"insert into items select n, 'item ' || n, 0 from generate_series(0, {ITEMS}) n; analyze items"
        )

    @cached_property
    def link(self) -> Link:
        return self._stack.enter_context(calibrated(self.server))

    @cached_property
    def tenant_role(self) -> str:
        """A role that sees the items only while ``app.tenant`` is ``acme``. It has the server's password."""
        self.server.sql(
            f"create role shop login password '{self.server.password}'; grant select on items to shop;"
            "alter table items enable row level security;"
            "create policy own_rows on items using (current_setting('app.tenant', true) = 'acme')"
        )
        return "shop"

    def scaled(self, count: int) -> int:
        """Multiply a number of repeats by the run's effort."""
        return max(1, round(count * self._effort))

    def pace(self, batches: int, rounds: int, seconds: float) -> Pace:
        return Pace(self.scaled(batches), rounds, seconds)

    def on_both_links(self, race: Callable[[str], Samples]) -> Figures:
        """Call `race` with the conninfo of each link."""
        return {
            "added_ms": rounded(1000 * self.link.added()),
            NETWORK: race(self.link.conninfo),
            LOOPBACK: race(self.server.conninfo()),
        }
