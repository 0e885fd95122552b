"""Requests per second and p99 of one-query Flask and Django views, under gunicorn and wrk."""

from __future__ import annotations

import http.client
import json
import re
import subprocess
from contextlib import ExitStack, closing

from rich.table import Table

from testbed import Server
from testbed.gunicorn import Gunicorn
from testbed.programs import program

from .timing import Sample, turns

APPS = {"Flask": "benchmarks.apps.flask_app:app", "Django": "benchmarks.apps.django_app:app"}
SOURCES = ("syncpool", "syncpool, no reset", "psycopg_pool", "psycopg_pool, safe", "no pool")
#: Processes, and the threads in each. A pool has one connection for each thread.
WORKERS = {"sync": (2, 1), "gthread": (1, 4)}
CLIENTS = 8
PATH = "/items/7"
_MILLISECONDS = {"us": 0.001, "ms": 1.0, "s": 1000.0}


def requests(server: Server, rounds: int, seconds: int = 1) -> Table:
    """Takes about 20 * (`rounds` + 1) * `seconds`. wrk counts in whole seconds."""
    table = Table("App", "Workers", "Connections", "Per second", "p99, ms", "syncpool ÷ this")
    table.title = f"One-query view under gunicorn: {CLIENTS} clients"
    server.sql("create table bench_items (id int primary key, name text not null)")
    try:
        server.sql("insert into bench_items select n, 'item ' || n from generate_series(1, 1000) n")
        server.sql("analyze bench_items")
        for framework, app in APPS.items():
            for worker in WORKERS:
                rates, tails = _race(server, app, worker, rounds, seconds)
                for source, rate, tail in zip(SOURCES, rates, tails, strict=True):
                    ratio = "" if rate is rates[0] else rates[0].over(rate).show(2)
                    table.add_row(framework, worker, source, rate.show(), tail.show(1), ratio)
                table.add_section()
    finally:
        server.sql("drop table bench_items")
    return table


def _race(
    server: Server, app: str, worker: str, rounds: int, seconds: int
) -> tuple[list[Sample], list[Sample]]:
    """All stay up and take turns, so that a slow spell of the machine hits each of them."""
    processes, threads = WORKERS[worker]
    arguments = (f"--worker-class={worker}", f"--workers={processes}", f"--threads={threads}")
    env = {"BENCH_URL": server.conninfo(), "BENCH_SIZE": str(threads)}
    rates, tails = [Sample([]) for _ in SOURCES], [Sample([]) for _ in SOURCES]
    with ExitStack() as stack:
        webs = [
            stack.enter_context(Gunicorn(app, *arguments, env={**env, "BENCH_SOURCE": s})) for s in SOURCES
        ]
        for web in webs:
            _check_answer(web)
            _load(web, seconds)  # opens connections and prepares statements
        for index in turns(len(webs), rounds):
            rate, tail = _load(webs[index], seconds)
            rates[index].values.append(rate)
            tails[index].values.append(tail)
    return rates, tails


def _check_answer(web: Gunicorn) -> None:
    with closing(http.client.HTTPConnection("127.0.0.1", web.port, timeout=60)) as client:
        client.request("GET", PATH)
        response = client.getresponse()
        if response.status != 200 or json.load(response) != {"name": "item 7"}:
            raise RuntimeError(f"the view gave a wrong answer, with status {response.status}:\n{web.log()}")


def _load(web: Gunicorn, seconds: int) -> tuple[float, float]:
    """Requests per second, and p99 in milliseconds."""
    options = [
        "--threads=1",
        f"--connections={CLIENTS}",
        f"--duration={seconds}s",
        "--timeout=30s",
        "--latency",
    ]
    report = subprocess.check_output([program("wrk", "wrk"), *options, web.url + PATH], text=True)
    _check_answer(web)  # also waits for the requests that wrk left in the queue
    rate = re.search(r"Requests/sec:\s+([\d.]+)", report)
    tail = re.search(r"99%\s+([\d.]+)(us|ms|s)", report)
    if not (rate and tail) or "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"some requests failed:\n{report}\n{web.log()}")
    return float(rate[1]), float(tail[1]) * _MILLISECONDS[tail[2]]
