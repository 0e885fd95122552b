"""A connection that is closed or dies on loan looks as it does on psycopg_pool, and is counted so."""

import psycopg
import psycopg_pool
import pytest

import syncpool

from ..helpers import PATIENCE, closes, one, pid_of, terminate, until


@pytest.fixture(params=[syncpool.ConnectionPool, psycopg_pool.ConnectionPool], ids=["ours", "theirs"])
def either(request, server):
    """Make a pool of either library, so that psycopg_pool vouches for what a test expects."""
    return lambda **options: request.param(
        server.conninfo(), min_size=1, timeout=PATIENCE, open=False, **options
    )


class Returning(psycopg.Connection):
    """What programs wrote for SQLAlchemy before `close_returns`."""

    def close(self):
        if pool := getattr(self, "_pool", None):
            pool.putconn(self)
        else:
            super().close()


def test_a_wait_that_times_out_counts_in_requests_wait_ms(either):
    with either() as pool, pool.connection():
        pool.pop_stats()
        with pytest.raises(psycopg.OperationalError):
            pool.getconn(timeout=0.2)
        assert pool.pop_stats()["requests_wait_ms"] >= 190
        assert pool.get_stats().get("requests_wait_ms", 0) == 0


def test_a_connection_that_dies_on_loan_is_a_bad_return_and_stays_broken(either, server):
    with either() as pool:
        with pytest.raises(psycopg.OperationalError), pool.connection() as conn:
            terminate(server, conn.info.backend_pid)
            conn.execute("select 1")
        assert conn.closed and conn.broken
        with pytest.raises(psycopg.OperationalError):
            conn.execute("select 1")
        until(lambda: pool.get_stats().get("returns_bad") == 1)
        assert pool.get_stats().get("connections_lost", 0) == 0
        pool.putconn(pool.getconn())  # psycopg_pool can leak a replacement that arrives as it closes


def test_a_connection_that_dies_idle_is_lost_and_a_returned_one_is_not_broken(pool, server):
    terminate(server, pid_of(pool))
    with pool.connection() as conn:
        conn.execute("select 1")
    assert conn.closed and not conn.broken
    assert pool.get_stats().items() >= {"connections_lost": 1, "returns_bad": 0}.items()
    with pytest.raises(psycopg.InterfaceError) as caught:
        conn.execute("select 1")
    assert not isinstance(caught.value, psycopg.OperationalError)  # which programs retry


def test_use_after_close_raises_an_error_of_both_kinds(pool):
    conn = pool.getconn()
    cursor = conn.cursor()
    conn.close()
    pool.putconn(conn)
    for use in (conn.cursor, conn.commit, lambda: cursor.execute("select 1")):
        with pytest.raises(psycopg.OperationalError, match="the connection is closed") as caught:
            use()
        assert isinstance(caught.value, psycopg.InterfaceError)
    assert not conn.broken


def test_a_close_override_that_calls_putconn_keeps_the_session(either):
    with either(connection_class=Returning) as pool:
        pids = set()
        for _ in range(3):
            conn = pool.getconn()
            pids.add(conn.info.backend_pid)
            conn.close()
        assert len(pids) == 1


def test_such_an_override_rolls_back_and_may_be_called_twice_or_in_a_block(make_pool, table):
    pool = make_pool(min_size=1, connection_class=Returning)
    with pool.connection() as conn:
        conn.execute("insert into t values (1)")
        conn.close()
        conn.close()
    with pool.connection() as conn:
        assert one(conn, "select count(*) from t") == 0
    assert closes(pool) == {}


@pytest.mark.parametrize(
    "then", [lambda parent: parent.close(), lambda parent: None], ids=["super", "nothing"]
)
def test_any_other_close_override_runs_and_the_loan_ends(make_pool, then):
    calls = []

    class Logging(psycopg.Connection):
        def close(self):
            calls.append(self.closed)
            then(super())

    pool = make_pool(min_size=1, connection_class=Logging)
    pool.getconn().close()
    assert (calls, closes(pool)) == ([False], {"closed_by_borrower": 1})


def test_connection_that_was_lost_is_still_broken_after_close(pool, server):
    conn = pool.getconn()
    terminate(server, conn.info.backend_pid)
    with pytest.raises(psycopg.OperationalError):
        conn.execute("select 1")
    conn.close()
    assert (conn.closed, conn.broken) == (True, True)
