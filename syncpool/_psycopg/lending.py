"""What the pool does to a lent connection object, whose fields are private to this package."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import psycopg

from .._runtime.scope import Scope
from ..events import CloseReason
from . import outcome, protocol, template
from .connection import NO_STATEMENTS, Closer, PooledConnection
from .session import DriverSession

_pooled_classes: dict[type, type[PooledConnection]] = {}


def pooled_class(base: type) -> type[PooledConnection]:
    """Return the class of the objects that are lent, for a pool whose `connection_class` is `base`."""
    if base not in _pooled_classes:
        # Hiding the base's slots moves their values to the instance's dict, which is what gets copied.
        members = dict.fromkeys(name for name in template.slots(base) if name not in template.OWN_SLOTS)
        bases = (PooledConnection, Closer) if base is psycopg.Connection else (PooledConnection, base, Closer)
        made = type(
            base.__name__, bases, {**members, "__module__": base.__module__, "__slots__": template.OWN_SLOTS}
        )
        _pooled_classes.setdefault(base, made)
    return _pooled_classes[base]


def connection_maker(base: type) -> Callable[[], PooledConnection]:
    """Return a function that makes connection objects, which are of no use until a session is lent."""
    return partial(object.__new__, pooled_class(base))


class _FormerPool(weakref.ref[Any]):
    """Stands for the pool of a returned connection. Unlike a proxy, it is still true once that has gone."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self(), name)


def pool_of(conn: object) -> Any:
    """Return the pool that a connection comes from, or None."""
    pool = getattr(conn, "_pool", None)
    return pool() if isinstance(pool, _FormerPool) else pool


def let_go_of_pool(conn: PooledConnection) -> None:
    """Keep a connection whose loan has ended from keeping its pool alive."""
    conn._pool = _FormerPool(conn._pool)


def is_in_transaction(conn: object) -> bool:
    """Return whether a connection is on loan with a transaction open. This doesn't count as a use of it."""
    session = live_session(conn)
    return session is not None and session.pgconn.transaction_status in (protocol.INTRANS, protocol.INERROR)


def disarm(conn: PooledConnection) -> None:
    """Make all further I/O on the connection object raise."""
    conn._session = None


def was_closed(conn: PooledConnection) -> bool:
    """Return whether the borrower has called `close`."""
    return conn._was_closed


def forget_close(conn: PooledConnection) -> None:
    """Make `was_closed` false again."""
    conn._was_closed = False


def note_loss(conn: PooledConnection, reason: CloseReason) -> None:
    """Keep a returned connection `broken`, if `reason` says that its session died during the loan."""
    if conn._fate is None and reason in (CloseReason.LOST, CloseReason.UNRESPONSIVE, CloseReason.CUT):
        conn._fate = "lost"


def make_read_only(conn: PooledConnection) -> None:
    """Have the loan's transactions begin read-only, with no I/O."""
    vars(conn).update(template.READ_ONLY)


def session_of(conn: PooledConnection) -> DriverSession | None:
    """Return the session that the connection object stands for, or None once it is disarmed."""
    return conn._session


def live_session(conn: object) -> DriverSession | None:
    """Return the session of a connection that is on loan in this process, or None for anything else."""
    return conn._live_session() if isinstance(conn, PooledConnection) else None


def checkout_of(conn: object) -> Any:
    """Return the pool's record of a connection's loan, or None once that has ended."""
    return getattr(conn, "_checkout", None)


def scope_of(conn: object) -> Scope | None:
    """Return the scope in which a connection was borrowed."""
    return getattr(conn, "_scope", None)


def is_write_pending(conn: object) -> bool:
    """Return whether a loan has a transaction open that may have written."""
    session = live_session(conn)
    return session is not None and session.statements.is_write_pending


def is_in_use(conn: PooledConnection) -> bool:
    """Return whether a statement, a stream or a pipeline is unfinished, so that the pool can ask nothing."""
    pgconn = conn._session and conn._session.pgconn
    return (
        not pgconn
        or conn.lock.locked()
        or bool(pgconn.pipeline_status or pgconn.transaction_status == protocol.ACTIVE)
    )


def switch_autocommit(conn: Any, value: bool) -> None:
    """Set `autocommit`. Between transactions that needs no I/O, so this skips the cost of `wait`."""
    session = live_session(conn)
    is_idle = session is not None and session.pgconn.transaction_status == protocol.IDLE
    if is_idle and not conn._pipeline and conn.__class__.set_autocommit is psycopg.Connection.set_autocommit:
        conn._autocommit = bool(value)
    else:
        conn.autocommit = value


def lend_again(conn: PooledConnection, checkout: Any) -> Any:
    """Return a second connection object for the session of a loan, which shares its lock."""
    session, borrower = conn._session, conn._session and conn._session.borrower
    assert session is not None
    checkout.owner = borrower
    other = session.lend(object.__new__(conn.__class__), checkout, conn._pool)
    other.lock, other._autocommit = conn.lock, False
    return other


def watch_commits(conn: PooledConnection) -> outcome.CommitWatch:
    """Turn autocommit off on a connection that has just been lent, and note from now on what it commits."""
    conn._autocommit = False
    watch = conn._commit_watch = outcome.CommitWatch()
    return watch


def is_in_block(conn: PooledConnection) -> bool:
    """Return whether a `transaction()` block or a two-phase transaction is open."""
    return bool(conn._num_transactions or conn._tpc)


def detach_statements(conn: PooledConnection, session: DriverSession) -> None:
    """Put the session's prepared statements out of the connection object's reach."""
    conn._prepared = NO_STATEMENTS
    session.statements.detach()
