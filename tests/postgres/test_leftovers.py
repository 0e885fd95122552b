"""State that RESET ALL doesn't reach: cached plans, sequences, seeds, SQL's PREPARE and dblink."""

import psycopg
import pytest

from syncpool import ConnectionPool
from tests.testbed import PgBouncer

from ..helpers import closes, ids, one, pid_of

MIDNIGHT = "select extract(epoch from midnight())::int"
TOKYO = -9 * 3600


@pytest.fixture
def pool_class():
    return ConnectionPool


@pytest.fixture(scope="module", autouse=True)
def functions(server):
    server.sql(
        """
        create function midnight() returns timestamptz language plpgsql
            as $$ begin return timestamptz '1970-01-01'; end $$;
        create function go_to_tokyo() returns text language sql
            as $$ select set_config('TimeZone', 'Asia/Tokyo', true) $$;
        create function leave_things() returns void language plpgsql
            as $$ begin execute 'prepare mine as select 1'; perform setseed(0.5); end $$
        """
    )
    yield
    server.sql("drop function midnight, go_to_tokyo, leave_things")


@pytest.fixture(params=["direct", "no reset", "transaction pooler"])
def any_pool(request, server, make_pool):
    options = {"min_size": 1, "kwargs": {"options": "-c TimeZone=UTC"}}
    if request.param != "transaction pooler":
        yield make_pool(reset_session=request.param == "direct", **options)
        return
    with PgBouncer(server, default_pool_size=1) as bouncer:
        with ConnectionPool(bouncer.conninfo(), pooler="transaction", min_size=1) as pool:
            yield pool


@pytest.mark.parametrize("how", ["settings", "query", "autocommit", "rollback", "set local", "function"])
def test_function_that_was_planned_in_one_time_zone_is_planned_again_for_another(any_pool, how):
    tokyo = {"TimeZone": "Asia/Tokyo"}
    [(usual,)] = any_pool.query("select extract(epoch from timestamptz '1970-01-01')::int")
    for _ in range(2):
        assert any_pool.query(MIDNIGHT) == [(usual,)]
        if how == "query":
            assert any_pool.query(MIDNIGHT, settings=tokyo) == [(TOKYO,)]
            continue
        with any_pool.connection(settings=None if how in ("set local", "function") else tokyo) as conn:
            conn.autocommit = how == "autocommit"
            if how in ("set local", "function"):
                conn.execute(
                    "set local time zone 'Asia/Tokyo'" if how == "set local" else "select go_to_tokyo()"
                )
            assert one(conn, MIDNIGHT) == TOKYO
            if how == "rollback":
                conn.rollback()


def test_new_time_zone_does_not_take_the_transactions_snapshot(pool):
    with pool.connection() as conn:
        conn.execute("set local time zone 'Asia/Tokyo'")
        conn.execute("set transaction isolation level serializable")
        assert one(conn, MIDNIGHT) == TOKYO


@pytest.mark.parametrize("way", ["block", "query"])
@pytest.mark.parametrize("cache", [1, 1000])
def test_sequence_keeps_its_cache_and_shows_no_borrower_anothers_value(pool, server, way, cache):
    server.sql(f"drop sequence if exists numbers; create sequence numbers cache {cache}")
    try:
        for number in range(1, 101):
            if way == "query":
                assert pool.query("select nextval('numbers')") == [(number,)]
            else:
                with pool.connection() as conn:
                    assert one(conn, "select nextval('numbers')") == number
        for sql in ("select currval('numbers')", "select lastval()"):
            with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
                pool.query(sql)
            pool.query("select nextval('numbers')")
    finally:
        server.sql("drop sequence numbers")


