"""The routes from a pool to the server."""

import os
import select
import socket
from dataclasses import dataclass

import psycopg

from ..helpers import one, until

DIRECT, SESSION, TRANSACTION, PGPOOL = ROUTES = "direct", "session", "transaction", "pgpool"


@dataclass(frozen=True)
class Route:
    """It holds only text, so that it can be sent to Django's process."""

    name: str
    conninfo: str
    #: The conninfo of the server itself.
    server: str

    @property
    def pooler(self):
        return self.name if self.name in (SESSION, TRANSACTION) else None

    def connect(self, **overrides):
        """Return another client of the route. In transaction mode, it shares the pool's server session."""
        return psycopg.connect(self.conninfo, autocommit=True, prepare_threshold=None, **overrides)

    def kill_idle_connection(self, pool, admin):
        """End a pool's only connection from the far side, and wait until that has reached its socket."""
        with pool.connection() as conn:
            pid, link = one(conn, "select pg_backend_pid()"), socket.socket(fileno=os.dup(conn.fileno()))
        with link:
            if self.name == TRANSACTION:
                self.drop_shared_session()
            else:
                admin.execute("select pg_terminate_backend(%s)", [pid])
            hang_up = select.poll()
            hang_up.register(link, select.POLLRDHUP)
            until(lambda: hang_up.poll(100))

    def drop_shared_session(self):
        """Have a transaction pooler close its clients and its server session, with all that is left on it."""
        if self.name == TRANSACTION:
            with self.connect(dbname="pgbouncer") as console:
                console.execute("KILL postgres")
                console.execute("RESUME postgres")
