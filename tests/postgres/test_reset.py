"""A borrower sees nothing that an earlier one left, and does see the baseline."""

import enum
import select
import time
import uuid
from contextlib import suppress

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from psycopg.rows import dict_row
from psycopg.types.string import TextLoader

from syncpool import ConnectionRejected

from ..helpers import PATIENCE, assert_whole, closes, one, pid_of, until

pytestmark = pytest.mark.quick

STATE = """
select pg_backend_pid(), current_user, session_user, current_setting('search_path'),
       current_setting('work_mem'), current_setting('statement_timeout'), current_setting('client_encoding'),
       current_setting('default_transaction_read_only'), nullif(current_setting('app.tenant', true), ''),
       current_setting('app.region'), (select count(*) from pg_listening_channels()),
       (select count(*) from pg_locks where locktype = 'advisory'),
       (select count(*) from pg_cursors where is_holdable), to_regclass('pg_temp.scratch')
"""
LITTER = [
    "set search_path = elsewhere",
    "set work_mem = '77MB'",
    "reset all",
    "select set_config('app.tenant', '7', false), set_config('app.region', 'us', false)",
    "do $$ begin execute 'set search_path = elsewhere'; end $$",
    "select public.litter()",
    "set role visitor",
    "set session authorization visitor",
    "set client_encoding = 'LATIN1'",
    "set default_transaction_read_only = on",
    "select pg_advisory_lock(1)",
    "create temp table scratch ()",
    "listen news",
    "declare held cursor with hold for select 1",
]


def commit_at_exit(pool, sql):
    with pool.connection() as conn:
        conn.execute(sql)


def commit_then_fail(pool, sql):
    with suppress(psycopg.DataError), pool.connection() as conn:
        conn.execute(sql)
        conn.commit()
        conn.execute("select 1 / 0")


def autocommit(pool, sql):
    conn = pool.getconn()
    conn.autocommit = True
    conn.execute(sql)
    pool.putconn(conn)


def query(pool, sql):
    try:
        pool.query(sql)
    except psycopg.ProgrammingError as error:
        assert "query() returns its connection at once" in str(error)


def configure(conn):
    conn.execute("set work_mem = '9MB'")
    conn.execute("select set_config(%s, %s, false)", ["app.region", "eu"])


@pytest.mark.parametrize("mode", [True, "discard"])
@pytest.mark.parametrize("loan", [commit_at_exit, commit_then_fail, autocommit, query])
def test_next_borrower_sees_the_baseline_and_no_litter(make_pool, server, role, loan, mode):
    server.sql(
        "create or replace function litter() returns text language sql "
        "as $$ select set_config('statement_timeout', '1h', false) $$"
    )
    baseline = {"search_path": "shop", "statement_timeout": "20s"}
    pool = make_pool(min_size=1, settings=baseline, configure=configure, reset_session=mode)
    [clean] = pool.query(STATE)
    assert clean[1:] == ("postgres",) * 2 + ("shop", "9MB", "20s", "UTF8", "off", None, "eu", 0, 0, 0, None)
    for sql in LITTER:
        loan(pool, sql)
        assert pool.query(STATE) == [clean], sql


def test_failed_commit_is_still_followed_by_a_reset(pool, table):
    with pytest.raises(psycopg.IntegrityError), pool.connection() as conn:
        conn.execute("select pg_advisory_lock(1)")
        conn.execute("insert into t values (1, 1), (2, 1)")
    assert pool.query("select count(*) from pg_locks where locktype = 'advisory'") == [(0,)]


def test_advisory_lock_goes_without_a_next_borrower(pool, server):
    pool.query("do $$ begin perform pg_advisory_lock(1); end $$")
    until(lambda: server.sql("select pg_try_advisory_lock(1)") == [(True,)])


def test_sequence_state_is_forgotten(pool, server):
    server.sql("create sequence if not exists counter")
    pool.query("select nextval('counter')")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
        pool.query("select lastval()")


def test_role_set_by_configure_is_restored(make_pool, role):
    pool = make_pool(min_size=1, configure=lambda conn: conn.execute("set role visitor"))
    pool.query("reset role")
    assert pool.query("select current_user") == [(role,)]


def test_startup_options_survive(make_pool, server):
    pool = make_pool(server.conninfo(options="-c work_mem=11MB", application_name="shop"), min_size=1)
    pool.query("do $$ begin set work_mem = '1MB'; set application_name = 'x'; end $$")
    assert pool.query("select current_setting('work_mem'), current_setting('application_name')") == [
        ("11MB", "shop")
    ]


