"""What the pool sends around a borrower's statements and commits, so that its promises hold for each.

An autocommit statement is *wrapped* where that takes a transaction: for the settings behind a transaction
pooler, or to keep it from writing on a former primary or without a job's lock. The pool then begins one ahead
of the statement, and commits it when the server would have.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.pq.abc import PGresult

from .._runtime.clock import Clock
from .._runtime.deadlines import current_limit
from .._runtime.scope import Scope
from .._sql.reader import NOTHING
from .._sql.settings import set_sql
from ..events import CloseReason
from . import deadline, outcome, protocol, settings
from .loan import Loan
from .protocol import ACTIVE, IDLE, INERROR, INTRANS, Exchange
from .reset import DISCARD_PLANS

#: Outside a transaction the server refuses these, and a wrap would hide that.
_NEED_TRANSACTION = ("lock", "declare")
#: These can always run in a transaction, which is not so for all DDL.
_DATA_COMMANDS = ("select", "insert", "update", "delete", "merge", "with", "copy")
#: What the server says of a statement that can't run in a transaction, or that tries to end one.
_NOT_IN_TRANSACTION = ("25001", "2D000")
#: The server reports these to the client, which shows them in `Connection.info`.
_REPORTED = frozenset({"application_name", "default_transaction_read_only", "session_authorization"})
#: The answer to a Sync follows its commit's error at once, but Pgpool-II 4.3 never passes it on.
_SYNC_WAIT = 1.0


# Ahead of a statement.


def catch_up(conn: Any, loan: Loan) -> Exchange[None]:
    """Bring the loan under its scope's settings. As a rule they can travel with the next statement."""
    if loan.own_writes and conn._pool is not None:  # `reset` reads nothing for the scope
        yield from loan.own_writes.wait(conn, loan)
    if loan.pin:
        yield from loan.pin.renew(conn, loan)
    if conn._pool is None:  # in `check` or `reset`
        return
    if steps := settings.follow(loan):
        yield from send(conn, loan, steps)
    if loan.settings and loan.settings.is_urgent and loan.settings.unsent:
        yield from _send_settings(conn, loan)


def ahead_of_block(conn: Any, loan: Loan, question: Exchange[bool]) -> Exchange[bool]:
    """Ask outside a transaction() block that has run nothing yet, whose snapshot a question would take."""
    begin = loan.fresh_begin
    if not begin or loan.is_exposed or conn._pipeline or loan.session.pgconn.transaction_status != INTRANS:
        return (yield from question)
    loan.unwound()
    yield from send(conn, loan, loan.closing(b"ROLLBACK"))
    answer = yield from question
    if loan.pin:
        yield from loan.pin.renew(conn, loan)
    yield from send(conn, loan, loan.opening(begin))
    return answer


def settle(conn: Any, loan: Loan, only_reported: bool) -> Exchange[None] | None:
    """Return the exchange that applies the settings of a loan that is idle, if any must be sent."""
    pgconn = loan.session.pgconn
    if conn._pool is None or pgconn.transaction_status != IDLE or pgconn.pipeline_status:
        return None
    settings.follow(loan)
    if not (own := loan.settings) or not own.unsent:
        return None
    is_needed = not only_reported or own.is_urgent or not _REPORTED.isdisjoint(own.names)
    return _send_settings(conn, loan) if is_needed else None


def begin_command(conn: Any, loan: Loan) -> bytes:
    """Return the BEGIN that has to go ahead of the statement, if any."""
    session, effects = loan.session, loan.last
    status = session.pgconn.transaction_status
    if not conn._autocommit:
        return conn._get_tx_start_command() if status == IDLE else b""
    is_read_only = session.fence_reason or (session.is_shared and (loan.is_read_only or session.is_read_only))
    local = loan.local
    if local and local.only_lifts_limits and (effects.runs_alone or effects.is_procedure):
        local = None  # if the server has a limit of its own, that raises
    is_guarded = loan.guards and _can_commit_apart(conn, loan)
    if not (is_read_only or local or is_guarded or (effects.count > 1 and loan.must_discard_plans())):
        return b""
    if status != IDLE and (status != ACTIVE or loan.in_transaction):
        return b""
    is_control = effects.controls and not effects.begins
    if effects.count <= 1 and (is_control or not effects.count or effects.command in _NEED_TRANSACTION):
        return b""
    return b"BEGIN READ ONLY" if is_read_only else b"BEGIN"


