"""A throwaway PostgreSQL server on the loopback interface."""

from __future__ import annotations

import atexit
import functools
import hashlib
import hmac
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from base64 import b64encode
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.sql import SQL, Identifier

from .ports import free_port as free_port

SETTINGS = {
    "fsync": "off",
    "max_connections": "300",
    "max_prepared_transactions": "10",
    "shared_buffers": "32MB",
    "lc_messages": "C",
    "wal_keep_size": "64MB",
    "wal_retrieve_retry_interval": "100ms",
}
#: How often a login hashes the superuser's password. This is PostgreSQL's default, which the tests lower.
SCRAM_ROUNDS = 4096
#: Where servers keep their files. A private TMPDIR may be closed to the user that they run as.
FOLDER = "/tmp"


class Server(ABC):
    def __init__(self) -> None:
        self.host = "127.0.0.1"
        self.port = free_port()
        self.password = secrets.token_hex(8)

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.destroy()

    def conninfo(self, **overrides: Any) -> str:
        address = {"host": self.host, "port": self.port, "sslmode": "disable", "gssencmode": "disable"}
        login = {"user": "postgres", "password": self.password, "dbname": "postgres"}
        params: dict[str, Any] = {**address, **login, **overrides}
        return make_conninfo(**params)

    def sql(self, query: Any, params: Any = None) -> list[tuple[Any, ...]]:
        """Run a statement as the superuser, on a connection of its own."""
        with psycopg.connect(self.conninfo(), autocommit=True) as conn:
            cursor = conn.execute(query, params)
            return cursor.fetchall() if cursor.description else []

    def alter(self, **settings: str) -> None:
        """Change settings of the running server."""
        for name, value in settings.items():
            self.sql(SQL("alter system set {} = {}").format(Identifier(name), value))
        self.sql("select pg_reload_conf()")

    @abstractmethod
    def start(self) -> None:
        """Come back once the server takes connections."""

    @abstractmethod
    def stop(self, mode: str = "fast") -> None:
        """`mode` is "fast", or "immediate" for a crash."""

    @abstractmethod
    def destroy(self) -> None: ...


def unprivileged() -> dict[str, Any]:
    """Arguments for `subprocess`. PostgreSQL refuses to run as root."""
    return {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


class LocalServer(Server):
    def __init__(self, programs: Path) -> None:
        super().__init__()
        self.programs = programs
        self.home = Path(tempfile.mkdtemp(prefix="syncpool-", dir=FOLDER))
        self.data = self.home / "data"
        if user := unprivileged():
            shutil.chown(self.home, user["user"], user["group"])
        # Its input closes when this process ends, however that happens.
        script = 'read -r _; "$0/pg_ctl" stop -m immediate -D "$1/data"; rm -rf "$1"'
        self._undertaker = subprocess.Popen(
            ["sh", "-c", script, programs, self.home],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            cwd="/",
            **user,
        )

    def create(self) -> None:
        """Start as a new cluster, from a copy of a template: that takes a tenth of the work of initdb."""
        template = _template(self.programs)
        self.password = template.password
        subprocess.run(["cp", "-Rp", template.data, self.data], check=True, cwd="/", **unprivileged())
        # A cluster is known by its system identifier, the control file's first field. pg_resetwal mends the
        # file's checksum, and starts a WAL that has the new identifier too.
        with open(self.data / "global/pg_control", "r+b") as control:
            control.write(secrets.randbits(63).to_bytes(8, sys.byteorder))
        self.run("pg_resetwal", "--force", "-D", self.data)
        self.configure(**SETTINGS, listen_addresses=self.host, port=self.port, unix_socket_directories="")
        self.start()

    def follow(self, primary: LocalServer) -> None:
        """Start as a streaming standby of `primary`, from a new copy of its data."""
        self.password = primary.password
        shutil.rmtree(self.data, ignore_errors=True)
        quickly = ["--checkpoint=fast", "--no-sync", "--no-manifest"]
        self.run("pg_basebackup", "-D", self.data, "-d", primary.conninfo(), *quickly)
        self.configure(port=self.port)
        self.rejoin(primary)

    def rejoin(self, primary: LocalServer) -> None:
        """Become a standby of the server that took over, with no copy. This one was shut down cleanly."""
        source = primary.conninfo()
        (self.data / "postgresql.auto.conf").write_text(f"primary_conninfo = '{source}'\n")
        (self.data / "standby.signal").touch()
        self.start()

    def promote(self) -> None:
        self.sql("select pg_promote()")

    def configure(self, **settings: object) -> None:
        with open(self.data / "postgresql.conf", "a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def start(self) -> None:
        self.run("pg_ctl", "start", "-w", "-D", self.data, "-l", self.home / "log")

    def stop(self, mode: str = "fast") -> None:
        self.run("pg_ctl", "stop", "-w", "-D", self.data, "-m", mode)

    def destroy(self) -> None:
        if self._undertaker.returncode is None:
            self._undertaker.communicate(b"\n")

    def run(self, program: str, *args: str | Path) -> None:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        done = subprocess.run(
            [self.programs / program, *args],
            capture_output=True,
            stdin=subprocess.DEVNULL,
            text=True,
            cwd=self.home,
            env={**environment, "LC_ALL": "C"},
            **unprivileged(),
        )
        if done.returncode:
            log = self.home / "log"
            tail = log.read_text(errors="replace")[-2000:] if log.exists() else ""
            raise RuntimeError(f"{program} failed:\n{done.stderr}{tail}")


@functools.cache
def _template(programs: Path) -> LocalServer:
    """Return a server that is never started, and whose data lasts as long as this process."""
    template = LocalServer(programs)
    atexit.register(template.destroy)
    password_file = template.home / "password"
    password_file.write_text(_scram_secret(template.password))
    password_file.chmod(0o644)  # the directory is private
    login = ["-U", "postgres", "-A", "scram-sha-256", f"--pwfile={password_file}"]
    layout = ["--wal-segsize=1", "-E", "UTF8", "--locale=C"]
    template.run("initdb", "-D", template.data, "--no-sync", *layout, *login)
    return template


def _scram_secret(password: str) -> str:
    """Return a password in the form that PostgreSQL stores."""
    salt = secrets.token_bytes(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, SCRAM_ROUNDS)
    client, server = (hmac.digest(salted, name, "sha256") for name in (b"Client Key", b"Server Key"))
    parts = [b64encode(part).decode() for part in (salt, hashlib.sha256(client).digest(), server)]
    return "SCRAM-SHA-256${}:{}${}:{}".format(SCRAM_ROUNDS, *parts)
