"""What a pool says of itself: its `Metrics`, its `Health`, and psycopg_pool's statistics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import psycopg

from .._connect.naming import signed
from .._runtime.clock import Clock
from .._runtime.fork import PerProcess
from .._session.session import Session
from ..errors import PoolClosed, one_line
from ..events import CloseReason, Refusal
from ..metrics import LoanInfo, Metrics, Timing
from .checkout import loans
from .context import CheckoutContext
from .handle import PoolHandle
from .local import LocalPool
from .records import Counters, Snapshot


@dataclass(frozen=True)
class Health:
    """The result of `ConnectionPool.health`. It is true if the pool can serve.

    A full pool counts as able to serve, since taking it out of service would only load the others.

    :param status: ``"ok"``; ``"full"`` if every connection is in use; ``"down"`` if no connection answered in
        time; or ``"closed"``.
    :param reason: A sentence that explains any status but ``"ok"``.
    :param oldest_loan: The loan that has lasted longest, if there is any.
    """

    status: Literal["ok", "full", "down", "closed"]
    reason: str = ""
    oldest_loan: LoanInfo | None = field(default=None, compare=False)

    @property
    def ok(self) -> bool:
        """Whether the status is ``"ok"`` or ``"full"``."""
        return self.status in ("ok", "full")

    def __bool__(self) -> bool:
        return self.ok


class Stats:
    """Reads one pool, in whichever process asks."""

    def __init__(self, handle: PoolHandle) -> None:
        self._handle = handle
        #: The counters as they were at the last `pop_stats`.
        self._popped: PerProcess[dict[str, int]] = PerProcess()

    def metrics(self) -> Metrics:
        return self._metrics(self._snapshot())

    def since_pop(self, *, pop: bool = False) -> dict[str, int]:
        """Return psycopg_pool's statistics, counted since the last call with `pop`."""
        snapshot, popped = self._snapshot(), self._popped.setdefault({})
        present = self._metrics(snapshot)
        totals = _totals(present, snapshot.counters)
        figures = _gauges(present) | {key: value - popped.get(key, 0) for key, value in totals.items()}
        if pop:
            popped.update(totals)
        return figures

    def loans(self) -> list[LoanInfo]:
        held, now = sorted(loans(self._snapshot()), key=lambda loan: loan[1]), Clock.now()
        return [
            LoanInfo(
                c.options.label,
                c.site[0].co_filename,
                c.line,
                c.thread[0],
                max(0.0, now - at),
                c.session.backend_pid or None,
            )
            for c, at in held
        ]

    def health(self, ping: CheckoutContext) -> Health:
        """Return the pool's health. `ping` is a checkout that makes a round trip."""
        found = self._status(ping)
        return replace(
            found, reason=found.reason and signed(found.reason), oldest_loan=next(iter(self.loans()), None)
        )

    def _status(self, ping: CheckoutContext) -> Health:
        try:
            local = self._handle.local()
            if full := _if_full(local):
                return full
            with ping:
                pass
        except PoolClosed as error:
            return Health("closed", str(error))
        except psycopg.Error as error:
            # Only the first line: the rest of a timeout names the holders.
            return _if_full(local) or Health("down", one_line(str(error).partition("\n")[0]))
        return Health("ok")

    def _snapshot(self) -> Snapshot[Session]:
        if local := self._handle.existing():
            return local.state.snapshot()
        return Snapshot(*self._handle.options.sizes(), False, (), (), (), 0, (), None, Counters())

    def _metrics(self, snapshot: Snapshot[Session]) -> Metrics:
        handle = self._handle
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
            connection_age=_extended(
                Timing(), [max(0.0, now - entry.created_at) for entry in snapshot.entries]
            ),
            failovers=counters.incidents["failovers"],
            held_back=snapshot.held_back,
            overloaded=now < snapshot.overloaded_until,
            refusals={refusal: counters.incidents[refusal] for refusal in get_args(Refusal)},
        )


def _extended(timing: Timing, more: Sequence[float]) -> Timing:
    return Timing(timing.count + len(more), timing.total + sum(more), max([timing.max, *more]))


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


def _if_full(local: LocalPool) -> Health | None:
    snapshot = local.state.snapshot()
    # A connection that the pool is only tending will be free in a moment, unless others are waiting for it.
    if snapshot.is_full and (snapshot.waiting or all(each.lent_at is not None for each in snapshot.held)):
        if cause := local.source.explain_full():
            return Health("down", cause)
        return Health("full", f"every connection is in use, with {snapshot.waiting} callers waiting")
    return None
