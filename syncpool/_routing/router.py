"""`Router`: its arguments, its pools and its documentation."""

from __future__ import annotations

import itertools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, cast, get_args

import psycopg

from .._config import options as checked
from .._config.options import Settings
from .._connect import positions
from .._connect.addresses import Address
from .._failover.pool import FailoverPool
from .._pool.checkout import POOL_DEFAULT, CheckoutOptions, binding_deadline, calling_frame, within_deadline
from .._pool.context import CheckoutContext
from .._pool.refusals import pool_closed
from .._runtime.blocks import SettingsBlock
from .._runtime.clock import Clock
from .._runtime.fork import PerProcess
from .._runtime.scope import Write
from .._session.connection import checkout_of, is_in_use, pool_of
from ..errors import PoolTimeout
from ..events import Listener
from ..metrics import Fallback, RouterMetrics, ServerMetrics
from ..pool import Conn, ConnectionPool, checkout_context, handle_of
from . import token, writes
from .monitor import ReplicaMonitor
from .read import READ_ONLY, Read
from .replica import ReplicaSource

if TYPE_CHECKING:
    from typing_extensions import Self

MAX_REPLICAS = 64
#: How long a primary that withholds its WAL position is not asked for it again.
_WITHHELD_FOR = 60.0
#: How long to wait for a connection, to learn a write's position. After that, reads go to the primary.
_POSITION_WAIT = 0.1
Conninfo = str | Callable[[], str]
_numbers = itertools.count(1)


class _ReplicaPool(ConnectionPool[Any]):
    _new_source = ReplicaSource


