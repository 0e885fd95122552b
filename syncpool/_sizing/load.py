"""How busy a pool is at one moment."""

from __future__ import annotations

from typing import NamedTuple

from .._pool.checkout import Checkout, loans
from .._pool.records import Snapshot
from .._session.session import Session

#: A loan is long from this age on.
LONG = 1.0


class LongLoan(NamedTuple):
    lent_at: float
    origin: str
    label: str | None
    #: The pattern of `label_limits` that it counts towards.
    pattern: str | None


class Reading(NamedTuple):
    at: float
    max_size: int
    in_use: int
    #: Loans that are waiting for the server.
    querying: int
    waiting: int
    #: Callers are waiting, and there is no room for another connection.
    is_full: bool
    long: tuple[LongLoan, ...]
    # Totals since the pool began.
    loans: int
    held: float
    leaks: int


def take_reading(snapshot: Snapshot[Session], now: float) -> Reading:
    borrowed = [each.entry.resource for each in snapshot.held if isinstance(each.holder, Checkout)]
    return Reading(
        at=now,
        max_size=snapshot.max_size,
        in_use=len(borrowed),
        querying=sum(session.is_querying for session in borrowed),
        waiting=snapshot.waiting,
        is_full=snapshot.is_full and snapshot.waiting > 0,
        long=tuple(
            LongLoan(lent_at, each.origin(), each.options.label, each.options.pattern)
            for each, lent_at in loans(snapshot)
            if now - lent_at >= LONG
        ),
        loans=snapshot.counters.loans,
        held=snapshot.counters.held_total,
        leaks=snapshot.counters.incidents["leaks"],
    )
