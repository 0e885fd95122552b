"""The connection object that a borrower gets.

Each loan has a new one, over a copy of the pooled connection's attributes, so what a borrower changes on it
dies with it. All of psycopg's I/O (cursors, COPY, pipelines, transactions) goes through `Connection.wait`,
which makes that the one place to stop a connection that has been returned.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar

import psycopg
from psycopg.adapt import AdaptersMap
from psycopg.pq.abc import PGconn
from psycopg.sql import Composable

from .._runtime import sockets
from .._runtime.clock import Clock
from .._runtime.deadlines import current_limit
from .._runtime.scope import Scope
from .._sql.reader import NOTHING
from ..errors import CommitOutcomeUnknown, ConnectionClosed, DeadlineExceeded
from ..events import CloseReason
from . import deadline, outcome, protocol, template, transactions
from .loan import Loan
from .private_names import closed_pgconn
from .protocol import ACTIVE, IDLE, NEVER, UNKNOWN, Exchange
from .statements import Statements

_Value = TypeVar("_Value")

_NO_CONNECTION = closed_pgconn()
#: Stands in for the session's prepared statements once they are out of a connection object's reach.
NO_STATEMENTS = Statements(_NO_CONNECTION)


class _Copy:
    """Stands in for one of `template.COPIES` until it is read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, conn: Any, owner: type) -> Any:
        return self if conn is None else vars(conn).setdefault(self._name, conn._originals[self._name].copy())


class _Adapters(AdaptersMap):
    """A loan's own adapters."""

    is_changed = False

    def register_dumper(self, *args: Any, **kwargs: Any) -> None:
        self.is_changed = True
        super().register_dumper(*args, **kwargs)

    def register_loader(self, *args: Any, **kwargs: Any) -> None:
        self.is_changed = True
        super().register_loader(*args, **kwargs)


def _marking_use(name: str) -> Any:
    """Return a property for a limit of the session's prepared statements, which the return puts back."""
    inherited = getattr(psycopg.Connection, name)

    def change(conn: PooledConnection, value: int | None) -> None:
        if loan := conn._loan:
            loan.is_used = True
            inherited.fset(conn, value)

    return inherited.setter(change)


