"""The cursors of a lent connection. They show the loan each statement before anything is sent for it.

BEGIN and the loan's settings travel with a transaction's first statement, which saves their round trips. If
a migration has made its prepared form stale, it is run again, since nothing has happened yet.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from functools import lru_cache, wraps
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.pq.abc import PGresult

from .._runtime.deadlines import current_limit
from .._runtime.scope import Scope
from .._sql.reader import NOTHING
from . import deadline, outcome, protocol, transactions
from .connection import NO_STATEMENTS, PooledConnection
from .loan import Loan
from .protocol import COMMAND_OK, FATAL_ERROR, IDLE, Exchange
from .reset import DROP_TEMP
from .statements import PREPARED, UNPREPARED, is_stale
from .tracers import unwrap

_SOME_ROWS = (pq.ExecStatus.SINGLE_TUPLE, pq.ExecStatus.TUPLES_CHUNK)
_QUERIES = ("select", "insert", "update", "delete", "with")
_DATE_TYPES = [psycopg.postgres.types[name].oid for name in ("date", "timestamp", "timestamptz", "interval")]

if TYPE_CHECKING:
    _CursorMixin = psycopg.Cursor[Any]
else:
    _CursorMixin = object  # so that it adds nothing to a layout, and a cursor can change its class


class PooledCursor(_CursorMixin):
    """Comes first among the bases of a cursor's class. It leaves `execute` to psycopg and to tracers."""

    __slots__ = ()
    _lent: PooledConnection = psycopg.Cursor.connection  # type: ignore[assignment]

    def executemany(self, query: Any, params_seq: Iterable[Any], **options: Any) -> None:
        conn = self._lent
        loan = conn._loan or conn._refuse()
        super().executemany(
            query, _in_time(conn, loan, params_seq) if current_limit() else params_seq, **options
        )
        if not (conn._autocommit or loan.in_transaction):  # there were no rows, and psycopg would have begun
            with conn.lock:
                conn.wait(transactions.begin_now(conn, loan))

    def _convert_query(self, query: Any, params: Any = None) -> Any:
        conn = self._lent
        loan = conn._loan
        if loan is None or threading.get_ident() not in loan.session.waiting_threads:
            return super()._convert_query(query, params)  # an older psycopg's mogrify(), which sends nothing
        if loan.settings:  # an earlier statement's loaders may be for other formats
            self._tx = Transformer(self)
        try:
            converted = super()._convert_query(query, params)
            loan.admit(converted, query)
            if Scope.has_any_guards and loan.last.writes:
                loan.guards = outcome.guards_of(conn, loan)
        except Exception:
            # psycopg would have begun the transaction by now, so a transaction() block that follows is in it.
            if not conn._autocommit and loan.session.pgconn.transaction_status == IDLE:
                loan.last = NOTHING
                conn._drive(loan, transactions.start_statement(conn, loan))
            raise
        if not (loan.local and loan.local.changes_dates):
            return converted
        # psycopg must hear of the new formats first. A loader reads them when it is made, and the rows may be
        # loaded after the commit.
        conn._drive(loan, transactions.start_statement(conn, loan))
        self._tx = Transformer(self)
        for oid in _DATE_TYPES:
            for format in pq.Format:
                self._tx.get_loader(oid, format)
        return super()._convert_query(query, params)

    def _maybe_prepare_gen(
        self, pgq: Any, *, prepare: bool | None = None, binary: bool | None = None
    ) -> Exchange[None]:
        """Run the statement of `execute`, or one row of `executemany`."""
        conn = self._lent
        loan = conn._loan or conn._refuse()
        session, effects, run = loan.session, loan.last, super()._maybe_prepare_gen
        if effects.controls:  # preparing takes a round trip of its own, which a deadline would have to refuse
            prepare = False
        if conn._pipeline:
            if not loan.is_started:
                yield from transactions.start_statement(conn, loan)
            elif effects.changes:  # executemany() converts it once, and then gives it new parameters
                loan.admit(pgq)
                loan.is_started = True
            loan.is_unsynced = True
            yield from run(pgq, prepare=prepare, binary=binary)
            return
        is_idle = session.pgconn.transaction_status == IDLE
        begin = transactions.begin_command(conn, loan) if is_idle else loan.fresh_begin
        can_repeat, loan.fresh_begin = is_idle or (begin and not loan.is_exposed), b""
        try:
            if is_idle and (loan.is_alone or _can_travel(loan, pgq, begin)):
                yield from self._in_one_trip(loan, pgq, begin, prepare, binary)
                return
            if not loan.is_started:
                yield from transactions.start_statement(conn, loan)
            yield from run(pgq, prepare=prepare, binary=binary)
        except psycopg.Error as error:
            if not (can_repeat and session.statements.was_last_prepared and is_stale(error)):
                raise
            loan.note_failure(error)
        else:
            return
        if (
            session.pgconn.transaction_status != IDLE
        ):  # in one message, so that a pooler keeps it on this server
            yield from transactions.send(conn, loan, (b"ROLLBACK", *loan.opening(begin)))
            yield from transactions.catch_up(conn, loan)
        yield from transactions.start_statement(conn, loan)
        yield from run(pgq, prepare=False, binary=binary)

    def _in_one_trip(
        self, loan: Loan, query: Any, begin: bytes, prepare: bool | None, binary: bool | None
    ) -> Exchange[None]:
        """Send the settings, BEGIN and the statement under one Sync, so that a failure skips what follows."""
        conn, session, settings = self._lent, loan.session, loan.settings
        pgconn, statements, resets = session.pgconn, session.statements, loan.resets_along
        # These are the cases in which something has to be decided between the BEGIN and the statement.
        is_guarded = loan.guards and conn._autocommit
        is_late = current_limit() and deadline.passed_for(conn)
        if session.fence_reason or session.invalid_reason or is_late or is_guarded:
            yield from transactions.start_statement(conn, loan)
            begin, resets = b"", False
        loan.is_started = True
        before = [*settings.unsent] if settings else []
        if begin:
            before += loan.opening(begin) if loan.local else (begin,)
        if loan.has_unfit_plans or loan.last.reads_sequence:
            before += loan.take_preamble()
        after = loan.closing(b"COMMIT") if begin and conn._autocommit else ()
        if after:
            loan.is_wrapped = True
        elif begin:
            loan.in_transaction = True
        prepared, name = self._get_prepared(query, prepare)
        is_new = prepared is not PREPARED and prepared is not UNPREPARED
        # Statements that await DEALLOCATE are left to the ordinary reset, which sends that too.
        # So is a call of the application's own code, since only its answer shows what it has changed.
        resets = resets and not (
            statements.has_orphans or (is_new and statements.is_full) or loan.last.is_opaque
        )

        results: list[PGresult] = []
        refusal = None
        pgconn.enter_pipeline_mode()
        for step in before:
            pgconn.send_query_params(step, None)
        try:
            if prepared is UNPREPARED:
                super()._execute_send(query, force_extended=True, binary=binary)
            else:
                if is_new:
                    pgconn.send_prepare(name, query.query, param_types=query.types)
                self._send_query_prepared(name, query, binary=binary)
        except psycopg.Error as error:  # it can be refused, as for too many parameters
            refusal, after, resets = error, (), False
        for step in after:
            pgconn.send_query_params(step, None)
        # The statement has a Sync of its own. Under a shared one, a failing reset would roll it back.
        pgconn.pipeline_sync()
        if resets:
            for step in (*session.reset.after(loan), DROP_TEMP):
                pgconn.send_query_params(step, None)
            pgconn.pipeline_sync()

        yield from protocol.pipeline_answers(pgconn, results)
        if settings and 0 < (steps := len(settings.unsent)) <= len(results):
            settings.unsent = () if results[steps - 1].status == COMMAND_OK else settings.unsent
        own = len(before) + is_new
        commit = own + 1 + after.index(b"COMMIT") if after else len(results)
        if commit < len(results) and results[commit].status == COMMAND_OK:
            loan.is_wrapped = False
            del results[own + 1 :]  # it is committed, whatever follows
        # An error may follow the rows: a deferred constraint is checked at the Sync.
        failure = protocol.first_error(pgconn, results) or refusal
        if resets and failure and name and is_stale(failure):  # it will be run again
            yield from protocol.pipeline_answers(pgconn, [])
            resets = False
            if settings:  # the reset has undone them
                settings.unsent = settings.steps
        if resets:
            session.leave_pending()
            conn._prepared = NO_STATEMENTS  # or psycopg might drop a statement now
        else:
            pgconn.exit_pipeline_mode()
            protocol.deliver_notifications(pgconn)
        key = statements.maybe_add_to_cache(query, prepared, name)
        if failure:
            if is_new:  # nobody knows whether the server has prepared it
                statements.forget()
            elif key is not None:
                statements.validate(key, prepared, name, [])  # which takes it out again
            try:
                raise failure
            finally:
                del failure, refusal  # its traceback holds this frame
        results = results[own : own + 1]
        if loan.is_alone and results[0].command_status in (b"BEGIN", b"START TRANSACTION"):
            raise psycopg.ProgrammingError("query() commits by itself: for a transaction, use connection()")
        if prepared is not PREPARED or results[0].status == COMMAND_OK:
            statements.validate(key, prepared, name, results)
            if resets and statements.has_orphans:  # it is too late for the reset to drop them
                statements.forget()
        self._set_results(results)

    def _execute_send(self, query: Any, **options: Any) -> None:
        conn = self._lent
        loan = conn._loan or conn._refuse()
        if not loan.is_started:  # it is a stream, a COPY or a server-side cursor
            conn._drive(loan, transactions.start_statement(conn, loan))
        super()._execute_send(query, **options)

    def _stream_fetchone_gen(self, first: bool) -> Exchange[PGresult | None]:
        """Read a stream's next rows. psycopg would drop an error that follows the last: its commit's."""
        loan = self._lent._loan or self._lent._refuse()
        pgconn, loan.has_streamed = loan.session.pgconn, True
        while pgconn.is_busy():
            if (yield protocol.READABLE):
                pgconn.consume_input()
        if (result := pgconn.get_result()) is None:
            return None
        if result.status in _SOME_ROWS and first:
            self._set_results([result])
        elif result.status in _SOME_ROWS:
            self.pgresult = result
            self._tx.set_pgresult(result, set_loaders=False)
        else:
            super()._check_results([result])
            yield from protocol.answers(pgconn, rest := list[PGresult]())
            protocol.deliver_notifications(pgconn)
            protocol.raise_first_error(pgconn, rest)
            if result.status != protocol.TUPLES_OK:
                raise psycopg.ProgrammingError("the statement in stream() returns no rows: use execute()")
            return None
        return result  # type: ignore[no-any-return]

    def _check_results(self, results: list[PGresult]) -> None:
        """Drop a cancel's error that came after the commit, as it can when the server logs a slow query."""
        if (
            len(results) > 1
            and (loan := self._lent._loan)
            and results[-1].status == FATAL_ERROR
            and results[-1].error_field(pq.DiagnosticField.SQLSTATE) == b"57014"
            and len(results) == loan.last.count + 1
            and loan.session.pgconn.transaction_status == IDLE
        ):
            results.pop()
        super()._check_results(results)


