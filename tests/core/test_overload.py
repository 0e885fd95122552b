"""A caller's haste closes no connection, and an overloaded pool goes on serving."""

import time
from contextlib import ExitStack, contextmanager

import psycopg
import pytest

from syncpool import ConnectionPool, FailoverPool, PoolTimeout, Router
from syncpool._pool.validation import RecentDurations
from tests.testbed import PgBouncer, Relay, new_local_server

from ..helpers import backends, closes, in_thread, one, until

TENANT = "select nullif(current_setting('app.tenant', true), '')"
LINK = 0.07


def select_one(conn):
    conn.execute("select 1")


def offer(request, per_second=40, seconds=4):
    """Start requests at a steady rate. Returns how many were served after the queue had filled."""

    def attempt(number):
        try:
            request()
        except PoolTimeout:
            return False
        return number >= 2 * per_second

    requests = []
    for number in range(per_second * seconds):
        requests.append(in_thread(attempt, number))
        time.sleep(1 / per_second)
    return sum(result() for result in requests)


@pytest.mark.long
@pytest.mark.parametrize("set_up", ["settings", "check", "ping", "fallback"])
def test_overloaded_pool_spends_its_round_trips_on_callers_that_it_serves(relay, set_up):
    options = {"check": {"check": select_one}, "ping": {"ping_after": 0}}.get(set_up, {})
    with ExitStack() as stack:
        if set_up == "fallback":
            router = stack.enter_context(Router(relay.conninfo, min_size=4, timeout=1, check_interval=600))
            pool, borrow = router.pool, router.replica
        else:
            pool = stack.enter_context(ConnectionPool(relay.conninfo, min_size=4, timeout=1, **options))
            settings = {"app.tenant": 1} if set_up == "settings" else None
            borrow = lambda: pool.connection(settings=settings)  # noqa: E731
        pool.wait()
        relay.delay = LINK

        def request():
            with borrow() as conn:
                conn.execute("select %s::int", [1])

        request()
        before = relay.round_trips
        request()
        trips_each, before, loans = relay.round_trips - before, relay.round_trips, pool.metrics().checkouts
        assert offer(request) > 0
        assert pool.metrics().timeouts > 0
        assert closes(pool) == {}
        # A connection's capacity is its round trips, which don't depend on the machine's speed.
        assert (pool.metrics().checkouts - loans) * trips_each >= 0.9 * (relay.round_trips - before)


def in_a_block(conn):
    with conn.transaction():
        conn.execute("select set_config('app.tenant', '7', false), pg_advisory_xact_lock(5)")


@pytest.mark.parametrize(
    "statement",
    [
        lambda conn: conn.execute("select set_config('app.tenant', '7', false), pg_advisory_xact_lock(5)"),
        lambda conn: conn.execute(
            "select set_config('app.tenant', %s, false), pg_advisory_xact_lock(5)", ["7"]
        ),
        lambda conn: conn.execute("select pg_advisory_xact_lock(5)", prepare=True),
        in_a_block,
    ],
    ids=["simple", "parameters", "prepared", "block"],
)
def test_check_that_outlasts_its_caller_is_undone_and_its_connection_kept(make_pool, server, statement):
    checks = [statement]
    pool = make_pool(min_size=1, timeout=600, open=True, check=lambda conn: checks and checks.pop()(conn))
    with psycopg.connect(server.conninfo()) as blocker:
        blocker.execute("select pg_advisory_xact_lock(5)")
        with pytest.raises(PoolTimeout):
            pool.getconn(timeout=0.05)
    with pool.connection() as conn:
        assert conn.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
        assert one(conn, TENANT) is None
        assert one(conn, "select count(*) from pg_locks where locktype = 'advisory'") == 0
    assert closes(pool) == {}


def test_check_that_never_ends_is_cancelled_after_its_caller_has_left(make_pool, server):
    pool = make_pool(min_size=1, timeout=2, check=lambda conn: conn.execute("select pg_sleep(600)"))
    pool.wait()
    with pytest.raises(PoolTimeout):
        pool.getconn(timeout=0.2)
    until(lambda: closes(pool) and not backends(server, "wait_event = 'PgSleep'"))


@contextmanager
def queue_of(seconds, bouncer):
    """Keep the pooler's only backend busy, so that each statement waits for up to `seconds`."""
    stop = []

    def hog():
        with psycopg.connect(bouncer.conninfo(), autocommit=True, prepare_threshold=None) as conn:
            while not stop:
                conn.execute("select pg_sleep(%s)", [seconds])

    hogging = in_thread(hog)
    try:
        yield
    finally:
        stop.append(True)
        hogging()


