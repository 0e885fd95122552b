"""Measure syncpool beside other pools. Each figure is a median over rounds, with its range."""

from __future__ import annotations

import argparse
import logging
import os
import platform
from collections.abc import Callable, Iterable
from importlib.metadata import version

from rich.console import Console
from rich.table import Table

from testbed import Server, new_server

from . import cpu, exporters, knee, memory, scale, speed, web

#: Each takes the server, the number of rounds and the length of a turn.
PARTS: dict[str, Callable[[Server, int, float], Iterable[Table]]] = {
    "empty": lambda server, *pace: [speed.throughput(server, "empty", 1, 4, *pace)],
    "transaction": lambda server, *pace: (
        speed.throughput(server, "transaction", n, 4, *pace) for n in (1, 4, 32)
    ),
    "cpu": lambda server, *pace: [cpu.shares(server, *pace)],
    "mixed": lambda server, *pace: [speed.throughput(server, "mixed", 4, 4, *pace)],
    "link": lambda server, *pace: [speed.over_a_slow_link(server, *pace)],
    "trips": lambda server, *pace: [speed.round_trips(server)],
    "replica": lambda server, *pace: [speed.replica_checkout(*pace)],
    "scale": lambda server, rounds, seconds: [scale.ten_times_larger(server, min(rounds, 15), seconds)],
    "script": lambda server, rounds, seconds: [scale.script(server, 2 * rounds)],
    "memory": lambda server, *pace: [memory.over_many_loans(server, 1_000_000)],
    # A small difference shows only over many short turns.
    "exporters": lambda server, rounds, seconds: [exporters.overhead(server, rounds * 10, seconds / 8)],
    "web": lambda server, rounds, seconds: [web.requests(server, min(rounds, 11))],
    "knee": lambda server, rounds, seconds: [knee.against_pgbench(server, min(rounds, 7))],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="run just this part; may be repeated")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--seconds", type=float, default=0.1, help="the length of one pool's turn in a round")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    console = Console(width=120)
    with new_server() as server:
        packages = ", ".join(
            f"{name} {version(name)}" for name in ("psycopg", "psycopg_pool", "SQLAlchemy", "DBUtils")
        )
        postgres = server.sql("show server_version")[0][0].split()[0]
        console.print(
            f"{os.cpu_count()} cores, Python {platform.python_version()}, PostgreSQL {postgres}, {packages}"
        )
        for part in args.only or PARTS:
            for table in PARTS[part](server, args.rounds, args.seconds):
                console.print(table)


if __name__ == "__main__":
    main()
