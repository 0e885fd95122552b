"""What `syncpool.deadline` does to statements and commits."""

import asyncio
import contextvars
import math
import time
from contextlib import nullcontext, suppress

import psycopg
import pytest

import syncpool
from syncpool import CommitOutcomeUnknown, DeadlineExceeded, deadline
from syncpool._runtime import deadlines
from syncpool._session import deadline as enforcement
from tests.testbed import PgBouncer

from ..helpers import PATIENCE, backends, closes, ids, in_thread, one, pid_of, sleeping, until
from .helpers import SLEEP, deadline_when

pytestmark = [pytest.mark.windows, pytest.mark.usefixtures("table", "patient")]


def remaining():
    limit = deadlines.current_limit()
    return None if limit is None else limit.seconds


def test_inner_deadline_can_only_shorten():
    with deadline(100):
        with deadline(200), deadline(None):
            assert remaining() == 100
        with deadline(10):
            assert remaining() == 10
        assert remaining() == 100
    assert remaining() is None


def test_deadline_follows_the_context_and_starts_anew_at_each_call():
    @deadline(100)
    def expiry():
        return deadlines.current_limit().expires_at

    @deadline(50)
    async def coroutine():
        return remaining()

    first = expiry()
    until(lambda: expiry() > first)
    assert asyncio.run(coroutine()) == 50
    with deadline(7):
        assert in_thread(contextvars.copy_context().run, remaining)() == 7
        assert in_thread(contextvars.Context().run, remaining)() is None
    assert (remaining(), expiry.__name__) == (None, "expiry")


@pytest.mark.parametrize("bad", ["2s", -1, math.nan, True, remaining])
def test_bad_length_is_refused_by_name(bad):
    with pytest.raises((TypeError, ValueError), match="deadline must be"):
        deadline(bad)


def test_generator_is_not_decorated():
    with pytest.raises(TypeError, match="generator"):
        deadline(1)(lambda: (yield))


def by_execute(conn):
    conn.execute(SLEEP)


def by_prepared(conn):
    conn.execute("select pg_sleep(%s)", [60], prepare=True)


def by_executemany(conn):
    conn.cursor().executemany("select pg_sleep(%s)", [[60], [60]])


def by_pipeline(conn):
    with conn.pipeline():
        conn.execute(SLEEP).fetchall()


def by_pipeline_with_commit(conn):
    with conn.pipeline():
        conn.execute(SLEEP)
        conn.commit()


def by_stream(conn):
    list(conn.cursor().stream(SLEEP))


def by_copy_out(conn):
    with conn.cursor().copy(f"copy ({SLEEP}) to stdout") as copy:
        list(copy)


def by_server_cursor(conn):
    with conn.cursor("named") as cursor:
        cursor.execute(SLEEP).fetchall()


def by_savepoint(conn):
    with conn.transaction():
        conn.execute(SLEEP)


WAYS = [
    by_execute,
    by_prepared,
    by_executemany,
    by_pipeline,
    by_pipeline_with_commit,
    by_stream,
    by_copy_out,
    by_server_cursor,
    by_savepoint,
]


@pytest.mark.parametrize("is_running", [True, False], ids=["cancelled", "not sent"])
@pytest.mark.parametrize("run", WAYS)
def test_statement_ends_and_the_connection_is_kept(pool, server, run, is_running):
    pid = pid_of(pool)
    with (
        pytest.raises(DeadlineExceeded, match="cancelled" if is_running else "not sent") as raised,
        deadline_when((lambda: sleeping(server)) if is_running else None) as limit,
        pool.connection() as conn,
    ):
        conn.execute("insert into t values (1)")
        if not is_running:
            limit.expire()
        run(conn)
    assert isinstance(raised.value, psycopg.errors.QueryCanceled)
    assert (pid_of(pool), ids(server), closes(pool)) == (pid, [], {})


def test_real_deadline_stops_query(pool, server):
    pid, started = pid_of(pool), time.monotonic()
    with pool.connection() as conn, pytest.raises(DeadlineExceeded, match=r"0\.2 s"), deadline(0.2):
        conn.autocommit = True
        conn.execute(SLEEP)
    assert 0.15 < time.monotonic() - started < PATIENCE
    assert (pid_of(pool), backends(server, "wait_event = 'PgSleep'")) == (pid, set())


