"""Routing, on a real primary with two streaming standbys."""

import gc
import os
import shutil
import subprocess
import threading
import time
from contextlib import ExitStack

import psycopg
import pytest

from syncpool import NoReplica, PoolClosed, PoolTimeout, Router
from syncpool._connect.dialer import Dialer
from tests.testbed import PgBouncer, Relay, new_local_server

from ..failover.helpers import port_of, writes_reach
from ..helpers import backends, in_thread, one, until
from .conftest import BRISK, cut_off, login, reads_reach, roles, served_by, write


@pytest.mark.long
def test_idle_primary_is_not_lag(cluster, route):
    router = route(max_lag=5 * BRISK)
    write(router)
    time.sleep(15 * BRISK)
    reads_reach(router, *cluster.standbys)
    until(lambda: served_by(router) and [replica.lag for replica in router.metrics().replicas] == [0, 0])
    metrics = router.metrics()
    assert (metrics.primary.role, roles(router)) == ("primary", ["replica", "replica"])
    assert all(replica.pool.checkouts for replica in metrics.replicas)


def test_reads_go_to_the_least_busy_replica(cluster, route):
    router = route(max_lag=60)
    reads_reach(router, *cluster.standbys)
    with router.replica() as held:
        busy = one(held, "select current_setting('port')::int")
        assert {served_by(router) for _ in range(6)} == {s.port for s in cluster.standbys} - {busy}


@pytest.mark.long
@pytest.mark.parametrize("fault", ["paused", "cut off"])
def test_replica_that_falls_behind_is_left_until_it_has_caught_up(cluster, route, fault, caplog):
    router, (slow, other) = route(), cluster.standbys
    reads_reach(router, slow, other)
    if fault == "paused":
        slow.sql("select pg_wal_replay_pause()")
    else:
        slow.alter(primary_conninfo="")
    reads_reach(router, other, meanwhile=lambda: write(router))
    until(lambda: served_by(router) and "s behind" in caplog.text)
    assert router.metrics().replicas[0].lag > 1 and not router.metrics().replicas[0].fit
    assert slow.port in {served_by(router, max_lag=600) for _ in range(4)}
    slow.sql("select pg_wal_replay_resume()")
    slow.alter(primary_conninfo=cluster.primary.conninfo())
    reads_reach(router, slow, other, meanwhile=lambda: write(router))


@pytest.mark.long
def test_new_router_does_not_take_a_stale_replica_for_a_fresh_one(cluster, route):
    stale = cluster.standbys[0]
    cut_off(stale)
    cluster.primary.sql("insert into t values (1)")
    router = route([login(stale)], max_lag=600)
    until(lambda: served_by(router) and roles(router) == ["replica"])
    assert {served_by(router) for _ in range(5)} == {cluster.primary.port}
    with pytest.raises(NoReplica, match=r"(?s)\(lagging\).*replica-1 is .* s behind"):
        served_by(router, fallback=False)
    assert router.metrics().fallbacks["lagging"] >= 6


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize("replicas", [None, []], ids=["on a replica", "on the primary"])
def test_stray_write_fails(cluster, route, replicas, autocommit):
    router = route(replicas, max_size=1, open=True)
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction), router.replica() as conn:
        conn.autocommit = autocommit
        conn.execute("insert into t values (1)")
    write(router)
    assert router.metrics().primary.pool.closes["drained"] == 0


def test_killed_replica_fails_no_later_checkout(cluster, route):
    router, (doomed, other) = route(check_interval=600, max_lag=600, timeout=60), cluster.standbys
    reads_reach(router, doomed, other)
    doomed.stop("immediate")
    assert {served_by(router) for _ in range(6)} == {other.port}
    assert (roles(router), router.metrics().replicas[0].pool.timeouts) == (["down", "replica"], 0)
    write(router)


def test_restarted_replica_is_used_again(cluster, route):
    router = route()
    reads_reach(router, *cluster.standbys)
    cluster.standbys[0].stop()
    reads_reach(router, cluster.standbys[1])
    cluster.standbys[0].start()
    reads_reach(router, *cluster.standbys)


