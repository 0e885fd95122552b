"""Prepared statements outlive loans, and heal when they go stale."""

from contextlib import nullcontext, suppress

import psycopg
import pytest

from syncpool._sql import lexer, reader

from ..helpers import closes, ids, one

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("table")]


def in_block(pool, sql):
    with pool.connection() as conn:
        return conn.execute(sql).fetchall()


def in_autocommit(pool, sql):
    with pool.connection() as conn:
        conn.autocommit = True
        return conn.execute(sql).fetchall()


def by_query(pool, sql):
    return pool.query(sql)


WAYS = [in_block, in_autocommit, by_query]


def prepared(pool):
    with pool.connection() as conn:
        cursor = conn.execute("select statement from pg_prepared_statements", prepare=False)
        return [statement for (statement,) in cursor]


def in_transaction_block(pool, sql):
    with pool.connection() as conn, conn.transaction():
        return conn.execute(sql).fetchall()


def later_in_transaction(pool, sql):
    with pool.connection() as conn:
        conn.execute("delete from t", prepare=False)
        return conn.execute(sql).fetchall()


@pytest.mark.parametrize("run", [*WAYS, in_transaction_block, later_in_transaction])
def test_migration_fails_only_a_later_statement_of_a_transaction_and_only_once(pool, server, run):
    queries = ["select * from t", "select * from t where true"]
    for sql in queries * 8:
        run(pool, sql)
    assert sorted(prepared(pool)) == queries
    server.sql("alter table t add extra int")
    if run is later_in_transaction:
        with pytest.raises(psycopg.errors.FeatureNotSupported):
            run(pool, queries[0])
    for sql in queries * 8:
        assert run(pool, sql) == []
    assert sorted(prepared(pool)) == queries
    assert closes(pool) == {}


class Watching(psycopg.Cursor):
    def execute(self, *args, **kwargs):
        return super().execute(*args, **kwargs)


@pytest.mark.parametrize("cursor_factory", [psycopg.Cursor, Watching])
@pytest.mark.parametrize("way", ["block", "autocommit", "transaction", "query"])
def test_stale_statement_runs_once_with_the_loans_settings(make_pool, server, way, cursor_factory):
    pool = make_pool(min_size=1, kwargs={"prepare_threshold": 0, "cursor_factory": cursor_factory})
    insert = "insert into t select current_setting('app.id')::int returning *"

    def write(number):
        if way == "query":
            return pool.query(insert, settings={"app.id": number})
        with pool.connection(settings={"app.id": number}) as conn:
            conn.autocommit = way != "block"
            with conn.transaction() if way == "transaction" else nullcontext():
                return conn.execute(insert).fetchall()

    assert write(1) + write(2) == [(1, None), (2, None)]
    server.sql("alter table t add extra int")
    assert write(3) + write(4) == [(3, None, None), (4, None, None)]
    assert (ids(server), closes(pool)) == ([1, 2, 3, 4], {})


def test_transaction_that_is_begun_again_keeps_its_mode(make_pool, server):
    pool = make_pool(min_size=1, kwargs={"prepare_threshold": 0})
    for number in range(2):
        with pool.connection() as conn:
            conn.read_only = True
            conn.execute("select * from t")
            assert one(conn, "show transaction_read_only") == "on"
        server.sql(f"alter table t add extra_{number} int")


def test_transaction_is_not_begun_again_after_a_write_through_pgconn(make_pool, server):
    pool = make_pool(min_size=1, kwargs={"prepare_threshold": 0})
    in_block(pool, "select * from t")
    server.sql("alter table t add extra int")
    with pytest.raises(psycopg.errors.FeatureNotSupported), pool.connection() as conn:
        raw = conn.pgconn
        with conn.transaction():
            raw.exec_(b"insert into t values (1)")
            conn.execute("select * from t")


