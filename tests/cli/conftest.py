import json
import os
from dataclasses import dataclass

import pytest

from syncpool.cli.commands import run
from tests.testbed import new_local_server


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def prose(self):
        return " ".join(self.out.split())

    @property
    def complaint(self):
        """The one line of a command that failed."""
        assert (self.code, self.out) == (2, "")
        (line,) = self.err.splitlines()
        return line


@pytest.fixture(autouse=True)
def environment(monkeypatch, server):
    """A command with no CONNINFO reaches the test's own server."""
    for name in [name for name in os.environ if name.startswith(("PG", "TTY_")) or name == "FORCE_COLOR"]:
        monkeypatch.delenv(name)
    variables = {"PGHOST": server.host, "PGPORT": server.port, "PGUSER": "postgres", "COLUMNS": 80}
    for name, value in {**variables, "PGPASSWORD": server.password}.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        return Outcome(run([str(argument) for argument in arguments]), *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def small_server():
    """It has 10 slots for ordinary roles."""
    with new_local_server() as server:
        server.configure(max_connections=13)
        server.stop()
        server.start()
        yield server


@pytest.fixture
def app(server):
    """The conninfo of a plain role `app`, in a database `shop`."""
    server.sql("create role app login password 'sesame'")
    server.sql("create database shop")
    yield server.conninfo(user="app", password="sesame", dbname="shop")
    server.sql("drop database shop with (force)")
    server.sql("drop role app")
