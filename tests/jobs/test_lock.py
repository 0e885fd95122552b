"""`pool.lock()`: one holder at a time, and no commit without it."""

import contextvars
import itertools
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack

import flask
import psycopg
import pytest
import sqlalchemy
from sqlalchemy.orm import Session

import syncpool
from syncpool import LockLost, LockUnavailable
from syncpool._jobs import link, lock
from syncpool.flask import SyncPool
from tests.testbed import PgBouncer, Pgpool

from ..helpers import PATIENCE, backends, ids, in_thread, run_python, stopped, terminate, until

pytestmark = pytest.mark.usefixtures("table")
INSERT = "insert into t values (1)"
HOLDERS = "select pid from pg_locks where locktype = 'advisory' and objsubid = 1"
#: It is anchored, or it would match the last session that has asked this, which may not have ended yet.
HAS_TRIED = "query like 'select case when %pg_try_advisory_lock%'"


def holders(server):
    return [pid for (pid,) in server.sql(HOLDERS)]


@pytest.fixture(params=["direct", "transaction", "session"])
def any_route(request, make_pool, server):
    """Makes pools, straight to the server and through PgBouncer."""
    with ExitStack() as stack:
        if request.param == "direct":
            yield make_pool
            return
        conninfo = stack.enter_context(PgBouncer(server, request.param)).conninfo()
        yield lambda **options: stack.enter_context(make_pool(conninfo, pooler=request.param, **options))


@pytest.fixture
def no_heartbeat(monkeypatch):
    """Leaves a loss for the commit or the check itself to find."""
    monkeypatch.setattr(lock.Lock, "_beat", lambda self, message: None)


@pytest.mark.parametrize(
    ("name", "key"), [("nightly", 3043134503785307926), ("nächtlich", None), (-1, -1), (2**63 - 1, 2**63 - 1)]
)
def test_key_is_what_other_programs_lock_on(pool, server, name, key):
    in_sql = "select ('x' || left(encode(sha256(convert_to(%s, 'UTF8')), 'hex'), 16))::bit(64)::bigint"
    with pool.lock(name) as held:
        assert held.key == (server.sql(in_sql, [name])[0][0] if isinstance(name, str) else key)
        assert key in (None, held.key)
        assert server.sql("select pg_try_advisory_lock(%s::bigint)", [held.key]) == [(False,)]
        pool.query(INSERT)
    assert (holders(server), ids(server)) == ([], [1])


@pytest.mark.parametrize("name", [None, 1.5, True, b"x", "", "x" * 201, 2**63])
def test_a_bad_name_is_refused(pool, name):
    with pytest.raises((TypeError, ValueError), match="lock's"):
        pool.lock(name)


def test_it_is_refused_as_a_decorator(pool):
    with pytest.raises(TypeError, match="not a decorator"):
        pool.lock("job")(lambda: (yield))


def test_its_block_is_refused_a_second_use(pool):
    with (block := pool.lock("job")):
        pass
    with pytest.raises(RuntimeError, match="for each use"), block:
        pass


def test_second_holder_is_refused_by_name_or_waits(any_route, server, monkeypatch):
    first, second, connect = any_route(name="first"), any_route(), link.Link.connect
    # The deadline is to end the wait for the lock, and not a connect that happens to be slow.
    monkeypatch.setattr(link.Link, "connect", lambda self, deadline: connect(self, deadline + PATIENCE))

    def wait_for_it():
        with second.lock("job", timeout=PATIENCE):
            return True

    with first.lock("job"):
        with pytest.raises(
            LockUnavailable, match=f"'job' is held by backend pid {holders(server)[0]}, .*first"
        ):
            second.lock("job").__enter__()
        with pytest.raises(LockUnavailable), syncpool.deadline(0.3):
            second.lock("job", timeout=None).__enter__()
        waiter = in_thread(wait_for_it)
        with second.lock("other"):
            assert not waiter.done()
    assert waiter()


