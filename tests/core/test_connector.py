"""Connecting: outages, rejections and rotation."""

import itertools
import socket
import threading
import time

import psycopg
import pytest

from syncpool import ConnectionRejected, EventKind, PoolTimeout
from syncpool._pool import breaker as outage

from ..helpers import assert_whole, in_thread, one, stopped, until

pytestmark = pytest.mark.quick


def attempts_of(on_connect):
    """A connection class that runs each connect inside the context manager `on_connect()`."""

    class Watched(psycopg.Connection):
        @classmethod
        def connect(cls, *args, **kwargs):
            with on_connect():
                return super().connect(*args, **kwargs)

    return Watched


class Gauge:
    """Notes when connects start, and how many run at once."""

    def __init__(self):
        self.lock = threading.Lock()
        self.starts, self.running, self.peak = [], 0, 0

    def __enter__(self):
        with self.lock:
            self.starts.append(time.monotonic())
            self.running += 1
            self.peak = max(self.peak, self.running)
        time.sleep(0.01)  # long enough for rivals to overlap

    def __exit__(self, *exc_info):
        with self.lock:
            self.running -= 1


def test_caller_waits_out_a_short_restart(pool, server):
    with stopped(server):
        caller = in_thread(pool.query, "select 1", timeout=60)
        until(lambda: pool.metrics().connect_errors >= 2)
    assert caller() == [(1,)]


def test_timeout_tells_an_unreachable_server_from_a_full_pool(make_pool, server):
    pool = make_pool()
    with (
        stopped(server),
        pytest.raises(PoolTimeout, match=rf"can't be reached.*{server.port} failed") as caught,
    ):
        pool.getconn(timeout=1)
    assert isinstance(caught.value.__cause__, psycopg.OperationalError)
    assert server.password not in f"{caught.value} {caught.value.__cause__!r} {pool!r} {pool.metrics()}"


def test_open_true_fails_at_start_up(make_pool, server):
    with stopped(server), pytest.raises(PoolTimeout, match="can't be reached"):
        make_pool(open=True, timeout=1)


def test_pool_never_gives_up_however_long_the_outage(make_pool, server):
    alarms = []
    pool = make_pool(timeout=0.3, reconnect_timeout=0.2, reconnect_failed=lambda p: alarms.append(p) or 1 / 0)
    with stopped(server):
        pool.open()
        until(lambda: len(alarms) >= 3)
    assert alarms[0] is pool
    until(lambda: pool.metrics().idle == 1)
    assert_whole(pool)


@pytest.mark.long
def test_reconnect_failed_is_called_for_a_missing_database(make_pool, server):
    alarms = []
    pool = make_pool(server.conninfo(dbname="absent"), reconnect_timeout=3, reconnect_failed=alarms.append)
    pool.open()
    assert until(lambda: alarms, patience=20) == [pool]


@pytest.mark.long
def test_breaker_fails_callers_at_once_and_demand_closes_it(make_pool, server):
    pool = make_pool(min_size=0, timeout=1)

    def ask():
        try:
            return pool.query("select 1")
        except PoolTimeout as error:
            errors.append(str(error))

    errors = []
    with stopped(server):
        until(lambda: ask() or "fail at once" in errors[-1])
        assert pool.metrics().breaker_open
        until(lambda: not pool.metrics().connecting)
        before = pool.metrics()
        ask()
        assert pool.metrics().queued == before.queued
        until(
            lambda: pool.metrics().connect_errors > before.connect_errors
        )  # turned away, yet it set one off
    until(ask)
    assert not pool.metrics().breaker_open


def test_breaker_stays_shut_while_the_pool_holds_a_live_connection(make_pool, server):
    refuse = threading.Event()

    def configure(conn):
        if refuse.is_set():
            raise psycopg.OperationalError("too many clients")

    pool = make_pool(max_size=2, timeout=0.3, configure=configure)
    pool.wait()
    refuse.set()
    with pool.connection():
        for _ in range(3):
            with pytest.raises(PoolTimeout, match="no connection within"):
                pool.getconn()
        assert not pool.metrics().breaker_open


@pytest.mark.long
@pytest.mark.posix("its 200 threads swamp Wine")
def test_twenty_pools_wait_on_a_stopped_server_without_a_stampede(make_pool, server):
    gauges = [Gauge() for _ in range(20)]
    pools = [make_pool(min_size=0, timeout=120, connection_class=attempts_of(lambda g=g: g)) for g in gauges]
    with stopped(server):
        callers = [in_thread(pool.query, "select 1") for pool in pools for _ in range(10)]
        until(lambda: all(pool.metrics().waiting == 10 for pool in pools))
        until(lambda: all(pool.metrics().connect_errors > 10 for pool in pools))
        for gauge in gauges:
            with gauge.lock:
                gauge.peak, gauge.starts = 0, []
        until(lambda: all(len(gauge.starts) >= 3 for gauge in gauges))
        assert {gauge.peak for gauge in gauges} == {1}
        gaps = [b - a for gauge in gauges for a, b in itertools.pairwise(gauge.starts)]
        assert len({round(gap, 1) for gap in gaps}) >= 5
    assert [caller(120) for caller in callers] == [[(1,)]] * 200


def test_backoff_is_full_jitter_under_a_low_cap():
    delays = [outage.backoff(10**6) for _ in range(1000)]
    assert 0 <= min(delays) < 0.1 < 0.65 < max(delays) <= 0.75
    assert max(outage.backoff(0) for _ in range(100)) <= 0.1


