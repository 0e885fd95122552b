"""Each part of the package at work, with nothing that needs POSIX. `make test-windows` runs all of this."""

import os
import socket
import subprocess
import sys
from contextlib import closing

import flask
import prometheus_client
import psycopg
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import syncpool
from syncpool._runtime.clock import Clock
from syncpool.flask import SyncPool

from .helpers import PATIENCE, ROOT, backends, ids, in_thread, one, run_python, sleeping, until

pytestmark = pytest.mark.windows


def run_module(*arguments, **environment):
    """Return the output of a program that must succeed."""
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_clock_moves_in_steps_far_shorter_than_a_round_trip():
    def step():
        start = Clock.now()
        while (now := Clock.now()) == start:
            pass
        return now - start

    assert min(step() for _ in range(50)) < 1e-4


def test_longest_timeouts_can_be_waited_on(make_pool):
    pool = make_pool(max_size=1, timeout=10**9, open=True)
    with pool.connection():
        waiter = in_thread(pool.query, "select 1")
        until(lambda: pool.metrics().waiting or waiter.done())
    assert waiter() == [(1,)]
    pool.close(10**9)


def test_keepalives_are_on(pool):
    with pool.connection() as conn, socket.socket(fileno=socket.dup(conn.fileno())) as sock:
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


def test_cut_wakes_a_borrower_whose_server_has_frozen(make_pool, relay):
    pool = make_pool(relay.conninfo, min_size=1, open=True)
    frozen = []

    def read():
        with pool.connection() as conn:
            relay.freeze()
            frozen.append(conn.pgconn)
            with pytest.raises(psycopg.OperationalError):
                conn.execute("select 1")
            assert conn.closed
            raise LookupError

    borrower = in_thread(read)
    until(lambda: frozen and frozen[0].transaction_status == psycopg.pq.TransactionStatus.ACTIVE)
    pool.close(0)
    with pytest.raises(LookupError):
        borrower()


def test_commit_that_is_cut_has_an_unknown_outcome(make_pool, relay, table):
    pool = make_pool(relay.conninfo, min_size=1, open=True)
    frozen = []

    def write():
        with pool.connection() as conn:
            conn.execute("insert into t values (1)")
            relay.freeze()
            frozen.append(conn.pgconn)

    borrower = in_thread(write)
    until(lambda: frozen and frozen[0].transaction_status == psycopg.pq.TransactionStatus.ACTIVE)
    pool.close(0)
    with pytest.raises(syncpool.CommitOutcomeUnknown):
        borrower()


def test_cut_cancels_the_query_on_the_server(pool, server):
    borrower = in_thread(pool.query, "select pg_sleep(600)")
    sleeping(server)
    pool.close(0)
    with pytest.raises(syncpool.CommitOutcomeUnknown):
        borrower()
    until(lambda: not backends(server))


def test_application_that_is_frozen_without_package_metadata_runs(server):
    program = """
        import importlib.metadata, sys
        importlib.metadata.Distribution._discover_resolvers = staticmethod(tuple)
        import psycopg, syncpool
        with syncpool.ConnectionPool(sys.argv[1]) as pool:
            print(psycopg.__version__, pool.query("select 1"))
    """
    assert run_python(program, server.conninfo()) == "0.0.0.0 [(1,)]\n"


def test_failover_pool_follows_the_primary(pair):
    with syncpool.FailoverPool(pair.conninfo(), timeout=PATIENCE) as pool:
        pool.run(lambda conn: conn.execute("insert into t values (1)"))
        pair.catch_up()
        pair.primary.stop("immediate")
        pair.promote()
        pool.run(lambda conn: conn.execute("insert into t values (2)"))
        assert pool.metrics().failovers == 1
    assert ids(pair.primary) == [1, 2]


def test_router_reads_a_write_from_the_replica(pair):
    with syncpool.Router(pair.primary.conninfo(), replicas=[pair.standby.conninfo()]) as router:
        with router.primary() as conn:
            conn.execute("insert into t values (1)")
        token = router.position()

        def is_read_from_replica():
            with router.replica(after=token) as conn:
                assert one(conn, "select id from t") == 1
                return one(conn, "select pg_is_in_recovery()")

        until(is_read_from_replica)


