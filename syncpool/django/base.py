"""Django's PostgreSQL backend, with its connections borrowed from a pool."""

from __future__ import annotations

from os import getpid
from typing import Any

import psycopg
from django.db.backends.base.base import NO_DB_ALIAS, BaseDatabaseWrapper
from django.db.backends.postgresql import base
from django.db.backends.utils import CursorWrapper
from django.utils.asyncio import async_unsafe

from .. import ConnectionPool
from . import config, pools, threads
from .creation import DatabaseCreation
from .schema import DatabaseSchemaEditor


class DatabaseWrapper(base.DatabaseWrapper):
    creation: DatabaseCreation
    creation_class = DatabaseCreation
    SchemaEditorClass = DatabaseSchemaEditor
    #: The process that borrowed `connection`. None if that is not from a pool.
    _borrower: int | None = None

    @property
    def pool(self) -> ConnectionPool[Any] | None:
        return pools.pool_for(self) if self._is_pooled() else None

    def close_pool(self) -> None:
        pools.close_alias(self.alias)

    def get_connection_params(self) -> dict[str, Any]:
        params = super().get_connection_params()
        if self.alias == NO_DB_ALIAS and config.pool_options(self).get("failover"):
            params.setdefault("target_session_attrs", "read-write")  # it creates and drops databases
        return params

    @async_unsafe
    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        if not self._is_pooled():
            self._borrower = None
            return super().get_new_connection(conn_params)
        level = self._chosen_isolation_level()
        self.isolation_level = level or psycopg.IsolationLevel.READ_COMMITTED
        connection = self._borrow()
        try:
            if level:
                connection.isolation_level = level
            if config.shares_sessions(self):
                config.check_time_zone(self, connection.info.parameter_status("TimeZone"))
        except BaseException:
            connection.close()
            raise
        self._borrower = getpid()
        threads.close_at_thread_exit(self)
        return connection

    def _borrow(self) -> psycopg.Connection[Any]:
        pool: ConnectionPool[psycopg.Connection[Any]] = pools.pool_for(self)
        if label := threads.request_label():
            return pool.getconn(label=label)
        # A command, a shell or a worker keeps its connection for as long as it likes.
        return pool.getconn(leak_threshold=None)

    def _close(self) -> None:
        with self.wrap_database_errors:
            if self.connection is not None:
                self.connection.close()  # the pool has `close_returns`

    def ensure_connection(self) -> None:
        self._forget_inherited()
        super().ensure_connection()

    def close_if_unusable_or_obsolete(self) -> None:
        self._forget_inherited()
        super().close_if_unusable_or_obsolete()

    def close_if_health_check_failed(self) -> None:
        # The parent class skips this for a pool, at the price of looking the pool up for each cursor.
        BaseDatabaseWrapper.close_if_health_check_failed(self)

    def ensure_timezone(self) -> bool:
        """Set the zone of the present connection. Later ones come from a pool that is made for it."""
        if self.connection is None:
            return False
        if config.shares_sessions(self):
            config.check_time_zone(self, self.connection.info.parameter_status("TimeZone"))
            return False
        return bool(self._configure_timezone(self.connection))  # type: ignore[attr-defined]

    def prepare_database(self) -> None:
        self.creation.finish_switch()  # the test runner migrates straight after it has changed NAME
        super().prepare_database()

    def chunked_cursor(self) -> CursorWrapper:
        if config.shares_sessions(self) and self.get_autocommit():
            return self.cursor()  # a cursor WITH HOLD would stay behind in one of the pooler's sessions
        return super().chunked_cursor()

    def _is_pooled(self) -> bool:
        return self.alias != NO_DB_ALIAS and self.settings_dict["OPTIONS"].get("pool") is not False

    def _chosen_isolation_level(self) -> psycopg.IsolationLevel | None:
        options = self.settings_dict["OPTIONS"]
        if "isolation_level" not in options:
            return None
        try:
            return psycopg.IsolationLevel(options["isolation_level"])
        except ValueError:
            given = options["isolation_level"]
            problem = f"OPTIONS['isolation_level'] must be a psycopg.IsolationLevel, not {given!r:.40}"
            raise config.refusal(self, problem) from None

    def _forget_inherited(self) -> None:
        """A forked child borrows afresh, unless it is in its parent's transaction, where queries raise."""
        if (
            self._borrower is not None
            and self.connection is not None
            and self.connection.closed
            and self._borrower != getpid()
            and not self.in_atomic_block
            and self.autocommit == self.settings_dict["AUTOCOMMIT"]
        ):
            self.connection = None
