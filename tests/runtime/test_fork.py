"""A forked child gets sessions of its own, and can't disturb its parent's."""

import os

import pytest

from syncpool._runtime import fork

from ..helpers import AS_MACOS, AS_UWSGI_MASTER, run_python

PRELUDE = """
import ctypes, gc, os, signal, socket, sys, threading, warnings
import psycopg, syncpool

warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
conninfo, class_name, how = sys.argv[1:]
if how == "macOS":
    syncpool._runtime.fork._page_wiped_on_fork = lambda: None

def fork():
    if how == "hooks":
        return os.fork()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("syncpool")]
    return ctypes.PyDLL(None).fork()  # runs none of Python's at-fork hooks, as in uWSGI

pool = getattr(syncpool, class_name)(conninfo, min_size=2, open=True)

def pids():
    with pool.connection() as a, pool.connection() as b:
        return {conn.execute("select pg_backend_pid()").fetchone()[0] for conn in (a, b)}

def reap(child):
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0, f"the child ended with {status}"

def refused(use):
    try:
        use()
    except psycopg.InterfaceError as error:
        return "forked" in str(error)

def parent_is_whole():
    assert pids() == ours and pool.metrics().connects == 2
    print("whole")

ours = pids()
"""


@pytest.fixture(params=["hooks", "no hooks", "macOS"])
def run(request, server, pool_class):
    def run(source):
        lines = [line.removeprefix(" " * 8) for line in source.splitlines()]
        script = PRELUDE + "\n".join(lines) + "\nparent_is_whole()"
        if request.param == "macOS":  # which has neither inodes for sockets nor pages that a fork wipes
            script = AS_MACOS + script
        if request.param != "hooks":
            script = AS_UWSGI_MASTER + script
        assert run_python(script, server.conninfo(), pool_class.__name__, request.param) == "whole\n"

    return run


def test_children_get_sessions_of_their_own_whatever_they_do(run):
    run("""
        for deed in (pids, pool.close, pool.drain, pool.check, gc.collect, lambda: pool.resize(1)):
            if not (child := fork()):
                assert pool.metrics().total == 0
                deed()
                assert pool.closed or not pool.query("select 1 where pg_backend_pid() = any(%s)", [[*ours]])
                pool.close()
                os._exit(0)
            reap(child)
    """)


def test_loan_that_is_open_at_the_fork_stays_the_parents(run, table):
    run("""
        conn = pool.getconn()
        cursor = conn.execute("insert into t values (1)")
        leave = lambda: conn.__exit__(None, None, None)
        for deed in (conn.close, conn.cancel, lambda: pool.putconn(conn), leave):
            if not (child := fork()):
                assert conn.closed and refused(conn.rollback) and refused(lambda: cursor.execute("select 1"))
                deed()
                assert not pids() & ours
                os._exit(0)
            reap(child)
        assert pool.query("select id from t") == [] and conn.execute("select id from t").fetchall() == [(1,)]
        conn.rollback()
        pool.putconn(conn)
    """)


def test_child_that_exits_through_the_parents_blocks_commits_nothing(run, table):
    run("""
        try:
            with pool.connection() as conn, conn.transaction():
                conn.execute("insert into t values (1)")
                if not (child := fork()):
                    sys.exit()
                reap(child)
                assert pool.query("select id from t") == []
        except SystemExit:
            if how == "hooks":
                raise  # the interpreter's own clean-up runs too
            os._exit(0)
        assert pool.query("select id from t") == [(1,)]
    """)


def test_fork_while_another_thread_holds_the_lock(run):
    run("""
        reading, writing = os.pipe()
        conn = pool.getconn()
        def hold():
            with pool._handle.local().state._lock:
                # One call both signals and blocks, in the kernel. A fork in C survives no other kind of wait.
                os.write(writing, bytes(1 << 22))
        threading.Thread(target=hold, daemon=True).start()
        os.read(reading, 1)
        # Each comes first in a child of its own, since the first checkout drops what was inherited.
        give_back, shrink = lambda: pool.putconn(conn), lambda: pool.resize(1, 2)
        for deed in (give_back, shrink, pids, pool.close, pool.drain, pool.check, pool.metrics):
            if not (child := fork()):
                signal.alarm(30)  # a child that is stuck must not outlive the test
                deed()
                assert pool.closed or not pids() & ours
                pool.close()
                os._exit(0)
            reap(child)
        os.close(reading)
        pool.putconn(conn)
    """)


def test_descriptor_that_the_child_has_reused_is_left_alone(run):
    run("""
        with pool.connection() as conn:
            number = conn.fileno()
        if not (child := fork()):
            listener = socket.create_server(("127.0.0.1", 0))
            near = socket.create_connection(listener.getsockname())
            near.setblocking(False)
            far, _ = listener.accept()
            os.dup2(near.fileno(), number)
            assert not pids() & ours
            pool.close()
            del conn
            gc.collect()
            os.write(number, b"mine")
            assert far.recv(100) == b"mine"
            os._exit(0)
        reap(child)
    """)


def test_mark_is_a_page_on_linux():
    assert isinstance(fork._page_wiped_on_fork(), memoryview) == (os.uname().sysname == "Linux")