def test_flask_commits_a_request_and_rolls_back_one_that_fails(server, table):
    app = flask.Flask(__name__)
    app.config["SYNCPOOL_URL"] = server.conninfo()
    db = SyncPool(app)

    @app.post("/<int:number>")
    def add(number):
        db.connection.execute("insert into t values (%s)", [number])
        return "" if number == 1 else flask.abort(409)

    with closing(db.pool):
        assert [app.test_client().post(f"/{number}").status_code for number in (1, 2)] == [200, 409]
    assert ids(server) == [1]


def test_django_borrows_for_a_transaction_and_returns(server, table):
    program = """
        import sys, django
        from django.conf import settings
        from django.db import connection, transaction
        login = {"NAME": "postgres", "USER": "postgres", "PASSWORD": sys.argv[3]}
        address = {"HOST": sys.argv[1], "PORT": sys.argv[2]}
        settings.configure(DATABASES={"default": {"ENGINE": "syncpool.django", **login, **address}})
        django.setup()
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("insert into t values (1)")
            print(connection.pool.metrics().in_use)
        connection.close()
        print(connection.pool.metrics().in_use)
    """
    assert run_python(program, server.host, server.port, server.password).split() == ["1", "0"]
    assert ids(server) == [1]


def test_both_exporters_count_checkouts(server):
    registry, reader = prometheus_client.CollectorRegistry(), InMemoryMetricReader()
    with syncpool.ConnectionPool(server.conninfo(), name="shop") as pool:
        syncpool.prometheus.export(pool, registry=registry)
        syncpool.opentelemetry.export(pool, meter_provider=MeterProvider([reader], shutdown_on_exit=False))
        pool.query("select 1")
        assert registry.get_sample_value("syncpool_checkouts_total", {"pool": "shop"}) == 1
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    [waits] = [metric for metric in scope.metrics if metric.name == "db.client.connection.wait_time"]
    assert [point.count for point in waits.data.data_points] == [1]


def test_prometheus_drops_the_gauges_of_a_killed_process_and_keeps_its_counts(server, tmp_path):
    worker = """if True:
        import sys, prometheus_client, syncpool
        pool = syncpool.ConnectionPool(sys.argv[1], name="shop", max_size=3)
        syncpool.prometheus.export(pool)
        pool.query("select 1")
        prometheus_client.generate_latest()
        print(flush=True)
        input()
    """
    scraper = """
        import subprocess, sys, prometheus_client, syncpool
        from tests.helpers import until
        syncpool.prometheus.export(syncpool.ConnectionPool(sys.argv[2], name="shop"))
        def read(name):
            return prometheus_client.REGISTRY.get_sample_value(name, {"pool": "shop"}) or 0
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", *sys.argv[1:]], **pipes) as worker:
            worker.stdout.readline()
            print(read("syncpool_max_connections"), read("syncpool_checkouts_total"))
            worker.kill()
        until(lambda: not read("syncpool_max_connections"))
        print(read("syncpool_checkouts_total"))
    """
    printed = run_python(
        scraper, worker, server.conninfo(), patience=150, PROMETHEUS_MULTIPROC_DIR=str(tmp_path)
    )
    assert printed.split() == ["3.0", "1.0", "1.0"]


@pytest.mark.long
def test_command_examines_and_loads_a_server(server):
    assert "connections" in run_module("syncpool", "doctor", server.conninfo())
    assert "max_size" in run_module(
        "syncpool", "size", "--qps", "200", "--avg-query-ms", "20", "--cores", "8"
    )
    curve = run_module("syncpool", "knee", server.conninfo(), "--seconds", "2", "--max-connections", "2")
    assert "knee" in curve.lower()


@pytest.mark.long
def test_demo_runs_without_make_on_the_users_server(server):
    assert "PASS" in run_module("examples.demo", SYNCPOOL_DEMO_URL=server.conninfo())
