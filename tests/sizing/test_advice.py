"""Advice on real workloads, and the warnings of a pool that stays full."""

import json
import threading
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase

import pytest

from syncpool import ConnectionPool, PoolTimeout
from syncpool._sizing.limits import cure_for
from syncpool._sizing.load import LongLoan
from syncpool._sizing.saturation import Episode

from ..helpers import in_thread, until


@pytest.fixture
def pool_class(monkeypatch):
    for name, value in {"advice.LEAST_SECONDS": 1, "advice.RECENT": 3, "saturation.SPACING": 0.04}.items():
        monkeypatch.setattr(f"syncpool._sizing.{name}", value)
    monkeypatch.setattr("syncpool._pool.maintenance.MAX_INTERVAL", 0.05)
    return ConnectionPool


@contextmanager
def clients(pool, count, seconds, pause=0, **terms):
    """Each asks over and over for a query that takes `seconds[0]`."""
    stop = threading.Event()

    def client():
        while not stop.wait(pause):
            with suppress(PoolTimeout):
                pool.query("select pg_sleep(%s)", [seconds[0]], **terms)

    results = [in_thread(client) for _ in range(count)]
    try:
        yield
    finally:
        stop.set()
        for result in results:
            result()


def verdict(pool, expected):
    return until(lambda: (advice := pool.advice()).verdict == expected and advice)


def test_too_little_data(make_pool):
    pool = make_pool()
    assert (pool.advice().verdict, pool.advice().size) == ("unknown", 10)
    pool.query("select 1")
    until(lambda: "in 1 s" in pool.advice().reason)
    assert pool.advice().verdict == "unknown"


def test_following_the_advice_ends_the_waiting(make_pool):
    pool = make_pool(max_size=2)
    with clients(pool, 6, [0.02]):
        advice = verdict(pool, "too_small")
        assert advice.size == 6
        pool.resize(advice.size)
        pool.wait()
        verdict(pool, "right")
        before = pool.metrics()
        until(lambda: pool.metrics().checkouts > before.checkouts + 100)
        assert pool.metrics().queued == before.queued


def test_mostly_idle_pool_is_too_large(make_pool):
    pool = make_pool(max_size=20)
    with clients(pool, 2, [0.002], pause=0.005):
        assert 2 <= verdict(pool, "too_large").size <= 4


@pytest.mark.long
def test_a_long_loan_counts_only_for_the_time_that_is_judged(make_pool, monkeypatch):
    monkeypatch.setattr("syncpool._sizing.advice.RECENT", 1.3)
    monkeypatch.setattr("syncpool._sizing.advice.LEAST_LOANS", 1)
    pool = make_pool(max_size=10, leak_threshold=None)
    with pool.connection():
        readings = pool._handle.local().observer._readings
        until(lambda: readings and readings[-1].long and readings[-1].at - readings[-1].long[0][0] > 3)
    advice = until(lambda: (advice := pool.advice()).verdict != "unknown" and advice)
    assert (advice.verdict, advice.size) == ("too_large", 2)


def test_leak_is_named_and_no_larger_pool_is_advised(make_pool):
    pool = make_pool(max_size=2, leak_threshold=0.3)
    with pool.connection(label="forgotten"), clients(pool, 4, [0.01]):
        advice = verdict(pool, "leak")
    assert (advice.size, "'forgotten'" in advice.reason) == (2, True)


@pytest.mark.long
def test_long_holders_are_named(make_pool):
    pool = make_pool(max_size=3)
    with clients(pool, 2, [3], label="export"), clients(pool, 4, [0.005]):
        advice = verdict(pool, "long_holders")
    assert advice.size == 3
    assert "label 'export'" in advice.reason and "a pool of its own" in advice.reason
    cured = make_pool(max_size=3, **pasted(advice.reason))
    with cured.connection(label="export"), pytest.raises(PoolTimeout, match="label_limits"):
        cured.getconn(0, label="export")


def pasted(reason):
    return eval(f"dict({reason[reason.index('label_limits={') :]})")


def long_loans(*labels, pattern=None):
    return [LongLoan(0, "", label, pattern) for label in labels]