def _can_commit_apart(conn: Any, loan: Loan) -> bool:
    """Return whether an autocommit statement would do the same in a transaction."""
    effects = loan.last
    if effects.controls or effects.runs_alone or effects.is_procedure:
        return False
    return effects.command in _DATA_COMMANDS or effects.count > 1 or conn._pipeline is not None


def start_statement(conn: Any, loan: Loan) -> Exchange[None]:
    """Send all that must precede the statement. Raise if the statement itself must not be sent."""
    pgconn, effects, pipeline = loan.session.pgconn, loan.last, conn._pipeline
    loan.is_started, loan.fresh_begin = True, b""
    is_spared = effects.unwinds or effects.finishes_prepared
    limit = None if is_spared else current_limit() and deadline.passed_for(conn)
    if loan.has_stray_cancel and not (limit or effects.unwinds):
        raise deadline.stray_cancel()
    if pipeline and type(pipeline) is not _Pipeline:
        _Pipeline.adopt(pipeline, conn)
    # A refusal has to abort the transaction that the caller takes for begun, or what follows could commit.
    if not (limit and conn._autocommit):
        if loan.settings and loan.settings.unsent:
            yield from _send_settings(conn, loan)
        if begin := begin_command(conn, loan):
            loan.in_transaction = True
            loan.is_wrapped = conn._autocommit and not pipeline  # a pipeline's next Sync would end it
            yield from send(conn, loan, loan.opening(begin))
            if pipeline:
                yield from pipeline._sync_gen()
            loan.is_wrapped = conn._autocommit
    if limit:
        yield from deadline.refuse_statement(conn, loan, limit)
    if effects.commits:
        yield from _before_commit(conn, loan, writes_first=effects.writes)
    elif (
        loan.guards
        and not is_spared
        and (effects.goes_on_after_end or (conn._autocommit and not loan.in_transaction))
    ):
        # The server will commit it unasked.
        yield from _refuse(conn, loan, (yield from outcome.lost_lock([*loan.guards], loan)))
    if effects.ends and pgconn.transaction_status == INTRANS and loan.must_discard_plans():
        yield from send(conn, loan, (DISCARD_PLANS,))
    if effects.count == 1 and (effects.commits or effects.finishes_prepared):
        loan.is_committing, loan.is_two_phase = (
            True,
            effects.prepares_transaction or effects.finishes_prepared,
        )
    may_need_preamble = loan.has_unfit_plans or effects.reads_sequence
    if may_need_preamble and pgconn.transaction_status != INERROR and (steps := loan.take_preamble()):
        yield from send(conn, loan, steps)


def begin_now(conn: Any, loan: Loan) -> Exchange[None]:
    """Begin the transaction that the next statement would."""
    yield from catch_up(conn, loan)
    loan.last = NOTHING
    yield from start_statement(conn, loan)


def send(conn: Any, loan: Loan, steps: Sequence[bytes]) -> Exchange[None]:
    """Run statements of the pool's own in one round trip, or add them to the borrower's pipeline."""
    session = loan.session
    if conn._pipeline or session.is_lost:  # psycopg raises for the latter
        for step in steps:
            yield from psycopg.Connection._exec_command(conn, step)
    elif session.is_shared and len(steps) > 1:  # some poolers refuse a SET among other statements
        yield from protocol.pipelined(session.pgconn, steps)
    else:
        yield from protocol.exchange(session.pgconn, b";".join(steps))


def _send_settings(conn: Any, loan: Loan) -> Exchange[None]:
    """Apply the loan's settings in a round trip of their own."""
    own = loan.take_settings()
    yield from send(conn, loan, own.unsent)
    if conn._pipeline:
        yield from conn._pipeline._sync_gen()
    own.unsent = ()


