"""`label_limits`: loans with a matching label share a few connections, and hold up nobody else."""

import gc
import time

import psycopg
import pytest

from syncpool import ConnectionPool, PoolClosed, PoolTimeout, deadline
from syncpool._pool.checkout import loans
from syncpool._pool.records import Reserved, Waiter

from ..helpers import assert_whole, in_thread, terminate, until
from .test_state import new_state

pytestmark = pytest.mark.quick

REPORT = "GET /reports/sales"


@pytest.fixture
def limited(make_pool):
    return lambda most=1, **options: make_pool(
        **{"max_size": 3, "timeout": 600, "label_limits": {"GET /reports/*": most}, **options}
    )


def hold_back(pool, function, *args, **terms):
    """Start a report on a thread, and return once it is held back."""
    before = pool.metrics().held_back
    result = in_thread(function, *args, label=REPORT, **terms)
    until(lambda: pool.metrics().held_back > before)
    return result


def test_caller_at_the_limit_gets_an_error_that_names_it(limited):
    pool, events = limited(2), []
    pool.add_listener(events.append)
    with pool.connection(label=REPORT), pool.connection(label="GET /reports/b"), pool.connection(label="x"):
        with pytest.raises(PoolTimeout, match=r"label_limits\['GET /reports/\*'\]=2") as caught:
            pool.getconn(0.01, label=REPORT)
        with deadline(0.2), pytest.raises(PoolTimeout, match=r"deadline of 0.2 s"):
            pool.getconn(label=REPORT)
    assert "2 on loan" in str(caught.value)
    event = next(event for event in events if event.kind == "refusal")
    assert (event.refused_by, event.label, event.error) == ("label_limits", REPORT, caught.value)
    metrics = pool.metrics()
    assert (metrics.timeouts, sum(metrics.refusals.values()), metrics.held_back) == (2, 2, 0)


def test_held_back_callers_hold_up_nobody_open_nothing_and_keep_their_order(limited):
    pool, order = limited(max_size=2, max_waiting=1), []
    with pool.connection(label=REPORT):
        reports = [hold_back(pool, pool.run, lambda conn, n=n: order.append(n)) for n in range(4)]
        metrics = pool.metrics()
        assert (metrics.waiting, metrics.total, metrics.connecting) == (0, 1, 0)
        with pool.connection():
            other = in_thread(pool.query, "select 1")
            until(lambda: pool.metrics().waiting)
        assert (other(), order) == ([(1,)], [])
    for report in reports:
        report()
    assert order == [0, 1, 2, 3]


def test_held_back_caller_is_not_overload(limited, monkeypatch):
    monkeypatch.setattr("syncpool._pool.overload.OVERLOAD_AFTER", 0.05)
    pool = limited(max_size=1, queue_target=0.01)
    with pool.connection(label=REPORT):
        report = hold_back(pool, pool.query, "select 1")
        time.sleep(0.2)  # longer than a queue may stand
        assert not pool.metrics().overloaded
    assert report() == [(1,)]


def test_first_match_counts_and_unlabelled_loans_and_health_match_nothing(make_pool):
    pool = make_pool(timeout=600, label_limits={"job.[ab]": 2, "*": 1})
    with pool.connection(label="job.a"), pool.connection(label="job.b"), pool.connection(label="JOB.A"):
        for label, pattern in [("job.a", r"'job.\[ab\]'"), ("", r"'\*'")]:
            with pytest.raises(PoolTimeout, match=pattern):
                pool.getconn(0, label=label)
        assert pool.query("select 1") == [(1,)]
        assert pool.health(600).status == "ok"


@pytest.mark.parametrize("end", ["returned", "closed", "killed", "drained", "cut", "abandoned"])
def test_place_is_passed_on_however_the_loan_ends(limited, server, end):
    pool = limited()
    conn = pool.getconn(label=REPORT)
    report = hold_back(pool, pool.query, "select 1")
    if end == "closed":
        conn.close()
    elif end == "abandoned":
        del conn
        gc.collect()
    elif end == "cut":
        local = pool._handle.local()
        [(checkout, _)] = loans(local.state.snapshot())
        local.maintenance.cut_loan(checkout, "of a test")
    else:
        if end == "killed":
            terminate(server, conn.info.backend_pid)
            with pytest.raises(psycopg.OperationalError):
                conn.execute("select 1")
        elif end == "drained":
            pool.drain()
        pool.putconn(conn)
    assert report() == [(1,)]
    assert_whole(pool)


def test_place_is_freed_by_a_checkout_that_fails_and_kept_by_one_that_tries_again(limited, server):
    pool = limited(max_size=1)
    with pool.connection() as conn:
        pid = conn.info.backend_pid
        for _ in range(2):
            with pytest.raises(PoolTimeout, match="the pool is full"):
                pool.getconn(0, label=REPORT)
    terminate(server, pid)
    with pool.connection(label=REPORT), pytest.raises(PoolTimeout, match="label_limits"):
        pool.getconn(0, label=REPORT)


def test_place_of_a_caller_that_has_vanished_is_taken_back():
    state, owner = new_state(0, 1, label_limits={"a": 1}), Reserved()
    state.take_place(Waiter(Reserved()), "a")
    gc.collect()
    event = state.take_place(Waiter(owner), "a")
    state.free_abandoned_places()
    assert not event.locked()


def test_close_sends_held_back_callers_away(limited):
    pool = limited()
    with pool.connection(label=REPORT):
        report = hold_back(pool, pool.getconn)
        pool.close()
        with pytest.raises(PoolClosed):
            report()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"queue_target": 0}, "queue_target must be more than 0"),
        ({"queue_target": -1}, "queue_target must be a finite"),
        ({"queue_target": float("nan")}, "queue_target must be a finite"),
        ({"queue_target": True}, "queue_target must be a number"),
        ({"label_limits": [("a", 1)]}, "label_limits must be a dict"),
        ({"label_limits": {"a": 0}}, r"label_limits\['a'\] must be from 1"),
        ({"label_limits": {"a": 1.5}}, r"label_limits\['a'\] must be an int"),
        ({"label_limits": {None: 1}}, "pattern in label_limits must be a str"),
        ({"label_limits": {"": 1}}, "pattern in label_limits must have 1 to"),
        ({"label_limits": dict.fromkeys(map(str, range(101)), 1)}, "label_limits has 101 entries"),
    ],
)
def test_bad_values_are_refused_by_name(options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        ConnectionPool(**options)


def test_options_work_as_text(monkeypatch):
    monkeypatch.setenv("LIMITED_URL", "host=db")
    monkeypatch.setenv("LIMITED_QUEUE_TARGET", "100ms")
    monkeypatch.setenv("LIMITED_LABEL_LIMITS", '{"GET /Reports/*": 2, "a=b, c": "3"}')
    monkeypatch.setenv("LIMITED_LABEL_LIMITS__EXPORT", "1")
    options = ConnectionPool.from_env("LIMITED")._handle.options
    assert (options.queue_target, options.label_limits) == (
        0.1,
        {"GET /Reports/*": 2, "a=b, c": 3, "EXPORT": 1},
    )
    monkeypatch.delenv("LIMITED_LABEL_LIMITS__EXPORT")
    for text in ("GET /reports/*=2", '{"a": "many"}', "2"):
        monkeypatch.setenv("LIMITED_LABEL_LIMITS", text)
        with pytest.raises(ValueError, match="LIMITED_LABEL_LIMITS"):
            ConnectionPool.from_env("LIMITED")
