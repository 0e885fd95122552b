"""Real scrapes of a real gunicorn."""

import http.client
import json
import os
import signal
from collections import Counter
from contextlib import closing, suppress

import psycopg
import pytest

from tests.testbed.gunicorn import Gunicorn

from ..helpers import AS_UWSGI_MASTER, backends, in_thread, run_python, until
from .helpers import parse

pytestmark = pytest.mark.slow

APP = "tests.telemetry.app:app"


def get(web, path):
    with closing(http.client.HTTPConnection("127.0.0.1", web.port, timeout=60)) as client:
        client.request("GET", path, headers={"Connection": "close"})
        response = client.getresponse()
        body = response.read().decode()
    assert response.status == 200, body
    return body


def shows(web, path="/metrics", **expected):
    def scrape():
        found = parse(get(web, path))
        seen.update({name: found.get((f"syncpool_{name}", "shop")) for name in expected})
        return seen == expected

    seen = {}
    with suppress(AssertionError):
        until(scrape)
    assert seen == expected


def work_until(web, served, workers):
    def burst():
        served.update(int(answer()) for answer in [in_thread(get, web, "/work") for _ in range(6)])
        return len(served) >= workers

    until(burst)


@pytest.fixture
def env(server, tmp_path):
    return {"DATABASE_URL": server.conninfo(), "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}


@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        ([], "/metrics"),
        (["--preload"], "/usual"),
        (["--preload", "--worker-class=gevent"], "/metrics"),
    ],
    ids=["sync", "preload", "gevent"],
)
def test_totals_cover_all_workers_and_outlive_a_killed_one(env, arguments, path):
    with Gunicorn(APP, "--workers=3", *arguments, env=env) as web:
        served = Counter()

        def counts():
            names = ("checkouts_total", "wait_seconds_count", "checkout_duration_seconds_count")
            return dict.fromkeys(names, served.total())

        work_until(web, served, 3)
        shows(web, path, open_connections=3, max_connections=3, **counts())
        os.kill(next(iter(served)), signal.SIGKILL)
        shows(web, path, open_connections=2, max_connections=2, **counts())
        work_until(web, served, 4)
        shows(web, path, open_connections=3, max_connections=3, **counts())
        web.reload()  # a worker that ends in good order loses nothing
        shows(web, path, max_connections=None, **counts())
    assert "Traceback" not in web.log()


def test_a_worker_killed_while_full_stops_looking_full(env, server):
    with Gunicorn(APP, "--threads=4", env=env) as web, psycopg.connect(server.conninfo()) as gate:
        gate.execute("select pg_advisory_xact_lock(1)")
        callers = [in_thread(get, web, "/gate") for _ in range(3)]
        shows(web, "/usual", saturated=1, waiting_callers=2, checkouts_total=1)
        until(lambda: backends(server, "wait_event = 'advisory'"))
        ((pid,),) = server.sql("select application_name from pg_stat_activity where wait_event = 'advisory'")
        os.kill(int(pid), signal.SIGKILL)
        for caller in callers:
            with pytest.raises(ConnectionError):
                caller()
        shows(web, "/usual", saturated=None, waiting_callers=None, checkouts_total=1)


def test_what_the_master_did_before_the_fork_counts_once(env):
    with Gunicorn(APP, "--workers=2", "--preload", env=env | {"QUERY_AT_IMPORT": "1"}) as web:
        served = Counter()
        work_until(web, served, 2)
        total = served.total() + 1
        shows(web, open_connections=3, checkouts_total=total, checkout_duration_seconds_count=total)


def test_each_worker_is_its_own_opentelemetry_instance(server):
    env = {"DATABASE_URL": server.conninfo(), "QUERY_AT_IMPORT": "1"}
    with Gunicorn(APP, "--workers=2", "--preload", env=env) as web:
        served, reports = Counter(), {}

        def heard_from_both():
            for answer in [in_thread(get, web, "/otel") for _ in range(4)]:
                report = json.loads(answer())
                reports[report["pid"]] = report
            return len(reports) == 2

        work_until(web, served, 2)
        until(heard_from_both)
    for name in ("checkouts", "returns"):
        assert {pid: report[name] for pid, report in reports.items()} == served
    assert len({report["instance"] for report in reports.values()}) == 2
    assert "PROMETHEUS_MULTIPROC_DIR is not set" in web.log()


def test_a_registry_that_reads_the_folder_shows_each_series_once(env):
    program = """
        import os, prometheus_client as client, syncpool, syncpool.prometheus
        from prometheus_client.multiprocess import MultiProcessCollector
        pool = syncpool.ConnectionPool(os.environ["DATABASE_URL"], name="shop")
        registry = client.CollectorRegistry()
        syncpool.prometheus.export(pool)
        syncpool.prometheus.export(pool, registry=registry)
        MultiProcessCollector(registry)
        pool.query("select 1")
        print(client.generate_latest(registry).decode())
    """
    assert parse(run_python(program, **env))["syncpool_wait_seconds_count", "shop"] == 1


def test_uwsgis_first_process_starts_its_thread_only_as_a_worker(env):
    program = f"""
        {AS_UWSGI_MASTER}
        import threading, syncpool, syncpool.prometheus
        pool = syncpool.ConnectionPool(os.environ["DATABASE_URL"], name="shop")
        syncpool.prometheus.export(pool)
        print(pool.query("select 1"), threading.active_count())
        sys.modules["uwsgi"].worker_id = lambda: 1
        pool.query("select 1")
        print("syncpool-prometheus" in [thread.name for thread in threading.enumerate()])
    """
    assert run_python(program, **env) == "[(1,)] 1\nTrue\n"


def test_a_worker_that_could_not_start_its_thread_tries_again(env):
    program = """
        import os, threading, prometheus_client as client, syncpool, syncpool.prometheus
        from prometheus_client.multiprocess import MultiProcessCollector
        from tests.helpers import until
        start = threading.Thread.start
        def refuse(thread):
            if thread.name == "syncpool-prometheus":
                raise RuntimeError("can't start new thread")
            start(thread)
        pool = syncpool.ConnectionPool(os.environ["DATABASE_URL"], name="shop")
        syncpool.prometheus.export(pool)
        threading.Thread.start = refuse
        pool.query("select 1")
        threading.Thread.start = start
        registry = client.CollectorRegistry()
        MultiProcessCollector(registry)
        def is_shown():
            for _ in range(50):
                pool.putconn(pool.getconn())
            return registry.get_sample_value("syncpool_checkouts_total", {"pool": "shop"})
        until(is_shown)
    """
    run_python(program, **env)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [("/missing", "", "not a folder"), ("", "/", "too late")],
)
def test_a_folder_that_cannot_work_is_refused(tmp_path, before, after, words):
    program = """
        import os, sys
        def choose(ending):
            if ending:
                os.environ["PROMETHEUS_MULTIPROC_DIR"] = sys.argv[1] + ending
        choose(sys.argv[2])
        import syncpool.prometheus
        choose(sys.argv[3])
        try:
            syncpool.prometheus.export(syncpool.ConnectionPool())
        except RuntimeError as error:
            print(error)
    """
    assert words in run_python(program, tmp_path, before, after)
