"""uWSGI forks in C, so none of Python's at-fork hooks run."""

import os
import signal
from pathlib import Path

import psycopg
import pytest
import typing_extensions

from tests.testbed.programs import program
from tests.testbed.server import free_port
from tests.testbed.service import Service

from ..helpers import until
from .traffic import checked_traffic, environment, get

pytestmark = pytest.mark.slow


@pytest.fixture
def packages(tmp_path):
    """Debian's uWSGI embeds the system's Python, which can run the pure Python part of our psycopg."""
    package = Path(psycopg.__file__).parent
    for path in (package, *package.parent.glob("psycopg-*.dist-info"), Path(typing_extensions.__file__)):
        (tmp_path / path.name).symlink_to(path)
    return tmp_path


@pytest.fixture
def uwsgi(server, table, start, packages):
    def serve(pool_class, options):
        port = free_port()
        command = [
            program("uwsgi_python3", "uwsgi-plugin-python3"),
            *(f"--http-socket=127.0.0.1:{port}", f"--pythonpath={packages}", "--module=tests.servers.app"),
            *("--need-app", "--disable-logging", *options.split()),
        ]
        # It finds its standard library by way of the first python3 on the PATH.
        env = {**environment(server, pool_class), "PSYCOPG_IMPL": "python", "PATH": "/usr/bin:/bin"}
        # Asked to stop, a worker calls exit() in a signal handler, which deadlocks if that interrupted
        # malloc. Workers that retire after --max-requests show that the pool lets them exit.
        return start(Service(command, port=port, env=env, stop_with=signal.SIGKILL)), port

    return serve


def threads_of(pid):
    return len(os.listdir(f"/proc/{pid}/task"))


@pytest.mark.parametrize(
    ("option", "pool_class"),
    [
        ("--enable-threads", "ConnectionPool"),
        ("--threads=4", "FailoverPool"),
        ("--lazy-apps", "ConnectionPool"),
        ("", "FailoverPool"),
    ],
)
def test_workers_answer_truly(server, uwsgi, option, pool_class):
    web, port = uwsgi(pool_class, f"--master --processes=2 {option}")
    with checked_traffic(server, lambda number: get(port, number)) as traffic:
        traffic.restart_database(workers=2)
    assert traffic.was_preloaded() == (option != "--lazy-apps")
    assert "Traceback" not in web.log()


@pytest.mark.parametrize("option", ["", "--enable-threads"])
def test_master_has_no_thread_so_each_new_worker_serves(uwsgi, pool_class, option):
    respawning = "--master --max-requests=1 --min-worker-lifetime=0 --forkbomb-delay=1"
    web, port = uwsgi(pool_class.__name__, f"{respawning} {option}")
    answers = [get(port, number) for number in range(3)]
    assert [answer["echo"] for answer in answers] == [0, 1, 2]
    assert len({answer["pid"] for answer in answers}) == 3
    assert threads_of(answers[0]["import"][0]) == 1
    assert "Traceback" not in web.log()


def test_with_no_master_the_first_process_gets_its_threads_as_a_worker(uwsgi):
    _, port = uwsgi("ConnectionPool", "--enable-threads")
    first = get(port, 0)
    assert first["import"][0] == first["pid"]
    until(lambda: threads_of(first["pid"]) == 2)
