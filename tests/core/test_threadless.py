"""Where no thread may start, as in uWSGI's master, callers do the pool's work themselves."""

import os
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from syncpool import ConnectionRejected, FailoverPool, PoolTimeout, Router
from syncpool._connect import addresses
from syncpool._runtime import fork
from syncpool._runtime.clock import Clock
from tests.testbed import Relay
from tests.testbed.names import Names

from ..helpers import assert_whole, backends, in_thread, pid_of, stopped, until


def uwsgi(worker, master):
    return SimpleNamespace(worker_id=lambda: worker, masterpid=lambda: master)


@pytest.fixture
def barred(monkeypatch):
    started = []
    start = threading.Thread.start

    def note(thread):
        started.append(thread.name)
        start(thread)

    monkeypatch.setitem(sys.modules, "uwsgi", uwsgi(0, os.getpid()))
    monkeypatch.setattr(threading.Thread, "start", note)
    yield
    assert [name for name in started if name.startswith("syncpool")] == []


def test_only_the_process_that_forks_is_barred(monkeypatch):
    def is_barred(module):
        monkeypatch.setitem(sys.modules, "uwsgi", module)
        return fork.forks_in_c()

    assert not fork.forks_in_c()
    assert is_barred(uwsgi(0, os.getpid()))
    assert is_barred(uwsgi(0, 0))  # with no master, while the application loads
    assert not is_barred(uwsgi(1, 0))
    assert not is_barred(uwsgi(1, os.getppid()))
    assert not is_barred(uwsgi(0, os.getppid()))  # a mule
    assert not is_barred(SimpleNamespace(application=None))


@pytest.mark.parametrize("opened", [None, True])
def test_every_connection_can_be_lent(barred, make_pool, opened):
    def use():
        pool = make_pool(min_size=3, max_size=4, open=opened)
        assert pool.metrics().total == (3 if opened else 0)
        assert_whole(pool)
        pool.drain()
        assert_whole(pool)

    in_thread(use)()


def test_caller_waits_out_a_restart(barred, make_pool, server):
    pool = make_pool(min_size=2, timeout=30)
    with stopped(server):
        answer = in_thread(pool.query, "select 1")
        until(lambda: pool.metrics().connect_errors >= 3)
    assert answer() == [(1,)]


def test_outage_times_out_with_its_cause_and_the_breaker_closes_after_it(barred, make_pool, server):
    pool = make_pool(timeout=0.3)
    with stopped(server):
        with pytest.raises(PoolTimeout, match="refused") as caught:
            pool.getconn(timeout=2)
        assert not isinstance(caught.value.__cause__.__context__, RuntimeError)
        assert pool.metrics().connect_errors < 30  # it backed off
    # A caller who is failed at once may not have tried. One who has connected must not be failed.
    while not (health := pool.health()):
        assert pool.metrics().total == 0, health


def assert_waiter_gets_freed_room(pool):
    """The only connection is closed as it comes back, so the waiter needs a new one."""
    conn = pool.getconn()
    answer = in_thread(pool.query, "select 1")
    until(lambda: pool.metrics().waiting)
    pool.drain()
    pool.putconn(conn)
    assert answer() == [(1,)]


def test_waiter_connects_once_another_thread_has_made_room(barred, make_pool):
    pool = make_pool(max_size=1, timeout=600)
    assert_waiter_gets_freed_room(pool)


@pytest.mark.parametrize("has_reaper", [False, True])
def test_waiter_gets_the_room_that_is_made_at_shutdown(make_pool, monkeypatch, has_reaper):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")  # as Python 3.12 does

    pool = make_pool(max_size=1, timeout=600)
    if has_reaper:
        pool.open(wait=True)
        until(lambda: pool._handle.local().maintenance.worker.thread)
    monkeypatch.setattr("syncpool._runtime.threads._start_out_of_reach", refuse)
    assert_waiter_gets_freed_room(pool)


def test_interrupt_in_a_connect_loses_no_slot(barred, make_pool):
    def interrupt(event):
        if event.kind == "connect" and interrupts:
            raise interrupts.pop()

    interrupts = [KeyboardInterrupt]
    pool = make_pool(max_size=1, timeout=600)
    pool.add_listener(interrupt)
    with pytest.raises(KeyboardInterrupt):
        pool.wait()
    assert in_thread(pool.query, "select 1")() == [(1,)]


def test_reconnect_frees_the_room_of_idle_connections(barred, server):
    with FailoverPool(server.conninfo(), max_size=1, check_interval=600, timeout=600) as pool:
        before = pid_of(pool)
        pool.reconnect()
        assert in_thread(pid_of, pool)() != before


