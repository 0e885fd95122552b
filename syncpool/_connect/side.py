"""A connection for the pool's own work, which is never lent and doesn't count towards `max_size`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import psycopg

from .._session.protocol import NoAnswer
from .._session.session import Session

Answer = TypeVar("Answer")


class SideConnection:
    """Connects when it is first asked a question, and keeps its session for the next.

    Any thread may call any method. Whichever pops the session owns it, so there is no lock, and nobody closes
    it under a question. A question that finds it in use opens another, of which only one is kept.
    """

    def __init__(self, *, keeps_session: bool = True) -> None:
        self._kept: list[Session] = []
        self._keeps_session = keeps_session

    @property
    def is_connected(self) -> bool:
        """Whether a session is ready for a question."""
        return bool(self._kept)

    def ask(
        self,
        question: Callable[[Session], Answer],
        connect: Callable[[], Session],
        on_silence: Callable[[Exception], object] | None = None,
    ) -> Answer:
        """Return what `question` makes of the kept session, or else of a new one from `connect`.

        The question sets its own time limit, and the session is closed if it raises. A kept session that
        fails may be all that has gone, so a new one is then tried. If it was silent, `on_silence` is told.
        """
        if session := self._take():
            try:
                return self._ask(question, session)
            except psycopg.Error as error:
                if on_silence and isinstance(error, NoAnswer):
                    on_silence(error)
        return self._ask(question, connect())

    def disconnect(self) -> None:
        """Close the kept session. The next question opens another."""
        while session := self._take():
            session.close()

    def close(self) -> None:
        """Keep no session from now on. One that is in use is closed when its question ends."""
        self._keeps_session = False
        self.disconnect()

    def _ask(self, question: Callable[[Session], Answer], session: Session) -> Answer:
        try:
            answer = question(session)
        except BaseException:
            session.close()
            raise
        self._kept.append(session)
        # Looked at afterwards, so that this thread or the closing one closes it.
        if (not self._keeps_session or len(self._kept) > 1) and (spare := self._take()):
            spare.close()
        return answer

    def _take(self) -> Session | None:
        with suppress(IndexError):
            return self._kept.pop()
        return None
