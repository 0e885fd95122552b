"""Requests per second of one-query Flask and Django views, under gunicorn and wrk."""

from __future__ import annotations

import http.client
import json
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial

from psycopg.conninfo import make_conninfo

from testbed.gunicorn import Gunicorn
from testbed.programs import program

from .bench import Bench, Figures
from .timing import race

SOURCES = ("syncpool", "syncpool, reset off", "psycopg_pool, bare", "psycopg_pool, safe")
VIEWS = ("flask", "django", "django-atomic")
WORKS = (*VIEWS, *(f"{view}-five" for view in VIEWS), "flask-production", "django-production")
WORKERS = 2
CLIENTS = 8
PATH = "/items/7"


def flask(bench: Bench) -> Figures:
    return _requests(bench, "flask")


def django(bench: Bench) -> Figures:
    return _requests(bench, "django")


def django_atomic(bench: Bench) -> Figures:
    return _requests(bench, "django-atomic")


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
