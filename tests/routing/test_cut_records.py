"""A primary that has flushed only the start of a WAL record, as it does when no commit hurries it."""

import psycopg
import pytest

from ..helpers import one, until
from .conftest import cut_off, login, pause, reads_reach, roles, served_by, write

PAGE = 8192


@pytest.fixture
def cut(cluster, route):
    """Gives a function to poll. It answers with the flush position once that is inside a record."""
    with route() as router:  # a role's first statements write WAL of their own, which would move the flush
        write(router)
        reads_reach(router, *cluster.standbys)

    def poll():
        flushed = int(one(conn, "select pg_current_wal_flush_lsn() - '0/0'"))
        inserted = int(one(conn, "select pg_current_wal_insert_lsn() - '0/0'"))
        if flushed % PAGE == 0 and inserted - flushed > 100:
            return flushed
        if flushed // PAGE == inserted // PAGE:
            filler = "x" * (PAGE - inserted % PAGE + 100)
            conn.execute("select pg_logical_emit_message(false, 'test', %s::text)", [filler])
        return None

    with psycopg.connect(cluster.primary.conninfo()) as conn:  # the end of its transaction would flush it all
        yield poll


@pytest.mark.long
def test_replica_that_waits_for_the_rest_of_a_record_is_left_until_the_next_commit(cluster, route, cut):
    standby = cluster.standbys[0]

    def is_left():
        flushed = until(cut)
        with route([login(standby)], max_lag=600) as router:
            until(lambda: served_by(router) and roles(router) == ["replica"])
            until(lambda: standby.sql("select pg_last_wal_receive_lsn() - '0/0'")[0][0] >= flushed)
            port = served_by(router)
            if cut() != flushed:  # the primary has flushed the rest by itself
                return False
            assert port == cluster.primary.port
            write(router)
            reads_reach(router, standby)
            return True

    until(is_left)


@pytest.mark.long
@pytest.mark.parametrize("fault", ["cut off", "paused", "delayed"])
def test_commit_just_before_a_cut_record_is_not_overlooked(cluster, route, cut, fault):
    stale = cluster.standbys[0]
    if fault == "cut off":
        cut_off(stale)
    elif fault == "paused":
        pause(stale)
    else:
        stale.alter(recovery_min_apply_delay="1h")
        stale.stop()
        stale.start()
    cluster.primary.sql("insert into t values (2)")
    until(cut)
    router = route([login(stale)], max_lag=600)
    until(lambda: served_by(router) and roles(router) == ["replica"])
    until(lambda: served_by(router) != cluster.primary.port or router.metrics().replicas[0].lag > 0.5)
    assert {served_by(router) for _ in range(5)} == {cluster.primary.port}
