"""The interface: lending, opening, closing and resizing."""

import _thread
import gc
import itertools
import os
import sys
import threading
import weakref
from types import SimpleNamespace

import psycopg
import pytest
from psycopg.rows import dict_row

import syncpool
from syncpool import CommitOutcomeUnknown, PoolClosed, PoolTimeout, Router, TooManyRequests

from .helpers import assert_whole, backends, closes, ids, in_thread, one, pid_of, run_python, sleeping, until

pytestmark = pytest.mark.quick


def test_block_commits_on_success_and_rolls_back_on_error(pool, server, table):
    with pool.connection() as conn:
        conn.execute("insert into t values (1)")
    with pytest.raises(ZeroDivisionError), pool.connection() as conn:
        conn.execute("insert into t values (2)")
        raise ZeroDivisionError
    assert ids(server) == [1]
    assert pool.metrics().connects == 1


def test_putconn_rolls_back_what_was_not_committed(pool, server, table):
    conn = pool.getconn()
    conn.execute("insert into t values (1)")
    conn.commit()
    conn.execute("insert into t values (2)")
    pool.putconn(conn)
    assert pool.query("select id from t") == [(1,)]


@pytest.mark.posix("counts POSIX descriptors")
def test_making_a_pool_starts_no_thread_and_opens_no_socket(server, pool_class):
    script = f"""
        import sys, threading, psutil, syncpool
        before = psutil.Process().num_fds()
        pool = syncpool.{pool_class.__name__}(sys.argv[1], min_size=3)
        pool.metrics(), pool.get_stats(), repr(pool), pool.resize(2), pool.drain(), pool.check()
        print(threading.active_count(), psutil.Process().num_fds() - before, pool.query("select 1"))
    """
    assert run_python(script, server.conninfo()) == "1 0 [(1,)]\n"


def test_open_true_connects_before_it_returns(make_pool):
    assert make_pool(min_size=3, open=True).metrics().idle == 3


def test_open_false_lends_nothing_until_opened(make_pool):
    pool = make_pool(open=False)
    with pytest.raises(PoolClosed, match=r"call open\(\)"):
        pool.getconn()
    assert pool.closed
    with pool:
        assert pool.query("select 1") == [(1,)]
    assert pool.closed


def test_wait_proves_a_connection_even_with_min_size_zero(make_pool):
    pool = make_pool(min_size=0)
    pool.wait()
    assert pool.metrics().connects == 1


@pytest.mark.parametrize(
    ("given", "sizes"),
    [({}, (1, 10)), ({"min_size": 4}, (4, 4)), ({"min_size": 0}, (0, 10)), ({"max_size": 3}, (1, 3))],
)
def test_sizes(make_pool, given, sizes):
    pool = make_pool(**given)
    assert (pool.min_size, pool.max_size) == sizes


def test_closed_pool_refuses_every_use(pool):
    pool.close()
    pool.close()
    for use in (pool.getconn, pool.open, pool.wait, lambda: pool.query("select 1")):
        with pytest.raises(PoolClosed, match="make a new one"):
            use()
    assert pool.metrics().total == 0


def test_close_sends_waiters_away(pool):
    conn = pool.getconn()
    waiter = in_thread(pool.getconn, timeout=600)
    until(lambda: pool.metrics().waiting)
    pool.close()
    with pytest.raises(PoolClosed):
        waiter()
    assert one(conn, "select 1") == 1
    pool.putconn(conn)
    assert closes(pool) == {"pool_closed": 1}


def test_close_lets_a_loan_finish(pool, server, table):
    def work():
        with pool.connection() as conn:
            until(lambda: pool.closed)
            conn.execute("insert into t values (1)")

    worker = in_thread(work)
    until(lambda: pool.metrics().checkouts)
    pool.close(timeout=60)
    worker()
    assert ids(server) == [1]


def test_close_cuts_a_loan_that_overstays_and_cancels_its_query(pool, server, table):
    def work():
        with pool.connection() as conn:
            conn.execute("insert into t values (1)")
            conn.execute("select pg_sleep(600)")

    worker = in_thread(work)
    sleeping(server)
    pool.close(timeout=0)
    with pytest.raises(psycopg.OperationalError, match="the pool was closed") as caught:
        worker()
    assert not isinstance(caught.value, CommitOutcomeUnknown)
    until(lambda: not backends(server))
    assert ids(server) == []


def test_cut_autocommit_statement_has_an_unknown_outcome(pool, server):
    worker = in_thread(pool.query, "select pg_sleep(600)")
    sleeping(server)
    pool.close(timeout=0)
    with pytest.raises(CommitOutcomeUnknown):
        worker()


def test_double_return_is_refused_and_leaves_the_next_loan_alone(pool):
    first = pool.getconn()
    pool.putconn(first)
    with pool.connection() as second:
        with pytest.raises(ValueError, match="only once"):
            pool.putconn(first)
        assert (pool.metrics().in_use, pool.metrics().idle) == (1, 0)
        assert one(second, "select 1") == 1