def test_cancelled_query_is_rolled_back_and_reset(pool, server):
    pid = pid_of(pool)
    with pytest.raises(DeadlineExceeded), deadline_when(lambda: sleeping(server)):
        pool.query("do $$ begin insert into t select 1 from pg_advisory_lock(1), pg_sleep(60); end $$")
    assert pool.query("select pg_backend_pid(), count(*) from pg_locks where locktype = 'advisory'") == [
        (pid, 0)
    ]
    assert ids(server) == []


def test_copy_in_is_stopped_and_writes_nothing(pool, server):
    for rows in (0, 10**9):
        with pytest.raises(DeadlineExceeded), deadline_when() as limit, pool.connection() as conn:
            conn.autocommit = True
            with conn.cursor().copy("copy t (id) from stdin") as copy:
                copy.write("-1\n")
                limit.expire()
                for number in range(rows):
                    copy.write_row([number])
    assert (ids(server), closes(pool)) == ([], {})


@pytest.mark.parametrize("count", [10, 10**8])
@pytest.mark.parametrize("way", ["stream", "copy"])
def test_reader_of_rows_is_stopped_at_the_next_one(pool, way, count):
    sql, seen = f"select generate_series(1, {count})", []
    with pytest.raises(DeadlineExceeded), deadline_when() as limit, pool.connection() as conn:
        with conn.cursor().copy(f"copy ({sql}) to stdout") if way == "copy" else nullcontext() as copy:
            for row in copy or conn.cursor().stream(sql):
                seen.append(row)
                limit.expire()
    assert (len(seen), closes(pool)) == (1, {})


def test_wait_for_notifications_ends(pool):
    with pool.connection() as conn, pytest.raises(DeadlineExceeded), deadline(0.05):
        conn.autocommit = True
        list(conn.notifies(timeout=PATIENCE))
    assert closes(pool) == {}


def test_work_before_a_refused_statement_cannot_be_committed(pool, server):
    with pytest.raises(psycopg.errors.InFailedSqlTransaction), pool.connection() as conn:
        conn.execute("insert into t values (1)")
        with suppress(DeadlineExceeded), deadline(0):
            conn.execute("insert into t values (2)")
    assert ids(server) == []


def test_savepoint_confines_a_deadline(pool, server):
    with pool.connection() as conn:
        conn.execute("insert into t values (1)")
        with pytest.raises(DeadlineExceeded), deadline(0), conn.transaction():
            conn.execute("insert into t values (2)")
        conn.execute("savepoint by_hand")
        with deadline(0):
            with pytest.raises(DeadlineExceeded):
                conn.execute("insert into t values (3)")
            conn.execute('ROLLBACK TO SAVEPOINT "by_hand"')
            conn.execute('RELEASE SAVEPOINT "by_hand"')
    assert ids(server) == [1]


def at_exit(conn, expire):
    conn.execute("insert into t values (1)")
    expire()


def by_commit(conn, expire):
    at_exit(conn, expire)
    conn.commit()


def by_sql(conn, expire):
    at_exit(conn, expire)
    conn.execute("commit")


def by_block(conn, expire):
    with conn.transaction():
        at_exit(conn, expire)


def in_pipeline(conn, expire):
    with conn.pipeline():
        by_commit(conn, expire)


def in_autocommit_pipeline(conn, expire):
    conn.autocommit = True
    in_pipeline(conn, expire)


def by_autocommit_executemany(conn, expire):
    def rows():
        yield [1]
        expire()
        yield from ([number] for number in range(2, 10**9))

    conn.autocommit = True
    conn.cursor().executemany("insert into t values (%s)", rows())


@pytest.mark.parametrize(
    "work",
    [at_exit, by_commit, by_sql, by_block, in_pipeline, in_autocommit_pipeline, by_autocommit_executemany],
)
def test_no_commit_is_begun_after_the_deadline(pool, server, work):
    with pytest.raises(DeadlineExceeded), deadline_when() as limit, pool.connection() as conn:
        work(conn, limit.expire)
    assert (ids(server), closes(pool)) == ([], {})


@pytest.mark.parametrize("work", [at_exit, by_commit, by_block])
def test_commit_in_flight_is_not_cancelled(pool, server, held_commits, work):
    def let_go_late():
        until(lambda: backends(server, "wait_event = 'advisory'"))
        limit.expire()
        time.sleep(0.2)  # a cancel would come within this time
        held_commits()

    with deadline_when() as limit:
        finish = in_thread(let_go_late)
        with pool.connection() as conn:
            work(conn, lambda: None)
    finish()
    assert ids(server) == [1]