def test_run_survives_a_migration_however_many_connections_have_the_statement(make_pool, server):
    def work(conn):
        conn.execute("insert into t values (1)")
        return conn.execute("select * from t").fetchall()

    pool = make_pool(min_size=4, kwargs={"prepare_threshold": 0})
    loans = [pool.getconn() for _ in range(4)]
    for conn in loans:
        conn.execute("select * from t")
        conn.commit()
        pool.putconn(conn)
    server.sql("alter table t add extra int")
    assert pool.run(work, attempts=2) == [(1, None, None)]
    for conn in [pool.getconn() for _ in range(4)]:
        conn.execute("select 1")
        assert conn.execute("select * from t").fetchall() == [(1, None, None)]
        pool.putconn(conn)


def test_sql_that_has_committed_is_not_run_again(pool, server):
    with pool.connection() as conn:
        conn.autocommit = True
        conn.execute("prepare own as select * from t")
        server.sql("alter table t add extra int")
        with pytest.raises(psycopg.errors.FeatureNotSupported):
            conn.execute("begin; insert into t values (1); commit; execute own")
    assert ids(server) == [1]


@pytest.mark.parametrize("run", WAYS)
@pytest.mark.parametrize("wipe", ["discard all", "deallocate all"])
def test_borrower_who_drops_statements_does_not_break_the_next(pool, run, wipe):
    for _ in range(8):
        for _ in range(8):
            assert run(pool, "select 1") == [(1,)]
        with pool.connection() as conn:
            conn.autocommit = True
            conn.execute(wipe)


@pytest.mark.parametrize("run", WAYS)
def test_discard_mode_keeps_the_cache_true(make_pool, run):
    pool = make_pool(min_size=1, reset_session="discard", kwargs={"prepare_threshold": 0})
    assert [run(pool, "select 1") for _ in range(3)] == [[(1,)]] * 3


def test_statement_prepared_on_a_table_that_was_rolled_back_is_forgotten(make_pool):
    pool = make_pool(min_size=1, kwargs={"prepare_threshold": 0})
    for column in ("int", "text"):
        with suppress(ZeroDivisionError), pool.connection() as conn:
            conn.execute(f"create table brief (a {column})")
            assert conn.execute("select * from brief").fetchall() == []
            raise ZeroDivisionError


def test_statement_on_one_borrowers_temporary_table_does_not_fail_the_next(make_pool):
    pool = make_pool(min_size=1, kwargs={"prepare_threshold": 0})
    for column in ("int", "text", "date"):
        with pool.connection() as conn:
            conn.execute(f"create temp table brief (a {column})")
            assert conn.execute("select * from brief").fetchall() == []


@pytest.mark.parametrize("run", WAYS)
def test_statements_do_not_pile_up_on_the_server(make_pool, run):
    def configure(conn):
        conn.prepare_threshold, conn.prepared_max = 0, 5

    pool = make_pool(min_size=1, configure=configure)
    for number in range(40):
        assert run(pool, f"select {number}") == [(number,)]
    assert len(prepared(pool)) <= 6


@pytest.mark.parametrize("autocommit", [False, True])
def test_parameter_types_of_one_borrowers_temporary_table_do_not_reach_the_next(make_pool, autocommit):
    pool = make_pool(min_size=1, kwargs={"autocommit": autocommit})
    for column, stored in (("int", 7), ("text", "007")):
        with pool.connection() as conn:
            conn.execute(f"create temp table stage (a {column})")
            conn.cursor().executemany("insert into stage values (%s)", [["007"]])
            assert conn.execute("select a from stage").fetchall() == [(stored,)]


SETTERS = {
    "set": lambda conn, path: conn.execute(f"SET LOCAL search_path TO {path}"),
    "comment": lambda conn, path: conn.execute(f"/* t */ set search_path = {path}"),
    "second": lambda conn, path: conn.execute(f"select 1; set schema '{path}'"),
    "set_config": lambda conn, path: conn.execute("select set_config(%s, %s, true)", ["search_path", path]),
    "expression": lambda conn, path: conn.execute(
        f"select 1, set_config('search' || '_path', '{path}', true)"
    ),
    "stream": lambda conn, path: [*conn.cursor().stream(f"select set_config('search_path', '{path}', true)")],
    "own cursor": lambda conn, path: psycopg.ClientCursor(conn).execute(f"set search_path = {path}"),
    "do": lambda conn, path: conn.execute(f"do $$ begin execute 'set search_path = {path}'; end $$"),
    "function": lambda conn, path: conn.execute("select public.use_schema(%s)", [path]),
}


