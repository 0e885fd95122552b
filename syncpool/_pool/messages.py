"""Says why a caller got no connection, and what to do about it."""

from __future__ import annotations

from .._runtime.deadlines import Limit
from .._session.session import Session
from ..errors import ConnectionRejected, PoolClosed, PoolTimeout, TooManyRequests, one_line
from .breaker import Outage
from .checkout import Checkout, CheckoutOptions, current_thread_id, loans
from .connector import Connector
from .overload import OVERLOAD_AFTER
from .records import Snapshot

HOLDERS_SHOWN = 5


def timed_out(
    connector: Connector, now: float, timeout: float, limit: Limit | None, last_error: Exception | None
) -> PoolTimeout:
    """Return the error for a caller whose time is up.

    `limit` is its deadline, if that ended the wait. `last_error` is why its last connection wouldn't do.
    """
    snapshot = connector.state.snapshot()
    holders, cause = _holders(snapshot, now), None
    if snapshot.outage is not None and not snapshot.is_full:
        cause = snapshot.outage.last.error
        problem = "logins are refused" if snapshot.outage.last.is_rejection else "the server can't be reached"
        why = f"{problem}. Connects have failed for {now - snapshot.outage.since:.1f} s: {one_line(cause)}"
        why += _empty_conninfo(connector)
    elif last_error is not None and not (snapshot.is_full and holders):
        cause = last_error
        why = f"the connections that it tried were unfit for use. The last: {one_line(cause)}"
    elif snapshot.attempts:
        age = max(0, now - min(attempt.starts_at for attempt in snapshot.attempts))
        why = (
            f"a connect has been under way for {age:.1f} s. Check the network, the name server, `configure` "
            "and any function given as `conninfo` or `kwargs`, or raise `timeout`."
        )
    else:
        why = connector.source.explain_full() or (
            f"the pool is full, with max_size={snapshot.max_size} and {snapshot.waiting} more waiting. "
            "Return connections sooner, or raise max_size."
        )
    error = PoolTimeout(f"pool {connector.reporter.name!r}: {_no_connection(timeout, limit)}: {why}{holders}")
    error.__cause__ = cause
    return error


def too_late(name: str, limit: Limit, now: float) -> PoolTimeout:
    return PoolTimeout(
        f"pool {name!r}: the deadline of {limit.seconds:g} s passed {now - limit.expires_at:.3f} s before a "
        "connection was asked for. The time went on earlier work inside syncpool.deadline()."
    )


def held_back(connector: Connector, now: float, options: CheckoutOptions, limit: Limit | None) -> PoolTimeout:
    assert options.pattern is not None
    snapshot, most = connector.state.snapshot(), connector.options.label_limits[options.pattern]
    return PoolTimeout(
        f"pool {connector.reporter.name!r}: {_no_connection(options.timeout, limit)}: "
        f"label {options.label!r} is at its limit, label_limits[{options.pattern!r}]={most}. "
        "Try again later, or raise that limit." + _holders(snapshot, now, options.pattern)
    )


def overloaded(connector: Connector, now: float) -> TooManyRequests:
    return TooManyRequests(
        f"pool {connector.reporter.name!r} is overloaded: its queue has not cleared for "
        f"{OVERLOAD_AFTER:g} s, so callers wait at most queue_target={connector.options.queue_target:g} s. "
        "Try again later, return connections sooner, or raise max_size."
        + _holders(connector.state.snapshot(), now)
    )


def breaker_open(name: str, outage: Outage, now: float) -> PoolTimeout:
    cause = outage.last.error
    error = PoolTimeout(
        f"pool {name!r}: the server can't be reached. Connects have failed for {now - outage.since:.1f} s, "
        f"so callers fail at once while the pool keeps trying: {one_line(cause)}"
    )
    error.__cause__ = cause
    return error


def rejected(connector: Connector, cause: Exception) -> ConnectionRejected:
    # Each caller gets an exception of its own: a shared one would collect every thread's traceback.
    error = ConnectionRejected(f"pool {connector.reporter.name!r}: {cause}{_empty_conninfo(connector)}")
    error.__cause__ = cause.__cause__
    return error


def too_many(connector: Connector, now: float) -> TooManyRequests:
    cause = connector.source.explain_full()
    advice = f"since {cause}" if cause else "return connections sooner, or raise max_size."
    return TooManyRequests(
        f"pool {connector.reporter.name!r}: max_waiting={connector.options.max_waiting} callers are waiting "
        f"already. Try again later, {advice}" + _holders(connector.state.snapshot(), now)
    )


def closed(name: str) -> PoolClosed:
    return PoolClosed(f"pool {name!r} is closed, and can't be used again: make a new one")


def _no_connection(timeout: float, limit: Limit | None) -> str:
    if limit is None:
        return f"no connection within {timeout:g} s"
    return f"no connection before the deadline of {limit.seconds:g} s"


def _empty_conninfo(connector: Connector) -> str:
    """Return a hint if no server was named, as happens when an environment variable is set but empty."""
    if connector.options.conninfo or connector.options.kwargs:
        return ""
    return "\nThe conninfo is empty, so the PG* variables and libpq's defaults were used."


def _holders(snapshot: Snapshot[Session], now: float, pattern: str | None = None) -> str:
    """Return lines on the loans under way, or on those that count towards one of `label_limits`."""
    chosen = [loan for loan in loans(snapshot) if pattern in (None, loan[0].options.pattern)]
    held = sorted(chosen, key=lambda loan: loan[1])
    if not held:
        return ""
    lines = [
        f"\n  {max(0, now - lent_at):.1f} s: {each.describe()}" for each, lent_at in held[:HOLDERS_SHOWN]
    ]
    return _own_loans([each for each, _ in held]) + f"\n{len(held)} on loan, longest first:" + "".join(lines)


def _own_loans(checkouts: list[Checkout]) -> str:
    # A thread that has ended leaves its id to a new one, so the name is compared too.
    own = [checkout for checkout in checkouts if checkout.thread == current_thread_id()]
    if not own:
        return ""
    held = "a connection" if len(own) == 1 else f"{len(own)} connections"
    return (
        f"\nThis thread itself holds {held} of this pool ({own[0].origin()}), so it may be waiting for "
        "itself. Pass that connection down, or return it first."
    )


def borrowed_in_report(name: str) -> RuntimeError:
    return RuntimeError(
        f"pool {name!r} lends nothing to a listener, or to a log handler while it has one of syncpool's own "
        "lines, since that could deadlock or keep the connection for good. Hand the work to another thread, "
        "as logging.handlers.QueueHandler does."
    )
