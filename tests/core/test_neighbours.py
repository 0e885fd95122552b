"""Many pools in one process: they share a full server's slots, and an empty one has no thread."""

import logging
import math
import threading
import time
from contextlib import closing
from functools import partial

import psycopg
import pytest

from syncpool import ConnectionRejected, FailoverPool, PoolTimeout, Router
from syncpool._connect.refusals import is_out_of_slots, limit_holder
from syncpool._runtime.worker import Worker
from tests.testbed import new_server

from ..helpers import backends, closes, in_thread, pid_of, run_python, until


@pytest.fixture
def limited(server, role):
    """Gives the conninfo of a role that may have three connections."""
    server.sql(f"alter role {role} connection limit 3")
    yield partial(server.conninfo, user=role, password="sesame")
    server.sql(f"alter role {role} connection limit -1")


def threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("syncpool")]


def used(pool):
    pid_of(pool)
    return pool


def sizes(*pools):
    return [pool.metrics().total for pool in pools]


@pytest.mark.parametrize("options", [{}, {"min_size": 1}], ids=["default", "min_size"])
def test_longest_idle_connection_under_the_limit_is_given_up(make_pool, limited, options, caplog):
    other_role = used(make_pool())
    first, second, third = (used(make_pool(limited(), **options)) for _ in range(3))
    used(first)
    new = used(make_pool(limited(), **options))
    second._handle.local().maintenance.sweep()
    assert closes(second) == {"yielded": 1} and second.metrics().connecting == 0
    assert sizes(other_role, first, second, new) == [1, 1, 0, 1]
    assert pid_of(second) and closes(third) == {"yielded": 1}
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_server_is_recognised_under_another_name(make_pool, limited):
    pools = [used(make_pool(limited())) for _ in range(3)]
    assert pid_of(make_pool(limited(host="localhost"))) and closes(pools[0]) == {"yielded": 1}


def test_databases_limit_takes_only_that_databases_connections(make_pool, server, limited):
    server.sql("create database narrow connection limit 1")
    try:
        elsewhere, first = used(make_pool(limited())), used(make_pool(limited(dbname="narrow")))
        assert sizes(elsewhere, first, used(make_pool(limited(dbname="narrow")))) == [1, 0, 1]
    finally:
        server.sql("drop database narrow with (force)")


def test_servers_own_limit_takes_no_connection_to_another_server(make_pool):
    elsewhere = used(make_pool())
    with new_server() as small:
        small.alter(max_connections=5)
        small.stop("fast")
        small.start()
        pools = [used(make_pool(small.conninfo())) for _ in range(12)]
        assert closes(elsewhere) == {} and closes(pools[0]) == {"yielded": 1}


@pytest.mark.long
def test_failover_pool_with_a_list_of_hosts_gets_a_slot(pair):
    pair.primary.sql("create role tenant login password 'sesame' connection limit 2")
    pair.catch_up()
    hosts = {
        "host": f"{pair.primary.host},{pair.standby.host}",
        "port": f"{pair.primary.port},{pair.standby.port}",
    }
    pools = [FailoverPool(pair.primary.conninfo(user="tenant", password="sesame", **hosts)) for _ in range(6)]
    try:
        assert [pool.query("select pg_is_in_recovery()") for pool in pools] == [[(False,)]] * 6
    finally:
        for pool in pools:
            pool.close()


def test_threads_share_the_slots_of_many_pools(make_pool, limited):
    pools = [make_pool(limited(), timeout=30) for _ in range(8)]

    def visit(start):
        return [pools[(start + n) % 8].query("select %s::int", [n])[0][0] for n in range(16)]

    assert [wait() for wait in [in_thread(visit, 2 * n) for n in range(4)]] == [list(range(16))] * 4


def test_connection_that_is_lent_just_after_it_was_chosen_is_not_given_up(make_pool):
    pool = used(make_pool(max_size=1))
    connector = pool._handle.local().connector
    (chosen,) = until(lambda: connector.state.idle)
    with pool.connection() as conn:
        assert not connector.give_up(chosen)
        assert conn.execute("select 1").fetchone() == (1,)
    assert closes(pool) == {}


def test_loans_are_left_alone_and_the_error_says_that_the_server_is_full(make_pool, limited):
    busy, late = make_pool(limited()), make_pool(limited(), timeout=0.5)
    with busy.connection(), busy.connection(), busy.connection():
        late.open()
        until(lambda: late.metrics().connect_errors)  # a slow login could outlast the first timeout
        said = []
        while not any("fail at once" in text for text in said):
            with pytest.raises(PoolTimeout, match="the server is out of connection slots") as raised:
                pid_of(late)
            said.append(str(raised.value))
        assert "reached" not in "".join(said) and closes(busy) == {}
    until(late.health)
    assert set(closes(busy)) == {"yielded"}


@pytest.mark.parametrize(
    ("words", "holder"),
    [
        ('FATAL: too many connections for role "app"', "app"),
        ('FATAL: too many connections for database "a b"', "a b"),
        ("FATAL: zu viele Verbindungen von Rolle »app«", "app"),
        ("FATAL: trop de connexions pour le rôle « app »", "app"),
        ('FATAL: ロール"app"からの接続が多すぎます', "app"),
        ("FATAL: sorry, too many clients already", None),
        (
            "FATAL: remaining connection slots are reserved for roles with privileges of the "
            '"pg_use_reserved_connections" role',
            None,
        ),
        (
            "FATAL: remaining connection slots are reserved for roles with privileges of the "
            '"rds_reserved" role',
            None,
        ),
        ("FATAL: no more connections allowed (max_client_conn)", None),
    ],
)
def test_whose_limit_it_is_is_read_from_the_error(words, holder):
    error = f'connection failed: connection to server at "127.0.0.1", port 5432 failed: {words}'
    assert is_out_of_slots(psycopg.OperationalError(error)) and limit_holder(error) == holder