def _can_travel(loan: Loan, query: Any, begin: bytes) -> bool:
    """Return whether a statement can share a pipeline with what must go ahead of it."""
    effects = loan.last
    if not (begin or (loan.settings and loan.settings.unsent)) or effects.count != 1 or effects.controls:
        return False
    if query.params:
        return effects.command != "copy"
    # Other SQL is left to the simple protocol, where it may do what a pipeline doesn't allow.
    is_plain = effects.command in _QUERIES or (loan.session.is_shared and effects.command != "copy")
    return is_plain and b"$" not in query.query


def _in_time(conn: PooledConnection, loan: Loan, params_seq: Iterable[Any]) -> Iterator[Any]:
    """Stop `executemany` at the deadline. A cancel would fall between its short statements."""
    for params in params_seq:
        if deadline.passed_for(conn):
            break
        yield params
    if limit := deadline.passed_for(conn):
        if not (conn._autocommit or loan.in_transaction):  # this begins the transaction, and refuses
            conn._drive(loan, transactions.start_statement(conn, loan))
        conn._drive(
            loan,
            deadline.refuse_statement(conn, loan, limit, "executemany() was stopped, and the rest not sent"),
        )


def _close_server_cursor(cursor: Any) -> None:
    # Older releases of psycopg would ask the server, also on a connection that has been returned.
    psycopg.Cursor.close(cursor) if cursor._lent.closed else super(PooledCursor, cursor).close()


