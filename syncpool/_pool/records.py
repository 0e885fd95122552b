"""The records that `PoolState` keeps. It changes their fields, under its lock, except where a method says."""

from __future__ import annotations

import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar

from .._connect.addresses import Address
from ..events import CloseReason, Refusal
from .breaker import Outage

#: What the pool holds: a `Session`, or in tests any object.
Resource = TypeVar("Resource")
Incident = Literal["timeouts", "leaks", "connect_errors", "failovers", Refusal]


class Entry(Generic[Resource]):
    """One open connection's place in the pool. It counts towards `max_size` until it is removed."""

    #: Where it has logged in, and so which limits on the server it counts towards.
    address: Address
    role_and_database: tuple[str, ...]

    def __init__(self, resource: Resource, created_at: float, expires_at: float) -> None:
        self.resource = resource
        self.created_at = self.idle_since = created_at
        self.expires_at = expires_at
        self.generation = 0
        self.holder: Waiter[Resource] | None = None
        #: Once it is retired: when a loan of it is to be cut, and why.
        self.cut_at = math.inf
        self.cut_why = ""
        #: The last holder that had it only for a moment, for the pool's own work, and when that is overdue.
        self.brief_holder: Waiter[Resource] | None = None
        self.overdue_at = -math.inf

    @property
    def is_lent(self) -> bool:
        return (holder := self.holder) is not None and holder.lent_at is not None

    def is_on_its_way(self, now: float) -> bool:
        """Return whether the pool holds it for a moment, so that a waiter can count on getting it."""
        return now < self.overdue_at and self.holder is self.brief_holder


class Waiter(Generic[Resource]):
    """A caller that is queued for a connection, and then holds it.

    It refers weakly to its owner, so an entry whose owner is gone can always be found and taken back.
    """

    __slots__ = ("asked_at", "entry", "event", "is_reported", "lent_at", "owner", "refusal")
    owner: Callable[[], Any]
    entry: Entry[Resource] | None
    #: When a borrower got the connection. None until then, and for the pool's own work.
    lent_at: float | None
    #: The loan has been reported as a leak.
    is_reported: bool
    #: Held while the waiter is in line, and released once, by whoever takes it out.
    event: threading.Lock
    #: Why it was sent away, if not because the pool closed.
    refusal: Exception | None

    def __init__(self, owner: object, asked_at: float = 0.0) -> None:
        self.owner = weakref.ref(owner)
        self.asked_at = asked_at
        self.entry = self.lent_at = None
        self.is_reported = False


class Reserved(list[Waiter[Resource]]):
    """Entries that are held for the pool's own work. The list is their owner, so keep it meanwhile."""


class Attempt:
    """Room that is kept for a connection while it is being opened."""

    def __init__(self, usual_limit: float) -> None:
        self.generation = 0
        self.starts_at = 0.0
        #: From then on the attempt still takes up room, but the pool no longer counts on it.
        self.overdue_at = self._usual_limit = usual_limit
        self.has_begun = False

    def schedule(self, generation: int, starts_at: float) -> None:
        self.generation, self.starts_at = generation, starts_at
        self.overdue_at = starts_at + self._usual_limit

    def expect_by(self, overdue_at: float) -> None:
        """Say how long this connect may take. The attempt's own thread calls it."""
        self.overdue_at = overdue_at

    def renew(self, generation: int) -> None:
        """Say that the connect is aimed at the server of `generation`. The attempt's own thread calls it."""
        self.generation = generation


@dataclass(slots=True)
class Counters:
    """What a pool has counted since it began."""

    incidents: Counter[Incident] = field(default_factory=Counter)
    closes: Counter[CloseReason] = field(default_factory=Counter)
    #: Those of `closes` that ended a loan.
    closes_on_loan: Counter[CloseReason] = field(default_factory=Counter)
    queued: int = 0
    #: The time that callers waited for a connection that never came.
    timed_out_total: float = 0.0
    #: Loans that have ended, with the time that they waited and were held.
    loans: int = 0
    wait_total: float = 0.0
    wait_max: float = 0.0
    held_total: float = 0.0
    held_max: float = 0.0
    connects: int = 0
    connect_total: float = 0.0
    connect_max: float = 0.0

    def loan_ended(self, asked_at: float, lent_at: float, now: float) -> None:
        held = now - lent_at
        self.loans += 1
        self.held_total += held
        if held > self.held_max:
            self.held_max = held
        if lent_at > asked_at:
            self.wait_total += lent_at - asked_at
            self.wait_max = max(self.wait_max, lent_at - asked_at)

    def connected(self, took: float) -> None:
        self.connects += 1
        self.connect_total += took
        self.connect_max = max(self.connect_max, took)

    def copy(self) -> Counters:
        return replace(
            self,
            incidents=self.incidents.copy(),
            closes=self.closes.copy(),
            closes_on_loan=self.closes_on_loan.copy(),
        )


@dataclass(frozen=True)
class Holding(Generic[Resource]):
    """An entry that is not idle, as it was at a snapshot."""

    entry: Entry[Resource]
    holder: Waiter[Resource]
    lent_at: float | None


@dataclass(frozen=True)
class Snapshot(Generic[Resource]):
    """The pool's state at one moment."""

    min_size: int
    max_size: int
    is_full: bool
    entries: tuple[Entry[Resource], ...]
    idle: tuple[Entry[Resource], ...]
    held: tuple[Holding[Resource], ...]
    waiting: int
    attempts: tuple[Attempt, ...]
    outage: Outage | None
    counters: Counters
    #: Callers whom a label's limit keeps out of the queue.
    held_back: int = 0
    overloaded_until: float = -math.inf
