"""A loan on a replica shows what its scope commits after the checkout, or raises."""

from contextlib import ExitStack

import pytest
from psycopg import IsolationLevel

from syncpool import DeadlineExceeded, NoReplica, deadline
from tests.testbed import PgBouncer

from ..helpers import PATIENCE, closes, one
from ..promises.ways import WAYS, Loan
from .conftest import pause, reads_reach

COUNT = "(select count(*) from t)::text"
IN_RECOVERY = "select pg_is_in_recovery()"


@pytest.fixture(params=[None, "transaction"])
def router(request, route, cluster):
    with ExitStack() as stack:
        front = standby = cluster.standbys[0]
        if request.param:
            front = stack.enter_context(PgBouncer(standby))
        router = route([front.conninfo()], max_lag=600, pooler=request.param, timeout=PATIENCE)
        stack.callback(router.close, 0)
        reads_reach(router, standby)
        yield router


@pytest.fixture
def write(router):
    """Commits on a connection that stays on loan, so that asking for the write's position needs no other."""
    with router.primary() as conn:
        yield lambda: conn.execute("insert into t values (1)").connection.commit()


@pytest.mark.parametrize("autocommit", [False, True])
def test_each_way_raises_until_the_replica_has_the_write(router, write, cluster, autocommit, monkeypatch):
    standby = cluster.standbys[0]
    with router.use_settings({"app.tenant": 7}), router.replica() as conn:
        conn.autocommit = autocommit
        for count, way in enumerate(WAYS.values(), 1):
            pause(standby)
            write()
            with monkeypatch.context() as patch, pytest.raises(NoReplica, match="lacks a write"):
                patch.setattr(router.pool._handle.options, "timeout", 0.05)
                way.ask(Loan(conn), COUNT)
            standby.sql("select pg_wal_replay_resume()")
            assert way.ask(Loan(conn), COUNT) == str(count)
        assert one(conn, IN_RECOVERY)
    assert closes(router._replicas[0]) == {}


@pytest.mark.parametrize("autocommit", [False, True])
def test_read_in_the_middle_of_a_pipeline_shows_the_write(router, write, autocommit):
    with router.use_settings({}), router.replica() as conn:
        conn.autocommit = autocommit
        with conn.pipeline():
            before = conn.execute("select 'first'")
            write()
            after = conn.execute(f"select {COUNT}")
        assert (before.fetchone(), after.fetchone()) == (("first",), ("1",))


def test_open_cursor_goes_on_while_its_scope_writes(router, write, cluster):
    with router.use_settings({}), router.replica() as conn, conn.cursor("rows") as rows:
        pause(cluster.standbys[0])
        rows.itersize = 1
        assert [write() or number for [number] in rows.execute("values (1), (2), (3)")] == [1, 2, 3]


def test_deadline_that_has_passed_is_the_error(router, write):
    with router.use_settings({}), router.replica() as conn:
        write()
        with deadline(0), pytest.raises(DeadlineExceeded):
            conn.execute("select 1")
        conn.rollback()
        assert one(conn, f"select {COUNT}") == "1"


def test_reset_callback_waits_for_no_write(route, cluster):
    standby, done = cluster.standbys[0], []
    router = route([standby.conninfo()], max_lag=600, reset=lambda conn: done.append(one(conn, IN_RECOVERY)))
    reads_reach(router, standby)
    pause(standby)
    with router.use_settings({}), router.replica():
        router.pool.query("insert into t values (1)")
        done.clear()
    assert True in done
    assert closes(router._replicas[0]) == {}


def test_read_outwaits_a_primary_pool_that_was_full(route, cluster):
    router = route([cluster.standbys[0].conninfo()], max_lag=600, max_size=1, timeout=PATIENCE)
    reads_reach(router, cluster.standbys[0])
    with router.use_settings({}), router.replica() as conn:
        router.pool.query("insert into t values (1)")
        with router.primary():
            router.replica()  # which finds no connection on which to ask for the write's position
        assert one(conn, f"select {COUNT}") == "1"


def test_read_does_not_wait_for_wal_that_the_primary_holds_back(route, cluster):
    cluster.primary.alter(bgwriter_delay="10s")  # its records would flush the WAL by chance
    router = route([cluster.standbys[0].conninfo()], max_lag=600, timeout=12)  # those come every 15 s
    reads_reach(router, cluster.standbys[0])
    with router.use_settings({}), router.replica() as conn, router.primary() as primary:
        for count in "123":
            primary.execute("insert into t values (1)").connection.commit()
            primary.execute("insert into t values (2)")
            assert one(conn, f"select {COUNT}") == count
            primary.rollback()


def test_wait_leaves_a_new_block_its_choice_of_isolation(router, write):
    with router.use_settings({"app.tenant": 7}), router.replica() as conn, conn.transaction():
        write()
        conn.execute("set transaction isolation level repeatable read")
        assert one(conn, f"select {COUNT} || current_setting('app.tenant')") == "17"


def test_wait_takes_no_snapshot_for_a_new_block(router, write, cluster, monkeypatch):
    with router.use_settings({}), router.replica() as conn:
        conn.isolation_level = IsolationLevel.REPEATABLE_READ
        with conn.transaction():
            pause(cluster.standbys[0])
            write()
            with monkeypatch.context() as patch, pytest.raises(NoReplica, match="lacks a write"):
                patch.setattr(router.pool._handle.options, "timeout", 0.05)
                conn.execute("select 1")
            cluster.standbys[0].sql("select pg_wal_replay_resume()")
            assert one(conn, f"select {COUNT}") == "1"
            assert one(conn, "show transaction_isolation") == "repeatable read"