def test_cold_burst_connects_side_by_side(make_pool):
    together = threading.Barrier(10)
    pool = make_pool(timeout=60, configure=lambda conn: together.wait(30))
    callers = [in_thread(pool.getconn) for _ in range(10)]
    for conn in [caller() for caller in callers]:
        pool.putconn(conn)
    assert pool.metrics().connect_errors == 0


def test_num_workers_caps_connects(make_pool):
    gauge = Gauge()
    make_pool(min_size=6, num_workers=2, connection_class=attempts_of(lambda: gauge)).wait()
    assert gauge.peak <= 2


@pytest.mark.long
def test_hanging_connect_is_given_up_and_another_is_made(make_pool, relay):
    relay.hang_new = True
    pool = make_pool(relay.conninfo, min_size=1, timeout=60)
    errors = []
    pool.add_listener(lambda event: event.kind == EventKind.ERROR and errors.append(event.message))
    caller = in_thread(pool.query, "select 1")
    until(lambda: errors)
    relay.hang_new = False
    relay.thaw()
    assert "timeout" in errors[0]
    assert caller() == [(1,)]


def test_hanging_resolver_does_not_hold_the_caller_and_a_late_connect_joins(make_pool, server, monkeypatch):
    answer = threading.Event()
    resolve = socket.getaddrinfo

    def slow(host, *args, **kwargs):
        answer.wait(60)
        return resolve(server.host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", slow)
    pool = make_pool(server.conninfo(host="db.test"), min_size=0)
    with pytest.raises(PoolTimeout, match="name server"):
        pool.getconn(timeout=0.2)
    answer.set()
    until(lambda: pool.metrics().idle == 1)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"password": "hunter2"}, "rejected the credentials"),
        ({"user": "nobody_at_all"}, "rejected the credentials"),
        ({"dbname": "missing"}, 'database does not exist.*"missing"'),
        ({"sslmode": "verify-full", "sslrootcert": "/nonexistent"}, "TLS can't be set up"),
        ({"sslmode": "maybe"}, "option is not valid"),
    ],
)
def test_rejection_raises_at_once_by_name(make_pool, server, wrong, cause, caplog):
    pool = make_pool(server.conninfo(**wrong), timeout=600)
    for use in (pool.getconn, pool.getconn, pool.wait):
        with pytest.raises(ConnectionRejected, match=cause) as caught:
            use()
        assert "hunter2" not in f"{caught.value}{caplog.text}"


def test_errors_say_when_the_conninfo_is_empty(pool_class, server, monkeypatch):
    for name, value in {"HOST": server.host, "PORT": server.port, "USER": "nobody", "PASSWORD": "x"}.items():
        monkeypatch.setenv(f"PG{name}", str(value))
    with pool_class("") as pool, pytest.raises(ConnectionRejected, match="The conninfo is empty"):
        pool.getconn()


def test_callable_arguments_let_a_password_rotate(make_pool, server, role):
    secret = {"password": "sesame"}
    pool = make_pool(lambda: server.conninfo(user=role, password=None), kwargs=lambda: secret, min_size=1)
    assert pool.query("select current_user") == [(role,)]
    server.sql("alter role visitor password 'rotated'")
    pool.drain()
    with pytest.raises(ConnectionRejected):
        pool.getconn()
    secret["password"] = "rotated"
    assert pool.query("select current_user") == [(role,)]


def test_failing_callables_are_retried_and_lose_no_slot(make_pool, server):
    failures = [RuntimeError("the vault is down")] * 3

    def flaky(value):
        if failures:
            raise failures.pop()
        return value

    pool = make_pool(lambda: flaky(server.conninfo()), min_size=1, timeout=60, configure=flaky)
    with pool.connection() as conn:
        assert one(conn, "select 1") == 1
    failures.append(RuntimeError("configure failed"))
    pool.drain()
    assert_whole(pool)
    assert not failures


def test_callable_that_gives_nonsense_is_named(make_pool):
    with pytest.raises(ConnectionRejected, match="conninfo must be a str"):
        make_pool(lambda: None, timeout=600).getconn()


def test_caller_keeps_its_deadline_when_no_thread_can_start(make_pool, relay, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pool = make_pool(relay.conninfo, min_size=1)
    with monkeypatch.context() as patch, pytest.raises(PoolTimeout, match="can't start new thread"):
        patch.setattr(threading.Thread, "start", refuse)
        pool.getconn(timeout=0.1)
    assert relay.links == []
    assert_whole(pool)


def test_connect_that_a_close_overtakes_reports_no_outage(make_pool, server, caplog):
    asked, closed = threading.Event(), threading.Event()

    def conninfo():
        asked.set()
        closed.wait()
        return server.conninfo()

    pool, events = make_pool(conninfo, min_size=1), []
    pool.add_listener(events.append)
    pool.open()
    asked.wait()
    (connect,) = pool._handle.local().connector._threads
    pool.close()
    closed.set()
    connect.join()
    assert [event for event in events if event.kind == "error"] == []
    assert "can't connect" not in caplog.text
    assert pool.metrics().connect_errors == 0


def test_connect_that_read_its_conninfo_before_a_drain_is_not_lent(make_pool, server):
    names, has_read, may_return = ["old"], threading.Event(), threading.Event()

    def conninfo():
        answer = server.conninfo(application_name=names[-1])
        has_read.set()
        may_return.wait()
        return answer

    pool = make_pool(conninfo, timeout=600)
    pool.open()
    has_read.wait()
    names.append("new")
    pool.drain()
    may_return.set()
    until(lambda: pool.query("select 1") and not pool.metrics().connecting)
    loans = [pool.getconn() for _ in range(pool.metrics().total)]
    assert {conn.info.parameter_status("application_name") for conn in loans} == {"new"}
    for conn in loans:
        pool.putconn(conn)