# psycopg's own commands.


def run_command(conn: Any, loan: Loan, command: bytes, as_psycopg_would: Exchange[Any]) -> Exchange[Any]:
    """Run a command that psycopg sends by itself, such as SAVEPOINT or FETCH."""
    if command.startswith(b"DEALLOCATE"):
        # Before 17, libpq drops a statement by SQL, under a name that only a pooler knows.
        return None if loan.session.is_shared else (yield from as_psycopg_would)
    if command.startswith(b"PREPARE TRANSACTION"):
        return (yield from commit(conn, loan, command))
    _command_begins(loan)
    own = loan.settings
    if command.startswith(b"ROLLBACK"):
        loan.unwound()
        if command == b"ROLLBACK":
            loan.nothing_pending()
            return (yield from _end_transaction(conn, loan, command))
    elif command.startswith(b"BEGIN"):
        yield from catch_up(conn, loan)
    elif command.startswith((b"FETCH", b"MOVE")):
        # A cursor's rows are made as they are fetched, and must be so under the settings of its DECLARE.
        declared = own.of_cursors.get(command.partition(b" FROM ")[2]) if own else None
        if own and declared is not None and (steps := own.change(loan, declared)):
            yield from send(conn, loan, steps)
        if limit := deadline.passed_for(conn):
            yield from deadline.refuse_statement(conn, loan, limit)
    elif command.startswith(b"CLOSE") and own:
        own.of_cursors.pop(command.removeprefix(b"CLOSE "), None)
        if loan.traces and not own.of_cursors:
            loan.traces.leftovers.discard("cursor")
    if loan.settings and loan.settings.unsent:
        yield from _send_settings(conn, loan)
    if command.startswith((b"COMMIT PREPARED", b"ROLLBACK PREPARED")):
        loan.is_committing = loan.is_two_phase = True
        loan.is_write_pending |= command.startswith(b"COMMIT")
    if not command.startswith(b"BEGIN"):
        if loan.pin:
            loan.pin.is_fresh = False  # outside a transaction, the answer lets the server go
        return (yield from as_psycopg_would)
    yield from send(conn, loan, loan.opening(command))
    if conn._num_transactions and conn._pipeline is None:
        loan.fresh_begin = command
    return None


def commit(conn: Any, loan: Loan, command: bytes) -> Exchange[PGresult | None]:
    """Send a COMMIT or PREPARE TRANSACTION, and raise where psycopg would return as if it had worked."""
    session = loan.session
    _command_begins(loan)
    loan.is_wrapped = False
    if (
        current_limit()
        or session.fence_reason
        or loan.has_stray_cancel
        or conn._pipeline
        or Scope.has_any_guards
    ):
        yield from _before_commit(conn, loan)
    status = session.pgconn.transaction_status
    if status == INTRANS and conn._pipeline is None and not session.is_open():
        session.hang_up(CloseReason.LOST, "")  # libpq may have yet to meet the end, and `broken` must be true
        raise outcome.lost(session.close_detail)
    watch = None if status == INERROR else loan.commit_watch
    if status != INERROR:
        loan.is_committing, loan.is_two_phase = True, command != b"COMMIT"
    if watch is not None:
        watch.commit_began()
    try:
        result = yield from _end_transaction(conn, loan, command)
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


def _command_begins(loan: Loan) -> None:
    loan.last, loan.fresh_begin, loan.session.statements.was_last_prepared = NOTHING, b"", False


def _end_transaction(conn: Any, loan: Loan, command: bytes) -> Exchange[PGresult | None]:
    """Send a COMMIT or a ROLLBACK. Its own answer decides, whatever error follows that."""
    steps, pgconn, results = loan.closing(command), loan.session.pgconn, list[PGresult]()
    if conn._pipeline or pgconn.transaction_status == protocol.UNKNOWN:
        yield from send(conn, loan, steps)
        return None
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


