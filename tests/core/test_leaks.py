"""Loans that sit unused are reported, and those that are abandoned are taken back."""

import gc
import re

import pytest

from syncpool import PoolTimeout

from ..helpers import assert_whole, closes, ids, in_thread, run_python, sleeping, until

pytestmark = pytest.mark.quick


def test_leak_is_reported_once_with_its_holder_and_again_when_it_comes_back(pool, clock, caplog):
    def forgetful():
        return pool.getconn(label="export\x1b[2J")

    conn = in_thread(forgetful, name="worker-7")()
    clock.tick(4)
    clock.sweep(pool)
    assert caplog.messages == []
    clock.tick(2)
    until(lambda: caplog.messages)
    clock.tick(60)
    clock.sweep(pool)
    pool.putconn(conn)
    warning, relief = caplog.messages
    assert re.search(
        r"on loan for 6.0 s.*'worker-7', label 'export\\x1b.*test_leaks.py:\d+ in forgetful", warning
    )
    assert "came back after 66.0 s" in relief
    assert pool.metrics().leaks == 1


def test_leak_stacks_gives_the_whole_stack(make_pool, clock, caplog):
    pool = make_pool(leak_stacks=True)

    def inner():
        with pool.connection():
            clock.tick(6)
            until(lambda: caplog.messages)

    inner()
    assert re.search(r"in test_leak_stacks_gives.*inner\(\).*in inner", caplog.messages[0], re.S)


@pytest.mark.parametrize(("threshold", "leaks"), [(None, 0), (100, 0), (1, 1)])
def test_loan_can_have_a_threshold_of_its_own(pool, clock, threshold, leaks):
    with pool.connection(leak_threshold=threshold):
        clock.tick(50 if leaks == 0 else 2)
        clock.sweep(pool)
    assert pool.metrics().leaks == leaks


def test_loan_that_is_busy_querying_is_no_leak(pool, server, clock):
    with pool.connection() as conn:
        for _ in range(5):
            conn.execute("select 1")
            clock.tick(3)
            clock.sweep(pool)
        worker = in_thread(conn.execute, "select pg_sleep(1)")
        sleeping(server)
        clock.tick(60)
        clock.sweep(pool)
        worker()
    assert pool.metrics().leaks == 0


def test_threads_that_end_without_returning_commit_nothing_and_lose_no_slot(make_pool, server, table, caplog):
    pool = make_pool(max_size=3, timeout=30)

    def careless(number):
        pool.getconn().execute("insert into t values (%s)", [number])

    for worker in [in_thread(careless, number) for number in range(9)]:
        worker()
    assert_whole(pool)
    assert ids(server) == []
    until(lambda: closes(pool) == {"abandoned": 9} and len(caplog.messages) == 9)
    assert all("never returned" in line and "in careless" in line for line in caplog.messages)


def test_loan_in_a_cycle_is_reclaimed_once_collected_and_a_cursor_keeps_it(pool):
    cursor = pool.getconn().cursor()
    gc.collect()
    assert cursor.execute("select 1").fetchone() == (1,)
    cycle = [cursor]
    cycle.append(cycle)
    with pool._handle.local().state._lock:  # the collector may run anywhere
        del cursor, cycle
        gc.collect()
        assert closes(pool) == {}  # closing is I/O, so it has to wait until the lock is free
    assert_whole(pool)


def test_failed_check_does_not_keep_an_abandoned_loan_alive(make_pool):
    verdicts = iter([0, 1, 1])
    pool = make_pool(min_size=1, check=lambda conn: 1 / next(verdicts))
    gc.disable()
    try:
        pool.getconn()
        assert_whole(pool)
    finally:
        gc.enable()


def test_holder_comes_with_its_backends_pid(make_pool, caplog):
    pool = make_pool(min_size=1, leak_threshold=0.05)
    with pool.connection() as conn:
        [(pid,)] = conn.execute("select pg_backend_pid()")
        with pytest.raises(PoolTimeout, match=f"backend pid {pid}$"):
            pool.getconn(timeout=0)
        until(lambda: re.search(f"possible leak.*backend pid {pid}", caplog.text))


@pytest.mark.parametrize(("sql", "is_reported"), [("insert into t values (1)", True), ("select 1", False)])
def test_write_that_is_uncommitted_at_exit_is_reported(server, table, sql, is_reported):
    program = """
        import logging, sys, syncpool
        logging.basicConfig(stream=sys.stdout)
        pool = syncpool.ConnectionPool(sys.argv[1])
        conn = pool.getconn()
        conn.execute(sys.argv[2])
    """
    log = run_python(program, server.conninfo(), sql)
    assert bool(re.search(r"not committed.*borrowed at <string>:5", log)) == is_reported
