"""How the testbed gets a server, and that it leaves nothing behind."""

import os
import secrets
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.testbed import LocalServer, new_local_server, new_server, programs, provision
from tests.testbed.programs import Unavailable
from tests.testbed.server import SETTINGS

from .docker_engine import docker_engine
from .helpers import in_thread, run_python

ROOT = Path(__file__).parent.parent
OWNER = """
from tests import testbed
server = testbed.new_server()
print(server.home, flush=True)
input()
"""
WITHOUT_POSTGRESQL = """
import sys, psycopg
from tests import testbed
testbed.provision.postgres_dir = lambda: None
sys.stderr = sys.stdout
"""
RESTARTS = """
with testbed.new_server() as server:
    server.sql("create table kept as select 42")
    for mode in ("fast", "immediate"):
        server.stop(mode)
        try:
            server.sql("select 1")
        except psycopg.OperationalError:
            print("down")
        server.start()
        print(server.sql("table kept"))
"""


@pytest.fixture
def real_programs(server):
    if not isinstance(server, LocalServer):
        pytest.skip("this machine has no PostgreSQL programs, only Docker")
    return server.programs


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def apt_calls(tmp_path, monkeypatch):
    """A machine with a stand-in for apt-get and no Docker engine. Gives the file of apt-get's calls."""
    calls = tmp_path / "calls"
    script(tmp_path / "bin/apt-get", f'echo "$*" >> "{calls}"')
    script(tmp_path / "bin/sudo", 'exec "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.defpath}")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    monkeypatch.setattr("testcontainers.core.docker_client.get_docker_host", lambda: None)
    return calls


@pytest.fixture
def engine(real_programs):
    with docker_engine(real_programs) as engine:
        yield engine


@pytest.mark.long
def test_local_programs_come_first(real_programs, apt_calls, engine):
    source = "from tests.testbed import *\nwith new_server() as db: print(db.sql('select 1'), db.home)"
    rows, home = run_python(source, TESTBED_PG_BIN=str(real_programs), **engine.environment).split()
    assert rows == "[(1,)]"
    assert engine.containers == []
    assert not apt_calls.exists()
    assert not Path(home).exists()


@pytest.mark.long
def test_a_container_comes_before_an_install_and_restarts_on_one_loopback_port(apt_calls, engine):
    notice, *printed = run_python(WITHOUT_POSTGRESQL + RESTARTS, **engine.environment).splitlines()
    assert "runs in Docker" in notice
    assert printed == ["down", "[(42,)]"] * 2
    assert not apt_calls.exists()
    _ryuk, container = engine.containers
    assert container.bindings == {
        "5432/tcp": [{"HostIp": "127.0.0.1", "HostPort": str(container.server.port)}]
    }
    assert container.settings == SETTINGS
    assert container.signals == ["SIGINT", "SIGQUIT"]
    assert not container.server.home.exists()


@pytest.mark.long
def test_an_engine_that_cannot_pull_the_image_gets_a_clear_error(apt_calls, engine):
    engine.has_images = False
    source = "try: testbed.new_server()\nexcept testbed.programs.Unavailable as error: print(error)"
    assert "Install PostgreSQL instead" in run_python(WITHOUT_POSTGRESQL + source, **engine.environment)


def test_without_testcontainers_postgresql_is_installed(real_programs, apt_calls, monkeypatch):
    monkeypatch.setitem(sys.modules, "testcontainers", None)
    monkeypatch.setitem(sys.modules, "tests.testbed.container", None)
    monkeypatch.setattr(provision, "postgres_dir", lambda: real_programs if apt_calls.exists() else None)
    with new_server() as server:
        assert server.sql("select 1") == [(1,)]


def test_installs_take_turns(apt_calls, tmp_path):
    """Like the real one, this apt-get fails while another is running."""
    busy = tmp_path / "busy"
    script(
        tmp_path / "bin/apt-get", f'mkdir "{busy}" && sleep 0.2 && rmdir "{busy}" && echo >> "{apt_calls}"'
    )
    for result in [in_thread(programs.install, "pgbouncer") for _ in range(3)]:
        result()
    assert len(apt_calls.read_text().splitlines()) == 3 * len(["update", "install"])


def test_each_new_server_is_a_cluster_of_its_own(real_programs, server):
    identifier = "select system_identifier from pg_control_system()"
    with new_local_server() as other:
        assert other.sql(identifier) != server.sql(identifier)


def test_no_two_processes_are_given_the_same_port():
    source = "from tests.testbed.ports import free_port\n"
    source += "print(*[free_port() for _ in range(500)], flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", source], cwd=ROOT, **pipes) for _ in range(3)]
    ports = {port for process in processes for port in process.stdout.readline().split()}
    for process in processes:
        process.communicate("\n")
    assert len(ports) == 3 * 500


