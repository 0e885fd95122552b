"""Keeps a loan behind a transaction pooler on one server.

Such a pooler may send each transaction to another server, so a question in one proves nothing about the next.
But it can't give a server's session away until that has reported "ready for query", which a server does only
after a Sync or a simple query. So the question is sent with a Flush and no Sync. That *pins* the session: the
borrower's next transaction, or autocommit statement, goes to the server that has just answered.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import psycopg
from psycopg.abc import PQGen
from psycopg.pq.abc import PGresult

from . import protocol, tracers

#: Waits that send nothing outside a transaction or a pipeline. Any other is taken to use up the pin.
_SILENT = (
    "_commit_gen",
    "_rollback_gen",
    "_set_autocommit_gen",
    "_set_isolation_level_gen",
    "_set_read_only_gen",
    "_set_deferrable_gen",
)


class PinnedSession(Protocol):
    """What a pin tells its session."""

    def pin_taken(self) -> None: ...

    def pin_used(self) -> None: ...

    def pipeline_left_pending(self) -> None: ...


@dataclass(frozen=True)
class Question:
    """The SQL that asks a server who it is."""

    select: bytes
    #: The same, in a transaction of its own.
    in_transaction: tuple[bytes, ...]


class Pin:
    """Stands in for a lent connection's `wait`, and pins the session ahead of each transaction.

    `accepts` is given the answer to `question`.
    """

    def __init__(
        self,
        conn: psycopg.Connection[Any],
        session: PinnedSession,
        question: Question,
        accepts: Callable[[str], bool],
    ) -> None:
        # A cycle would keep an abandoned loan from being collected.
        self._borrower = weakref.ref(tracers.unwrap(conn))
        self._link = conn.pgconn
        self._session = session
        self._question = question
        self._accepts = accepts
        self._is_pinned = False

    def take(self, deadline: float) -> bool:
        """Pin the loan's first transaction, and guard the rest. Return False if the server is the wrong one.

        After `NoAnswer`, the answer is left for the next checkout.
        """
        try:
            answer = protocol.drive(self._link, self.exchange(self._question.in_transaction), deadline)
        except protocol.NoAnswer:
            self._link.pipeline_sync()
            self._session.pipeline_left_pending()
            raise
        self._is_pinned = self._accepts(answer)
        vars(self._borrower())["wait"] = self
        return self._is_pinned

    def __call__(self, gen: PQGen[Any], *args: Any, **kwargs: Any) -> Any:
        conn, question, name = self._borrower(), self._question, getattr(gen, "__name__", "")
        assert conn is not None
        wait, pgconn = type(conn).wait, self._link
        if conn.closed or pgconn.transaction_status != protocol.IDLE:
            return wait(conn, gen, *args, **kwargs)
        in_pipeline = pgconn.pipeline_status
        if name in _SILENT and not in_pipeline:
            return wait(conn, gen, *args, **kwargs)
        was_pinned, self._is_pinned = self._is_pinned, False
        # An aborted pipeline runs nothing until its next Sync.
        if not (was_pinned or in_pipeline == psycopg.pq.PipelineStatus.ABORTED):
            # In autocommit, the statements between two Syncs share a transaction, which must not be ended.
            may_be_open = in_pipeline and conn.autocommit and name != "_enter_gen"
            statements = (question.select,) if may_be_open else question.in_transaction
            if not self._accepts(wait(conn, self.exchange(statements))):
                raise psycopg.OperationalError(
                    "the replica's address led to another server than the one that was measured, so this "
                    "read was not run: it could have been stale. Borrow a connection again. If a load "
                    "balancer is behind the pooler, list each replica on its own."
                )
        if conn.autocommit:  # preparing a statement takes a Sync of its own, which would use up the pin
            conn.prepare_threshold = None
        value = wait(conn, gen, *args, **kwargs)
        if pgconn.transaction_status != protocol.IDLE or name == "_execute_gen":
            if in_pipeline:  # a statement may have been sent with no Sync
                self._session.pin_taken()
            else:
                self._session.pin_used()
        return value

    def exchange(self, statements: tuple[bytes, ...]) -> PQGen[str]:
        """Send the statements with no Sync, and return the answer to the question among them."""
        pgconn = self._link
        self._session.pin_taken()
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
        return protocol.first_row(results[statements.index(self._question.select)])[0]
