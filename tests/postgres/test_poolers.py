"""Behind a real PgBouncer."""

import resource
import subprocess
import sys

import psycopg
import pytest

from syncpool import ConnectionPool, ConnectionRejected, FailoverPool
from syncpool._config.options import Route
from syncpool._connect import path
from syncpool._session import protocol
from tests.testbed import PgBouncer
from tests.testbed.hosts.proxy import Proxy

from ..failover.helpers import BRISK, port_of, writes_reach
from ..helpers import ROOT, assert_whole, backends, closes, ids, in_thread, one, until

TENANT = "select nullif(current_setting('app.tenant', true), '')"


@pytest.fixture(params=["installed", pytest.param("recent", marks=pytest.mark.slow)])
def bouncer(server, request):
    """In transaction mode with one backend, so that every client shares it."""
    with PgBouncer(server, recent=request.param == "recent", default_pool_size=1) as bouncer:
        yield bouncer


@pytest.fixture
def stranger(bouncer):
    """Another client of the same backend."""
    with psycopg.connect(bouncer.conninfo(), autocommit=True, prepare_threshold=None) as conn:
        yield conn


@pytest.fixture
def shared(make_pool, bouncer):
    return lambda **options: make_pool(bouncer.conninfo(), pooler="transaction", **options)


@pytest.mark.parametrize("mode", ["transaction", "session"])
def test_unannounced_pooler_is_refused_before_anything_is_set(make_pool, server, mode):
    configured = []
    with PgBouncer(server, mode) as bouncer:
        with pytest.raises(ConnectionRejected, match="pooler='transaction' or pooler='session'"):
            make_pool(bouncer.conninfo(), configure=configured.append).getconn()
    assert configured == []


def by_execute(conn):
    return one(conn, TENANT)


def with_parameters(conn):
    return one(conn, "select current_setting(%s)", ["app.tenant"])


def in_a_block(conn):
    conn.autocommit = True
    with conn.transaction():
        return one(conn, TENANT)


def in_a_pipeline(conn):
    with conn.pipeline():
        return one(conn, TENANT)


def by_named_cursor(conn):
    with conn.cursor("named") as cursor:
        return cursor.execute(TENANT).fetchone()[0]


def by_copy(conn):
    with conn.cursor().copy(f"copy ({TENANT}) to stdout") as copy:
        [(tenant,)] = copy.rows()
    return tenant


@pytest.mark.parametrize(
    "read", [by_execute, with_parameters, in_a_block, in_a_pipeline, by_named_cursor, by_copy]
)
def test_settings_reach_each_transaction_and_no_other_client(shared, stranger, read):
    pool = shared(settings={"app.tenant": "pool's"}, max_size=1)
    for settings, expected in [({"app.tenant": "é; \\"}, "é; \\"), (None, "pool's")]:
        with pool.connection(settings=settings) as conn:
            for end in (conn.commit, conn.rollback, conn.commit):
                assert read(conn) == expected
                end()
                assert one(stranger, TENANT) is None


def test_no_reset_is_sent_and_nothing_is_prepared(shared, stranger, server, table):
    stranger.execute("set work_mem = '77MB'")
    for pool in (shared(), shared()):
        for _ in range(10):
            pool.query("select %s::int", [1])
            with pool.connection(settings={"app.tenant": 1}) as conn:
                conn.execute("select %s::int", [1])
        with pytest.raises(ZeroDivisionError), pool.connection() as conn:
            conn.execute("insert into t values (1)")
            raise ZeroDivisionError
    assert one(stranger, "show work_mem") == "77MB"
    assert (one(stranger, "select count(*) from pg_prepared_statements"), ids(server)) == (0, [])


def test_user_can_turn_prepared_statements_on(shared, stranger):
    with shared(kwargs={"prepare_threshold": 0}, max_size=1).connection() as conn:
        assert one(conn, "select count(*) from pg_prepared_statements") == 1


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize(
    "sql",
    [
        "/* tune */ set app.tenant = 1; commit",
        "do $$ begin set app.tenant = 1; end $$",
        "select set_config('app.tenant', '1', false)",
    ],
)
def test_configure_that_changes_the_session_is_refused_and_reaches_nobody(shared, stranger, autocommit, sql):
    def configure(conn):
        conn.execute(sql)
        conn.commit()

    with pytest.raises(ConnectionRejected, match="Use `settings`"):
        shared(configure=configure, kwargs={"autocommit": autocommit}).getconn()
    assert one(stranger, TENANT) is None


