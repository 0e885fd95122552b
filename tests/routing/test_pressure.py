"""Reads while the primary is out of slots, or the caller is out of time."""

import pytest

from syncpool import NoReplica, PoolTimeout
from tests.testbed import Relay

from ..helpers import backends, closes, in_thread, one, until
from .conftest import login, reads_reach, served_by, write


def fall_asleep(router, cluster, pooled):
    """Wait until the router has hung up its checks, and then leave its role no slot on the primary."""
    until(lambda: not router._monitor().is_awake and len(backends(cluster.primary)) == pooled)
    cluster.primary.sql(f"alter role app connection limit {pooled}")


@pytest.mark.long
def test_router_that_wakes_while_the_primary_is_out_of_slots_reads_from_a_fresh_replica(cluster, route):
    standby = cluster.standbys[0]
    router = route([standby.conninfo()], min_size=1, max_size=1)
    write(router)
    fall_asleep(router, cluster, pooled=1)
    served_by(router)
    reads_reach(router, standby, meanwhile=lambda: write(router))  # a commit ends any wait at a cut record
    standby.sql("select pg_wal_replay_pause()")
    reads_reach(router, cluster.primary, meanwhile=lambda: write(router))
    assert closes(router.pool) == {}
    until(lambda: not router._monitor().is_awake)  # its own checks don't count as use


@pytest.mark.long
def test_with_no_connection_to_the_primary_the_log_and_the_errors_say_why(cluster, route, caplog):
    standby = cluster.standbys[0]
    router = route([standby.conninfo()], min_size=0)
    reads_reach(router, standby)
    router.pool.drain()
    fall_asleep(router, cluster, pooled=0)
    why = r"(?s)replica-1 can't be measured.*position can't be read: .*too many connections for role"
    for error, fallback in ((NoReplica, False), (PoolTimeout, True)):
        with pytest.raises(error, match=why):
            served_by(router, fallback=fallback, timeout=3)
    [warning] = [line for line in caplog.messages if "can't read the primary's position" in line]
    assert "too many connections for role" in warning
    cluster.primary.sql("alter role app connection limit -1")
    until(lambda: served_by(router) == standby.port)


@pytest.mark.parametrize("reset", [None, lambda conn: conn.execute("select 1")], ids=["plain", "reset"])
def test_token_read_that_runs_out_of_time_closes_no_connection(cluster, route, reset):
    standby = cluster.standbys[0]
    with Relay((standby.host, standby.port)) as relay:
        options = {"check_interval": 600, "max_lag": 600, "ping_after": 600, "max_size": 1, "reset": reset}
        router = route([login(standby, port=relay.port)], **options)
        reads_reach(router, standby)
        with router.replica() as conn:
            pid = conn.info.backend_pid
        with router.replica():  # reads the answer to the last loan's reset
            pass
        write(router)
        token = router.position()
        relay.freeze()
        assert served_by(router, after=token, timeout=0.6) == cluster.primary.port
        relay.thaw()
        with router.replica(fallback=False) as conn:
            assert one(conn, "select pg_backend_pid()") == pid
        assert closes(router._replicas[0]) == {}
        router.close()


@pytest.mark.long
def test_token_read_that_runs_out_of_time_after_a_check_closes_no_connection(cluster, route):
    standby, armed = cluster.standbys[0], []

    def check(conn):
        conn.autocommit = True
        if one(conn, "select pg_is_in_recovery()") and armed:
            armed.pop().freeze()

    with Relay((standby.host, standby.port)) as relay:
        options = {"check_interval": 600, "max_lag": 600, "ping_after": 600, "max_size": 1, "check": check}
        router = route([login(standby, port=relay.port)], reset=lambda conn: one(conn, "select 1"), **options)
        reads_reach(router, standby)
        write(router)
        token = router.position()
        armed.append(relay)
        assert served_by(router, after=token, timeout=2) == cluster.primary.port
        relay.thaw()
        assert served_by(router, fallback=False) == standby.port
        assert closes(router._replicas[0]) == {}
        router.close()


def test_read_that_two_threads_enter_raises_in_the_second(cluster, route):
    router = route(max_lag=600)
    reads_reach(router, *cluster.standbys)
    for read in (router.replica(), router.replica(after="1.0.0.0")):
        with read as conn:
            with pytest.raises(RuntimeError, match="entered already"):
                in_thread(read.__enter__)()
            assert one(conn, "select 1") == 1
        assert conn.closed
