"""A throwaway PgBouncer in front of a server."""

from __future__ import annotations

import time
from typing import Any

import psycopg
from psycopg.rows import dict_row

from .pgbouncer_build import recent_pgbouncer
from .pooler import Pooler
from .programs import program
from .server import Server


class PgBouncer(Pooler):
    """Its clients log in as the server's superuser. `settings` go in its configuration file.

    It is the installed program, unless `recent` asks for 1.24 or later.
    """

    def __init__(
        self, server: Server, mode: str = "transaction", *, recent: bool = False, **settings: object
    ) -> None:
        self._program = recent_pgbouncer() if recent else program("pgbouncer", "pgbouncer")
        super().__init__(server)
        self._settings = {
            "listen_addr": self.host,
            "listen_port": self.port,
            "listen_backlog": 2048,
            "unix_socket_dir": "",
            "pool_mode": mode,
            "auth_type": "plain",
            "auth_file": self._home / "users",
            "admin_users": "postgres",
            "server_login_retry": 1,
            "log_connections": 0,
            "log_disconnections": 0,
            **settings,
        }
        (self._home / "users").write_text(f'"postgres" "{server.password}"\n')
        self._write_configuration()
        self._hand_over_files()

    def start(self) -> None:
        script = '"$0" "$1/pgbouncer.ini" 2>>"$1/log" </dev/null & read -r _; kill -9 $!; wait'
        self._launch(script, self._program)
        deadline = time.monotonic() + 30
        while True:
            try:
                self.command("SHOW VERSION")
                return
            except psycopg.OperationalError as error:
                if time.monotonic() > deadline:
                    raise RuntimeError(f"PgBouncer did not start: {error}") from None
                time.sleep(0.02)

    def command(self, text: str) -> list[dict[str, Any]]:
        """Run a command of its console, such as PAUSE or SHOW CLIENTS."""
        try:
            console = psycopg.connect(self.conninfo(dbname="pgbouncer"), autocommit=True)
        except psycopg.OperationalError as error:
            log = path.read_text()[-2000:] if (path := self._home / "log").exists() else ""
            raise psycopg.OperationalError(f"{error}\nThe end of PgBouncer's log:\n{log}") from None
        with console as conn:
            cursor = conn.cursor(row_factory=dict_row).execute(text.encode())
            return cursor.fetchall() if cursor.description else []

    def point(self, server: Server) -> None:
        """Send its clients to another server, without dropping them."""
        self._server = server
        self._write_configuration()
        self.command("RELOAD")

    def _write_configuration(self) -> None:
        lines = ["[databases]", f"* = host={self._server.host} port={self._server.port}"]
        lines += [f"postgres = host={self._server.host} port={self._server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in self._settings.items()]
        (self._home / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