def test_lock_outlasts_every_timeout_takes_no_slot_and_holds_no_snapshot(any_route, server, caplog):
    limits = dict.fromkeys(("idle_session_timeout", "idle_in_transaction_session_timeout"), "300ms")
    pool = any_route(max_size=1, leak_threshold=0.5, max_lifetime=0.5)
    with psycopg.connect(server.conninfo(), autocommit=True) as admin:
        for name, value in limits.items():
            admin.execute(f"alter role postgres set {name} = '{value}'")
        try:
            with pool.lock("job") as held:
                admin.execute("alter role postgres reset all; select pg_sleep(1.5)")
                xmin = f"select backend_xmin, backend_xid from pg_stat_activity where pid in ({HOLDERS})"
                until(lambda: server.sql(xmin) == [(None, None)])
                held.check()
                assert pool.metrics().leaks == 0  # before the loan, which a busy machine can make a leak
                pool.run(lambda conn: conn.execute(INSERT))
        finally:
            admin.execute("alter role postgres reset all")
    assert ids(server) == [1]


def at_exit(pool):
    with pool.connection() as conn:
        conn.execute(INSERT)


def by_commit(pool):
    with pool.connection() as conn:
        conn.execute(INSERT)
        conn.commit()


def by_sql(pool):
    with pool.connection() as conn:
        conn.execute(INSERT)
        conn.execute("commit")


def by_block(pool):
    with pool.connection() as conn, conn.transaction():
        conn.execute(INSERT)


def in_pipeline(pool):
    with pool.connection() as conn, conn.pipeline():
        conn.execute(INSERT)
        conn.commit()


def in_autocommit(work):
    def run(pool):
        with pool.connection() as conn:
            conn.autocommit = True
            work(conn)

    return run


def by_orm(pool):
    try:
        with Session(syncpool.sqlalchemy.create_engine(pool)) as session, session.begin():
            session.execute(sqlalchemy.text(INSERT))
    except sqlalchemy.exc.OperationalError as error:
        raise error.orig from None


def copy_in(conn):
    with conn.cursor().copy("copy t (id) from stdin") as copy:
        copy.write_row([1])


COMMITS = {
    **{way.__name__: way for way in (at_exit, by_commit, by_sql, by_block, in_pipeline, by_orm)},
    "query": lambda pool: pool.query(INSERT),
    "run": lambda pool: pool.run(lambda conn: conn.execute(INSERT)),
    "autocommit": in_autocommit(lambda conn: conn.execute(INSERT)),
    "script": in_autocommit(lambda conn: conn.execute(f"begin; {INSERT}; commit")),
    "read_only": in_autocommit(lambda conn: (conn.set_read_only(True), conn.execute(INSERT))),
    "executemany": in_autocommit(lambda conn: conn.cursor().executemany("insert into t values (%s)", [[1]])),
    "stream": in_autocommit(lambda conn: list(conn.cursor().stream(f"{INSERT} returning id"))),
    "copy": in_autocommit(copy_in),
    "thread": lambda pool: in_thread(contextvars.copy_context().run, at_exit, pool)(),
}


@pytest.mark.parametrize("settings", [None, {"app.job": "nightly"}], ids=["plain", "settings"])
def test_each_kind_of_commit_works_under_the_lock_and_not_after_its_loss(
    any_route, server, no_heartbeat, settings
):
    pool, outcomes = any_route(settings=settings, max_size=1), {}
    for name, commit in COMMITS.items():
        with pytest.raises(LockLost, match="'job' has been lost"), pool.lock("job"):
            commit(pool)
            committed = server.sql("delete from t returning id")
            terminate(server, *holders(server))
            with pytest.raises(LockLost):
                commit(pool)
            outcomes[name] = committed, ids(server)
    assert outcomes == dict.fromkeys(COMMITS, ([(1,)], []))
    assert pool.metrics().connects == 1


def is_blocked(server):
    return server.sql("select pid from pg_locks where not granted")


