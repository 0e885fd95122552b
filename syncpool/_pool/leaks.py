"""Reports loans that sit unused, takes back those whose borrower is gone, and cuts those that must end."""

from __future__ import annotations

import logging
from typing import Any

from .._runtime.clock import Clock
from ..events import CloseReason, EventKind
from .checkout import Checkout, loans
from .connector import Connector


def report_leaks(connector: Connector, now: float) -> None:
    for checkout, lent_at in loans(connector.state.snapshot()):
        age = now - lent_at
        unused = now - max(lent_at, checkout.session.active_at)
        if unused > checkout.options.leak_threshold and connector.state.report_leak(checkout):
            _report(
                connector,
                checkout,
                age,
                f"possible leak: a connection has been on loan for {age:.1f} s and unused for "
                f"{unused:.1f} s. Return it sooner, or pass leak_threshold=None if that is meant.",
            )


def report_late_return(connector: Connector, checkout: Checkout, age: float) -> None:
    message = f"the connection reported as a leak came back after {age:.1f} s. Holder: {checkout.describe()}"
    connector.reporter.log(logging.WARNING, message)


def reclaim_abandoned(connector: Connector, now: float) -> None:
    """Close the connections whose holders' owners have been collected."""
    for holding in connector.state.snapshot().held:
        holder = holding.holder
        if holder.owner() is not None or not (reserved := connector.state.reserve_from(holder)):
            continue
        # Cut, not closed: the garbage collector clears weak references before it runs finalizers, so one of
        # those may be using the connection still.
        connector.cut(reserved[0], CloseReason.ABANDONED, "it was abandoned")
        if not isinstance(holder, Checkout) or holder.lent_at is None:
            continue
        message = (
            "a connection was never returned. It has been closed, and any open transaction rolled back. "
            "Use `with pool.connection()`, or call putconn()."
        )
        if holder.is_reported:
            connector.reporter.log(logging.INFO, f"{message} Holder: {holder.describe()}")
        else:
            _report(connector, holder, now - holder.lent_at, message)


def report_collected(checkout: Any, holder: str) -> None:
    """Report a loan that is being returned only because `holder` has been garbage-collected."""
    if isinstance(checkout, Checkout) and checkout.lent_at is not None and not checkout.is_reported:
        lender = checkout.lender
        if lender.is_current_process():
            problem = (
                f"a connection was never returned: {holder} was garbage-collected, and any open transaction "
                "rolled back. Close it, as a `with` block does."
            )
            _report(lender.connector, checkout, Clock.now() - checkout.lent_at, problem)


def cut_loan(connector: Connector, checkout: Checkout, why: str) -> None:
    """End a loan under its borrower, and cancel its query. Does nothing if the loan has ended."""
    for holder in connector.state.reserve_from(checkout):
        connector.cut(holder, CloseReason.CUT, why)
        connector.reporter.log(logging.WARNING, f"cut a loan because {why}. Holder: {checkout.describe()}")


def _report(connector: Connector, checkout: Checkout, age: float, problem: str) -> None:
    message = f"{problem} Holder: {checkout.describe(with_stack=True)}"
    connector.state.count("leaks")
    connector.reporter.log(logging.WARNING, message)
    connector.reporter.emit(EventKind.LEAK, age, label=checkout.options.label, message=message)
