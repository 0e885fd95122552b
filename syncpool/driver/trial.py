"""What one attempt of `run()` has done, as far as that decides whether it may be repeated."""

from __future__ import annotations

from ..events import CloseReason
from . import outcome
from .session import Session
from .wire import IDLE


class Trial:
    def __init__(self, session: Session) -> None:
        self._session = session
        #: The function has, or may have, committed something by itself.
        self.committed = False
        #: A write failed because the server no longer takes any.
        self.demoted = False

    @property
    def lost(self) -> bool:
        return self._session.spoiled in (CloseReason.LOST, CloseReason.CUT, CloseReason.UNRESPONSIVE)

    def note_exchange(self, status: int, autocommit: bool) -> None:
        """`status` is the transaction's, after the function has waited for the server."""
        sql = self._session.statements.last
        if autocommit or (sql and (status == IDLE or outcome.may_commit(sql))):
            self.committed = True
        self.demoted |= self._session.demoted
