"""The connection object that a borrower gets.

Each loan has a new one, over a copy of the pooled connection's attributes, so what a borrower changes on it
dies with it. All of psycopg's I/O (cursors, COPY, pipelines, transactions) goes through `Connection.wait`,
which makes that the one place to stop a connection that has been returned.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import psycopg
from psycopg import pq
from psycopg._cursor_base import BaseCursor
from psycopg.abc import PQGen
from psycopg.adapt import AdaptersMap
from psycopg.pq.abc import PGresult
from psycopg.sql import Composable

from .._runtime import sockets
from .._runtime.deadlines import Limit, current_limit
from .._runtime.scope import Scope
from .._sql import reader
from ..errors import CommitOutcomeUnknown, ConnectionClosed, DeadlineExceeded
from ..events import CloseReason
from . import deadline, following, outcome, protocol, template, transactions
from .cursor import IS_POOLED, pooled_cursor
from .driver_session import DriverSession, LoanRecord
from .private_names import closed_pgconn
from .protocol import IDLE, NEVER, UNKNOWN
from .statements import Statements

_Value = TypeVar("_Value")

_NO_CONNECTION = closed_pgconn()
#: Takes the changes that are made to a returned connection's `prepare_threshold`.
NO_STATEMENTS = Statements(_NO_CONNECTION)

#: How to make each of `template.COPIES`.
_COPIERS: dict[str, Callable[[PooledConnection], object]] = {
    "_notice_handlers": lambda conn: [*conn._configured_handlers[0]],
    "_notify_handlers": lambda conn: [*conn._configured_handlers[1]],
    "_notifies_backlog": lambda conn: deque(),
}
_NEW_CURSOR = BaseCursor.__init__.__code__
# Waits that can't commit anything, even in autocommit mode, unless they make a pipeline sync.
_HARMLESS_WAITS = ("notifies", "exchange", "_enter_gen", "_rollback_gen", "send_settings")
#: Waits for a plain answer, which anyone can read to its end.
_PLAIN_WAITS = ("_execute_gen", "_commit_gen", "_rollback_gen", "_enter_gen", "_exit_gen", "exchange")
_OK = int(pq.ConnStatus.OK)
#: What the server says of a statement that can't run in a transaction, or that tries to end one.
_NOT_IN_TRANSACTION = ("25001", "2D000")


class _Link:
    """Stands in for one of `template.LINKS` until it is read. A loan that reads none needs no cleaning."""

    def __init__(self, attribute: str) -> None:
        self._attribute = attribute

    def __get__(self, conn: PooledConnection | None, owner: type) -> Any:
        if conn is None:
            return self
        attributes = conn.__dict__
        fill = attributes.setdefault  # two threads that share the connection must end up with one lock
        if (session := conn._session) is not None:
            session.mark_used()
        # Read again: a return that missed the mark had already disarmed the connection.
        if session is None or conn._session is None:
            fill("pgconn", _NO_CONNECTION)
            fill("_prepared", NO_STATEMENTS)
        else:
            fill("_prepared", session.statements)
            if not session.unsent_settings:
                fill("pgconn", session.pgconn)
            elif self._attribute == "pgconn":
                conn._before_raw_use(session, module=sys._getframe(1).f_globals.get("__name__", ""))
                return session.pgconn
        fill("lock", threading.Lock())
        return attributes[self._attribute]


class _Copy:
    """Stands in for one of `template.COPIES` until it is read."""

    def __init__(self, attribute: str) -> None:
        self._attribute, self._copy_for = attribute, _COPIERS[attribute]

    def __get__(self, conn: PooledConnection | None, owner: type) -> Any:
        if conn is None:
            return self
        return conn.__dict__.setdefault(self._attribute, self._copy_for(conn))


class PooledConnection(psycopg.Connection[Any]):
    # `pooled_class` makes slots of these three.
    #: None once the loan has ended.
    _session: DriverSession | None
    #: The pool's record of the loan. Whoever deletes it is the one who ends the loan.
    _checkout: LoanRecord
    _pool: Any
    #: The scope in which it was borrowed, one more that hears of its commits, and the settings back then.
    _scope: Scope | None = None
    _also_told: Scope | None = None
    _first_settings: Mapping[str, str] = MappingProxyType({})
    #: Settings that the scope's prevail over, and whether the scope is left out just now.
    _defaults: Mapping[str, str] = MappingProxyType({})
    _is_apart = False
    #: Set inside `run()`.
    _commit_watch: outcome.CommitWatch | None = None
    #: The last BEGIN that was sent by itself, and any `protocol.bookmark` that was taken after it.
    _last_begin: tuple[bytes, bytes] | None = None
    #: Set while a cursor sees to `transactions.start_statement` by itself.
    _is_start_deferred = False
    _is_read_only_loan = False
    _was_closed = False
    #: What became of the session, if the loan did not end in a plain return.
    _fate: Literal["closed", "lost"] | None = None
    _configured_handlers: tuple[tuple[Any, ...], tuple[Any, ...]] = ((), ())

    if not TYPE_CHECKING:
        # This object owns nothing. A finalizer written in Python would cost time, and could swallow a Ctrl-C.
        __del__ = tuple

    def __repr__(self) -> str:
        return f"<{type(self).__name__} [returned]>" if self._live_session() is None else super().__repr__()

    @property
    def closed(self) -> bool:
        session = self._live_session()
        return session is None or session.is_lost

    @property
    def broken(self) -> bool:
        session = self._live_session()
        return self._fate == "lost" if session is None else session.is_lost

    @property
    def info(self) -> psycopg.ConnectionInfo:
        # `pgconn` stays in place after the return, because loading rows that were already fetched reads
        # the encoding and time zone from it.
        return psycopg.ConnectionInfo(_NO_CONNECTION if self._live_session() is None else self.pgconn)

    @property
    def adapters(self) -> AdaptersMap:
        own: AdaptersMap | None = self.__dict__.get("adapters")
        if (caller := sys._getframe(1)).f_code is not _NEW_CURSOR:
            return own or self.__dict__.setdefault("adapters", AdaptersMap(self._adapters))
        # A new cursor reads this to make its own copy, so the loan needs none for that. This is also the only
        # place where a cursor that is made by hand, as in `ClientCursor(conn)`, can be made one of ours.
        if not hasattr(cursor := caller.f_locals["self"], IS_POOLED):
            cursor.__class__ = pooled_cursor(type(cursor))
        return own or cast(AdaptersMap, self._adapters)

    def fileno(self) -> int:
        self._check_connection_ok()
        return self.pgconn.socket

    def close(self) -> None:
        """End the loan, and unless `close_returns` is set, the connection too."""
        if self._pool is None or self._live_session() is None:
            _close(self)
            return
        fate: Literal["closed", "lost"] = "lost" if self.broken else "closed"
        try:
            super().close()  # an override in `connection_class` may call putconn(), or end in `Closer`
        finally:
            _close(self)
            self._was_closed, self._fate = True, fate

    def wait(self, gen: PQGen[_Value], *args: Any, **kwargs: Any) -> _Value:
        """Run one exchange with the server, unless the loan has ended, and record what it did."""
        session = self._session
        if session is None or not session.process.is_current_process():
            if _is_moot(gen):
                return None  # type: ignore[return-value]
            raise self._refusal()
        pgconn, activity = session.pgconn, session.activity
        activity.wait_began()
        # Either a return sees this thread, and frees nothing, or this sees the return.
        if self._session is None:
            activity.wait_refused()
            raise self._refusal()
        status_before = pgconn.transaction_status
        statements, name = session.statements, getattr(gen, "__name__", "")
        is_refused = False
        try:
            if name == "_stream_fetchone_gen":
                activity.stream_began()
            try:
                value = self._drive(session, gen, *args, **kwargs)
            except Exception as error:
                self._after_failure(session, error)
                raise
            if activity.is_wrapped or statements.undone or (session.local and statements.last.ends):
                self._drive(session, transactions.after_statement(self, session))
            if activity.is_unreplicated and activity.take_unreplicated():
                raise outcome.unreplicated()
            if (
                session.fence_reason
                and statements.is_write_pending
                and deadline.has_ended(self, pgconn, name)
            ):
                raise outcome.on_old_primary(session.fence_reason)
            return value
        except psycopg.Error as error:
            is_refused = not following.may_have_committed(statements, error)
            if isinstance(error, protocol.NoAnswer) and (self._pipeline or name not in _PLAIN_WAITS):
                activity.timed_out_mid_protocol()
            if status_before != UNKNOWN and not isinstance(error, (DeadlineExceeded, CommitOutcomeUnknown)):
                self._raise_for_loss(session, error, name)
            raise
        except BaseException as error:
            if not isinstance(error, Exception):
                session.invalidate(CloseReason.INTERRUPTED)
                may_be_wrapped = (
                    activity.is_wrapped or status_before == IDLE or name == "_stream_fetchone_gen"
                )
                if (session.is_shared or session.fence_reason) and self._autocommit and may_be_wrapped:
                    # The borrower, who may go on, knows nothing of a transaction that the pool has begun.
                    session.hang_up(CloseReason.INTERRUPTED, "a statement was interrupted")
            activity.wait_interrupted(pgconn.transaction_status)
            raise
        finally:
            status, pipeline = pgconn.transaction_status, self._pipeline
            activity.wait_ended(status, pipeline is not None and bool(pipeline.result_queue))
            if statements.is_write_pending:
                has_ended = deadline.has_ended(self, pgconn, name)
                if not is_refused and (has_ended or statements.last.commits or status == UNKNOWN):
                    following.note_commit(self, session)
                if has_ended:
                    statements.transaction_ended()
            if statements.traces and status == IDLE:
                statements.traces.transaction_ended()
            if self._commit_watch is not None:
                self._commit_watch.wait_ended(statements.last, status, self.autocommit)

    def _drive(self, session: DriverSession, gen: PQGen[_Value], *args: Any, **kwargs: Any) -> _Value:
        """Run an exchange, under whichever time limit applies."""
        if session.activity.deadline != NEVER:
            gen = protocol.until(gen, session.activity.deadline)
        elif (limit := current_limit()) is not None:
            gen = deadline.bounded(self, gen, session, limit)
            args, kwargs["interval"] = args[1:], protocol.TICK
        if not sockets.SHUTDOWN_WAKES:
            gen = sockets.noticing_shutdown(gen, session.pgconn)
        return super().wait(gen, *args, **kwargs)

    def _after_failure(self, session: DriverSession, error: Exception) -> None:
        """Clear up after an exchange that has raised, and raise if there is more to say than `error`."""
        was_wrapped, state = session.activity.is_wrapped, getattr(error, "sqlstate", None)
        if isinstance(error, psycopg.Error):
            session.statements.note_failure(error)
            if session.is_lost or outcome.is_goodbye(error):
                session.activity.wrap_ended()
                return
        elif session.is_lost and isinstance(error, ValueError):  # a COPY got one error more than it expects
            raise psycopg.OperationalError(session.pgconn.get_error_message()) from error
        if was_wrapped or session.statements.undone:
            self._drive(session, transactions.after_failure(self, session, is_unparsed=state == "42601"))
        if session.fence_reason and (state == "25006" or (was_wrapped and state in _NOT_IN_TRANSACTION)):
            raise outcome.fenced(session.fence_reason) from error
        if state == "25006":
            session.writes.write_refused(bool(self.read_only))
        elif was_wrapped and session.local and state in _NOT_IN_TRANSACTION:
            error.args = (
                f"{error}\nWith pooler='transaction', each statement runs in a transaction that has the "
                "`settings`. Run this one on a pool without them, or connect straight to the server.",
            )

    @contextmanager
    def transaction(self, *args: Any, **kwargs: Any) -> Iterator[psycopg.Transaction]:
        # Inside `run()`, begin the transaction first. The block is then a savepoint, and can't commit.
        if self._commit_watch is not None and self._session is not None:
            with self.lock:
                self.wait(self._start_unseen(self._session, reader.NOTHING))
        depth, transaction = self._num_transactions, None
        was_idle = self._session is not None and self.pgconn.transaction_status == IDLE
        try:
            with super().transaction(*args, **kwargs) as transaction:
                yield transaction
                # psycopg leaves the block in silence when the connection is gone, as if it had committed.
                if self.closed and not transaction.force_rollback:
                    session = self._live_session()
                    raise self._refusal() if session is None else outcome.lost(session.close_detail)
        except psycopg.Error:
            # The loan's settings can make the entry fail, and older releases of psycopg don't undo that.
            if transaction is None and self._num_transactions > depth:
                self._num_transactions = depth
                if was_idle and not self.closed:
                    self.rollback()
            raise

    def _live_session(self) -> DriverSession | None:
        session = self._session
        return session if session is not None and session.process.is_current_process() else None

    def _refusal(self) -> psycopg.InterfaceError:
        if self._fate is not None:
            return ConnectionClosed(
                f"the connection is closed: it was {self._fate}, and has been returned to the pool. "
                "Borrow a new one."
            )
        if self._session is None:
            return psycopg.InterfaceError(
                "the connection is closed: it has been returned to the pool. Use it and its cursors only "
                "inside the `with` block, or before putconn()."
            )
        return psycopg.InterfaceError(
            "the connection is closed: it belongs to the process that this one was forked from. "
            "Borrow a new one from the pool."
        )

    def _raise_for_loss(self, session: DriverSession, error: psycopg.Error, wait: str) -> None:
        """Record a loss of the connection in a wait, and raise if there is more to say than `error`."""
        if not (session.is_lost or outcome.is_goodbye(error)):
            return
        reason, activity = session.invalid_reason, session.activity
        session.connection_lost(error)
        if not session.is_lost:  # libpq has yet to meet the end, and a pipeline would hide this error
            session.hang_up(CloseReason.LOST, "")
        in_flight = wait not in _HARMLESS_WAITS or self._pipeline is not None
        if activity.in_transaction or not self.autocommit:
            last = session.statements.last
            in_flight = in_flight and (last.commits or last.goes_on_after_end)
        if (in_flight or activity.is_committing) and not outcome.is_verdict(error):
            activity.outcome_became_unknown()
            if session.statements.is_write_pending:
                following.note_commit(self, session)
            raise outcome.unknown(error)
        if session.close_detail == deadline.CUT_DETAIL and (limit := current_limit()):
            raise deadline.exceeded(session, limit, f"the loan was cut: {deadline.CUT_DETAIL}") from error
        if reason in (CloseReason.CUT, CloseReason.UNRESPONSIVE):
            raise psycopg.OperationalError(f"the pool ended this loan: {session.close_detail}") from error

    def _check_connection_ok(self) -> None:
        if self._session is None:
            raise self._refusal()
        if self.pgconn.status != _OK:
            super()._check_connection_ok()

    def _should_cancel(self) -> bool:
        session = self._live_session()
        if session is None or not super()._should_cancel():
            return False
        # A cancel can arrive late and hit someone else's query. Either the return sees this mark, or the
        # test below sees the return.
        session.invalidate(CloseReason.CANCELLED)
        return self._session is not None

    def _passed_limit(self) -> Limit | None:
        """Return the caller's deadline if it has passed. `check` and `reset` have a limit of their own."""
        return None if self._pool is None else deadline.passed_limit()

    # psycopg calls one of the next two methods ahead of all the SQL that it sends.

    def _start_query(self) -> PQGen[None]:
        # Where there is nothing to do, an empty tuple spares `yield from` a generator.
        session = self._session
        if session is None or self._is_start_deferred:
            return ()  # type: ignore[return-value]
        return self._start_unseen(session, reader.UNSEEN)

    def _start_unseen(self, session: DriverSession, effects: reader.Effects) -> PQGen[None]:
        yield from transactions.follow_scope(self, session)
        yield from transactions.start_statement(self, session, effects)

    def _exec_command(self, command: Any, *args: Any, **kwargs: Any) -> PQGen[PGresult | None]:
        if not isinstance(command, bytes):
            command = command.as_bytes(self) if isinstance(command, Composable) else command.encode()
        gen = super()._exec_command(command, *args, **kwargs)
        if (session := self._session) is None or command.startswith(b"DEALLOCATE"):
            return (yield from gen)
        session.statements.command_sent()
        if command.startswith(b"ROLLBACK"):
            session.statements.unwound()
        elif command.startswith(b"BEGIN"):
            yield from transactions.follow_scope(self, session)
        elif command.startswith((b"FETCH", b"MOVE")):
            if steps := following.go_back_for_cursor(session, command.partition(b" FROM ")[2]):
                yield from transactions.send(self, session, steps)
        elif command.startswith(b"CLOSE"):
            session.statements.cursor_closed(command.removeprefix(b"CLOSE "))
        if command == b"ROLLBACK":
            session.statements.transaction_ended()
            return (yield from transactions.end_transaction(self, session, command))
        if command == b"COMMIT" or command.startswith(b"PREPARE TRANSACTION"):
            return (yield from transactions.commit(self, session, command))
        if current_limit() and command.startswith((b"FETCH", b"MOVE")) and (limit := self._passed_limit()):
            yield from deadline.refuse_statement(self, session, limit)
        if session.unsent_settings:
            yield from transactions.send_settings(self, session)
        if command.startswith((b"COMMIT PREPARED", b"ROLLBACK PREPARED")):
            session.activity.commit_began(is_two_phase=True)
            if command.startswith(b"COMMIT"):
                session.statements.write_began()
        if not command.startswith(b"BEGIN"):
            return (yield from gen)
        yield from transactions.send(self, session, session.opening(command))
        if self._num_transactions and self._pipeline is None:
            self._last_begin = command, protocol.bookmark(session.pgconn)
        return None

    def _before_raw_use(self, session: DriverSession, module: str) -> None:
        """Apply the loan's `settings` before a borrower's module gets the `pgconn`, and can run SQL on it."""
        if not (module.startswith(("psycopg.", "syncpool.")) or self.lock.locked()):
            with self.lock:
                self.wait(transactions.send_settings(self, session))


