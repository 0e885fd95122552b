"""Django's PostgreSQL backend, with its connections borrowed from a pool."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping
from copy import copy
from types import MappingProxyType
from typing import Any, cast
from weakref import WeakSet

import psycopg
from django.core.checks import register
from django.db import DEFAULT_DB_ALIAS, OperationalError, connections
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.postgresql import base
from django.db.backends.utils import CursorWrapper

from .. import ConnectionPool, PoolClosed, Router
from .._routing.router import is_lagging, token_for
from .._runtime.blocks import SettingsBlock, checked_settings, in_block
from .._runtime.fork import ProcessMark, process_mark
from .._runtime.scope import Scope, Write, current_scope
from .._session import holdings as state
from .._session.connection import checkout_of, loan_of, pool_of
from . import blocks, callers, checks, config, pools, replicas, requests, retry, threads
from .creation import DatabaseCreation
from .patching import Asked, hide_pool, mix_in
from .schema import DatabaseSchemaEditor

DjangoWrapper = base.DatabaseWrapper
_CONNECTS_BY_ITSELF = "the engine's get_new_connection() connects by itself. Have it call super()"
_MODES = [f"default_transaction_{mode}" for mode in ("isolation", "read_only", "deferrable")]

register(checks.check_databases, "syncpool")
requests.install()


class DatabaseWrapper(DjangoWrapper):
    """Django's PostgreSQL backend, with a pool for each alias. The app mixes it into each alias's engine.

    A thread borrows at its first query, and returns the connection when the request ends, when it calls
    ``close()``, or when the thread ends. ``OPTIONS["pool"]`` is False for no pool, or a dict of
    `ConnectionPool`'s options and these:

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

    #: The process that borrowed `connection`. None if that is not from a pool.
    _borrower: ProcessMark | None = None
    #: As of the last checkout outside a request, and whether `connection` has them.
    _command_settings: Mapping[str, str] = MappingProxyType({})
    _has_command_settings = False
    #: A worker's connection has been lost with an advisory lock, and the worker has yet to be told.
    _has_lost_lock = False
    #: The ``NAME`` that was last found to hold no password.
    _checked_name: object = None
    #: On a replica alias: its primary, and the last write when `connection` was borrowed.
    _replica_of: str | None = None
    _borrowed_after: Write | None = None
    #: The pool that lent `connection`.
    _entry: pools.Entry | None = None
    #: `_final_params` is running the engine's hooks.
    _is_asking = False
    _has_replicas = False

    def __init__(self, settings_dict: dict[str, Any], alias: str = DEFAULT_DB_ALIAS) -> None:
        super().__init__(settings_dict, alias)
        self._set_up()

    def _set_up(self) -> None:
        """Finish `__init__`. The app calls this too, on a wrapper that was made with another class."""
        if "_cursors" in vars(self):
            return
        #: The cursors of `connection`.
        self._cursors: WeakSet[CursorWrapper] = WeakSet()
        #: Has the thread's writes outside any other scope.
        self._own_scope = Scope(None)
        self.creation = self.creation
        self.close_at = 0  # a connection that is older than the pool ends with the next request
        if self.alias != NO_DB_ALIAS:
            if self.settings_dict.get("REPLICA_OF"):
                replicas.inherit(self.alias, self.settings_dict)
                self._replica_of = self.settings_dict["REPLICA_OF"]
            self._has_replicas = replicas.has_replicas(self.settings_dict)
        self._first_max_age = self.settings_dict.get("CONN_MAX_AGE", 0)
        requests.install()

    @property  # type: ignore[override]
    def creation(self) -> DatabaseCreation:
        return cast("DatabaseCreation", vars(self)["creation"])

    @creation.setter
    def creation(self, creation: Any) -> None:
        mix_in(DatabaseCreation, creation)
        vars(self)["creation"] = creation

    def schema_editor(self, *args: Any, **kwargs: Any) -> Any:
        mix_in(DatabaseSchemaEditor, editor := super().schema_editor(*args, **kwargs))
        return editor

    @property
    def pool(self) -> ConnectionPool[Any] | None:
        """The alias's pool, or None if pooling is off. For a replica alias it is the primary's."""
        return self._primary()._present_entry().pool if self._is_pooled() else None

    @property
    def router(self) -> Router[Any] | None:
        """The `Router` of an alias with replicas, or of its replica alias. Otherwise None."""
        return self._primary()._present_entry().router if self._is_pooled() else None

    run = retry.run

    def _present_entry(self) -> pools.Entry:
        if self.connection is not None and self._entry and not self._entry.pool.closed:
            return self._entry
        return self._entry_for(self._final_params())

    def _entry_for(self, params: pools.Params) -> pools.Entry:
        # The pool's threads may ask side by side, so each has a wrapper of its own.
        return pools.entry_for(self, params, lambda wrapper: copy(wrapper)._final_params())

    def _final_params(self) -> pools.Params:
        """Return the parameters that would reach the driver now, after all of the engine's hooks."""
        params = self.get_connection_params()
        if self._is_asking or type(self).get_new_connection is DjangoWrapper.get_new_connection:
            return params
        self._is_asking = True
        try:
            self.get_new_connection(params).close()
        except Asked as asked:
            return cast("pools.Params", asked.args[0])
        finally:
            self._is_asking = False
        raise self._cannot_pool(_CONNECTS_BY_ITSELF)

    def use_settings(self, settings: Mapping[str, Any]) -> SettingsBlock:
        """Apply server settings from the next statement, on this alias and its replica alias.

        In a request they hold until its end, through its stream and its error pages. The result can also be
        used in a ``with`` statement or as a decorator, and outside a request it must be.

        :param settings: Names and values, such as ``{"app.tenant": 7}``.
        """
        if not self._is_pooled():
            raise config.refusal(self, "use_settings() needs the pool, and OPTIONS['pool'] is False")
        if self.connection is not None and self._borrower is None:
            raise config.refusal(
                self, "use_settings() can't reach a connection that is older than the pool. Close it"
            )
        primary = self._primary()
        others = dict(checked_settings(settings))
        # A tenant's role may take the place of `assume_role`, but an engine's own SET ROLE would undo it.
        if others.pop("role", None) is not None and config.configures_itself(primary):
            raise config.refusal(
                self, "use_settings() can't set a role if the engine overrides _configure_*()"
            )
        config.check_django_settings(primary, "use_settings()", others)
        block = blocks.Settings(self._family, settings)
        # A module may be imported in some request, and what it makes is not that request's.
        if (request := requests.current_request()) and sys._getframe(1).f_code.co_name != "<module>":
            block.apply_to(request)
        return block

    @property
    def _family(self) -> object:
        return requests.family(self._replica_of or self.alias)

    def close_pool(self) -> None:
        """Close the alias's pool, and its replicas' pools. The next query makes new ones.

        A connection that is on loan stays usable, and is closed when it is returned.

        Celery calls this around each task, for fear of connections that a fork has copied. This pool never
        uses those, so it ignores Celery's calls.
        """
        if not callers.is_celery_cleanup():
            pools.close_alias(self._replica_of or self.alias)

    def get_connection_params(self) -> dict[str, Any]:
        """Return the arguments for `psycopg.connect`. Override this to choose a database or a password.

        It is called for each checkout, so cache what is slow. If it supplies the password, the pool also
        calls it for each connect, on its own thread.
        """
        if (name := self.settings_dict["NAME"]) is not self._checked_name:
            config.check_name(self)
            # Threads that race to fill Django's cache of adapters each get their own, and so would each get
            # a pool. The next call gives them all the same.
            super().get_connection_params()
            self._checked_name = name
        params = super().get_connection_params()
        if self.alias == NO_DB_ALIAS and config.follows_primary(self):
            params.setdefault("target_session_attrs", "read-write")  # it creates and drops databases
        return params

    def connect(self) -> None:
        self._borrower = self._entry = None
        self._cursors.clear()
        if not self._is_pooled():
            return super().connect()
        self._check_engine()
        try:
            super().connect()
            if self._borrower is None:
                raise self._cannot_pool(_CONNECTS_BY_ITSELF)
            self._keep_set_up()
        except BaseException as error:
            self.close()  # the next query must not run on a session whose hooks have failed
            if isinstance(error, PoolClosed) and self._entry and self._entry.pool.closed:
                return self.connect()  # another thread has closed the pool during the wait
            raise

    def _keep_set_up(self) -> None:
        """Make what the hooks and `connection_created` have set the loan's defaults, under `use_settings`."""
        traces = state.traces_of(self.connection)
        if traces.session_names or traces.calls:
            with self.wrap_database_errors:
                state.keep_settings(self.connection)
        state.forget_traces(self.connection)  # they run again for the next loan

    def _check_engine(self) -> None:
        """Refuse an engine that has its own driver or its own pool."""
        engine = type(self)
        if engine.Database is not psycopg:
            raise self._cannot_pool(
                "the engine's `Database` is not psycopg 3. For a connect() of your own, use "
                "OPTIONS['pool']['connection_class']"
            )
        if engine.pool is not DatabaseWrapper.pool:
            raise self._cannot_pool("the engine overrides `pool`. Move its options to OPTIONS['pool']")

    def _cannot_pool(self, problem: str) -> Exception:
        return config.refusal(self, f"{problem}, or set OPTIONS['pool'] to False")

    def _connect(self, **params: Any) -> psycopg.Connection[Any]:
        """Stand in for `psycopg.connect`."""
        if not self._is_pooled():
            config.check_connection_params(self, params)
            return cast("psycopg.Connection[Any]", self.Database.connect(**params))
        primary = self._primary()
        if primary is not self and isinstance(primary, self.__class__):  # a replica has no engine of its own
            params = primary._final_params()
        self._entry = entry = primary._entry_for(params)
        entry.log_in(primary, params)
        conn = self._borrow_to_read(entry) if self._replica_of else self._borrow(entry.pool)
        # Code may call `get_new_connection` itself, and Django's has autocommit only with its own pool.
        if self.__class__ is not type(self) and not self.settings_dict["OPTIONS"].get("pool"):
            conn.autocommit = params.get("autocommit", False)
        self._borrower = process_mark()
        loan = checkout_of(conn).loan
        # The blocks that are open now prevail over ``command_settings``, as later ones do.
        loan.keeper, loan.first_settings = threading.get_ident(), {}
        threads.close_at_thread_exit(self)
        return conn

    def _borrow(self, pool: ConnectionPool[psycopg.Connection[Any]]) -> psycopg.Connection[Any]:
        if self._has_replicas:
            self._return_fallbacks(pool)
        conn = pool.getconn(**self._checkout_options())
        if self._has_replicas and requests.current_request() is None:
            checkout_of(conn).loan.also_told = self._own_scope
        return conn

    def _configure_connection(self, connection: psycopg.Connection[Any]) -> bool:
        if self._borrower is None or config.configures_itself(self):
            return bool(super()._configure_connection(connection))  # type: ignore[misc]
        # The pool's settings have the role, and behind no transaction pooler the time zone.
        return config.shares_sessions(self) and self._configure_timezone(connection)

    def _configure_timezone(self, connection: psycopg.Connection[Any]) -> bool:
        if config.shares_sessions(self):
            config.check_time_zone(self, connection.info.parameter_status("TimeZone"))
            return False
        return bool(super()._configure_timezone(connection))  # type: ignore[misc]

    def _checkout_options(self) -> dict[str, Any]:
        self._has_command_settings = False
        if _is_in_request():  # one under ``runserver`` is no command
            return {}
        self._command_settings = config.command_settings(self)
        self._has_command_settings = bool(self._command_settings) and callers.is_management_command()
        # A command, a shell or a worker keeps its connection for as long as it likes.
        return {
            "leak_threshold": None,
            "settings": self._command_settings if self._has_command_settings else None,
        }

    def _follow_command(self) -> None:
        """Give ``command_settings`` to a loan that is older than ``call_command()``, or end them after it."""
        loan, settings = loan_of(self.connection), self._command_settings
        if loan is None or _is_in_request():
            return
        if self._has_command_settings and not callers.is_management_command():
            others = {name: value for name, value in loan.own_settings.items() if name not in settings}
            self._has_command_settings, loan.own_settings = False, others
        elif not self._has_command_settings and callers.is_running_command():
            # The loan's own SET prevails, as it does later, and an open transaction keeps its modes.
            kept = {*loan.take_traces().own_names, *(() if self.autocommit else _MODES)}
            added = {name: value for name, value in settings.items() if name.lower() not in kept}
            self._has_command_settings, loan.own_settings = True, {**added, **loan.own_settings}

    def _borrow_to_read(self, entry: pools.Entry) -> psycopg.Connection[Any]:
        primary = self._primary()
        if replicas.is_under_test(self.settings_dict) and not replicas.is_under_test(primary.settings_dict):
            problem = f"{primary.alias!r} has no test database. Add it to the test's `databases`"
            raise config.refusal(self, problem)
        router = cast("Router[psycopg.Connection[Any]]", entry.router)
        self._borrowed_after = write = primary._last_write()
        token, _ = token_for(router, write) or (None, 0)
        fallback = token is not None or config.may_fall_back(primary)
        conn = router.replica(after=token, fallback=fallback, **self._checkout_options()).__enter__()
        if own_writes := checkout_of(conn).loan.own_writes:
            own_writes.shown, own_writes.find = write, primary._last_write
        return conn

    def _primary(self) -> DatabaseWrapper:
        return cast("DatabaseWrapper", connections[self._replica_of]) if self._replica_of else self

    def _last_write(self) -> Write | None:
        """Return, on a primary, what a replica must have replayed to serve this request or thread."""
        writes = (requests.current_request() or self._own_scope).writes
        # Outside a request, a block also hears of commits through the pool, and on other threads.
        if (scope := current_scope()) and (write := scope.unit.writes.get(self._family)):
            writes[self._family] = max(write, writes.get(self._family, write), key=lambda each: each.at)
        return writes.get(self._family)

    def _is_behind(self) -> bool:
        """Return whether a replica alias's connection was chosen before a write that it has to show."""
        return self.connection is not None and self._primary()._last_write() is not self._borrowed_after

    def _is_busy(self) -> bool:
        """Return whether the connection has a transaction, a cursor, or state that outlives those."""
        if not self.autocommit or any(not cursor.cursor.closed for cursor in self._cursors):
            return True
        return state.is_lasting(self.connection)  # last, since it may ask the server

    def _return_fallbacks(self, pool: ConnectionPool[Any]) -> None:
        """Return the reads that fell back, so that threads don't each hold one and wait for a second."""
        for other in connections.all(initialized_only=True):
            if (
                isinstance(other, DatabaseWrapper)
                and other._replica_of == self.alias
                and pool_of(other.connection) is pool
                and not other._is_busy()
            ):
                other.close()

    def _cursor(self, name: str | None = None) -> CursorWrapper:
        blocks.check_none_dropped(self._family)
        self._catch_up()
        if self._command_settings:
            self._follow_command()
        cursor: CursorWrapper = super()._cursor(name)  # type: ignore[misc]
        self._cursors.add(cursor)
        return cursor

    def set_autocommit(self, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        # atomic() ends with this, also after a loss. A failure to borrow would hide its commit's own error.
        if self.connection is None and self._borrower and autocommit and not self.autocommit:
            self.autocommit = self.settings_dict["AUTOCOMMIT"]
            if self.autocommit:
                return
        super().set_autocommit(autocommit, *args, **kwargs)

    def on_commit(self, func: Callable[[], object], *args: Any, **kwargs: Any) -> None:
        super().on_commit(in_block(func) if self.in_atomic_block else func, *args, **kwargs)

    def _set_autocommit(self, autocommit: bool) -> None:
        if not (autocommit and self.connection.autocommit):  # Django asks for it at each checkout
            super()._set_autocommit(autocommit)  # type: ignore[misc]

    def ensure_connection(self) -> None:
        self._forget_inherited()
        super().ensure_connection()

    def close_if_unusable_or_obsolete(self) -> None:
        self._forget_inherited()
        # ``CONN_MAX_AGE`` is for the pool, but code that turns it on at run time means to keep its loan.
        if self._borrower is None or (self._first_max_age == 0 and self.settings_dict["CONN_MAX_AGE"] != 0):
            super().close_if_unusable_or_obsolete()
        elif self.connection is not None and (threads.is_in_request() or not self._holds_between_jobs()):
            self.close()
        if self._has_lost_lock:
            self._has_lost_lock = False
            if not (threads.is_in_request() or state.traces_of(self.connection).locks):
                raise OperationalError(
                    "the connection has been lost, and with it any advisory lock that this worker held. Take "
                    "it again, best with connection.pool.lock()."
                )

    def _holds_between_jobs(self) -> bool:
        """Return whether a worker's session has a lock, or the like, that its next job counts on."""
        if self.in_atomic_block or self.autocommit != self.settings_dict["AUTOCOMMIT"]:
            return False
        try:
            if holds := bool(state.held(self.connection)):
                state.undo_settings(self.connection)  # a job's tenant ends with it
                if config.has_tenants(self):
                    self.search_path_set_schemas = None  # django-tenants must set its path again
            return holds
        except psycopg.Error:
            self._has_lost_lock |= bool(state.traces_of(self.connection).locks)
            return False

    def _close(self) -> None:
        loan = loan_of(self.connection)
        if loan and loan.traces and loan.traces.locks and loan.session.is_lost and not _is_in_request():
            self._has_lost_lock = True  # atomic() closes a lost connection by itself
        super()._close()  # type: ignore[misc]

    def close_if_health_check_failed(self) -> None:
        if not self.health_check_done:  # the parent class would first look for a pool, at each cursor
            super().close_if_health_check_failed()

    def ensure_timezone(self) -> bool:
        """Set the zone of the present connection. Later ones come from a pool that is made for it."""
        return self.connection is not None and self._configure_timezone(self.connection)

    def get_autocommit(self) -> bool:
        # atomic() asks this first, and its connection can't be exchanged afterwards.
        self._catch_up()
        return super().get_autocommit()

    def _catch_up(self) -> None:
        """Return a replica alias's connection if it would show stale rows, and has nothing to lose."""
        if not (self._replica_of and self.connection is not None and self._entry and self._entry.router):
            return
        # Lag alone is no reason to drop what a stored function may have set.
        is_stale = (
            is_lagging(self._entry.router, self.connection) and state.traces_of(self.connection).is_empty
        )
        if (is_stale or self._is_behind()) and not self._is_busy():
            self.close()

    def prepare_database(self) -> None:
        if self._replica_of:
            raise config.refusal(self, f"a replica can't be migrated. Migrate {self._replica_of!r}")
        self.creation.finish_switch()  # the test runner migrates straight after it has changed NAME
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
            and not self._borrower.is_current_process()
            and self.connection.closed
            and not self.in_atomic_block
            and self.autocommit == self.settings_dict["AUTOCOMMIT"]
        ):
            self.connection = None
            # This is where a subclass forgets what it set on the session, as django-tenants does its path.
            self.close()


def _is_in_request() -> bool:
    return threads.is_in_request() or requests.current_request() is not None


hide_pool(DatabaseWrapper)
