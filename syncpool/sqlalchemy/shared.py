"""The lender of an engine that is given a pool or a router, which it shares with other borrowers."""

from __future__ import annotations

import os
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import psycopg
from psycopg.rows import tuple_row
from sqlalchemy import URL, Dialect, Engine

from .. import ConnectionPool, Router
from .._config.options import flag
from .._pool.context import ORM_LABEL
from .._routing import router as routing
from .lender import Connection, Lender, run_do_connect

#: In the URL, so that an engine which is made from another's URL borrows from the same pool.
KEY = "borrow_from"
#: If another URL replaces ours, as SQLALCHEMY_DATABASE_URI does, the driver's error shows this name.
MARK = "to_use_syncpool_leave_the_engine_url_unset"
IGNORED = "this engine borrows from a syncpool pool, and would ignore its URL and connect arguments"

_by_key: WeakValueDictionary[str, SharedLender] = WeakValueDictionary()


class SharedLender(Lender):
    def __init__(self, given: ConnectionPool[Any] | Router[Any], replica: bool) -> None:
        if not isinstance(given, (ConnectionPool, Router)):
            raise TypeError(f"pool must be a syncpool.Router or ConnectionPool, not a {type(given).__name__}")
        if flag("replica", replica) and not isinstance(given, Router):
            raise TypeError("replica=True needs a syncpool.Router, and was given a pool")
        super().__init__(given.pool if isinstance(given, Router) else given)
        if self.pool.close_returns:
            raise ValueError(
                "the pool has close_returns=True, so an invalidated connection would be lent again. "
                "Leave that option out: the engine returns its connections itself."
            )
        self._router = given if isinstance(given, Router) else None
        self.reads_replicas = replica
        self._url = URL.create("postgresql+syncpool", query={KEY: (key := os.urandom(8).hex())})
        _by_key[key] = self
        #: Every URL that its engines have shown.
        self._urls = {self._url, self._url.set(query={})}
        self._engines: WeakKeyDictionary[Engine, None] = WeakKeyDictionary()
        self._shown: URL | None = None

    def engine_arguments(self) -> dict[str, Any]:
        return {"url": self._url, "connect_args": {MARK: self}}

    def borrow(self) -> Connection:
        if self._router is None or not self.reads_replicas:
            return self.pool.getconn(label=ORM_LABEL)  # type: ignore[no-any-return]
        return self._router.replica(label=ORM_LABEL).__enter__()  # type: ignore[no-any-return]

    def prepare(self, conn: Connection, dialect: Dialect, record: Any) -> None:
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        if run_do_connect(dialect, record, args, kwargs) or args or kwargs:
            raise TypeError(f"{IGNORED}: give them to the pool instead")
        conn.row_factory = tuple_row
        if issubclass(conn.cursor_factory, psycopg.RawCursor):
            conn.cursor_factory = psycopg.Cursor
        if conn.autocommit:  # or rollback() would undo nothing
            conn.autocommit = False
        info = conn.info
        record.url = self._url.set(username=info.user, host=info.host, port=info.port, database=info.dbname)
        self._urls.add(record.url)

    def pools(self) -> list[ConnectionPool[Any]]:
        return routing.pools_of(self._router) if self._router and self.reads_replicas else [self.pool]

    def close_idle(self) -> None:
        if self._router is not None:
            routing.stop_checks(self._router)
        super().close_idle()

    def add_engine(self, engine: Engine) -> None:
        """Have `show` keep this engine's URL too."""
        self._engines[engine] = None
        self._shown = None

    def show(self, url: URL) -> None:
        """Keep each engine's URL on the server of the latest loan. Tracers read it."""
        if url is self._shown:
            return
        self._shown = url
        for reference in self._engines.keyrefs():  # a list, so other threads may add to the engines
            if (engine := reference()) is not None:
                engine.url = url
        if self._shown is not url:  # another thread was at work too, and either may have written last
            self._shown = None


def shared_lender(url: URL, marked: SharedLender | None, is_plain: bool) -> SharedLender:
    """Return the lender that an engine names. The engine `is_plain` if it has no options for a pool."""
    if (lender := marked or _by_key.get(str(url.query[KEY]))) is None:
        raise ValueError(
            "this URL is that of an engine which borrows from a pool in another process, or from one that "
            "has been dropped. Give the database's own URL."
        )
    if url not in lender._urls or not is_plain:
        raise TypeError(f"{IGNORED}: give them to the pool instead")
    return lender
