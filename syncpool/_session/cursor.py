"""The cursors of a lent connection. They show the pool each statement before anything is sent for it.

BEGIN and the loan's `settings` travel with a transaction's first statement, which saves their round trips. If
a migration has made its prepared form stale, it is run again, since nothing has happened yet.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

import psycopg
from psycopg import generators, pq
from psycopg._preparing import Prepare
from psycopg.abc import PQGen
from psycopg.pq.abc import PGresult

from .._runtime.deadlines import current_limit
from .._sql.reader import NOTHING, Effects
from . import deadline, libpq, protocol, transactions
from .driver_session import DriverSession
from .protocol import COMMAND_OK, FATAL_ERROR, IDLE
from .statements import Statements, is_stale

#: An attribute that only the classes from `pooled_cursor` have.
IS_POOLED = "_is_pooled_cursor"

_PREPARED, _UNPREPARED = Prepare.YES, Prepare.NO  # enum members are slow to look up
_SOME_ROWS = (pq.ExecStatus.SINGLE_TUPLE, pq.ExecStatus.TUPLES_CHUNK)
_QUERIES = ("select", "insert", "update", "delete", "with")
_DATE_TYPES = [psycopg.postgres.types[name].oid for name in ("date", "timestamp", "timestamptz", "interval")]


def pooled_cursor(factory: Any) -> Any:
    """Return a subclass of a cursor class that runs statements in this way. A function is left as it is."""
    is_plain = isinstance(factory, type) and issubclass(factory, psycopg.Cursor)
    return _subclass(factory) if is_plain and not hasattr(factory, IS_POOLED) else factory


@lru_cache(maxsize=256)  # OpenTelemetry makes a class for each connection
def _subclass(base: Any) -> Any:
    def _convert_query(cursor: Any, query: Any, params: Any = None) -> Any:
        converted = base._convert_query(cursor, query, params)
        if isinstance(statements := cursor._conn._prepared, Statements):
            statements.admit(converted, query)
        session = getattr(cursor._conn, "_session", None)
        if session is not None and session.local and session.local.changes_dates:
            # A loader reads the format when it is made, and the rows may be loaded after the commit.
            for oid in _DATE_TYPES:
                for format in pq.Format:
                    cursor._tx.get_loader(oid, format)
        return converted

    def _get_prepared(cursor: Any, query: Any, prepare: bool | None = None) -> Any:
        conn = cursor._conn
        if (
            conn._pipeline
            and isinstance(statements := conn._prepared, Statements)
            and statements.last.changes
        ):
            statements.admit(query)  # executemany() converts it once, and then gives it new parameters
        return base._get_prepared(cursor, query, prepare)

    def _check_results(cursor: Any, results: list[PGresult]) -> None:
        if len(results) > 1 and (session := getattr(cursor._conn, "_session", None)) is not None:
            _drop_late_cancel(session, results)
        base._check_results(cursor, results)

    def _stream_send_gen(cursor: Any, query: Any, params: Any = None, **options: Any) -> PQGen[None]:
        return _start_rows(cursor, query, params, base._stream_send_gen(cursor, query, params, **options))

    def _start_copy_gen(cursor: Any, statement: Any, params: Any = None) -> PQGen[None]:
        return _start_rows(cursor, statement, params, base._start_copy_gen(cursor, statement, params))

    def _executemany_gen_pipeline(cursor: Any, query: Any, params_seq: Any, returning: bool) -> PQGen[None]:
        return _in_time(
            cursor, params_seq, lambda rows: base._executemany_gen_pipeline(cursor, query, rows, returning)
        )

    methods = [_convert_query, _get_prepared, _check_results, _stream_send_gen, _start_copy_gen]
    members = {
        method.__name__: method for method in (*methods, _executemany_gen_pipeline, _stream_fetchone_gen)
    }
    if base._execute_gen is psycopg.Cursor._execute_gen:
        members["_execute_gen"] = _execute_gen
    return type(base)(
        base.__name__, (base,), {**members, IS_POOLED: True, "__slots__": (), "__module__": base.__module__}
    )


def _execute_gen(
    cursor: Any,
    query: Any,
    params: Any = None,
    *,
    prepare: bool | None = None,
    binary: bool | None = None,
    is_alone: bool = False,
    resets: bool = False,
) -> PQGen[None]:
    """Run a statement. One that `is_alone` is that of `query()`, and with `resets` the reset goes along."""
    conn = cursor._conn
    session: DriverSession | None = getattr(conn, "_session", None)
    if session is None:
        yield from psycopg.Cursor._execute_gen(cursor, query, params, prepare=prepare, binary=binary)
        return
    pgconn, statements, pipeline = session.pgconn, session.statements, conn._pipeline
    is_idle = is_first = pgconn.transaction_status == IDLE and not pipeline
    if not (is_idle or pipeline) and conn._last_begin:
        is_first = pgconn.error_message == conn._last_begin[1] != b""
    converted = yield from _convert(cursor, session, query, params)
    effects = statements.last
    if effects.controls:  # preparing takes a round trip of its own, which a deadline would have to refuse
        prepare = False
    begin = transactions.begin_command(conn, session, effects) if is_idle else b""
    try:
        if is_idle and (is_alone or _can_travel(cursor, session, converted, effects, begin)):
            yield from _in_one_trip(cursor, session, converted, begin, prepare, binary, is_alone, resets)
        else:
            yield from transactions.start_statement(conn, session, effects)
            yield from cursor._maybe_prepare_gen(converted, prepare=prepare, binary=binary)
    except psycopg.Error as error:
        if not (is_first and statements.note_if_stale(error)):
            raise
        if pgconn.transaction_status != IDLE:  # in one message, so that a pooler keeps it on this server
            begin = begin or conn._last_begin[0]
            yield from transactions.send(conn, session, (b"ROLLBACK", *session.opening(begin)))
            yield from transactions.follow_scope(conn, session)
        yield from transactions.start_statement(conn, session, effects)
        yield from cursor._maybe_prepare_gen(converted, prepare=False, binary=binary)
    if pipeline:
        yield from pipeline._communicate_gen()
    if statements._to_flush and not is_alone:
        yield from statements.maintain_gen(conn)


def run_alone(cursor: Any, query: Any, params: Any, *, resets: bool = False, **options: Any) -> PQGen[None]:
    """Run one statement by itself, in one round trip. With `resets`, the session's reset goes along."""
    return _execute_gen(cursor, query, params, is_alone=True, resets=resets, **options)