@pytest.mark.parametrize("how", ["settings", *SETTERS])
def test_statement_prepared_for_one_schema_is_not_used_for_another(pool, server, how):
    tenants = {"int": 7, "text": "007"}
    server.sql(
        "create or replace function use_schema(path text) returns text language sql "
        "as $$ select set_config('search_path', path, true) $$"
    )
    for kind in tenants:
        server.sql(f"drop schema if exists of_{kind} cascade")
        server.sql(f"create schema of_{kind} create table item (a {kind})")
    for kind, stored in [*tenants.items()] * 2:
        with pool.connection(settings={"search_path": f"of_{kind}"} if how == "settings" else None) as conn:
            if how != "settings":
                SETTERS[how](conn, f"of_{kind}")
            cursor = conn.execute("insert into item values (%s) returning a", ["007"], prepare=True)
            assert cursor.fetchall() == [(stored,)]
    if how == "settings":
        assert len(prepared(pool)) == 2


def test_search_path_that_no_reset_undoes_does_not_meet_older_statements(make_pool, server):
    server.sql("drop schema if exists tenant cascade; create schema tenant create table t (id text)")
    pool = make_pool(min_size=1, reset_session=False, kwargs={"prepare_threshold": 0})
    insert = "insert into t (id) values (%s) returning id::text"
    assert pool.query(insert, ["007"]) == [("7",)]
    pool.query("set search_path = tenant")
    assert pool.query(insert, ["007"]) == [("007",)]


def test_literal_read_in_one_time_zone_is_not_reused_in_another(make_pool):
    pool = make_pool(min_size=1, settings={"TimeZone": "UTC"}, kwargs={"prepare_threshold": 0})
    sql = "select extract(epoch from '1970-01-01 00:00'::timestamptz)::int"
    assert pool.query(sql, settings={"TimeZone": "Asia/Tokyo"}) == [(-9 * 3600,)]
    assert pool.query(sql) == [(0,)]


def by_savepoint(conn, set_path):
    with conn.transaction(force_rollback=True):
        set_path()


def by_failed_commit(conn, set_path):
    set_path()
    with suppress(psycopg.Error):
        conn.execute("select 1/0")
    with suppress(psycopg.Error):
        conn.commit()


def by_sync(conn, set_path):
    conn.autocommit = True
    with conn.pipeline():
        set_path()


ENDINGS = {
    "commit": lambda conn, set_path: (set_path(), conn.commit()),
    "rollback": lambda conn, set_path: (set_path(), conn.rollback()),
    "sql": lambda conn, set_path: (set_path(), conn.execute("/* done */ commit")),
    "chain": lambda conn, set_path: (set_path(), conn.execute("commit and chain")),
    "autocommit": lambda conn, set_path: (conn.set_autocommit(True), set_path()),
    "savepoint": lambda conn, set_path: (conn.execute("select 1"), by_savepoint(conn, set_path)),
    "failed commit": by_failed_commit,
    "sync": by_sync,
}


@pytest.mark.parametrize(
    ("sql", "ending"),
    [("set local search_path to tenant", ending) for ending in ENDINGS]
    + [("select set_config('search_path', 'tenant', true)", "commit")]
    + [("set search_path to tenant", ending) for ending in ("rollback", "savepoint", "failed commit")],
)
def test_statement_prepared_after_a_search_path_has_ended_is_not_used_under_it(pool, server, sql, ending):
    server.sql("drop schema if exists tenant cascade")
    server.sql("create schema tenant create table t (id text)")

    def stored(conn):
        cursor = conn.execute("insert into t (id) values (%s) returning id::text", ["007"], prepare=True)
        return cursor.fetchone()[0]

    for _ in range(2):
        with pool.connection() as conn:
            ENDINGS[ending](conn, lambda: conn.execute(sql))
            assert stored(conn) == "7"
            conn.execute("delete from t")
        with pool.connection() as conn:
            conn.execute(sql)
            assert stored(conn) == "007"


