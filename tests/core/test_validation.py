"""Dead and frozen connections are not lent."""

import time

import psycopg
import pytest

from syncpool import ConnectionPool, PoolTimeout

from ..helpers import assert_whole, backends, closes, one, pid_of, stopped, terminate, until

pytestmark = pytest.mark.quick


def warm(pool):
    """Use every connection once. Gives their backends."""
    loans = [pool.getconn() for _ in range(pool.max_size)]
    pids = {one(conn, "select pg_backend_pid()") for conn in loans}
    for conn in loans:
        pool.putconn(conn)
    return pids


@pytest.mark.parametrize("ping_after", [0, 1, 600])
def test_killed_idle_connections_are_not_lent(make_pool, server, ping_after):
    pool = make_pool(min_size=5, ping_after=ping_after)
    killed = warm(pool)
    terminate(server, *killed)
    assert not killed & warm(pool)


def test_connection_killed_with_its_reset_unread_is_not_lent(pool, server):
    killed = pid_of(pool)
    terminate(server, killed)
    assert pid_of(pool) != killed


def test_idle_session_timeout_fails_no_request(make_pool, server):
    pool = make_pool(min_size=0, ping_after=600, settings={"idle_session_timeout": "500ms"})
    first = pid_of(pool)
    until(lambda: first not in backends(server))
    assert pid_of(pool) != first


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_restart_between_requests_fails_none(make_pool, server, mode):
    pool = make_pool(min_size=3, ping_after=600)
    warm(pool)
    with stopped(server, mode):
        pass
    assert_whole(pool)


def test_notification_on_an_idle_socket_is_not_taken_for_a_goodbye(make_pool, server):
    pool = make_pool(min_size=1, reset_session=False)
    pool.query("listen news")
    first = pid_of(pool)
    server.sql("notify news")
    assert pid_of(pool) == first


@pytest.mark.long
def test_frozen_connections_cost_one_probe_between_them(make_pool, relay):
    pool = make_pool(relay.conninfo, min_size=10, open=True)
    frozen = warm(pool)
    relay.freeze()
    time.sleep(1.1)  # past ping_after
    assert pid_of(pool) not in frozen
    until(lambda: closes(pool) == {"unresponsive": 10})


def test_checkout_ends_by_its_deadline_when_everything_is_frozen(make_pool, relay):
    pool = make_pool(relay.conninfo, min_size=2, ping_after=0, open=True, kwargs={"connect_timeout": 600})
    relay.hang_new = True
    relay.freeze()
    with pytest.raises(PoolTimeout):
        pool.getconn(timeout=0.5)
    relay.hang_new = False
    relay.drop()
    assert_whole(pool)


@pytest.mark.parametrize(("ping_after", "trips"), [(600, 0), (0, 5)])
def test_ping_after_decides_whether_a_checkout_makes_a_round_trip(make_pool, relay, ping_after, trips):
    pool = make_pool(relay.conninfo, min_size=1, ping_after=ping_after, open=True)
    link = relay.links[-1]
    before = link.round_trips
    for _ in range(5):
        pool.putconn(pool.getconn())
    assert link.round_trips - before == trips


def test_failing_check_discards_the_connection_and_tries_another(make_pool):
    seen = []

    def check(conn):
        seen.append(one(conn, "select pg_backend_pid()"))
        if len(seen) == 1:
            raise RuntimeError("not this one")

    pool = make_pool(min_size=1, check=check)
    with pool.connection() as conn:
        assert conn.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
        assert conn.info.backend_pid == seen[1] != seen[0]
    assert closes(pool) == {"check_failed": 1}


def test_check_that_always_fails_is_named_in_the_timeout(make_pool):
    pool = make_pool(min_size=1, open=True, check=lambda conn: 1 / 0)
    with pytest.raises(PoolTimeout, match="division by zero"):
        pool.getconn(timeout=0.5)


def test_slow_check_does_not_outlast_the_deadline(make_pool):
    pool = make_pool(min_size=1, open=True, check=lambda conn: conn.execute("select pg_sleep(600)"))
    with pytest.raises(PoolTimeout):
        pool.getconn(timeout=0.3)


def test_check_method_replaces_dead_connections(make_pool, server):
    pool = make_pool(min_size=3)
    terminate(server, min(warm(pool)))
    pool.check()
    assert closes(pool) == {"lost": 1}
    until(lambda: pool.metrics().idle == 3)


def test_check_connection_works_on_any_connection(make_pool, server):
    assert make_pool(check=ConnectionPool.check_connection).query("select 1") == [(1,)]
    with psycopg.connect(server.conninfo()) as conn:
        ConnectionPool.check_connection(conn)
        assert conn.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
        terminate(server, conn.info.backend_pid)
        with pytest.raises(psycopg.OperationalError):
            ConnectionPool.check_connection(conn)


def test_caller_in_a_hurry_does_not_cost_the_pool_its_connections(make_pool, relay):
    pool = make_pool(relay.conninfo, min_size=3, ping_after=0)
    pids = warm(pool)
    relay.delay = 0.2
    with pytest.raises(PoolTimeout):
        pool.getconn(timeout=0.01)
    relay.delay = 0
    assert warm(pool) == pids
