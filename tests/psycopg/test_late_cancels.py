"""A deadline's cancel that comes at the wrong moment neither hits other work nor falsifies a result."""

from contextlib import nullcontext

import psycopg
import pytest

import syncpool
from syncpool import CommitOutcomeUnknown, ConnectionPool, DeadlineExceeded
from syncpool._session import deadline as enforcement
from tests.testbed import Pair, Pgpool
from tests.testbed.hosts.proxy import Proxy

from ..helpers import backends, closes, ids, in_thread, one, pid_of, sleeping, until
from .helpers import SLEEP, WRITES, by_copy, by_stream, deadline_when

pytestmark = pytest.mark.usefixtures("table", "patient")


def waiting_for(server, event):
    return until(lambda: backends(server, f"wait_event = '{event}'"))


@pytest.mark.parametrize("write", WRITES)
def test_cancel_during_a_logged_commit_does_not_hide_that_commit(make_pool, server, write):
    """`commit_delay` holds the commit up at a point where the server defers a cancel."""
    slow = {"log_min_duration_statement": 0, "commit_delay": 100_000, "commit_siblings": 0}
    server.alter(fsync="on")
    try:
        until(lambda: server.sql("show fsync") == [("on",)])
        pool = make_pool(min_size=1, settings=slow, kwargs={"autocommit": True}, open=True)
        for seconds in (0.03, 0.06, 30):
            server.sql("delete from t")
            with pool.connection() as conn:
                try:
                    with syncpool.deadline(seconds):
                        write(conn)
                except DeadlineExceeded:  # on a busy machine it may not get as far as its commit
                    assert ids(server) == []
                except CommitOutcomeUnknown:  # their answers come in parts, and the cancel fell among them
                    assert write in (by_stream, by_copy) and seconds < 30
                else:
                    assert ids(server) == [1]
    finally:
        server.alter(fsync="off")


@pytest.fixture
def proxy(server):
    with Proxy(server) as proxy:
        yield proxy


@pytest.fixture
def lock(server):
    """A connection that holds advisory lock 1."""
    with psycopg.connect(server.conninfo(), autocommit=True) as holder:
        holder.execute("select pg_advisory_lock(1)")
        yield holder


def outrun_cancel(conn, server, proxy, lock):
    """Run a statement that succeeds after its cancel has reached the proxy."""
    finish = in_thread(lambda: (until(lambda: proxy.cancels), lock.close()))
    with deadline_when(lambda: waiting_for(server, "advisory")):
        conn.execute("select pg_advisory_xact_lock(1)")
    finish()


def test_cancel_that_a_proxy_passes_on_later_misses_the_next_borrower(make_pool, server, proxy, lock):
    pool = make_pool(proxy.conninfo(), pooler="session", min_size=1)
    with pool.connection() as conn:
        conn.autocommit = True
        outrun_cancel(conn, server, proxy, lock)
        conn.commit()
    passing = in_thread(lambda: (sleeping(server), proxy.pass_cancels()))
    pool.query("select pg_sleep(1)")
    passing()
    assert closes(pool) == {"cut": 1}


@pytest.mark.parametrize("ending", ["exit", "commit", "statement"])
def test_loan_that_a_cancel_may_still_reach_commits_nothing(make_pool, server, proxy, lock, ending):
    pool = make_pool(proxy.conninfo(), pooler="session", min_size=1)
    with pytest.raises(psycopg.OperationalError, match="cancel may still be"), pool.connection() as conn:
        conn.execute("insert into t values (1)")
        outrun_cancel(conn, server, proxy, lock)
        {"exit": tuple, "commit": conn.commit, "statement": lambda: conn.execute("commit")}[ending]()
    assert ids(server) == []


def test_cancel_that_has_had_its_effect_keeps_the_connection_behind_a_proxy(make_pool, server, proxy):
    pool = make_pool(proxy.conninfo(), pooler="session", min_size=1)
    passing = in_thread(lambda: (until(lambda: proxy.cancels), proxy.pass_cancels()))
    with pytest.raises(DeadlineExceeded), deadline_when(lambda: sleeping(server)):
        pool.query(SLEEP)
    passing()
    assert (pool.query("select 1"), closes(pool)) == ([(1,)], {})