@pytest.mark.long
def test_last_connection_and_every_thread_go_after_five_unused_minutes(make_pool, server, skip_ahead):
    pool = make_pool()
    for number in (1, 2):
        used(pool)
        skip_ahead(240)
        pool._handle.local().maintenance.sweep()
        assert sizes(pool) == [1]
        skip_ahead(60)
        until(lambda: sizes(pool) == [0])
        # A monitor that has only now noticed the loan goes on checking for a few seconds.
        until(lambda: skip_ahead(0.1) or not (threads() or backends(server)))
        assert closes(pool) == {"idle": number}


@pytest.mark.parametrize("options", [{"min_size": 1}, {"max_idle": None}, {"max_idle": 900}], ids=str)
def test_connection_that_was_asked_for_stays(make_pool, skip_ahead, options):
    pool = used(make_pool(**options))
    skip_ahead(600)
    pool._handle.local().maintenance.sweep()
    assert sizes(pool) == [1] and closes(pool) == {}


def test_unused_pool_stops_trying_a_server_that_refuses_it(make_pool, server, skip_ahead):
    pool = make_pool(server.conninfo(dbname="dropped"))
    pool.open()
    until(lambda: pool.metrics().connect_errors)
    skip_ahead(360)
    until(lambda: skip_ahead(5) or not threads())


def test_empty_pool_that_was_refused_fills_after_a_resize(make_pool, server, role, skip_ahead):
    server.sql(f"alter role {role} nologin")
    pool = make_pool(server.conninfo(user=role, password="sesame"), min_size=0)
    with pytest.raises(ConnectionRejected):
        pid_of(pool)
    until(lambda: pool._handle.local().maintenance.worker.thread is None)
    server.sql(f"alter role {role} login")
    pool.resize(2, 2)
    skip_ahead(60)  # only once: a clock that kept jumping would time out each slow connect
    until(lambda: sizes(pool) == [2])


def test_pool_that_was_only_used_for_a_lock_keeps_no_thread(server):
    with closing(FailoverPool(server.conninfo(), check_interval=0.1)) as pool:
        with pool.lock("job") as lock:
            lock.check()
        until(lambda: not threads())


@pytest.mark.long
def test_pool_that_only_listens_has_no_thread_and_still_follows_a_failover(pair):
    moved = partial(pair.standby.sql, "notify jobs, 'moved'")
    with FailoverPool(pair.conninfo(), min_size=0, check_interval=0.1) as pool:
        with pool.listen("jobs", on_reconnect=moved) as listener:
            assert sizes(pool) == [0]
            until(lambda: not threads())
            pair.promote()
            assert [note.payload for note in listener.notifies(timeout=30, stop_after=1)] == ["moved"]


@pytest.mark.long
def test_empty_router_has_no_thread_and_serves_again(pair, skip_ahead):
    with Router(pair.primary.conninfo(), [pair.standby.conninfo()], check_interval=0.1) as router:
        for _ in range(2):
            with router.replica(fallback=False) as conn:
                assert conn.execute("select pg_is_in_recovery()").fetchone() == (True,)
            until(lambda: skip_ahead(60) or time.sleep(0.1) or not threads())


def test_start_is_not_lost_on_a_thread_that_is_about_to_end():
    class Owner:
        steps = 0

    def step(owner, message):
        owner.steps += 1
        if owner.steps == 1:
            worker.start()
        return math.inf

    owner = Owner()
    worker = Worker("syncpool-test", owner, step)
    worker.start()
    until(lambda: owner.steps == 2 and not threads())


@pytest.mark.long
@pytest.mark.parametrize("way", ["gevent", "fork"])
def test_slots_threads_and_names_in_another_kind_of_process(limited, pool_class, way):
    source = """
        import os, sys, warnings
        warnings.simplefilter("ignore")
        if sys.argv[3] == "gevent":
            import gevent.monkey; gevent.monkey.patch_all()
        import threading, time, syncpool
        from syncpool._runtime.clock import Clock
        from tests.helpers import until
        pools = [getattr(syncpool, sys.argv[2])(sys.argv[1]) for _ in range(6)]
        parents = pools[0].query("select pg_backend_pid()")
        if sys.argv[3] == "fork" and (child := os.fork()):
            assert os.waitpid(child, 0)[1] == 0 and pools[0].query("select pg_backend_pid()") == parents
            sys.exit()
        for pool in pools * 2:
            with pool.connection(label="job") as conn:
                assert conn.execute("show application_name").fetchone()[0].endswith(f":{os.getpid()}")
                assert [loan.label for loan in pool.loans()] == ["job"]
        skipped = [1, 1, 1]
        Clock.now = lambda: time.monotonic() + 100 * len(skipped)
        until(lambda: not any(pool.metrics().total for pool in pools))
        until(lambda: skipped.append(1) or not [t for t in threading.enumerate() if "syncpool" in t.name])
        print(pools[0].query("select 1"))
    """
    assert run_python(source, limited(), pool_class.__name__, way).strip() == "[(1,)]"
