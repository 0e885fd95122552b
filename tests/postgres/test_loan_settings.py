"""Per-loan `settings` that the server has accepted before travel with the loan's first statement."""

import psycopg
import pytest
from psycopg.adapt import Loader

from syncpool import ConnectionPool

from ..helpers import closes, ids, one, pid_of

pytestmark = pytest.mark.usefixtures("table")
TENANT = "select current_setting('app.tenant')"


@pytest.fixture
def pool_class():
    return ConnectionPool


def by_execute(conn, sql):
    return one(conn, sql)


def by_prepared(conn, sql):
    return conn.execute(sql, prepare=True).fetchone()[0]


def with_parameters(conn, sql):
    return one(conn, f"with r as ({sql}) select * from r where %s", [True])


def in_autocommit(conn, sql):
    conn.autocommit = True
    return with_parameters(conn, sql)


def in_block(conn, sql):
    with conn.transaction():
        return one(conn, sql)


def in_pipeline(conn, sql):
    with conn.pipeline():
        return one(conn, sql)


def by_executemany(conn, sql):
    cursor = conn.cursor()
    cursor.executemany(sql, [()], returning=True)
    return cursor.fetchone()[0]


def by_stream(conn, sql):
    return [*conn.cursor().stream(sql)][-1][0]


def by_copy(conn, sql):
    with conn.cursor().copy(f"copy ({sql}) to stdout") as copy:
        return [*copy.rows()][-1][0]


def by_own_cursor(conn, sql):
    return psycopg.ClientCursor(conn).execute(sql).fetchone()[0]


def by_pgconn(conn, sql):
    conn.cursor()
    return conn.pgconn.exec_(sql.encode()).get_value(0, 0).decode()


WAYS = [
    by_execute,
    by_prepared,
    with_parameters,
    in_autocommit,
    in_block,
    in_pipeline,
    by_executemany,
    by_stream,
    by_copy,
    by_own_cursor,
    by_pgconn,
]


@pytest.mark.parametrize("run", WAYS)
def test_settings_come_before_the_first_statement_and_outlive_a_rollback(pool, run):
    for tenant in "abc":
        with pool.connection(settings={"app.tenant": tenant}) as conn:
            assert run(conn, TENANT) == tenant
            conn.rollback()
            assert one(conn, TENANT) == tenant
            conn.execute("set app.tenant = 'own'")
            assert one(conn, TENANT) == "own"
        assert pool.query(TENANT) == [("",)]


def test_settings_of_a_loan_that_sent_nothing_do_not_reach_the_next(pool):
    for _ in range(2):
        with pool.connection(settings={"app.tenant": "a"}):
            pass
    assert pool.query("select current_setting('app.tenant', true)") == [(None,)]


@pytest.mark.parametrize("run", [*WAYS, "query"])
def test_setting_that_the_server_has_come_to_refuse_stops_every_statement(pool, server, run):
    settings, insert = {"role": "fleeting"}, "insert into t values (1) returning id::text"
    server.sql("create role fleeting")
    pool.query("select 1", settings=settings)
    pool.query("select 1")
    server.sql("drop role fleeting")
    refused = pytest.raises(psycopg.Error, match="fleeting")
    if run == "query":
        with refused:
            pool.query(insert, settings=settings)
    else:
        with pool.connection(settings=settings) as conn:
            for _ in range(2):
                with refused:
                    run(conn, insert)
    assert (ids(server), closes(pool)) == ([], {})


@pytest.mark.parametrize("pooler", [None, "transaction"])
def test_block_that_a_refused_setting_kept_from_starting_is_not_left_open(make_pool, server, pooler):
    pool, settings = make_pool(pooler=pooler), {"role": "fleeting"}
    server.sql("create role fleeting")
    pool.query("select 1", settings=settings)
    with pool.connection(settings=settings) as conn:
        server.sql("drop role fleeting")
        with pytest.raises(psycopg.Error, match="fleeting"):
            in_block(conn, "select 1")
        server.sql("create role fleeting")
        assert in_block(conn, "select current_user") == "fleeting"
    pool.close()
    server.sql("drop role fleeting")


def test_loader_may_read_pgconn_after_query(make_pool):
    class Nosy(Loader):
        def load(self, data):
            return self.connection.pgconn.status

    pool = make_pool(min_size=1, configure=lambda conn: conn.adapters.register_loader("point", Nosy))
    assert [pool.query("select point(1, 1)", settings={"app.tenant": n}) for n in "ab"] == [[(0,)]] * 2


def test_settings_that_the_client_reads_show_before_the_first_statement(pool):
    for _ in range(2):
        with pool.connection(settings={"TimeZone": "Asia/Tokyo"}) as conn:
            assert conn.info.parameter_status("TimeZone") == "Asia/Tokyo"


@pytest.mark.parametrize("cancel", ["cancel", "cancel_safe"])
def test_cancel_does_not_wait_for_the_settings_to_be_sent(pool, cancel):
    with pool.connection(settings={"work_mem": "refused"}) as conn:
        getattr(conn, cancel)()
    assert pool.query("show work_mem") == [("4MB",)]


def test_role_outlasts_a_change_of_session_authorization(pool, server, role):
    [(user,)] = server.sql("select current_user")
    with pool.use_settings({"role": role}), pool.connection() as conn:
        assert one(conn, "select current_user") == role
        with pool.use_settings({"session_authorization": user}):
            assert one(conn, "select current_user") == role
        assert one(conn, "select current_user") == role


@pytest.mark.parametrize("settings", [{"work_mem": "refused"}, {"no_such_setting": "1"}], ids=str)
def test_refused_settings_do_not_fail_the_reset_callback(make_pool, settings):
    pool = make_pool(min_size=1, reset=lambda conn: conn.execute("select 1"))
    pid = pid_of(pool)
    with pytest.raises(psycopg.Error, match="parameter"), pool.connection(settings=settings) as conn:
        conn.execute("select 1")
    assert pid_of(pool) == pid
