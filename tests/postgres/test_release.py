"""What a borrower is told about a commit is true."""

import psycopg
import pytest

from syncpool import CommitOutcomeUnknown

from ..helpers import assert_whole, closes, ids, one, terminate, until

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("table")]


def at_exit(pool, work):
    with pool.connection() as conn:
        work(conn)


def by_commit(pool, work):
    conn = pool.getconn()
    try:
        work(conn)
        conn.commit()
    finally:
        pool.putconn(conn)


def by_transaction(pool, work):
    with pool.connection() as conn, conn.transaction():
        work(conn)


def by_sql(pool, work):
    with pool.connection() as conn:
        work(conn)
        conn.execute("/* done */ COMMIT")


WAYS = [at_exit, by_commit, by_transaction]


@pytest.mark.parametrize("commit", WAYS)
def test_failed_commit_raises(pool, server, commit):
    with pytest.raises(psycopg.errors.UniqueViolation):
        commit(pool, lambda conn: conn.execute("insert into t values (1, 1), (2, 1)"))
    assert (ids(server), closes(pool)) == ([], {})
    assert_whole(pool)


@pytest.mark.parametrize("commit", WAYS)
def test_committing_an_aborted_transaction_raises(pool, server, commit):
    def work(conn):
        conn.execute("insert into t values (1)")
        with pytest.raises(psycopg.DataError):
            conn.execute("select 1 / 0")

    with pytest.raises(psycopg.errors.InFailedSqlTransaction, match="nothing was committed"):
        commit(pool, work)
    assert (ids(server), closes(pool)) == ([], {})


@pytest.mark.parametrize("commit", [*WAYS, by_sql])
@pytest.mark.parametrize("cursor", [psycopg.Cursor, psycopg.ClientCursor])
def test_link_that_drops_during_a_commit_gives_an_unknown_outcome(make_pool, relay, server, commit, cursor):
    pool = make_pool(relay.conninfo, min_size=1, open=True, kwargs={"cursor_factory": cursor})
    relay.drop_after = b"COMMIT"
    with pytest.raises(CommitOutcomeUnknown, match="may or may not"):
        commit(pool, lambda conn: conn.execute("insert into t values (1)"))
    assert ids(server) == [1]
    assert_whole(pool)


@pytest.mark.parametrize("commit", WAYS)
def test_connection_lost_before_the_commit_is_a_plain_failure(pool, server, commit):
    def work(conn):
        conn.execute("insert into t values (1)")
        terminate(server, conn.info.backend_pid)

    with pytest.raises(psycopg.OperationalError, match="nothing was committed") as caught:
        commit(pool, work)
    assert not isinstance(caught.value, CommitOutcomeUnknown)
    assert_whole(pool)


@pytest.mark.parametrize("commit", WAYS)
def test_swallowing_a_lost_connection_does_not_pass_for_a_commit(pool, commit):
    def work(conn):
        conn.execute("insert into t values (1)")
        with pytest.raises(psycopg.errors.AdminShutdown):
            conn.execute("select pg_terminate_backend(pg_backend_pid())")

    with pytest.raises(psycopg.OperationalError):
        commit(pool, work)


def test_link_that_drops_during_an_autocommit_statement_gives_an_unknown_outcome(make_pool, relay):
    pool = make_pool(relay.conninfo, min_size=1, kwargs={"autocommit": True})
    relay.drop_after = b"insert"
    with pytest.raises(CommitOutcomeUnknown):
        at_exit(pool, lambda conn: conn.execute("insert into t values (1)"))
    relay.drop_after = b"insert"
    with pytest.raises(CommitOutcomeUnknown):
        pool.query("insert into t values (2)")


@pytest.mark.parametrize("way", ["block", "query"])
def test_reset_that_fails_after_a_commit_does_not_raise(make_pool, server, way, caplog):
    server.sql("create role fleeting superuser")
    pool = make_pool(min_size=0, configure=lambda conn: conn.execute("set role fleeting"))
    # The reset can't restore a role that is gone.
    sql = "do $$ begin set role none; drop role fleeting; insert into t values (1); end $$"
    if way == "block":
        at_exit(pool, lambda conn: conn.execute(sql))
    else:
        pool.query(sql)
    assert ids(server) == [1]
    until(lambda: closes(pool) == {"reset_failed": 1})
    assert "fleeting" in caplog.text