def test_connection_class_that_sets_up_the_session_is_refused(shared, stranger):
    class Tuned(psycopg.Connection):
        @classmethod
        def connect(cls, *args, **kwargs):
            conn = super().connect(*args, **kwargs)
            conn.execute("set app.tenant = 1")
            return conn

    with pytest.raises(ConnectionRejected, match="connection_class runs SQL"):
        shared(connection_class=Tuned).getconn()
    assert one(stranger, TENANT) is None


def test_configure_may_read_and_set_up_the_connection_object(shared):
    def configure(conn):
        conn.answer = one(conn, "select 42")
        conn.commit()
        conn.autocommit = True

    with shared(configure=configure).connection() as conn:
        assert (conn.answer, conn.autocommit) == (42, True)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"pooler": "statement"}, "pass 'transaction'"),
        ({"pooler": True}, "pooler must be"),
        ({"pooler": "transaction", "reset_session": "discard"}, "belongs to another client"),
        ({"pooler": "transaction", "reset": print}, "reset can't work"),
    ],
)
def test_option_that_cannot_work_is_refused(pool_class, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        pool_class(**options)


def test_refused_settings_and_startup_options_are_named(shared):
    with pytest.raises(ConnectionRejected, match="refused `settings`"):
        shared(settings={"work_mem": "lots"}).getconn()
    with pytest.raises(ConnectionRejected, match="move it to `settings`"):
        shared(kwargs={"options": "-c statement_timeout=5"}).getconn()


@pytest.mark.parametrize("reset_session", [True, "discard"])
def test_session_mode_resets_and_keeps_what_the_client_asked_for(make_pool, server, reset_session):
    facts = (
        "select current_setting('application_name'), current_setting('client_encoding'), "
        f"current_setting('work_mem'), ({TENANT}), "
        "(select count(*) from pg_locks where locktype = 'advisory')"
    )
    with PgBouncer(server, "session") as bouncer:
        conninfo = bouncer.conninfo(application_name="shop", client_encoding="LATIN1")
        for settings, work_mem in [(None, "4MB"), ({"work_mem": "9MB"}, "9MB")]:
            pool = make_pool(
                conninfo, pooler="session", min_size=1, settings=settings, reset_session=reset_session
            )
            for _ in range(8):
                with pool.connection() as conn:
                    conn.execute("set work_mem = 99999; set app.tenant = 1; select pg_advisory_lock(1)")
                assert pool.query(facts) == [("shop", "LATIN1", work_mem, None, 0)]
            assert closes(pool) == {}
            pool.close()


def test_statement_mode_serves_single_statements(make_pool, server):
    with PgBouncer(server, "statement") as bouncer:
        pool = make_pool(bouncer.conninfo(), pooler="transaction", kwargs={"autocommit": True})
        with pool.connection() as conn:
            assert one(conn, "select %s::int", [1]) == 1
        assert pool.query(TENANT, settings={"app.tenant": 7}) == [("7",)]
        pool.close()


@pytest.mark.parametrize("mode", ["transaction", "session"])
def test_pool_survives_a_restart_of_the_pooler(make_pool, server, mode):
    with PgBouncer(server, mode) as bouncer:
        pool = make_pool(bouncer.conninfo(), pooler=mode, min_size=3, timeout=30, open=True)
        bouncer.stop()
        asking = in_thread(pool.query, "select 1")
        until(lambda: pool.metrics().connect_errors)
        bouncer.start()
        assert asking() == [(1,)]
        assert_whole(pool)
        pool.close()


@pytest.mark.parametrize("ping_after", [0, 600])
def test_request_waits_out_a_pause(shared, bouncer, ping_after):
    pool = shared(timeout=30, ping_after=ping_after, open=True)
    bouncer.command("PAUSE")
    asking = in_thread(pool.query, "select 1")
    until(lambda: any(client["state"] == "waiting" for client in bouncer.command("SHOW CLIENTS")))
    if ping_after == 0:
        # The pause outlasts what a direct connection is given, so the pool's canary joins the queue.
        until(lambda: sum(client["state"] == "waiting" for client in bouncer.command("SHOW CLIENTS")) > 1)
    bouncer.command("RESUME")
    assert (asking(), closes(pool)) == ([(1,)], {})


@pytest.mark.parametrize("mode", ["transaction", "session"])
def test_failover_between_poolers_that_replay_old_greetings(pair, mode):
    with PgBouncer(pair.primary, mode) as first, PgBouncer(pair.standby, mode) as second:
        both = first.conninfo(host="127.0.0.1,127.0.0.1", port=f"{first.port},{second.port}")
        with FailoverPool(both, pooler=mode, check_interval=BRISK) as pool:
            assert port_of(pool) == pair.primary.port
            pair.promote()
            writes_reach(pool, pair.primary)
            assert pool.metrics().failovers == 1


@pytest.mark.long
def test_failover_behind_a_pooler_that_keeps_its_clients(pair):
    with PgBouncer(pair.primary) as bouncer, FailoverPool(bouncer.conninfo(), pooler="transaction") as pool:
        assert port_of(pool) == pair.primary.port
        bouncer.command("PAUSE")
        pair.promote()
        bouncer.point(pair.primary)
        bouncer.command("RESUME")
        until(lambda: port_of(pool) == pair.primary.port and pool.metrics().failovers == 1)


CLIENT = """
import sys, syncpool
from concurrent.futures import ThreadPoolExecutor

pool = syncpool.ConnectionPool(sys.argv[1], pooler="transaction", min_size=100, timeout=120, ping_after=600)
pool.wait(120)
loans = [pool.getconn(settings={"app.tenant": f"{sys.argv[2]}-{n}"} if n % 2 else None, leak_threshold=None)
         for n in range(100)]
print(flush=True)
input()

def work(n):
    for _ in range(3):
        sql = "select nullif(current_setting('app.tenant', true), ''), pg_backend_pid() from pg_sleep(0.01)"
        tenant, pid = loans[n].execute(sql).fetchone()
        loans[n].commit()
        assert tenant == (f"{sys.argv[2]}-{n}" if n % 2 else None), tenant
    return pid

with ThreadPoolExecutor(100) as executor:
    print(*executor.map(work, range(100)))
"""


@pytest.mark.slow
def test_thousand_clients_share_twenty_backends(server):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4096), most))  # for PgBouncer, which inherits it
    with PgBouncer(server, default_pool_size=20, max_client_conn=1100) as bouncer:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [sys.executable, "-c", CLIENT, bouncer.conninfo()]
        clients = [subprocess.Popen([*command, str(n)], cwd=ROOT, text=True, **pipes) for n in range(10)]
        for client in clients:
            client.stdout.readline()
        connected = sum(row["database"] == "postgres" for row in bouncer.command("SHOW CLIENTS"))
        results = [result(150) for result in [in_thread(client.communicate, "\n") for client in clients]]
        assert [errors for _, errors in results] == [""] * 10
        pids = [pid for printed, _ in results for pid in printed.split()]
        assert connected == len(pids) == 1000
        assert 1 < len(set(pids)) <= len(backends(server)) <= 20


