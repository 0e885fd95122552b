"""The public face of the Flask extension."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import Context
from typing import Any

from flask import Flask, has_app_context

from .. import ConnectionPool, Router
from .._pool.checkout import calling_frame
from .._pool.context import roll_back_and_return
from .._pool.sandbox import Sandbox
from .._runtime.blocks import checked_settings
from .._runtime.scope import Call, refuse_if_undone
from .._session import holdings as state
from ..pool import checkout_context
from . import deadlines, hooks
from .config import Database, make_database, read_deadline
from .loans import Connection, Loans, current_flask, current_loans

_READ_ONLY = {"default_transaction_read_only": "on"}


class SyncPool:
    """Lends each request one connection, and commits it before the response is sent.

    Use `connection` in a view. It is rolled back if the view raises, and a full pool gives a 503. The pool is
    made from ``app.config``, where any value may be a string:

    - ``SYNCPOOL_URL`` is the conninfo, and is required.
    - Each option of `ConnectionPool` is its name in capitals, such as ``SYNCPOOL_MAX_SIZE``.
    - ``SYNCPOOL_DEADLINE`` is the seconds that a request has for its database work. After that it gets a 503.
      A view that is decorated with `syncpool.deadline` has that deadline instead.
    - ``SYNCPOOL_FAILOVER = True`` makes it a `FailoverPool`.
    - ``SYNCPOOL_REPLICAS`` lists the conninfos of standbys for `replica`, and ``SYNCPOOL_MAX_LAG`` is the
      seconds that they may be behind.
    - ``SYNCPOOL_REPLICA_COOKIE = False`` drops the cookie by which a user reads their own writes later.
    - ``SYNCPOOL_REPLICA_FALLBACK = False`` gives a 503, and spares the primary, when no replica can serve.

    :param app: The app to set up now. In an application factory, leave it out and call `init_app`.
    :param prefix: The start of the configuration keys. For a second database, make a second `SyncPool` with
        another prefix: ``"REPORTS"`` reads ``REPORTS_URL`` and so on.
    """

    def __init__(self, app: Flask | None = None, *, prefix: str = "SYNCPOOL") -> None:
        if not (isinstance(prefix, str) and re.fullmatch(r"[A-Z][A-Z0-9_]*", prefix)):
            raise ValueError("prefix must be the start of a config key, in capitals, such as 'REPORTS'")
        self._prefix = prefix.rstrip("_")
        self._app = app
        #: Stands for the extension among the loans, where the loan is that of `replica`.
        self._reader = object()
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        """Make the app's pool from its configuration. Nothing connects until it is used.

        :param app: The app, with its configuration loaded.
        :raises ValueError: A key is unknown or missing, or has a bad value. The message names it.
        """
        if not isinstance(app, Flask):
            raise TypeError(f"SyncPool takes a Flask app, not a {type(app).__name__}")
        databases = app.extensions.get("syncpool", {})
        if any(other._prefix == self._prefix for other in databases):
            raise RuntimeError(
                f"app {app.name!r} has a SyncPool for {self._prefix}_URL already. Use that one, or for a "
                "second database give another prefix, as in SyncPool(app, prefix='REPORTS')."
            )
        deadline = read_deadline(app.config, self._prefix)
        database = make_database(app.config, self._prefix)
        if not databases:
            hooks.install(app)
        if deadline is not None:
            deadlines.install(app, deadline)
        app.extensions["syncpool"] = {**databases, self: database}

    @property
    def pool(self) -> ConnectionPool[Any]:
        """The current app's pool. Outside a context, that of the app given to the constructor."""
        return self._database().pool

    @property
    def router(self) -> Router[Any] | None:
        """The router that `pool` belongs to, or None if the app has no replicas."""
        return self._database().router

    @property
    def connection(self) -> Connection:
        """The connection of this request or app context, borrowed on first use.

        It is committed and returned after the view and the ``after_request`` functions, or when the context
        ends. An exception rolls it back. Borrowing it returns the connection of `replica`.
        """
        loans = self._loans()
        if checkout := loans.checkouts.get(self):
            conn = checkout[1]
        else:
            with loans.lock:
                conn = checkout[1] if (checkout := loans.checkouts.get(self)) else self._borrow(loans)
        if rollback := loans.own_scope.rollback:  # asked afterwards, to see one that came meanwhile
            refuse_if_undone(rollback)
        return conn

    def _borrow(self, loans: Loans) -> Connection:
        refuse_if_undone(loans.own_scope.rollback)  # it must not take the connection that a handler needs
        # It would miss the write. And if it fell back, requests with one connection would wait for two.
        if reader := loans.checkouts.get(self._reader):
            state.hand_over(reader[1], loans.own_scope)
            loans.release(self._reader)
        return loans.borrow(self, checkout_context(self._database(current_flask()).pool, calling_frame()))

    @property
    def replica(self) -> Connection:
        """A connection to read from, which shows all that this request or app context has written.

        It is read-only, and comes from a replica that is fresh enough, or else from the primary. While the
        request holds `connection`, this is that same connection.
        """
        with (loans := self._loans()).lock:
            return self._to_read(loans, self._database())

    def _to_read(self, loans: Loans, database: Database) -> Connection:
        if self in loans.checkouts or database.handle.sandbox is not None:
            return self.connection
        write = loans.scope.writes.get(database.family)
        if checkout := loans.checkouts.get(self._reader):
            if write is loans.read_after.get(self) or database.router is None:
                return checkout[1]
            state.hand_over(checkout[1], loans.own_scope)  # its server may lack what has been written since
            loans.release(self._reader)
        loans.read_after[self] = write
        if database.router is not None:
            return loans.borrow(
                self._reader, database.router.replica(fallback=database.fallback, settings={})
            )
        conn = loans.borrow(self._reader, database.pool.connection(settings=_READ_ONLY))
        conn.read_only = True
        return conn

    def release(self) -> None:
        """Commit and return the connection now, as before a slow call. The next use borrows another."""
        self._loans().release(self._reader)
        self._loans().release(self)

    def use_settings(self, settings: Mapping[str, Any]) -> None:
        """Apply server settings for the rest of this request or app context, from its next statement.

        They hold for `connection`, `replica`, `pool` and an SQLAlchemy engine on that pool.

        :param settings: Names and values, such as ``{"app.tenant": 7}``. Calls add up.
        """
        Call(self._loans().own_scope, self._database().family, checked_settings(settings)).share()

    @contextmanager
    def rolled_back(self, app: Flask | None = None) -> Iterator[None]:
        """Return a context manager for tests, which undoes all that is done through the pool inside it.

        Requests, commands and contexts inside it see each other's work. Make one request at a time.

        :param app: The app under test. By default the current one, or that given to the constructor.
        """
        database = self._database(app)
        if database.handle.sandbox is not None:
            raise RuntimeError("rolled_back() is in force already, and can't be nested")
        if has_app_context() and self in current_loans().checkouts:
            raise RuntimeError(
                "rolled_back() can't undo the work of a connection that is borrowed already: "
                "call release() first"
            )
        conn = Context().run(database.pool.getconn, label="rolled_back", leak_threshold=None)
        try:
            sandbox = database.handle.sandbox = Sandbox(conn)
            try:
                yield
            finally:
                database.handle.sandbox = None
                if has_app_context():  # the current context must not keep its loan
                    current_loans().release(self, GeneratorExit())
                sandbox.close()
        finally:
            roll_back_and_return(conn)

    def _loans(self) -> Loans:
        try:
            return current_loans()
        except RuntimeError:
            raise RuntimeError(
                "SyncPool is being used outside a request or app context. Use `with app.app_context():`, "
                "or in a streamed response wrap the generator in flask.stream_with_context()."
            ) from None

    def _database(self, app: Flask | None = None) -> Database:
        if app is None:
            app = current_flask() if has_app_context() else self._app
        if app is None:
            raise RuntimeError("SyncPool can't tell which app is meant: use `with app.app_context():`")
        database: Database | None = app.extensions.get("syncpool", {}).get(self)
        if database is None:
            raise RuntimeError(f"this SyncPool is not set up for app {app.name!r}: call init_app(app)")
        return database