class Closer(psycopg.Connection[Any]):
    """Comes after `connection_class` among a lent object's bases, so that psycopg's `close` never runs."""

    def close(self) -> None:
        _close(cast(PooledConnection, self))


def take_checkout(conn: PooledConnection) -> LoanRecord | None:
    """Disarm the connection, and return the record of its loan to the one caller who is to end that."""
    try:
        checkout = conn._checkout
        del conn._checkout  # of threads that race here, one succeeds
    except AttributeError:
        return None
    conn._session = None
    return checkout


def _close(conn: PooledConnection) -> None:
    if checkout := take_checkout(conn):
        is_ours = checkout.session.process.is_current_process()
        conn._was_closed, conn._fate = True, "lost" if is_ours and checkout.session.is_lost else "closed"
        if is_ours and not conn._pool.close_returns:
            checkout.session.invalidate(CloseReason.CLOSED_BY_BORROWER)
        checkout.lender.release(conn, checkout, False)
    elif conn._pool is None and (session := conn._live_session()):  # in `check` or `reset`
        session.invalidate(CloseReason.CLOSED_BY_BORROWER)


def _is_moot(gen: Any) -> bool:
    """Return whether a wait only closes a server-side cursor, or leaves `transaction()` on an exception."""
    name = getattr(gen, "__name__", "")
    return name == "_close_gen" or (name == "_exit_gen" and gen.gi_frame.f_locals.get("exc_val") is not None)


for attribute in template.LINKS:
    setattr(PooledConnection, attribute, _Link(attribute))
for attribute in template.COPIES:
    setattr(PooledConnection, attribute, _Copy(attribute))