def test_reset_callback_runs_after_the_deadline(make_pool):
    seen = []
    pool = make_pool(min_size=1, reset=lambda conn: seen.append(one(conn, "select 1")))
    with pytest.raises(DeadlineExceeded), deadline_when() as limit, pool.connection() as conn:
        at_exit(conn, limit.expire)
    assert (seen, closes(pool)) == ([1], {})


def test_cancel_never_hits_the_next_borrower(pool):
    """Each statement ends at about its deadline, so many cancels find it done."""
    for _ in range(25):
        with pool.connection() as conn, suppress(DeadlineExceeded), deadline(0.001):
            conn.autocommit = True
            conn.execute("select pg_sleep(0.021)")
        pool.query("select pg_sleep(0.01)")
    assert closes(pool) == {}


def test_cancel_that_is_not_confirmed_costs_the_connection(make_pool, relay, monkeypatch):
    monkeypatch.setattr(enforcement, "GRACE", 0.5)
    pool = make_pool(relay.conninfo, min_size=1)
    pid = pid_of(pool)
    with pool.connection() as conn:
        relay.hang_new = True
        # Only a machine that stalls makes this raise.
        with suppress(psycopg.OperationalError), deadline(0.2):
            conn.autocommit = True
            conn.execute("select pg_sleep(0.5)")
        relay.hang_new = False
        relay.thaw()
    assert pid_of(pool) != pid


def in_a_statement(conn):
    conn.execute("select 1")


def in_autocommit(conn):
    conn.execute("insert into t values (1)")


@pytest.mark.parametrize(
    ("work", "error"),
    [
        (in_a_statement, DeadlineExceeded),
        (in_autocommit, CommitOutcomeUnknown),
        (lambda conn: conn.commit(), CommitOutcomeUnknown),
        (lambda conn: None, CommitOutcomeUnknown),
    ],
    ids=["statement", "autocommit", "commit", "exit"],
)
def test_silent_link_is_cut(make_pool, relay, monkeypatch, work, error):
    monkeypatch.setattr(enforcement, "GRACE", 0.1)
    pool = make_pool(relay.conninfo, min_size=1)
    with pytest.raises(error), deadline_when() as limit, pool.connection() as conn:
        conn.autocommit = work is in_autocommit
        conn.execute("insert into t values (0)")
        relay.freeze()
        limit.expires_at = deadlines.Clock.now() + 1
        work(conn)
    assert closes(pool) == {"cut": 1}
    relay.drop()


def test_statement_that_finishes_in_time_takes_no_extra_message(make_pool, relay):
    pool = make_pool(relay.conninfo, min_size=1, ping_after=600, kwargs={"prepare_threshold": None})

    def traffic():
        before = len(relay.sent)
        with pool.connection() as conn:
            conn.execute("select %s::int", [1])
            conn.execute("select 2")
        return relay.sent[before:]

    traffic()
    relay.recording = True
    assert deadline(PATIENCE)(traffic)() == traffic() != b""


@pytest.mark.parametrize("recent", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", ["transaction", "session"])
@pytest.mark.posix("starts PgBouncer")
def test_deadline_works_behind_pgbouncer(server, mode, recent):
    with (
        PgBouncer(server, mode, recent=recent, default_pool_size=1) as bouncer,
        syncpool.ConnectionPool(bouncer.conninfo(), min_size=1, pooler=mode) as pool,
    ):
        for _ in range(3):
            with (
                pytest.raises(DeadlineExceeded),
                deadline_when(lambda: sleeping(server)),
                pool.connection() as conn,
            ):
                conn.execute("insert into t values (1)")
                conn.execute(SLEEP)
            pool.query("select pg_sleep(0.02)")
        assert (ids(server), closes(pool)) == ([], {})


def test_cancelled_copy_is_not_blamed_for_a_later_error(pool):
    with pool.connection() as conn:
        with pytest.raises(DeadlineExceeded), deadline_when() as limit:
            with conn.cursor().copy("copy t (id) from stdin") as copy:
                copy.write_row([1])
                limit.expire()
        conn.rollback()
        with deadline(600), pytest.raises(psycopg.OperationalError, match="number of parameters"):
            conn.execute("select " + "%s," * 70_000 + "1", [1] * 70_000)
        conn.rollback()