def test_trial_of_the_reset_leaves_a_shared_session_alone(server, bouncer, stranger, monkeypatch):
    """Some poolers number their clients, so the greeting could be a real server's."""
    monkeypatch.setattr("tests.testbed.hosts.proxy._invented", lambda key: b"\0\0\0\1" + key[4:])
    stranger.execute("select pg_advisory_lock(1)")
    with Proxy(server, bouncer.port) as proxy, ConnectionPool(proxy.conninfo()) as pool:
        with pytest.raises(ConnectionRejected, match="pooler="):
            pool.getconn()
        assert "pg_advisory_unlock_all" in proxy.statements[0]
    assert one(stranger, "select count(*) from pg_locks where locktype = 'advisory'") == 1


def test_new_direct_session_is_inspected_and_its_reset_tried_in_one_message(server):
    messages = []
    with psycopg.connect(server.conninfo(), autocommit=True) as conn:
        conn.execute("set work_mem = '7MB'")

        def execute(sql):
            messages.append(sql)
            return protocol.execute(conn.pgconn, sql, protocol.NEVER)

        assert path.inspect(conn.pgconn, Route(None), execute, trial=b"reset all").has_passed_trial
        assert (len(messages), one(conn, "show work_mem")) == (1, "7MB")


@pytest.mark.parametrize("settings", [None, {"app.tenant": "7"}])
def test_new_pool_waits_in_a_queue_that_is_longer_than_connect_timeout(make_pool, server, settings):
    with PgBouncer(server, default_pool_size=1) as bouncer:
        conninfo = bouncer.conninfo(connect_timeout=2)
        path._not_pgpool.clear()
        if settings:  # once the path is known, it is the trial of `settings` that meets the queue
            make_pool(conninfo, pooler="transaction", open=True).close()
        pool = make_pool(conninfo, pooler="transaction", settings=settings, timeout=30, max_size=1)

        def longest_wait():
            return max(row["maxwait"] + row["maxwait_us"] / 1e6 for row in bouncer.command("SHOW POOLS"))

        with psycopg.connect(conninfo) as stranger:
            stranger.execute("select 'the only backend is mine until I commit'")
            caller = in_thread(pool.query, TENANT)
            until(lambda: longest_wait() > 2.3 or pool.metrics().connect_errors)
        assert caller() == [("7" if settings else None,)]
        assert pool.metrics().connect_errors == 0
