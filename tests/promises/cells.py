"""A cell of the matrix, and the rig on which a promise is checked in it."""

from dataclasses import dataclass

import psycopg

from syncpool import ConnectionPool

from ..helpers import PATIENCE, one, until
from .entries import ENTRIES
from .ways import WAYS


@dataclass(frozen=True)
class Cell:
    promise: str
    entry: str
    route: str
    autocommit: bool
    case: str
    way: str

    def __str__(self):
        parts = [self.case, f"autocommit {'on' if self.autocommit else 'off'}", self.way]
        return ", ".join(filter(None, parts))


class Rig:
    """Lends applications to the cells of one row, and looks at the server from outside."""

    def __init__(self, route):
        self.route = route
        self.admin = psycopg.connect(route.server, autocommit=True)
        self.cell = self._app = self._arguments = self._other_pool = None

    @property
    def way(self):
        return WAYS[self.cell.way]

    def app(self, settings=(), loan_settings=()):
        """Return the cell's application. It is that of the cell before, if that had the same arguments."""
        arguments = self.cell.autocommit, dict(settings), dict(loan_settings)
        if arguments != self._arguments:
            self._close_app()
            self._app, self._arguments = ENTRIES[self.cell.entry](self.route, *arguments), arguments
        return self._app

    def other_pool(self):
        """Return a second pool. It goes straight to the server, so it takes no session from a pooler."""
        if self._other_pool is None:
            self._other_pool = ConnectionPool(self.route.server, min_size=1, max_size=1, timeout=PATIENCE)
        return self._other_pool

    def new_key(self):
        return one(self.admin, "select nextval('keys')")

    def committed(self, key):
        """Return how many rows with this key are committed."""
        return one(self.admin, "select count(*) from entries where key = %s", [key])

    def arrivals(self):
        """Return a number that grows whenever the server begins a stall or a slow commit."""
        return one(self.admin, "select last_value from arrivals")

    def end_work_that_goes_on(self):
        """Wait until the server is idle. Return True if that took a cancel from here."""
        try:
            until(self._is_server_idle, patience=1)
        except AssertionError:
            until(lambda: self._cancel_stalls() or self._is_server_idle())
            return True
        return False

    def cut_loans(self):
        """Free a cell that hangs. Another thread calls this."""
        self._app.pool.close(0)

    def start_afresh(self):
        """Keep what a failed cell has left from failing the next."""
        self._close_app()
        self.route.drop_shared_session()
        self._cancel_stalls()

    def close(self):
        self._close_app()
        if self._other_pool is not None:
            self._other_pool.close(0)
        self.admin.close()

    def _is_server_idle(self):
        others = "backend_type = 'client backend' and pid <> pg_backend_pid()"
        return not one(
            self.admin, f"select count(*) from pg_stat_activity where {others} and state = 'active'"
        )

    def _cancel_stalls(self):
        self.admin.execute("select pg_cancel_backend(pid) from pg_stat_activity where wait_event = 'PgSleep'")

    def _close_app(self):
        if self._app is not None:
            self._app.close()
        self._app = self._arguments = None