def test_returning_inside_the_block_is_an_error_and_commits_nothing(pool, server, table):
    with pytest.raises(ValueError, match="only once"), pool.connection() as conn:
        conn.execute("insert into t values (1)")
        pool.putconn(conn)
    assert ids(server) == []
    assert_whole(pool)


def test_foreign_connection_is_refused(pool, make_pool, server):
    other = make_pool(name="other")
    with other.connection() as conn, pytest.raises(ValueError, match=r"comes from .*'other'"):
        pool.putconn(conn)
    with psycopg.connect(server.conninfo()) as conn, pytest.raises(ValueError, match="not come from a pool"):
        pool.putconn(conn)
    with pytest.raises(ValueError, match="NoneType"):
        pool.putconn(None)
    assert pool.metrics().total == pool.metrics().idle == 1


def test_closing_a_lease_replaces_its_connection(pool):
    conn = pool.getconn()
    first = conn.info.backend_pid
    conn.close()
    assert pid_of(pool) != first
    pool.putconn(conn)
    assert closes(pool) == {"closed_by_borrower": 1}


def test_close_returns_keeps_the_connection_and_never_loses_a_broken_one(make_pool):
    pool = make_pool(min_size=1, close_returns=True)
    conn = pool.getconn()
    first = conn.info.backend_pid
    conn.close()
    conn = pool.getconn()
    assert conn.info.backend_pid == first
    with pytest.raises(psycopg.OperationalError):
        conn.execute("select pg_terminate_backend(pg_backend_pid())")
    conn.close()
    assert_whole(pool)


def test_with_on_a_lease_commits_and_keeps_the_loan(pool, server, table):
    conn = pool.getconn()
    with conn:
        conn.execute("insert into t values (1)")
    assert ids(server) == [1]
    assert not conn.closed
    pool.putconn(conn)


def test_waiters_are_served_in_order_of_arrival(pool):
    served = []

    def borrow(number):
        with pool.connection(timeout=60):
            served.append(number)

    with pool.connection():
        waiters = []
        for number in range(8):
            waiters.append(in_thread(borrow, number))
            until(lambda: pool.metrics().waiting == len(waiters))
    borrow("newcomer")
    for waiter in waiters:
        waiter()
    assert served == [*range(8), "newcomer"]


def test_timeout_of_a_full_pool_names_its_holders(pool):
    def hog():
        return pool.getconn(label="export")

    conn = in_thread(hog, name="greedy")()
    with pytest.raises(PoolTimeout) as caught:
        pool.getconn(timeout=0.05)
    assert caught.match(r"within 0.05 s: the pool is full.*raise max_size")
    assert caught.match(r"\d\.\d s: thread 'greedy', label 'export', borrowed at .*test_pool.py:\d+ in hog")
    assert isinstance(caught.value, psycopg.OperationalError)
    pool.putconn(conn)
    assert (pool.metrics().waiting, pool.metrics().timeouts) == (0, 1)


def test_timeout_zero_takes_what_is_idle_and_never_waits(pool):
    with pool.connection(timeout=0), pytest.raises(PoolTimeout):
        pool.getconn(timeout=0)


def test_max_waiting_sheds_load_at_once(make_pool):
    pool = make_pool(min_size=1, max_waiting=1, timeout=600)
    with pool.connection():
        waiter = in_thread(pool.query, "select 1")
        until(lambda: pool.metrics().waiting)
        with pytest.raises(TooManyRequests, match="max_waiting=1"):
            pool.getconn()
    assert waiter() == [(1,)]
    assert pool.metrics().shed == 1


def test_resize_serves_waiters_and_sheds_surplus(pool):
    pool._handle.local().maintenance.sweep = lambda: None  # it would serve the waiter too, only later
    first = pool.getconn()
    waiter = in_thread(pool.getconn, timeout=60)
    until(lambda: pool.metrics().waiting)
    pool.resize(1, 2)
    second = waiter()
    pool.resize(1, 1)
    assert one(first, "select 1") == one(second, "select 1") == 1
    pool.putconn(first)
    pool.putconn(second)
    assert (pool.metrics().total, closes(pool)) == (1, {"resized": 1})


def test_drain_replaces_idle_and_lent_connections(make_pool, server):
    pool = make_pool(min_size=2, open=True)
    with pool.connection() as conn:
        old = {conn.info.backend_pid, pid_of(pool)}
        pool.drain()
        assert one(conn, "select 1") == 1
    until(lambda: not backends(server) & old)
    assert closes(pool) == {"drained": 2}
    assert_whole(pool)


def test_kwargs_and_connection_class_reach_the_lease(make_pool):
    class Shop(psycopg.Connection):
        __slots__ = ("region",)

        @classmethod
        def connect(cls, conninfo="", *, region, **kwargs):
            conn = super().connect(conninfo, **kwargs)
            conn.region = region
            return conn

    pool = make_pool(min_size=1, connection_class=Shop, kwargs={"region": "eu", "row_factory": dict_row})
    for _ in range(2):
        with pool.connection() as conn:
            assert isinstance(conn, Shop)
            assert conn.region == "eu"
            assert conn.execute("select 1 as n").fetchone() == {"n": 1}
            conn.region = "us"


