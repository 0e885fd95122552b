"""What a pool tells its listeners."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

logger = logging.getLogger("syncpool")

#: Holds the id of the thread that is in `report`. It is emptied afterwards, for any copies of the context.
_reporter: ContextVar[list[int | None]] = ContextVar("syncpool_reporter")


def is_reporting() -> bool:
    """Return whether the caller is a listener, or a log handler that has one of the pool's own lines."""
    return (mark := _reporter.get(None)) is not None and mark[0] == threading.get_ident()


def report(receiver: Callable[[Any], object], news: object) -> None:
    """Call a listener or the log's handlers, and refuse them any connection meanwhile.

    This thread may be one that a checkout would wait for, or one that would never return the connection.
    """
    if is_reporting():
        receiver(news)
        return
    mark: list[int | None] = [threading.get_ident()]
    try:
        _reporter.set(mark)
        receiver(news)
    finally:
        mark[0] = None  # this is no call, so no interrupt can come before it


def _handle(record: logging.LogRecord, handle: Callable[[logging.LogRecord], None] = logger.handle) -> None:
    try:
        report(handle, record)
    except Exception:
        logging.Handler().handleError(record)  # prints the line and the failure, as a careful handler would


vars(logger)["handle"] = _handle

#: The limits that can refuse work, by the names under which users set them.
Refusal = Literal["max_waiting", "queue_target", "label_limits", "deadline"]


class _Name(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class EventKind(_Name):
    """What an `Event` reports. Each member is a string, and `Event` says which fields it fills."""

    CONNECT = "connect"
    CHECKOUT = "checkout"
    RETURN = "return"
    CLOSE = "close"
    ERROR = "error"
    LEAK = "leak"
    TIMEOUT = "timeout"
    FAILOVER = "failover"
    REFUSAL = "refusal"


class CloseReason(_Name):
    """Why a connection left the pool. Logs, events and metrics all use these names.

    - ``idle``, ``lifetime``: it reached ``max_idle`` or ``max_lifetime``.
    - ``drained``, ``resized``, ``pool_closed``: it was no longer wanted.
    - ``yielded``: it was idle, and another pool of the process needed its slot on a full server.
    - ``lost``, ``unresponsive``: it was closed from the other end, or stopped answering.
    - ``check_failed``, ``reset_failed``: it couldn't be made ready for a borrower.
    - ``closed_by_borrower``, ``cancelled``: its borrower called ``close()`` or ``cancel()``.
    - ``interrupted``: it was left in the middle of an exchange with the server.
    - ``abandoned``: it was collected without being returned.
    - ``cut``: the pool ended its loan: a grace period ran out, or the server fell silent after a failover
      or a deadline.
    """

    IDLE = "idle"
    LIFETIME = "lifetime"
    DRAINED = "drained"
    RESIZED = "resized"
    POOL_CLOSED = "pool_closed"
    LOST = "lost"
    UNRESPONSIVE = "unresponsive"
    CHECK_FAILED = "check_failed"
    RESET_FAILED = "reset_failed"
    CLOSED_BY_BORROWER = "closed_by_borrower"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    ABANDONED = "abandoned"
    CUT = "cut"
    YIELDED = "yielded"


@dataclass(frozen=True)
class Event:
    """Something that happened in a pool, as its listeners are told.

    :param kind: What happened.
    :param pool: The pool's name.
    :param duration: In seconds: the time that a ``connect`` took, the wait of a ``checkout`` or a
        ``timeout``, the length of the loan at a ``return`` or a ``leak``, or the connection's age at a
        ``close``. For a ``refusal`` it is the time since the caller asked for a connection.
    :param label: The label of the loan, if it has one.
    :param reason: For a ``close``, why.
    :param error: For an ``error``, the failure that the pool dealt with. For a ``timeout`` or a
        ``refusal``, what the caller gets.
    :param message: The same in words. For a ``leak`` it names the holder, and for a ``failover`` the cause.
    :param from_server: For a ``failover``, the old primary's address.
    :param to_server: For a ``failover``, the new primary's address.
    :param queued: For a ``checkout``, whether it found no idle connection, and so waited for a return or a
        connect.
    :param refused_by: For a ``refusal``, the limit: ``"max_waiting"``, ``"queue_target"``,
        ``"label_limits"`` or ``"deadline"``. A refusal that raises `PoolTimeout` is a ``timeout`` too.
    """

    kind: EventKind
    pool: str
    duration: float = 0.0
    label: str | None = None
    reason: CloseReason | None = None
    error: BaseException | None = None
    message: str = ""
    from_server: str | None = None
    to_server: str | None = None
    queued: bool = False
    refused_by: Refusal | None = None


Listener = Callable[[Event], object]