def test_python_state_dies_with_the_loan_and_what_configure_set_stays(make_pool):
    configured, stray = [], []

    def configure(conn):
        conn.adapters.register_loader("bool", TextLoader)
        conn.add_notice_handler(lambda notice: configured.append(notice.message_primary))
        conn.prepare_threshold = 3

    pool = make_pool(min_size=1, configure=configure)
    with pool.connection() as conn:
        conn.read_only = conn.deferrable = conn.autocommit = True
        conn.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        conn.row_factory, conn.cursor_factory = dict_row, psycopg.ClientCursor
        conn.prepare_threshold, conn.prepared_max = None, 1
        conn.adapters.register_loader("int4", TextLoader)
        conn.add_notice_handler(stray.append)
        conn.add_notify_handler(stray.append)
        conn.mine = True
    with pool.connection() as conn:
        assert (conn.read_only, conn.deferrable, conn.isolation_level) == (None, None, None)
        assert (conn.autocommit, conn.prepare_threshold, conn.prepared_max) == (False, 3, 100)
        assert not hasattr(conn, "mine")
        assert not isinstance(conn.cursor(), psycopg.ClientCursor)
        assert conn.execute("select 1, true").fetchone() == (1, "t")
        conn.execute("listen news; notify news; do $$ begin raise notice 'hello'; end $$")
        conn.commit()
    assert (configured, stray) == (["hello"], [])


def test_adapters_of_a_cursor_or_a_loan_reach_nothing_wider(make_pool):
    pool = make_pool(min_size=1)
    with pool.connection() as conn:
        first = conn.cursor()
        first.adapters.register_loader("int4", TextLoader)
        assert first.execute("select 1, true").fetchone() == ("1", True)
        assert conn.execute("select 1, true").fetchone() == (1, True)
        conn.adapters.register_loader("bool", TextLoader)
        assert conn.execute("select 1, true").fetchone() == (1, "t")
    with pool.connection() as conn:
        assert conn.execute("select 1, true").fetchone() == (1, True)


@pytest.mark.parametrize("mode", [True, "discard"])
def test_queued_notification_does_not_reach_the_next_borrower(make_pool, server, mode):
    pool = make_pool(min_size=1, reset_session=mode)
    for later in (False, True):
        with pool.connection() as conn:
            conn.execute("listen news")
            conn.commit()
            server.sql("notify news, 'secret'")
            select.select([conn], [], [], PATIENCE)
            if not later:
                conn.execute("select 1")
        time.sleep(0.05)  # so that the notification and the reset's answer are read in one go
        with pool.connection() as conn:
            conn.execute("select 1")
            assert list(conn.notifies(timeout=0.05)) == []


@pytest.mark.parametrize(
    "sql", ["listen x", "create temp table x ()", "select pg_advisory_lock(1)", LITTER[-1]]
)
def test_configure_that_leaves_what_a_reset_removes_is_refused(make_pool, sql):
    with pytest.raises(ConnectionRejected, match=r"configure left .* reset_session=False"):
        make_pool(configure=lambda conn: conn.execute(sql), timeout=600).getconn()


def test_reset_session_false_keeps_state_but_not_a_loans_settings(make_pool):
    pool = make_pool(min_size=1, reset_session=False)
    pool.query("set work_mem = '77MB'")
    assert pool.query("show work_mem") == [("77MB",)]
    pool.query("select 1", settings={"app.tenant": 7})
    assert pool.query("show app.tenant") == [("",)]


def test_reset_callback_runs_after_the_commit_and_its_failure_costs_only_the_connection(make_pool, table):
    seen = []

    def reset(conn):
        seen.append(one(conn, "select count(*) from t"))
        if len(seen) == 2:
            raise RuntimeError

    pool = make_pool(min_size=1, reset=reset)
    for number in (1, 2):
        commit_at_exit(pool, f"insert into t values ({number})")
    assert (seen, closes(pool)) == ([1, 2], {"reset_failed": 1})
    assert_whole(pool)


def test_loan_settings_last_for_that_loan_only(make_pool):
    pool = make_pool(min_size=1, settings={"app.tenant": "none"})
    with pool.connection(settings={"app.tenant": 7}) as conn:
        conn.execute("select 1")
        conn.rollback()
        assert one(conn, "show app.tenant") == "7"
    with pool.connection(settings={"app.tenant": 8}):
        pass
    assert pool.query("show app.tenant") == [("none",)]


