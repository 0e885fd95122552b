import pytest

from tests.testbed.server import free_port

from ..helpers import assert_whole, closes, in_thread, stopped, until

pytestmark = pytest.mark.quick


def test_healthy_pool_is_ok_even_before_its_first_use(make_pool):
    health = make_pool().health(timeout=30)
    assert (health.status, health.ok, bool(health)) == ("ok", True, True)


def test_full_pool_answers_without_queueing(pool):
    with pool.connection():
        waiter = in_thread(pool.query, "select 1", timeout=60)
        until(lambda: pool.metrics().waiting)
        queued = pool.metrics().queued
        health = pool.health(timeout=600)
        assert (health.status, health.ok, pool.metrics().queued) == ("full", True, queued)
        assert "1 callers waiting" in health.reason
    waiter()


def test_stopped_server_is_down_and_then_ok_again(pool, server):
    with stopped(server):
        health = pool.health()
    assert (health.status, bool(health)) == ("down", False)
    assert server.password not in health.reason
    until(pool.health)


def test_frozen_connection_is_down_however_lately_it_was_used(make_pool, relay):
    pool = make_pool(relay.conninfo, min_size=1, ping_after=600, open=True)
    relay.freeze()
    assert pool.health(timeout=0.2).status == "down"
    relay.thaw()
    assert_whole(pool)


def test_pool_that_is_closed_during_the_check_is_closed(make_pool, server):
    pool = make_pool(server.conninfo(port=free_port()), timeout=600)
    health = in_thread(pool.health, timeout=600)
    until(lambda: pool.metrics().waiting)
    pool.close()
    assert health().status == "closed"


def test_closed_pool_and_bad_timeout(pool):
    pool.close()
    assert (pool.health().status, pool.health().ok) == ("closed", False)
    with pytest.raises(ValueError, match="timeout"):
        pool.health(-1)


def test_check_in_a_hurry_closes_no_connection(make_pool, relay):
    pool = make_pool(relay.conninfo, min_size=1, timeout=600, open=True)
    relay.delay = 0.2
    assert pool.health(timeout=0).status == "down"
    relay.delay = 0
    assert (pool.health(timeout=30).status, closes(pool)) == ("ok", {})
