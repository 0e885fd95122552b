"""Count the client's instructions for one request, or profile it.

valgrind does the counting, since many virtual machines hide the processor's own counters.
"""

from __future__ import annotations

import argparse
import os
import pstats
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tests.testbed import new_server
from tests.testbed.programs import program

from .bench import Bench, Figures
from .web import BARE, BY_HAND, WORKS, environment

RECORDED = ("flask", "django", "django-atomic", "orm")
#: The requests in the two runs. What both runs spend on starting and stopping cancels out.
SHORT, LONG = 0, 400
PROFILED = 2000
_REPEAT = [sys.executable, "-m", "benchmarks.apps.repeat"]


def _peer(work: str) -> str:
    if work == "orm":
        return "QueuePool, pre-ping"
    return BY_HAND if work.endswith("production") else BARE


def _environment(bench: Bench, work: str, source: str) -> dict[str, str]:
    python = {"PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": ""}
    return {**os.environ, **python, **environment(bench, work, source, bench.server.conninfo())}


def _count(bench: Bench, work: str, source: str) -> int:
    """Return the instructions for one request, in all the threads of the process but not in the kernel."""
    env = _environment(bench, work, source)
    valgrind = [program("valgrind", "valgrind"), "--tool=cachegrind", "--cache-sim=no"]

    def total(requests: int) -> int:
        with tempfile.TemporaryDirectory() as folder:
            files = [f"--cachegrind-out-file={folder}/counts", f"--log-file={folder}/log"]
            subprocess.run([*valgrind, *files, *_REPEAT, str(requests)], env=env, check=True)
            return int(Path(folder, "counts").read_text().rpartition("summary:")[2])

    subprocess.run([*_REPEAT, "0"], env=env, check=True)  # so that neither run has modules to compile
    with ThreadPoolExecutor() as executor:
        short, long = executor.map(total, (SHORT, LONG))
    return round((long - short) / (LONG - SHORT))


def per_request(bench: Bench) -> Figures:
    return {
        work: {source: _count(bench, work, source) for source in ("syncpool", _peer(work))}
        for work in RECORDED
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.instructions", description=__doc__)
    parser.add_argument("work", nargs="+", choices=[*WORKS, "orm"])
    parser.add_argument("--peer", action="store_true", help="measure the peer, and not syncpool")
    parser.add_argument(
        "--profile",
        nargs="?",
        const="time",
        choices=[key.value for key in pstats.SortKey],
        help=f"run {PROFILED} requests under cProfile, and list the functions in this order",
    )
    args = parser.parse_args()
    with ExitStack() as stack:
        bench = Bench(stack, stack.enter_context(new_server()), effort=1)
        for work in args.work:
            source = _peer(work) if args.peer else "syncpool"
            if args.profile:
                env = _environment(bench, work, source)
                subprocess.run([*_REPEAT, str(PROFILED), args.profile], env=env, check=True)
            else:
                print(f"{work} on {source}: {_count(bench, work, source):,} instructions", flush=True)


if __name__ == "__main__":
    main()
