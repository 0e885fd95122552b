"""Both exporters in one process. Figures are looked up by their Prometheus names."""

import gc
import subprocess
import sys
import threading
import weakref
from collections import deque

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry, Histogram, generate_latest

import syncpool
from syncpool import opentelemetry, prometheus
from syncpool._telemetry.catalog import DISTRIBUTIONS, MEASURES
from syncpool.prometheus.publisher import Publisher
from tests.testbed.programs import program
from tests.testbed.server import free_port

from ..helpers import in_thread, pid_of, run_python, terminate, until
from .helpers import parse

NAMES = {each.opentelemetry: each.prometheus for each in [*MEASURES.values(), *DISTRIBUTIONS.values()]}


class Prometheus:
    def __init__(self):
        self.registry = CollectorRegistry()

    def export(self, pool):
        prometheus.export(pool, registry=self.registry)
        return pool

    def read(self):
        return parse(generate_latest(self.registry).decode())

    def __call__(self, name, *labels, pool="shop"):
        return self.read().get((f"syncpool_{name}", pool, *labels), 0)


class OpenTelemetry(Prometheus):
    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)

    def export(self, pool):
        opentelemetry.export(pool, meter_provider=self.provider)
        return pool

    def metrics(self):
        return self.reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics

    def read(self):
        found = {}
        for metric in self.metrics():
            name = NAMES.get(metric.name, metric.name)
            for point in metric.data.data_points:
                others = dict(point.attributes)
                labels = others.pop("db.client.connection.pool.name"), *others.values()
                if hasattr(point, "count"):
                    found[(f"{name}_count", *labels)] = point.count
                    found[(f"{name}_sum", *labels)] = point.sum
                else:
                    found[(name, *labels)] = point.value
        return found


@pytest.fixture(params=[Prometheus, OpenTelemetry])
def seen(request):
    return request.param()


def test_a_full_pool(seen, make_pool):
    pool = seen.export(make_pool(name="shop", max_size=2, max_waiting=1))
    with pool.connection(), pool.connection():
        with pytest.raises(syncpool.PoolTimeout):
            pool.getconn(timeout=0.01)
        assert (seen("timeouts_total"), seen("saturated")) == (1, 0)
        waiter = in_thread(pool.query, "select 1", timeout=30)
        until(lambda: seen("waiting_callers") == 1)
        with pytest.raises(syncpool.TooManyRequests):
            pool.getconn()
        assert (seen("connections", "used"), seen("connections", "idle")) == (2, 0)
        assert (seen("saturated"), seen("shed_total"), seen("open_connections")) == (1, 1, 2)
    waiter()
    assert (seen("saturated"), seen("connections", "idle"), seen("max_connections")) == (0, 2, 2)
    assert seen("oldest_connection_age_seconds") > 0
    until(lambda: seen("connect_seconds_count") == 2)


def test_each_limit_that_refuses(seen, make_pool, monkeypatch):
    monkeypatch.setattr("syncpool._pool.overload.OVERLOAD_AFTER", 0.01)
    monkeypatch.setattr("syncpool._pool.overload.RELIEF_NEEDED", 600)
    limits = {"queue_target": 0.01, "label_limits": {"report": 1}}
    pool = seen.export(make_pool(name="shop", max_size=1, timeout=600, **limits))
    with pool.connection(label="report"):
        report = in_thread(pool.query, "select 1", label="report")
        until(lambda: seen("held_back_callers") == 1)
        assert (seen("waiting_callers"), seen("saturated"), seen("overloaded")) == (0, 0, 0)
        with pytest.raises(syncpool.TooManyRequests):
            pool.getconn()
        assert seen("overloaded") == 1
        with pytest.raises(syncpool.PoolTimeout):
            pool.getconn(0, label="report")
        with pytest.raises(syncpool.PoolTimeout), syncpool.deadline(0):
            pool.getconn()
    report()
    reasons = ("max_waiting", "queue_target", "label_limits", "deadline")
    assert [seen("refusals_total", reason) for reason in reasons] == [0, 1, 1, 1]
    assert (seen("overloaded"), seen("held_back_callers"), seen("shed_total")) == (0, 0, 1)


