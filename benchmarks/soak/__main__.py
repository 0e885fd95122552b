"""Run a ledger in gunicorn workers under seeded random faults, and check that the pool kept its promises."""

from __future__ import annotations

import argparse
import math
import secrets
import sys

from tests.testbed.programs import Unavailable

from .run import soak


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument(
        "--seconds",
        type=float,
        default=1800,
        help="how long to cause faults (default: 1800); every kind happens at least once",
    )
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: a random one")
    parser.add_argument(
        "--pgbouncer", action="store_true", help="put a PgBouncer in transaction mode in front of each server"
    )
    parser.add_argument("--gevent", action="store_true", help="have gevent patch the workers")
    args = parser.parse_args()
    if not 0 <= args.seconds < math.inf:
        parser.error("--seconds must be a finite number, 0 or more")
    if not sys.platform.startswith("linux"):
        parser.error("it needs Linux, to drop packets in a network namespace")
    route = "behind PgBouncer" if args.pgbouncer else "directly"
    route += ", under gevent" * args.gevent
    print(f"Soaking for {args.seconds:g} s {route}, with seed {args.seed}", flush=True)
    passed = False
    try:
        passed = soak(args.seconds, args.seed, args.pgbouncer, args.gevent)
    except Unavailable as error:
        print(f"soak: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("soak: interrupted", file=sys.stderr)
        return 130
    finally:
        again = f"{parser.prog} --seconds {args.seconds:g} --seed {args.seed}"
        again += " --pgbouncer" * args.pgbouncer + " --gevent" * args.gevent
        print(f"Passed, with seed {args.seed}" if passed else f"FAILED, with seed {args.seed}: {again}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