def test_application_that_reads_currval_gives_up_the_cache_for_it(pool, server, table):
    server.sql("drop sequence if exists numbers; create sequence numbers cache 1000")
    try:
        for _ in range(3):
            with pool.connection() as conn:
                assert one(conn, "select nextval('numbers')") == one(conn, "select lastval()")
            with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState), pool.connection() as conn:
                conn.execute("insert into t select 1 where false; select lastval()")
    finally:
        server.sql("drop sequence numbers")


@pytest.mark.parametrize("how", ["commit by SQL", "rollback by SQL", "failed commit", "one string"])
def test_plans_go_however_their_transaction_ends(any_pool, server, how):
    server.sql("drop table if exists pairs; create table pairs (id int unique initially deferred)")
    [(usual,)] = any_pool.query("select extract(epoch from timestamptz '1970-01-01')::int")
    with any_pool.connection(settings=None if how == "one string" else {"TimeZone": "Asia/Tokyo"}) as conn:
        conn.autocommit = how == "one string"
        conn.execute("set local time zone 'Asia/Tokyo';" * conn.autocommit + MIDNIGHT)
        if how == "failed commit":
            conn.execute("insert into pairs values (1), (1)")
            with pytest.raises(psycopg.IntegrityError):
                conn.commit()
        elif not conn.autocommit:
            conn.execute(how.split()[0])
    assert any_pool.query(MIDNIGHT) == [(usual,)]


def test_plans_go_after_a_query_whose_function_has_changed_the_time_zone(make_pool, server):
    server.sql(
        "create or replace function midnight_in_tokyo() returns timestamptz language plpgsql as "
        "$$ begin set time zone 'Asia/Tokyo'; return midnight(); end $$"
    )
    pool = make_pool(min_size=1, kwargs={"options": "-c TimeZone=UTC"})
    pool.query("select midnight_in_tokyo()")
    assert pool.query(MIDNIGHT) == [(0,)]


@pytest.mark.parametrize("call", ["select use(%s)", "select 1, use(%s)", "select u.* from use(%s) u"])
def test_statement_is_prepared_afresh_after_each_call_that_may_change_the_schema(pool, server, call):
    server.sql(
        """
        drop schema if exists a, b cascade; create schema a; create schema b;
        create table a.codes (v int); create table b.codes (v text);
        create or replace function public.use(name text) returns text language sql
            as $$ select set_config('search_path', name || ',public', false) $$
        """
    )
    with pool.connection() as conn:
        for schema in "ab":
            conn.execute(call, [schema])
            conn.execute("insert into codes values (%s)", ["007"], prepare=True)
    assert server.sql("select v from b.codes") == [("007",)]
    server.sql("drop schema a, b cascade; drop function use")


@pytest.mark.parametrize("way", ["block", "query"])
def test_currval_is_cleared_even_for_a_loan_that_has_written(pool, server, table, way):
    server.sql("drop sequence if exists numbers; create sequence numbers")
    for number in range(20):
        if way == "query":
            pool.query("select nextval('numbers')")
        else:
            with pool.connection() as conn:
                conn.execute("select nextval('numbers')")
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState), pool.connection() as conn:
            conn.execute("insert into t values (%s)", [number])
            conn.execute("select lastval()")


@pytest.mark.parametrize("mode", [True, "discard"])
@pytest.mark.parametrize("way", ["block", "autocommit", "query"])
@pytest.mark.parametrize("sql", ["prepare mine as select 1", "select setseed(0.5)", "select leave_things()"])
def test_prepared_name_and_seed_do_not_reach_the_next_borrower(make_pool, server, mode, way, sql):
    [(seeded,)] = server.sql("select random() from setseed(0.5)")
    pool = make_pool(min_size=1, reset_session=mode)
    if way == "query":  # which refuses a bare PREPARE
        pool.query(f"do $$ begin {sql}; end $$" if sql.startswith("prepare") else sql)
    else:
        with pool.connection() as conn:
            conn.autocommit = way == "autocommit"
            conn.execute(sql)
    [(random, names)] = pool.query("select random(), count(*) from pg_prepared_statements where from_sql")
    assert (random != seeded, names, closes(pool)) == (True, 0, {})


