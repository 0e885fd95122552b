"""Behind a transaction pooler, every setting holds for every statement, or is refused."""

from contextlib import nullcontext
from datetime import date, timedelta

import psycopg
import pytest
from psycopg.adapt import Dumper

from syncpool import ConnectionPool, Router
from syncpool._runtime.scope import current_scope
from tests.testbed import PgBouncer, Relay

from ..helpers import backends, closes, ids, in_thread, one, until

pytestmark = pytest.mark.usefixtures("table")
TENANT = "select nullif(current_setting('app.tenant', true), '')"


@pytest.fixture
def bouncer(server):
    with PgBouncer(server, default_pool_size=1) as bouncer:
        yield bouncer


@pytest.fixture
def pool(bouncer):
    with ConnectionPool(
        bouncer.conninfo(), pooler="transaction", min_size=1, settings={"app.tenant": "a"}
    ) as pool:
        yield pool


@pytest.mark.parametrize("level", ["settings", "connection"])
def test_lock_table_sees_the_row_that_it_waited_for(pool, server, level):
    def read():
        settings = {"default_transaction_isolation": "repeatable read"} if level == "settings" else None
        with pool.connection(settings=settings) as conn:
            if level == "connection":
                conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            conn.execute("lock table t")
            return conn.execute("select count(*), current_setting('transaction_isolation') from t").fetchone()

    with psycopg.connect(server.conninfo()) as writer:
        writer.execute("insert into t values (1)")
        reader = in_thread(read)
        until(lambda: backends(server, "wait_event = 'relation'"))
    assert reader() == (1, "repeatable read")


def test_borrowers_own_mode_prevails_over_the_default(pool):
    with pool.connection(settings={"default_transaction_isolation": "serializable"}) as conn:
        conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        assert one(conn, "show transaction_isolation") == "repeatable read"
        conn.rollback()
        conn.execute("set transaction isolation level read committed")
        assert one(conn, "show transaction_isolation") == "read committed"


@pytest.mark.parametrize("way", ["query", "autocommit", "after the commit"])
def test_dates_are_loaded_in_the_loans_zone_and_format(pool, way):
    settings = {"TimeZone": "Asia/Tokyo", "DateStyle": "ISO, DMY"}
    sql = "select array[timestamptz '2025-01-01 20:00+00'], array[date '01/02/2025']"
    if way == "query":
        [([moment], [day])] = pool.query(sql, settings=settings)
    else:
        with pool.connection(settings=settings) as conn:
            conn.autocommit = way == "autocommit"
            cursor = conn.execute(sql)
            conn.commit()
            [([moment], [day])] = cursor
    assert (moment.day, moment.utcoffset(), day) == (2, timedelta(hours=9), date(2025, 2, 1))


def test_encoding_that_is_in_force_already_is_not_refused(pool):
    assert pool.query("select 'é'", settings={"client_encoding": "utf-8"}) == [("é",)]


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_settings_follow_transactions_that_sql_begins_and_ends(pool, server, in_pipeline):
    steps = ["begin", "insert into t values (1)", "rollback and chain", "insert into t values (2)", "commit"]
    with pool.connection() as conn:
        conn.autocommit = True
        with conn.pipeline() if in_pipeline else conn.cursor():
            for sql in steps:
                conn.execute(sql)
                assert one(conn, TENANT) == "a"
    assert ids(server) == [2]


def test_statement_that_needs_a_transaction_still_says_so_in_autocommit(pool):
    with pool.connection() as conn, pytest.raises(psycopg.errors.NoActiveSqlTransaction):
        conn.autocommit = True
        conn.execute("lock table t")


def test_procedure_does_not_go_on_without_its_settings(pool, server):
    with pytest.raises(psycopg.errors.InvalidTransactionTermination, match="`settings`"):
        pool.query("do $$ begin commit; insert into t values (1); end $$")
    assert (ids(server), closes(pool)) == ([], {})


@pytest.mark.parametrize("cursor_class", [psycopg.Cursor, psycopg.ClientCursor, psycopg.RawCursor])
def test_cursor_that_is_made_by_hand_leaves_nothing_on_the_session(pool, bouncer, cursor_class):
    with pool.connection() as conn:
        conn.adapters.register_loader("point", psycopg.types.string.TextLoader)
        with pytest.raises(psycopg.ProgrammingError, match="SET LOCAL"):
            cursor_class(conn).execute("set app.tenant = 'b'")
        with (
            pytest.raises(psycopg.ProgrammingError, match="WITH HOLD"),
            psycopg.ServerCursor(conn, "c", withhold=True) as held,
        ):
            held.execute("select 1")
    with psycopg.connect(bouncer.conninfo()) as stranger:
        assert one(stranger, TENANT) is None


def test_each_row_of_executemany_is_judged(pool):
    with pool.connection() as conn, pytest.raises(psycopg.ProgrammingError, match="outlive"):
        conn.cursor().executemany("select set_config('app.tenant', 'b', %s)", [[True], [False]])


