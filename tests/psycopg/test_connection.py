"""A lent connection is a whole psycopg connection during its loan, and nothing afterwards."""

import threading
from contextlib import suppress

import psycopg
import pytest
from psycopg.adapt import Dumper
from psycopg.rows import dict_row

from syncpool import CommitOutcomeUnknown

from ..helpers import PATIENCE, assert_whole, closes, ids, in_thread, one, pid_of, sleeping, until

pytestmark = pytest.mark.quick


def test_pipeline_and_executemany(pool, server, table):
    with pool.connection() as conn:
        with conn.pipeline():
            conn.execute("insert into t values (1)")
            count = conn.execute("select count(*) from t")
            conn.commit()
        conn.cursor().executemany("insert into t values (%s)", [[2], [3]])
        assert count.fetchone() == (1,)
    assert (ids(server), closes(pool)) == ([1, 2, 3], {})


def test_server_side_cursor_stream_and_row_factory(pool):
    with pool.connection() as conn:
        with conn.cursor("rows", row_factory=dict_row) as cursor:
            assert list(cursor.execute("select generate_series(1, 2) as n")) == [{"n": 1}, {"n": 2}]
        assert list(conn.cursor().stream("select generate_series(1, 2)")) == [(1,), (2,)]


def test_notifications(pool, server):
    heard = []
    with pool.connection() as conn:
        conn.autocommit = True
        conn.execute("listen news")
        server.sql("notify news, 'first'")
        assert [notify.payload for notify in conn.notifies(timeout=30, stop_after=1)] == ["first"]
        conn.add_notify_handler(lambda notify: heard.append(notify.payload))
        conn.execute("notify news, 'second'")
    assert heard == ["second"]


def test_two_phase_commit_within_a_loan_and_across_loans(pool, server, table):
    for number in (1, 2):
        conn = pool.getconn()
        conn.tpc_begin(f"x{number}")
        conn.execute("insert into t values (%s)", [number])
        conn.tpc_prepare()
        if number == 1:
            conn.tpc_commit()
        pool.putconn(conn)
    assert ids(server) == [1]
    with pool.connection() as conn:
        [xid] = conn.tpc_recover()
        conn.tpc_commit(xid)
    assert ids(server) == [1, 2]


def copy_in(cursor):
    with cursor.copy("copy t (id) from stdin") as copy:
        copy.write_row([1])


def enter(manager):
    with manager:
        pass


STALE_USES = {
    "execute": lambda conn, cursor: conn.execute("insert into t values (1)"),
    "commit": lambda conn, cursor: conn.commit(),
    "rollback": lambda conn, cursor: conn.rollback(),
    "transaction": lambda conn, cursor: enter(conn.transaction()),
    "pipeline": lambda conn, cursor: enter(conn.pipeline()),
    "notifies": lambda conn, cursor: list(conn.notifies(timeout=0)),
    "tpc": lambda conn, cursor: conn.tpc_begin("x"),
    "autocommit": lambda conn, cursor: conn.set_autocommit(True),
    "fileno": lambda conn, cursor: conn.fileno(),
    "cursor.execute": lambda conn, cursor: cursor.execute("insert into t values (1)"),
    "cursor.executemany": lambda conn, cursor: cursor.executemany("insert into t values (%s)", [[1]]),
    "cursor.stream": lambda conn, cursor: list(cursor.stream("select 1")),
    "cursor.copy": lambda conn, cursor: copy_in(cursor),
}


@pytest.mark.parametrize("use", STALE_USES.values(), ids=STALE_USES)
def test_use_after_return_raises_and_sends_nothing(make_pool, relay, table, use):
    pool = make_pool(relay.conninfo, min_size=1)
    with pool.connection() as stale:
        cursor = stale.execute("select 1")
    with pool.connection() as conn:
        conn.execute("insert into t values (2)")
        link = relay.links[-1]
        before = link.round_trips
        with pytest.raises(psycopg.InterfaceError, match="returned to the pool"):
            use(stale, cursor)
        assert conn.execute("select id from t").fetchall() == [(2,)]
        assert link.round_trips == before + 1


def test_untouched_connection_is_disarmed_too(pool):
    with pool.connection() as stale:
        pass
    with pytest.raises(psycopg.InterfaceError, match="returned to the pool"):
        stale.execute("select 1")
    assert "returned" in repr(stale)


def test_fetched_rows_stay_readable_and_close_and_cancel_do_nothing(pool, server):
    with pool.connection() as stale:
        cursor = stale.execute("select 'é', '2020-01-01Z'::timestamptz")
    worker = in_thread(pool.query, "select 1 from pg_sleep(0.5)")
    sleeping(server)
    stale.cancel()
    stale.cancel_safe()
    stale.close()
    assert stale.closed
    assert cursor.fetchone()[0] == "é"
    assert (worker(), closes(pool)) == ([(1,)], {})


