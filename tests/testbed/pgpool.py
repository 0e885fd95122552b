"""A throwaway Pgpool-II in front of a primary and its standbys."""

from __future__ import annotations

import hashlib
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

import psycopg
from psycopg.rows import dict_row

from .pooler import Pooler
from .programs import program
from .server import Server


class Pgpool(Pooler):
    """Its clients log in as the superuser. `settings` go in its configuration file.

    The servers are its nodes 0, 1 and so on, with a weight of 1 each. As in Pgpool's own defaults, it
    balances reads between them. It serves `num_init_children` clients at once, and the rest wait.
    """

    def __init__(self, *servers: Server, **settings: object) -> None:
        super().__init__(servers[0])
        home = self._home
        self.password = password = self._server.password
        self._settings: dict[str, object] = {
            "backend_clustering_mode": "streaming_replication",
            "listen_addresses": self.host,
            "port": self.port,
            "socket_dir": home,  # its name before 4.4
            "unix_socket_directories": home,
            "pcp_listen_addresses": "",
            "pcp_port": self.port,  # names its Unix socket
            "pcp_socket_dir": home,
            "pid_file_name": home / "pid",
            "logdir": home,
            "memqcache_oiddir": home / "oids",
            "pool_passwd": home / "users",
            "num_init_children": 16,
            "sr_check_user": "postgres",
            "sr_check_password": password,
        }
        for node, server in enumerate(servers):
            self._settings |= {
                f"backend_hostname{node}": server.host,
                f"backend_port{node}": server.port,
                f"backend_weight{node}": 1,
            }
        self._settings |= settings
        self._write_configuration()
        (home / "log").touch()
        (home / "users").write_text(f"postgres:TEXT{password}\n")
        (home / "pcp.conf").write_text(f"postgres:{hashlib.md5(password.encode()).hexdigest()}\n")
        (home / "pcppass").write_text(f"*:*:postgres:{password}\n")
        (home / "pcppass").chmod(0o600)
        self._hand_over_files()

    def start(self) -> None:
        # Pgpool frees its shared memory only if it is asked to stop, and it ignores that while it starts.
        script = (
            '"$0" -n -D -f "$1/pgpool.conf" -F "$1/pcp.conf" >>"$1/log" 2>&1 </dev/null & '
            "read -r _; while kill -INT $!; do sleep 0.2; done"
        )
        self._launch(script, program("pgpool", "pgpool2"))
        self._await(lambda: "PCP process: " in self.log() and self.nodes())

    def log(self) -> str:
        return (self._home / "log").read_text(errors="replace")

    def nodes(self) -> list[dict[str, str]]:
        """Return the rows of SHOW POOL_NODES."""
        with psycopg.connect(self.conninfo(connect_timeout=10), autocommit=True) as conn:
            return conn.cursor(row_factory=dict_row).execute("show pool_nodes").fetchall()

    def detach(self, node: int) -> None:
        self._change_node("pcp_detach_node", node)

    def attach(self, node: int) -> None:
        self._change_node("pcp_attach_node", node)

    def reload(self, **settings: object) -> None:
        """Change its settings. They take effect a moment later."""
        self._settings |= settings
        self._write_configuration()
        self._control("pcp_reload_config")

    def _change_node(self, command: str, node: int) -> None:
        starts = self.log().count("PCP process: ")  # the last step of the change is to restart that process
        self._control(command, "-n", str(node))
        self._await(lambda: self.log().count("PCP process: ") > starts and self.nodes())

    def _await(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            with suppress(psycopg.OperationalError):  # it drops clients while it starts or changes nodes
                if condition():
                    return
            time.sleep(0.02)
        raise RuntimeError(f"Pgpool is not ready:\n{self.log()}")

    def _control(self, name: str, *args: str) -> None:
        login = ["-h", str(self._home), "-p", str(self.port), "-U", "postgres", "-w"]
        done = subprocess.run(
            [program(name, "pgpool2"), *login, *args],
            env={"PCPPASSFILE": str(self._home / "pcppass")},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"{name} failed:\n{done.stderr}{self.log()[-2000:]}")

    def _write_configuration(self) -> None:
        lines = [f"{name} = '{value}'\n" for name, value in self._settings.items()]
        (self._home / "pgpool.conf").write_text("".join(lines))