def test_no_loan_is_lost_or_doubled_while_threads_borrow_and_scrape(seen, make_pool):
    pool = seen.export(make_pool(name="shop", max_size=3, timeout=30))

    def borrow():
        for _ in range(1500):
            with pool.connection():
                pass

    def scrape():
        while not all(borrower.done() for borrower in borrowers):
            seen.read()

    borrowers = [in_thread(borrow) for _ in range(4)]
    for result in [in_thread(scrape), in_thread(scrape), *borrowers]:
        result()
    for name in ("checkouts_total", "wait_seconds_count", "checkout_duration_seconds_count"):
        assert seen(name) == 6000
    assert seen("checkout_duration_seconds_sum") == pytest.approx(pool.metrics().checkout_duration.total)


def test_leaks_and_closes(seen, make_pool, server):
    pool = seen.export(make_pool(name="shop", max_size=1))
    with pool.connection(leak_threshold=0.01):
        until(lambda: seen("leaks_total") == 1)
    terminate(server, pid_of(pool))
    pool.query("select 1")
    assert (seen("closes_total", "lost"), seen("closes_total", "idle")) == (1, 0)
    until(lambda: seen("connection_lifetime_seconds_count") == 1)


def test_an_open_breaker_and_no_secret(seen, server):
    conninfo = server.conninfo(port=free_port(), password="sesame")
    with seen.export(syncpool.ConnectionPool(conninfo, name="shop", timeout=0.1)) as pool:

        def is_open():
            with pytest.raises(syncpool.PoolTimeout):
                pool.getconn(label="private")
            return seen("breaker_open")

        until(is_open)
        assert seen("connect_errors_total") > 0
        assert "sesame" not in str(seen.read())
        assert "private" not in str(seen.read())


def test_a_router_through_lag_and_a_failover(seen, pair):
    replicas = [pair.standby.conninfo()]
    router = syncpool.Router(pair.primary.conninfo(), replicas, name="shop", check_interval=0.1, max_lag=0.3)
    seen.export(router)
    seen.export(router.pool)

    def after_a_read(name, *labels, pool="shop-replica-1"):
        with router.replica():
            return seen(name, *labels, pool=pool)

    with router:
        until(lambda: after_a_read("wait_seconds_count"))
        assert (seen("replica_role", "replica", pool="shop-replica-1"), seen("max_connections")) == (1, 10)
        pair.standby.sql("select pg_wal_replay_pause()")
        router.pool.query("insert into t values (1)")
        until(lambda: after_a_read("replica_lag_seconds") > 0.3)
        until(lambda: after_a_read("replica_fallbacks_total", "lagging", pool="shop"))
        pair.standby.sql("select pg_wal_replay_resume()")
        pair.standby.sql("select pg_promote()")
        until(lambda: after_a_read("failovers_total", pool="shop") == 1)


def test_a_replaced_pool_keeps_its_counts_and_is_not_kept_alive(seen, server):
    for total in (1, 2):
        pool = seen.export(seen.export(syncpool.ConnectionPool(server.conninfo(), name="shop")))
        pool.query("select 1")
        assert (seen("checkouts_total"), seen("wait_seconds_count")) == (total, total)
        assert seen("max_connections") == 10
        pool.close()
        assert seen("max_connections") == 0
        gone = weakref.ref(pool)
        del pool
        until(lambda: (gc.collect(), gone())[1] is None)  # noqa: B023
    assert seen("checkouts_total") == 2


def test_a_pool_that_is_closed_and_dropped_between_readings_keeps_its_counts(seen, server):
    with seen.export(syncpool.ConnectionPool(server.conninfo(), name="shop", max_size=1)) as pool:
        pool.query("select 1")
    gone = weakref.ref(pool)
    del pool
    until(lambda: (gc.collect(), gone())[1] is None)
    assert (seen("checkouts_total"), seen("closes_total", "pool_closed")) == (1, 1)


def test_threads_may_export_at_the_same_moment(seen, make_pool):
    pools = [make_pool(name="shop", max_size=1) for _ in range(4)]
    barrier, interval = threading.Barrier(8), sys.getswitchinterval()

    def export(pool):
        barrier.wait()
        seen.export(pool)

    sys.setswitchinterval(1e-6)
    try:
        for result in [in_thread(export, pool) for pool in pools * 2]:
            result()
    finally:
        sys.setswitchinterval(interval)
    for pool in pools:
        pool.query("select 1")
    assert (seen("max_connections"), seen("checkouts_total"), seen("wait_seconds_count")) == (4, 4, 4)


