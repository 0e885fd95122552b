"""A replica's address that leads to a load balancer, with or without the real PgBouncer in front of it."""

from contextlib import ExitStack, nullcontext, suppress
from types import SimpleNamespace

import psycopg
import pytest

from syncpool import NoReplica
from tests.testbed import PgBouncer
from tests.testbed.balancer import Balancer

from ..django.helpers import database, run_django
from ..helpers import closes, in_thread, one, until
from .conftest import reads_reach, roles, served_by, write

COUNT = "select count(*) from t"
#: No check runs unless a read asks for one.
UNWATCHED = {"check_interval": 600, "max_lag": 600}


@pytest.fixture
def site(cluster, route):
    """`site.open(mode)` gives a router whose one replica is a balancer, which starts on the fresh standby."""
    fresh, stale = cluster.standbys
    with ExitStack() as stack:
        balancer = stack.enter_context(Balancer(fresh))

        def open(mode="transaction", bouncer=(), **options):
            conninfo = fresh.conninfo(port=balancer.port)
            if mode:
                behind = SimpleNamespace(
                    host=fresh.host, port=balancer.port, password=fresh.password, conninfo=fresh.conninfo
                )
                site.bouncer = stack.enter_context(PgBouncer(behind, mode, **dict(bouncer)))
                conninfo = site.bouncer.conninfo()
            site.router = route([conninfo], pooler="transaction" if mode == "statement" else mode, **options)
            stack.callback(site.router.close, 0)
            until(lambda: site.router.open() or site.router.metrics().replicas[0].fit)
            return site.router

        def switch(server):
            """PgBouncer replaces each of its server connections as soon as that is free."""
            # It would count a login that RECONNECT interrupts as failed, and refuse clients for a while.
            until(lambda: not any(pool["sv_login"] for pool in site.bouncer.command("SHOW POOLS")))
            balancer.balance(server)
            site.bouncer.command("RECONNECT")

        stale.sql("select pg_wal_replay_pause()")
        until(lambda: stale.sql("select pg_get_wal_replay_pause_state()") == [("paused",)])
        cluster.primary.sql("insert into t values (1)")
        site = SimpleNamespace(open=open, switch=switch, balancer=balancer, fresh=fresh, stale=stale)
        yield site


def held_servers(site):
    return sum(pool["sv_active"] for pool in site.bouncer.command("SHOW POOLS"))


@pytest.mark.parametrize("with_token", [True, False], ids=["token", "max_lag"])
def test_server_that_was_never_seen_serves_no_read(cluster, site, with_token):
    router = site.open(**UNWATCHED)
    token = router.position() if with_token else None
    until(lambda: write(router) or served_by(router, after=token) == site.fresh.port)
    site.switch(site.stale)
    assert served_by(router, after=token) == cluster.primary.port


def by_execute(conn):
    return one(conn, COUNT)


def by_parameters(conn):
    return one(conn, COUNT + " where id = %s", [1])


def by_block(conn):
    with conn.transaction():
        return one(conn, COUNT)


def by_stream(conn):
    [(count,)] = conn.cursor().stream(COUNT)
    return count


def by_copy(conn):
    with conn.cursor().copy(f"copy ({COUNT}) to stdout") as copy:
        [(count,)] = copy.rows()
    return int(count)


def by_pipeline(conn):
    with conn.pipeline():
        return min(by_execute(conn), by_parameters(conn), by_block(conn))


def by_executemany(conn):
    cursor = conn.cursor()
    cursor.executemany(COUNT + " where id = %s", [[1], [1]], returning=True)
    return cursor.fetchone()[0]


def by_client_cursor(conn):
    return psycopg.ClientCursor(conn).execute(COUNT).fetchone()[0]


WAYS = [
    by_execute,
    by_parameters,
    by_block,
    by_stream,
    by_copy,
    by_pipeline,
    by_executemany,
    by_client_cursor,
]


@pytest.mark.long
@pytest.mark.parametrize("autocommit", [False, True])
def test_each_transaction_of_a_loan_runs_on_the_measured_server_or_not_at_all(site, autocommit):
    router = site.open(**UNWATCHED, min_size=len(WAYS), max_size=len(WAYS))
    with ExitStack() as stack:
        loans = [(stack.enter_context(router.replica(fallback=False)), read) for read in WAYS]
        site.switch(site.stale)
        for conn, read in loans:
            conn.autocommit = autocommit
            conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            if read not in (by_pipeline, by_executemany):  # a pipeline may begin with a Sync
                assert read(conn) == 1
            else:
                assert by_execute(conn) == 1
            conn.commit()
        for conn, read in loans:
            with pytest.raises(psycopg.OperationalError, match="another server"):
                read(conn)


@pytest.mark.parametrize("autocommit", [False, True])
def test_pipeline_is_checked_again_after_each_sync(site, autocommit):
    with site.open(**UNWATCHED).replica(fallback=False) as conn:
        conn.autocommit = autocommit
        with pytest.raises(psycopg.OperationalError, match="another server"), conn.pipeline() as pipeline:
            assert by_execute(conn) == 1
            conn.commit()
            pipeline.sync()
            site.switch(site.stale)
            by_execute(conn)


def empty_pipeline(conn):
    with conn.pipeline():
        pass


def unused_cursor(conn):
    conn.cursor("unused", withhold=True).close()


def raw_query(conn):
    conn.pgconn.exec_(b"select 1")


@pytest.mark.parametrize("first", [empty_pipeline, unused_cursor, raw_query])
def test_read_is_checked_again_once_anything_has_let_the_server_go(site, first):
    with site.open(**UNWATCHED).replica(fallback=False) as conn:
        first(conn)
        site.switch(site.stale)
        with pytest.raises(psycopg.OperationalError, match="another server"):
            by_execute(conn)