class Router(Generic[Conn]):
    """Sends writes to the primary, and reads to streaming replicas that are fresh enough.

    It has a `FailoverPool` for the primary, and a pool for each replica. With a token, a read sees a given
    write, from any process::

        router = Router("postgresql://app@db1/shop", ["postgresql://app@db2/shop"])
        with router.primary() as conn:
            conn.execute("update accounts set balance = 0")
        with router.replica(after=router.position()) as conn:
            conn.execute("select balance from accounts")

    :param primary: The primary's conninfo, as for `FailoverPool`.
    :param replicas: The conninfo of each replica, up to 64. List each on its own, not a load balancer.
    :param max_lag: A replica that is more seconds behind than this gets no reads.
    :param check_interval: How often, in seconds, to measure lag and check roles while the router is in use.
    :param grace: How long, in seconds, loans on the old primary may go on after a failover.
    :param name: The name of the primary's pool. The replicas' are ``NAME-replica-1`` and so on.
    :param open: ``True`` connects now, and raises if the primary can't be reached. ``False`` keeps the router
        closed until `open`. Unset, it connects on first use.
    :param connection_class: A subclass of ``psycopg.Connection`` to connect with.
    :param options: The other options of `ConnectionPool`, which apply to each server's pool.
    """

    def __init__(
        self,
        primary: Conninfo,
        replicas: Sequence[Conninfo] = (),
        *,
        max_lag: float = 2.0,
        check_interval: float = 2.0,
        grace: float = 5.0,
        name: str | None = None,
        open: bool | None = None,
        connection_class: type[Conn] = cast("Any", psycopg.Connection),  # noqa: B008
        **options: Any,
    ) -> None:
        max_lag = checked.seconds("max_lag", max_lag)
        _check_arguments(replicas, options)
        name = f"router-{next(_numbers)}" if name is None else checked.short_text("name", name)
        lazily = None if open is None or checked.flag("open", open) else False
        options |= {"connection_class": connection_class, "open": lazily}
        pool: FailoverPool[Conn] = FailoverPool(
            primary, name=name, check_interval=check_interval, grace=grace, **options
        )
        standbys = pool._policy.standbys = _Standbys(self)
        # In case a replica is promoted, and takes a stray write.
        if not handle_of(pool).options.route.shares_sessions:
            options["settings"] = {**handle_of(pool).options.settings, **READ_ONLY}
        self._position_withheld_until = float("-inf")
        self._write_lifetime = writes.lifetime(max_lag, checked.seconds("check_interval", check_interval))
        self._replicas: list[ConnectionPool[Any]] = []
        for number, conninfo in enumerate(replicas, 1):
            try:
                self._replicas.append(_ReplicaPool(conninfo, name=f"{name:.180}-replica-{number}", **options))
            except (TypeError, ValueError) as error:
                raise type(error)(f"replica {number}: {error}") from None
        self._new_monitor = partial(
            ReplicaMonitor, pool, self._replicas, check_interval, max_lag, standbys.note_promotion
        )
        self._monitors: PerProcess[ReplicaMonitor] = PerProcess()
        self._defaults = handle_of(pool).defaults
        self._primary = pool
        set_family(self, object())
        if open:
            try:
                self.open(wait=True, timeout=pool.timeout)
            except BaseException:
                self.close()
                raise

    def __repr__(self) -> str:
        if not hasattr(self, "_primary"):  # a debugger or an error tracker is showing a failed constructor
            return f"<{type(self).__name__} [not initialised]>"
        return f"<{type(self).__name__} {self.name!r} with {len(self._replicas)} replicas>"

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def name(self) -> str:
        """The name of the router, and of its primary's pool."""
        return self._primary.name

    @property
    def pool(self) -> FailoverPool[Conn]:
        """The primary's pool, for `run`, `query`, `reconnect` and the rest."""
        return self._primary

    def primary(
        self,
        timeout: float | None = None,
        *,
        settings: Settings | None = None,
        label: str | None = None,
        leak_threshold: float | None = POOL_DEFAULT,
    ) -> AbstractContextManager[Conn]:
        """Lend a connection to the primary. The arguments are those of `ConnectionPool.connection`."""
        return checkout_context(self._primary, calling_frame(), timeout, settings, label, leak_threshold)

    def replica(
        self,
        timeout: float | None = None,
        *,
        max_lag: float | None = None,
        after: str | None = None,
        fallback: bool = True,
        settings: Settings | None = None,
        label: str | None = None,
        leak_threshold: float | None = POOL_DEFAULT,
    ) -> AbstractContextManager[Conn]:
        """Lend a read-only connection to the least busy replica that is fresh enough, or else to the primary.

        The other arguments are those of `ConnectionPool.connection`. One `timeout` covers the whole choice.
        Inside a request or a `use_settings` block, the read sees what that has committed, even if only the
        primary has it.

        :param max_lag: The most lag, in seconds, that this read accepts, in place of the router's.
        :param after: A token from `position`. The read sees all that was committed before it was taken.
        :param fallback: If false, raise `NoReplica` where the read would go to the primary.
        """
        is_plain = timeout is None and settings is None and label is None and leak_threshold is POOL_DEFAULT
        write = writes.last_write(handle_of(self._primary).options.family)
        own, own_writes = write and self._position_of(write), writes.OwnWrites(self, write)
        if is_plain and max_lag is None and after is None and fallback is True and self._defaults and not own:
            read = Read(self._monitor, None, None, True, own_writes)
            return CheckoutContext(read, self._primary, self._defaults, sys._getframe(1))
        caller = calling_frame()
        options = handle_of(self._primary).checkout_options(caller, timeout, settings, label, leak_threshold)
        given = None if after is None else token.read(after)
        read = Read(
            self._monitor,
            None if max_lag is None else checked.seconds("max_lag", max_lag),
            writes.later(given, own) if own else given,
            checked.flag("fallback", fallback) or bool(own),
            own_writes,
        )
        return CheckoutContext(read, self._primary, options, caller)

    def use_settings(self, settings: Settings) -> SettingsBlock:
        """Apply server settings to the loans of every server, as `ConnectionPool.use_settings` does.

        :param settings: Names and values, such as ``{"app.tenant": 7}``.
        """
        return self._primary.use_settings(settings)

    def _monitor(self) -> ReplicaMonitor:
        """Return this process's monitor, which is made if need be. Raises `PoolClosed` unless it is open."""
        if handle_of(self._primary).status == "closed":
            raise pool_closed(self.name)
        return self._monitors.get() or self._monitors.setdefault(self._new_monitor())

    def _position_of(self, write: Write | None) -> positions.Position | None:
        return writes.position_of(write, self._write_lifetime, self._ask_after_commit)

    def _ask_after_commit(self, conn: Any) -> str:
        """Return a token, by the connection that has committed if that is still on loan."""
        if binding_deadline(-math.inf):
            return token.write(positions.PRIMARY_ONLY)
        if (
            (checkout := checkout_of(conn))
            and checkout.thread[1] == threading.get_ident()
            and not is_in_use(conn)
        ):
            return self._token(conn)
        with self._own_loan(_POSITION_WAIT) as borrowed:
            return self._token(borrowed)

    def _own_loan(self, wait: float) -> AbstractContextManager[Any]:
        """Lend a connection to the primary that takes nothing from the caller's scope."""
        options = CheckoutOptions(min(self._primary.timeout, wait), math.inf, label="position")
        return CheckoutContext(handle_of(self._primary), self._primary, options, calling_frame())

    def _present_position(self) -> positions.Position:
        """Return the primary's position, with a full wait for a connection, or else `PRIMARY_ONLY`."""
        if Clock.now() >= self._position_withheld_until:
            with suppress(psycopg.Error), self._own_loan(math.inf) as borrowed:
                return token.read(self._token(borrowed))
        return positions.PRIMARY_ONLY

    def _flush_to(self, position: positions.Position) -> bool:
        """Have the primary send its WAL up to a position. Return False if it couldn't be asked."""
        with suppress(psycopg.Error), self._own_loan(_POSITION_WAIT) as borrowed:
            positions.flush_to(borrowed, position)
            return True
        return False

    def position(self, conn: Conn | None = None) -> str:
        """Return a token for all that is committed so far. It is safe in a cookie or a URL.

        If a `deadline` leaves no time to ask, the token is one that sends reads to the primary.

        :param conn: A connection to the primary that you hold, so that this needs no second one. Commit
            first.
        """
        if conn is not None and pool_of(conn) is not self._primary:
            raise ValueError(f"position() takes a connection to the primary of router {self.name!r}")
        # The caller's work is committed, so a deadline must not make it look as if it had failed.
        if binding_deadline(-math.inf):
            return token.write(positions.PRIMARY_ONLY)
        wait_ends_at = Clock.now() + self._primary.timeout
        try:
            if conn is not None:
                return self._token(conn)
            with checkout_context(self._primary, calling_frame()) as borrowed:
                return self._token(borrowed)
        except psycopg.OperationalError as error:
            if not binding_deadline(wait_ends_at if isinstance(error, PoolTimeout) else -math.inf):
                raise
        return token.write(positions.PRIMARY_ONLY)

    def _token(self, conn: psycopg.Connection[Any]) -> str:
        """Return the primary's position as a token. A refusal is an error in its log, so it is remembered."""
        if Clock.now() < self._position_withheld_until:
            return token.write(positions.PRIMARY_ONLY)
        position = positions.position(conn)
        if position == positions.PRIMARY_ONLY:
            self._position_withheld_until = Clock.now() + _WITHHELD_FOR
        return token.write(position)

    def open(self, wait: bool = False, timeout: float = 30.0) -> None:
        """Start connecting now, in the background.

        :param wait: Also wait until the primary is ready, or raise. A replica may be down.
        :param timeout: The limit on that wait.
        """
        for pool in self._replicas:
            handle_of(pool).allow_use()
        self._primary.open(wait, timeout)
        self._monitor().await_lag(within_deadline(Clock.now() + (timeout if wait else 0)))

    def close(self, timeout: float | None = 5.0) -> None:
        """Close every pool for good.

        :param timeout: How long other threads' loans get to end, in all. ``None`` cuts no loan.
        """
        deadline = None if timeout is None else Clock.now() + checked.seconds("timeout", timeout)
        for pool in (*self._replicas, self._primary):
            handle_of(pool).refuse_use()
        for pool in (self._primary, *self._replicas):
            pool.close(None if deadline is None else max(0.0, deadline - Clock.now()))
        if monitor := self._monitors.get():
            monitor.stop()

    def add_listener(self, listener: Listener) -> None:
        """Have a function called with the events of every pool.

        :param listener: As for `ConnectionPool.add_listener`. `Event.pool` tells the pools apart.
        """
        for pool in (self._primary, *self._replicas):
            pool.add_listener(listener)

    def remove_listener(self, listener: Listener) -> None:
        """Stop calling a function with events.

        :param listener: One that was given to `add_listener`.
        """
        for pool in (self._primary, *self._replicas):
            pool.remove_listener(listener)

    def metrics(self) -> RouterMetrics:
        """Return a snapshot of the router in this process. This does no I/O."""
        monitor, now = self._monitors.get(), Clock.now()
        replicas = [ServerMetrics("unknown", None, False, pool.metrics()) for pool in self._replicas]
        primary = ServerMetrics("unknown", None, False, self._primary.metrics())
        if monitor and monitor.is_awake:
            for index, replica in enumerate(monitor.replicas):
                status = replica.source.status
                lag = (
                    status.lag.at(now)
                    if status.role == "replica" and (status.lag.replayed or status.lag.snapshot)
                    else None
                )
                replicas[index] = ServerMetrics(status.role, lag, status.can_serve(now), replicas[index].pool)
        if monitor and (
            (selector := monitor.primary_source.tracker.selector).primary or monitor.sampler.failure
        ):
            is_up = selector.trusted is not None
            primary = ServerMetrics("primary" if is_up else "down", None, is_up, primary.pool)
        fallbacks = {reason: monitor.fallbacks[reason] if monitor else 0 for reason in get_args(Fallback)}
        return RouterMetrics(self.name, primary, tuple(replicas), fallbacks)


