"""The object behind ``with pool.connection()``."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, Protocol

from .._runtime.scope import Scope, current_scope
from .._session.connection import PooledConnection, take_checkout
from .._session.lending import checkout_of, live_session, pool_of, was_closed
from .._session.release import resets_inline
from . import scoping
from .checkout import CallSite, Checkout, CheckoutOptions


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
        options = scoping.options_in(scope.unit, self._options)
        conn = self._lender.acquire(self._pool, options, self._site)
        try:
            scoping.attach(conn, scope, options)
        except BaseException:
            roll_back_and_return(conn)
            raise
        return conn

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        conn = self._conn
        self._is_free = True
        if checkout := take_checkout(conn):
            checkout.lender.release(conn, checkout, kind is None)
        elif kind is None and not was_closed(conn):
            raise returned_twice(conn)


def roll_back_and_return(conn: PooledConnection) -> None:
    """End a loan that has no `with` block. Raises `ValueError` if it has ended already."""
    if not (checkout := take_checkout(conn)):
        raise returned_twice(conn)
    checkout.lender.release(conn, checkout, False)


def end_early(conn: Any) -> Callable[[bool], None] | None:
    """Return a function that commits or rolls back with the reset, and leaves the connection only to return.

    Return None if the reset can't go along.
    """
    checkout, session = checkout_of(conn), live_session(conn)
    if session is None or session.is_sandbox or not resets_inline(checkout.session, checkout.lender.options):
        return None
    return partial(checkout.lender.end_work, conn, checkout)


def detach(conn: Any) -> None:
    """Take a connection out of its pool, and leave it open until its borrower closes it."""
    if isinstance(checkout := checkout_of(conn), Checkout) and live_session(conn):
        lender: Any = checkout.lender
        lender.connector.let_go(checkout)


def returned_twice(conn: PooledConnection) -> ValueError:
    return ValueError(
        f"this connection has been returned to pool {pool_of(conn).name!r} already: return it only once"
    )
