from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from syncpool import Router
from tests.testbed import new_local_server

from ..helpers import until

BRISK = 0.1


@pytest.fixture
def cluster():
    """A primary with a table `t`, two standbys, and a role with no grant beyond that table."""
    with ExitStack() as stack:
        primary = stack.enter_context(new_local_server())
        primary.sql("create role app login password 'app'; create table t (id int); grant all on t to app")
        standbys = [stack.enter_context(new_local_server(standby_of=primary)) for _ in range(2)]
        yield SimpleNamespace(primary=primary, standbys=standbys)


def login(server, **overrides):
    return server.conninfo(user="app", password="app", **overrides)


@pytest.fixture
def route(cluster):
    """Makes routers over the cluster, or over other `replicas`."""
    routers = []

    def make(replicas=None, primary=None, **options):
        replicas = map(login, cluster.standbys) if replicas is None else replicas
        options = {"check_interval": BRISK, "max_lag": 1, **options}
        routers.append(Router(primary or login(cluster.primary), list(replicas), **options))
        return routers[-1]

    yield make
    for router in routers:
        router.close(0)


def served_by(router, **terms):
    with router.replica(**terms) as conn:
        return conn.execute("select current_setting('port')::int").fetchone()[0]


def reads_reach(router, *servers, meanwhile=lambda: None):
    """Wait until a run of reads goes to just these servers."""
    ports = {server.port for server in servers}
    until(lambda: (meanwhile(), {served_by(router) for _ in range(8)})[1] == ports)


def write(router):
    router.pool.query("insert into t values (1)")


def pause(standby):
    standby.sql("select pg_wal_replay_pause()")
    until(lambda: standby.sql("select pg_get_wal_replay_pause_state()") == [("paused",)])


def cut_off(standby):
    standby.alter(primary_conninfo="")
    until(lambda: not standby.sql("select 1 from pg_stat_wal_receiver"))


def roles(router):
    return [replica.role for replica in router.metrics().replicas]