@pytest.mark.long
def test_frozen_replica_holds_up_no_read_write_or_check(cluster, route):
    frozen, other = cluster.standbys
    with Relay((frozen.host, frozen.port)) as relay:
        router = route([login(frozen, port=relay.port), login(other)], ping_after=0)
        reads_reach(router, frozen, other)
        relay.hang_new = True
        relay.freeze()
        assert frozen.port not in {served_by(router) for _ in range(4)}
        until(lambda: served_by(router) and roles(router)[0] == "down")
        write(router)
        seen, checked = router._monitor().replicas[1].source, set()
        until(lambda: checked.add(seen.checked_at) or len(checked) > 5, patience=4)  # a connect hangs for 5 s
        reads_reach(router, other)
        router.close()


def test_checks_do_not_queue_behind_borrowers(cluster, route):
    router = route(max_size=1, max_lag=60)
    reads_reach(router, *cluster.standbys)
    with router.primary(), router.replica(), router.replica():
        cluster.primary.sql("insert into t values (1)")
        [(position,)] = cluster.primary.sql("select pg_current_wal_flush_lsn() - '0/0'")
        replicas = router._monitor().replicas
        until(lambda: all(replica.source.status.lag.replayed >= position for replica in replicas))
        with pytest.raises(PoolTimeout, match="the pool is full"):
            served_by(router, timeout=0.1)


def test_waiter_is_sent_on_when_its_replica_goes(cluster, route):
    router = route([login(cluster.standbys[0])], max_size=1, max_lag=60)
    reads_reach(router, cluster.standbys[0])
    with router.replica():
        waiter = in_thread(served_by, router, timeout=600)
        until(lambda: router.metrics().replicas[0].pool.waiting)
        cluster.standbys[0].stop("immediate")
        assert waiter() == cluster.primary.port


@pytest.mark.long
def test_waiter_is_not_lent_a_replica_that_fell_behind_meanwhile(cluster, route):
    standby = cluster.standbys[0]
    router = route([login(standby)], max_size=1)
    reads_reach(router, standby)
    with router.replica(max_lag=60, leak_threshold=None):
        waiter = in_thread(served_by, router, timeout=600, max_lag=3)
        until(lambda: router.metrics().replicas[0].pool.waiting)
        standby.sql("select pg_wal_replay_pause()")
        until(lambda: cluster.primary.sql("insert into t values (1)") or router.metrics().replicas[0].lag > 3)
        assert (
            served_by(router, max_lag=60, after=router.position()) == cluster.primary.port
        )  # without waiting
    assert waiter() == cluster.primary.port


def test_replica_that_is_ahead_of_a_restored_primary_is_left(cluster, route):
    primary, standby = cluster.primary, cluster.standbys[0]
    snapshot = primary.home / "snapshot"
    primary.stop()
    subprocess.run(["cp", "-a", primary.data, snapshot], check=True)
    primary.start()
    router = route([login(standby)], max_lag=600)
    primary.sql("insert into t select generate_series(1, 20000)")
    until(lambda: standby.sql("select 1 from t limit 1"))
    reads_reach(router, standby)
    primary.stop()
    shutil.rmtree(primary.data)
    snapshot.rename(primary.data)
    primary.start()
    until(lambda: served_by(router) and roles(router) == ["diverged"])
    write(router)
    assert served_by(router, after=router.position()) == primary.port


@pytest.mark.long
def test_idle_router_settles_after_a_replica_restarts(cluster, route):
    standby = cluster.standbys[0]
    router = route([login(standby)])
    reads_reach(router, standby)
    until(lambda: not router._monitor().is_awake)
    standby.stop()
    router._replicas[0].check()
    until(lambda: router.metrics().replicas[0].pool.connect_errors > 1)
    standby.start()
    until(lambda: router.metrics().replicas[0].pool.idle)