def test_the_next_holder_waits_for_a_commit_that_is_under_way(any_route, server, no_heartbeat):
    first, second, found = any_route(), any_route(), {}
    server.sql(
        "create or replace function gate() returns trigger language plpgsql "
        "as 'begin perform pg_advisory_xact_lock(0, 0); return null; end'; "
        "create constraint trigger gate after insert on t initially deferred "
        "for each row execute function gate()"
    )
    ways = {name: commit for name, commit in COMMITS.items() if name != "script"}
    with psycopg.connect(server.conninfo()) as gate:
        for name, commit in ways.items():
            with pytest.raises(LockLost), first.lock("job"):
                [holder] = holders(server)
                gate.execute("select pg_advisory_xact_lock(0, 0)")
                committer = in_thread(contextvars.copy_context().run, commit, first)
                until(lambda: is_blocked(server))
                terminate(server, holder)
                try:
                    with pytest.raises(LockUnavailable, match="backend pid"), second.lock("job"):
                        pass
                finally:
                    gate.rollback()
                with second.lock("job", timeout=PATIENCE):
                    found[name] = server.sql("delete from t returning id")
                committer()
    assert found == {name: [(1,)] for name in ways}


def mid_pipeline(conn, lose):
    with conn.pipeline():
        conn.execute("select 1")
        conn.execute(INSERT)
        lose()


def mid_copy(conn, lose):
    with conn.cursor().copy("copy t (id) from stdin") as copy:
        copy.write_row([1])
        lose()


def mid_executemany(conn, lose):
    def rows():
        yield [1]
        lose()

    conn.cursor().executemany("insert into t values (%s)", rows())


def mid_statement(conn, lose):
    conn.execute(f"insert into t select count(pg_terminate_backend(pid, 9000)) from ({HOLDERS}) holders")


@pytest.mark.parametrize("work", [mid_pipeline, mid_copy, mid_executemany, mid_statement])
def test_autocommit_work_that_outlasts_the_lock_is_rolled_back(any_route, server, no_heartbeat, work):
    pool = any_route()
    with pytest.raises(LockLost), pool.lock("job"), pool.connection() as conn:
        conn.autocommit = True
        work(conn, lambda: terminate(server, *holders(server)))
    assert ids(server) == []


def test_what_cannot_run_in_a_transaction_is_checked_beforehand(pool, server, no_heartbeat):
    texts = ["vacuum t", "create index concurrently on t (id)", f"do $$ begin {INSERT}; commit; end $$"]
    with pytest.raises(LockLost), pool.lock("job"):
        for text in texts:
            pool.query(text)
        terminate(server, *holders(server))
        for text in texts:
            with pytest.raises(LockLost):
                pool.query(text)
        with pytest.raises(LockLost), pool.connection() as conn:
            conn.execute("rollback; insert into t values (2)")
    assert ids(server) == [1]


def test_a_write_under_the_lock_cannot_be_committed_after_the_block(pool, server):
    with pytest.raises(LockLost, match="commit inside"), pool.connection() as conn, pool.lock("job"):
        conn.execute(INSERT)
    with pool.connection() as conn:
        with pool.lock("job"):
            conn.execute("insert into t values (2)")
            conn.commit()
            conn.execute("select 1")
        conn.execute("insert into t values (3)")
    assert ids(server) == [2, 3]


@pytest.mark.parametrize("releases", [False, True])
def test_a_flask_command_must_commit_inside_the_block(server, releases):
    app = flask.Flask(__name__)
    app.config["SYNCPOOL_URL"] = server.conninfo()
    db = SyncPool(app)

    @app.cli.command()
    def job():
        with db.pool.lock("job"):
            db.connection.execute(INSERT)
            if releases:
                db.release()

    with db.pool:
        error = app.test_cli_runner().invoke(job).exception
    assert (type(error), ids(server)) == ((type(None), [1]) if releases else (LockLost, []))


