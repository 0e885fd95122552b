"""Checks that hang or fail, packets that vanish, and reconnect()."""

import signal
import sys
import threading
import time
from contextlib import suppress

import psycopg
import pytest

from syncpool import FailoverPool, PoolTimeout
from syncpool._failover.topology import Topology
from tests.testbed.namespace import isolated

from ..core.test_interrupts import PACKAGE
from ..core.test_state import check_invariants
from ..helpers import assert_whole, backends, closes, in_thread, one, pid_of, sleeping, until
from .helpers import BRISK, NEVER, port_of, use_through_checks, writes_reach


def test_failing_resolver_retires_nothing_and_new_connections_still_open(server, table, names, follow):
    pool = follow(names.conninfo(server), check_interval=BRISK, max_size=3, open=True)
    names.failing = True
    until(lambda: pool.query("select 1") and names.lookups > 5)
    assert_whole(pool)
    assert closes(pool) == {}


@pytest.mark.long
def test_hung_resolver_fails_no_checkout_and_piles_up_no_threads(pair, names, follow, monkeypatch):
    monkeypatch.setattr("syncpool._runtime.bounded.LIMIT", 0.1)
    pool = follow(names.conninfo(pair.primary), check_interval=BRISK, max_size=3, open=True)
    names.answering.clear()
    before = names.lookups
    until(lambda: port_of(pool, timeout=1) and names.lookups >= before + 3)
    for _ in range(100):
        time.sleep(BRISK / 10)
        port_of(pool, timeout=1)
    assert names.lookups == before + 3
    assert_whole(pool)
    assert closes(pool) == {}
    pair.promote()
    names.point(pair.primary)
    names.answering.set()
    writes_reach(pool, pair.primary)


def test_cold_pool_names_the_lookup_that_fails(server, names, follow):
    names.failing = True
    pool = follow(names.conninfo(server), timeout=1)
    with pytest.raises(PoolTimeout, match=r"failed to resolve host 'primary\.test'"):
        pool.getconn()
    names.failing = False
    assert pool.query("select 1", timeout=30) == [(1,)]


def test_lookup_slower_than_a_round_is_still_acted_on(pair, names, follow):
    pool = follow(names.conninfo(pair.primary), check_interval=NEVER, timeout=30)
    names.point(pair.standby, pair.primary)
    names.answering.clear()
    writer = in_thread(port_of, pool)
    until(lambda: pool._handle.existing() and pool._handle.local().source.monitor.findings.is_pending)
    names.answering.set()
    assert writer() == pair.primary.port
    assert pool.metrics().connect_errors == 0


def test_hung_standby_holds_up_nothing(pair, names, follow):
    pool = follow(names.conninfo(pair.primary), check_interval=BRISK)
    names.point(pair.standby, pair.primary)
    hung = names.relays[names.address(pair.standby)]
    hung.hang_new = True
    use_through_checks(pool, names, pair.primary, 10)
    assert 1 <= len(hung.links) <= 3


def test_slow_answer_from_the_conninfo_function_does_not_undo_a_newer_one(server, follow):
    local = follow(server.conninfo(), open=True)._handle.local()
    older, newer = local.source.read_target(), local.source.read_target()
    topology = Topology(local.connector.dialer, local.source.tracker.selector)
    topology.aim(newer)
    topology.aim(older)
    assert topology.target is newer


def test_idle_pool_lets_go_of_its_connection_to_the_standby(pair, follow):
    pool = follow(pair.conninfo(), check_interval=BRISK)
    with pool.connection():
        until(lambda: len(backends(pair.standby)) == 1)
    until(lambda: not backends(pair.standby))


