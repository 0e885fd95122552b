"""Behind a real Pgpool-II, over a primary and its standby."""

import copy
import json
import select
import subprocess
import sys

import psycopg
import pytest

from syncpool import CommitOutcomeUnknown, ConnectionPool, ConnectionRejected, FailoverPool, Router
from tests.testbed import Pair, PgBouncer, Pgpool, Relay, new_local_server

from ..helpers import ROOT, closes, ids, one, until

MODES = [None, "session", "transaction"]
REFUSAL = "Pgpool-II is in the path.*load_balance_mode = off"
END_SLEEPER = "select pg_terminate_backend(pid) from pg_stat_activity where wait_event = 'PgSleep'"
NO_WEIGHT = {"backend_weight1": 0}


@pytest.fixture(scope="module")
def cluster():
    """Its table `secret` shows the role `app` only the row of the tenant that is set."""
    with Pair() as pair:
        pair.primary.sql(
            "create table secret as select unnest('{A,B}'::text[]) tenant; create role app; "
            "grant select on secret to app; alter table secret enable row level security; "
            "create policy own on secret using (tenant = current_setting('app.tenant', true))"
        )
        pair.catch_up()
        yield pair


@pytest.fixture(scope="module")
def balancing(cluster):
    with Pgpool(*cluster.servers) as pgpool:
        yield pgpool


def assert_refused(conninfo, make=ConnectionPool, times=1, **options):
    for _ in range(times):
        with pytest.raises(ConnectionRejected, match=REFUSAL), make(conninfo, **options) as pool:
            pool.query("select 1")


def assert_tenants_stay_apart(conninfo, make=ConnectionPool, streaming=True):
    for mode in (MODES if streaming else [None, "session"]) * 2:
        with make(conninfo, pooler=mode, min_size=1, max_size=1, settings={"role": "app"}) as pool:
            with pool.connection() as conn:
                conn.execute("set local app.tenant = 'A'")
                assert conn.execute("table secret").fetchall() == [("A",)]
            with pool.connection() as conn:
                assert conn.execute("table secret").fetchall() == []
            assert pool.query("table secret", settings={"app.tenant": "B"}) == [("B",)]
            assert pool.query("table secret") == []
            for tenant in "AB":  # by now the setting travels with the statement
                with pool.connection(settings={"app.tenant": tenant}) as conn:
                    assert conn.execute("select * from secret where %s", [True]).fetchall() == [(tenant,)]
            assert closes(pool) == {} or not streaming  # in its other modes, Pgpool hangs up on a pipeline


@pytest.mark.parametrize("mode", MODES)
def test_balancing_is_refused_on_every_connection(balancing, pool_class, mode):
    assert_refused(balancing.conninfo(), pool_class, times=8, pooler=mode)


@pytest.mark.parametrize("mode", MODES)
def test_router_refuses_a_balancing_primary(cluster, balancing, mode):
    with (
        pytest.raises(ConnectionRejected, match=REFUSAL),
        Router(balancing.conninfo(), [cluster.standby.conninfo()], pooler=mode) as router,
    ):
        with router.primary() as conn:
            conn.execute("select 1")


def test_balancing_is_refused_behind_another_pooler(balancing):
    with PgBouncer(balancing, default_pool_size=2) as bouncer:
        for mode in MODES:
            assert_refused(bouncer.conninfo(), pooler=mode)


def test_balancing_turned_off_serves_both_pools(cluster, pool_class):
    with Pgpool(*cluster.servers, load_balance_mode="off") as pgpool:
        assert_tenants_stay_apart(pgpool.conninfo(), pool_class)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        NO_WEIGHT,
        {**NO_WEIGHT, "statement_level_load_balance": "on"},
        {**NO_WEIGHT, "database_redirect_preference_list": "reports:1"},
        {"database_redirect_preference_list": "reports:standby,post.*:primary"},
        {
            "app_name_redirect_preference_list": "shop:primary",
            "database_redirect_preference_list": "postgres:1",
        },
    ],
    ids=str,
)
def test_set_up_that_stays_on_the_primary_keeps_working(cluster, settings):
    with Pgpool(*cluster.servers, **settings) as pgpool:
        assert_tenants_stay_apart(pgpool.conninfo(application_name="shop"))


@pytest.mark.slow
def test_one_node_keeps_working(cluster):
    with Pgpool(cluster.primary) as pgpool:
        assert_tenants_stay_apart(pgpool.conninfo())


@pytest.mark.slow
def test_primary_need_not_be_the_first_node(cluster):
    with Pgpool(cluster.standby, cluster.primary, backend_weight0=0) as pgpool:
        assert_tenants_stay_apart(pgpool.conninfo())