def test_users_text_is_not_taken_for_sql(pool):
    text = "\\'; set role x; select pg_advisory_lock(1) --"
    with pool.connection() as conn:
        assert psycopg.ClientCursor(conn).execute("select %s", [text]).fetchone() == (text,)


def test_autocommit_statement_with_settings_takes_one_round_trip(bouncer):
    with Relay((bouncer.host, bouncer.port)) as relay:
        options = {"settings": {"app.tenant": "a"}, "kwargs": {"autocommit": True}, "ping_after": 600}
        with ConnectionPool(
            bouncer.conninfo(port=relay.port), pooler="transaction", open=True, **options
        ) as pool:
            before = relay.round_trips
            with pool.connection() as conn:
                assert one(conn, TENANT) == "a"
            assert relay.round_trips - before == 1


def test_read_that_falls_back_to_the_primary_is_read_only_in_autocommit(bouncer, server):
    with Router(bouncer.conninfo(), [], pooler="transaction", kwargs={"autocommit": True}) as router:
        with router.replica() as conn, pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            conn.execute("insert into t values (1)")
        with router.primary() as conn:
            conn.execute("insert into t values (2)")
    assert ids(server) == [2]


def test_query_after_an_autocommit_stream_gets_its_rows(bouncer):
    with ConnectionPool(bouncer.conninfo(), pooler="transaction", min_size=1) as pool:
        with pool.connection() as conn:
            conn.autocommit = True
            list(conn.cursor().stream("select 1"))
        assert pool.query("select 1 union select 2") == [(1,), (2,)]


def test_settings_that_only_lift_limits_let_a_migration_build_an_index_concurrently(bouncer, server):
    lifted = {"statement_timeout": 0, "lock_timeout": "0s"}
    with ConnectionPool(bouncer.conninfo(), pooler="transaction", settings=lifted) as pool:
        with pool.connection() as conn:
            conn.autocommit = True
            conn.execute("create index concurrently by_id on t (id)")
            conn.execute("vacuum t")
    assert server.sql("select to_regclass('by_id')::text") == [("by_id",)]


def test_string_that_cannot_be_parsed_leaves_no_transaction_open(pool):
    with pool.connection() as conn:
        conn.autocommit = True
        with pytest.raises(psycopg.errors.SyntaxError):
            conn.execute("begin; selec 1; commit")
        assert one(conn, TENANT) == "a"


def test_interrupted_statement_leaves_no_transaction_that_its_borrower_does_not_know_of(pool, server):
    class Stop(Dumper):
        def dump(self, obj):
            raise KeyboardInterrupt

    with pytest.raises(psycopg.OperationalError), pool.connection() as conn:
        conn.autocommit = True
        conn.adapters.register_dumper(complex, Stop)
        with pytest.raises(KeyboardInterrupt):
            conn.cursor().executemany("insert into t values (%s)", [[1], [1j]])
        with conn.transaction():
            conn.execute("insert into t values (2)")
    assert ids(server) == []


@pytest.mark.parametrize("block", [nullcontext, lambda conn: conn.pipeline()], ids=["plain", "pipeline"])
@pytest.mark.parametrize(
    ("sql", "commits"),
    [
        ("commit", True),
        ("commit and chain", True),
        ("end and chain", True),
        ("rollback and chain", False),
    ],
)
def test_work_that_sql_has_committed_is_not_run_again(pool, server, sql, commits, block):
    calls = []

    def work(conn):
        calls.append(None)
        with block(conn):
            conn.execute("insert into t values (%s)", [len(calls)])
            conn.execute(sql)
        conn.execute("do $$ begin raise exception using errcode = '40001'; end $$")

    with pool.use_settings({"work_mem": "8MB"}):
        with pytest.raises(psycopg.errors.SerializationFailure):
            pool.run(work, attempts=2)
        assert current_scope().has_committed == commits  # which decides between a 500 and a 503
    assert (len(calls), ids(server)) == ((1, [1]) if commits else (2, []))


@pytest.mark.parametrize("sql", ["commit", "commit and chain"])
def test_work_whose_commit_a_pipeline_has_skipped_is_run_again(pool, server, sql, monkeypatch):
    calls, sync = [], psycopg.Pipeline._sync_gen

    def work(conn):
        calls.append(None)
        with conn.pipeline():
            conn.execute("insert into t values (%s)", [len(calls)])
            if len(calls) == 1:  # the lock holds the error back until the commit is followed by a Sync
                conn.execute("select pg_advisory_xact_lock(1)")
                conn.execute("do $$ begin raise exception using errcode = '40001'; end $$")
                monkeypatch.setattr(psycopg.Pipeline, "_sync_gen", lambda self: other.close() or sync(self))
            conn.execute(sql)

    with psycopg.connect(server.conninfo()) as other:
        other.execute("select pg_advisory_lock(1)")
        pool.run(work, attempts=2)
    assert ids(server) == [2]
