"""`use_settings` holds for every statement inside it and no other, and `run()` hears of every commit."""

import contextvars
import threading

import psycopg
import pytest

from syncpool import ConnectionPool
from syncpool._runtime.scope import Scope
from tests.testbed import PgBouncer

from ..helpers import ids, in_thread, one, terminate

TENANT = "select nullif(current_setting('app.tenant', true), '')"


@pytest.fixture
def pool_class():
    return ConnectionPool


@pytest.fixture(params=["direct", "no reset", "transaction pooler"])
def pool(request, server, make_pool):
    if request.param != "transaction pooler":
        yield make_pool(min_size=1, reset_session=request.param == "direct")
        return
    with PgBouncer(server, default_pool_size=1) as bouncer:
        with ConnectionPool(bouncer.conninfo(), pooler="transaction", min_size=1) as pool:
            yield pool


def as_tenant(pool, name):
    return pool.use_settings({"app.tenant": name})


@pytest.mark.parametrize("autocommit", [False, True])
def test_blocks_nest_on_a_loan_that_is_open(pool, autocommit):
    with pool.connection() as conn:
        conn.autocommit = autocommit
        seen = [one(conn, TENANT)]
        with as_tenant(pool, "a"):
            seen.append(one(conn, TENANT))
            with as_tenant(pool, "b"):
                seen.append(one(conn, TENANT))
                conn.rollback()
                seen.append(one(conn, TENANT))
                conn.commit()
            seen.append(one(conn, TENANT))
        seen.append(one(conn, TENANT))
        conn.rollback()
        seen.append(one(conn, TENANT))
    assert [*seen, *pool.query(TENANT)[0]] == [None, "a", "b", "b", "a", None, None, None]


@pytest.mark.parametrize("way", ["block", "sql"])
def test_rollback_to_a_savepoint_brings_back_no_earlier_tenant(pool, way):
    with as_tenant(pool, "a"), pool.connection() as conn:
        conn.execute("savepoint mine")
        with as_tenant(pool, "b"):
            if way == "block":
                with conn.transaction(force_rollback=True):
                    assert one(conn, TENANT) == "b"
            else:
                with pytest.raises(psycopg.DataError):
                    conn.execute("select 1 / 0")
                with pytest.raises(psycopg.ProgrammingError, match="one by one"):
                    conn.execute("rollback to mine; " + TENANT)
                conn.execute("rollback to mine")
            assert one(conn, TENANT) == "b"


def test_loans_own_settings_prevail_over_outer_blocks_and_not_over_inner_ones(pool):
    with as_tenant(pool, "outer"), pool.connection(settings={"App.Tenant": "own"}) as conn:
        assert one(conn, TENANT) == "own"
        with as_tenant(pool, "inner"):
            assert one(conn, TENANT) == "inner"
        assert one(conn, TENANT) == "own"


def test_role_and_time_zone_hold_from_the_first_statement(pool, role):
    with pool.use_settings({"role": role, "TimeZone": "Asia/Tokyo"}):
        [(user, when)] = pool.query("select current_user, timestamptz '2025-01-01 20:00+00'")
    assert (user, when.day, pool.query("select current_user")) == (role, 2, [("postgres",)])


def test_mode_of_a_transaction_that_has_begun_is_refused(pool):
    with pool.connection() as conn:
        conn.execute("select 1")
        with pool.use_settings({"default_transaction_read_only": True}):
            with pytest.raises(psycopg.ProgrammingError, match="Commit first"):
                conn.execute("select 1")


def test_threads_that_share_a_decorator_keep_their_own_tenants(make_pool):
    pool, other, together = make_pool(max_size=2), make_pool(), threading.Barrier(4)

    @pool.use_settings({"app.shared": "yes"})
    def work(name):
        with as_tenant(pool, name):
            together.wait()
            seen = pool.query(TENANT + ", current_setting('app.shared')"), other.query(TENANT)
            together.wait()
            return seen

    results = [in_thread(work, name) for name in "abcd"]
    assert [result() for result in results] == [([(name, "yes")], [(None,)]) for name in "abcd"]


def test_connection_or_context_that_is_handed_to_a_thread_keeps_its_tenant(pool):
    with as_tenant(pool, "a"):
        context = contextvars.copy_context()
        with pool.connection() as conn:
            assert in_thread(one, conn, TENANT)() == "a"
    assert in_thread(context.run, pool.query, TENANT)() == [("a",)]


def test_tenant_costs_no_round_trip(make_pool, relay, role):
    pool = make_pool(relay.conninfo, min_size=1, ping_after=60, open=True)
    with pool.use_settings({"role": role}), pool.connection() as conn:
        before = relay.round_trips
        assert (one(conn, "select current_user"), relay.round_trips - before) == (role, 1)


