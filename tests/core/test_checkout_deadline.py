"""`syncpool.deadline` ends the wait for a connection, and is no verdict on the server."""

import contextvars
import threading

import pytest
from psycopg.errors import SerializationFailure

from syncpool import DeadlineExceeded, PoolTimeout, deadline
from syncpool._runtime import threads
from syncpool._runtime.deadlines import current_limit

from ..helpers import closes, pid_of, stopped, until

pytestmark = pytest.mark.quick

WAYS = {
    "connection": lambda pool: pool.connection().__enter__(),
    "getconn": lambda pool: pool.getconn(),
    "query": lambda pool: pool.query("select 1"),
    "run": lambda pool: pool.run(print),
}


def test_deadline_ends_the_wait_in_the_queue(make_pool):
    pool, events = make_pool(min_size=1, timeout=600, open=True), []
    pool.add_listener(events.append)
    with pool.connection():
        for way in WAYS.values():
            with deadline(0.05), pytest.raises(PoolTimeout, match=r"the deadline of 0\.05 s"):
                way(pool)
        with deadline(600), pytest.raises(PoolTimeout, match=r"within 0\.01 s"):
            pool.getconn(0.01)
    assert [event.refused_by for event in events if event.kind == "refusal"] == ["deadline"] * 4
    assert (pool.metrics().timeouts, pool.metrics().refusals["deadline"]) == (5, 4)


def test_checkout_after_the_deadline_takes_no_connection(make_pool):
    warm, cold = make_pool(open=True), make_pool()
    with deadline(0):
        for pool in (warm, cold):
            for way in WAYS.values():
                with pytest.raises(PoolTimeout, match="the deadline of 0 s passed"):
                    way(pool)
        assert "the deadline of 0 s" in warm.health().reason
    assert (warm.metrics().checkouts, warm.metrics().idle) == (0, 1)
    assert cold.metrics().connecting + cold.metrics().total == 0


def test_deadline_does_not_open_the_breaker_and_bounds_wait(make_pool, server):
    pool = make_pool(timeout=600)
    with stopped(server):
        with deadline(0.1), pytest.raises(PoolTimeout, match="before the deadline"):
            pool.wait(600)
        until(lambda: pool.metrics().connect_errors >= 3)
        with deadline(0.02), pytest.raises(PoolTimeout, match="the deadline"):
            pool.getconn()
        assert not pool.metrics().breaker_open


def test_long_deadline_does_not_bypass_the_breaker(make_pool, server):
    pool = make_pool(timeout=0.1)
    with stopped(server):
        pool.open()
        until(lambda: pool.metrics().breaker_open)
        with deadline(600), pytest.raises(PoolTimeout):
            pool.getconn()
    assert pool.metrics().refusals["deadline"] == 0


def test_deadline_that_ends_during_a_ping_keeps_the_connection(make_pool, relay):
    pool = make_pool(relay.conninfo, min_size=1, timeout=600, ping_after=0, open=True)
    pid = pid_of(pool)
    relay.freeze()
    with deadline(0.02), pytest.raises(PoolTimeout, match="the deadline"):
        pool.getconn()
    relay.thaw()
    assert (pid_of(pool), closes(pool)) == (pid, {})


def test_run_does_not_pause_or_try_again_past_the_deadline(pool, monkeypatch):
    monkeypatch.setattr("syncpool._pool.retry.backoff", lambda failures: 601)
    calls = []

    def conflict(conn):
        calls.append(conn)
        raise SerializationFailure

    with deadline(600), pytest.raises(SerializationFailure):
        pool.run(conflict)
    assert len(calls) == 1


def test_pools_threads_have_no_deadline_even_where_threads_inherit_the_context(monkeypatch):
    class Inheriting(threading.Thread):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.inherited = contextvars.copy_context()

        def run(self):
            self.inherited.run(super().run)

    seen = []
    monkeypatch.setattr(threading, "Thread", Inheriting)
    with deadline(600):
        threads.start("syncpool-test", lambda: seen.append(current_limit()))
    assert until(lambda: seen) == [None]


def test_connect_on_the_callers_thread_has_no_deadline(make_pool, monkeypatch):
    monkeypatch.setattr("syncpool._runtime.fork.forks_in_c", lambda: True)
    seen = []
    pool = make_pool(configure=lambda conn: seen.append((threading.get_ident(), current_limit())))
    with deadline(600), pool.connection():
        assert seen == [(threading.get_ident(), None)]


def test_loan_that_a_deadline_stops_is_counted_and_heard(pool):
    events = []
    with pool.connection(label="page") as conn:
        pool.add_listener(events.append)
        for _ in range(2):
            with pytest.raises(DeadlineExceeded), deadline(0):
                conn.execute("select 1")
        conn.rollback()
    assert (events[0].refused_by, events[0].label) == ("deadline", "page")
    assert isinstance(events[0].error, DeadlineExceeded)
    assert (pool.metrics().refusals["deadline"], pool.metrics().timeouts) == (1, 0)