def test_with_no_programs_and_no_engine_postgresql_is_installed(
    real_programs, apt_calls, monkeypatch, capsys
):
    monkeypatch.setattr(provision, "postgres_dir", lambda: real_programs if apt_calls.exists() else None)
    with new_server() as server:
        assert server.sql("select 1") == [(1,)]
    words = apt_calls.read_text().splitlines()[-1].split()
    assert (words[0], words[-1]) == ("install", "postgresql")
    assert "postgresql is missing, so it is being installed" in capsys.readouterr().err


def test_an_install_that_fails_gives_the_command_to_run(apt_calls, tmp_path, monkeypatch):
    script(tmp_path / "bin/apt-get", "exit 100")
    monkeypatch.setattr(provision, "postgres_dir", lambda: None)
    with pytest.raises(Unavailable, match=r"As root, run: apt-get install .* postgresql"):
        new_server()


def test_a_chosen_folder_without_programs_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("TESTBED_PG_BIN", str(tmp_path))
    with pytest.raises(Unavailable, match=r"TESTBED_PG_BIN .* holds no initdb"):
        new_server()


def test_a_chosen_folder_that_the_server_cannot_run_from_is_an_error(tmp_path, monkeypatch):
    for name in ("initdb", "pg_ctl", "postgres"):
        (tmp_path / name).touch()
    monkeypatch.setenv("TESTBED_PG_BIN", str(tmp_path))
    with pytest.raises(Unavailable, match=r"TESTBED_PG_BIN .* may not run"):
        new_server()


def test_an_initdb_with_no_server_beside_it_is_passed_over(tmp_path, monkeypatch):
    script(tmp_path / "initdb", "exit 1")
    monkeypatch.delenv("TESTBED_PG_BIN", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert programs.postgres_dir() != tmp_path.resolve()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.long
def test_nothing_is_left_when_the_owner_is_killed(real_programs):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OWNER], cwd=ROOT, **pipes) as owner:
        try:
            home = Path(owner.stdout.readline().strip())
            postmaster = psutil.Process(int((home / "data/postmaster.pid").read_text().split()[0]))
            processes = [postmaster, *postmaster.children(), *psutil.Process(owner.pid).children()]
        finally:
            owner.kill()
    deadline = time.monotonic() + 60
    while left := [*filter(is_alive, processes), *filter(Path.exists, [home])]:
        assert time.monotonic() < deadline, f"left behind: {left}"
        time.sleep(0.05)


def test_cached_program_is_made_once_and_a_failed_attempt_leaves_nothing():
    name = f"test-{secrets.token_hex(6)}"
    folders = []

    def make(script, work):
        folders.append(work)
        programs.output_of("sh", "-c", script, cwd=work)
        return work / "program"

    with pytest.raises(Unavailable, match="no compiler"):
        programs.cached(name, partial(make, "echo half > program; printf 'no %s' compiler >&2; false"))
    cache = folders[0].parent
    try:
        paths = [programs.cached(name, partial(make, f"echo {word} > program")) for word in ("one", "two")]
        assert [path.read_text() for path in paths] == ["one\n", "one\n"]
        assert [folder.exists() for folder in folders] == [False, False]
    finally:
        for path in cache.glob(f"{name}*"):
            path.unlink()
