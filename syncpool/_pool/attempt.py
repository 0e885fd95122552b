"""What one attempt of `run()` has done, as far as that decides whether it may be repeated."""

from __future__ import annotations

from contextlib import suppress

import psycopg

from .._connect import server as identity
from .._session import protocol
from .._session.connection import PooledConnection
from .._session.lending import session_of, watch_commits
from .._session.protocol import IDLE, INERROR
from .._session.session import lent_session
from ..events import CloseReason

TRANSACTION_TIMEOUT = "25P04"


class RetryAttempt:
    @classmethod
    def begin(cls, conn: PooledConnection) -> RetryAttempt:
        """Start to follow what is done on a connection that has just been lent."""
        return cls(conn)

    def __init__(self, conn: PooledConnection) -> None:
        self._session = lent_session(conn)
        self._watch = watch_commits(conn)
        #: A write failed because the server no longer takes any. `ask_why_write_was_refused` finds that out.
        self.demoted = False

    @property
    def committed(self) -> bool:
        """Whether the function has, or may have, committed something by itself."""
        return self._watch.may_have_committed

    @property
    def lost(self) -> bool:
        return self._session.invalid_reason in (CloseReason.LOST, CloseReason.CUT, CloseReason.UNRESPONSIVE)

    @property
    def ran_too_long(self) -> bool:
        """Whether `transaction_timeout` ended the session, as it would end the next attempt's."""
        return self._session.fatal_sqlstate == TRANSACTION_TIMEOUT

    def ask_why_write_was_refused(self, conn: PooledConnection, deadline: float) -> None:
        """Set `demoted`. Behind a pooler this asks by SQL, and ends the failed transaction.

        What a pooler reports may be another server's greeting. Sharing a message with the rollback keeps the
        question on the server that refused the write.
        """
        session, writes = self._session, self._session.writes
        if session_of(conn) is None or not writes.is_demoted:
            return
        if not session.route.has_pooler:
            self.demoted = True
        elif not session.is_borrower_locked() and session.pgconn.transaction_status in (IDLE, INERROR):
            session.statements.forget()
            with suppress(psycopg.Error):
                answer = protocol.execute(session.pgconn, b"rollback;" + identity.ROLE, deadline)
                self.demoted = bool(identity.read(answer).refusal)
                writes.server_answered(takes_writes=not self.demoted)
