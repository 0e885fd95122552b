"""Django's PostgreSQL backend, with its connections borrowed from a pool."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any, cast
from weakref import WeakSet

import psycopg
from django.core.checks import register
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, OperationalError, connections
from django.db.backends.base.base import NO_DB_ALIAS, BaseDatabaseWrapper
from django.db.backends.postgresql import base
from django.db.backends.utils import CursorWrapper
from django.utils.asyncio import async_unsafe

from .. import ConnectionPool, Router
from .._routing.router import token_for
from .._runtime.fork import ProcessMark, process_mark
from .._runtime.scope import Scope, SettingsBlock, Write, checked_settings
from .._session import holdings as state
from .._session.connection import pool_of
from . import blocks, callers, checks, config, pools, replicas, requests, threads
from .creation import DatabaseCreation
from .schema import DatabaseSchemaEditor

register(checks.check_databases, "syncpool")
requests.install()


class DatabaseWrapper(base.DatabaseWrapper):
    """Django's PostgreSQL backend, with a pool for each alias. Set ``ENGINE`` to ``"syncpool.django"``.

    A thread borrows at its first query, and returns the connection when the request ends, when it calls
    ``close()``, or when the thread ends. ``CONN_MAX_AGE`` must be 0. ``OPTIONS["pool"]`` is False for no
    pool, or a dict of `ConnectionPool`'s options and these:

    - ``command_settings``: server settings for management commands, on top of ``settings``, such as
      ``{"statement_timeout": 0}``.
    - ``deadline``: the seconds that a request has for its database work, on all aliases. A view that is
      decorated with `syncpool.deadline` has that deadline instead.
    - ``failover``: True makes it a `FailoverPool`, which also takes ``check_interval`` and ``grace``.
    - ``replicas``: standbys, such as ``["db2", "db3:5433"]``. An alias whose ``REPLICA_OF`` names this one
      reads from them.
    - ``max_lag``: the seconds that a replica may be behind.
    - ``replica_fallback``: False raises, and spares the primary, when no replica can serve.

    Any of them may be text, such as ``"10"``, ``"30s"`` or ``"true"``.

    A setting that can't work raises `ImproperlyConfigured` at the first query, and ``manage.py check``
    reports it.

    :param settings_dict: The alias's entry in ``DATABASES``.
    :param alias: Its key there.
    """

    creation: DatabaseCreation
    creation_class = DatabaseCreation
    SchemaEditorClass = DatabaseSchemaEditor
    #: The process that borrowed `connection`. None if that is not from a pool.
    _borrower: ProcessMark | None = None
    #: Whether `connection` has ``command_settings``.
    _has_command_settings = False
    #: The ``NAME`` that was last found to hold no password.
    _checked_name: object = None
    #: On a replica alias: its primary, and the last write when `connection` was borrowed.
    _replica_of: str | None = None
    _borrowed_after: Write | None = None
    #: `use_settings` has been called outside a request, and its result thrown away.
    _lacks_block = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Refuse an order of bases in which this class's schema editor hides another engine's."""
        super().__init_subclass__(**kwargs)
        if cls.SchemaEditorClass is not DatabaseSchemaEditor:
            return
        for other in cls.__bases__:
            if not issubclass(DatabaseSchemaEditor, getattr(other, "SchemaEditorClass", None) or object):
                raise ImproperlyConfigured(
                    f"{cls.__module__}.{cls.__name__} must list {other.__module__}.{other.__name__} before "
                    "syncpool's class in its bases. In this order, migrations would skip that engine's "
                    "schema editor, and with it any spatial index. For GeoDjango, use or extend the engine "
                    "'syncpool.django.postgis'"
                )

    def __init__(self, settings_dict: dict[str, Any], alias: str = DEFAULT_DB_ALIAS) -> None:
        if alias != NO_DB_ALIAS and settings_dict.get("REPLICA_OF"):
            replicas.inherit(alias, settings_dict)
            self._replica_of = settings_dict["REPLICA_OF"]
        #: The cursors of `connection`.
        self._cursors: WeakSet[CursorWrapper] = WeakSet()
        super().__init__(settings_dict, alias)
        self._has_replicas = alias != NO_DB_ALIAS and replicas.has_replicas(settings_dict)
        #: Has the thread's writes outside any other scope.
        self._own_scope = Scope(None)
        requests.install()

    @property
    def pool(self) -> ConnectionPool[Any] | None:
        """The alias's pool, or None if pooling is off. For a replica alias it is the primary's."""
        return pools.pool_for(self._primary()) if self._is_pooled() else None

    @property
    def router(self) -> Router[Any] | None:
        """The `Router` of an alias with replicas, or of its replica alias. Otherwise None."""
        return pools.router_for(self._primary()) if self._is_pooled() else None

    def use_settings(self, settings: Mapping[str, Any]) -> SettingsBlock:
        """Apply server settings from the next statement, on this alias and its replica alias.

        In a request they hold until its end, through its stream and its error pages. The result can also be
        used in a ``with`` statement or as a decorator, and outside a request it must be.

        :param settings: Names and values, such as ``{"app.tenant": 7}``.
        """
        if not self._is_pooled():
            raise config.refusal(self, "use_settings() needs the pool, and OPTIONS['pool'] is False")
        primary = self._primary()
        # A tenant's role may take the place of `assume_role`.
        others = {name: value for name, value in checked_settings(settings).items() if name != "role"}
        config.check_django_settings(primary, "use_settings()", others)
        block = blocks.Settings(self._family, settings, partial(setattr, primary, "_lacks_block", True))
        # A module may be imported in some request, and what it makes is not that request's.
        if (request := requests.current_request()) and sys._getframe(1).f_code.co_name != "<module>":
            block.apply_to(request)
        return block

    @property
    def _family(self) -> object:
        return requests.family(self._replica_of or self.alias)

    def close_pool(self) -> None:
        """Close the alias's pool, and its replicas' pools. The next query makes new ones.

        Celery calls this around each task, for fear of connections that a fork has copied. This pool never
        uses those, so it ignores Celery's calls.
        """
        if not callers.is_celery_cleanup():
            pools.close_alias(self._replica_of or self.alias)

    def get_connection_params(self) -> dict[str, Any]:
        """Return the arguments for `psycopg.connect`. Override this for a password that rotates.

        The pool calls it for each connect, on its own thread, and Django for each checkout: cache what is
        slow.
        """
        if (name := self.settings_dict["NAME"]) is not self._checked_name:
            config.check_name(self)
            self._checked_name = name
        params = super().get_connection_params()
        if self.alias == NO_DB_ALIAS and config.follows_primary(self):
            params.setdefault("target_session_attrs", "read-write")  # it creates and drops databases
        return params

    @async_unsafe
    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        self._cursors.clear()
        if not self._is_pooled():
            self._borrower = None
            config.check_connection_params(self, conn_params)
            return super().get_new_connection(conn_params)
        level = config.isolation_level(self)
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
        self._borrower = process_mark()
        threads.close_at_thread_exit(self)
        return connection

    def _borrow(self) -> psycopg.Connection[Any]:
        if self._replica_of:
            return self._borrow_to_read()
        if self._has_replicas:
            self._return_fallbacks()
        pool: ConnectionPool[psycopg.Connection[Any]] = pools.pool_for(self)
        conn = pool.getconn(**self._checkout_options())
        if self._has_replicas and requests.current_request() is None:
            conn._loan.also_told = self._own_scope  # type: ignore[attr-defined]
        return conn

    def connect(self) -> None:
        super().connect()
        state.forget_traces(self.connection)  # the receivers of `connection_created` run for each loan

    def _checkout_options(self) -> dict[str, Any]:
        if _is_in_request():
            self._has_command_settings = False
            return {}
        settings = self._command_settings()
        self._has_command_settings = bool(settings)
        # A command, a shell or a worker keeps its connection for as long as it likes.
        return {"leak_threshold": None, "settings": settings}

    def _command_settings(self) -> dict[str, str] | None:
        """Return ``command_settings`` if they apply now. A request under ``runserver`` is no command."""
        if _is_in_request() or not (settings := config.command_settings(self)):
            return None
        return settings if callers.is_management_command() else None

    def _adopt_command_settings(self) -> None:
        """Spare a migration whose connection was borrowed before ``call_command()``."""
        if (
            self.connection is None
            or self._has_command_settings
            or not (settings := self._command_settings())
        ):
            return
        if not config.shares_sessions(self):  # the session may hold the caller's advisory lock, so it stays
            with self.cursor() as cursor:
                for setting in settings.items():
                    cursor.execute("select set_config(%s, %s, false)", setting)
        elif not self._is_busy():
            self.close()

    def _borrow_to_read(self) -> psycopg.Connection[Any]:
        primary = self._primary()
        if replicas.is_under_test(self.settings_dict) and not replicas.is_under_test(primary.settings_dict):
            problem = f"{primary.alias!r} has no test database. Add it to the test's `databases`"
            raise config.refusal(self, problem)
        router = cast("Router[psycopg.Connection[Any]]", primary.router)
        self._borrowed_after = write = primary._last_write()
        token, _ = token_for(router, write) or (None, 0)
        fallback = token is not None or config.may_fall_back(primary)
        return router.replica(after=token, fallback=fallback, **self._checkout_options()).__enter__()

    def _primary(self) -> DatabaseWrapper:
        return cast("DatabaseWrapper", connections[self._replica_of]) if self._replica_of else self

    def _last_write(self) -> Write | None:
        """Return, on a primary, what a replica must have replayed to serve this request or thread."""
        request = requests.current_request()
        return (request or self._own_scope).writes.get(self._family)

    def _is_behind(self) -> bool:
        """Return whether a replica alias's connection was chosen before a write that it has to show."""
        return self.connection is not None and self._primary()._last_write() is not self._borrowed_after

    def _is_busy(self) -> bool:
        """Return whether the connection has a transaction, a cursor, or state that its own SQL shows."""
        if not self.autocommit or state.traces_of(self.connection).is_certain:
            return True
        return any(not cursor.cursor.closed for cursor in self._cursors)

    def _return_fallbacks(self) -> None:
        """Return the reads that fell back, so that threads don't each hold one and wait for a second."""
        for other in connections.all(initialized_only=True):
            if (
                isinstance(other, DatabaseWrapper)
                and other._replica_of == self.alias
                and pool_of(other.connection) is self.pool
                and not other._is_busy()
            ):
                other.close()

    def _cursor(self, name: str | None = None) -> CursorWrapper:
        self._check_block()
        self._catch_up()
        cursor: CursorWrapper = super()._cursor(name)  # type: ignore[misc]
        self._cursors.add(cursor)
        return cursor

    def _check_block(self) -> None:
        primary = self._primary()
        if primary._lacks_block:
            primary._lacks_block = False
            raise RuntimeError(
                "outside a request, use_settings() needs a `with` statement to say where its settings end. "
                "This query was not run, since it would have lacked them."
            )

    def _set_autocommit(self, autocommit: bool) -> None:
        if not (autocommit and self.connection.autocommit):  # Django asks for it at each checkout
            super()._set_autocommit(autocommit)  # type: ignore[misc]

    def _close(self) -> None:
        with self.wrap_database_errors:
            if self.connection is not None:
                self.connection.close()  # the pool has `close_returns`

    def ensure_connection(self) -> None:
        self._forget_inherited()
        super().ensure_connection()

    def close_if_unusable_or_obsolete(self) -> None:
        self._forget_inherited()
        if self._borrower is not None and not threads.is_in_request() and self._holds_between_jobs():
            return
        if self._replica_of and not self._is_busy():
            self.close()  # the parent's checks would first exchange it for a fresher one
        super().close_if_unusable_or_obsolete()

    def _holds_between_jobs(self) -> bool:
        """Return whether a worker's session has a lock, or the like, that its next job counts on."""
        if (
            self.connection is None
            or self.in_atomic_block
            or self.autocommit != self.settings_dict["AUTOCOMMIT"]
        ):
            return False
        had_lock = state.traces_of(self.connection).has_lock
        try:
            if holds := bool(state.held(self.connection)):
                state.undo_settings(self.connection)  # a job's tenant ends with it
            return holds
        except psycopg.Error as error:
            self.close()
            if had_lock:
                raise OperationalError(
                    "the connection has been lost, and with it this worker's advisory lock. Take it again."
                ) from error
            return False

    def close_if_health_check_failed(self) -> None:
        # The parent class skips this for a pool, at the price of looking the pool up for each cursor.
        BaseDatabaseWrapper.close_if_health_check_failed(self)

    def init_connection_state(self) -> None:
        if self._borrower is None:
            super().init_connection_state()
        else:  # the parent class would look the pool up again, to learn that it has nothing to add
            BaseDatabaseWrapper.init_connection_state(self)

    def ensure_timezone(self) -> bool:
        """Set the zone of the present connection. Later ones come from a pool that is made for it."""
        if self.connection is None:
            return False
        if config.shares_sessions(self):
            config.check_time_zone(self, self.connection.info.parameter_status("TimeZone"))
            return False
        return bool(self._configure_timezone(self.connection))  # type: ignore[attr-defined]

    def get_autocommit(self) -> bool:
        # atomic() asks this first, and its connection can't be exchanged afterwards.
        self._catch_up()
        return super().get_autocommit()

    def _catch_up(self) -> None:
        if self._replica_of and self._is_behind() and not self._is_busy():
            self.close()

    def prepare_database(self) -> None:
        if self._replica_of:
            raise config.refusal(self, f"a replica can't be migrated. Migrate {self._replica_of!r}")
        self.creation.finish_switch()  # the test runner migrates straight after it has changed NAME
        self._adopt_command_settings()
        super().prepare_database()

    def chunked_cursor(self) -> CursorWrapper:
        if config.shares_sessions(self) and self.get_autocommit():
            return self.cursor()  # a cursor WITH HOLD would stay behind in one of the pooler's sessions
        return super().chunked_cursor()

    def _is_pooled(self) -> bool:
        return self.alias != NO_DB_ALIAS and self.settings_dict["OPTIONS"].get("pool") is not False

    def _forget_inherited(self) -> None:
        """Drop a connection that a fork has copied. One in a transaction stays, so that its queries raise."""
        if (
            self._borrower is not None
            and self.connection is not None
            and self.connection.closed
            and not self._borrower.is_current_process()
            and not self.in_atomic_block
            and self.autocommit == self.settings_dict["AUTOCOMMIT"]
        ):
            self.connection = None
            # This is where a subclass forgets what it set on the session, as django-tenants does its path.
            self.close()


def _is_in_request() -> bool:
    return threads.is_in_request() or requests.current_request() is not None