def test_deadline_does_not_wait_for_pgpool_to_hang_up(server, monkeypatch):
    """Pgpool sleeps for a second before it does, so the server's answer comes first."""
    start, waits = syncpool._session.session.Session.start_cancel, []

    def start_cancel(session):
        has_hung_up = start(session)
        return lambda until: waits.append(until - enforcement.Clock.now()) or has_hung_up(until)

    monkeypatch.setattr("syncpool._session.session.Session.start_cancel", start_cancel)
    with Pgpool(server) as pgpool, ConnectionPool(pgpool.conninfo(), min_size=1) as pool:
        with pytest.raises(DeadlineExceeded), deadline_when(lambda: sleeping(server)):
            pool.query(SLEEP)
        assert (pool.query("select 1"), closes(pool)) == ([(1,)], {})
    assert max(waits) <= 0.1


@pytest.mark.parametrize("way", ["stream", "copy"])
@pytest.mark.parametrize(("count", "writes"), [(10, False), (10**8, False), (10, True), (10**5, True)])
def test_slow_reader_in_autocommit_is_stopped_and_told_if_it_has_written(pool, server, way, count, writes):
    sql = f"select generate_series(1, {count})"
    if writes:
        sql = f"with new as (insert into t values (1) returning id) {sql} from new"
    stopped = pytest.raises((DeadlineExceeded, CommitOutcomeUnknown))
    with stopped as caught, deadline_when() as limit, pool.connection() as conn:
        conn.autocommit = True
        with conn.cursor().copy(f"copy ({sql}) to stdout") if way == "copy" else nullcontext() as copy:
            for number, _ in enumerate(copy or conn.cursor().stream(sql)):
                assert number == 0
                limit.expire()
    assert (ids(server), closes(pool)) == ([1] if caught.type is CommitOutcomeUnknown else [], {})


@pytest.mark.parametrize("way", ["pipeline", "executemany"])
def test_procedure_that_has_committed_ahead_of_a_refused_statement_invites_no_retry(pool, server, way):
    server.sql(
        "create or replace procedure add_row(id int) language plpgsql as "
        "$$ begin insert into t values (id); commit; end $$"
    )

    def rows():
        yield [1]
        limit.expire()
        yield [2]

    with pytest.raises(CommitOutcomeUnknown), deadline_when() as limit, pool.connection() as conn:
        conn.autocommit = True
        if way == "executemany":
            conn.cursor().executemany("call add_row(%s)", rows())
        with conn.pipeline():
            for row in rows():
                conn.execute("call add_row(%s)", row)
    assert 2 not in ids(server)


@pytest.mark.parametrize("sql", ["create index concurrently on t (id)", "reindex (concurrently) table t"])
def test_cancelled_concurrent_index_is_not_reported_as_rolled_back(pool, server, sql):
    with psycopg.connect(server.conninfo()) as writer:
        writer.execute("insert into t values (1)")
        with pytest.raises(CommitOutcomeUnknown), deadline_when(lambda: waiting_for(server, "virtualxid")):
            pool.query(sql)
    invalid = "select 1 from pg_index where indrelid = 't'::regclass and not indisvalid"
    assert server.sql(invalid)


def test_autocommit_stream_commits_without_waiting_for_its_reader(pool, server):
    with pool.connection() as conn:
        conn.autocommit = True
        for _ in conn.cursor().stream("insert into t values (1) returning id"):
            until(lambda: ids(server) == [1])


def test_pipeline_goes_on_in_a_new_transaction_after_a_failed_one(pool, server):
    with pytest.raises(ZeroDivisionError), pool.connection() as conn, conn.pipeline() as pipeline:
        with pytest.raises(psycopg.DataError):
            conn.execute("select 1 / 0")
            pipeline.sync()
        pipeline.sync()  # the error may have come early, and so have skipped the first
        with pytest.raises(psycopg.errors.InFailedSqlTransaction):
            conn.commit()
        conn.execute("insert into t values (1)")
        raise ZeroDivisionError
    assert ids(server) == []


