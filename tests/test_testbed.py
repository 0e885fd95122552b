"""How the testbed gets a server, and that it leaves nothing behind."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from testbed import LocalServer, container, new_server, programs, provision
from testbed.programs import Unavailable

ROOT = Path(__file__).parent.parent
OWNER = """
import testbed
server = testbed.new_server()
print(server.home, flush=True)
input()
"""


@pytest.fixture
def real_programs(server):
    if not isinstance(server, LocalServer):
        pytest.skip("this machine has no PostgreSQL programs")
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
def containers(monkeypatch):
    """A stand-in for a Docker engine. Gives the servers that were started in it."""
    started = []

    class StandIn:
        def create(self):
            started.append(self)

    monkeypatch.setattr(container, "ContainerServer", StandIn)
    return started


def test_local_programs_come_first(real_programs, apt_calls, containers, monkeypatch):
    monkeypatch.setenv("TESTBED_PG_BIN", str(real_programs))
    with new_server() as server:
        assert server.sql("select 1") == [(1,)]
    assert containers == []
    assert not apt_calls.exists()
    assert not server.home.exists()


def test_a_container_comes_before_an_install(apt_calls, containers, monkeypatch, capsys):
    monkeypatch.setattr(provision, "postgres_dir", lambda: None)
    assert [new_server()] == containers
    assert not apt_calls.exists()
    assert "runs in Docker" in capsys.readouterr().err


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
