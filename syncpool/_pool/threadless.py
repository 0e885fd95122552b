"""The connect strategy where no thread may start: in uWSGI's master, and while the interpreter shuts down.

There the caller does the work of the pool's threads, and so may overrun its timeout. Only a checkout or
`wait()` may call these functions. Any other caller may be in the middle of a connect.
"""

from __future__ import annotations

from contextvars import Context

from .._connect.target import CONNECT_TIMEOUT
from .._runtime.clock import Clock
from . import leaks
from .connector import Connector
from .records import Attempt

#: How often a waiter looks for room that another caller has freed, or for the end of a backoff.
POLL = 0.005


def catch_up(connector: Connector) -> None:
    """Do the background work that a checkout relies on."""
    connector.source.refresh()
    leaks.reclaim_abandoned(connector, Clock.now())


def fill(connector: Connector, floor: int = 0) -> None:
    """Start the connects that are called for. If no thread may start, make one here, once it is due."""
    if connector.fill(floor):
        return
    state, attempt = connector.state, Attempt(CONNECT_TIMEOUT)
    try:
        is_planned = state.plan_connect(attempt, Clock.now(), floor, connector.options.is_min_size_given)
        if is_planned and attempt.starts_at <= Clock.now():
            connector.source.refresh()
            Context().run(connector.connect, attempt)  # as on a thread, with no deadline of the caller's
    finally:
        state.end_connect(attempt)