def test_an_orms_retries_end_when_the_lock_goes_with_the_connection(pool, server, no_heartbeat):
    calls = []

    def work(session):
        calls.append(session.scalar(sqlalchemy.text(f"{INSERT} returning pg_backend_pid()")))
        if len(calls) == 1:
            terminate(server, *calls, *holders(server))

    sessions = sqlalchemy.orm.sessionmaker(syncpool.sqlalchemy.create_engine(pool))
    with pytest.raises(sqlalchemy.exc.OperationalError) as caught, pool.lock("job"):
        syncpool.sqlalchemy.run(sessions, work, attempts=10)
    assert (type(caught.value.orig), len(calls), ids(server)) == (LockLost, 2, [])


def test_a_django_command_commits_only_under_the_lock(server):
    program = """
        import sys, django, psycopg, syncpool
        from django.conf import settings
        from django.core.management import BaseCommand, call_command
        from django.db import OperationalError, connection, transaction

        given = psycopg.conninfo.conninfo_to_dict(sys.argv[1])
        entry = {"ENGINE": "syncpool.django", "NAME": given.pop("dbname"), "OPTIONS": given}
        settings.configure(DATABASES={"default": entry})
        django.setup()

        def insert(number):
            try:
                connection.cursor().execute("insert into t values (%s)", [number])
            except OperationalError as error:
                print(type(error.__cause__).__name__)

        class Command(BaseCommand):
            def handle(self, **options):
                insert(1)
                try:
                    with transaction.atomic(), connection.pool.lock("job"):
                        insert(-1)
                except OperationalError as error:
                    print(type(error.__cause__).__name__)
                try:
                    with connection.pool.lock("job"):
                        insert(2)
                        transaction.atomic(lambda: insert(3))()
                        with psycopg.connect(sys.argv[1]) as other:
                            other.execute(f"select pg_terminate_backend(pid, 9000) from ({sys.argv[2]}) h")
                        insert(-2)
                except syncpool.LockLost:
                    insert(4)

        call_command(Command())
    """
    assert (run_python(program, server.conninfo(), HOLDERS), ids(server)) == ("LockLost\n" * 2, [1, 2, 3, 4])


def test_a_routers_replica_is_not_asked_for_the_lock(pair):
    with syncpool.Router(pair.primary.conninfo(), [pair.standby.conninfo()]) as router:

        def is_read_on_replica(autocommit):
            with router.replica() as conn:
                conn.autocommit = autocommit
                return conn.execute("select pg_is_in_recovery(), pg_typeof(1)").fetchone()[0]

        with router.pool.lock("job"):
            # The replica serves once it has all that was committed before the lock.
            until(lambda: is_read_on_replica(False) and is_read_on_replica(True))
            router.pool.query(INSERT)
    assert ids(pair.primary) == [1]


def test_locks_may_end_in_any_order(pool, server):
    def job():
        with ExitStack() as first:
            first.enter_context(pool.lock("first"))
            with pool.lock("second"):
                first.close()
                pool.query(INSERT)
        pool.query("insert into t values (2)")

    in_thread(job)()
    assert ids(server) == [1, 2]


def test_the_next_holder_on_a_poolers_same_session_is_not_taken_for_this_one(make_pool, server, no_heartbeat):
    def next_run(pid):
        with other.lock("job", timeout=PATIENCE):
            assert holders(server) == [pid]
            with pytest.raises(LockLost):
                context.run(conn.commit)

    with PgBouncer(server, "session") as bouncer:
        pool, other = (make_pool(bouncer.conninfo(), pooler="session", min_size=0) for _ in range(2))
        with pytest.raises(LockLost), pool.connection() as conn, pool.lock("job") as held:
            conn.execute(INSERT)
            context, (pid,) = contextvars.copy_context(), holders(server)
            held._link.disconnect()
            until(
                lambda: (
                    not holders(server) and any(r["state"] == "idle" for r in bouncer.command("show servers"))
                )
            )
            in_thread(next_run, pid)()
        pool.close()
    assert ids(server) == []


