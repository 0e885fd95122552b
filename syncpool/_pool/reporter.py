"""Sends one pool's events to its listeners, and its log lines to `logging`."""

from __future__ import annotations

import logging
from typing import Any

from .._connect.naming import signed
from ..events import Event, EventKind, Listener, logger, report

_BLANK = dict(vars(Event(EventKind.ERROR, "")))


class Reporter:
    def __init__(self, name: str) -> None:
        self.name = name
        self.listeners: list[Listener] = []

    def add_listener(self, listener: Listener) -> None:
        self.listeners.append(listener)

    def remove_listener(self, listener: Listener) -> None:
        if listener not in self.listeners:
            raise ValueError(f"that is not a listener of pool {self.name!r}")
        self.listeners.remove(listener)

    def emit(self, kind: EventKind, duration: float = 0.0, **details: Any) -> None:
        if not self.listeners:
            return
        # A frozen dataclass sets its fields one call at a time, which would double what an exporter costs.
        event = object.__new__(Event)
        vars(event).update(_BLANK, kind=kind, pool=self.name, duration=duration, **details)
        for listener in self.listeners.copy():
            try:
                if kind is EventKind.FAILOVER:  # it has a thread to itself, so that a listener can borrow
                    listener(event)
                else:
                    report(listener, event)
            except Exception:
                self.exception(f"a listener failed on a {kind} event")

    def log(self, level: int, message: str) -> None:
        logger.log(level, "pool %r: %s", self.name, signed(message))

    def exception(self, message: str) -> None:
        """Log the exception that is being handled."""
        logger.exception("pool %r: %s", self.name, signed(message))

    def error(self, message: str, error: BaseException, level: int = logging.WARNING) -> None:
        """Report a failure that the pool deals with by itself."""
        self.log(level, message)
        self.emit(EventKind.ERROR, error=error, message=message)

    def thread_name(self, job: str) -> str:
        return f"syncpool-{self.name}-{job}"