def _convert(cursor: Any, session: DriverSession, query: Any, params: Any) -> PQGen[Any]:
    """Make a cursor ready for a statement, and return that as it will be sent. As a rule this does no I/O."""
    conn = cursor._conn
    yield from transactions.follow_scope(conn, session)
    yield from _deferring_start(conn, cursor._start_query(query))
    if session.local and session.local.changes_dates:  # psycopg must hear of them first
        if not conn._autocommit:
            yield from transactions.start_statement(conn, session, NOTHING)
        else:  # whether to wrap it depends on its text
            cursor._convert_query(query, params)
            yield from transactions.start_statement(conn, session, session.statements.last)
            yield from _deferring_start(conn, cursor._start_query(query))
    try:
        return cursor._convert_query(query, params)
    except Exception:
        # psycopg would have begun the transaction by now, so a transaction() block that follows is inside it.
        if not conn._autocommit and session.pgconn.transaction_status == IDLE:
            yield from transactions.start_statement(conn, session, NOTHING)
        raise


def _deferring_start(conn: Any, gen: PQGen[None]) -> PQGen[None]:
    """Run a step of psycopg's, without the BEGIN that it would send."""
    conn._is_start_deferred = True  # the connection's lock is held
    try:
        yield from gen
    finally:
        conn._is_start_deferred = False


def _can_travel(cursor: Any, session: DriverSession, query: Any, effects: Effects, begin: bytes) -> bool:
    """Return whether a statement can share a pipeline with what must go ahead of it, and gains by that."""
    if not (begin or session.unsent_settings) or effects.count != 1 or effects.controls:
        return False
    if effects.command == "copy" or (b"$" in query.query and not query.params):
        return False
    # Some proxies deal badly with pipelines, so other SQL with no parameters is left to the simple protocol.
    gains = isinstance(cursor, psycopg.ClientCursor) or session.is_following
    return bool(query.params or (gains and effects.command in _QUERIES) or session.is_shared)