@pytest.mark.parametrize(
    "label", ["GET /a/[x]/*?", 'say "hi" \\ é🙂', "\x1b[2J\n", "*" * 200, "GET /b/<int:id>"]
)
def test_advised_limit_matches_its_label_and_works_as_python_and_as_json(label):
    cure = cure_for(long_loans(label), 4, {})
    limits = pasted(cure)["label_limits"]
    assert cure.isprintable() and json.loads(cure.partition("=")[2]) == limits
    [(pattern, most)] = limits.items()
    assert (most, fnmatchcase(label, pattern), fnmatchcase("GET /a/x/yz", pattern)) == (2, True, False)
    ConnectionPool(label_limits=limits, open=False)


def test_advised_limits_share_half_of_the_pool_and_keep_those_that_it_has():
    long = long_loans("GET /reports/17/pdf", "GET /reports/4/pdf") + long_loans("export 1", pattern="export*")
    limits = pasted(cure_for(long, 8, {"mail": 3, "export*": 6}))["label_limits"]
    assert list(limits.items()) == [("mail", 3), ("export*", 2), ("GET /reports/*/pdf", 2)]


def test_no_limit_is_advised_where_none_would_help():
    assert "a label and a limit" in cure_for(long_loans(None), 8, {})
    assert cure_for(long_loans("export"), 1, {}) == "Give that work a pool of its own."
    assert cure_for(long_loans("a", pattern="a"), 2, {"a": 1}) == "Give that work a pool of its own."


def test_slow_server_is_not_taken_for_a_small_pool(make_pool):
    pool, seconds = make_pool(max_size=4), [0.001]
    with clients(pool, 8, seconds, pause=0.06):
        until(lambda: pool.advice().verdict in ("right", "too_large"))
        seconds[0] = 0.4
        assert (
            until(lambda: (v := pool.advice().verdict) in ("slow_server", "too_small") and v) == "slow_server"
        )


@pytest.fixture
def limited_pool(make_pool, server, role):
    """Makes a pool of 20 whose role may have only `limit` connections."""

    def make(limit):
        server.sql(f"alter role {role} connection limit {limit}")
        return make_pool(server.conninfo(user=role, password="sesame"), max_size=20)

    yield make
    server.sql(f"alter role {role} connection limit -1")


def test_waiting_for_a_server_with_no_free_slot_is_not_taken_for_calm(limited_pool):
    pool = limited_pool(2)
    # In a cold burst a refusal can come before any connect is done, which is the next test's case.
    with pool.connection(), pool.connection():
        pass
    with clients(pool, 6, [0.005]):
        advice = until(lambda: (advice := pool.advice()).verdict != "unknown" and advice)
    assert (advice.verdict, advice.size) == ("slow_server", 20)
    assert "connects are slow or failing" in advice.reason


def test_pool_with_no_connection_names_the_connect_error(limited_pool):
    pool = limited_pool(0)
    with clients(pool, 1, [0], timeout=0.1):
        until(lambda: pool.metrics().connect_errors)
    advice = pool.advice()
    assert (advice.verdict, advice.size) == ("slow_server", 20)
    assert "too many connections" in advice.reason


def test_full_pool_and_long_wait_are_each_logged_once(make_pool, monkeypatch, caplog):
    monkeypatch.setattr("syncpool._sizing.saturation.WARN_WHEN_FULL_FOR", 0.2)
    monkeypatch.setattr("syncpool._sizing.saturation.WARN_WHEN_WAITING_FOR", 0.4)
    pool = make_pool(max_size=1, leak_threshold=None)
    with pool.connection():
        waiter = in_thread(pool.query, "select 1", timeout=60)
        until(lambda: sum(reading.is_full for reading in pool._handle.local().observer._readings.copy()) > 30)
    waiter()
    full, waiting = caplog.messages
    assert "at max_size=1 with callers waiting" in full
    assert "waiting for 0.4 s on end" in waiting
    assert all("Advice (unknown): Too little data" in message for message in (full, waiting))


def test_episode_needs_an_unbroken_run_and_ends_only_after_a_calm():
    episode = Episode(5)
    holds = "1110" + "1" * 8 + "000" + "1" * 8 + "0" * 11 + "1" * 8
    assert [now for now, mark in enumerate(holds) if episode.begins(mark == "1", now)] == [9, 39]