def _before_commit(conn: Any, loan: Loan, writes_first: bool = False) -> Exchange[None]:
    """Roll back and raise if it is too late to commit: for the caller's deadline, or on this server."""
    session, pipeline = loan.session, conn._pipeline
    pgconn = session.pgconn
    # In a pipeline, libpq's status is only as recent as the last Sync. And the statements ahead of the commit
    # must be done before it is sent, or a cancel that is meant for them could hit it.
    guards = outcome.guards_of(conn, loan) if Scope.has_any_guards else []
    is_unsure = current_limit() or session.fence_reason or guards or pgconn.transaction_status == INERROR
    if pipeline and is_unsure and not deadline.passed_for(conn):
        yield from pipeline._sync_gen()
        if pgconn.transaction_status == IDLE:  # in autocommit, that Sync was the commit
            return
    if limit := deadline.passed_for(conn):
        yield from deadline.refuse_commit(conn, loan, limit)
    if loan.has_stray_cancel:
        raise deadline.stray_cancel()
    yield from _refuse(conn, loan, (yield from outcome.refusal(guards, loan, writes_first)))


def _refuse(conn: Any, loan: Loan, error: psycopg.Error | None) -> Exchange[None]:
    """Roll back and raise, if there is an error."""
    if error:
        if loan.session.pgconn.transaction_status != IDLE:
            loan.session.statements.forget()
            yield from protocol.command(conn, b"ROLLBACK")
        loan.nothing_pending()
        raise error


# After a statement.


def after_statement(conn: Any, loan: Loan) -> Exchange[None]:
    """Put back the settings that a statement has undone, and end its wrap."""
    session, pipeline = loan.session, conn._pipeline
    if session.pgconn.transaction_status == ACTIVE and not pipeline:  # its rows are still to come
        return
    last, undone, loan.undone, steps = loan.last, loan.undone, {}, []
    is_idle = session.pgconn.transaction_status == IDLE and not pipeline
    for name, (value, is_local) in undone.items():
        if not (is_idle and (is_local or session.is_shared)):
            steps.append(set_sql(name, value, local=is_local or session.is_shared))
    if last.begins:  # the transaction is the borrower's now
        loan.is_wrapped = False
    if last.ends and loan.local:
        commits = last.commits and loan.is_write_pending
        _command_begins(loan)
        try:
            if pipeline:
                yield from pipeline._sync_gen()
        except psycopg.Error as error:
            commits = commits and not outcome.is_verdict(error)
            raise
        finally:
            if commits:  # after AND CHAIN, nothing else would show it
                loan.note_commit(conn)
        if session.pgconn.transaction_status == INTRANS:  # AND CHAIN has begun another
            steps = [*loan.local.sets]
    if steps:
        yield from send(conn, loan, steps)
    if not pipeline:
        yield from _end_wrap(conn, loan)


def after_failure(conn: Any, loan: Loan, error: Exception) -> None:
    """Clear up after an exchange that has raised, and raise if there is more to say than `error`."""
    session, was_wrapped, state = loan.session, loan.is_wrapped, getattr(error, "sqlstate", None)
    loan.undone = {}
    if isinstance(error, psycopg.Error):
        loan.note_failure(error)
        if session.is_lost or outcome.is_goodbye(error):
            loan.is_wrapped = False
            return
    elif session.is_lost and isinstance(error, ValueError):  # a COPY got one error more than it expects
        raise psycopg.OperationalError(session.pgconn.get_error_message()) from error
    if loan.last.begins and state != "42601":  # unless the text wasn't parsed, it is the borrower's now
        loan.is_wrapped = False
    if loan.is_wrapped and not conn._pipeline and session.pgconn.transaction_status != ACTIVE:
        conn._drive(loan, _end_wrap(conn, loan))  # if only the client failed, this commits all the same
    if session.fence_reason and (state == "25006" or (was_wrapped and state in _NOT_IN_TRANSACTION)):
        raise outcome.fenced(session.fence_reason) from error
    if state == "25006":
        loan.write_refused(conn)
    elif was_wrapped and loan.local and state in _NOT_IN_TRANSACTION:
        error.args = (
            f"{error}\nWith pooler='transaction', each statement runs in a transaction that has the "
            "`settings`. Run this one on a pool without them, or connect straight to the server.",
        )