def test_failed_rollback_does_not_hide_the_borrowers_exception(pool, server):
    with pytest.raises(ZeroDivisionError), pool.connection() as conn:
        terminate(server, one(conn, "select pg_backend_pid()"))
        raise ZeroDivisionError
    assert_whole(pool)


@pytest.mark.long
def test_rollback_on_a_frozen_link_does_not_hang(make_pool, relay):
    pool = make_pool(relay.conninfo, min_size=1)
    conn = pool.getconn()
    conn.execute("select 1")
    relay.freeze()
    pool.putconn(conn)
    assert_whole(pool)


def test_commit_in_mid_loan_neither_resets_nor_ends_it(pool):
    with pool.connection() as conn:
        conn.execute("set work_mem = '77MB'")
        conn.commit()
        assert one(conn, "show work_mem") == "77MB"


@pytest.mark.long
def test_slow_commit_has_no_time_limit(make_pool, server):
    server.sql(
        "create or replace function dawdle() returns trigger language plpgsql "
        "as $$ begin perform pg_sleep(6); return null; end $$;"
        "create constraint trigger dawdle after insert on t initially deferred "
        "for each row execute function dawdle()"
    )
    pool = make_pool(open=True)
    at_exit(pool, lambda conn: conn.execute("insert into t values (1)"))
    assert (ids(server), pool.metrics().leaks) == ([1], 0)


def test_round_trips_on_the_wire(make_pool, relay):
    pool = make_pool(relay.conninfo, min_size=1, ping_after=600, settings={"statement_timeout": "9s"})

    def trips(work):
        for _ in range(8):  # past the point where psycopg prepares the statement
            work()
        counts, link = [], relay.links[-1]
        for _ in range(10):
            before = link.round_trips
            work()
            counts.append(link.round_trips - before)
        # A request written in two parts can count as two, if the first is answered before the second is sent.
        return min(counts)

    relay.delay = 0.01
    assert trips(lambda: at_exit(pool, lambda conn: conn.execute("select %s::int", [1]))) == 2
    assert trips(lambda: at_exit(pool, lambda conn: conn.execute("select 1", prepare=False))) == 2
    assert trips(lambda: pool.query("select %s::int", [1])) == 1
    assert trips(lambda: pool.query("select 1", settings={"app.tenant": 1})) == 1

    def with_settings():
        with pool.connection(settings={"app.tenant": 1, "work_mem": "5MB"}) as conn:
            conn.execute("select %s::int", [1])

    assert trips(with_settings) == 2


def test_commit_in_a_pipeline_after_a_rollback_to_a_savepoint_succeeds(pool, server):
    with pool.connection() as conn, conn.pipeline() as pipeline:
        conn.execute("insert into t values (1)")
        conn.execute("savepoint s")
        with pytest.raises(psycopg.DataError):
            conn.execute("select 1 / 0")
            pipeline.sync()
        pipeline.sync()
        conn.execute("rollback to s")
        one(conn, "select 1")
        conn.commit()
    assert ids(server) == [1]


def test_link_that_drops_as_a_nested_pipeline_syncs_gives_an_unknown_outcome(make_pool, relay):
    pool = make_pool(relay.conninfo, min_size=1, kwargs={"autocommit": True})
    with pytest.raises(CommitOutcomeUnknown), pool.connection() as conn, conn.pipeline():
        relay.drop_after = b"S\0\0\0\x04"
        conn.execute("insert into t values (1)")
        with conn.pipeline():
            pass


@pytest.mark.long
def test_leaving_in_the_middle_of_an_autocommit_statement_raises(make_pool):
    pool = make_pool(kwargs={"autocommit": True})
    with pytest.raises(psycopg.ProgrammingError, match="still running"), pool.connection() as conn:
        rows = conn.cursor().stream("insert into t select generate_series(1, 500000) returning id")
        next(rows)
    with pytest.raises(psycopg.Error):
        list(rows)


def test_a_notification_that_comes_with_the_commit_goes_to_that_borrower(make_pool):
    pool, heard = make_pool(min_size=1, reset_session=False), []
    with pool.connection() as conn:
        conn.add_notify_handler(lambda notify: heard.append(notify.payload))
        conn.execute("listen news; notify news, 'now'")
    assert heard == ["now"]
