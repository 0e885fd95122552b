"""The router where the WAL functions are withheld, behind RDS Proxy, and with no grant after a failover."""

import psycopg
import pytest

from syncpool._connect import snapshots
from tests.testbed.hosts import RdsProxy, imitate_aurora, revoke

from ..helpers import backends, one, until
from .conftest import cut_off, login, reads_reach, roles, served_by, write

WITHHOLDING = {
    "aurora": imitate_aurora,
    "aurora-logical": lambda primary: imitate_aurora(primary, logical=True),
    "revoked": revoke,
}


def withhold(cluster, how=revoke):
    how(cluster.primary)
    cluster.primary.sql("create table withheld ()")
    for standby in cluster.standbys:
        until(lambda standby=standby: standby.sql("select to_regclass('withheld')")[0][0])


def errors_logged(server):
    return (server.home / "log").read_text().count("ERROR:")


@pytest.mark.long
@pytest.mark.parametrize("how", WITHHOLDING)
def test_fresh_replica_serves_and_a_stalled_one_is_left(cluster, route, how):
    withhold(cluster, WITHHOLDING[how])
    router, (stalled, fresh) = route(), cluster.standbys
    reads_reach(router, stalled, fresh, meanwhile=lambda: write(router))
    assert router.metrics().replicas[1].lag is not None
    assert served_by(router, after=router.position()) == cluster.primary.port
    sessions, errors = backends(fresh), errors_logged(fresh)
    stalled.sql("select pg_wal_replay_pause()")
    reads_reach(router, fresh, meanwhile=lambda: write(router))
    assert served_by(router, after=router.position()) == cluster.primary.port
    assert sessions <= backends(fresh) and errors_logged(fresh) == errors


@pytest.mark.long
@pytest.mark.parametrize("lookups", [0, snapshots.MAX_LOOKUPS], ids=["recent", "long ago"])
def test_missing_commit_of_an_older_transaction_counts_as_lag(cluster, route, lookups):
    withhold(cluster)
    router, (stalled, fresh) = route(), cluster.standbys
    with psycopg.connect(login(cluster.primary)) as older:
        older.execute("savepoint s; insert into t values (0)")
        cluster.primary.sql(
            f"do $$ begin for i in 0..{lookups} loop insert into t values (1); commit; end loop; end $$"
        )
        until(lambda: stalled.sql("select count(*) from t") == [(lookups + 1,)])
        # With a recent transaction open, an idle primary is no lag. With an old one, it takes new commits.
        reads_reach(router, stalled, fresh, meanwhile=lambda: lookups and write(router))
        until(lambda: stalled.sql("select count(*) from t") == cluster.primary.sql("select count(*) from t"))
        cut_off(stalled)
    xmax = "select pg_snapshot_xmax(pg_current_snapshot())::text"
    assert stalled.sql(xmax) == cluster.primary.sql(xmax)
    until(lambda: served_by(router) and [each.fit for each in router.metrics().replicas] == [False, True])


def test_standby_of_a_stale_primary_is_left_though_its_snapshot_matches(cluster, route):
    withhold(cluster)
    promoted, left = cluster.standbys
    promoted.promote()
    for server in (cluster.primary, promoted):
        server.sql("insert into t values (1)")
    router = route([login(left)], login(promoted))
    until(lambda: served_by(router) and roles(router) == ["diverged"])


def test_replica_whose_timeline_is_withheld_is_not_used(cluster, route, caplog):
    withhold(cluster, lambda primary: revoke(primary, ["pg_control_recovery"]))
    router = route()
    until(lambda: served_by(router) == cluster.primary.port and "Grant it EXECUTE" in caplog.text)
    assert roles(router) == ["unknown", "unknown"]


def test_withheld_position_means_the_primary_and_spares_the_transaction(cluster, route):
    revoke(cluster.primary)
    router = route([])
    with router.primary() as conn:
        conn.execute("insert into t values (7)")
        assert router.position(conn) == "1.0.0.0"
    errors = errors_logged(cluster.primary)
    assert router.position() == "1.0.0.0" and errors_logged(cluster.primary) == errors
    assert cluster.primary.sql("select id from t") == [(7,)]


def test_routers_own_sql_does_not_pin_on_rds_proxy_even_where_serializable_is_the_default(cluster, route):
    standby = cluster.standbys[0]
    standby.alter(default_transaction_isolation="serializable")
    with RdsProxy(cluster.primary) as writer, RdsProxy(standby) as reader:
        router = route([reader.conninfo()], writer.conninfo(), pooler="transaction")

        def port(token):
            with router.replica(after=token) as conn:
                conn.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
                assert one(conn, "show transaction_read_only") == "on"
                return one(conn, "select current_setting('port')::int")

        write(router)
        token = router.position()
        until(lambda: port(token) == standby.port)
        assert port("1.0.0.0") == cluster.primary.port
        router.close()
        assert writer.pinning + reader.pinning == []


def test_log_names_the_grant_that_shows_a_replicas_new_timeline(cluster, route, caplog):
    promoted, follower = cluster.standbys
    follower.alter(bgwriter_lru_maxpages="0")  # writing a page would bring its control file up to date
    cluster.primary.stop()
    promoted.promote()
    follower.alter(primary_conninfo=promoted.conninfo())
    until(lambda: follower.sql("select 1 from pg_stat_wal_receiver where received_tli = 2"))
    router = route([login(follower)], login(promoted))
    first, *_ = until(lambda: served_by(router) and [m for m in caplog.messages if "the replica" in m])
    assert "GRANT pg_read_all_stats" in first and "5 minutes" in first and "diverged" not in first
    promoted.sql("grant pg_read_all_stats to app")
    reads_reach(router, follower)
