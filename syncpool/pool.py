"""`ConnectionPool`: its arguments and its documentation. The work is done in `_pool`."""

from __future__ import annotations

import itertools
import logging
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from types import FrameType, SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, cast

import psycopg
from psycopg.abc import Params, Query
from psycopg.rows import TupleRow

from ._config import options as checked
from ._config.options import Options, Settings
from ._connect.target import Target, check_fixed_arguments
from ._pool import retry
from ._pool.checkout import POOL_DEFAULT, application_frame, calling_frame
from ._pool.context import CheckoutContext, roll_back_and_return
from ._pool.handle import PoolHandle
from ._pool.local import LocalPool
from ._pool.reporter import Reporter
from ._pool.source import FixedSource, SourceFactory
from ._pool.stats import Health, Stats
from ._runtime.blocks import SettingsBlock
from ._session.connection import PooledConnection, pool_of
from ._session.holdings import is_in_transaction
from ._session.query import ask, run_query
from ._sizing.advice import Advice, judge
from ._sizing.saturation import LoadWatch
from .events import Listener
from .metrics import LoanInfo, Metrics

if TYPE_CHECKING:
    from typing_extensions import Self, TypeVar

    from ._jobs.listener import Listener as ChannelListener
    from ._jobs.lock import Lock

    Conn = TypeVar("Conn", bound=psycopg.Connection[Any], default=psycopg.Connection[TupleRow])
else:
    from typing import TypeVar

    Conn = TypeVar("Conn")

_Value = TypeVar("_Value")
_numbers = itertools.count(1)
#: psycopg_pool lets these be assigned, which here would do nothing.
_FIXED_OPTIONS = frozenset(
    {"conninfo", "kwargs", "connection_class", "max_waiting", "max_idle", "max_lifetime", "reconnect_timeout"}
)


