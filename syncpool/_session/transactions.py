"""What the pool sends around a borrower's statements and commits, so that its promises hold for each.

An autocommit statement is *wrapped* where that takes a transaction: for the settings behind a transaction
pooler, or to keep it from writing on a former primary. The pool then begins one ahead of the statement, and
commits it when the server would have.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.abc import PQGen
from psycopg.pq.abc import PGresult

from .._runtime.clock import Clock
from .._runtime.deadlines import current_limit
from .._sql.reader import Effects
from .._sql.settings import set_sql
from ..events import CloseReason
from . import deadline, following, outcome, protocol
from .driver_session import DriverSession
from .protocol import ACTIVE, IDLE, INERROR, INTRANS
from .statements import DISCARD_PLANS

#: Outside a transaction the server refuses these, and a wrap would hide that.
_NEED_TRANSACTION = ("lock", "declare")
#: The answer to a Sync follows its commit's error at once, but Pgpool-II 4.3 never passes it on.
_SYNC_WAIT = 1.0


def begin_command(conn: Any, session: DriverSession, effects: Effects) -> bytes:
    """Return the BEGIN that has to go ahead of a statement, if any."""
    status = session.pgconn.transaction_status
    if not conn._autocommit:
        return (conn._begin_statement or conn._get_tx_start_command()) if status == IDLE else b""
    is_read_only = session.fence_reason or (conn._is_read_only_loan and session.is_shared)
    local = session.local
    if local and local.only_lifts_limits and (effects.runs_alone or effects.is_procedure):
        local = None  # if the server has a limit of its own, that raises
    if not (is_read_only or local or (effects.count > 1 and session.must_discard_plans())):
        return b""
    if status != IDLE and (status != ACTIVE or session.activity.in_transaction):
        return b""
    is_control = effects.controls and not effects.begins
    if effects.count <= 1 and (is_control or not effects.count or effects.command in _NEED_TRANSACTION):
        return b""
    return b"BEGIN READ ONLY" if is_read_only else b"BEGIN"


def start_statement(conn: Any, session: DriverSession, effects: Effects) -> PQGen[None]:
    """Send all that must precede a statement. Raise if the statement itself must not be sent."""
    limit = None if effects.unwinds or effects.finishes_prepared else current_limit() and conn._passed_limit()
    if session.activity.has_stray_cancel and not (limit or effects.unwinds):
        raise deadline.stray_cancel()
    if conn._pipeline and type(conn._pipeline) is not _Pipeline:
        _Pipeline.adopt(conn._pipeline)
    if session.unsent_settings and not (limit and conn._autocommit):
        yield from send_settings(conn, session)
    # A refusal has to abort the transaction that the caller takes for begun, or what follows could commit.
    if not (limit and conn._autocommit) and (begin := begin_command(conn, session, effects)):
        session.activity.transaction_began()
        conn._last_begin = begin, b""
        if conn._autocommit and not conn._pipeline:  # a pipeline's next Sync would end it
            session.activity.wrap_began()
        yield from send(conn, session, session.opening(begin))
        if conn._pipeline:
            yield from conn._pipeline._sync_gen()
        if conn._autocommit:
            session.activity.wrap_began()
    if limit:
        yield from deadline.refuse_statement(conn, session, limit)
    if effects.commits:
        yield from _before_commit(conn, session, writes_first=effects.writes)
    if effects.ends and session.pgconn.transaction_status == INTRANS and session.must_discard_plans():
        yield from send(conn, session, (DISCARD_PLANS,))
    if effects.count == 1 and (effects.commits or effects.finishes_prepared):
        session.activity.commit_began(is_two_phase=effects.prepares_transaction or effects.finishes_prepared)
    if session.pgconn.transaction_status != INERROR and (steps := session.statements.take_preamble(effects)):
        yield from send(conn, session, steps)


def follow_scope(conn: Any, session: DriverSession) -> PQGen[None]:
    """Bring the loan under its scope's settings. As a rule they can travel with the next statement."""
    steps = following.catch_up(conn, session)
    if session.sends_first:
        return send_settings(conn, session)
    return send(conn, session, steps) if steps else ()  # type: ignore[return-value]


