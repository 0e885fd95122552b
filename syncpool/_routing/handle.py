"""One router across processes: which `ReplicaMonitor` a call belongs to, and its link to the primary."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from .._connect.addresses import Address
from .._pool import messages
from .._runtime.fork import PerProcess
from ..pool import ConnectionPool, handle_of
from .monitor import ReplicaMonitor


class RouterHandle:
    def __init__(
        self,
        primary: ConnectionPool[Any],
        replicas: list[ConnectionPool[Any]],
        interval: float,
        max_lag: float,
        standbys: RouterStandbys,
    ) -> None:
        self._primary = handle_of(primary)
        self._make_monitor = partial(
            ReplicaMonitor, primary, replicas, interval, max_lag, standbys.note_promotion
        )
        self._monitors: PerProcess[ReplicaMonitor] = PerProcess()
        standbys.attach(self)

    def existing(self) -> ReplicaMonitor | None:
        """Return this process's monitor, or None if the router has not been used here."""
        return self._monitors.get()

    def monitor(self) -> ReplicaMonitor:
        """Return this process's monitor, which is made if need be. Raises `PoolClosed` unless it is open."""
        if self._primary.status == "closed":
            raise messages.closed(self._primary.reporter.name)
        return self._monitors.get() or self._monitors.setdefault(self._make_monitor())


class RouterStandbys:
    """The router as its primary's pool sees it. It is held weakly, since that pool may outlive it."""

    def __init__(self) -> None:
        self._router: Callable[[], RouterHandle | None] = lambda: None
        #: The replicas that have been seen promoted, by name. A forked child inherits them.
        self._promoted: dict[str, Address] = {}

    def attach(self, router: RouterHandle) -> None:
        self._router = weakref.ref(router)

    def note_promotion(self, name: str, address: Address) -> None:
        self._promoted[name] = address

    def promoted(self) -> Iterable[Address]:
        return self._promoted.copy().values()

    def start_checks(self) -> None:
        if router := self._router():
            router.monitor().wake()

    def are_checked(self) -> bool:
        if (router := self._router()) is None:
            return True
        return (monitor := router.existing()) is not None and monitor.has_checked_roles()

    def await_checks(self, deadline: float) -> None:
        if (router := self._router()) and (monitor := router.existing()):
            monitor.await_roles(deadline)

    def after_failover(self) -> None:
        if (router := self._router()) and (monitor := router.existing()):
            monitor.after_failover()