def test_refused_loan_setting_raises_and_keeps_the_connection(pool):
    first = pid_of(pool)
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="work_mem"):
        pool.query("select 1", settings={"app.tenant": 7, "work_mem": "lots"})
    assert pool.query("select pg_backend_pid(), nullif(current_setting('app.tenant', true), '')") == [
        (first, None)
    ]


def test_refused_pool_setting_raises_at_once(make_pool):
    with pytest.raises(ConnectionRejected, match="statment_timeout"):
        make_pool(settings={"statment_timeout": "5s"}, timeout=600).getconn()


def test_server_side_limits_work_through_settings(make_pool):
    assert make_pool().query("show statement_timeout") == [("0",)]
    pool = make_pool(settings={"statement_timeout": 500, "idle_in_transaction_session_timeout": "9s"})
    with pytest.raises(psycopg.errors.QueryCanceled):
        pool.query("select pg_sleep(600)")
    assert pool.query("show idle_in_transaction_session_timeout") == [("9s",)]


class Plan(str, enum.Enum):
    FREE = "free"


@pytest.mark.parametrize(
    ("value", "text"),
    [(True, "on"), (1.5, "1.5"), (Plan.FREE, "free"), (uuid.UUID(int=0), str(uuid.UUID(int=0)))],
)
def test_setting_values_of_everyday_types(pool, value, text):
    assert pool.query("show app.x", settings={"app.x": value}) == [(text,)]


AWKWARD = st.text(st.sampled_from("'\"\\ ;%s$-/*\n=é😀a") | st.characters(min_codepoint=1, codec="utf-8"))


@pytest.mark.long
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(AWKWARD, AWKWARD)
def test_setting_values_stay_text(make_pool, for_pool, for_loan):
    with make_pool(min_size=1, settings={"app.x": for_pool}) as pool:
        assert pool.query("show app.x", settings={"app.x": for_loan}) == [(for_loan,)]
        commit_at_exit(pool, "set standard_conforming_strings = off; set client_encoding = 'SJIS'")
        assert pool.query("show app.x") == [(for_pool,)]
        assert pool.metrics().connects == 1


@pytest.mark.parametrize("name", ["a.b', 'x', false); drop table t; --", 'a."b"', "a b.c", "a.b\\"])
def test_setting_names_stay_text(pool, table, name):
    with pytest.raises(psycopg.ProgrammingError, match="configuration parameter"):
        pool.query("select 1", settings={name: "1"})
    assert pool.query("select * from t") == []


def test_custom_setting_made_through_a_client_side_cursor_joins_the_baseline(make_pool):
    pool = make_pool(configure=configure, kwargs={"cursor_factory": psycopg.ClientCursor})
    assert pool.query("show app.region") == [("eu",)]


def test_reset_callback_can_close_the_connection(make_pool):
    pool = make_pool(min_size=1, reset=lambda conn: conn.close())
    assert pid_of(pool) != pid_of(pool)


@pytest.fixture
def lacking(server, role):
    """The conninfo of a database that lacks a function of the reset."""
    server.sql("create database lacking")
    with psycopg.connect(server.conninfo(dbname="lacking")) as conn:
        conn.execute("alter function pg_advisory_unlock_all rename to gone")
    yield server.conninfo(dbname="lacking", user=role, password="sesame")
    server.sql("drop database lacking with (force)")


@pytest.mark.long
@pytest.mark.parametrize("settings", [None, {"work_mem": "9MB"}])
def test_server_that_lacks_part_of_the_reset_is_refused_once_with_a_cure_that_works(
    make_pool, lacking, caplog, settings
):
    pool = make_pool(lacking, settings=settings, min_size=1)
    for _ in range(10):
        with pytest.raises(ConnectionRejected, match=r"pg_advisory_unlock_all.*Pass reset_session='discard'"):
            pool.query("select 1")
    assert closes(pool) == {}
    assert sum("session reset" in record.getMessage() for record in caplog.records) <= 1
    pool.close()

    cured = make_pool(lacking, settings=settings, min_size=1, reset_session="discard")
    assert len({pid_of(cured) for _ in range(5)}) == 1
    assert cured.query("show work_mem") == [("9MB" if settings else "4MB",)]
    cured.close()


def test_statement_prepared_by_configure_survives_the_trial_of_discard(make_pool):
    pool = make_pool(
        reset_session="discard",
        configure=lambda conn: conn.execute("select 1"),
        kwargs={"prepare_threshold": 0},
    )
    assert pool.query("select 1") == [(1,)]