def test_upkeep_starts_with_the_first_checkout_once_it_may(make_pool, monkeypatch):
    pool = make_pool(min_size=2, reset_session=False, ping_after=600)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "uwsgi", uwsgi(0, 0))
        pool.query("select 1")
        pool.query("select 1")
        assert pool.metrics().total == 1
    pool.query("select 1")
    until(lambda: pool.metrics().total == 2)


def test_failover_listener_can_borrow(barred, pair):
    def borrow(event):
        if event.kind == "failover":
            ports.append(pool.query("select inet_server_port()")[0][0])

    ports, named = [], [pair.primary]
    with FailoverPool(lambda: named[0].conninfo(), check_interval=0.1, max_size=2) as pool:
        pool.add_listener(borrow)
        pool.query("select 1")
        pair.standby.promote()
        named[0] = pair.standby
        in_thread(until, lambda: pool.query("select 1") and ports)()
    assert ports == [pair.standby.port]


def test_rejected_login_raises_at_once(barred, make_pool, server):
    pool = make_pool(server.conninfo(password="wrong"), timeout=600)
    with pytest.raises(ConnectionRejected, match="password"):
        in_thread(pool.getconn)()


def test_login_rejected_after_an_outage_is_named_and_not_a_timeout(barred, make_pool, server):
    pool = make_pool(server.conninfo(password="wrong"), timeout=0.3)
    with stopped(server), pytest.raises(PoolTimeout):
        pool.getconn(timeout=1)
    breaker = pool._handle.local().state._breaker
    breaker.end_backoff()
    still_failing = breaker.outage.last._replace(started_at=Clock.now(), ended_at=Clock.now() + 600)
    breaker.outage = breaker.outage._replace(
        last=still_failing, since=Clock.now() - 600
    )  # however long it took
    with pytest.raises(ConnectionRejected, match="password"):
        pool.getconn(timeout=30)


def test_servers_are_looked_at_after_a_lookup_that_outlasts_the_round(barred, pair, monkeypatch):
    def slowly(entry):
        time.sleep(0.02)
        return look_up(entry)

    look_up = addresses.look_up
    monkeypatch.setattr(addresses, "look_up", slowly)
    monkeypatch.setattr("syncpool._failover.monitor.ROUND_TIME", 0.01)
    with Names() as names:
        conninfo = names.conninfo(pair.primary)
        names.point(pair.standby, pair.primary)
        with FailoverPool(conninfo, timeout=30) as pool:
            assert pool.query("select pg_is_in_recovery()") == [(False,)]
            assert pool.metrics().connect_errors == 0


@pytest.mark.long
def test_primary_is_found_behind_a_host_that_never_answers(barred, server):
    with Relay((server.host, server.port)) as relay:
        relay.hang_new, began = True, Clock.now()
        hosts = {"host": f"127.0.0.1,{server.host}", "port": f"{relay.port},{server.port}"}
        with FailoverPool(server.conninfo(**hosts, connect_timeout=3), timeout=1) as pool:
            assert pool.query("select 1") == [(1,)]
            assert pool.metrics().connect_errors == 0
            assert pool._handle.local().source.monitor.fresh_until > began + 4  # the next query won't wait


def test_no_connection_is_left_on_a_standby(barred, pair):
    servers = (pair.standby, pair.primary)
    hosts = {"host": ",".join(s.host for s in servers), "port": ",".join(str(s.port) for s in servers)}
    with FailoverPool(pair.primary.conninfo(**hosts)) as pool:
        assert pool.query("select pg_is_in_recovery()") == [(False,)]
        until(lambda: not backends(pair.standby))


def test_router_reads_from_the_primary_without_waiting_for_checks(barred, pair, monkeypatch):
    def read():
        router = Router(pair.primary.conninfo(), [pair.standby.conninfo()], timeout=600)
        with router, router.replica() as conn:
            return conn.execute("select pg_is_in_recovery()").fetchone()

    monkeypatch.setattr("syncpool._routing.monitor.WARM_UP", 600)
    assert in_thread(read)() == (False,)


def test_router_warms_up_when_its_checks_may_start(pair, monkeypatch):
    monkeypatch.setattr("syncpool._routing.monitor.WARM_UP", 600)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "uwsgi", uwsgi(0, 0))
        router = Router(pair.primary.conninfo(), [pair.standby.conninfo()], timeout=60)
        router.open()
    allowed = Clock.now()
    with router, router.replica():
        assert router._monitor().woke_at >= allowed
