"""The object behind ``with pool.connection()``, and what its checkout takes from the caller's scope."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import partial
from types import FrameType
from typing import Any, Protocol

from .._runtime.scope import Scope, current_scope
from .._session.connection import PooledConnection, checkout_of, loan_of, pool_of, take_checkout
from .._session.settings import refuse_after_loss
from .checkout import CallSite, Checkout, CheckoutOptions

#: The label of an SQLAlchemy engine's loans, which gives way to a scope's.
ORM_LABEL = "SQLAlchemy"


class Acquirer(Protocol):
    """A pool's handle, or a read that has yet to choose its server."""

    def acquire(self, pool: Any, options: CheckoutOptions, site: CallSite) -> PooledConnection: ...


class CheckoutContext:
    """Borrows a connection on entry. On exit it commits, or after an exception rolls back, and returns it."""

    __slots__ = ("_conn", "_is_free", "_lender", "_options", "_pool", "_site")

    def __init__(self, lender: Acquirer, pool: object, options: CheckoutOptions, caller: FrameType) -> None:
        self._lender = lender
        self._pool = pool
        self._options = options
        self._site = caller.f_code, caller.f_lasti
        self._is_free = True

    def __enter__(self) -> Any:
        try:
            del self._is_free  # of threads that race here, one succeeds
        except AttributeError:
            raise RuntimeError(
                "this `with` block has been entered already, and holds one connection at a time. "
                "Make a new one for each use, as in `with pool.connection() as conn:`."
            ) from None
        try:
            if (scope := current_scope()) is None or self._options.pool is None:
                conn = self._conn = self._lender.acquire(self._pool, self._options, self._site)
            else:
                conn = self._conn = self._acquire_in(scope)
        except BaseException:
            self._is_free = True
            raise
        return conn

    def _acquire_in(self, scope: Scope) -> PooledConnection:
        unit, options = scope.unit, self._options
        assert options.pool is not None
        if unit.losses:
            refuse_after_loss(unit, options.pool.family)
        if has_its_label := unit.label is not None and options.label in (None, ORM_LABEL):
            options = _labelled(options, unit)
        conn: Any = self._lender.acquire(self._pool, options, self._site)
        try:
            loan = conn._loan
            loan.scope = scope
            if loan.own_settings:
                loan.first_settings = scope.settings_for(loan.session.family)
            if has_its_label:
                others = unit.loans and [other for other in unit.loans if checkout_of(other())]
                unit.loans = [*others, weakref.ref(conn)]
        except BaseException:
            roll_back_and_return(conn)
            raise
        return conn  # type: ignore[no-any-return]

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        conn = self._conn
        self._is_free = True
        if checkout := take_checkout(conn):
            checkout.lender.release(conn, checkout, kind is None)
        elif kind is None and not conn._was_closed:
            raise returned_twice(conn)


def _labelled(options: CheckoutOptions, unit: Scope) -> CheckoutOptions:
    """Return a checkout's options under the label of a request or job."""
    pattern, pool, placed_in = None, options.pool, []
    if pool and pool.label_limits:
        pattern = first_match(unit.path or unit.label or "", pool.label_limits) or options.pattern
        for checkout in filter(None, [checkout_of(loan()) for loan in unit.loans]):
            if checkout.thread[1] == threading.get_ident() and checkout.options.pattern == pattern:
                placed_in.append(checkout.lender.options)
    return CheckoutOptions(
        options.timeout,
        options.leak_threshold,
        options.settings,
        unit.label,
        options.stack,
        pattern,
        False,
        pool,
        placed_in,
    )


def first_match(label: str, patterns: Iterable[str]) -> str | None:
    for pattern in patterns:
        if fnmatchcase(label, pattern):
            return pattern
    return None


def relabel(unit: Scope, label: str) -> None:
    """Change the label of a request, and of the loans that it has made so far."""
    unit.label = label
    for loan in unit.loans:
        if checkout := checkout_of(loan()):
            checkout.options.label = label


def roll_back_and_return(conn: Any) -> None:
    """End a loan that has no `with` block. Raises `ValueError` if it has ended already."""
    if not (checkout := take_checkout(conn)):
        raise returned_twice(conn)
    checkout.lender.release(conn, checkout, False)


def end_early(conn: Any) -> Callable[[bool], None] | None:
    """Return a function that commits or rolls back with the reset, and leaves the connection only to return.

    Return None if the reset can't go along.
    """
    checkout, loan = checkout_of(conn), loan_of(conn)
    if loan is None or loan.is_sandbox or not checkout.lender.options.resets_inline:
        return None
    return partial(checkout.lender.release, conn, checkout, keeps_entry=True)


def detach(conn: Any) -> None:
    """Take a connection out of its pool, and leave it open until its borrower closes it."""
    if isinstance(checkout := checkout_of(conn), Checkout) and loan_of(conn):
        checkout.lender.connector.let_go(checkout)


def returned_twice(conn: PooledConnection) -> ValueError:
    return ValueError(
        f"this connection has been returned to pool {pool_of(conn).name!r} already: return it only once"
    )
