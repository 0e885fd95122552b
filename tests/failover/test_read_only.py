"""A primary that turns read-only, as some services make it when its disk is full."""

import psycopg
import pytest
from psycopg.errors import ReadOnlySqlTransaction

from syncpool import PoolTimeout, Router
from syncpool._runtime.clock import Clock

from ..helpers import in_thread, until
from .helpers import BRISK, NEVER, port_of, writes_reach

PORT = "select current_setting('port')::int"


def make_read_only(server):
    server.alter(default_transaction_read_only="on")
    until(lambda: server.sql("show default_transaction_read_only") == [("on",)])


def make_writable(server):
    with psycopg.connect(
        server.conninfo(options="-c default_transaction_read_only=off"), autocommit=True
    ) as conn:
        conn.execute("alter system reset default_transaction_read_only")
        conn.execute("alter database postgres reset default_transaction_read_only")
        conn.execute("select pg_reload_conf()")


def reads_go_on(pool, server):
    """Wait until the pool has settled for the read-only server."""
    until(
        lambda: (
            pool.query("show transaction_read_only", timeout=30) == [("on",)]
            and pool.metrics().connect_errors
        )
    )
    assert pool.query(PORT, timeout=30) == [(server.port,)]


@pytest.mark.long
def test_reads_go_on_and_writes_get_the_servers_error_until_it_is_writable(pair, follow, caplog):
    pool = follow(pair.conninfo(), timeout=1, check_interval=BRISK, ping_after=0, open=True)
    make_read_only(pair.primary)
    reads_go_on(pool, pair.primary)
    with pytest.raises(ReadOnlySqlTransaction, match="cannot execute INSERT in a read-only transaction"):
        pool.run(lambda conn: conn.execute("insert into t values (1)"), timeout=30)
    make_writable(pair.primary)
    writes_reach(pool, pair.primary)
    until(lambda: port_of(pool, timeout=30) and "takes writes again" in caplog.text)
    assert caplog.text.count("has been read-only") == 1
    assert pool.metrics().failovers == 0


def test_sessions_that_began_read_only_are_replaced_when_the_database_is_writable(pair, follow):
    pair.primary.sql("alter database postgres set default_transaction_read_only = on")
    pool = follow(pair.primary.conninfo(), timeout=1, check_interval=BRISK, max_size=1)
    reads_go_on(pool, pair.primary)
    make_writable(pair.primary)
    writes_reach(pool, pair.primary)


@pytest.mark.long
def test_real_primary_is_followed_as_soon_as_one_appears(pair, follow):
    make_read_only(pair.primary)
    pool = follow(pair.conninfo(), timeout=1, check_interval=NEVER)
    reads_go_on(pool, pair.primary)
    pair.promote()
    writes_reach(pool, pair.primary)
    assert "is read-only" in until(lambda: pool.moves)[0].message


def test_writer_waits_out_a_switchover_that_is_shorter_than_the_timeout(pair, follow):
    make_read_only(pair.primary)
    pool = follow(pair.conninfo(), timeout=60, check_interval=BRISK)
    writer = in_thread(port_of, pool)
    until(lambda: pool.metrics().connect_errors > 3 or writer.done())
    pair.promote()
    assert writer() == pair.primary.port


@pytest.mark.long
def test_each_spell_has_its_own_timeout(pair, follow, caplog):
    pool = follow(pair.conninfo(), timeout=2, check_interval=BRISK, ping_after=0)
    make_read_only(pair.primary)
    reads_go_on(pool, pair.primary)
    make_writable(pair.primary)
    writes_reach(pool, pair.primary)
    until(lambda: port_of(pool, timeout=30) and "takes writes again" in caplog.text)
    errors = pool.metrics().connect_errors
    make_read_only(pair.primary)
    until(
        lambda: (
            pool.query("show transaction_read_only", timeout=30) and pool.metrics().connect_errors > errors
        )
    )


@pytest.mark.long
def test_standby_is_never_settled_for(pair, follow):
    make_read_only(pair.standby)
    pool = follow(pair.standby.conninfo(), timeout=0.2, check_interval=BRISK)
    with pytest.raises(PoolTimeout, match="is a standby"):
        pool.getconn(timeout=2)


@pytest.mark.long
def test_stale_primary_is_never_settled_for(pair, follow):
    old, new = pair.servers
    pair.promote()
    where = [new]
    pool = follow(lambda: where[0].conninfo(), timeout=0.2, check_interval=BRISK)
    port_of(pool, timeout=30)
    make_read_only(old)
    new.stop()
    where[0] = old
    with pytest.raises(PoolTimeout, match="is on timeline 1"):
        pool.getconn(timeout=3)


@pytest.mark.long
@pytest.mark.parametrize("stale_is_writable", [False, True])
def test_read_only_server_on_a_higher_timeline_shows_the_other_to_be_stale(pair, follow, stale_is_writable):
    old, new = pair.servers
    pair.promote()
    for server in [new] if stale_is_writable else [old, new]:
        make_read_only(server)
    pool = follow(pair.conninfo(), timeout=2, check_interval=BRISK)
    assert pool.query(PORT, timeout=30) == [(new.port,)]


@pytest.mark.long
def test_read_only_server_is_not_settled_for_while_its_successor_may_be_out_of_reach(pair, follow):
    make_read_only(pair.primary)
    pair.promote()
    pair.primary.stop()
    pool = follow(pair.conninfo(), timeout=0.2, check_interval=BRISK)
    with pytest.raises(PoolTimeout, match="is read-only"):
        pool.getconn(timeout=2)


def test_router_reads_on_and_follows_a_promoted_replica(pair):
    old, new = pair.servers
    make_read_only(old)
    with Router(old.conninfo(), [new.conninfo()], timeout=1, check_interval=BRISK) as router:
        reads_go_on(router.pool, old)

        def read_port():
            with router.replica(timeout=30) as conn:
                return conn.execute(PORT).fetchone()[0]

        until(lambda: read_port() == new.port)
        with pytest.raises(ReadOnlySqlTransaction), router.primary(timeout=30) as conn:
            conn.execute("insert into t values (1)")
        pair.promote()
        writes_reach(router.pool, new)


def test_router_with_an_empty_pool_settles_for_a_read_only_primary(pair):
    conninfos = pair.primary.conninfo(), [pair.standby.conninfo()]
    with Router(*conninfos, min_size=0, timeout=1, check_interval=BRISK) as router:
        until(lambda: router.open() or router.metrics().replicas[0].fit)
        with router.primary() as conn:
            pair.primary.sql("alter database postgres set default_transaction_read_only = on")
            conn.close()
        assert router.pool.query(PORT, timeout=30) == [(pair.primary.port,)]


def test_old_primary_is_left_as_soon_as_a_read_only_successor_is_seen(pair, follow):
    old, new = pair.servers
    pool = follow(pair.conninfo(), check_interval=NEVER, ping_after=NEVER, timeout=600, open=True)
    assert port_of(pool) == old.port
    make_read_only(new)
    new.promote()
    source = pool._handle.local().source
    until(lambda: source.monitor.await_round(Clock.now() + 30) and not source.tracker.selector.trusted)
    with pytest.raises(PoolTimeout):
        port_of(pool, timeout=0.2)