@lru_cache(maxsize=256)  # OpenTelemetry makes a class for each connection
def _pooled(base: Any) -> Any:
    if issubclass(base, PooledCursor):
        return base
    members: dict[str, Any] = {"__slots__": (), "__module__": base.__module__}
    if issubclass(base, psycopg.ServerCursor):
        members["close"] = _close_server_cursor
    return type(base)(base.__name__, (PooledCursor, base), members)


# ddtrace puts a proxy in place of `psycopg.Cursor`, and an assignment to that would not reach the class.
_Cursor: Any = unwrap(psycopg.Cursor)
_plain_init = _Cursor.__init__


@wraps(_plain_init)
def _init(self: Any, connection: Any, **options: Any) -> None:
    # Every cursor comes here with its connection, whatever its own class takes and whoever makes it.
    if isinstance(connection, PooledConnection) and not isinstance(self, PooledCursor):
        self.__class__ = _pooled(self.__class__)
    _plain_init(self, connection, **options)


@wraps(_plain_init, assigned=())  # for `inspect.signature`
def _new(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Give the usual cursor its class at once. With no GIL, a later change of class stops every thread."""
    if args and isinstance(args[0], PooledConnection):
        cls = _pooled(cls)
    new = super(_Cursor, cls).__new__  # a later base of a subclass may have one
    return new(cls) if new is object.__new__ else new(cls, *args, **kwargs)


_Cursor.__new__, _Cursor.__init__ = staticmethod(_new), _init
