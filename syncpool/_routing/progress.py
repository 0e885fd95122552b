"""Asks a server for its WAL position on one of a pool's connections, with no loan."""

from __future__ import annotations

from collections.abc import Callable

import psycopg

from .._connect import positions
from .._connect.positions import Progress
from .._pool.local import LocalPool
from .._pool.records import Reserved, Waiter
from .._runtime.clock import Clock
from .._runtime.threads import waitable
from .._session.protocol import NoAnswer
from .._session.session import Session
from ..events import CloseReason

Reader = Callable[[Session, float], Progress]


def ask_through_pool(
    pool: LocalPool, deadline: float, read: Reader = positions.progress, *, urgent: bool = False
) -> Progress | None:
    """Return the server's progress, or None if there is no answer by the deadline.

    An `urgent` question goes ahead of waiting borrowers, and is given up if the pool has no connection.
    An answer that comes too late is left for the next checkout, and the connection stays in the pool.
    """
    state, connector, owner = pool.state, pool.connector, Reserved[Session]()
    waiter = Waiter[Session](owner, Clock.now() - (pool.options.timeout if urgent else 0))
    try:
        while state.size or not urgent:
            state.enqueue(waiter)
            if waiter.entry is None:
                connector.fill()
                waiter.event.acquire(timeout=waitable(deadline - Clock.now()))
                state.withdraw(waiter)
            if (entry := waiter.entry) is None:
                break
            is_retired = entry.generation != state.generation
            is_healthy = not is_retired and pool.validator.validate(waiter, deadline) is None
            progress = _ask(read, entry.resource, deadline) if is_healthy else None
            connector.put_back(waiter, Clock.now())
            may_try_another = is_retired or (
                entry.resource.invalid_reason and entry.created_at < waiter.asked_at
            )
            if progress or not may_try_another or Clock.now() >= deadline:
                return progress
        return None
    except BaseException:
        state.withdraw(waiter)
        connector.cut(waiter, CloseReason.INTERRUPTED, "an exception interrupted the pool")
        raise


def _ask(read: Reader, session: Session, deadline: float) -> Progress | None:
    try:
        return read(session, deadline)
    except NoAnswer:
        return None
    except psycopg.Error as error:
        if session.is_lost or session.pending_result:
            session.invalidate(CloseReason.LOST, error)
        return None