def after_statement(conn: Any, session: DriverSession) -> PQGen[None]:
    """Put back the settings that a statement has undone, and end its wrap."""
    pgconn, statements, pipeline = session.pgconn, session.statements, conn._pipeline
    if pgconn.transaction_status == ACTIVE and not pipeline:  # its rows are still to come
        return
    last, steps = statements.last, []
    is_idle = pgconn.transaction_status == IDLE and not pipeline
    for name, (value, is_local) in statements.take_undone().items():
        if not (is_idle and (is_local or session.is_shared)):
            steps.append(set_sql(name, value, local=is_local or session.is_shared))
    if last.begins:  # the transaction is the borrower's now
        session.activity.wrap_ended()
    if last.ends and session.local:
        statements.command_sent()
        if pipeline:
            yield from pipeline._sync_gen()
        if pgconn.transaction_status == INTRANS:  # AND CHAIN has begun another
            steps = [*session.local.sets]
    if steps:
        yield from send(conn, session, steps)
    if not pipeline:
        yield from _end_wrap(conn, session)


def after_failure(conn: Any, session: DriverSession, is_unparsed: bool) -> PQGen[None]:
    """End the wrap of a statement that has raised. If only the client failed, it commits all the same."""
    session.statements.take_undone()
    if session.statements.last.begins and not is_unparsed:
        session.activity.wrap_ended()
    if not conn._pipeline and session.pgconn.transaction_status != ACTIVE:
        yield from _end_wrap(conn, session)


def commit(conn: Any, session: DriverSession, command: bytes) -> PQGen[PGresult | None]:
    """Send a COMMIT or PREPARE TRANSACTION, and raise where psycopg would return as if it had worked."""
    session.activity.wrap_ended()
    yield from _before_commit(conn, session)
    status = session.pgconn.transaction_status
    if status == INTRANS and conn._pipeline is None and not session.is_open():
        raise outcome.lost(session.close_detail)
    watch = None if status == INERROR else conn._commit_watch
    if status != INERROR:
        session.activity.commit_began(is_two_phase=command != b"COMMIT")
    if watch is not None:
        watch.commit_began()
    try:
        result = yield from end_transaction(conn, session, command)
    except psycopg.Error as error:
        if watch is not None and outcome.is_verdict(error):
            watch.commit_refused()
        raise
    if status == INERROR:  # the server answers ROLLBACK, with no error
        session.statements.forget()
        if conn._pipeline:  # or the next statement would not know that it needs a BEGIN
            yield from conn._pipeline._sync_gen()
        raise outcome.aborted()
    return result


def end_transaction(conn: Any, session: DriverSession, command: bytes) -> PQGen[PGresult | None]:
    """Send a COMMIT or a ROLLBACK. Its own answer decides, whatever error follows that."""
    conn._check_connection_ok()
    steps = session.closing(command)
    if conn._pipeline:
        yield from send(conn, session, steps)
        return None
    pgconn, results = session.pgconn, list[PGresult]()
    pgconn.send_query(b";".join(steps))
    try:
        yield from protocol.answers(pgconn, results)
    except psycopg.OperationalError:
        if len(results) <= steps.index(command):
            raise
    protocol.deliver_notifications(pgconn)
    own = results[: steps.index(command) + 1]
    protocol.raise_first_error(pgconn, own)
    return own[-1]


def send(conn: Any, session: DriverSession, steps: Sequence[bytes]) -> PQGen[None]:
    """Run statements of the pool's own in one round trip, or add them to the borrower's pipeline."""
    conn._check_connection_ok()
    if conn._pipeline:
        for step in steps:
            yield from psycopg.Connection._exec_command(conn, step)
    elif session.is_shared and len(steps) > 1:  # some poolers refuse a SET among other statements
        yield from protocol.pipelined(session.pgconn, steps)
    else:
        yield from protocol.exchange(session.pgconn, b";".join(steps))