class PooledConnection(psycopg.Connection[Any]):
    # `connection_maker` makes slots of these three.
    #: None once the loan has ended.
    _loan: Loan | None
    #: The pool's record of the checkout. Whoever deletes it is the one who ends the loan.
    _checkout: Any
    _pool: Any
    _original_adapters: AdaptersMap
    _own_adapters: _Adapters | None = None
    #: Rows that were fetched before the return are loaded with its encoding and time zone.
    _last_pgconn = _NO_CONNECTION
    _was_closed = False
    #: What became of the session, if the loan did not end in a plain return.
    _fate: Literal["closed", "lost"] | None = None

    prepare_threshold = _marking_use("prepare_threshold")
    prepared_max = _marking_use("prepared_max")

    if not TYPE_CHECKING:
        # This object owns nothing. A finalizer written in Python would cost time, and could swallow a Ctrl-C.
        __del__ = tuple

    def __repr__(self) -> str:
        if (loan := loan_of(self)) is None:
            return f"<{type(self).__name__} [returned]>"
        with _inside(loan):
            return super().__repr__()

    @property
    def closed(self) -> bool:
        loan = loan_of(self)
        return loan is None or loan.session.is_lost

    @property
    def broken(self) -> bool:
        loan = loan_of(self)
        return self._fate == "lost" if loan is None else loan.session.is_lost

    @property
    def pgconn(self) -> PGconn:  # type: ignore[override]
        """The libpq connection. A borrower can run SQL on it, so it first gets the loan's settings."""
        if (loan := self._loan) is None:
            return self._last_pgconn
        if not self.lock.locked() and loan.insider != threading.get_ident():
            loan.is_exposed = loan.is_used = True
            if self._loan is None:  # a return that missed the mark had already disarmed the connection
                return self._last_pgconn
            if loan.pin:
                loan.pin.is_fresh = False
            self._send_settings(loan)
        pgconn: PGconn = loan.session.pgconn
        self._last_pgconn = pgconn
        return pgconn

    @property
    def info(self) -> psycopg.ConnectionInfo:
        if (loan := loan_of(self)) is None:
            return psycopg.ConnectionInfo(_NO_CONNECTION)
        if not self.lock.locked():
            loan.is_used = True  # a borrower can run SQL on its `pgconn`
            self._send_settings(loan, only_reported=True)
        return psycopg.ConnectionInfo(loan.session.pgconn)

    @property
    def adapters(self) -> AdaptersMap:
        if (own := self._own_adapters) is not None:
            return own
        # A new cursor of psycopg's only makes its own copy of these, so the loan needs none for that.
        if (
            (loan := self._loan) is not None
            and loan.insider == threading.get_ident()
            and self.cursor_factory.__init__ is psycopg.Cursor.__init__
            and self.server_cursor_factory is psycopg.ServerCursor
        ):
            return self._original_adapters
        return vars(self).setdefault("_own_adapters", _Adapters(self._original_adapters))  # type: ignore[no-any-return]

    def fileno(self) -> int:
        return (self._loan or self._refuse()).session.pgconn.socket  # type: ignore[no-any-return]

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        loan = self._loan or self._refuse()
        try:
            loan.insider = threading.get_ident()
            return super().cursor(*args, **kwargs)
        finally:
            loan.insider = 0

    @contextmanager
    def transaction(self, *args: Any, **kwargs: Any) -> Iterator[psycopg.Transaction]:
        loan = self._loan or self._refuse()
        # Inside `run()`, begin the transaction first. The block is then a savepoint, and can't commit.
        if loan.commit_watch is not None:
            with self.lock:
                self.wait(transactions.begin_now(self, loan))
        depth, was_idle = self._num_transactions, loan.session.pgconn.transaction_status == IDLE
        with ExitStack() as stack:
            try:
                with _inside(loan):
                    transaction = stack.enter_context(super().transaction(*args, **kwargs))
            except psycopg.Error:
                # The loan's settings can make the entry fail, and older releases of psycopg don't undo that.
                if self._num_transactions > depth:
                    self._num_transactions = depth
                    if was_idle and not self.closed:
                        self.rollback()
                raise
            try:
                yield transaction
            finally:
                if loan_of(self) is None:  # or leaving the block would hide the error that ends it
                    transaction.pgconn = _NO_CONNECTION
            # psycopg leaves the block in silence when the connection is gone, as if it had committed.
            if self.closed and not transaction.force_rollback:
                raise outcome.lost(loan.session.close_detail) if loan_of(self) else self._refuse()

    def pipeline(self) -> Any:
        if pin := (self._loan or self._refuse()).pin:
            pin.is_fresh = False  # a Sync may come before the first statement
        return super().pipeline()

    def tpc_begin(self, xid: Any) -> None:
        super().tpc_begin(xid)
        (self._loan or self._refuse()).has_xid = True

    def cancel(self) -> None:
        if loan := self._loan_to_cancel():
            with _inside(loan):
                super().cancel()

    def cancel_safe(self, **kwargs: Any) -> None:
        if loan := self._loan_to_cancel():
            with _inside(loan):
                super().cancel_safe(**kwargs)

    def close(self) -> None:
        """End the loan, and unless `close_returns` is set, the connection too."""
        if self._pool is None or (loan := loan_of(self)) is None:
            _close(self)
            return
        fate: Literal["closed", "lost"] = "lost" if loan.session.is_lost else "closed"
        try:
            super().close()  # an override in `connection_class` may call putconn(), or end in `_Plain`
        finally:
            if not self._was_closed:
                _close(self)
            self._was_closed, self._fate = True, fate

    def wait(self, gen: Exchange[_Value], *args: Any, **kwargs: Any) -> _Value:
        """Run one exchange with the server, unless the loan has ended, and record what it did."""
        loan = self._loan
        if loan is None or not loan.session.process.is_current_process():
            self._refuse()
        session, thread = loan.session, threading.get_ident()
        pgconn = session.pgconn
        # Marked first: if an interrupt leaves this thread in the set, only a used loan's return removes it.
        loan.is_used = True
        session.waiting_threads.add(thread)
        session.has_orphan_query = False
        # Either a return sees this thread, and frees nothing, or this sees the return.
        if self._loan is None:
            session.waiting_threads.discard(thread)
            self._refuse()
        status_before = pgconn.transaction_status
        is_refused = False
        try:
            try:
                value = self._drive(loan, gen, *args, **kwargs)
            except Exception as error:
                transactions.after_failure(self, loan, error)
                raise
            if loan.is_wrapped or loan.undone or (loan.local and loan.last.ends):
                self._drive(loan, transactions.after_statement(self, loan))
            if loan.is_unreplicated:
                loan.is_unreplicated = False
                raise outcome.unreplicated()
            if session.fence_reason and loan.is_write_pending and outcome.has_ended(self, loan):
                raise outcome.on_old_primary(session.fence_reason)
            return value
        except psycopg.Error as error:
            is_refused = not outcome.may_have_committed(loan, error)
            if isinstance(error, protocol.NoAnswer):
                loan.is_mid_protocol = bool(
                    self._pipeline or loan.has_streamed or loan.last.command == "copy"
                )
            if status_before != UNKNOWN and not isinstance(error, (DeadlineExceeded, CommitOutcomeUnknown)):
                transactions.raise_for_loss(self, loan, error)
            raise
        except BaseException as error:
            if not isinstance(error, Exception):
                session.invalidate(CloseReason.INTERRUPTED)
                may_have_wrapped = (session.is_shared or session.fence_reason) and status_before == IDLE
                if self._autocommit and (loan.is_wrapped or may_have_wrapped):
                    # The borrower, who may go on, knows nothing of a transaction that the pool has begun.
                    session.hang_up(CloseReason.INTERRUPTED, "a statement was interrupted")
            session.has_orphan_query = pgconn.transaction_status == ACTIVE
            raise
        finally:
            status, pipeline = pgconn.transaction_status, self._pipeline
            session.last_wait_ended_at = Clock.now()
            session.waiting_threads.discard(thread)
            if loan.is_write_pending:
                has_ended = outcome.has_ended(self, loan)
                if not is_refused and (has_ended or loan.last.commits or status == UNKNOWN):
                    loan.note_commit(self)
                if has_ended:
                    loan.nothing_pending()
            if loan.commit_watch is not None:
                loan.commit_watch.wait_ended(loan.last, status, self._autocommit)
            if status != ACTIVE and status != UNKNOWN:
                loan.in_transaction = status != IDLE
                if pipeline is None or not (loan.is_unsynced or pipeline.result_queue):
                    loan.last = NOTHING
                if loan.is_committing and not (pipeline and pipeline.result_queue):
                    loan.is_committing = loan.is_two_phase = False
                if status == IDLE and (loan.traces or loan.has_xid):
                    loan.has_xid = False
                    loan.take_traces().transaction_ended()

    def _drive(self, loan: Loan, gen: Exchange[_Value], *args: Any, **kwargs: Any) -> _Value:
        """Run an exchange, under whichever time limit applies. The caller is inside `wait`."""
        if loan.time_limit != NEVER:
            gen = protocol.until(gen, loan.time_limit)
        elif (limit := current_limit()) is not None:
            gen = deadline.bounded(self, gen, loan, limit)
            args, kwargs["interval"] = args[1:], protocol.TICK
        if not sockets.SHUTDOWN_WAKES:
            gen = sockets.noticing_shutdown(gen, loan.session.pgconn)
        return super().wait(gen, *args, **kwargs)

    # psycopg calls one of the next two methods ahead of all the SQL that it sends.

    def _start_query(self) -> Exchange[None]:
        """Get ready for a cursor's statement. Its BEGIN waits until the cursor has shown its text."""
        loan = self._loan or self._refuse()
        if Scope.has_any_settings or loan.own_settings or loan.defaults or loan.settings or loan.own_writes:
            return transactions.catch_up(self, loan)
        return ()  # type: ignore[return-value]  # which spares `yield from` a generator

    def _exec_command(self, command: Any, *args: Any, **kwargs: Any) -> Exchange[Any]:
        if not isinstance(command, bytes):
            command = command.as_bytes(self) if isinstance(command, Composable) else command.encode()
        loan = self._loan or self._refuse()
        if command == b"COMMIT":
            return transactions.commit(self, loan, command)
        return transactions.run_command(self, loan, command, super()._exec_command(command, *args, **kwargs))

    def _send_settings(self, loan: Loan, only_reported: bool = False) -> None:
        """Apply the loan's settings now, if it is not in a transaction, and can't wait for a statement."""
        if (Scope.has_any_settings or loan.own_settings or loan.defaults) and loan_of(self):
            with self.lock:
                if (gen := transactions.settle(self, loan, only_reported)) is not None:
                    self.wait(gen)

    def _loan_to_cancel(self) -> Loan | None:
        if self.closed or (loan := self._loan) is None:
            return None
        # A cancel can arrive late and hit someone else's query. Either the return sees this mark, or the
        # test below sees the return.
        loan.session.invalidate(CloseReason.CANCELLED)
        return self._loan

    def _refuse(self) -> NoReturn:
        if self._fate is not None:
            raise ConnectionClosed(
                f"the connection is closed: it was {self._fate}, and has been returned to the pool. "
                "Borrow a new one."
            )
        if self._loan is None:
            raise psycopg.InterfaceError(
                "the connection is closed: it has been returned to the pool. Use it and its cursors only "
                "inside the `with` block, or before putconn()."
            )
        raise psycopg.InterfaceError(
            "the connection is closed: it belongs to the process that this one was forked from. "
            "Borrow a new one from the pool."
        )