def test_autocommit_statement_is_not_prepared_on_one_server_and_run_on_another(site):
    router = site.open(**UNWATCHED, kwargs={"autocommit": True, "prepare_threshold": 0})
    with router.replica(fallback=False) as conn:
        site.switch(site.stale)
        assert by_parameters(conn) == 1


@pytest.mark.long
@pytest.mark.parametrize("mode", ["transaction", "session", None])
def test_reads_through_a_balancer_are_never_stale(cluster, site, mode, caplog):
    router = site.open(mode, {"server_round_robin": 1, "server_lifetime": 0}, max_lag=600, max_lifetime=0.2)
    reads_reach(router, site.fresh)
    site.balancer.balance(site.stale, site.fresh)

    def work(first):
        for number in range(first, first + 15):
            router.pool.query("insert into t values (%s)", [number])
            with router.replica(after=router.position(), timeout=4) as conn:
                assert one(conn, COUNT + " where id = %s", [number]) == 1
            with router.replica(timeout=4) as conn:
                assert one(conn, COUNT) > 0

    for result in [in_thread(work, first) for first in (100, 200, 300, 400)]:
        result(150)  # half of the connects reach the wrong server, and each of those is followed by a pause
    if mode == "transaction":
        until(lambda: served_by(router) and "leads to several servers" in caplog.text)
        assert {served_by(router) for _ in range(20)} == {cluster.primary.port}
        assert (caplog.text.count("leads to several servers"), roles(router)) == (1, ["unknown"])
        with pytest.raises(NoReplica, match="List each replica on its own"):
            served_by(router, fallback=False)


@pytest.mark.long
def test_single_replica_behind_pgbouncer_serves_every_kind_of_read(site):
    router = site.open(max_lag=600, max_size=1, settings={"statement_timeout": "77s"})
    for autocommit in (False, True):
        with router.replica(fallback=False) as conn:
            conn.autocommit = autocommit
            conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            for read in WAYS:
                assert read(conn) == 1
                conn.commit()
            with suppress(psycopg.DataError):
                conn.execute("select 1 / 0")
            conn.rollback()
            with nullcontext() if not autocommit else conn.transaction():
                assert one(conn, "show statement_timeout") == "77s"
                assert one(conn, "show transaction_isolation") == "repeatable read"
    assert closes(router._replicas[0]) == {}


def test_single_replica_behind_a_statement_pooler_serves(site):
    with site.open("statement", max_lag=600).replica(fallback=False) as conn:
        conn.autocommit = True
        assert [by_execute(conn), by_parameters(conn)] == [1, 1]


@pytest.mark.long
def test_single_replica_behind_pgbouncer_serves_again_after_a_restart(site, caplog):
    router = site.open(max_lag=600)
    for _ in range(2):
        reads_reach(router, site.fresh)
        site.fresh.stop()
        site.fresh.start()
    reads_reach(router, site.fresh)
    assert "several servers" not in caplog.text


@pytest.mark.parametrize("ending", ["exit", "close", "bad statement"])
def test_loan_that_runs_nothing_gives_the_poolers_connection_back(site, ending):
    router = site.open(**UNWATCHED)
    with router.replica(fallback=False) as conn:
        assert held_servers(site)
        if ending == "close":
            router._replicas[0].close_returns = True
            conn.close()
        elif ending == "bad statement":
            conn.autocommit = True
            with pytest.raises(psycopg.ProgrammingError):
                conn.execute("select %s", [1, 2])
    until(lambda: not held_servers(site))
    assert closes(router._replicas[0]) == {}


def test_busy_pooler_costs_a_hasty_read_no_connection(cluster, site):
    router = site.open(**UNWATCHED, max_size=1, ping_after=600)
    reads_reach(router, site.fresh)
    site.bouncer.command("PAUSE")
    assert served_by(router, timeout=0.6) == cluster.primary.port
    site.bouncer.command("RESUME")
    until(lambda: not held_servers(site))
    assert served_by(router) == site.fresh.port
    assert closes(router._replicas[0]) == {}


@pytest.mark.long
def test_django_reads_from_the_measured_server_or_not_at_all(cluster, site):
    site.open(**UNWATCHED).close()
    program = f"""
        import psycopg
        until(lambda: connection.router.open() or connection.router.metrics().replicas[0].fit)
        port = lambda: sql("select current_setting('port')::int", using="replica")
        assert [port(), port()] == [{site.fresh.port}] * 2
        with psycopg.connect({site.bouncer.conninfo(dbname="pgbouncer")!r}, autocommit=True) as console:
            console.execute("RECONNECT")
        assert "another server" in str(error_of(port))
        connections["replica"].close()
        assert port() == {cluster.primary.port}
    """
    # PgBouncer's open connections stay on the fresh standby until the program has them replaced.
    conninfo = site.bouncer.conninfo()
    with psycopg.connect(conninfo) as a, psycopg.connect(conninfo) as b, psycopg.connect(conninfo) as c:
        assert [by_execute(conn) for conn in (a, b, c)] == [1, 1, 1]
    site.balancer.balance(site.stale)
    pool = {
        "replicas": [f"127.0.0.1:{site.bouncer.port}"],
        "pooler": "transaction",
        "max_size": 1,
        **UNWATCHED,
    }
    run_django(
        program,
        database(cluster.primary, pool, TIME_ZONE=None),
        {"replica": {"ENGINE": "syncpool.django", "REPLICA_OF": "default"}},
        TIME_ZONE="UTC",
    )
