"""Events, metrics and logs."""

import dataclasses
import gc
import logging
import weakref
from contextlib import contextmanager

import pytest

from syncpool import CloseReason, EventKind, PoolTimeout

from .helpers import assert_whole, backends, in_thread, stopped, until

pytestmark = pytest.mark.quick


def test_listener_hears_each_kind_of_event(make_pool, server):
    pool = make_pool(min_size=0, max_size=1, name="shop")
    events = []
    pool.add_listener(events.append)

    def heard(kind):
        return until(lambda: [event for event in events if event.kind == kind])[0]

    with pool.connection(label="report", leak_threshold=0.01):
        assert "possible leak" in heard("leak").message
        with pytest.raises(PoolTimeout) as caught:
            pool.getconn(timeout=0)
    pool.drain()
    with stopped(server), pytest.raises(PoolTimeout):
        pool.getconn(timeout=0.1)
    assert "connection to server at" in str(heard("error").error)
    assert [event.kind for event in events[:6]] == [
        "connect",
        "checkout",
        "leak",
        "timeout",
        "return",
        "close",
    ]
    assert {event.kind for event in events} == set(EventKind) - {EventKind.FAILOVER, EventKind.REFUSAL}
    assert {event.pool for event in events} == {"shop"}
    assert heard("timeout").error is caught.value
    assert heard("close").reason is CloseReason.DRAINED
    assert (heard("return").label, heard("return").duration > 0.01) == ("report", True)


def test_failing_listener_harms_nothing(make_pool, caplog):
    pool = make_pool(max_size=2)
    events = []
    pool.add_listener(lambda event: 1 / 0)
    pool.add_listener(events.append)
    assert_whole(pool)
    assert "a listener failed" in caplog.text
    pool.remove_listener(events.append)
    pool.query("select 1")
    assert [event.kind for event in events].count("checkout") == 2


def test_listener_may_use_the_pool_from_another_thread(make_pool):
    pool = make_pool()
    seen = []
    pool.add_listener(lambda event: seen.append(in_thread(pool.metrics)(10).total))
    pool.query("select 1")
    pool.close()
    assert seen == [1, 1, 1, 0]


def test_no_spare_connect_is_made_while_a_listener_hears_of_the_first(make_pool):
    pool = make_pool(timeout=60)
    connecting = []

    def sweep(event):
        if event.kind == "connect" and not connecting:
            pool._handle.local().maintenance.sweep()
            metrics = pool.metrics()
            connecting.append(metrics.connecting + metrics.total - 1)

    pool.add_listener(sweep)
    pool.query("select 1")
    assert connecting == [0]


def test_metrics_give_the_state_and_the_times(make_pool, clock):
    pool = make_pool(min_size=2, open=True, leak_threshold=None, timeout=60)
    with pool.connection(), pool.connection():
        waiter = in_thread(pool.query, "select 1")
        until(lambda: pool.metrics().waiting)
        clock.tick(3)
        busy = pool.metrics()
    waiter()
    calm = pool.metrics()
    assert (busy.total, busy.idle, busy.in_use, busy.waiting, busy.checkouts) == (2, 0, 2, 1, 2)
    assert (calm.total, calm.idle, calm.in_use, calm.waiting, calm.checkouts) == (2, 2, 0, 0, 3)
    assert (calm.queued, calm.connects) == (1, 2)
    assert (calm.wait_time.count, calm.wait_time.max, calm.wait_time.mean) == pytest.approx((3, 3, 1))
    assert (calm.checkout_duration.count, calm.checkout_duration.total) == pytest.approx((3, 6))
    assert (calm.connection_age.count, calm.connection_age.max) == pytest.approx((2, 3))
    with pytest.raises(dataclasses.FrozenInstanceError):
        calm.total = 0


def test_stats_have_psycopg_pools_names(pool):
    pool.query("select 1")
    assert pool.get_stats().items() >= {"pool_size": 1, "requests_num": 1, "connections_num": 1}.items()
    assert pool.pop_stats()["requests_num"] == 1
    assert pool.get_stats().items() >= {"pool_available": 1, "requests_num": 0}.items()
    assert pool.metrics().checkouts == 1


