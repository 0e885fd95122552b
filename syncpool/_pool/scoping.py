"""What a checkout takes from its caller's scope, besides the settings."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from .._runtime.scope import Scope
from .._session import following
from .._session.lending import checkout_of
from .checkout import CheckoutOptions

#: The label of an SQLAlchemy engine's loans, which gives way to a scope's.
ORM_LABEL = "SQLAlchemy"


def first_match(label: str, patterns: Iterable[str]) -> str | None:
    for pattern in patterns:
        if fnmatchcase(label, pattern):
            return pattern
    return None


def options_in(unit: Scope, options: CheckoutOptions) -> CheckoutOptions:
    """Return a checkout's options under the label of a request or job. Raises if that may not borrow."""
    if (pool := options.pool) is None:
        return options
    following.refuse_after_loss(unit, pool.family)
    if unit.label is None or options.label not in (None, ORM_LABEL):
        return options
    pattern = pool.label_limits and (
        first_match(unit.path or unit.label, pool.label_limits) or options.pattern
    )
    # A second loan that waited for a place could be waiting for the first.
    if pattern and any(_holds(loan(), pattern, options) for loan in unit.loans):
        pattern = None
    return CheckoutOptions(
        options.timeout,
        options.leak_threshold,
        options.settings,
        unit.label,
        options.stack,
        pattern or None,
        pool=pool,
    )


def attach(conn: Any, scope: Scope, options: CheckoutOptions) -> None:
    """Put a connection that has just been lent under a scope."""
    following.attach(conn, scope)
    if (unit := scope.unit).label is not None and options.label is unit.label:
        unit.loans = [*[loan for loan in unit.loans if checkout_of(loan())], weakref.ref(conn)]


def relabel(unit: Scope, label: str) -> None:
    """Change the label of a request, and of the loans that it has made so far."""
    unit.label = label
    for loan in unit.loans:
        if checkout := checkout_of(loan()):
            checkout.options.label = label


def _holds(conn: object, pattern: str, options: CheckoutOptions) -> bool:
    checkout = checkout_of(conn)
    if checkout is None or checkout.thread[1] != threading.get_ident():
        return False
    return bool(checkout.options.pattern == pattern and checkout.lender.options is options.pool)