def test_dblink_login_does_not_reach_the_next_borrower(pool, server):
    server.sql("create extension if not exists dblink")
    pid = pid_of(pool)
    pool.run(lambda conn: conn.execute("select dblink_connect(%s)", [server.conninfo()]))
    with pytest.raises(psycopg.Error, match="connection not available"):
        pool.query("select * from dblink('select 1') as answer (n int)")
    assert pid_of(pool) != pid


@pytest.mark.parametrize(
    "undo",
    [
        "reset lock_timeout",
        "reset all",
        "discard all",
        "set lock_timeout to default",
        "select set_config('lock_timeout', null, false)",
    ],
)
@pytest.mark.parametrize("source", ["pool", "configure", "loan"])
def test_reset_goes_back_to_the_pools_value(make_pool, source, undo):
    limit = {"lock_timeout": "7s"}
    options = {
        "pool": {"settings": limit},
        "configure": {"configure": lambda c: c.execute("set lock_timeout = '7s'")},
    }
    pool = make_pool(kwargs={"autocommit": True}, **options.get(source, {}))
    with pool.connection(settings=limit if source == "loan" else None) as conn:
        conn.execute("set lock_timeout = '1s'")
        conn.execute(undo)
        assert one(conn, "show lock_timeout") == "7s"


def test_reset_role_goes_back_to_the_loans_role(pool, role):
    with pool.connection(settings={"role": role}) as conn:
        for undo in ("reset role", "reset session authorization"):
            conn.execute(undo)
            assert one(conn, "select current_user") == role


def test_loans_settings_leave_the_rest_of_a_session_that_is_not_reset(make_pool, role):
    def configure(conn):
        conn.execute(
            "create temp table kept (); listen news; set work_mem = '9MB'; select pg_advisory_lock(1)"
        )

    state = (
        "select current_user::text, current_setting('work_mem'), current_setting('app.tenant', true), "
        "to_regclass('kept')::text, (select count(*) from pg_listening_channels()), "
        "(select count(*) from pg_locks where locktype = 'advisory')"
    )
    pool = make_pool(min_size=1, reset_session=False, configure=configure)
    for _ in range(2):
        pool.query("select 1", settings={"work_mem": "1MB", "app.tenant": 7, "role": role})
        assert pool.query(state) == [("postgres", "9MB", "", "kept", 1, 1)]


def test_setting_for_one_transaction_means_each_of_them(pool):
    with pool.connection(settings={"transaction_read_only": True}) as conn:
        assert one(conn, "show transaction_read_only") == "on"


@pytest.mark.parametrize(
    "options", [{"reset_session": False}, {"check": lambda c: [*c.cursor().stream("select")]}]
)
def test_query_after_a_stream_gets_its_rows(make_pool, options):
    pool = make_pool(min_size=1, kwargs={"autocommit": True}, **options)
    with pool.connection() as conn:
        list(conn.cursor().stream("select 1"))
    assert pool.query("select 1 union select 2") == [(1,), (2,)]


def test_block_after_a_first_statement_that_failed_in_the_client_is_rolled_back(pool, server, table):
    with pytest.raises(ZeroDivisionError), pool.connection() as conn:
        with pytest.raises(psycopg.ProgrammingError):
            conn.execute("select %s", [object()])
        with conn.transaction():
            conn.execute("insert into t values (1)")
        raise ZeroDivisionError
    assert ids(server) == []


@pytest.mark.parametrize("owner", [lambda conn: conn, lambda conn: conn.info], ids=["connection", "info"])
def test_loan_that_has_used_only_the_raw_pgconn_is_reset(pool, owner):
    with pool.connection() as conn:
        owner(conn).pgconn.exec_(b"set app.tenant = 7")
    assert pool.query("select current_setting('app.tenant')") == [("",)]