def test_healthy_pool_logs_nothing_above_debug(make_pool, caplog):
    caplog.set_level(logging.INFO)
    with make_pool(max_size=3) as pool:
        assert_whole(pool)
        pool.drain()
        pool.query("select 1")
    assert caplog.records == []


def test_outage_is_two_warnings(make_pool, server, caplog):
    pool = make_pool()
    with stopped(server):
        pool.open()
        until(lambda: pool.metrics().connect_errors >= 4)
    until(lambda: len(caplog.messages) == 2)
    assert "can't connect" in caplog.messages[0]
    assert "connected again" in caplog.messages[1]


@contextmanager
def handling(emit):
    """Give each line of every logger to `emit`, as a handler that catches nothing does."""
    handler = logging.Handler()
    handler.emit = emit
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def test_log_handler_that_borrows_costs_no_slot_and_breaks_no_return(make_pool, capsys):
    pool, lines, kept = make_pool(max_size=2), [], []

    def write_to_the_database(record):
        lines.append(record.getMessage())
        kept.append(pool.getconn(leak_threshold=None))  # as Django does for a thread

    with handling(write_to_the_database), pool.connection(leak_threshold=0.01):
        until(lambda: lines)
    assert ("possible leak" in lines[0], "came back" in lines[1], kept) == (True, True, [])
    assert_whole(pool)
    printed = capsys.readouterr().err
    assert "came back" in printed and "QueueHandler" in printed


def test_log_handler_that_raises_breaks_no_return(pool, capsys):
    pool.add_listener(lambda event: 1 / 0)
    with handling(lambda record: 1 / 0):
        assert pool.query("select 1") == [(1,)]
    assert "a listener failed" in capsys.readouterr().err


def test_listener_that_borrows_is_refused_at_once(make_pool, caplog):
    pool, kept = make_pool(max_size=1, timeout=10), []
    pool.add_listener(lambda event: kept.append(pool.getconn()))
    assert pool.query("select 1") == [(1,)]
    assert (kept, pool.metrics().timeouts) == ([], 0)
    assert "lends nothing to a listener" in caplog.text


def test_log_handler_that_waits_for_a_connection_gets_the_one_that_ends_an_outage(make_pool, server):
    pool, rows = make_pool(max_size=1, timeout=10), []
    with stopped(server):
        pool.open()
        until(lambda: pool.metrics().connect_errors >= 2)
        with handling(lambda record: record.name == "shop" and rows.extend(pool.query("select 1"))):
            logged = in_thread(logging.getLogger("shop").error, "the application's own line")
            until(lambda: pool.metrics().waiting)
            server.start()
            logged()
        server.stop()
    assert rows == [(1,)]


def test_log_handler_that_waits_for_a_connection_gets_the_room_of_a_failed_reset(make_pool):
    pool, rows, failures = (
        make_pool(max_size=1, timeout=10, reset=lambda conn: 1 / failures.pop()),
        [],
        [1, 0],
    )
    with handling(lambda record: record.name == "shop" and rows.extend(pool.query("select 1"))):
        with pool.connection():
            logged = in_thread(logging.getLogger("shop").error, "the application's own line")
            until(lambda: pool.metrics().waiting)
        logged()
    assert rows == [(1,)]


def test_putconn_warns_only_when_it_rolls_back(pool, caplog):
    for end in ("commit", "rollback", "close", "fileno"):
        assert caplog.messages == []
        conn = pool.getconn()
        conn.execute("select 1")
        getattr(conn, end)()
        pool.putconn(conn)
    (message,) = caplog.messages
    assert f"putconn() at {__file__}" in message and "rolled back an open transaction" in message


def test_returned_connection_keeps_neither_a_dropped_pool_nor_its_session(server, pool_class):
    pool = pool_class(server.conninfo())
    with pool.connection() as conn:
        cursor = conn.execute("select 1")
    dropped = weakref.ref(pool)
    del pool
    until(lambda: gc.collect() is not None and dropped() is None and not backends(server), patience=10)
    assert cursor.fetchall() == [(1,)]
    conn.close()