def raise_for_loss(conn: Any, loan: Loan, error: psycopg.Error) -> None:
    """Record a loss of the connection in a wait, and raise if there is more to say than `error`."""
    session, last = loan.session, loan.last
    if not (session.is_lost or outcome.is_goodbye(error)):
        return
    reason, session.fatal_sqlstate = session.invalid_reason, session.fatal_sqlstate or error.sqlstate
    session.invalidate(CloseReason.LOST, error)
    if not session.is_lost:  # libpq has yet to meet the end, and a pipeline would hide this error
        session.hang_up(CloseReason.LOST, "")
    if loan.in_transaction or not conn._autocommit:
        is_in_flight = last.commits or last.goes_on_after_end
    else:
        is_in_flight = last is not NOTHING or conn._pipeline is not None
    if (is_in_flight or loan.is_committing) and not outcome.is_verdict(error):
        loan.in_transaction = False  # so that the end of the loan doesn't claim a rollback
        if loan.is_write_pending:
            loan.note_commit(conn)
        raise outcome.unknown(error)
    if session.close_detail == deadline.CUT_DETAIL and (limit := current_limit()):
        raise deadline.exceeded(loan, limit, f"the loan was cut: {deadline.CUT_DETAIL}") from error
    if reason in (CloseReason.CUT, CloseReason.UNRESPONSIVE):
        raise psycopg.OperationalError(f"the pool ended this loan: {session.close_detail}") from error
    if outcome.is_of_pgpool(error):
        raise psycopg.OperationalError(f"Pgpool-II has ended the connection: {error}") from error


def _end_wrap(conn: Any, loan: Loan) -> Exchange[None]:
    if not loan.is_wrapped:
        return
    loan.is_wrapped = False
    status = loan.session.pgconn.transaction_status
    if status == INTRANS:
        yield from protocol.command(conn, b"COMMIT")
    elif status == INERROR:
        with suppress(psycopg.OperationalError):  # the statement's own error says more
            yield from protocol.command(conn, b"ROLLBACK")


class _Expected(deque[Any]):
    """The answers that a pipeline waits for. A commit that fails at a Sync brings one more."""

    def popleft(self) -> Any:
        return super().popleft() if self else None


class _Pipeline(psycopg.Pipeline):
    """A pipeline whose Sync is read to its end, and in autocommit mode commits by ending any wrap."""

    _lent: Any

    @classmethod
    def adopt(cls, pipeline: Any, conn: Any) -> None:
        pipeline.__class__, pipeline._lent = cls, conn
        pipeline.result_queue = _Expected(pipeline.result_queue)

    def __enter__(self) -> Any:
        if (loan := self._lent._loan) and loan.is_wrapped:
            self.sync()
        return super().__enter__()

    def _sync_gen(self) -> Exchange[None]:
        return self._ending_wrap(super()._sync_gen())

    def _exit_gen(self) -> Exchange[None]:
        return self._ending_wrap(super()._exit_gen())

    def _ending_wrap(self, sync: Exchange[None]) -> Exchange[None]:
        conn = self._lent
        loan = conn._loan or conn._refuse()
        loan.is_unsynced = False
        try:
            yield from sync
        except psycopg.Error as error:
            if not (loan.session.is_lost or outcome.is_goodbye(error)):
                yield from self._read_to_sync(loan)
                loan.note_failure(error)
                yield from _end_wrap(conn, loan)
            raise
        yield from _end_wrap(conn, loan)

    def _read_to_sync(self, loan: Loan) -> Exchange[None]:
        """Read the rest after an error. psycopg takes that of a commit for the Sync's own answer."""
        session = loan.session
        if self.result_queue:  # older releases stop at the error, and some of this may have been prepared
            self.result_queue.clear()
            session.statements.forget()
        if session.pgconn.transaction_status == ACTIVE:
            try:
                rest = protocol.pipeline_answers(session.pgconn, [])
                yield from protocol.until(rest, Clock.now() + _SYNC_WAIT)
            except psycopg.Error as error:
                session.hang_up(CloseReason.LOST, str(error))