class _Standbys:
    """The router as its primary's pool sees it. It is held weakly, since that pool may outlive it."""

    def __init__(self, router: Router[Any]) -> None:
        self._router = weakref.ref(router)
        #: The replicas that have been seen promoted, by name. A forked child inherits them.
        self._promoted: dict[str, Address] = {}

    def note_promotion(self, name: str, address: Address) -> None:
        self._promoted[name] = address

    def promoted(self) -> Iterable[Address]:
        return self._promoted.copy().values()

    def start_checks(self) -> None:
        if router := self._router():
            router._monitor().wake()

    def are_checked(self) -> bool:
        if (router := self._router()) is None:
            return True
        return (monitor := router._monitors.get()) is not None and monitor.has_checked_roles()

    def await_checks(self, deadline: float) -> None:
        if (router := self._router()) and (monitor := router._monitors.get()):
            monitor.await_roles(deadline)

    def after_failover(self) -> None:
        if (router := self._router()) and (monitor := router._monitors.get()):
            monitor.after_failover()


def token_for(router: Router[Any], write: Write | None) -> tuple[str, int] | None:
    """Return the token of a write, and the seconds for which it matters. None if those are over."""
    position = router._position_of(write)
    return position and (token.write(position), router._write_lifetime)


def is_lagging(router: Router[Any], conn: psycopg.Connection[Any]) -> bool:
    """Return whether a loan is on a replica that is no longer known to be fresh enough."""
    if (monitor := router._monitors.get()) is None:
        return False
    monitor.note_read(now := Clock.now())
    pool = pool_of(conn)
    return any(each.pool is pool and not each.source.status.can_serve(now) for each in monitor.replicas)


