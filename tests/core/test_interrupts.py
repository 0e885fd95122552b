"""Interrupts, wherever they strike, lose no slot and lend no half-used connection."""

import gc
import itertools
import signal
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import syncpool

from ..helpers import assert_whole, ids, in_thread, one, sleeping, until
from .test_state import check_invariants

pytestmark = pytest.mark.quick

PACKAGE = str(Path(syncpool.__file__).parent)


class Alarm(Exception):
    pass


@contextmanager
def interrupted(error, when):
    """Have a real signal's handler raise `error` in this thread, once `when()` has returned."""

    def handler(*args):
        raise error

    previous = signal.signal(signal.SIGUSR1, handler)
    main = threading.get_ident()
    try:
        with pytest.raises(error):
            sender = in_thread(lambda: (when(), signal.pthread_kill(main, signal.SIGUSR1)))
            yield
        sender()
    finally:
        signal.signal(signal.SIGUSR1, previous)


errors = pytest.mark.parametrize("error", [KeyboardInterrupt, Alarm])


@errors
@pytest.mark.posix("sends a POSIX signal")
def test_interrupt_in_a_wait(pool, error):
    with pool.connection():
        with interrupted(error, lambda: until(lambda: pool.metrics().waiting)):
            pool.getconn(timeout=60)
        assert pool.metrics().waiting == 0
    assert_whole(pool)


@errors
@pytest.mark.parametrize("way", ["block", "query"])
@pytest.mark.posix("sends a POSIX signal")
def test_interrupt_in_a_query(pool, server, table, error, way):
    sql = "insert into t select 1 from pg_sleep(600)"
    with interrupted(error, lambda: sleeping(server)):
        if way == "query":
            pool.query(sql)
        with pool.connection() as conn:
            conn.execute(sql)
    assert_whole(pool)
    assert ids(server) == []


@errors
@pytest.mark.posix("sends a POSIX signal")
def test_interrupt_in_a_return(make_pool, relay, error):
    pool = make_pool(relay.conninfo, min_size=1, open=True)
    frozen = threading.Event()
    session = pool._handle.local().state.snapshot().idle[0].resource
    committing = lambda: frozen.wait() and until(lambda: session.pgconn.transaction_status == 1)  # noqa: E731
    with interrupted(error, committing), pool.connection() as conn:
        conn.execute("set work_mem = '77MB'")
        relay.freeze()
        frozen.set()
    relay.thaw()
    assert pool.query("show work_mem") != [("77MB",)]
    assert_whole(pool)


def in_block(pool):
    with pool.connection() as conn:
        conn.execute("set work_mem = '77MB'")


def by_getconn(pool):
    conn = pool.getconn(settings={"work_mem": "77MB"})
    try:
        conn.execute("select 1")
    finally:
        pool.putconn(conn)


def by_query(pool):
    pool.query("select set_config('work_mem', '77MB', false) from generate_series(1, 1)")


def from_cold(pool):
    pool.drain()
    with pool.connection():
        pass


def under_a_limit(pool):
    with pool.connection(label="report") as conn:
        conn.execute("set work_mem = '77MB'")
        with suppress(syncpool.PoolTimeout):
            pool.getconn(0, label="report")


def in_an_overload(pool):
    with syncpool.deadline(600), pool.connection(), suppress(syncpool.TooManyRequests):
        pool.getconn()


@errors
@pytest.mark.parametrize("work", [in_block, by_getconn, by_query, from_cold, under_a_limit, in_an_overload])
@pytest.mark.slow
def test_interrupt_at_every_point_where_a_signal_handler_can_run(make_pool, work, error, monkeypatch):
    """Those are where one of the pool's functions is entered, and where a C function returns to one."""
    monkeypatch.setattr("syncpool._pool.overload.OVERLOAD_AFTER", 0)
    limits = {under_a_limit: {"label_limits": {"report": 1}}, in_an_overload: {"queue_target": 1e-9}}
    pool = make_pool(min_size=1, timeout=30, open=True, **limits.get(work, {}))

    def borrow():
        with suppress(syncpool.TooManyRequests):  # an abandoned loan has yet to be taken back
            return pool.getconn(label="report")

    def strike(frame, event, arg):
        nonlocal countdown
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            countdown -= 1
            if countdown == 0:
                raise error

    for point in itertools.count(1):
        countdown = point
        try:
            sys.setprofile(strike)
            work(pool)
        except error:
            pass
        finally:
            sys.setprofile(None)
        if countdown > 0:
            break
        if pool.metrics().in_use:
            gc.collect()
        check_invariants(pool._handle.local().state)
        conn = in_thread(until, borrow)()  # another thread, which would find the lock held
        assert one(conn, "show work_mem") == "4MB", point
        pool.putconn(conn)
    assert point > 30


def test_loan_returned_by_a_finalizer_does_no_io_under_the_lock(make_pool, relay):
    pool = make_pool(relay.conninfo, min_size=1, timeout=600)
    conn = pool.getconn()
    conn.execute("select 1")
    relay.freeze()
    with pool._handle.local().state._lock:
        pool.putconn(conn)
    relay.thaw()
    assert_whole(pool)


def test_interrupt_as_the_first_wait_begins_does_not_fail_the_next_borrower(pool, server, table):
    def strike(frame, event, arg):
        if event == "c_return" and getattr(arg, "__self__", None) is waiting_threads:
            raise KeyboardInterrupt

    def insert():
        with pool.connection() as conn:
            conn.execute("insert into t values (1)")

    with pytest.raises(KeyboardInterrupt), pool.connection() as conn:
        waiting_threads = conn._loan.session.waiting_threads
        try:
            sys.setprofile(strike)
            conn.execute("select 1")
        finally:
            sys.setprofile(None)
    in_thread(insert)()
    assert ids(server) == [1]
