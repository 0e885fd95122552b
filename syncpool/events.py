"""What a pool tells its listeners."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

logger = logging.getLogger("syncpool")


class _Name(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class EventKind(_Name):
    CONNECT = "connect"
    CHECKOUT = "checkout"
    RETURN = "return"
    CLOSE = "close"
    ERROR = "error"
    LEAK = "leak"
    TIMEOUT = "timeout"
    FAILOVER = "failover"


class CloseReason(_Name):
    """Why a connection left the pool. Logs, events and metrics all use these names."""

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


@dataclass(frozen=True)
class Event:
    kind: EventKind
    pool: str
    #: Seconds: spent connecting, waiting, or on loan. For a close, the connection's age.
    duration: float = 0.0
    label: str | None = None
    reason: CloseReason | None = None
    error: BaseException | None = None
    message: str = ""
    from_server: str | None = None
    to_server: str | None = None


Listener = Callable[[Event], object]
_new = object.__new__
_BLANK = dict(vars(Event(EventKind.ERROR, "")))


class Reporter:
    """Sends one pool's events to its listeners, and its log lines to `logging`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.listeners: list[Listener] = []

    def emit(self, kind: EventKind, duration: float = 0.0, **details: Any) -> None:
        if not self.listeners:
            return
        # A frozen dataclass sets its fields one call at a time, which costs as much as the rest of a loan.
        event = _new(Event)
        fields = event.__dict__
        fields.update(_BLANK)
        fields["kind"], fields["pool"], fields["duration"] = kind, self.name, duration
        fields.update(details)
        for listener in self.listeners.copy():
            try:
                listener(event)
            except Exception:
                logger.exception("pool %r: a listener failed on a %s event", self.name, kind)

    def log(self, level: int, message: str) -> None:
        logger.log(level, "pool %r: %s", self.name, message)

    def error(self, message: str, error: BaseException, level: int = logging.WARNING) -> None:
        """Report a failure that the pool deals with by itself."""
        self.log(level, message)
        self.emit(EventKind.ERROR, error=error, message=message)
