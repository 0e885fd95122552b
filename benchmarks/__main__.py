"""Measure syncpool beside other pools. Each figure is a median over rounds, with its range."""

from __future__ import annotations

import argparse
import logging
import os
import platform
from importlib.metadata import version

from rich.console import Console

from testbed import new_server

from . import memory, speed

PARTS = ("empty", "transaction", "trips", "memory")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="run just this part; may be repeated")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument(
        "--seconds", type=float, default=0.15, help="the length of one pool's turn in a round"
    )
    args = parser.parse_args()
    parts = args.only or PARTS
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
        if "empty" in parts:
            console.print(speed.throughput(server, "empty", 1, 4, args.rounds, args.seconds))
        if "transaction" in parts:
            for threads in (1, 4, 32):
                console.print(speed.throughput(server, "transaction", threads, 4, args.rounds, args.seconds))
        if "trips" in parts:
            console.print(speed.round_trips(server))
        if "memory" in parts:
            console.print(memory.over_many_loans(server, 1_000_000))


if __name__ == "__main__":
    main()
