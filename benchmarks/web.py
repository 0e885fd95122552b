"""Throughput and latency of Flask and Django views, under gunicorn."""

from __future__ import annotations

import http.client
import json
import math
import re
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial

from psycopg.conninfo import make_conninfo

from tests.testbed.arrivals import offering, percentile, poisson
from tests.testbed.gunicorn import Gunicorn
from tests.testbed.programs import program

from .bench import Bench, Figures
from .timing import race, rounded, shuffled

BARE, SAFE, BY_HAND = "psycopg_pool, bare", "psycopg_pool, safe", "psycopg_pool, by hand"
SOURCES = ("syncpool", "syncpool, reset off", BARE, SAFE)
VIEWS = ("flask", "django", "django-atomic")
WORKS = (*VIEWS, *(f"{view}-five" for view in VIEWS), "flask-production", "django-production")
WORKERS = 2
CLIENTS = 8
PATH = "/items/7"
#: Latency is measured at this share of the bare peer's capacity, in turns of this many seconds.
LOAD, TURN = 0.7, 1.5


def flask(bench: Bench) -> Figures:
    return _requests(bench, "flask")


def django(bench: Bench) -> Figures:
    return _requests(bench, "django")


def django_atomic(bench: Bench) -> Figures:
    return _requests(bench, "django-atomic")


def flask_five(bench: Bench) -> Figures:
    return _five_queries(bench, "flask-five")


def django_five(bench: Bench) -> Figures:
    return _five_queries(bench, "django-five")


def django_atomic_five(bench: Bench) -> Figures:
    return _five_queries(bench, "django-atomic-five")


def flask_production(bench: Bench) -> Figures:
    return _requests(bench, "flask-production", ("syncpool", BY_HAND), batches=2)


def django_production(bench: Bench) -> Figures:
    return _requests(bench, "django-production", ("syncpool", BY_HAND), batches=2)


def environment(bench: Bench, work: str, source: str, conninfo: str) -> dict[str, str]:
    """Return the variables that apps/choice.py reads."""
    if work.endswith("production"):
        conninfo = make_conninfo(conninfo, user=bench.tenant_role)
    return {"BENCH_URL": conninfo, "BENCH_WORK": work, "BENCH_SOURCE": source}


def _servers(
    bench: Bench, work: str, sources: Sequence[str], conninfo: str, stack: ExitStack
) -> dict[str, Gunicorn]:
    app = f"benchmarks.apps.{work.partition('-')[0]}_app:app"
    webs = {}
    for source in sources:
        web = Gunicorn(app, f"--workers={WORKERS}", env=environment(bench, work, source, conninfo))
        webs[source] = stack.enter_context(web)
    for web in webs.values():
        _await_workers(web)
    return webs


def _requests(bench: Bench, work: str, sources: Sequence[str] = SOURCES, batches: int = 3) -> Figures:
    servers, pace = partial(_servers, bench, work, sources), bench.pace(batches, 4, 0.25)
    return bench.on_both_links(lambda conninfo: race(partial(servers, conninfo), _load, pace))


def _five_queries(bench: Bench, work: str) -> Figures:
    sources = ("syncpool", BARE, SAFE)
    return {**_requests(bench, work, sources, batches=2), "latency": _latency(bench, work, sources)}


def _latency(bench: Bench, work: str, sources: Sequence[str]) -> Figures:
    """Return each round's offered rate, and each source's p50 and p95 in ms, on the slow link."""
    offered = []
    pools: Figures = {source: {"p50": [], "p95": []} for source in sources}
    with ExitStack() as stack:
        webs = _servers(bench, work, sources, bench.link.conninfo, stack)
        for web in webs.values():
            _load(web, 0.25)  # opens connections and prepares statements
        for number in range(bench.scaled(4)):
            # The machine's speed drifts, so each round measures the capacity anew.
            rate = LOAD * _load(webs[BARE], 0.5)
            offered.append(rounded(rate))
            # There is only one sequence of arrivals, so each round takes a later stretch of it.
            start = number * TURN
            times = [due - start for due in poisson(rate, start + TURN) if due >= start]
            for source in shuffled(webs):
                waits = _waits(webs[source], times)
                for percent in (50, 95):
                    pools[source][f"p{percent}"].append(rounded(1000 * percentile(waits, percent)))
    return {"offered": offered, "pools": pools}


def _waits(web: Gunicorn, times: Sequence[float]) -> list[float]:
    """Make a request at each of the times. Return the seconds from when each was due until its answer."""

    def request() -> None:  # http.client would take a larger share of the cores from the servers
        with socket.create_connection(("127.0.0.1", web.port), timeout=30) as client:
            client.sendall(f"GET {PATH} HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n".encode())
            answer = b"".join(iter(partial(client.recv, 4096), b""))
        if b"item 7" not in answer:
            raise RuntimeError(f"the view gave a wrong answer: {answer!r}")

    with offering(request, times) as calls:
        while any(call.ended == math.inf for call in reversed(calls)):
            time.sleep(0.05)
    if error := next((call.error for call in calls if call.error), None):
        raise RuntimeError(f"some requests failed:\n{web.log()}") from error
    return [call.seconds for call in calls]


def _await_workers(web: Gunicorn) -> None:
    """Ask until every worker has answered, so that none is still starting when its turn comes."""
    workers: set[int] = set()
    give_up = time.monotonic() + 60
    while len(workers) < WORKERS:
        if time.monotonic() > give_up:
            raise RuntimeError(f"only {len(workers)} of {WORKERS} workers answered:\n{web.log()}")
        workers.add(_check_answer(web))


def _check_answer(web: Gunicorn) -> int:
    """Make one request, and return the process id of the worker that answered."""
    with closing(http.client.HTTPConnection("127.0.0.1", web.port, timeout=60)) as client:
        client.request("GET", PATH)
        response = client.getresponse()
        answer = json.load(response) if response.status == 200 else {}
    if answer.get("name") != "item 7":
        raise RuntimeError(f"the view gave a wrong answer, with status {response.status}:\n{web.log()}")
    return int(answer["worker"])


def _load(web: Gunicorn, seconds: float) -> float:
    """Measure requests per second. wrk's duration is in whole seconds, so it is interrupted instead."""
    options = ["--threads=1", f"--connections={CLIENTS}", "--duration=60s", "--timeout=30s"]
    command = [program("wrk", "wrk"), *options, web.url + PATH]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
        time.sleep(seconds)
        wrk.send_signal(signal.SIGINT)
        report, _ = wrk.communicate()
    _check_answer(web)  # also waits for the requests that wrk left in the queue
    rate = re.search(r"Requests/sec:\s+([\d.]+)", report)
    if not rate or "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"some requests failed:\n{report}\n{web.log()}")
    return float(rate[1])
