"""Asks one address, over and over, what server is there."""

from __future__ import annotations

from contextlib import suppress

import psycopg

from .._connect import server
from .._connect.dialer import Dialer
from .._connect.server import Identity
from .._connect.target import Target
from .._pool.validation import MAX_PROBE_TIMEOUT
from .._runtime.clock import Clock
from .._session.session import Session


class HostProbe:
    """Keeps its connection between questions. Whichever thread pops that owns it, so there is no lock."""

    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer
        self._kept: list[Session] = []
        self._is_closed = False

    @property
    def is_connected(self) -> bool:
        return bool(self._kept)

    def ask(self, target: Target) -> Identity:
        if session := self._take():
            with suppress(psycopg.Error):  # the server may have restarted since
                return self._ask(session, MAX_PROBE_TIMEOUT)
        return self._ask(self._dialer.open_bare(target), target.connect_timeout)

    def close(self) -> None:
        self._is_closed = True
        while session := self._take():
            session.close()

    def _ask(self, session: Session, timeout: float) -> Identity:
        try:
            question = server.ask if session.probe_sql else server.identify
            answer = question(session, Clock.now() + timeout)
        except BaseException:
            session.close()
            raise
        self._kept.append(session)
        # Looked at afterwards, so that this thread or the closing one closes it.
        if (self._is_closed or len(self._kept) > 1) and (spare := self._take()):
            spare.close()
        return answer

    def _take(self) -> Session | None:
        with suppress(IndexError):
            return self._kept.pop()
        return None