def test_a_signal_handler_may_check_during_a_check(make_pool, relay, no_heartbeat):
    def handler(*args):
        calls.append(held.check())
        relay.thaw()

    calls, previous, main = [], signal.signal(signal.SIGUSR1, handler), threading.get_ident()
    try:
        with make_pool(relay.conninfo).lock("job") as held:
            relay.freeze()
            sender = in_thread(
                lambda: (
                    until(lambda: not held._link.is_connected) and signal.pthread_kill(main, signal.SIGUSR1)
                )
            )
            held.check()
            sender()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert calls == [None]


def test_a_waiter_follows_the_primary(pair):
    promoted = pair.standby  # the waiter may get there before `promote` returns

    def wait_for_it():
        with pool.lock("job", timeout=PATIENCE):
            return len(holders(promoted))

    with syncpool.FailoverPool(pair.conninfo(), check_interval=0.1) as pool:
        with psycopg.connect(pair.primary.conninfo()) as conn:
            conn.execute("select pg_advisory_lock(%s)", [lock.key_of("job")])
            waiter = in_thread(wait_for_it)
            until(lambda: backends(pair.primary, HAS_TRIED))
            pair.promote()
            assert waiter() == 1


def test_a_failover_loses_the_lock_even_if_the_new_primary_cannot_be_asked(pair, no_heartbeat, monkeypatch):
    with syncpool.FailoverPool(pair.conninfo(), check_interval=0.1) as pool:
        with pytest.raises(LockLost), pool.lock("job") as held:
            pair.promote()
            until(lambda: pool.query("select 1") and pool.metrics().failovers)
            pair.primary.stop()
            monkeypatch.setattr(lock, "SILENCE", 0.1)
            with pytest.raises(LockLost, match="no connection in time"):
                held.check()


def test_a_loss_stops_only_the_block_and_only_this_pool(make_pool, server, no_heartbeat):
    pool, other = make_pool(), make_pool()
    with pytest.raises(LockLost), pool.lock("job") as held:
        conn = pool.getconn()
        terminate(server, *holders(server))
        with pytest.raises(LockLost):
            held.check()
        in_thread(pool.query, "insert into t values (1)")()
        other.query("insert into t values (2)")
        conn.execute("insert into t values (0)")
        with pytest.raises(LockLost):  # it was borrowed in the block
            in_thread(conn.commit)()
    conn.execute("insert into t values (3)")
    conn.commit()
    pool.putconn(conn)
    assert ids(server) == [1, 2, 3]


def test_the_blocks_own_error_is_not_hidden_and_check_fails_afterwards(pool, server):
    with pytest.raises(KeyError), pool.lock("job") as held:
        raise KeyError
    assert holders(server) == []
    with pytest.raises(LockLost, match="block has ended"):
        held.check()


@pytest.mark.long
def test_a_dead_link_is_noticed_by_the_heartbeat(make_pool, relay, monkeypatch):
    pool = make_pool(relay.conninfo)
    with pytest.raises(LockLost, match="did not answer"), pool.lock("job") as held:
        relay.freeze()
        until(lambda: held._why_lost)
        relay.thaw()


def test_locks_session_is_named_apart_from_the_pools(pool, server):
    with pool.lock("nightly"), pool.connection() as conn:
        [name] = conn.execute("show application_name").fetchone()
        holders = "select distinct application_name from pg_stat_activity join pg_locks using (pid)"
        assert server.sql(f"{holders} where locktype = 'advisory'") == [(f"{name} job",)]


def test_replacing_the_pools_connections_loses_no_lock(pool, server):
    with pool.lock("job") as held:
        pool.drain()
        held.check()
        pool.query(INSERT)
    assert ids(server) == [1]


