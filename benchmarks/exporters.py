"""What each exporter adds to a one-query request."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from flask import Flask
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from rich.table import Table
from werkzeug.test import create_environ, run_wsgi_app

from syncpool import ConnectionPool, opentelemetry, prometheus
from syncpool.flask import SyncPool
from testbed import Server

from .timing import Sample, Work, interleaved

_SHARED = "PROMETHEUS_MULTIPROC_DIR"
_WORKS = ("Flask request", "Bare transaction")


def overhead(server: Server, rounds: int, seconds: float) -> Table:
    table = Table("Exporter", "Work", "µs without", "µs added", "% added")
    table.title = "What an exporter adds to one query: 1 thread"
    with tempfile.TemporaryDirectory() as folder:
        for name, exporter, extra in (
            ("Prometheus", "prometheus", {}),
            ("Prometheus, multiprocess", "prometheus", {_SHARED: folder}),
            ("OpenTelemetry", "opentelemetry", {}),
        ):
            # Each has a process of its own, since the client picks its mode at import.
            env = {key: value for key, value in os.environ.items() if key != _SHARED}
            output = subprocess.check_output(
                [sys.executable, "-m", "benchmarks.exporters", exporter, str(rounds), str(seconds)],
                env=env | extra | {"DATABASE_URL": server.conninfo()},
                cwd=Path(__file__).parent.parent,
            )
            for work, (plain, exported) in zip(_WORKS, json.loads(output), strict=True):
                pairs = list(zip(plain, exported, strict=True))
                table.add_row(
                    name,
                    work,
                    f"{1e6 / Sample(plain).median:.0f}",
                    f"{Sample([1e6 / slow - 1e6 / fast for fast, slow in pairs]).median:.1f}",
                    Sample([100 * (fast / slow - 1) for fast, slow in pairs]).show(1),
                )
    return table


def _transaction(pool: ConnectionPool[Any]) -> None:
    with pool.connection() as conn:
        conn.execute("select 1").fetchone()


def _application() -> tuple[ConnectionPool[Any], list[Work]]:
    app = Flask(__name__)
    app.config["SYNCPOOL_URL"] = os.environ["DATABASE_URL"]
    db = SyncPool(app)
    app.add_url_rule("/", "one", lambda: str(db.connection.execute("select 1").fetchone()))
    environ = create_environ()

    def request() -> None:
        _, status, _ = run_wsgi_app(app, environ, buffered=True)
        assert status == "200 OK"

    return db.pool, [request, partial(_transaction, db.pool)]


def _measure(exporter: str, rounds: int, seconds: float) -> list[list[list[float]]]:
    (plain_pool, plain), (pool, exported) = _application(), _application()
    with ExitStack() as stack:
        stack.enter_context(plain_pool)
        stack.enter_context(pool)
        if exporter == "prometheus":
            prometheus.export(pool)
        else:
            opentelemetry.export(pool, meter_provider=MeterProvider([InMemoryMetricReader()]))
        return [
            [sample.values for sample in interleaved(pair, 1, rounds, seconds)]
            for pair in zip(plain, exported, strict=True)
        ]


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))))
