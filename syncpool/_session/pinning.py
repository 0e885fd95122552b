"""Keeps a loan behind a transaction pooler on the server that was measured.

Such a pooler may send each transaction to another server, so a question in one proves nothing about the next.
But it can't give a server's session away until that has reported "ready for query", which a server does only
after a Sync or a simple query. So the question is sent with a Flush and no Sync. That *pins* the session: the
borrower's next transaction, or autocommit statement, goes to the server that has just answered.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import psycopg
from psycopg.pq.abc import PGconn, PGresult

from ..events import CloseReason
from . import protocol
from .loan import Loan
from .protocol import Exchange

_STARTED = b"select extract(epoch from pg_catalog.pg_postmaster_start_time())"
_IF_REPLAYED = b"select (%s where pg_catalog.pg_last_wal_replay_lsn() - '0/0' >= %%d)" % _STARTED


def pin(conn: Any, accepts: Callable[[str], bool], replayed: int, deadline: float) -> bool:
    """Keep a loan's transactions on a server that `accepts`. Return False if the first can't go there.

    `accepts` is given the start time of the server that answered, as in `Identity.started`. It is given
    an empty string if the server is short of the WAL position `replayed`, as it may be after a crash.
    """
    loan = conn._loan
    session, loan.is_used = loan.session, True
    loan.pin = Pin(_IF_REPLAYED % replayed if replayed else _STARTED, accepts)
    try:
        return accepts(protocol.drive(session.pgconn, loan.pin.ask(session.pgconn), deadline))
    except protocol.NoAnswer:
        session.pgconn.pipeline_sync()
        session.leave_pending()
    except psycopg.Error as error:
        session.invalidate(CloseReason.LOST if session.is_lost else CloseReason.CHECK_FAILED, error)
    except BaseException:
        session.invalidate(CloseReason.INTERRUPTED)
        raise
    return False


class Pin:
    def __init__(self, question: bytes, accepts: Callable[[str], bool]) -> None:
        self._question = question
        self._accepts = accepts
        #: The checkout's own question still holds the server. Whatever may send a Sync clears this.
        self.is_fresh = True

    def renew(self, conn: Any, loan: Loan) -> Exchange[None]:
        """Pin the session ahead of anything that is sent outside a transaction."""
        pgconn = loan.session.pgconn
        if conn.autocommit:  # preparing a statement takes a Sync of its own, which would use up the pin
            conn.prepare_threshold = None
        was_fresh, self.is_fresh = self.is_fresh, False
        # An aborted pipeline runs nothing until its next Sync.
        is_aborted = pgconn.pipeline_status == psycopg.pq.PipelineStatus.ABORTED
        if was_fresh or is_aborted or pgconn.transaction_status != protocol.IDLE:
            return
        if not self._accepts((yield from self.ask(pgconn, loan.is_unsynced))):
            raise psycopg.OperationalError(
                "the replica's address led to another server than the one that was measured, so this "
                "read was not run: it could have been stale. Borrow a connection again. If a load "
                "balancer is behind the pooler, list each replica on its own."
            )

    def ask(self, pgconn: PGconn, is_unsynced: bool = False) -> Exchange[str]:
        """Send the question with no Sync, and return the answer.

        A transaction of its own leaves the borrower's free to choose its isolation level and snapshot. But in
        autocommit, the statements between two Syncs share a transaction, which must not be ended.
        """
        statements = [self._question]
        if not is_unsynced:
            statements = [b"begin isolation level read committed", self._question, b"commit"]
        if not (in_pipeline := pgconn.pipeline_status):
            pgconn.enter_pipeline_mode()
        for statement in statements:
            pgconn.send_query_params(statement, None)
        pgconn.send_flush_request()
        results: list[PGresult] = []
        for _ in statements:
            yield from protocol.answers(pgconn, results)
        if error := protocol.first_error(pgconn, results):
            pgconn.pipeline_sync()  # the server ignores all else until then
            yield from protocol.pipeline_answers(pgconn, [])
        if not in_pipeline:
            pgconn.exit_pipeline_mode()
        if error:
            raise error
        return protocol.first_row(results[statements.index(self._question)])[0]