for _name in template.COPIES:
    setattr(PooledConnection, _name, _Copy(_name))


class _Plain(psycopg.Connection[Any]):
    """Comes after `connection_class` among a lent object's bases, in place of psycopg's own methods."""

    def close(self: Any) -> None:
        _close(self)

    def set_autocommit(self: Any, value: bool) -> None:
        with self.lock:
            loan = self._loan
            if loan and not self._pipeline and loan.session.pgconn.transaction_status == IDLE:
                self._autocommit = bool(value)  # Django does this twice for each atomic()
                return
        psycopg.Connection.set_autocommit(self, value)


@cache
def connection_maker(base: Any) -> Callable[[], PooledConnection]:
    """Return a function that makes the objects to lend, for a pool whose `connection_class` is `base`."""
    # Hiding the base's slots moves their values to the instance's dict, which is what gets copied.
    members = dict.fromkeys(name for name in template.slots(base) if name not in template.OWN_SLOTS)
    members |= {"__module__": base.__module__, "__slots__": template.OWN_SLOTS}
    bases = (PooledConnection, _Plain) if base is psycopg.Connection else (PooledConnection, base, _Plain)
    return partial(object.__new__, type(base.__name__, bases, members))


@contextmanager
def _inside(loan: Loan) -> Iterator[None]:
    """Let psycopg read `pgconn` for itself."""
    try:
        loan.insider = threading.get_ident()
        yield
    finally:
        loan.insider = 0


