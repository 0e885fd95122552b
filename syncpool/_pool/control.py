"""Operations on a whole pool: starting it, waiting for it to fill, checking, resizing and closing it."""

from __future__ import annotations

import threading
import time

from .._runtime import threads
from .._runtime.clock import Clock
from .._session import cancel
from .._session.session import Session
from ..events import CloseReason
from . import leaks, messages, threadless
from .checkout import Checkout, binding_deadline, loans, within_deadline
from .local import LocalPool
from .records import Snapshot

#: These operations are rare, so they poll and spare checkouts and returns any signalling.
POLL = 0.005
#: How long close() waits for the pool's threads. A connect that outlasts it closes what it opens.
JOIN_TIME = 0.5


def start(pool: LocalPool) -> None:
    if pool.maintenance.worker.thread is None:
        pool.maintenance.worker.start()
        pool.connector.fill()


def wait_until_ready(pool: LocalPool, timeout: float) -> None:
    started_at, before = Clock.now(), pool.state.snapshot()
    pool.maintenance.worker.start()
    while not pool.state.closed:
        snapshot = pool.state.snapshot()
        wanted = max(snapshot.min_size, 1)
        if _count_ready(before, snapshot) >= wanted:
            return
        failure = snapshot.outage and snapshot.outage.last
        if failure and failure.is_rejection and failure.ended_at >= started_at:
            raise messages.rejected(pool.connector, failure.error)
        if (now := Clock.now()) >= within_deadline(started_at + timeout):
            raise messages.timed_out(pool.connector, now, timeout, binding_deadline(now), None)
        threadless.fill(pool.connector, wanted)
        time.sleep(POLL)
    raise messages.closed(pool.reporter.name)


def _count_ready(before: Snapshot[Session], after: Snapshot[Session]) -> int:
    # An entry that the connector still holds is not ready yet.
    ready = len(after.idle) + sum(isinstance(holding.holder, Checkout) for holding in after.held)
    # With a short `max_idle` or `max_lifetime`, a new connection may be closed before it is seen here.
    closes = after.counters.closes - before.counters.closes
    aged_out = closes[CloseReason.IDLE] + closes[CloseReason.LIFETIME]
    return ready + min(aged_out, after.counters.connects - before.counters.connects)


def check_idle(pool: LocalPool) -> None:
    pool.maintenance.evict(Clock.now())
    for entry in pool.state.snapshot().idle:  # one at a time, so that the rest can be lent meanwhile
        for holder in pool.state.reserve_idle(lambda idle, only=entry: [only]):  # type: ignore[misc]
            try:
                pool.validator.validate(holder, Clock.now() + pool.options.timeout, ping=True)
                pool.connector.put_back(holder, Clock.now())
            except BaseException:
                pool.connector.cut(holder, CloseReason.INTERRUPTED, "an exception interrupted the pool")
                raise


def resize(pool: LocalPool) -> None:
    """Take on the sizes that the options now have."""
    pool.state.resize(pool.options.sizes)
    pool.maintenance.evict(Clock.now())
    snapshot = pool.state.snapshot()
    if pool.maintenance.worker.thread or snapshot.entries or snapshot.attempts:  # a lazy pool stays lazy
        pool.connector.fill()


def drain(pool: LocalPool) -> None:
    pool.state.retire()
    pool.connector.discard_retired()


def rest(pool: LocalPool) -> None:
    """Leave the server until the next checkout: idle connections now, and the others as they come back."""
    pool.state.rest()
    pool.source.rest()
    pool.connector.discard_retired()


def shut_down(pool: LocalPool, grace: float | None) -> None:
    """Close the pool, and cut other threads' loans after `grace`. With None, each closes at its return."""
    connector, state, deadline = pool.connector, pool.state, Clock.now() + (grace or 0)
    state.close()
    background = connector.stop()
    pool.maintenance.worker.wake()
    connector.discard_retired()

    # This thread's own loans can't come back while it waits here. They are closed when they do.
    def is_elsewhere(holder: object) -> bool:
        return isinstance(holder, Checkout) and holder.thread[1] != threading.get_ident()

    while True:
        leaks.reclaim_abandoned(connector, Clock.now())
        if Clock.now() >= deadline or not any(is_elsewhere(each.holder) for each in state.snapshot().held):
            break
        time.sleep(POLL)
    # A checkout that is still validating its connection notices by itself that the entry is retired.
    for checkout, _ in loans(state.snapshot()):
        if (grace is not None and is_elsewhere(checkout)) or checkout.session.has_orphan_query:
            leaks.cut_loan(connector, checkout, "the pool was closed")
    deadline = Clock.now() + JOIN_TIME
    cancel.wait_for_all(JOIN_TIME)
    threads.join_all([*background, pool.maintenance.worker.thread], deadline)
