"""Throughput and round trips, beside the peers."""

from __future__ import annotations

import time

from rich.table import Table

from testbed import Relay, Server

from .contenders import contenders
from .timing import Work, interleaved


def throughput(server: Server, work: str, threads: int, size: int, rounds: int, seconds: float) -> Table:
    titles = {"empty": "Empty checkout and return", "transaction": "One-query transaction"}
    table = Table("Pool", "Checks", "Per second", "syncpool ÷ this")
    table.title = f"{titles[work]}: {threads} thread(s), {size} connections"
    with contenders(server.conninfo(), size) as pools:
        rows: list[tuple[str, str, Work]] = [(pool.name, pool.kind, getattr(pool, work)) for pool in pools]
        if work == "transaction" and pools[0].query:
            rows.append(("syncpool query()", "ours", pools[0].query))
        samples = interleaved([row[2] for row in rows], threads, rounds, seconds)
    for (name, kind, _), sample in zip(rows, samples, strict=True):
        ratio = "" if sample is samples[0] else samples[0].over(sample).show(2)
        table.add_row(name, "default" if kind == "ours" else kind, sample.show(), ratio)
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
                kind = "default" if pool.kind == "ours" else pool.kind
                table.add_row(pool.name, kind, count(pool.transaction), count(pool.query))
    return table