@pytest.mark.parametrize("kind", [syncpool.ConnectionPool, syncpool.FailoverPool, syncpool.Router])
def test_closing_the_pool_loses_no_lock(server, kind):
    made = kind(server.conninfo())
    with getattr(made, "pool", made).lock("job") as held:
        made.close()
        held.check()
        assert len(holders(server)) == 1


def test_a_deadline_that_leaves_no_time_to_connect_is_named(make_pool, relay):
    relay.hang_new = True
    with pytest.raises(syncpool.PoolTimeout, match="before the deadline"), syncpool.deadline(0):
        make_pool(relay.conninfo).lock("job").__enter__()
    relay.thaw()


def test_a_pooler_that_the_pool_is_not_told_of_is_refused(make_pool, server):
    with PgBouncer(server) as bouncer, make_pool(bouncer.conninfo()) as pool:
        with pytest.raises(syncpool.ConnectionRejected, match="pooler="), pool.lock("job"):
            pass


def test_lock_works_behind_pgpool(server):
    with Pgpool(server) as pgpool, syncpool.ConnectionPool(pgpool.conninfo()) as pool, pool.lock("job"):
        pool.query(INSERT)
        assert (len(holders(server)), ids(server)) == (1, [1])


def test_server_that_is_down_is_a_timeout(make_pool, server):
    with stopped(server), pytest.raises(syncpool.PoolTimeout), make_pool(timeout=link.POLL).lock("job"):
        pass


#: Takes the lock as soon as it can, and then commits its name at each line of input.
JOB = """
import ctypes, sys, syncpool
pool = getattr(syncpool, sys.argv[1])(sys.argv[2], timeout=30)
try:
    with pool.lock("job", timeout=None) as lock:
        print("locked", flush=True)
        for line in sys.stdin:
            try:
                if line.strip() == "check":
                    lock.check()
                elif line.strip() == "compute":  # a call that keeps the GIL for longer than the link's limit
                    ctypes.PyDLL(None).sleep(4)
                else:
                    pool.run(lambda conn: conn.execute("insert into t values (%s)", [int(line)]), attempts=10)
                print("done", flush=True)
            except syncpool.CommitOutcomeUnknown:  # a failover has been announced during the commit
                print("unknown", flush=True)
except syncpool.LockLost:
    print("lost", flush=True)
"""


@pytest.fixture
def start_job():
    with ExitStack() as stack:

        def start(cls, conninfo):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            command = [sys.executable, "-c", JOB, cls.__name__, conninfo]
            process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            stack.callback(process.kill)

            def tell(line=None):
                if line is not None:
                    print(line, file=process.stdin, flush=True)
                return process.stdout.readline().strip()

            process.tell = tell
            return process

        yield start


@pytest.mark.long
def test_a_killed_holder_hands_the_lock_to_the_next_process(pool_class, server, start_job):
    first = start_job(pool_class, server.conninfo())
    assert (first.tell(), first.tell(1)) == ("locked", "done")
    second = start_job(pool_class, server.conninfo())
    until(lambda: backends(server, HAS_TRIED) - set(holders(server)))
    first.kill()
    assert (second.tell(), second.tell(2), ids(server)) == ("locked", "done", [1, 2])


@pytest.mark.long
def test_an_answer_that_came_while_the_job_kept_the_gil_is_no_silence(pool_class, relay, start_job):
    job = start_job(pool_class, relay.conninfo)
    assert job.tell() == "locked"
    relay.delay, relay.recording = 0.5, True
    until(lambda: b"select 1\0" in relay.sent)
    assert (job.tell("compute"), job.tell("check")) == ("done", "done")


@pytest.mark.parametrize("step", ["check", 3])
def test_after_a_restart_only_the_new_holder_commits(pool_class, server, start_job, step):
    first = start_job(pool_class, server.conninfo())
    assert (first.tell(), first.tell(1)) == ("locked", "done")
    second = start_job(pool_class, server.conninfo())
    with stopped(server, "immediate"):
        pass
    assert (second.tell(), first.tell(step), second.tell(2)) == ("locked", "lost", "done")
    assert ids(server) == [1, 2]