def test_settings_that_are_never_entered_are_not_dropped_in_silence(make_pool):
    with pytest.warns(RuntimeWarning, match="had no effect"):
        make_pool().use_settings({"app.tenant": 7})


@pytest.mark.parametrize(
    "sql", ["select pg_try_advisory_lock(42)", "set role none", "listen jobs", "create temp table a ()"]
)
def test_query_refuses_state_that_its_return_would_drop(make_pool, sql):
    with pytest.raises(psycopg.ProgrammingError, match=r"with pool\.connection"):
        make_pool().query(sql)


@pytest.mark.parametrize(("inner", "calls"), [("insert into t values (1)", 1), ("select 1", 3)])
@pytest.mark.parametrize("way", ["query", "connection", "commit", "autocommit"])
def test_commit_on_another_connection_ends_the_retries(make_pool, server, table, way, inner, calls):
    pool, other, made = make_pool(), make_pool(), []

    def work(conn):
        made.append(one(conn, "select pg_backend_pid()"))
        if way == "query":
            other.query(inner)
        else:
            with other.connection() as second:
                second.autocommit = way == "autocommit"
                second.execute(inner)
                if way == "commit":
                    second.commit()
        terminate(server, made[-1])
        conn.execute("select 1")

    with pytest.raises(psycopg.OperationalError):
        pool.run(work)
    assert (len(made), ids(server)) == (calls, [1] * (calls == 1))


def test_queue_target_applies_when_the_roles_limit_keeps_the_pool_small(make_pool, server, role):
    server.sql(f"alter role {role} connection limit 1")
    try:
        kwargs = {"user": role, "password": "sesame"}
        pool = make_pool(max_size=5, min_size=0, queue_target=0.05, timeout=30, kwargs=kwargs)
        with pool.connection(), pytest.raises(psycopg.OperationalError) as caught:
            pool.getconn()
        assert caught.type.__name__ == "TooManyRequests"
    finally:
        server.sql(f"alter role {role} connection limit -1")


def test_executemany_as_the_first_statement_has_the_latest_tenant(pool, server, table):
    with as_tenant(pool, 1), pool.connection() as conn, as_tenant(pool, 2):
        conn.cursor().executemany("insert into t values (current_setting('app.tenant')::int + %s)", [[0]])
    assert ids(server) == [2]


def test_server_side_cursor_keeps_the_tenant_that_declared_it(pool):
    with pool.connection() as conn, conn.cursor("rows") as rows:
        with as_tenant(pool, "a"):
            rows.execute(TENANT + " from generate_series(1, 2)")
            assert rows.fetchone() == ("a",)
        with as_tenant(pool, "b"):
            assert (one(conn, TENANT), rows.fetchone(), one(conn, TENANT)) == ("b", ("a",), "b")


def test_block_neither_erases_nor_replaces_what_the_loans_own_sql_has_set(pool):
    with as_tenant(pool, "outer"), pool.connection() as conn:
        conn.execute("set local app.tenant = 'own'")
        with pool.use_settings({"statement_timeout": "1min"}):
            assert one(conn, TENANT) == "own"
        with as_tenant(pool, "inner"), pytest.raises(psycopg.ProgrammingError, match="Make both"):
            conn.execute(TENANT)


def test_generator_that_a_decorated_function_returns_in_a_request_has_its_tenant(pool):
    @as_tenant(pool, "own")
    def rows():
        return (pool.query(TENANT)[0][0] for _ in "xy")

    def serve():
        Scope.for_request(None).open()
        with as_tenant(pool, "request's"):
            return [(row, pool.query(TENANT)[0][0]) for row in rows()]

    assert contextvars.Context().run(serve) == [("own", "request's")] * 2


def test_generator_that_is_closed_unread_cleans_up_under_its_tenant(pool):
    def rows():
        try:
            yield
        finally:
            seen.extend(pool.query(TENANT))

    seen, body = [], rows()
    next(body)  # as Flask's stream_with_context() does
    as_tenant(pool, "own")(lambda: body)().close()
    assert seen == [("own",)]


def test_generator_that_a_decorated_function_has_started_keeps_its_block_from_the_reader(pool):
    def rows():
        with as_tenant(pool, "inner"):
            yield
            yield pool.query(TENANT)
        yield pool.query(TENANT)

    @as_tenant(pool, "own")
    def start():
        next(body := rows())
        return body

    with as_tenant(pool, "reader's"):
        seen = [(*row, *pool.query(TENANT)) for row in start()]
    assert seen == [(("inner",), ("reader's",)), (("own",), ("reader's",))]
    assert pool.query(TENANT) == [(None,)]