class ConnectionPool(Generic[Conn]):
    """A thread-safe pool of PostgreSQL connections.

    Make it once, at import. It connects on first use, in each process, so it is safe to fork::

        pool = ConnectionPool("postgresql://app@localhost/shop", max_size=10)
        with pool.connection() as conn:
            conn.execute("update accounts set balance = 0")

    Most programs need only the first five options. Times are in seconds, up to a billion, and counts up to
    100,000. There may be 500 settings and 100 patterns. A name or a label may have 200 characters, a pattern
    600, and a conninfo or a setting's value 100,000.

    Unless you set them, ``connect_timeout`` is 5, and TCP keepalives find a dead link in about 20 s (30 s on
    Windows). ``tcp_user_timeout`` is left unset, because it also kills a ``COPY`` that waits behind a lock.

    :param conninfo: A ``postgresql://`` URL or a ``key=value`` string. The ``PG*`` variables fill in the
        rest. It may be a function, which is called for each connect, so that passwords can rotate.
    :param min_size: How many connections each process keeps open, by default 1. If it is positive and given
        alone, it fixes the size. Unless it is given, the last connection is closed after 5 unused minutes.
    :param max_size: The most connections in each process, by default 10.
    :param timeout: The limit on a whole checkout: the queue, the name lookup, the connect and validation.
    :param settings: Server settings that every borrower sees, such as ``{"statement_timeout": "5s"}``.
    :param kwargs: More arguments for ``psycopg.connect()``, such as ``autocommit``. It may be a function.
    :param connection_class: A subclass of ``psycopg.Connection`` to connect with.
    :param name: Shown in errors, logs, events and metrics.
    :param open: ``True`` connects now, and raises if that fails. ``False`` keeps the pool closed until
        `open`. Unset, the pool connects on first use.
    :param configure: Called with each new connection, and committed. The settings, role, adapters and
        handlers that it leaves are what every borrower starts from. Each of its statements gets 30 s. It may
        not keep the connection, leave a lock or the like, or set a custom setting under a computed name.
    :param check: Called with the connection before each loan. If it raises, another connection is tried.
    :param reset: Called with the connection after each loan. If it raises, the connection is closed.
    :param reset_session: Whether to clear settings, locks, temporary tables and the like after each loan.
        ``"discard"`` uses ``DISCARD ALL``, which also drops prepared statements. ``False`` lets one
        borrower's state reach the next.
    :param close_returns: Make ``conn.close()`` return the connection to the pool, and not close it.
    :param max_waiting: With this many callers in the queue, the next gets `TooManyRequests`. 0 is no limit.
    :param queue_target: Once the queue has not been empty for 1 s, a caller waits at most this long, and then
        gets `TooManyRequests`. A wait for the server to come back doesn't count. ``None`` turns it off.
    :param label_limits: The most connections that loans with a matching label may hold together, as in
        ``{"GET /reports/*": 2}``. Patterns are shell-style, and the first match counts.
    :param max_idle: Close a connection above `min_size` that has been idle this long. ``None`` is never.
    :param max_lifetime: Replace each connection after 90% to 100% of this time. ``None`` is never.
    :param ping_after: Ping a connection before lending it, if it has not answered for this long.
    :param leak_threshold: Warn of a loan that has sat unused this long. ``None`` turns the warning off.
    :param leak_stacks: Record the whole stack of each checkout for that warning, which slows checkouts.
    :param reconnect_timeout: After each such stretch of failed connects, log a warning and call
        `reconnect_failed`. The pool goes on trying, unless `min_size` is unset and no caller has waited for 6
        minutes.
    :param reconnect_failed: Called with the pool at those times.
    :param num_workers: The most connects that run side by side. Unset, there is one for each waiter.
    :param pooler: ``"transaction"`` or ``"session"``: the mode of a pooler such as PgBouncer, if one is in
        the path.
    :raises TypeError, ValueError: If an option is misspelt, or has a value that can't work.
    """

    #: Makes, in each process, the source that says which server to connect to.
    _new_source: SourceFactory = FixedSource
    #: For any of the pool's errors, a subclass to raise in its place.
    _error_classes: ClassVar[Mapping[Any, type[Exception]]] = {}
    #: The first value of `Options.most_idle`.
    _most_idle: ClassVar[int] = checked.MAX_COUNT

    def __init__(
        self,
        conninfo: str | Callable[[], str] = "",
        *,
        min_size: int | None = None,
        max_size: int | None = None,
        timeout: float = 5.0,
        settings: Settings | None = None,
        kwargs: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None = None,
        connection_class: type[Conn] = cast("Any", psycopg.Connection),  # noqa: B008
        name: str | None = None,
        open: bool | None = None,
        configure: Callable[[Conn], object] | None = None,
        check: Callable[[Conn], object] | None = None,
        reset: Callable[[Conn], object] | None = None,
        reset_session: bool | Literal["discard"] = True,
        close_returns: bool = False,
        max_waiting: int = 0,
        queue_target: float | None = None,
        label_limits: Mapping[str, int] | None = None,
        max_idle: float | None = 30.0,
        max_lifetime: float | None = 1800.0,
        ping_after: float = 1.0,
        leak_threshold: float | None = 5.0,
        leak_stacks: bool = False,
        reconnect_timeout: float = 300.0,
        reconnect_failed: Callable[[Self], object] | None = None,
        num_workers: int | None = None,
        pooler: Literal["transaction", "session"] | None = None,
    ) -> None:
        if check is ConnectionPool.check_connection:  # the pool's own ping does the same, under a time limit
            check, ping_after = None, 0.0
        options = Options(SimpleNamespace(**locals(), most_idle=self._most_idle))
        self._check_target(check_fixed_arguments(options))
        #: Whether ``conn.close()`` returns the connection to the pool.
        self.close_returns = checked.flag("close_returns", close_returns)
        reporter = Reporter(f"pool-{next(_numbers)}" if name is None else checked.short_text("name", name))
        self._handle = self._new_handle(options, reporter)
        self._stats = Stats(self._handle)
        if open is None or checked.flag("open", open):
            self._handle.allow_use()
        if open:
            try:
                self.wait(options.timeout)
            except BaseException:
                self.close()
                raise

    def _new_handle(self, options: Options, reporter: Reporter) -> PoolHandle:
        new_local = partial(_new_local, weakref.ref(self), options, reporter, self._new_source)
        return PoolHandle(options, reporter, new_local, self._error_classes)

    @classmethod
    def from_env(cls, prefix: str = "SYNCPOOL", **defaults: Any) -> Self:
        """Return a pool that environment variables describe.

        The address is ``SYNCPOOL_URL``, or else ``DATABASE_URL``. Each option is read from its name in
        capitals, as in ``SYNCPOOL_MAX_SIZE=20``, ``SYNCPOOL_TIMEOUT=500ms`` or
        ``SYNCPOOL_SETTINGS__statement_timeout=5s``. A blank variable counts as unset.

        :param prefix: In place of ``SYNCPOOL``, for a second database. ``DATABASE_URL`` is then not read.
        :param defaults: Options of the pool. A variable overrides the one of its name, or adds to a dict.
        :raises ValueError: If there is no address, or a variable is misspelt or has a value that can't work.
        """
        # Imported here, so that a program that passes its options doesn't wait for the parsers.
        from ._config.environment import pool_from_environment
        from ._config.text import option_types

        types: dict[str, str] = {}
        for base in cls.__mro__:
            if issubclass(base, ConnectionPool):
                types |= option_types(base)
        return pool_from_environment(cls, types, prefix, defaults)

    def _check_target(self, target: Target) -> None:
        """Raise `ValueError` for a conninfo that this kind of pool can't use."""

    def __setattr__(self, name: str, value: object) -> None:
        # A user's subclass may have an attribute of its own under such a name.
        if name in _FIXED_OPTIONS and type(self).__module__.startswith("syncpool."):
            raise AttributeError(
                f"{name} can't be changed once the pool is made. For a conninfo or kwargs that change, "
                "pass a function."
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        if not hasattr(self, "_handle"):  # a debugger or an error tracker is showing a failed constructor
            return f"<{type(self).__name__} [not initialised]>"
        return (
            f"<{type(self).__name__} {self.name!r} {self.min_size}..{self.max_size} [{self._handle.status}]>"
        )

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def name(self) -> str:
        """The name that errors, logs, events and metrics show."""
        return self._handle.reporter.name

    @property
    def min_size(self) -> int:
        """How many connections each process keeps open. `resize` changes it."""
        return self._handle.options.min_size

    @property
    def max_size(self) -> int:
        """The most connections in each process. `resize` changes it."""
        return self._handle.options.max_size

    @property
    def timeout(self) -> float:
        """The default limit on a checkout, in seconds."""
        return self._handle.options.timeout

    @property
    def closed(self) -> bool:
        """Whether the pool has been closed, or was made with ``open=False`` and has not been opened."""
        return self._handle.status != "open"

    def connection(
        self,
        timeout: float | None = None,
        *,
        settings: Settings | None = None,
        label: str | None = None,
        leak_threshold: float | None = POOL_DEFAULT,
    ) -> AbstractContextManager[Conn]:
        """Lend a connection to a ``with`` block. Commit if the block succeeds, and roll back if it raises.

        The connection can't be used after the block.

        :param timeout: The limit on this checkout, in place of the pool's.
        :param settings: Server settings for this loan alone, such as ``{"app.tenant": 7}``.
        :param label: Names the loan in leak warnings, timeouts and events, and for `label_limits`.
        :param leak_threshold: In place of the pool's. ``None`` turns the warning off for this loan.
        :raises PoolTimeout: If no connection can be lent within `timeout`, or before a `deadline`.
        :raises TooManyRequests: If the pool is overloaded, as `max_waiting` or `queue_target` defines that.
        :raises ConnectionRejected: If the server refuses the login.
        :raises PoolClosed: If the pool is closed.
        """
        handle, caller = self._handle, sys._getframe(1)
        options = handle.defaults
        is_plain = timeout is None and settings is None and label is None and leak_threshold is POOL_DEFAULT
        if options is None or not is_plain:
            caller = application_frame(caller)  # an integration always passes an argument
            options = handle.checkout_options(caller, timeout, settings, label, leak_threshold)
        return CheckoutContext(handle, self, options, caller)

    def getconn(
        self,
        timeout: float | None = None,
        *,
        settings: Settings | None = None,
        label: str | None = None,
        leak_threshold: float | None = POOL_DEFAULT,
    ) -> Conn:
        """Lend a connection until `putconn` is called with it. The arguments are those of `connection`.

        Commit your work before you return the connection.
        """
        context = checkout_context(self, calling_frame(), timeout, settings, label, leak_threshold)
        return cast("Conn", context.__enter__())

    def putconn(self, conn: Conn) -> None:
        """Take back a connection from `getconn`. An open transaction is rolled back, with a warning.

        :param conn: The connection, which can't be used afterwards.
        :raises ValueError: If it is not this pool's, or has been returned already.
        """
        if not isinstance(conn, PooledConnection) or pool_of(conn) is not self:
            origin = f"comes from {owner!r}" if (owner := pool_of(conn)) else "does not come from a pool"
            raise ValueError(f"pool {self.name!r} can't take back this {type(conn).__name__}: it {origin}")
        if conn._was_closed and not self.close_returns:
            conn._was_closed = False  # close() and then putconn() is the usual way to replace it
            return
        was_in_transaction = is_in_transaction(conn)
        roll_back_and_return(conn)
        if was_in_transaction:
            caller = calling_frame()
            self._handle.reporter.log(
                logging.WARNING,
                f"putconn() at {caller.f_code.co_filename}:{caller.f_lineno} rolled back an open "
                "transaction. Call commit() or rollback() first.",
            )

    def query(
        self,
        query: Query,
        params: Params | None = None,
        *,
        timeout: float | None = None,
        settings: Settings | None = None,
        label: str | None = None,
    ) -> list[Any]:
        """Run one statement and commit it, in one round trip. Return its rows, or an empty list.

        The keyword arguments are those of `connection`.

        :param query: The statement, as for psycopg's ``execute()``. It can't be ``BEGIN`` or ``COPY``.
        :param params: The values for its placeholders.
        :raises CommitOutcomeUnknown: If the connection was lost while the statement ran.
        :raises DataError: If it was committed, but psycopg can't convert its rows.
        """
        context = checkout_context(self, calling_frame(), timeout, settings, label)
        with context as conn:
            return run_query(conn, query, params, self._handle.options)

    def run(
        self,
        fn: Callable[[Conn], _Value],
        attempts: int = 3,
        *,
        isolation_level: psycopg.IsolationLevel | str | None = None,
        timeout: float | None = None,
        settings: Settings | None = None,
        label: str | None = None,
        leak_threshold: float | None = POOL_DEFAULT,
    ) -> _Value:
        """Call ``fn(conn)`` in a transaction, commit, and return the result. Try again where that is safe.

        That is after a lost connection, a failover, a deadlock or a serialization failure, if nothing can
        have been committed. The other arguments are those of `connection`, and apply to each attempt.

        :param fn: The work. It may run more than once, so it must have no effects outside the database.
        :param attempts: The most times to call it.
        :param isolation_level: That of each attempt's transaction, such as ``"serializable"``.
        """
        context = checkout_context(self, calling_frame(), timeout, settings, label, leak_threshold)
        once = partial(retry.on_new_loan, context, checked.plain_function("fn", fn))
        return retry.run(once, attempts, isolation_level, timeout=timeout)

    def use_settings(self, settings: Settings) -> SettingsBlock:
        """Apply server settings to every loan of this pool inside a ``with`` block or a decorated function.

        They hold from the next statement, also on a connection that is borrowed already, and through commits
        and rollbacks. Blocks nest, and follow threads and greenlets as a context variable does.

        :param settings: Names and values, such as ``{"app.tenant": 7}``.
        """
        return SettingsBlock(self._handle.options.family, settings)

    def lock(self, name: str | int, timeout: float | None = 0) -> AbstractContextManager[Lock]:
        """Hold an advisory lock for a ``with`` block, so that a job runs only once across machines.

        The lock has a connection of its own, outside `max_size`. If it is lost, `Lock.check`, each commit on
        this pool inside the block, and the end of the block raise `LockLost`. The next holder gets the lock
        only once any commit that was already under way has ended.

        :param name: Text, or the number that other programs pass to ``pg_advisory_lock()``.
        :param timeout: How long to wait while another session holds it. ``None`` is no limit.
        :raises LockUnavailable: If it is still held after `timeout`.
        """
        from ._jobs.lock import LockBlock, key_of

        key_of(name)
        return LockBlock(self._handle, name, checked.seconds_or_never("timeout", timeout))

    def listen(
        self, *channels: str, on_reconnect: Callable[[], object] | None = None, conninfo: str | None = None
    ) -> ChannelListener:
        """Start listening for notifications, on a connection that is outside `max_size` and is kept up.

        :param channels: Their names, exactly as ``pg_notify()`` is given them.
        :param on_reconnect: Called by the reader after a gap, once the listener is listening again.
        :param conninfo: The server's direct address, which a pool behind a transaction pooler needs. What
            it leaves out, such as the password, is the pool's.
        """
        from ._jobs.listener import Listener, direct_options

        handle = self._handle
        if conninfo is not None:
            handle.local()  # which raises if the pool is closed
            handle = self._new_handle(direct_options(handle.options, conninfo), handle.reporter)
            handle.allow_use()
        elif handle.options.route.shares_sessions:
            raise ValueError(
                "with pooler='transaction', a LISTEN would stay on a session that other clients share. "
                "Pass the server's direct address, as in listen(..., conninfo='host=db port=5432')."
            )
        return Listener(handle, channels, on_reconnect, self._handle)

    def open(self, wait: bool = False, timeout: float = 30.0) -> None:
        """Start connecting now, in the background. It is cheap to call again.

        :param wait: Also wait for the connections, as `wait` does.
        :param timeout: The limit on that wait.
        """
        self._handle.allow_use()
        self._handle.local().maintenance.start()
        if wait:
            self.wait(timeout)

    def wait(self, timeout: float = 30.0) -> None:
        """Wait until there are `min_size` connections, and at least one. The pool stays open if this raises.

        :param timeout: After this long, raise `PoolTimeout`.
        """
        self._handle.wait(checked.seconds("timeout", timeout))

    def close(self, timeout: float | None = 5.0) -> None:
        """Close the pool for good. A script needn't call this.

        :param timeout: How long other threads' loans get to end. Then their queries are cancelled, and their
            connections closed. ``None`` neither waits nor cuts a loan: each connection closes at its return.
        """
        self._handle.close(None if timeout is None else checked.seconds("timeout", timeout))

    def resize(self, min_size: int, max_size: int | None = None) -> None:
        """Change the size. Connections over the new maximum are closed as they come back.

        :param min_size: How many connections to keep open.
        :param max_size: The most connections. By default it equals `min_size`, or is 10 if that is 0.
        """
        self._handle.options.resize(*checked.sizes(min_size, max_size))
        if local := self._handle.existing():
            local.maintenance.resize()

    def drain(self) -> None:
        """Replace every connection: idle ones now, and the others as they come back."""
        if local := self._handle.existing():
            local.connector.drain()

    def check(self) -> None:
        """Ping each idle connection now, and replace those that fail."""
        if local := self._handle.existing():
            local.maintenance.check_idle()

    @staticmethod
    def check_connection(conn: psycopg.Connection[Any]) -> None:
        """Ping a connection, and raise unless it answers. As the `check` option, it means ``ping_after=0``.

        :param conn: Any psycopg connection.
        """
        ask(conn, b"")

    def reconnect_failed(self) -> None:
        """Call the option of this name. The pool calls this method, so a subclass may override it."""
        if callback := self._handle.options.reconnect_failed:
            callback(self)

    def add_listener(self, listener: Listener) -> None:
        """Have a function called with each `Event`.

        :param listener: It runs on the thread where the event happens, so it must be quick, and no pool
            lends it a connection, except at a ``failover``. If it raises, that is only logged.
        """
        self._handle.reporter.add_listener(checked.plain_function("listener", listener))

    def remove_listener(self, listener: Listener) -> None:
        """Stop calling a function with events.

        :param listener: One that was given to `add_listener`.
        """
        self._handle.reporter.remove_listener(listener)

    def metrics(self) -> Metrics:
        """Return a snapshot of the pool in this process. This does no I/O, and doesn't open the pool."""
        return self._stats.metrics()

    def loans(self) -> list[LoanInfo]:
        """Return who holds each connection that is on loan in this process, oldest first. It does no I/O."""
        return self._stats.loans()

    def health(self, timeout: float = 1.0) -> Health:
        """Return whether the pool can serve, for a readiness route. It never queues behind borrowers.

        :param timeout: How long to wait for a connection to answer a ping.
        """
        caller = calling_frame()
        # The label is added afterwards, so that no pattern of `label_limits` applies.
        options = replace(
            self._handle.checkout_options(caller, timeout), label="health", ping=True, pool=None
        )
        return self._stats.health(CheckoutContext(self._handle, self, options, caller))

    def advice(self) -> Advice:
        """Return a verdict on `max_size`, from the last 30 s of load in this process. This does no I/O."""
        if (local := self._handle.existing()) is None:
            return judge([], self.max_size, {})
        return cast(LoadWatch, local.observer).advice(local.state.snapshot())

    def get_stats(self) -> dict[str, int]:
        """Return the main metrics under psycopg_pool's names, counted since the last `pop_stats`."""
        return self._stats.since_pop()

    def pop_stats(self) -> dict[str, int]:
        """Return `get_stats`, and start its counters again. `metrics` is not affected."""
        return self._stats.since_pop(pop=True)


def handle_of(pool: ConnectionPool[Any]) -> PoolHandle:
    """Return the core of a pool, for the layers that are built on pools."""
    return pool._handle


def checkout_context(pool: ConnectionPool[Any], caller: FrameType, *arguments: object) -> CheckoutContext:
    """Return what `connection` would, with these arguments, if `caller` had called it."""
    handle = handle_of(pool)
    return CheckoutContext(handle, pool, handle.checkout_options(caller, *arguments), caller)


def _new_local(
    pool: weakref.ref[ConnectionPool[Any]], options: Options, reporter: Reporter, new_source: SourceFactory
) -> LocalPool:
    """Return the pool's machinery for this process. Its threads must not keep the pool alive."""

    def on_long_outage() -> None:
        if (alive := pool()) is not None:
            alive.reconnect_failed()

    return LocalPool(options, reporter, new_source, on_long_outage, LoadWatch(reporter, options.label_limits))
