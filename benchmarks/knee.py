"""The curve of `syncpool knee`, beside pgbench's for the same query."""

from __future__ import annotations

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.table import Table

from syncpool.cli.knee import NEAR, levels
from syncpool.cli.script import BUILT_IN
from testbed import Server
from testbed.programs import postgres_dir, program

from .timing import Sample

#: Runs per second and p99 in ms, for each number of connections.
Curve = dict[int, tuple[float, float]]


def against_pgbench(
    server: Server, rounds: int, most: int = 16, seconds: int = 1, sql: str = BUILT_IN
) -> Table:
    """Each tool gets `seconds` for each step, and they take turns to go first."""
    ours: list[Curve] = []
    theirs: list[Curve] = []
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "load.sql")
        script.write_text(sql)
        for turn in range(rounds):
            for curves, tool in [(ours, _knee), (theirs, _pgbench)][:: -1 if turn % 2 else 1]:
                curves.append(tool(server, script, most, seconds))
    table = Table("Connections", "knee, per second", "pgbench", "knee ÷ pgbench", "knee, p99 ms", "pgbench")
    table.title = "The curve of syncpool knee, and pgbench's"
    for size in levels(most):
        our_rate, our_p99, their_rate, their_p99 = (
            Sample([curve[size][figure] for curve in curves])
            for curves in (ours, theirs)
            for figure in (0, 1)
        )
        ratio = our_rate.over(their_rate).show(2)
        table.add_row(
            str(size), our_rate.show(), their_rate.show(), ratio, our_p99.show(1), their_p99.show(1)
        )
    knees = [Sample([_knee_of(curve) for curve in curves]).show() for curves in (ours, theirs)]
    table.caption = f"The knee is at {knees[0]} connections, and by pgbench at {knees[1]}"
    return table


def _knee_of(curve: Curve) -> int:
    peak = max(rate for rate, _ in curve.values())
    return min(size for size, (rate, _) in curve.items() if rate >= NEAR * peak)


def _knee(server: Server, script: Path, most: int, seconds: int) -> Curve:
    options = [f"--file={script}", f"--max-connections={most}", f"--seconds={seconds * len(levels(most))}"]
    report = json.loads(_run(server, sys.executable, "-m", "syncpool", "knee", "--json", *options))
    return {point["connections"]: (point["per_second"], point["p99_ms"]) for point in report["points"]}


def _pgbench(server: Server, script: Path, most: int, seconds: int) -> Curve:
    folder = postgres_dir()
    pgbench = str(folder / "pgbench") if folder else program("pgbench", "postgresql")
    curve = {}
    for size in levels(most):
        options = [f"--file={script}", f"--client={size}", f"--time={seconds}", "--no-vacuum"]
        printed = _run(server, pgbench, *options, "--log", f"--log-prefix={script.parent}/log")
        (log,) = script.parent.glob("log.*")
        micros = sorted(int(line.split()[2]) for line in log.read_text().splitlines())
        log.unlink()
        rate = float(printed.partition("tps = ")[2].split()[0])
        curve[size] = rate, micros[math.ceil(0.99 * len(micros)) - 1] / 1000
    return curve


def _run(server: Server, *command: str) -> str:
    environment = {**os.environ, "PGPASSWORD": server.password, "LC_ALL": "C"}
    arguments = [*command, server.conninfo(password=None)]
    return subprocess.run(arguments, env=environment, capture_output=True, text=True, check=True).stdout