@pytest.mark.slow
@pytest.mark.parametrize("clustering", ["raw", "native_replication"])
def test_pgpools_other_clustering_modes_keep_working(cluster, clustering):
    with new_local_server(standby_of=cluster.primary) as twin:
        twin.promote()
        with Pgpool(cluster.primary, twin, backend_clustering_mode=clustering) as pgpool:
            assert_tenants_stay_apart(pgpool.conninfo(), streaming=False)
            assert_refused(pgpool.conninfo(), pooler="transaction")  # query() would lose its settings


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"statement_level_load_balance": "on"},
        {"backend_weight1": 0.001},
        {**NO_WEIGHT, "database_redirect_preference_list": "POST.*:1"},
        {**NO_WEIGHT, "app_name_redirect_preference_list": "shop:1(0.1)"},
        {**NO_WEIGHT, "app_name_redirect_preference_list": "sh|other:1"},
        {"database_redirect_preference_list": "postgres:primary(0.9)"},
        {
            "app_name_redirect_preference_list": "shop:standby",
            "database_redirect_preference_list": "postgres:0",
        },
        {"load_balance_mode": "off", "memory_cache_enabled": "on"},
    ],
    ids=str,
)
def test_set_up_that_can_leak_is_refused(cluster, settings):
    with Pgpool(*cluster.servers, **settings) as pgpool:
        for mode in MODES:
            assert_refused(pgpool.conninfo(application_name="shop"), pooler=mode)


@pytest.mark.slow
def test_standby_that_is_down_now_counts(cluster):
    with Pgpool(*cluster.servers) as pgpool:
        pgpool.detach(1)
        assert_refused(pgpool.conninfo())
        pgpool.attach(1)
        assert_refused(pgpool.conninfo())


@pytest.mark.slow
def test_reloaded_configuration_is_seen_by_the_next_connection(cluster):
    def is_refused():
        try:
            with ConnectionPool(pgpool.conninfo(), pooler="transaction") as pool:
                return not pool.query("select 1")
        except ConnectionRejected:
            return True

    with Pgpool(*cluster.servers, **NO_WEIGHT) as pgpool:
        assert not is_refused()
        pgpool.reload(backend_weight1=1)
        until(is_refused)


def test_plain_server_logs_no_error_and_another_proxy_is_asked_once(cluster):
    def errors_from(conninfo):
        log = cluster.primary.home / "log"
        before = log.read_text().count("ERROR")
        for mode in MODES:
            for make in (ConnectionPool, FailoverPool):
                with make(conninfo, pooler=mode, min_size=1) as pool, pool.connection() as conn:
                    assert one(conn, "select 1") == 1
        return log.read_text().count("ERROR") - before

    assert errors_from(cluster.primary.conninfo()) == 0
    with Relay((cluster.primary.host, cluster.primary.port)) as relay:
        assert errors_from(cluster.primary.conninfo(port=relay.port)) <= 1


def diagnose(pgpool):
    command = [sys.executable, "-m", "syncpool", "doctor", "--json", pgpool.conninfo()]
    report = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True).stdout)
    return next(finding for finding in report["findings"] if finding["check"] == "pooler")


@pytest.mark.long
def test_doctor_names_pgpool_and_advises_no_pooler_mode(cluster, balancing):
    finding = diagnose(balancing)
    assert (finding["status"], "Pgpool-II" in finding["summary"]) == ("problem", True)
    assert "load_balance_mode = off" in finding["remedy"] and "pooler=" not in finding["remedy"]
    with Pgpool(*cluster.servers, load_balance_mode="off") as safe:
        assert diagnose(safe)["status"] == "ok"


def test_server_that_pgpool_loses_is_a_lost_connection_which_run_tries_again(server, relay, table):
    behind_relay, errors = copy.copy(server), []
    behind_relay.port = relay.port

    def insert(conn):
        try:
            conn.execute("insert into t values (1)")
        except psycopg.Error as error:
            errors.append(type(error))
            raise

    with Pgpool(behind_relay) as pgpool, ConnectionPool(pgpool.conninfo()) as pool:
        relay.drop_after = b"insert into t"
        pool.run(insert)
    assert (errors, ids(server)) == ([psycopg.OperationalError], [1])


@pytest.mark.parametrize("autocommit", [False, True])
def test_error_that_pgpool_adds_to_a_fatal_one_is_a_lost_connection(server, autocommit):
    """It comes second. If the first is read as a pipeline ends, psycopg raises this one in its place."""
    with (
        Pgpool(server, failover_on_backend_error="off", failover_on_backend_shutdown="off") as pgpool,
        Relay((pgpool.host, pgpool.port)) as relay,
        ConnectionPool(pgpool.conninfo(port=relay.port), kwargs={"autocommit": autocommit}) as pool,
    ):
        relay.pause_at = b"unable to forward message"
        with pytest.raises(psycopg.OperationalError) as caught, pool.connection() as conn, conn.pipeline():
            conn.execute("select pg_sleep(60)")
            until(lambda: server.sql(END_SLEEPER))
            until(lambda: select.select([conn], [], [], 0.1)[0])
        assert isinstance(caught.value, CommitOutcomeUnknown) == autocommit
        assert pool.query("select 1") == [(1,)]


def test_servers_own_internal_error_through_pgpool_costs_no_connection(server):
    with Pgpool(server) as pgpool, ConnectionPool(pgpool.conninfo(), min_size=1, max_size=1) as pool:
        with pytest.raises(psycopg.InternalError, match="mine"), pool.connection() as conn:
            conn.execute("do $$ begin raise 'mine' using errcode = 'XX000'; end $$")
        assert (pool.query("select 1"), closes(pool)) == ([(1,)], {})
