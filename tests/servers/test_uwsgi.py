"""uWSGI forks in C, so none of Python's at-fork hooks run."""

from pathlib import Path

import psycopg
import pytest
import typing_extensions

from testbed.programs import program
from testbed.server import free_port
from testbed.service import Service

from .traffic import checked_traffic, environment, get


@pytest.fixture
def packages(tmp_path):
    """Debian's uWSGI embeds the system's Python, which can run the pure Python part of our psycopg."""
    package = Path(psycopg.__file__).parent
    for path in (package, *package.parent.glob("psycopg-*.dist-info"), Path(typing_extensions.__file__)):
        (tmp_path / path.name).symlink_to(path)
    return tmp_path


@pytest.mark.parametrize(
    ("option", "pool_class"),
    [
        ("--enable-threads", "ConnectionPool"),
        ("--threads=4", "FailoverPool"),
        ("--lazy-apps", "ConnectionPool"),
        ("", "FailoverPool"),
    ],
)
def test_workers_answer_truly(server, table, start, packages, option, pool_class):
    port = free_port()
    command = [
        program("uwsgi_python3", "uwsgi-plugin-python3"),
        *(f"--http-socket=127.0.0.1:{port}", f"--pythonpath={packages}", "--module=tests.servers.app"),
        *("--master", "--processes=2", "--need-app", "--die-on-term", "--disable-logging", *option.split()),
    ]
    # It finds its standard library by way of the first python3 on the PATH.
    env = {**environment(server, pool_class), "PSYCOPG_IMPL": "python", "PATH": "/usr/bin:/bin"}
    web = start(Service(command, port=port, env=env))
    with checked_traffic(server, lambda number: get(port, number)) as traffic:
        traffic.restart_database(workers=2)
    assert traffic.was_preloaded() == (option != "--lazy-apps")
    assert "Traceback" not in web.log()