@pytest.mark.long
def test_with_the_primary_down_reads_last_for_max_lag_or_as_long_as_the_caller_allows(cluster, route):
    router = route(max_lag=5)
    reads_reach(router, *cluster.standbys)
    cluster.primary.stop("immediate")
    ports = {standby.port for standby in cluster.standbys}
    assert served_by(router) in ports
    with pytest.raises(PoolTimeout, match="can't be reached"):
        until(lambda: served_by(router, timeout=1) not in ports)
    assert served_by(router, max_lag=3600) in ports
    assert router.metrics().primary.role == "down"


def test_writes_follow_a_promoted_replica_and_the_diverged_one_is_left(cluster, route):
    router, old, (heir, other) = route(max_lag=600), cluster.primary, cluster.standbys
    old.sql("grant pg_read_all_stats to app")
    reads_reach(router, heir, other)
    stale_token = router.position()
    cut_off(other)
    old.sql("insert into t values (1)")
    until(lambda: heir.sql("select 1 from t"))
    heir.promote()
    writes_reach(router.pool, heir)
    until(lambda: served_by(router) and roles(router) == ["promoted", "diverged"])
    assert {served_by(router), served_by(router, after=router.position())} == {heir.port}
    other.alter(primary_conninfo=heir.conninfo())
    reads_reach(router, other)
    before = router.metrics().fallbacks["foreign_token"]
    assert served_by(router, after=stale_token) == heir.port
    assert router.metrics().fallbacks["foreign_token"] == before + 1
    assert router.pool.metrics().failovers == 1


def test_replica_of_the_old_primary_is_not_fresh_however_far_it_has_got(cluster, route):
    router, old, (heir, other) = route(max_lag=600), cluster.primary, cluster.standbys
    reads_reach(router, heir, other)
    heir.promote()
    old.sql("insert into t select generate_series(1, 20000)")
    writes_reach(router.pool, heir)
    until(lambda: other.sql("select count(*) >= 20000 from t")[0][0])
    until(lambda: served_by(router) and roles(router) == ["promoted", "diverged"])
    assert {served_by(router), served_by(router, after=router.position())} == {heir.port}


@pytest.mark.long
def test_idle_router_looks_for_a_promotion_before_it_writes(cluster, route, monkeypatch):
    monkeypatch.setattr("syncpool._routing.monitor.WARM_UP", 80)
    router, heir = route(timeout=60), cluster.standbys[0]
    write(router)
    until(lambda: not router._monitor().is_awake and not backends(heir))
    heir.promote()
    assert port_of(router.pool) == heir.port


@pytest.mark.long
@pytest.mark.parametrize("kind", ["standby", "primary"])
def test_server_of_another_cluster_is_never_used(cluster, route, caplog, kind):
    with new_local_server() as origin, new_local_server(standby_of=origin) as stranger:
        if kind == "primary":
            stranger.promote()
        router = route([stranger.conninfo()], max_lag=600)
        until(lambda: served_by(router) == cluster.primary.port and "is of another cluster" in caplog.text)
        cluster.primary.stop()
        with pytest.raises(PoolTimeout):
            served_by(router, timeout=1)
        assert (roles(router), router.metrics().replicas[0].pool.connects) == (["foreign"], 0)


def test_connection_that_reaches_another_server_than_the_measured_one_is_not_lent(cluster, route):
    measured, stale = cluster.standbys
    with Relay((measured.host, measured.port)) as balancer:
        router = route([login(measured, port=balancer.port)], max_lag=600, min_size=0)
        until(lambda: write(router) or router.metrics().replicas[0].fit)
        balancer.upstream = (stale.host, stale.port)
        assert {served_by(router) for _ in range(5)} == {cluster.primary.port}
        router.close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_measures_for_itself_and_leaves_the_parent_alone(cluster, route):
    router = route(min_size=1)
    reads_reach(router, *cluster.standbys)
    before = [backends(standby) for standby in cluster.standbys]
    if (child := os.fork()) == 0:
        status = 1
        try:
            reads_reach(router, *cluster.standbys)
            with router.replica(max_lag=60) as conn:
                status = int(any(conn.info.backend_pid in pids for pids in before))
            router.close()
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    reads_reach(router, *cluster.standbys)
    until(lambda: [backends(standby) for standby in cluster.standbys] == before)