def send_settings(conn: Any, session: DriverSession) -> PQGen[None]:
    """Apply the loan's `settings` in a round trip of their own."""
    yield from send(conn, session, session.unsent_settings)
    if conn._pipeline:
        yield from conn._pipeline._sync_gen()
    session.apply_with(session.loan_settings, are_sent=True)


def _before_commit(conn: Any, session: DriverSession, writes_first: bool = False) -> PQGen[None]:
    """Roll back and raise if it is too late to commit: for the caller's deadline, or on this server."""
    pgconn, pipeline = session.pgconn, conn._pipeline
    # In a pipeline, libpq's status is only as recent as the last Sync. And the statements ahead of the commit
    # must be done before it is sent, or a cancel that is meant for them could hit it.
    is_unsure = current_limit() or session.fence_reason or pgconn.transaction_status == INERROR
    if pipeline and is_unsure and not conn._passed_limit():
        yield from pipeline._sync_gen()
        if pgconn.transaction_status == IDLE:  # in autocommit, that Sync was the commit
            return
    if current_limit() and (limit := conn._passed_limit()):
        yield from deadline.refuse_commit(conn, session, limit)
    if session.activity.has_stray_cancel:
        raise deadline.stray_cancel()
    if session.fence_reason and pgconn.transaction_status == INTRANS:
        if writes_first or (yield from outcome.has_written(session)):
            session.statements.forget()
            yield from conn._exec_command(b"ROLLBACK")
            if pipeline:
                yield from pipeline._sync_gen()
            raise outcome.fenced(session.fence_reason)
        session.statements.transaction_ended()


def _end_wrap(conn: Any, session: DriverSession) -> PQGen[None]:
    if not session.activity.is_wrapped:
        return
    session.activity.wrap_ended()
    status = session.pgconn.transaction_status
    if status == INTRANS:
        yield from conn._exec_command(b"COMMIT")
        if conn._pipeline:
            yield from conn._pipeline._sync_gen()
    elif status == INERROR:
        with suppress(psycopg.OperationalError):  # the statement's own error says more
            yield from conn._exec_command(b"ROLLBACK")
            if conn._pipeline:
                yield from conn._pipeline._sync_gen()


class _Expected(deque[Any]):
    """The answers that a pipeline waits for. A commit that fails at a Sync brings one more."""

    def popleft(self) -> Any:
        return super().popleft() if self else None


class _Pipeline(psycopg.Pipeline):
    """A pipeline whose Sync is read to its end, and in autocommit mode commits by ending any wrap."""

    @classmethod
    def adopt(cls, pipeline: psycopg.Pipeline) -> None:
        pipeline.__class__, pipeline.result_queue = cls, _Expected(pipeline.result_queue)

    def _enter_gen(self) -> PQGen[None]:
        if (session := self._session()) and session.activity.is_wrapped:
            yield from self._sync_gen()
        yield from super()._enter_gen()

    def _sync_gen(self) -> PQGen[None]:
        yield from self._ending_wrap(super()._sync_gen())

    def _exit_gen(self) -> PQGen[None]:
        yield from self._ending_wrap(super()._exit_gen())

    def _session(self) -> DriverSession | None:
        return getattr(self._conn, "_session", None)

    def _ending_wrap(self, sync: PQGen[None]) -> PQGen[None]:
        session = self._session()
        try:
            yield from sync
        except psycopg.Error as error:
            if session and not (session.is_lost or outcome.is_goodbye(error)):
                yield from self._catch_up(session)
                session.statements.note_failure(error)
                yield from _end_wrap(self._conn, session)
            raise
        if session:
            yield from _end_wrap(self._conn, session)

    def _catch_up(self, session: DriverSession) -> PQGen[None]:
        """Read up to the Sync after an error. psycopg takes that of a commit for the Sync's own answer."""
        with suppress(psycopg.Error):
            yield from self._fetch_gen(flush=False)  # older releases stop at the error
        if session.pgconn.transaction_status == ACTIVE:
            try:
                yield from protocol.until(
                    protocol.pipeline_answers(session.pgconn, []), Clock.now() + _SYNC_WAIT
                )
            except psycopg.Error as error:
                session.hang_up(CloseReason.LOST, str(error))
