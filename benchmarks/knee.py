"""The curve of `syncpool knee`, beside pgbench's for the same query."""

from __future__ import annotations

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from syncpool.cli.knee import levels
from syncpool.cli.script import BUILT_IN
from tests.testbed import Server
from tests.testbed.programs import postgres_dir, program

from .bench import Bench, Figures
from .timing import rounded, shuffled

#: Runs per second and p99 in ms, for each number of connections.
Curve = dict[int, tuple[float, float]]


def against_pgbench(bench: Bench, most: int = 8, seconds: int = 1) -> Figures:
    """Each tool gets `seconds` for each number of connections."""
    tools = {"knee": _knee, "pgbench": _pgbench}
    figures: Figures = {str(size): {name: {"rate": [], "p99": []} for name in tools} for size in levels(most)}
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "load.sql")
        script.write_text(BUILT_IN)
        for _ in range(bench.scaled(2)):
            for name in shuffled(tools):
                for size, (rate, p99) in tools[name](bench.server, script, most, seconds).items():
                    figures[str(size)][name]["rate"].append(rounded(rate))
                    figures[str(size)][name]["p99"].append(rounded(p99))
    return figures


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