def lose_the_primary(namespace, standby):
    """Through the system's resolver. Gives the errors of the loans in flight, and the slowest checkout."""
    old, new = namespace.addresses
    namespace.point("db.test", old)
    with FailoverPool(namespace.conninfo("db.test"), min_size=3, max_size=4, open=True) as pool:
        waiting, sending = pool.getconn(), pool.getconn()
        borrowers = [in_thread(one, waiting, "select pg_sleep(600)")]
        until(lambda: pool.query("select 1 from pg_stat_activity where wait_event = 'PgSleep'"))
        namespace.drop_packets(old)
        borrowers.append(in_thread(one, sending, "select 1"))
        time.sleep(1.1)  # past ping_after
        started = time.monotonic()
        with pytest.raises(PoolTimeout):
            pool.getconn(timeout=1)
        slowest = time.monotonic() - started
        with psycopg.connect(namespace.conninfo(new), autocommit=True) as conn:
            conn.execute("select pg_promote()")
        namespace.point("db.test", new)
        port = until(lambda: _try(port_of, pool))
        return port == standby, [str(_error_of(borrower)) for borrower in borrowers], slowest


def _try(function, *args):
    with suppress(psycopg.OperationalError):
        return function(*args)


def _error_of(borrower):
    with pytest.raises(psycopg.OperationalError) as caught:
        borrower()
    return caught.value


@pytest.mark.slow
def test_primarys_packets_are_dropped(pair):
    followed, errors, slowest = isolated(lose_the_primary, pair.servers, pair.standby.port)
    assert followed
    assert all("the primary moved to db.test:5432 (127.0.0.12)" in error for error in errors), errors
    assert slowest < 4  # a connect into the void takes 5 s


def test_reconnect_finds_the_new_primary_before_the_next_checkout(pair, names, follow):
    pool = follow(names.conninfo(pair.primary), check_interval=NEVER, min_size=3, open=True)
    pair.promote()
    names.point(pair.primary)
    pool.reconnect()
    assert port_of(pool) == pair.primary.port
    assert pool.metrics().failovers == 1


def test_reconnect_to_the_same_server_replaces_connections_and_cuts_loans(server, follow):
    pool = follow(server.conninfo(), min_size=2, open=True)
    before = backends(server)
    stuck = pool.getconn()
    sleeper = in_thread(one, stuck, "select pg_sleep(600)")
    sleeping(server)
    pool.reconnect(grace=0)
    assert pid_of(pool) not in before
    with pytest.raises(psycopg.OperationalError, match=r"reconnect\(\) was called"):
        sleeper()
    pool.putconn(stuck)
    assert pool.metrics().failovers == 0


def test_reconnect_neither_opens_a_lazy_pool_nor_minds_a_closed_one(server, follow):
    pool = follow(server.conninfo())
    pool.reconnect()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("syncpool")]
    pool.query("select 1")
    pool.close()
    pool.reconnect()


@pytest.mark.long
def test_reconnect_from_many_threads_fails_no_request(server, follow):
    pool = follow(server.conninfo(), max_size=4, timeout=60)

    def client():
        for number in range(15):
            before = pid_of(pool)
            pool.reconnect(grace=60)
            assert pool.query("select %s, pg_backend_pid() <> %s", [number, before]) == [(number, True)]

    for result in [in_thread(client) for _ in range(8)]:
        result(120)
    assert_whole(pool)


@pytest.mark.long
def test_reconnect_at_every_point_where_a_signal_handler_can_run(server, follow):
    pool = follow(server.conninfo(), min_size=1, timeout=30, open=True)
    previous = signal.signal(signal.SIGUSR1, lambda *args: pool.reconnect(grace=60))

    def strike(frame, event, arg):
        nonlocal countdown
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            countdown -= 1
            if countdown == 0:
                signal.raise_signal(signal.SIGUSR1)

    point = countdown = 0
    while countdown <= 0:
        before = pid_of(pool)
        countdown = point = point + 1
        sys.setprofile(strike)
        try:
            with pool.connection() as conn:
                conn.execute("select 1")
        finally:
            sys.setprofile(None)
        assert countdown > 0 or pid_of(pool) != before, point
        check_invariants(pool._handle.local().state)
    signal.signal(signal.SIGUSR1, previous)
    assert point > 30
