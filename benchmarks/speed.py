"""Throughput and round trips, beside the peers."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from rich.bar import Bar
from rich.table import Table

from syncpool import ConnectionPool, Router
from testbed import Pair, Relay, Server

from .contenders import ACCOUNTS, contenders, held
from .timing import Work, interleaved

Row = tuple[str, str, Work]
TITLES = {
    "empty": "Empty checkout and return",
    "transaction": "One-query transaction",
    "mixed": "Four reads to one write",
}


def throughput(server: Server, work: str, threads: int, size: int, rounds: int, seconds: float) -> Table:
    server.sql(
        "drop table if exists accounts; create table accounts (id int primary key, balance int);"
        f"insert into accounts select n, 0 from generate_series(0, {ACCOUNTS}) n"
    )
    with contenders(server.conninfo(), size) as pools, ExitStack() as stack:
        if work != "empty" and threads <= size:
            pools.append(held(stack, server.conninfo(), size))
        rows: list[Row] = [(pool.name, pool.kind, getattr(pool, work)) for pool in pools]
        if work == "transaction" and pools[0].query:
            rows.append(("syncpool query()", "default", pools[0].query))
        return compare(
            f"{TITLES[work]}: {threads} thread(s), {size} connections", rows, threads, rounds, seconds
        )


def over_a_slow_link(server: Server, rounds: int, seconds: float) -> Table:
    with Relay((server.host, server.port), delay=0.001) as relay:
        with contenders(server.conninfo(port=relay.port), 1) as pools:
            assert pools[0].query is not None
            rows: list[Row] = [("syncpool query()", "default", pools[0].query)]
            rows += [(pool.name, pool.kind, pool.transaction) for pool in pools]
            return compare("query() beside transactions, with 1 ms of delay", rows, 1, rounds, seconds)


def replica_checkout(rounds: int, seconds: float) -> Table:
    def lend(block: Callable[[], AbstractContextManager[object]]) -> None:
        with block():
            pass

    with Pair() as pair, ConnectionPool(pair.standby.conninfo()) as pool:
        with Router(pair.primary.conninfo(), [pair.standby.conninfo()] * 2) as router:
            rows: list[Row] = [
                ("connection()", "default", lambda: lend(pool.connection)),
                ("replica()", "default", lambda: lend(router.replica)),
                ("primary()", "default", lambda: lend(router.primary)),
            ]
            table = compare("Empty checkout and return, with two replicas", rows, 1, rounds, seconds)
            assert not any(router.metrics().fallbacks.values())
            return table


def compare(title: str, rows: list[Row], threads: int, rounds: int, seconds: float) -> Table:
    table = Table("Pool", "Checks", "Per second", "First row ÷ this", "", title=title)
    samples = interleaved([row[2] for row in rows], threads, rounds, seconds)
    fastest = max(sample.median for sample in samples)
    for (name, kind, _), sample in zip(rows, samples, strict=True):
        ratio = "" if sample is samples[0] else samples[0].over(sample).show(2)
        bar = Bar(fastest, 0, sample.median, width=24)
        table.add_row(name, kind, sample.show(), ratio, bar)
    return table


def round_trips(server: Server) -> Table:
    table = Table("Pool", "Checks", "Transaction", "query()", title="Round trips on the wire")
    with Relay((server.host, server.port), delay=0.005) as relay:

        def count(work: Work | None, calls: int = 20) -> str:
            if work is None:
                return ""
            for _ in range(10):  # past the point where psycopg prepares the statement
                work()
            time.sleep(0.1)  # psycopg_pool resets on a worker thread
            before = relay.round_trips
            for _ in range(calls):
                work()
            time.sleep(0.1)
            return f"{(relay.round_trips - before) / calls:g}"

        with contenders(server.conninfo(port=relay.port), 1) as pools:
            for pool in pools:
                table.add_row(pool.name, pool.kind, count(pool.transaction), count(pool.query))
    return table
