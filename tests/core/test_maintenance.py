"""Idle time and lifetime, under a clock that the test moves."""

import time

import pytest
from freezegun import freeze_time

from ..helpers import backends, closes, one, pid_of, terminate, until

pytestmark = pytest.mark.quick


def burst(pool, size):
    for conn in [pool.getconn() for _ in range(size)]:
        pool.putconn(conn)


def test_idle_connections_are_closed_down_to_min_size(make_pool, clock):
    pool = make_pool(min_size=2, max_size=5)
    burst(pool, 5)
    clock.tick(29)
    clock.sweep(pool)
    assert closes(pool) == {}
    clock.tick(2)
    until(lambda: closes(pool) == {"idle": 3})
    clock.tick(600)
    clock.sweep(pool)
    assert pool.metrics().total == 2


def test_trickle_after_a_burst_lets_the_pool_shrink(make_pool, clock):
    pool = make_pool()
    burst(pool, 10)
    for _ in range(31):
        clock.tick(1)
        pool.query("select 1")
    until(lambda: pool.metrics().total == 1)


def test_lifetimes_are_jittered_and_the_pool_refills(make_pool, clock):
    pool = make_pool(min_size=20, open=True)
    ends = [slot.expires_at - slot.created_at for slot in pool._handle.local().state.snapshot().entries]
    assert 1620 <= min(ends) < max(ends) - 30 <= 1770
    clock.tick(1619)
    clock.sweep(pool)
    assert closes(pool) == {}
    clock.tick(182)
    until(lambda: closes(pool) == {"lifetime": 20} and pool.metrics().idle == 20)


def test_neither_limit_ends_a_live_loan(pool, clock):
    with pool.connection(leak_threshold=None) as conn:
        clock.tick(10_000)
        clock.sweep(pool)
        assert one(conn, "select 1") == 1
    assert closes(pool) == {"lifetime": 1}


def test_expired_connection_is_not_lent_even_if_the_reaper_never_runs(make_pool, clock, monkeypatch):
    monkeypatch.setattr("syncpool._pool.maintenance.Maintenance.sweep", lambda self: None)
    pool = make_pool(min_size=1)
    first = pid_of(pool)
    clock.tick(1801)
    assert pid_of(pool) != first


def test_none_turns_the_limits_off(make_pool, clock):
    pool = make_pool(min_size=0, max_idle=None, max_lifetime=None)
    first = pid_of(pool)
    clock.tick(10**7)
    clock.sweep(pool)
    assert pid_of(pool) == first


def test_application_that_freezes_time_does_not_confuse_the_pool(pool):
    first = pid_of(pool)
    with freeze_time("2040-01-01"), pool.connection() as conn:
        time.sleep(0.6)  # the reaper comes by
        assert conn.info.backend_pid == first
    assert (pid_of(pool), pool.metrics().leaks) == (first, 0)


@pytest.mark.parametrize("ending", ["lifetime", "lost"])
def test_unused_pool_stops_logging_in_unless_min_size_was_given(make_pool, server, clock, ending):
    lazy, fixed = make_pool(open=True), make_pool(min_size=1, open=True)

    def end_connections(pool):
        before = sum(closes(pool).values())
        if ending == "lifetime":
            clock.tick(1801)
        else:
            terminate(server, *backends(server))
            pool.check()
        until(lambda: clock.sweep(pool) or sum(closes(pool).values()) > before)

    end_connections(fixed)
    until(lambda: fixed.metrics().idle == 1)
    fixed.close()
    until(lambda: lazy.check() or not lazy.metrics().total)
    clock.sweep(lazy)
    assert (lazy.metrics().connects, lazy.metrics().connecting) == (1, 0)

    assert lazy.query("select 1") == [(1,)]
    end_connections(lazy)
    until(lambda: lazy.metrics().idle == 1)  # it has been used, so it is refilled once
    end_connections(lazy)
    clock.sweep(lazy)
    assert (lazy.metrics().connects, lazy.metrics().connecting, lazy.metrics().total) == (3, 0, 0)
