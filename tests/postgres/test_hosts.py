"""On stand-ins for hosted services."""

import psycopg
import pytest

from syncpool import ConnectionPool, ConnectionRejected, FailoverPool
from tests.testbed import PgBouncer
from tests.testbed.hosts import RdsProxy, imitate_aurora, neon, neon_pooled, revoke, supavisor
from tests.testbed.hosts.endpoints import NEON_DIRECT, NEON_POOLED

from ..failover.helpers import BRISK, port_of, writes_reach
from ..helpers import backends, one, until

TENANT = "select nullif(current_setting('app.tenant', true), '')"


def refusal(conninfo, **options):
    with ConnectionPool(conninfo, min_size=0, **options) as pool, pytest.raises(ConnectionRejected) as caught:
        pool.getconn()
    return str(caught.value)


def assert_state_does_not_pass(pool):
    with pool.connection() as conn:
        conn.execute("set app.tenant = 7; create temp table mine ()")
        backend = one(conn, "select pg_backend_pid()")
        assert backend != conn.info.backend_pid
    assert pool.query(f"{TENANT}, to_regclass('mine'), pg_backend_pid()") == [(None, None, backend)]


def test_neons_direct_endpoint_works_on_defaults_with_the_full_reset(make_pool, server):
    with neon(server) as proxy:
        pool = make_pool(proxy.conninfo(host=NEON_DIRECT), max_size=1)
        assert_state_does_not_pass(pool)
        assert not [sql for sql in proxy.statements if "pool_nodes" in sql]


def test_neons_pooled_endpoint_gets_the_value_to_pass(server):
    with neon_pooled(server) as bouncer:
        conninfo = bouncer.conninfo(host=NEON_POOLED, hostaddr=bouncer.host)
        for pooler in (None, "session"):
            message = refusal(conninfo, pooler=pooler)
            assert "Neon's pooled endpoint" in message and "Pass pooler='transaction'." in message
        with ConnectionPool(conninfo, pooler="transaction", settings={"app.tenant": 7}) as pool:
            assert pool.query(TENANT) == [("7",)]


def test_a_session_of_ones_own_takes_both_neons_name_and_its_servers_word(server):
    with neon_pooled(server) as shared, PgBouncer(server) as not_neon, neon(server) as proxy:
        for bouncer in (shared, not_neon):
            assert "a pooler such as" in refusal(bouncer.conninfo(host=NEON_DIRECT, hostaddr=bouncer.host))
        assert "a pooler such as" in refusal(proxy.conninfo(host=f"{NEON_DIRECT}.test"))


def test_supabases_session_port_gets_the_value_to_pass(server):
    with supavisor(server, 5432) as conninfo:
        assert "Pass pooler='session'." in refusal(conninfo)
        with ConnectionPool(conninfo, pooler="session", max_size=1) as pool:
            assert_state_does_not_pass(pool)


def test_supabases_transaction_port_gets_the_value_to_pass(server):
    with supavisor(server, 6543) as conninfo:
        for pooler in (None, "session"):
            assert "Pass pooler='transaction'." in refusal(conninfo, pooler=pooler)
        with ConnectionPool(conninfo, pooler="transaction") as pool:
            assert pool.query("select 1") == [(1,)]


def test_rds_proxy_gets_the_value_to_pass_before_any_sql(server):
    with RdsProxy(server) as proxy:
        assert (
            "RDS Proxy is in the path, and the pool must be told so. Pass pooler='transaction'."
            in refusal(proxy.conninfo())
        )
        assert proxy.statements == []


@pytest.mark.parametrize("name", [{}, {"host": "alias.test"}], ids=["its own name", "an alias"])
def test_pools_own_sql_does_not_pin_on_rds_proxy(make_pool, server, name):
    with RdsProxy(server) as proxy:
        pool = make_pool(proxy.conninfo(**name), pooler="transaction", ping_after=0)
        for _ in range(8):  # more than it takes to prepare a statement
            assert pool.query("select %s", [1]) == [(1,)]
            assert pool.run(lambda conn: one(conn, "select %s", [2])) == 2
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            pool.run(lambda conn: conn.execute("commit; begin read only; create table refused ()"))
        until(lambda: not backends(server, "state = 'idle in transaction'"))
        assert any("pg_is_in_recovery" in sql for sql in proxy.statements)
        assert proxy.pinning == []
        pool.query("select 1", settings={"app.tenant": 7})
        assert proxy.pinning != []


def test_command_copied_from_a_console_is_refused():
    with pytest.raises(ValueError, match="neither a postgresql:// URL nor"):
        ConnectionPool("psql 'postgresql://ann:secret@127.0.0.1/shop?sslmode=require'")


def test_failover_is_followed_on_aurora(pair):
    imitate_aurora(pair.primary)
    until(lambda: pair.standby.sql("select to_regproc('aurora_version')")[0][0])
    with FailoverPool(pair.conninfo(), check_interval=BRISK) as pool:
        assert port_of(pool) == pair.primary.port
        pair.primary.stop()
        pair.promote()
        assert pool.run(lambda conn: one(conn, "select current_setting('port')::int")) == pair.primary.port


def test_stale_primary_is_known_without_the_wal_functions(pair):
    pair.primary.sql("create role app login password 'app'; grant all on t to app")
    revoke(pair.primary)
    pair.catch_up()
    with FailoverPool(pair.conninfo(user="app", password="app"), check_interval=BRISK) as pool:
        assert port_of(pool) == pair.primary.port
        pair.promote()
        writes_reach(pool, pair.primary)