class FormerPool(weakref.ref[Any]):
    """Stands for the pool of a returned connection. Unlike a proxy, it is still true once that has gone."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self(), name)


def pool_of(conn: object) -> Any:
    """Return the pool that a connection comes from, or None."""
    pool = getattr(conn, "_pool", None)
    return pool() if isinstance(pool, FormerPool) else pool


def loan_of(conn: object) -> Loan | None:
    """Return the loan of a connection that is lent in this process, or None for anything else."""
    loan: Loan | None = getattr(conn, "_loan", None)
    return loan if loan is not None and loan.session.process.is_current_process() else None


def checkout_of(conn: object) -> Any:
    """Return the pool's record of a connection's checkout, or None once it has been returned."""
    return getattr(conn, "_checkout", None)


def is_in_use(conn: Any) -> bool:
    """Return whether a statement, a stream or a pipeline is unfinished, so that the pool can ask nothing."""
    if (loan := conn._loan) is None or conn.lock.locked():
        return True
    return bool(loan.session.pgconn.pipeline_status or loan.session.pgconn.transaction_status == ACTIVE)


def take_checkout(conn: PooledConnection) -> Any:
    """Disarm the connection, and return the record of its checkout to the one caller who is to end that."""
    try:
        checkout = conn._checkout
        del conn._checkout  # of threads that race here, one succeeds
    except AttributeError:
        return None
    conn._loan = None
    return checkout


def _close(conn: PooledConnection) -> None:
    if checkout := take_checkout(conn):
        is_ours = checkout.session.process.is_current_process()
        conn._was_closed, conn._fate = True, "lost" if is_ours and checkout.session.is_lost else "closed"
        if is_ours and not conn._pool.close_returns:
            checkout.session.invalidate(CloseReason.CLOSED_BY_BORROWER)
        checkout.lender.release(conn, checkout, False)
    elif conn._pool is None and (loan := loan_of(conn)):  # in `check` or `reset`
        loan.session.invalidate(CloseReason.CLOSED_BY_BORROWER)