@pytest.mark.long
@pytest.mark.parametrize("step", ["check", 3])
def test_after_a_failover_that_leaves_the_old_primary_up_the_old_holder_stops(pair, start_job, step):
    first = start_job(syncpool.FailoverPool, pair.conninfo())
    assert (first.tell(), first.tell(1)) == ("locked", "done")
    pair.catch_up()
    pair.promote()
    second = start_job(syncpool.FailoverPool, pair.conninfo())
    assert (second.tell(), second.tell(2)) == ("locked", "done")
    assert until(lambda: first.tell(step) == "lost")
    assert ids(pair.primary) == [1, 2]


@pytest.mark.long
def test_a_forked_child_works_under_its_parents_lock_and_cannot_release_it(server, pool_class):
    program = """
        import os, sys, warnings, syncpool
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        pool = getattr(syncpool, sys.argv[2])(sys.argv[1])

        def in_child(work):
            if not (child := os.fork()):
                try:
                    work()
                except syncpool.LockLost:
                    print("lost", flush=True)
                sys.exit()  # which leaves the block
            os.waitpid(child, 0)

        try:
            with pool.lock("job") as lock:
                in_child(lambda: (lock.check(), pool.query("insert into t values (1)")))
                lock.check()
                with syncpool.ConnectionPool(sys.argv[1]) as other:
                    other.query("select pg_terminate_backend(pid, 9000) from pg_locks where objsubid = 1")
                in_child(lock.check)
                in_child(lambda: pool.query("insert into t values (2)"))
        except syncpool.LockLost:
            print("lost")
    """
    assert (run_python(program, server.conninfo(), pool_class.__name__), ids(server)) == ("lost\n" * 3, [1])


def test_a_heartbeat_that_a_gevent_child_inherits_does_not_lose_it_the_lock(server, relay, pool_class):
    program = """
        from gevent import monkey; monkey.patch_all()
        import os, sys, syncpool
        from tests.helpers import until
        pool = getattr(syncpool, sys.argv[2])(sys.argv[1], timeout=30)
        with pool.lock("job") as lock:
            until(lambda: not lock._link.is_connected)
            if not (child := os.fork()):
                until(lambda: not lock._is_asking)
                pool.query("insert into t values (1)")
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """
    relay.delay = 0.05
    run_python(program, relay.conninfo, pool_class.__name__)
    assert ids(server) == [1]


def test_greenlets_take_turns_and_listen(server, pool_class):
    program = """
        from gevent import monkey; monkey.patch_all()
        import gevent, sys, syncpool
        pool, order = getattr(syncpool, sys.argv[2])(sys.argv[1], timeout=30), []

        def job(number):
            with pool.lock("job", timeout=30):
                order.append(number)
                pool.query("select pg_notify('done', %s), pg_sleep(0.05)", [str(number)])
                order.append(number)

        with pool.listen("done") as listener:
            reader = gevent.spawn(lambda: [int(note.payload) for note in listener.notifies(stop_after=3)])
            gevent.joinall([gevent.spawn(job, number) for number in range(3)], raise_error=True)
            print(order[::2] == order[1::2] == reader.get())
    """
    assert run_python(program, server.conninfo(), pool_class.__name__) == "True\n"


def test_stream_that_its_view_has_started_commits_nothing_without_its_lock(server):
    app = flask.Flask(__name__)
    app.config["SYNCPOOL_URL"] = server.conninfo()
    pool = SyncPool(app).pool

    def steps():
        with pool.lock("job"):
            yield "started"
            terminate(server, *holders(server))
            pool.query(INSERT)

    @app.get("/")
    def view():
        body = steps()
        return itertools.chain([next(body)], body)

    with pool, pytest.raises(LockLost):
        app.test_client().get("/", buffered=True)
    assert ids(server) == []
