"""Turns a pool's state into `Metrics`, and those into psycopg_pool's statistics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import get_args

from .._runtime.clock import Clock
from .._session.session import Session
from ..events import CloseReason, Refusal
from ..metrics import Metrics, Timing
from .counters import Counters
from .handle import PoolHandle
from .records import Snapshot


def metrics(handle: PoolHandle) -> Metrics:
    return _metrics(handle, _snapshot(handle))


def _snapshot(handle: PoolHandle) -> Snapshot[Session]:
    if local := handle.existing():
        return local.state.snapshot()
    return Snapshot(*handle.options.sizes(), False, (), (), (), 0, (), None, Counters())


def _metrics(handle: PoolHandle, snapshot: Snapshot[Session]) -> Metrics:
    now, local = Clock.now(), handle.existing()
    counters = snapshot.counters
    # The counters add up a loan when it ends, so those under way are added here.
    waits = [each.lent_at - each.holder.asked_at for each in snapshot.held if each.lent_at is not None]
    wait_time = _extended(Timing(counters.loans, counters.wait_total, counters.wait_max), waits)
    return Metrics(
        name=handle.reporter.name,
        min_size=snapshot.min_size,
        max_size=snapshot.max_size,
        total=len(snapshot.entries),
        idle=len(snapshot.idle),
        in_use=len(snapshot.held),
        waiting=snapshot.waiting,
        connecting=len(snapshot.attempts),
        breaker_open=bool(local and local.open_breaker(now, handle.options.timeout)),
        checkouts=wait_time.count,
        queued=counters.queued,
        timeouts=counters.incidents["timeouts"],
        shed=counters.incidents["max_waiting"] + counters.incidents["queue_target"],
        leaks=counters.incidents["leaks"],
        connects=counters.connects,
        connect_errors=counters.incidents["connect_errors"],
        closes={reason.value: counters.closes[reason] for reason in CloseReason},
        wait_time=wait_time,
        checkout_duration=Timing(counters.loans, counters.held_total, counters.held_max),
        connect_time=Timing(counters.connects, counters.connect_total, counters.connect_max),
        connection_age=_extended(Timing(), [max(0.0, now - entry.created_at) for entry in snapshot.entries]),
        failovers=counters.incidents["failovers"],
        held_back=snapshot.held_back,
        overloaded=now < snapshot.overloaded_until,
        refusals={refusal: counters.incidents[refusal] for refusal in get_args(Refusal)},
    )


def _extended(timing: Timing, more: Sequence[float]) -> Timing:
    return Timing(timing.count + len(more), timing.total + sum(more), max([timing.max, *more]))


def since(handle: PoolHandle, popped: dict[str, int], *, pop: bool = False) -> dict[str, int]:
    """Return psycopg_pool's statistics, with the counters less their values in `popped`, which `pop` sets."""
    snapshot = _snapshot(handle)
    present = _metrics(handle, snapshot)
    totals = _totals(present, snapshot.counters)
    figures = _gauges(present) | {key: value - popped.get(key, 0) for key, value in totals.items()}
    if pop:
        popped.update(totals)
    return figures


def _gauges(metrics: Metrics) -> dict[str, int]:
    """Return the present state, under psycopg_pool's names."""
    return {
        "pool_min": metrics.min_size,
        "pool_max": metrics.max_size,
        "pool_size": metrics.total + metrics.connecting,
        "pool_available": metrics.idle,
        "requests_waiting": metrics.waiting,
    }


def _totals(metrics: Metrics, counters: Counters) -> dict[str, int]:
    """Return the counters, under psycopg_pool's names."""

    def closes(*reasons: CloseReason) -> int:
        return sum(metrics.closes[reason] for reason in reasons)

    deaths = (CloseReason.LOST, CloseReason.UNRESPONSIVE)
    died_on_loan = sum(counters.closes_on_loan[reason] for reason in deaths)
    errors = metrics.timeouts + metrics.shed
    return {
        "requests_num": metrics.checkouts + errors,
        "requests_queued": metrics.queued,
        "requests_wait_ms": int((metrics.wait_time.total + counters.timed_out_total) * 1000),
        "requests_errors": errors,
        "usage_ms": int(metrics.checkout_duration.total * 1000),
        "returns_bad": died_on_loan
        + closes(CloseReason.RESET_FAILED, CloseReason.CLOSED_BY_BORROWER, CloseReason.INTERRUPTED),
        "connections_num": metrics.connects + metrics.connect_errors,
        "connections_ms": int(metrics.connect_time.total * 1000),
        "connections_errors": metrics.connect_errors,
        "connections_lost": closes(*deaths, CloseReason.CHECK_FAILED) - died_on_loan,
    }