@pytest.mark.parametrize("mode", ["transaction", "session"])
def test_router_works_behind_pgbouncer(cluster, route, mode):
    with ExitStack() as stack:
        servers = (cluster.primary, *cluster.standbys)
        first, *rest = (stack.enter_context(PgBouncer(server, mode)).conninfo() for server in servers)
        router = route(rest, first, pooler=mode)
        reads_reach(router, *cluster.standbys)
        for number in range(1, 20):
            write(router)
            with router.replica(after=router.position()) as conn:
                assert one(conn, "select count(*) from t") == number
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction), router.replica(after="1.0.0.0") as conn:
            conn.execute("insert into t values (1)")
        router.close()


def test_read_without_a_token_adds_no_round_trip(cluster, route):
    standby = cluster.standbys[0]
    with Relay((standby.host, standby.port)) as relay:
        router = route([login(standby, port=relay.port)], min_size=1, ping_after=600, max_lag=600)
        reads_reach(router, standby)
        link = relay.links[-1]
        before = link.round_trips
        for _ in range(10):
            with router.replica():
                pass
        assert link.round_trips == before
        router.close()


def test_router_is_lazy_and_can_be_dropped_or_closed(cluster):
    def threads():
        return [thread for thread in threading.enumerate() if thread.name.startswith("syncpool")]

    router = Router(login(cluster.primary), [login(cluster.standbys[0])])
    assert (threads(), roles(router)) == ([], ["unknown"])
    reads_reach(router, cluster.standbys[0])
    del router
    until(lambda: gc.collect() * 0 or not (threads() or backends(cluster.standbys[0])))
    router = Router(login(cluster.primary), [login(cluster.standbys[0])], open=False)
    with pytest.raises(PoolClosed, match="call open"):
        served_by(router)
    with router:
        reads_reach(router, cluster.standbys[0])
    with pytest.raises(PoolClosed):
        served_by(router)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"replicas": "host=a"}, "replicas must be a list"),
        ({"replicas": [""]}, "empty entry"),
        ({"replicas": ["host=a"] * 65}, "the limit is 64"),
        ({"replicas": ["host=a", "postgresql+psycopg://b"]}, "replica 2: conninfo is an SQLAlchemy URL"),
        ({"replicas": ["host=a"], "kwargs": {"host": "b"}}, "kwargs apply to every server"),
        ({"max_lag": "2s"}, "max_lag must be a number"),
        ({"maxlag": 1}, "argument 'maxlag'"),
    ],
)
def test_bad_arguments_are_named(options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Router("host=primary", **options)


def test_check_that_a_close_overtakes_reports_no_outage(route, caplog, monkeypatch):
    asked, closed, read_target = [], threading.Event(), Dialer.read_target

    def held_up(dialer):
        if threading.current_thread().name.endswith("-lag") and dialer is primarys:
            asked.append(threading.current_thread())
            closed.wait()
        return read_target(dialer)

    router = route()
    primarys = router.pool._handle.local().connector.dialer
    monkeypatch.setattr(Dialer, "read_target", held_up)
    router.open()
    until(lambda: asked)
    router.close()
    closed.set()
    asked[0].join()
    assert "can't read" not in caplog.text


@pytest.mark.long
def test_replica_whose_lag_is_not_known_is_not_said_to_be_infinitely_behind(cluster, route):
    standby = cluster.standbys[0]
    with Relay((standby.host, standby.port)) as relay:
        router = route([login(standby, port=relay.port)])
        reads_reach(router, standby)
        until(lambda: not router._monitor().is_awake and len(backends(standby)) == 1)
        relay.hang_new = True
        with pytest.raises(NoReplica, match="replica-1 is waiting for its lag to be measured again"):
            served_by(router, fallback=False, timeout=0)
        router.close()