def test_dropped_pool_closes_its_connections_and_ends_its_threads(server, pool_class):
    pool = pool_class(server.conninfo(), min_size=2, open=True)
    pool.query("select 1")
    ref = weakref.ref(pool)
    del pool
    until(lambda: gc.collect() >= 0 and ref() is None and not backends(server))
    until(lambda: not any(thread.name.startswith("syncpool") for thread in threading.enumerate()))


@pytest.mark.parametrize("ending", ["", "conn = pool.getconn(); conn.execute('select 1')"])
def test_script_that_never_closes_its_pool_exits_and_prints_nothing(server, pool_class, ending):
    script = f"""
        import sys, syncpool
        pool = syncpool.{pool_class.__name__}(sys.argv[1], max_size=3)
        pool.query("select 1")
        {ending}
    """
    assert run_python(script, server.conninfo(), PYTHONWARNINGS="error", PYTHONDEVMODE="1") == ""


def test_pool_can_be_used_first_in_an_atexit_handler(server, pool_class):
    script = f"""
        import atexit, sys, syncpool
        pool = syncpool.{pool_class.__name__}(sys.argv[1])
        atexit.register(lambda: print(pool.query("select 1")))
    """
    assert run_python(script, server.conninfo()) == "[(1,)]\n"


def test_pool_can_be_called_with_no_python_frame_above_it(pool):
    _thread.start_new_thread(pool.query, ("select 1",))  # as gevent.spawn(pool.query, ...) does
    until(lambda: pool.metrics().checkout_duration.count == 1)


@pytest.mark.parametrize("kind", ["connection", "primary", "replica"])
def test_second_entry_of_one_block_raises_and_leaves_the_first_whole(make_pool, server, table, kind):
    with Router(server.conninfo()) as router:
        block = make_pool().connection() if kind == "connection" else getattr(router, kind)()
        with block as conn:
            number = one(conn, "select 1" if kind == "replica" else "insert into t values (1) returning id")
            for enter in (block.__enter__, in_thread(block.__enter__)):
                with pytest.raises(RuntimeError, match="entered already"):
                    enter()
            assert one(conn, "select %s::int", [number]) == 1
        assert conn.closed
        assert ids(server) == ([] if kind == "replica" else [1])
        with block as conn:
            assert one(conn, "select 2") == 2


def test_block_that_is_still_waiting_cannot_be_entered_again(pool):
    block = pool.connection(timeout=600)
    with pool.connection():
        first = in_thread(block.__enter__)
        until(lambda: pool.metrics().waiting)
        with pytest.raises(RuntimeError, match="entered already"):
            in_thread(block.__enter__)()
    assert one(first(), "select 1") == 1
    block.__exit__(None, None, None)


def test_block_whose_checkout_failed_can_be_entered_again(pool):
    block = pool.connection(timeout=0)
    with pool.connection(), pytest.raises(PoolTimeout):
        block.__enter__()
    with block as conn:
        assert one(conn, "select 1") == 1


def test_resize_that_races_the_first_use_is_not_lost(make_pool):
    """The resize cuts in at each call that the first use makes, in turn."""

    def cut_in(frame, event, arg):
        nonlocal countdown
        if event == "call" and frame.f_code.co_filename.startswith(os.path.dirname(syncpool.__file__)):
            countdown -= 1
            if countdown == 0:
                pool.resize(0, 3)

    for point in itertools.count(1):
        pool, countdown = make_pool(min_size=0, max_size=1), point
        sys.setprofile(cut_in)
        try:
            pool.open()
        finally:
            sys.setprofile(None)
        if countdown > 0:
            break
        assert (pool.max_size, pool.metrics().max_size) == (3, 3), point
        pool.close()
    assert point > 5


@pytest.mark.parametrize("limit", [{"max_idle": 0}, {"max_lifetime": 1e-9}])
def test_wait_counts_a_connection_that_was_closed_for_its_age_at_once(make_pool, monkeypatch, limit):
    pool = make_pool(min_size=0, **limit)
    # The wait looks again only once the reaper has been by.
    monkeypatch.setattr(
        "syncpool._pool.maintenance.time",
        SimpleNamespace(sleep=lambda _: until(lambda: closes(pool) and is_empty())),
    )

    def is_empty():
        return not (pool.metrics().total or pool.metrics().connecting)

    pool.wait(10)
    assert pool.metrics().connects >= 1


@pytest.mark.parametrize("pool_class", [syncpool.ConnectionPool, syncpool.FailoverPool, Router])
def test_half_made_pool_has_a_repr(pool_class):
    with pytest.raises(ValueError, match="max_size") as caught:
        pool_class("", max_size=-1)
    shown = [repr(entry.locals["self"]) for entry in caught.traceback if entry.name == "__init__"]
    assert shown[0] == f"<{pool_class.__name__} [not initialised]>"
