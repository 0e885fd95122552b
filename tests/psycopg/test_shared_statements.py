"""Prepared statements behind a real PgBouncer that shares them between its clients."""

import psycopg
import pytest

from syncpool import ConnectionPool
from tests.testbed import PgBouncer

from ..helpers import closes, one

pytestmark = pytest.mark.slow  # the first use builds PgBouncer

EPOCH = "select extract(epoch from timestamptz '1970-01-02 00:00')::int"
#: For each setting: a statement whose meaning it decides, and the result under each of two values.
CASES = {
    "TimeZone": (EPOCH, {"UTC": 86400, "Asia/Tokyo": 54000}),
    "DateStyle": ("select extract(month from date '01/02/2000')::int", {"ISO, MDY": 1, "ISO, DMY": 2}),
    "IntervalStyle": (
        "select extract(epoch from interval '-1 1:00:00')::int",
        {"postgres": -82800, "sql_standard": -90000},
    ),
    "search_path": ("select a from thing", {"ann": 7, "bob": "007"}),
    "role": ("select a from thing", {"ann": 7, "bob": "007"}),
}


@pytest.fixture(scope="module", autouse=True)
def tenants(server):
    for name, value in (("ann", "7"), ("bob", "text '007'")):
        server.sql(
            f"create role {name}; create schema authorization {name}; "
            f"create table {name}.thing as select {value} a; grant select on {name}.thing to {name}"
        )
    yield
    server.sql("drop schema ann, bob cascade; drop role ann, bob")


@pytest.fixture
def connect(server):
    """Makes pools that prepare every statement. In transaction mode they share one backend."""
    pools = []

    def connect(**options):
        options = {"pooler": "transaction", "kwargs": {"prepare_threshold": 0}, "min_size": 1, **options}
        pools.append(ConnectionPool(bouncer.conninfo(), max_size=1, **options))
        return pools[-1]

    with PgBouncer(server, recent=True, default_pool_size=1) as bouncer:
        yield connect
        for pool in pools:
            pool.close(0)


def by_execute(conn, sql):
    return one(conn, sql)


def by_asking_to_prepare(conn, sql):
    return conn.execute(sql, prepare=True).fetchone()[0]


def by_executemany(conn, sql):
    cursor = conn.cursor()
    cursor.executemany(f"{sql} where %s", [[True], [True]], returning=True)
    return cursor.fetchone()[0]


def in_a_pipeline(conn, sql):
    with conn.pipeline():
        return one(conn, sql)


def in_a_block(conn, sql):
    conn.autocommit = True
    with conn.transaction():
        return one(conn, sql)


def run(pool, way, sql, settings=None):
    if way == "query":
        return pool.query(sql, settings=settings)[0][0]
    with pool.connection(settings=settings) as conn:
        return way(conn, sql)


WAYS = ["query", by_execute, by_asking_to_prepare, by_executemany, in_a_pipeline, in_a_block]


@pytest.mark.parametrize("name", CASES)
def test_each_loan_gets_the_meaning_of_its_own_settings(connect, name):
    sql, results = CASES[name]
    pool = connect()
    for way in WAYS:
        for value, result in [*results.items()] * 3:
            assert run(pool, way, sql, {name: value}) == result, way
    assert closes(pool) == {}


@pytest.mark.parametrize("name", CASES)
def test_two_pools_get_the_meaning_of_their_own_settings(connect, name):
    sql, results = CASES[name]
    pools = [(connect(settings={name: value}), result) for value, result in results.items()]
    for way in WAYS:
        for pool, result in pools * 3:
            assert run(pool, way, sql) == result, way


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "change",
    [
        "set local {} = '{}'",
        "select 1; /* a; b */ SET LOCAL {} TO '{}'",
        "select 1, set_config('{}', '{}', true)",
    ],
)
def test_setting_made_inside_the_loan_decides_the_meaning(connect, name, change):
    sql, results = CASES[name]
    pool = connect()
    for way in (by_execute, by_executemany, in_a_pipeline):
        for value, result in [*results.items()] * 2:
            with pool.connection() as conn:
                conn.execute(change.format(name, value), prepare=False)
                assert way(conn, sql) == result, way


def test_setting_that_has_ended_or_is_still_in_a_pipeline_is_not_mistaken(connect):
    pool = connect(settings={"search_path": "ann", "TimeZone": "UTC"})
    for _ in range(2):
        with pool.connection() as conn:
            conn.execute("set local search_path = bob")
            assert one(conn, "select a from thing") == "007"
            conn.commit()
            assert one(conn, "select a from thing") == 7
        with pool.connection() as conn, conn.pipeline():
            before = conn.execute(EPOCH)
            conn.execute("set local time zone 'Asia/Tokyo'")
            assert (conn.execute(EPOCH).fetchone(), before.fetchone()) == ((54000,), (86400,))


def test_autocommit_statement_shares_nothing_with_those_under_other_settings(connect, server):
    [(plain,)] = server.sql(EPOCH)
    kwargs = {"prepare_threshold": 0, "autocommit": True}
    pool, other = connect(settings={"TimeZone": "Pacific/Chatham"}, kwargs=kwargs), connect(kwargs=kwargs)
    for _ in range(3):
        assert run(other, by_execute, EPOCH) == plain
        assert [run(pool, way, EPOCH) for way in (by_execute, "query", in_a_block)] == [40500] * 3


def test_statements_are_still_prepared_and_tenants_share_them(connect):
    pools = connect(), connect()
    for tenant in range(6):
        with pools[tenant % 2].connection(settings={"app.tenant": tenant}) as conn:
            conn.execute(f"set local app.user_id = {tenant}", prepare=False)
            assert one(conn, "select 42 -- a comment") == 42
    with pools[0].connection() as conn:
        sql = "select generic_plans + custom_plans from pg_prepared_statements "
        sql += "where statement ~ '^select 42'"
        assert conn.execute(sql, prepare=False).fetchall() == [(6,)]


@pytest.mark.parametrize("can_close", [True, False], ids=["this libpq", "libpq before 17"])
def test_statements_past_the_limit_are_dropped_without_an_error(connect, monkeypatch, can_close):
    if not can_close:  # psycopg then drops statements by SQL, as it does with such a libpq
        monkeypatch.setattr(psycopg.capabilities, "has_send_close_prepared", lambda check=False: False)
        monkeypatch.setattr("psycopg._connection_base._HAS_SEND_CLOSE", False)
    pool = connect()
    for _ in range(3):
        with pool.connection() as conn:
            conn.prepared_max = 2
            assert [one(conn, f"select {n}") for n in range(6)] == list(range(6))
    assert closes(pool) == {}


@pytest.mark.parametrize("name", CASES)
def test_session_mode_shares_no_statement(server, name):
    sql, results = CASES[name]
    with (
        PgBouncer(server, "session", recent=True) as bouncer,
        ConnectionPool(
            bouncer.conninfo(), pooler="session", min_size=1, kwargs={"prepare_threshold": 0}
        ) as pool,
    ):
        for way in WAYS:
            for value, result in [*results.items()] * 2:
                assert run(pool, way, sql, {name: value}) == result, way


def test_statement_that_a_migration_has_made_stale_on_the_server_is_no_error(connect, server, table):
    pool = connect()
    for number in range(2):
        for _ in range(3):
            assert pool.query("select * from t") == []
            with pool.connection() as conn:
                assert len(conn.execute("select * from t").description) == 2 + number
        server.sql(f"alter table t add extra_{number} int")
    assert closes(pool) == {}
