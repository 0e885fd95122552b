"""Many threads at once."""

import itertools
import random
import sys
import threading
from contextlib import suppress

import psycopg
import pytest

from syncpool import PoolTimeout

from ..helpers import assert_whole, ids, in_thread, one, until
from .test_interrupts import PACKAGE
from .test_state import check_invariants


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.long
def test_random_operations_keep_every_invariant(make_pool, server, table, frequent_switches):
    pool = make_pool(min_size=1, max_size=4, max_idle=0.05, max_lifetime=0.5, ping_after=0.01, open=True)
    state = pool._handle.local().state
    borrowers, committed = {}, []

    def use(conn, number):
        pid = conn.info.backend_pid
        assert borrowers.setdefault(pid, number) == number
        try:
            assert one(conn, "select coalesce(current_setting('app.x', true), '')") == ""
            assert one(conn, "select set_config('app.x', %s, false)", [str(number)]) == str(number)
            conn.execute("insert into t values (%s)", [number])
        finally:
            del borrowers[pid]

    def step(rng, number):
        timeout = rng.choice([0, 0.001, 0.01, 30])
        match rng.choices(
            ["commit", "fail", "query", "empty", "abandon", "kill", "admin"], [8, 3, 5, 8, 1, 1, 1]
        )[0]:
            case "commit":
                with pool.connection(timeout) as conn:
                    use(conn, number)
                committed.append(number)
            case "fail":
                with suppress(psycopg.DataError), pool.connection(timeout) as conn:
                    use(conn, number)
                    conn.execute("select 1 / 0")
                with pytest.raises(psycopg.InterfaceError):
                    conn.execute("select 1")
            case "query":
                assert pool.query("select %s::int", [number], timeout=timeout) == [(number,)]
            case "empty":
                pool.putconn(pool.getconn(timeout))
            case "abandon":
                use(pool.getconn(timeout), number)
            case "kill":
                with pytest.raises(psycopg.OperationalError), pool.connection(timeout) as conn:
                    conn.execute("select pg_terminate_backend(pg_backend_pid())")
            case "admin":
                rng.choice(
                    [pool.drain, pool.check, lambda: pool.resize(rng.randint(0, 2), rng.randint(2, 4))]
                )()

    def work(seed):
        rng = random.Random(seed)
        for number in range(seed * 1000, seed * 1000 + 150):
            with suppress(PoolTimeout):
                step(rng, number)
            check_invariants(state)
            snapshot = state.snapshot()
            assert len(snapshot.entries) + len(snapshot.attempts) <= 4

    for worker in [in_thread(work, seed) for seed in range(12)]:
        worker(150)
    assert ids(server) == sorted(committed) != []
    until(lambda: pool.metrics().in_use == 0)
    assert_whole(pool)


@pytest.mark.long
def test_no_caller_waits_for_more_than_one_turn_of_the_others(make_pool):
    """A turn is counted in loans, not in seconds: how many others were served during one caller's wait."""
    pool = make_pool(min_size=4, timeout=60, open=True)
    state = pool._handle.local().state
    enqueue, overtaken = state.enqueue, []
    mine = threading.local()

    def noting(waiter, *args):
        with state._lock:
            mine.ended_before = state._counters.loans
            return enqueue(waiter, *args)

    def work():
        for _ in range(30):
            mine.ended_before = None
            with pool.connection() as conn:
                if mine.ended_before is not None:
                    overtaken.append(state._counters.loans - mine.ended_before)
                conn.execute("select pg_sleep(0.02)")

    state.enqueue = noting
    for worker in [in_thread(work) for _ in range(32)]:
        worker(120)
    assert len(overtaken) > 500
    assert max(overtaken) < 2 * 32


def test_two_threads_that_return_one_loan_return_it_once(pool, frequent_switches):
    def give_back(conn, together):
        together.wait()
        with suppress(ValueError):
            pool.putconn(conn)
            return True
        return False

    for _ in range(200):
        conn, together = pool.getconn(), threading.Barrier(2)
        conn.execute("select 1")
        assert sorted(result() for result in [in_thread(give_back, conn, together) for _ in "ab"]) == [0, 1]
    assert pool.metrics().connects == 1


def test_loan_is_returned_once_at_whichever_line_a_rival_return_cuts_in(pool):
    """The scheduler all but never switches threads inside a narrow window, so this tries each in turn."""

    def give_back():
        with suppress(ValueError):
            pool.putconn(conn)
            returns.append(threading.get_ident())

    def cut_in(frame, event, arg):
        nonlocal countdown
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            countdown -= 1
            if countdown == 0:
                in_thread(give_back)()
        return cut_in

    tracer, winners = sys.gettrace(), set()
    for point in itertools.count(1):
        conn, countdown, returns = pool.getconn(), point, []
        conn.execute("select 1")
        sys.settrace(cut_in)
        try:
            give_back()
        finally:
            sys.settrace(tracer)
        assert len(returns) == 1, point
        if countdown > 0:
            break
        winners.add("first" if returns == [threading.get_ident()] else "rival")
    assert winners == {"first", "rival"}
    assert pool.metrics().connects == 1
