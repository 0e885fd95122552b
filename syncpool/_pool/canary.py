"""Tells a busy transaction pooler from a dead connection to it.

A ping waits in the pooler's queue like any other statement, so its silence proves nothing. But the queue is
served in order, and the pooler answers a login by itself. So a second connection can supply the evidence.
"""

from __future__ import annotations

import math
from contextlib import suppress

from .._connect import addresses
from .._connect.addresses import Address
from .._connect.side import SideConnection
from .._runtime import threads
from .._runtime.clock import Clock
from .._session import protocol
from .._session.session import Session
from .connector import Connector

#: An answer may trail one that was asked for later by this much, as they come from different backends.
OVERTAKING_MARGIN = 0.25
POLL = 0.1


class Canary:
    """The times of one login and one ping, which a side connection makes on a thread of its own."""

    def __init__(self, connector: Connector, address: Address, login_timeout: float) -> None:
        self._address = address
        self.started_at = Clock.now()
        self.is_running = False
        self._connector = connector
        self._login_timeout = login_timeout
        self._login_began = self._login_ended = self._answered = math.inf

    def start(self) -> None:
        name = self._connector.reporter.thread_name("canary")
        with suppress(RuntimeError):  # with no thread there is no evidence, and the caller goes on waiting
            threads.start(name, self._run)

    def condemns(self, asked_at: float) -> bool:
        """Return whether a statement that was sent at `asked_at`, and is unanswered, will get no answer."""
        now = Clock.now()
        if (
            self._login_ended >= asked_at
            and min(now, self._login_ended) >= self._login_began + self._login_timeout
        ):
            return True
        return self.started_at >= asked_at and now >= self._answered + OVERTAKING_MARGIN

    def _run(self) -> None:
        self.is_running = True
        try:
            with suppress(Exception):  # a refusal comes from a pooler that is alive
                SideConnection(keeps_session=False).ask(self._ping, self._log_in)
        finally:
            self.is_running = False

    def _log_in(self) -> Session:
        dialer = self._connector.dialer
        target = addresses.aimed(dialer.read_target(), self._address)
        self._login_began = Clock.now()
        try:
            return dialer.open_bare(target)
        finally:
            self._login_ended = Clock.now()

    def _ping(self, session: Session) -> None:
        connector = self._connector
        session.send(b"")
        while not connector.state.closed and Clock.now() < self.started_at + connector.options.timeout:
            with suppress(protocol.NoAnswer):
                session.drain_pending(Clock.now() + POLL)
                self._answered = Clock.now()
                return