def test_bad_arguments_are_named(seen):
    with pytest.raises(TypeError, match="not a str") as caught:
        seen.export("password=sesame")
    assert "sesame" not in str(caught.value)
    with pytest.raises(TypeError, match="registry must be"):
        prometheus.export(syncpool.ConnectionPool(), registry=None)
    with pytest.raises(TypeError, match="meter_provider must be"):
        opentelemetry.export(syncpool.ConnectionPool(), meter_provider="global")
    router = syncpool.Router("dbname=shop")
    seen.export(router.pool)
    with pytest.raises(ValueError, match="just the router"):
        seen.export(router)


def test_batches_fill_the_buckets_as_the_client_would():
    kind = syncpool.EventKind.CHECKOUT
    bounds = DISTRIBUTIONS[kind].bounds
    durations = [99.0, 0.0, *bounds, *(bound * 1.01 for bound in bounds)]
    publisher, theirs = (
        Publisher(),
        Histogram("syncpool_wait_seconds", "", ["pool"], registry=None, buckets=bounds),
    )
    publisher.pools.names.add("shop")
    for duration in durations * 2:
        theirs.labels("shop").observe(duration)
    for _ in range(2):
        publisher.pools.state().queues[kind, "shop"] = deque(durations)
        publisher.publish()

    def values(histogram):
        return [sample.value for sample in histogram.collect()[0].samples if "created" not in sample.name]

    assert values(publisher._histograms[kind]) == pytest.approx(values(theirs))


@pytest.mark.slow
def test_promtool_accepts_the_names_and_an_odd_pool_name():
    seen, name = Prometheus(), 'café "x" \\ {y}'
    router = seen.export(syncpool.Router("dbname=shop", ["dbname=copy"], name=name))
    text = generate_latest(seen.registry)
    done = subprocess.run(
        [program("promtool", "prometheus"), "check", "metrics"], input=text, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert seen("max_connections", pool=router.name) == 10


def test_instruments_follow_the_conventions(pool):
    from opentelemetry.semconv._incubating.metrics import db_metrics

    seen = OpenTelemetry()
    seen.export(pool).drain()
    pool.query("select 1")
    until(lambda: seen("connect_seconds_count", pool=pool.name))
    ours = {metric.name: metric for metric in seen.metrics() if metric.name.startswith("db.")}
    assert len(ours) == 9
    meter = MeterProvider(shutdown_on_exit=False).get_meter("conventions")
    for name, metric in ours.items():
        model = getattr(db_metrics, f"create_{name.replace('.', '_')}")(meter)
        kind = {None: "Histogram", True: "Counter", False: "UpDownCounter"}
        assert (metric.unit, f"_{kind[getattr(metric.data, 'is_monotonic', None)]}") == (
            model.unit,
            type(model).__name__,
        )


def test_the_global_provider_may_be_set_between_exports():
    source = """
        import syncpool, syncpool.opentelemetry
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        early, late = syncpool.ConnectionPool(max_size=3), syncpool.ConnectionPool(max_size=4)
        syncpool.opentelemetry.export(early)
        reader = InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        syncpool.opentelemetry.export(late)
        for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics:
            if metric.name == "db.client.connection.limit":
                print([point.value for point in metric.data.data_points])
    """
    assert run_python(source) == "[3, 4]\n"


@pytest.mark.parametrize(("extra", "client"), [("prometheus", "prometheus_client"), ("opentelemetry",) * 2])
def test_a_missing_client_names_the_extra(extra, client):
    source = f"""
        import sys
        sys.modules[{client!r}] = None
        try:
            import syncpool.{extra}
        except ImportError as error:
            print(error)
    """
    assert f"pip install 'syncpool[{extra}]'" in run_python(source)


def test_a_django_pool_is_exported_under_its_alias(server):
    source = """
        import sys, django, prometheus_client, psycopg, syncpool.prometheus
        from django.conf import settings
        from django.db import connection, connections
        given = psycopg.conninfo.conninfo_to_dict(sys.argv[1])
        database = {key.upper(): given[key] for key in ("host", "port", "user", "password")}
        database |= {"ENGINE": "syncpool.django", "NAME": "postgres"}
        settings.configure(DATABASES={"default": database})
        django.setup()
        syncpool.prometheus.export(connections["default"].pool)
        connection.cursor().execute("select 1")
        connection.close()
        print(prometheus_client.generate_latest().decode())
    """
    assert parse(run_python(source, server.conninfo()))["syncpool_wait_seconds_count", "default"] == 1
