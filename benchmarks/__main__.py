"""Measure syncpool beside other pools, and print the tables of benchmarks/README.rst."""

from __future__ import annotations

import argparse
import logging
import pkgutil
import sys
import sysconfig
import time
from contextlib import ExitStack

from tests.testbed import new_server

from . import results
from .bench import Bench
from .evidence import TABLES

#: The function behind each part. It is imported on use, so a part runs without the others' packages.
PARTS = {
    "link": "speed:link",
    "flask": "web:flask",
    "django": "web:django",
    "django-atomic": "web:django_atomic",
    "flask-five": "web:flask_five",
    "django-five": "web:django_five",
    "django-atomic-five": "web:django_atomic_five",
    "flask-production": "web:flask_production",
    "django-production": "web:django_production",
    "orm": "orm:transaction",
    "settings": "speed:settings",
    "transaction": "speed:transaction",
    "queue": "speed:queue",
    "free-threaded": "speed:free_threaded",
    "one-thread": "speed:one_thread",
    "mixed": "speed:mixed",
    "empty": "speed:empty",
    "replica": "speed:replica",
    "trips": "speed:trips",
    "cpu": "cpu:shares",
    "instructions": "instructions:per_request",
    "exporters": "exporters:overhead",
    "scale": "scale:ten_times_larger",
    "tenants": "tenants:many_pools",
    "script": "scale:script",
    "memory": "memory:over_many_loans",
    "knee": "knee:against_pgbench",
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only", action="append", choices=PARTS, metavar="PART", help=f"may be repeated: {', '.join(PARTS)}"
    )
    parser.add_argument("--effort", type=float, default=1.0, help="multiplies the number of rounds")
    parser.add_argument("--record", action="store_true", help="save the results for docs/evidence.rst")
    args = parser.parse_args()
    if not 0 < args.effort < float("inf"):
        parser.error(f"--effort must be a number above 0, not {args.effort}")
    return args


def main() -> None:
    args = _arguments()
    logging.disable(logging.WARNING)
    free_threaded = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    parts = args.only or [part for part in PARTS if (part == "free-threaded") == free_threaded]
    data = {}
    with ExitStack() as stack:
        server = stack.enter_context(new_server())
        bench = Bench(stack, server, args.effort)
        postgres = server.sql("show server_version")[0][0]
        print("; ".join(f"{name} {value}" for name, value in results.machine(postgres).items()))
        for part in parts:
            started = time.monotonic()
            data[part] = pkgutil.resolve_name(f"benchmarks.{PARTS[part]}")(bench)
            if args.record:
                results.save(part, data[part], postgres)
            print(f"measured {part} in {time.monotonic() - started:.0f} s", file=sys.stderr)
    for name, table in TABLES.items():
        if text := table(data):
            print(f"\n{name}\n{text}")


if __name__ == "__main__":
    main()