def pools_of(router: Router[Any]) -> list[ConnectionPool[Any]]:
    return [router.pool, *router._replicas]


def set_family(made: ConnectionPool[Any] | Router[Any], family: object) -> None:
    """Have `family` stand for a pool, or all of a router's, in a scope. Call it before the first connect."""
    for pool in pools_of(made) if isinstance(made, Router) else [made]:
        handle_of(pool).options.family = family


def stop_checks(router: Router[Any]) -> None:
    """Stop measuring the replicas until the router is used again."""
    if monitor := router._monitors.get():
        monitor.rest()


def _check_arguments(replicas: object, options: Mapping[str, Any]) -> None:
    if isinstance(replicas, (str, bytes)) or not isinstance(replicas, Sequence):
        raise TypeError(f"replicas must be a list of conninfo strings, not {type(replicas).__name__}")
    if len(replicas) > MAX_REPLICAS:
        raise ValueError(f"replicas has {len(replicas)} entries, and the limit is {MAX_REPLICAS}")
    if any(isinstance(conninfo, str) and not conninfo.strip() for conninfo in replicas):
        raise ValueError("replicas has an empty entry")
    kwargs = options.get("kwargs")
    if replicas and isinstance(kwargs, Mapping) and kwargs.keys() & {"host", "hostaddr", "port"}:
        raise ValueError("kwargs apply to every server, so put the host and port in each conninfo")
