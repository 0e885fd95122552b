"""A query doesn't outlive the process that was interrupted while it ran."""

import pytest

from tests.testbed import Relay

from ..helpers import backends, in_thread, run_python, sleeping, terminate, until

PRELUDE = """
import os, resource, signal, sys, threading, time, psycopg, syncpool
pool = getattr(syncpool, sys.argv[2])(sys.argv[1], min_size=1, timeout=30, open=True)
watcher = psycopg.connect(sys.argv[1], autocommit=True)
def until_sleeping():
    while not watcher.execute("select 1 from pg_stat_activity where wait_event = 'PgSleep'").fetchall():
        time.sleep(0.01)
def use_up_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    try:
        while True:
            os.dup(0)
    except OSError:
        pass
def give_up(*args):
    raise TimeoutError
signal.signal(signal.SIGUSR1, give_up)
def interrupt_soon():
    main = threading.get_ident()
    threading.Thread(target=lambda: (until_sleeping(), signal.pthread_kill(main, signal.SIGUSR1))).start()
SLEEP = "select pg_sleep(600)"
"""


@pytest.fixture
def run(server, pool_class):
    def run(source, first=""):
        with Relay((server.host, server.port)) as relay:
            run_python(first + PRELUDE + source, server.conninfo(port=relay.port), pool_class.__name__)
            until(lambda: not backends(server))

    return run


@pytest.mark.parametrize(
    ("query", "ending"),
    [
        ("pool.query(SLEEP)", ""),
        ("pool.query(SLEEP)", "pool.close(); os._exit(0)"),
        ("conn = pool.getconn(); conn.execute(SLEEP)", ""),
        ("conn = pool.getconn(); conn.execute(SLEEP)", "pool.close(); os._exit(0)"),
        ("pool.query('select 1'); use_up_descriptors(); pool.query(SLEEP)", "os._exit(0)"),
    ],
)
def test_query_that_a_signal_handler_interrupts_is_cancelled(run, query, ending):
    quiet = "import logging; logging.disable()\n"
    run(f"interrupt_soon()\ntry:\n    {query}\nexcept TimeoutError:\n    {ending or 'pass'}", quiet)


@pytest.mark.parametrize("ending", ["pass", "pool.close(); os._exit(0)"])
def test_query_that_gevent_interrupts_is_cancelled(run, ending):
    source = f"""
job = gevent.getcurrent()
gevent.spawn(lambda: (until_sleeping(), gevent.kill(job, gevent.Timeout())))
try:
    pool.query(SLEEP)
except gevent.Timeout:
    {ending}
"""
    run(source, "import gevent, gevent.monkey; gevent.monkey.patch_all()")


def test_cut_wakes_the_borrower_and_cancels_when_no_descriptor_is_free(run):
    source = """
def borrow():
    try:
        pool.query(SLEEP)
    except syncpool.CommitOutcomeUnknown:
        pass
borrower = threading.Thread(target=borrow)
borrower.start()
until_sleeping()
use_up_descriptors()
pool.close(0)
borrower.join()
os._exit(0)
"""
    run(source, "import logging; logging.disable()\n")


def test_signal_handler_that_returns_the_connection_ends_the_query(run):
    source = """
import socket
conn, reused = pool.getconn(), []
signal.signal(signal.SIGUSR1, lambda *args: (pool.putconn(conn), reused.extend(socket.socketpair())))
interrupt_soon()
try:
    conn.execute(SLEEP)
except psycopg.OperationalError:
    os._exit(0)
os._exit(1)
"""
    run(source, "import logging; logging.disable()\n")


@pytest.mark.parametrize(
    "first", ["", "import gevent.monkey; gevent.monkey.patch_all()"], ids=["threads", "gevent"]
)
def test_cancel_that_gets_no_answer_holds_up_nothing_else(server, relay, tmp_path, first):
    """This can fail only on a libpq older than 17, which `make test-c` has."""
    source = """
def until_told(word):
    while not os.path.exists(os.path.join(sys.argv[3], word)):
        time.sleep(0.01)
def borrow():
    try:
        pool.query(SLEEP)
    except psycopg.OperationalError:
        pass
threading.Thread(target=borrow).start()
until_told("frozen")
pool.close(0)
until_told("cancel has come")
os._exit(0)
"""
    program = f"{first}\nimport logging; logging.disable(){PRELUDE}{source}"
    done = in_thread(run_python, program, relay.conninfo, "ConnectionPool", tmp_path, patience=20)
    pids = sleeping(server)
    try:
        relay.hang_new, links = True, len(relay.links)
        (tmp_path / "frozen").touch()
        until(lambda: len(relay.links) > links)
        (tmp_path / "cancel has come").touch()
        done()
    finally:
        terminate(server, *pids)


def test_cancel_works_when_the_program_has_loaded_libpq_itself(run):
    first = "import ctypes.util, logging; logging.disable()\n"
    first += "ctypes.CDLL(ctypes.util.find_library('pq'), ctypes.RTLD_GLOBAL)\n"
    first += "import os; os.environ.setdefault('PSYCOPG_IMPL', 'python')\n"
    run("interrupt_soon()\ntry:\n    pool.query(SLEEP)\nexcept TimeoutError:\n    pass", first)


@pytest.mark.parametrize("hook", ["detach_inherited", "end_at_exit"])
def test_sessions_can_be_listed_while_another_thread_connects(server, hook):
    source = """
from syncpool._session import session
pools = []
def connect_meanwhile(frame, event, argument):
    if len(pools) < 8:
        pools.append(syncpool.ConnectionPool(sys.argv[1]))
        thread = threading.Thread(target=pools[-1].wait)
        thread.start()
        thread.join()
sys.settrace(connect_meanwhile)
getattr(session, sys.argv[3])()
sys.settrace(None)
assert pools
"""
    run_python(PRELUDE + source, server.conninfo(), "ConnectionPool", hook)


def test_handshake_gives_up_on_a_host_that_never_answers():
    """A socket whose queue is full ignores new clients. libpq would block if it were told to go on."""
    program = """
        import socket
        from psycopg import pq
        from syncpool._runtime.clock import Clock
        from syncpool._session import protocol
        with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
            with socket.create_connection(full.getsockname()):
                conn = pq.PGconn.connect_start(b"host=127.0.0.1 port=%d" % full.getsockname()[1])
                try:
                    protocol.handshake(conn.connect_poll, conn, Clock.now() + 0.2)
                except protocol.NoAnswer:
                    print(pq.ConnStatus(conn.status).name)
    """
    assert run_python(program) == "STARTED\n"
