"""A standby whose backend crashes keeps its start time, and may reopen at an earlier position."""

import os
import signal
from contextlib import suppress

import psycopg
import pytest

from syncpool import CloseReason, NoReplica
from tests.testbed import PgBouncer

from ..helpers import one, until
from .conftest import login, roles, served_by

UNWATCHED = {"check_interval": 600, "max_lag": 600, "min_size": 0}


@pytest.fixture
def standby(cluster):
    """It writes no page of its own accord, so a crash takes it back to where it started."""
    standby = cluster.standbys[0]
    standby.alter(bgwriter_lru_maxpages="0")
    return standby


def rows(server):
    with suppress(psycopg.OperationalError):
        return server.sql("select count(*) from t")[0][0]


def write_and_replay(cluster, standby):
    cluster.primary.sql("insert into t values (1)")
    until(lambda: rows(standby) == 1)


def crash(standby):
    """Kill a backend. The replay starts again, and stops short of the row."""
    standby.alter(recovery_min_apply_delay="1h")
    until(lambda: standby.sql("show recovery_min_apply_delay") == [("1h",)])
    with psycopg.connect(standby.conninfo(), autocommit=True) as conn:
        os.kill(conn.info.backend_pid, signal.SIGKILL)
    until(lambda: rows(standby) == 0)


def count(router, **terms):
    with router.replica(**terms) as conn:
        return one(conn, "select count(*) from t")


def token_for_now(cluster):
    [(cluster_id, lsn)] = cluster.primary.sql(
        "select system_identifier, pg_current_wal_flush_lsn() - '0/0' from pg_control_system()"
    )
    return f"1.{cluster_id:x}.1.{int(lsn):x}"


def settle(router):
    """Wait until the replica is fit, and no check of it is left to run."""
    until(lambda: router.open() or router.metrics().replicas[0].fit)
    monitor = router._monitor()
    source = monitor.replicas[0].source
    until(lambda: source.checked_at >= monitor.sampler.tried_at and source.inbox.empty())


@pytest.mark.parametrize("with_token", [True, False], ids=["token", "max_lag"])
def test_read_does_not_rely_on_a_measure_from_before_the_crash(cluster, route, standby, with_token):
    write_and_replay(cluster, standby)
    token = token_for_now(cluster) if with_token else None
    router = route([login(standby)], **UNWATCHED)
    settle(router)
    crash(standby)
    assert count(router, after=token) == 1


def test_read_does_not_rely_on_its_own_question_from_before_the_crash(cluster, route, standby, monkeypatch):
    router = route([login(standby)], **UNWATCHED)
    settle(router)
    write_and_replay(cluster, standby)
    token, local = token_for_now(cluster), router._monitor().replicas[0].local
    acquire = local.acquire

    def after_a_crash(*args):
        # With no connection left to die, nothing tells the check of the crash.
        local.connector.discard_all(local.state.reserve_idle(list), CloseReason.IDLE)
        crash(standby)
        return acquire(*args)

    monkeypatch.setattr(local, "acquire", after_a_crash)
    assert count(router, after=token) == 1
    assert rows(standby) == 0


@pytest.mark.long
def test_replica_is_left_until_it_has_replayed_what_it_had(cluster, route, standby):
    write_and_replay(cluster, standby)
    router = route([login(standby)], max_lag=600)
    until(lambda: served_by(router) == standby.port)
    with router.primary():  # a loan keeps the checks going
        crash(standby)
        status = router._monitor().replicas[0].source
        until(lambda: "after a crash" in status.status.why and roles(router) == ["down"])
    with pytest.raises(NoReplica, match="after a crash"):
        count(router, fallback=False)
    standby.alter(recovery_min_apply_delay="0")
    until(lambda: served_by(router) == standby.port)


def test_transaction_pooler_does_not_hide_the_crash(cluster, route, standby):
    write_and_replay(cluster, standby)
    token = token_for_now(cluster)
    with PgBouncer(standby, "transaction", server_login_retry="0") as bouncer:
        router = route([bouncer.conninfo()], pooler="transaction", **UNWATCHED)
        settle(router)
        crash(standby)
        assert count(router, after=token) == 1
        router.close()
