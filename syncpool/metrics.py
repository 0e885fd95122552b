"""The snapshots that ``metrics()`` and ``loans()`` return."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Role = Literal["primary", "replica", "unknown", "down", "promoted", "diverged", "foreign"]
Fallback = Literal["lagging", "unavailable", "behind_token", "foreign_token"]


@dataclass(frozen=True)
class Timing:
    """A summary of some durations, in seconds.

    :param count: How many there are.
    :param total: Their sum.
    :param max: The longest.
    """

    count: int = 0
    total: float = 0.0
    max: float = 0.0

    @property
    def mean(self) -> float:
        """The mean duration, or 0 if there are none."""
        return self.total / self.count if self.count else 0.0


@dataclass(frozen=True)
class Metrics:
    """One pool in one process, at one moment. Counters run from the pool's first use, and never go down.

    :param name: The pool's name.
    :param min_size: How many connections it keeps open.
    :param max_size: The most connections that it may have.
    :param total: Connections that are open, whether idle or in use.
    :param idle: Connections that are ready to lend.
    :param in_use: Connections that are on loan, or that the pool is tending.
    :param waiting: Callers in the queue. Those in `held_back` are not among them.
    :param connecting: Connects that are under way.
    :param breaker_open: Whether callers fail at once, because the server can't be reached.
    :param checkouts: How many connections have been lent.
    :param queued: How often a caller had to wait.
    :param timeouts: How many callers got `PoolTimeout`.
    :param shed: How many callers got `TooManyRequests`.
    :param leaks: How many loans sat unused past ``leak_threshold``, or were never returned.
    :param connects: How many connects succeeded.
    :param connect_errors: How many failed.
    :param closes: How many connections were closed, for each `CloseReason`.
    :param wait_time: The time that checkouts took.
    :param checkout_duration: The length of the loans that have ended.
    :param connect_time: The time that successful connects took.
    :param connection_age: The ages of the present connections.
    :param failovers: How often the pool has moved to a new primary.
    :param held_back: Callers who are waiting because their label is at its limit.
    :param overloaded: Whether callers wait no longer than ``queue_target``, because the queue won't clear.
    :param refusals: How often each limit has refused work: ``"max_waiting"``, ``"queue_target"``,
        ``"label_limits"`` and ``"deadline"``, which counts both checkouts and loans.
    """

    name: str
    min_size: int
    max_size: int
    total: int
    idle: int
    in_use: int
    waiting: int
    connecting: int
    breaker_open: bool
    checkouts: int
    queued: int
    timeouts: int
    shed: int
    leaks: int
    connects: int
    connect_errors: int
    closes: Mapping[str, int]
    wait_time: Timing
    checkout_duration: Timing
    connect_time: Timing
    connection_age: Timing
    failovers: int = 0
    held_back: int = 0
    overloaded: bool = False
    refusals: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class LoanInfo:
    """One connection that is on loan, at one moment.

    :param label: The loan's label, if it has one.
    :param file: The file of the application's code that borrowed it.
    :param line: The line in that file, if Python knows it.
    :param thread: The name of the thread that borrowed it.
    :param age: How long it has been on loan, in seconds.
    :param backend_pid: Its ``pid`` in ``pg_stat_activity``, or ``None`` if a pooler hides that.
    """

    label: str | None
    file: str
    line: int | None
    thread: str
    age: float
    backend_pid: int | None


@dataclass(frozen=True)
class ServerMetrics:
    """One of a router's servers, at one moment.

    :param role: ``"primary"``, ``"replica"``, ``"down"``, ``"promoted"``, ``"diverged"`` (on another
        timeline), ``"foreign"`` (of another cluster) or ``"unknown"`` (not being checked).
    :param lag: The lag in seconds, or ``None`` unless the server is a replica that is being measured.
    :param fit: Whether the server would get a loan now, on the router's own ``max_lag``.
    :param pool: The metrics of its pool.
    """

    role: Role
    lag: float | None
    fit: bool
    pool: Metrics


@dataclass(frozen=True)
class RouterMetrics:
    """One router in one process, at one moment.

    :param name: The router's name.
    :param primary: The primary.
    :param replicas: The replicas, in the order in which they were listed.
    :param fallbacks: How many reads found no replica, by reason: ``"lagging"``, ``"unavailable"``,
        ``"behind_token"`` and ``"foreign_token"``.
    """

    name: str
    primary: ServerMetrics
    replicas: tuple[ServerMetrics, ...]
    fallbacks: Mapping[str, int]
