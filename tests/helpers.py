"""Small tools that many tests share."""

import os
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent
#: Generous: a test that needs this long has failed.
PATIENCE = 30
#: A line of a program that makes it look like uWSGI's master. Its children look like workers.
AS_UWSGI_MASTER = (
    "import os, sys, types; sys.modules['uwsgi'] = types.SimpleNamespace("
    "masterpid=lambda pid=os.getpid(): pid, worker_id=lambda pid=os.getpid(): int(pid != os.getpid()))"
)
#: Lines of a program that make its sockets look as on macOS: TCP has no inodes, nor is there SOCK_NONBLOCK.
AS_MACOS = """
import os, stat, syncpool._runtime.sockets
syncpool._runtime.sockets._KEEP_MODE = 0
def fstat_without_inodes(fd, fstat=os.fstat):
    status = fstat(fd)
    return os.stat_result((status[0], 0, 0, *status[3:])) if stat.S_ISSOCK(status.st_mode) else status
os.fstat = fstat_without_inodes
"""


def until(condition, patience=PATIENCE):
    """Wait for `condition()` to be true, and give its value."""
    deadline, pause = time.perf_counter() + patience, 0.005
    while not (value := condition()):
        assert time.perf_counter() < deadline, "the condition never came true"
        time.sleep(pause)
        pause = min(1.1 * pause, 0.025)  # many conditions log in to a server, which is costly in a long wait
    return value


def in_thread(function, *args, name=None, **kwargs):
    """Start `function` on a thread of its own. Gives a function that waits for the result."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()

    def result(patience=PATIENCE):
        thread.join(patience)
        return future.result(0)

    result.done = future.done
    return result


def one(conn, query, params=None):
    return conn.execute(query, params).fetchone()[0]


def pid_of(pool, **terms):
    return pool.query("select pg_backend_pid()", **terms)[0][0]


def backends(server, where="true"):
    rows = server.sql(
        "select pid from pg_stat_activity where backend_type = 'client backend' "
        f"and pid <> pg_backend_pid() and {where}"
    )
    return {pid for (pid,) in rows}


def sleeping(server):
    """Wait until a session is inside pg_sleep()."""
    return until(lambda: backends(server, "wait_event = 'PgSleep'"))


def terminate(server, *pids):
    """End sessions, and wait until their processes are gone and so have closed their sockets."""
    server.sql("select pg_terminate_backend(pid) from unnest(%s::int[]) pid", [list(pids)])
    until(lambda: not backends(server) & set(pids))


def ids(server):
    return [number for (number,) in server.sql("select id from t order by id")]


def closes(pool):
    return {reason: count for reason, count in pool.metrics().closes.items() if count}


def assert_whole(pool):
    """Every one of the pool's slots can be lent, each with a session of its own that answers truly."""
    loans = [pool.getconn(timeout=PATIENCE) for _ in range(pool.max_size)]
    assert [one(conn, "select %s", [n]) for n, conn in enumerate(loans)] == list(range(len(loans)))
    assert len({conn.info.backend_pid for conn in loans}) == pool.max_size
    for conn in loans:
        conn.rollback()
        pool.putconn(conn)
    assert pool.metrics().total <= pool.max_size


@contextmanager
def stopped(server, mode="fast"):
    server.stop(mode)
    try:
        yield
    finally:
        server.start()


def complaints(stderr):
    """Return a program's stderr, less what libpq prints because Wine lacks a call that it looks up."""
    return stderr.replace("unrecognized win32 error code: 127", "")


def run_python(source, *args, prefix=(), patience=60, **environment):
    """Run a program that must succeed and say nothing on stderr. Gives what it printed."""
    done = subprocess.run(
        [*prefix, sys.executable, "-c", textwrap.dedent(source), *map(str, args)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        capture_output=True,
        text=True,
        timeout=patience,
    )
    assert (done.returncode, complaints(done.stderr)) == (0, ""), done.stderr
    return done.stdout