@pytest.mark.long
def test_busy_pooler_is_not_taken_for_a_frozen_server(make_pool, server):
    with PgBouncer(server, default_pool_size=1) as bouncer:
        pool = make_pool(bouncer.conninfo(), pooler="transaction", min_size=2, ping_after=0, timeout=20)
        pool.wait()
        with queue_of(2, bouncer):
            until(lambda: backends(server, "wait_event = 'PgSleep'"))
            loans = [in_thread(pool.query, "select 1") for _ in range(3)]
            assert [loan() for loan in loans] == [[(1,)]] * 3
        assert closes(pool) == {}
        pool.close()


def test_dead_link_to_a_pooler_is_replaced_within_the_checkout(make_pool, server):
    with PgBouncer(server) as bouncer, Relay((bouncer.host, bouncer.port)) as relay:
        conninfo = bouncer.conninfo(port=relay.port)
        pool = make_pool(conninfo, pooler="transaction", min_size=1, ping_after=0, timeout=600, open=True)
        relay.freeze()
        assert in_thread(pool.query, "select 1")() == [(1,)]
        assert closes(pool) == {"unresponsive": 1}
        pool.close()


@pytest.mark.long
@pytest.mark.parametrize("frozen", ["pooler", "server"])
def test_frozen_pooler_or_server_is_left_for_another(server, frozen):
    with ExitStack() as stack:
        other = stack.enter_context(new_local_server())
        other.sql(f"alter role postgres password '{server.password}'")
        other.password = server.password
        behind = stack.enter_context(Relay((server.host, server.port)))
        behind.password, behind.host, behind.conninfo = server.password, server.host, server.conninfo
        first, second = (stack.enter_context(PgBouncer(each)) for each in (behind, other))
        before = stack.enter_context(Relay((first.host, first.port)))
        both = server.conninfo(host="127.0.0.1,127.0.0.1", port=f"{before.port},{second.port}")
        timeout = 600 if frozen == "pooler" else 3
        pool = stack.enter_context(FailoverPool(both, pooler="transaction", ping_after=0, timeout=timeout))
        port = "select current_setting('port')::int"
        assert pool.query(port, timeout=30) == [(server.port,)]
        relay = before if frozen == "pooler" else behind
        relay.hang_new = True
        relay.freeze()
        assert pool.query(port, timeout=30) == [(other.port,)]
        relay.drop()


def test_stall_that_is_over_turns_no_caller_away():
    durations = RecentDurations()
    for seconds in (0.07, 0.07, 3.5):
        durations.add(seconds)
    assert durations.time_needed() < 0.11
    durations.add(3.5)
    assert durations.time_needed() > 3.5
    durations.add(0.001)
    assert durations.time_needed() < 0.01


def test_caller_who_has_hardly_waited_tries_however_slow_set_up_has_been(make_pool):
    pool = make_pool(min_size=1, timeout=600, open=True)
    for _ in range(8):
        pool._handle.local().validator._round_trips.add(3600)
    with pool.connection():
        callers = [in_thread(pool.query, TENANT, settings={"app.tenant": 2}) for _ in range(3)]
        until(lambda: pool.metrics().waiting == 3)
    assert [caller() for caller in callers] == [[("2",)]] * 3


def test_slow_check_that_a_hurried_caller_left_is_waited_for(make_pool):
    checks = ["select pg_sleep(2)"]
    pool = make_pool(
        min_size=3, timeout=600, open=True, check=lambda conn: checks and conn.execute(checks.pop())
    )
    with pytest.raises(PoolTimeout):
        pool.getconn(timeout=0.2)
    assert (pool.query("select 1"), closes(pool)) == ([(1,)], {})


def test_first_connect_waits_in_a_poolers_queue_at_most_twice(make_pool, server, monkeypatch):
    # One login in a thousand gets a pid that a real backend could have, and then has one question more.
    monkeypatch.setattr("syncpool._connect.path._HIGHEST_PID", 0)
    with PgBouncer(server) as bouncer, Relay((bouncer.host, bouncer.port)) as relay:
        psycopg.connect(bouncer.conninfo(port=relay.port)).close()
        login = until(lambda: relay.links[0].answered is False and relay.links[0].round_trips) - 1
        pool = make_pool(bouncer.conninfo(port=relay.port), pooler="transaction", min_size=1, open=True)
        assert relay.links[1].round_trips - login == (2 if isinstance(pool, FailoverPool) else 1)
        pool.close()