def test_stale_server_side_cursor_cannot_touch_its_namesake(pool):
    with pool.connection() as conn:
        stale = conn.cursor("rows", withhold=True).execute("select 1")
    with pool.connection() as conn, conn.cursor("rows") as cursor:
        cursor.execute("select 2")
        with pytest.raises(psycopg.InterfaceError):
            stale.fetchone()
        stale.close()
        assert cursor.fetchall() == [(2,)]


@pytest.mark.parametrize(
    "begin",
    [
        lambda conn: conn.cursor().copy("copy t (id) from stdin"),
        lambda conn: conn.pipeline(),
    ],
    ids=["copy", "pipeline"],
)
def test_connection_returned_in_mid_operation_is_not_lent_again(pool, table, begin):
    with pytest.raises(psycopg.ProgrammingError, match="still running"), pool.connection() as conn:
        first = conn.info.backend_pid
        unfinished = begin(conn)
        unfinished.__enter__()
    assert pid_of(pool) != first
    with pytest.raises(psycopg.Error):
        unfinished.__exit__(None, None, None)
    assert_whole(pool)


def test_half_read_stream_is_not_lent_again(pool):
    conn = pool.getconn()
    rows = conn.cursor().stream("select generate_series(1, 1000000)")
    next(rows)
    pool.putconn(conn)
    assert_whole(pool)
    with pytest.raises(psycopg.Error):
        list(rows)


def test_return_while_another_thread_queries_ends_that_query(pool, server):
    conn = pool.getconn()
    worker = in_thread(one, conn, "select pg_sleep(600)")
    sleeping(server)
    pool.putconn(conn)
    with pytest.raises(psycopg.OperationalError):
        worker()
    assert_whole(pool)


def test_query_that_another_thread_is_about_to_send_misses_the_next_loan(pool, server, table):
    """The query has passed the connection's guard, but libpq doesn't know of it yet."""
    dumping, returned = threading.Event(), threading.Event()

    class Slow(Dumper):
        def dump(self, obj):
            dumping.set()
            until(returned.is_set)
            return b"1"

    stale = pool.getconn()
    stale.adapters.register_dumper(complex, Slow)
    worker = in_thread(stale.execute, "insert into t values (%s)", [1j])
    until(dumping.is_set)
    pool.putconn(stale)
    with pool.connection() as conn:
        conn.execute("insert into t values (2)")
        returned.set()
        with pytest.raises(psycopg.InterfaceError, match="returned to the pool"):
            worker()
    assert ids(server) == [2]


@pytest.mark.parametrize("where", ["query", "copy"])
def test_return_frees_no_memory_that_another_thread_is_using(pool, where):
    """libpq calls a notice handler from the middle of its parser, and carries on when that returns."""
    inside, returned = threading.Event(), threading.Event()
    conn = pool.getconn()
    pgconn = conn.pgconn
    conn.execute(
        "create function pg_temp.speak() returns int language plpgsql as "
        "$$ begin raise notice 'hello'; return 1; end $$"
    )

    def on_notice(notice):
        inside.set()
        returned.wait(PATIENCE)

    def work():
        if where == "query":
            conn.execute("select pg_temp.speak()")
        else:
            with conn.cursor().copy("copy (select pg_temp.speak()) to stdout") as copy:
                list(copy)

    conn.add_notice_handler(on_notice)
    worker = in_thread(work)
    until(inside.is_set)
    pool.putconn(conn)
    assert pgconn.pgconn_ptr is not None
    returned.set()
    with suppress(psycopg.Error):
        worker()
    assert_whole(pool)


def test_connection_that_sent_a_cancel_is_discarded(pool, server):
    with pytest.raises(psycopg.errors.QueryCanceled), pool.connection() as conn:
        canceller = in_thread(lambda: sleeping(server) and conn.cancel_safe())
        conn.execute("select pg_sleep(600)")
    canceller()
    until(lambda: closes(pool) == {"cancelled": 1})


def test_connection_kept_from_configure_is_refused(make_pool):
    kept = []
    make_pool(configure=kept.append, open=True)
    with pytest.raises(psycopg.InterfaceError, match="borrow one from the pool"):
        kept[0].execute("select 1")


def test_loss_in_a_wait_for_notifications_casts_no_doubt_on_an_earlier_pipeline(make_pool, relay, table):
    with make_pool(relay.conninfo, min_size=1).connection() as conn:
        conn.autocommit = True
        conn.cursor().executemany("insert into t values (%s)", [[1]])
        relay.drop()
        with pytest.raises(psycopg.OperationalError) as caught:
            next(conn.notifies(timeout=PATIENCE))
    assert not isinstance(caught.value, CommitOutcomeUnknown)