@pytest.mark.parametrize("sql", ["insert into t values (1); commit; " + SLEEP, "call half_done()"])
def test_cancelled_sql_that_has_committed_a_part_invites_no_retry(pool, server, sql):
    server.sql(
        "create or replace procedure half_done() language plpgsql as "
        "$$ begin insert into t values (1); commit; perform pg_sleep(60); end $$"
    )
    with (
        pytest.raises(CommitOutcomeUnknown),
        deadline_when(lambda: sleeping(server)),
        pool.connection() as conn,
    ):
        conn.autocommit = True
        conn.execute(sql)
    assert ids(server) == [1]


def by_methods(conn, finish):
    conn.tpc_begin("gid")
    conn.execute("insert into t values (1)")
    conn.tpc_prepare()
    getattr(conn, f"tpc_{finish}")()


def by_sql(conn, finish):
    conn.autocommit = True
    for sql in ("begin", "insert into t values (1)", "prepare transaction 'gid'", f"{finish} prepared 'gid'"):
        conn.execute(sql)


@pytest.mark.parametrize("finish", ["commit", "rollback"])
@pytest.mark.parametrize("work", [by_methods, by_sql])
def test_deadline_during_prepare_leaves_nothing_prepared(
    pool, server, held_commits, monkeypatch, work, finish
):
    def let_go_late():
        waiting_for(server, "advisory")
        limit.expire()
        server.sql("select pg_sleep(0.2)")  # a cancel or a cut would come within this time
        held_commits()

    monkeypatch.setattr(enforcement, "GRACE", 0.0)
    with pool.connection() as conn, deadline_when() as limit:
        letting_go = in_thread(let_go_late)
        work(conn, finish)
    letting_go()
    assert (ids(server), server.sql("select gid from pg_prepared_xacts")) == ([1] * (finish == "commit"), [])


def test_run_does_not_repeat_a_function_whose_own_deadline_has_cut_the_loan(make_pool, relay, monkeypatch):
    monkeypatch.setattr(enforcement, "GRACE", 0.05)
    pool, calls = make_pool(relay.conninfo, min_size=1), []

    def work(conn):
        calls.append(one(conn, "select 1"))
        relay.freeze()
        with deadline_when(lambda: until(lambda: conn.pgconn.transaction_status == 1)):
            conn.execute("select 2")

    with pytest.raises(DeadlineExceeded):
        pool.run(work)
    relay.drop()
    assert calls == [1]


@pytest.fixture(scope="module")
def lone_primary():
    """A primary whose synchronous standby has stopped, so that each commit waits."""
    with Pair(synchronous=True) as pair:
        pair.primary.sql("create table t (id int)")
        pair.standby.stop()
        yield pair.primary


@pytest.mark.slow
@pytest.mark.parametrize("level", ["warning", "error"])
@pytest.mark.parametrize("write", WRITES)
def test_write_that_missed_its_standby_at_a_deadline_is_not_reported_as_done(lone_primary, write, level):
    with ConnectionPool(lone_primary.conninfo(), settings={"client_min_messages": level}) as pool:
        with (
            pytest.raises(CommitOutcomeUnknown),
            pool.connection() as conn,
            deadline_when(lambda: waiting_for(lone_primary, "SyncRep")),
        ):
            conn.autocommit = True
            write(conn)
        assert pid_of(pool)
    until(lambda: not backends(lone_primary))


@pytest.mark.slow
@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_write_whose_wait_for_a_standby_someone_cancels_is_not_reported_as_done(
    lone_primary, write, autocommit
):
    def cancel():
        [pid] = waiting_for(lone_primary, "SyncRep")
        lone_primary.sql("select pg_cancel_backend(%s)", [pid])

    with ConnectionPool(lone_primary.conninfo(), kwargs={"autocommit": autocommit}) as pool:
        cancelling = in_thread(cancel)
        with pytest.raises(CommitOutcomeUnknown, match="synchronous standby"), pool.connection() as conn:
            write(conn)
        cancelling()
        assert pool.query("select 1") == [(1,)]