@pytest.mark.parametrize("how", ["settings", "set local app.tenant = 1", "select set_config(%s, %s, true)"])
def test_tenants_that_differ_in_a_custom_setting_share_statements_and_plans(make_pool, relay, how):
    pool = make_pool(relay.conninfo, min_size=1, open=True)
    relay.recording = True
    for tenant in "abc":
        with pool.connection(settings={"app.tenant": tenant} if how == "settings" else None) as conn:
            if how != "settings":
                conn.execute(how, ["app.tenant", tenant] if "%" in how else None)
            conn.execute("select 1", prepare=True)
    assert (prepared(pool), b"discard plans" in relay.sent) == (["select 1"], False)


MIGRATIONS = {
    "enum": "alter type mood rename to old; create type mood as enum ('a0000000000000000000000000000000'); "
    "alter table moods alter value type mood using value::text::mood; drop type old",
    "uuid": "alter table moods alter value type uuid using value::text::uuid",
}


@pytest.mark.parametrize("run", ["query", "autocommit"])
@pytest.mark.parametrize(("kind", "migration"), [("mood", "enum"), ("text", "uuid")])
def test_migration_of_a_parameters_type_fails_at_most_one_statement(pool, server, run, kind, migration):
    value, failures = "a" + "0" * 31, 0
    server.sql(
        f"drop table if exists moods; drop type if exists mood; create type mood as enum ('{value}'); "
        f"create table moods (value {kind}); insert into moods values ('{value}')"
    )
    for number in range(60):
        if number == 10:
            server.sql(MIGRATIONS[migration])
        try:
            if run == "query":
                assert pool.query("select count(*) from moods where value = %s", [value]) == [(1,)]
            else:
                with pool.connection() as conn:
                    conn.autocommit = True
                    assert one(conn, "select count(*) from moods where value = %s", [value]) == 1
        except psycopg.Error:
            failures += 1
    assert failures <= 1


@pytest.mark.parametrize("run", WAYS)
def test_statements_are_prepared_again_after_a_temporary_table(pool, run):
    pool.query("do $$ begin create temp table brief (); end $$")
    for _ in range(8):
        run(pool, "select 1")
    assert prepared(pool) == ["select 1"]


def test_text_is_read_once_however_many_rows_follow(pool, monkeypatch):
    lengths = []
    monkeypatch.setattr(reader, "mask", lambda sql, **how: lengths.append(len(sql)) or lexer.mask(sql, **how))
    long = "select 1" + " " * 100_000

    def work(conn):
        conn.execute(long)
        return len([*conn.cursor().stream("select generate_series(1, 1000)")])

    assert pool.run(work) == 1000
    assert lengths.count(len(long)) == 1


def in_pipeline_alone(pool, sql):
    with pool.connection() as conn, conn.pipeline():
        conn.execute(sql)


@pytest.mark.parametrize("run", [in_pipeline_alone, lambda pool, sql: pool.query(sql)])
def test_drop_leaves_the_next_loan_its_prepared_statements(make_pool, run):
    pool = make_pool(min_size=1, kwargs={"prepare_threshold": 0})
    pool.query("select 1")
    run(pool, "drop table t")
    assert [in_block(pool, "select 2") for _ in range(3)] == [[(2,)]] * 3


def test_statements_that_fail_are_not_remembered(pool):
    for number in range(120):
        with pytest.raises(psycopg.errors.DivisionByZero):
            pool.query(f"select {number} / 0")
    with pool.connection() as conn:
        assert len(conn._prepared._counts) <= conn.prepared_max
