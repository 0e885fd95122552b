"""A throwaway Patroni cluster on the loopback interface: three members, synchronous replication and etcd."""

from __future__ import annotations

import json
import os
import secrets
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, TypeVar

import psutil

from .patroni_install import patroni_command
from .ports import free_port
from .programs import program
from .provision import new_local_server
from .server import SETTINGS, LocalServer, unprivileged
from .service import Service

PATIENCE = 120
#: The shortest lease that Patroni allows. A leader that has failed is replaced when its lease ends.
TTL = 20
_Value = TypeVar("_Value")


class Member(LocalServer):
    """A server that its Patroni starts and stops."""

    def __init__(self, programs: Path, name: str, password: str, etcd_port: int) -> None:
        super().__init__(programs)
        self.name, self.password, self.api_port = name, password, free_port()
        self._command = patroni_command()
        self._patroni: subprocess.Popen[bytes] | None = None
        (self.home / "patroni.yml").write_text(json.dumps(self._configuration(etcd_port)))
        (self.home / "patroni.yml").chmod(0o644)  # the directory is private

    def start(self) -> None:
        """Start Patroni. Unlike other servers, this one may not yet take connections on return."""
        # The shell's input closes when this process ends, however that happens. Patroni dies first, so that
        # it can't restart the server, and whatever is frozen is woken, so that it can stop.
        script = """
            "$@" patroni.yml >>log 2>&1 </dev/null & echo $! >patroni.pid
            read -r _; kill -KILL $!; kill -CONT $(cat frozen); "$0/pg_ctl" stop -m immediate -D data
            kill -KILL 0
        """
        self._patroni = subprocess.Popen(
            ["sh", "-c", script, self.programs, *self._command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            cwd=self.home,
            env={"PATH": os.defpath, "LC_ALL": "C", "HOME": str(self.home)},
            **unprivileged(),
        )

    def stop(self, mode: str = "immediate") -> None:
        """Kill Patroni and crash the server, as when their machine fails. The lease is not given up."""
        if self._patroni is not None:
            self._patroni.communicate(b"\n")
            self._patroni = None

    def freeze(self) -> None:
        """Stop Patroni and the server where they are. The kernel still acknowledges their packets."""
        files = (self.home / "patroni.pid", self.data / "postmaster.pid")
        patroni, postmaster = (psutil.Process(int(file.read_text().split()[0])) for file in files)
        self._suspend([patroni, postmaster])
        self._suspend(postmaster.children())  # now that it can fork no more

    def thaw(self) -> None:
        for pid in (self.home / "frozen").read_text().split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGCONT)
        (self.home / "frozen").unlink()

    def destroy(self) -> None:
        self.stop()
        super().destroy()

    def ask(self, path: str, body: object = None, timeout: float = 2) -> tuple[int, str]:
        """Return the status and text of an answer from Patroni's REST API. The status is 0 if none came."""
        with closing(HTTPConnection(self.host, self.api_port, timeout=timeout)) as http:
            try:
                http.request("POST" if body else "GET", path, json.dumps(body) if body else None)
                response = http.getresponse()
                return response.status, response.read().decode()
            except (OSError, HTTPException) as error:
                return 0, str(error)

    def _suspend(self, processes: list[psutil.Process]) -> None:
        with open(self.home / "frozen", "a") as file:
            os.fchmod(file.fileno(), 0o644)
            file.writelines(f"{process.pid}\n" for process in processes)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()

    def _configuration(self, etcd_port: int) -> dict[str, object]:
        address, api = f"{self.host}:{self.port}", f"{self.host}:{self.api_port}"
        shared = {
            "ttl": TTL,
            "loop_wait": 1,
            "retry_timeout": 9,
            "synchronous_mode": True,
            "synchronous_mode_strict": True,
            "postgresql": {"use_pg_rewind": True, "parameters": SETTINGS},
        }
        initdb = ["no-sync", "data-checksums", {"wal-segsize": "1"}, {"encoding": "UTF8"}, {"locale": "C"}]
        return {
            "scope": "testbed",
            "name": self.name,
            "restapi": {"listen": api, "connect_address": api},
            "etcd3": {"hosts": [f"{self.host}:{etcd_port}"]},
            "watchdog": {"mode": "off"},
            "bootstrap": {"dcs": shared, "initdb": initdb},
            "postgresql": {
                "listen": address,
                "connect_address": address,
                "data_dir": str(self.data),
                "bin_dir": str(self.programs),
                "authentication": {
                    "superuser": {"username": "postgres", "password": self.password},
                    "replication": {"username": "replicator", "password": self.password},
                },
                "pg_hba": [f"host {kind} all 127.0.0.1/32 scram-sha-256" for kind in ("all", "replication")],
                "parameters": {"unix_socket_directories": ""},
                "basebackup": ["no-sync", {"checkpoint": "fast"}],
            },
        }


class Patroni:
    """Runs for the length of a `with` block, which begins once the cluster is whole."""

    def __enter__(self) -> Patroni:
        with ExitStack() as stack:
            # This finds or installs PostgreSQL, and its directory is removed however this process ends.
            scratch = new_local_server()
            stack.callback(scratch.destroy)
            scratch.stop()
            etcd_port, password = free_port(), secrets.token_hex(8)
            stack.enter_context(_etcd(scratch.home / "etcd", etcd_port))
            self.members: list[Member] = []
            for name in ("db1", "db2", "db3"):
                self.members.append(Member(scratch.programs, name, password, etcd_port))
                stack.callback(self.members[-1].destroy)
                self.members[-1].start()
            self.wait_until_whole()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    def conninfo(self, **overrides: Any) -> str:
        """Return a conninfo that lists every member."""
        hosts = ",".join(member.host for member in self.members)
        ports = ",".join(str(member.port) for member in self.members)
        return self.members[0].conninfo(**{"host": hosts, "port": ports, **overrides})

    def leader(self, *, other_than: Member | None = None) -> Member:
        """Wait until a member leads and takes writes, and return it."""
        return self._find("/primary", [member for member in self.members if member is not other_than])

    def successor(self) -> Member:
        """Return the synchronous standby, which is the only member that Patroni will promote."""
        return self._find("/sync", self.members)

    def switch_over(self) -> None:
        leader = self.leader()
        plan = {"leader": leader.name, "candidate": self.successor().name}
        status, answer = leader.ask("/switchover", plan, timeout=PATIENCE)
        if status != 200:
            raise RuntimeError(f"Patroni did not switch over: {answer}")

    def wait_until_whole(self) -> None:
        """Wait until one member leads, the others stream from it, and one of those could take over."""
        streaming = "select 1 from pg_stat_replication where state = 'streaming' and application_name ~ '^db'"
        self.successor()
        self._until(lambda: len(self.leader().sql(streaming)) == len(self.members) - 1)
        self.successor()

    def _find(self, path: str, members: list[Member]) -> Member:
        return self._until(lambda: next((each for each in members if each.ask(path)[0] == 200), None))

    def _until(self, condition: Callable[[], _Value | None]) -> _Value:
        deadline = time.monotonic() + PATIENCE
        while not (value := condition()):
            if time.monotonic() > deadline:
                logs = (f"{each.name}:\n{(each.home / 'log').read_text()[-2000:]}" for each in self.members)
                raise TimeoutError("the Patroni cluster has not settled.\n" + "\n".join(logs))
            time.sleep(0.1)
        return value


def _etcd(data: Path, port: int) -> Service:
    clients, peers = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{free_port()}"
    options = {
        "data-dir": data,
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    command = [program("etcd", "etcd-server"), *(f"--{name}={value}" for name, value in options.items())]
    return Service(command, port=port)
