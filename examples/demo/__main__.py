"""Drive a pool against throwaway PostgreSQL servers, through a restart, an overload and a failover."""

from __future__ import annotations

import argparse
import logging
import os
import sys

import psycopg
from rich.console import Console

from syncpool.errors import one_line
from tests.testbed.pair import Pair
from tests.testbed.programs import HAS_LOCAL_SERVERS, Unavailable
from tests.testbed.provision import new_server

from . import acts
from .overload import overload


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    parser.add_argument(
        "url",
        nargs="?",
        default=os.environ.get("SYNCPOOL_DEMO_URL"),
        help="use this server instead, only to read (default: $SYNCPOOL_DEMO_URL)",
    )
    args, extra = parser.parse_known_args()
    if extra:  # argparse would quote them, and they may be the rest of a password
        return _fail("the only argument is a URL: put it in quotes")
    logging.getLogger("syncpool").addHandler(logging.NullHandler())  # the timeline says what the pool did
    console = Console(markup=False, highlight=False, emoji=False)
    try:
        if args.url:
            passed = acts.read_only(console, args.url)
        else:
            console.print("Starting a throwaway PostgreSQL server...", style="dim")
            with new_server() as server:
                passed = acts.restart(console, server)
                passed &= overload(console, server)
            if HAS_LOCAL_SERVERS:
                console.print("Starting a primary and its standby...", style="dim")
                with Pair(synchronous=True) as pair:
                    passed &= acts.failover(console, pair)
            else:
                console.print("The failover is left out: its servers need Linux, macOS or WSL.")
    except (acts.BadURL, Unavailable, psycopg.Error) as error:
        return _fail(one_line(error))
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    return 0 if passed else 1


def _fail(message: str, status: int = 1) -> int:
    print(f"demo: {message}", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