def _in_one_trip(
    cursor: Any,
    session: DriverSession,
    query: Any,
    begin: bytes,
    prepare: bool | None,
    binary: bool | None,
    is_alone: bool,
    resets: bool,
) -> PQGen[None]:
    """Send the settings, BEGIN and the statement under one Sync, so that a failure skips what follows it."""
    conn, pgconn, statements = cursor._conn, session.pgconn, session.statements
    effects = statements.last
    # These are the cases in which something has to be decided between the BEGIN and the statement.
    if (
        session.fence_reason
        or session.invalid_reason
        or pgconn.transaction_status != IDLE
        or (current_limit() and conn._passed_limit())
    ):
        yield from transactions.start_statement(conn, session, effects)
        begin, resets = b"", False
    before = [*session.unsent_settings, *(session.opening(begin) if begin else ())]
    before += statements.take_preamble(effects)
    after = session.closing(b"COMMIT") if begin and conn._autocommit else ()
    if after:
        session.activity.wrap_began()
    elif begin:
        session.activity.transaction_began()
    prepared, name = cursor._get_prepared(query, prepare)
    # Statements that await DEALLOCATE are left to the ordinary reset, which sends that too.
    # So is a call of the application's own code, since only its answer shows what it has changed.
    resets = resets and not (statements.needs_cleanup() or effects.is_opaque)

    results: list[PGresult] = []
    refusal = None
    pgconn.enter_pipeline_mode()
    for step in before:
        pgconn.send_query_params(step, None)
    try:
        if prepared is _UNPREPARED:
            cursor._execute_send(query, force_extended=True, binary=binary)
        else:
            if prepared is not _PREPARED:
                cursor._send_prepare(name, query)
            cursor._send_query_prepared(name, query, binary=binary)
    except psycopg.OperationalError as error:  # libpq can refuse a statement, as for too many parameters
        refusal, after, resets = error, (), False
    for step in after:
        pgconn.send_query_params(step, None)
    # The statement has a Sync of its own. Under a shared one, a failing reset would roll it back.
    libpq.sync(pgconn)
    if resets:
        for step in session.take_reset_steps():
            pgconn.send_query_params(step, None)
        libpq.sync(pgconn)

    yield from protocol.pipeline_answers(pgconn, results)
    if session.unsent_settings:
        session.settings_answered(results)
    own = len(before) + (prepared is not _PREPARED and prepared is not _UNPREPARED)
    commit = own + 1 + after.index(b"COMMIT") if after else len(results)
    if commit < len(results) and results[commit].status == COMMAND_OK:
        session.activity.wrap_ended()
        del results[own + 1 :]  # it is committed, whatever follows
    # An error may follow the rows: a deferred constraint is checked at the Sync.
    failure = protocol.first_error(pgconn, results) or refusal
    if resets and failure and name and is_stale(failure):  # it will be run again
        yield from protocol.pipeline_answers(pgconn, [])
        session.apply_with(session.loan_settings)  # the reset has undone them
        resets = False
    if resets:
        session.pipeline_left_pending()
    else:
        pgconn.exit_pipeline_mode()
        protocol.deliver_notifications(pgconn)
    if failure:
        if own > len(before):
            statements.prepared_in_vain()
        try:
            raise failure
        finally:
            del failure, refusal  # its traceback holds this frame
    results = results[own : own + 1]
    if is_alone and results[0].command_status in (b"BEGIN", b"START TRANSACTION"):
        raise psycopg.ProgrammingError("query() commits by itself: for a transaction, use connection()")
    statements.validate(statements.maybe_add_to_cache(query, prepared, name), prepared, name, results)
    cursor._set_results(results)


def _drop_late_cancel(session: DriverSession, results: list[PGresult]) -> None:
    """Drop a cancel's error that came after the commit, as it can when the server logs a slow statement."""
    error = results[-1]
    if (
        error.status == FATAL_ERROR
        and error.error_field(pq.DiagnosticField.SQLSTATE) == b"57014"
        and len(results) == session.statements.last.count + 1
        and session.pgconn.transaction_status == IDLE
    ):
        results.pop()


def _start_rows(cursor: Any, query: Any, params: Any, send: PQGen[None]) -> PQGen[None]:
    """Begin a stream() or a COPY, which psycopg's `send` then sends."""
    conn = cursor._conn
    if (session := getattr(conn, "_session", None)) is None or conn._pipeline:
        yield from send
        return
    yield from _convert(cursor, session, query, params)
    yield from transactions.start_statement(conn, session, session.statements.last)
    yield from _deferring_start(conn, send)


def _stream_fetchone_gen(cursor: Any, first: bool) -> PQGen[PGresult | None]:
    """Read a stream's next rows. psycopg would drop an error that follows the last, such as its commit's."""
    pgconn = cursor._pgconn
    result: PGresult | None = yield from generators.fetch(pgconn)
    if result is None:
        return None
    if result.status in _SOME_ROWS:
        cursor.pgresult = result
        cursor._tx.set_pgresult(result, set_loaders=first)
        cursor._make_row = cursor._make_row_maker() if first else cursor._make_row
        return result
    if result.status not in (protocol.TUPLES_OK, COMMAND_OK):
        cursor._raise_for_result(result)
    rest: list[PGresult] = []
    yield from protocol.answers(pgconn, rest)
    protocol.deliver_notifications(pgconn)
    protocol.raise_first_error(pgconn, rest)
    if result.status == COMMAND_OK:
        raise psycopg.ProgrammingError("the statement in stream() returns no rows: use execute()")
    return None


def _in_time(cursor: Any, params_seq: Iterable[Any], run: Callable[[Any], PQGen[None]]) -> PQGen[None]:
    """Run `executemany`, and stop it at the deadline. A cancel would fall between its short statements."""
    conn, limit = cursor._conn, None

    def in_time() -> Iterator[Any]:
        nonlocal limit
        for params in params_seq:
            if limit := conn._passed_limit():
                return
            yield params
        limit = conn._passed_limit()

    yield from run(in_time() if current_limit() and getattr(conn, "_session", None) else params_seq)
    if limit:
        yield from deadline.refuse_statement(conn, conn._session, limit, "executemany() was stopped")
