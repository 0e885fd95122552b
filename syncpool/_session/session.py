"""One physical connection: its baseline, the pool's own messages on it, and the ways to end it."""

from __future__ import annotations

import atexit
import math
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult

from .._config.options import Route
from .._runtime import fork, fork_hooks, threads
from .._runtime.clock import Clock
from .._runtime.locks import new_lock
from .._runtime.sockets import Socket
from .._sql.settings import normalized, relevant
from ..errors import one_line
from ..events import CloseReason
from . import cancel, protocol, template, tracers
from .loan import Loan
from .local_settings import LocalSettings
from .reset import DEALLOCATE_ALL, DROP_TEMP, Reset, is_answer
from .statements import Statements

#: How long the server may take to accept a message of the pool's own.
SEND_TIMEOUT = 2.0
#: libpq reads what has come before it meets the end of a socket, and at least 8 kB at a time.
_MOST_READS = 4096

#: Unlike a WeakSet, this can be listed while other threads add to it: `keyrefs` copies it in one step.
_sessions: weakref.WeakKeyDictionary[Session, None] = weakref.WeakKeyDictionary()


class Session:
    """Only the holder of its entry may use a session. `cut`, `fence` and `is_silent` are for any thread."""

    # With many more fields in a dict, CPython would look each method up the slow way. These seldom change.

    #: As the server knows it, for reports. None behind a transaction pooler, where it keeps changing.
    backend_pid: int | None = None
    #: No proxy stands between the session and its server.
    is_direct = False
    #: Its server took writes at the login, and its transactions are to be read-only.
    was_writable = is_read_only = False
    #: The SQL of a probe: by default a ping, or else a question about which server it is.
    probe_sql = b""
    #: What an integration has noted at the login.
    login_notes: Any = None
    #: Queries whose functions have been found to leave no state, and when they are all forgotten.
    harmless_calls: set[bytes]
    harmless_until = -math.inf
    #: It has left the pool on loan, and is closed at the return.
    is_detached = False
    #: The SQLSTATE with which the server ended the session, if it gave one.
    fatal_sqlstate: str | None = None
    #: The pending answer is to a `check` whose caller has left. This is the SQL that undoes it afterwards.
    undo: bytes | None = None
    #: The threads that were using the connection when it was cut. None stands for one that isn't known.
    _users_at_cut: frozenset[int | None] = frozenset()

    def __init__(self, conn: psycopg.Connection[Any], route: Route, silence_limit: float, family: object):
        #: Stands for its database in a scope.
        self.family = family
        self.route, self.is_shared = route, route.shares_sessions
        #: The connection that logged in, inside its tracer's proxy if it has one. It is never lent.
        self.conn = conn
        self._wrap = tracers.wrapper_like(conn)
        self.pgconn = conn.pgconn
        self.process = fork.process_mark()
        self.socket = Socket(self.pgconn.socket)
        self.socket.limit_silence(silence_limit)
        self._silence_limit = silence_limit
        # Keeps `cut` in one thread from reading a pgconn that `close` in another is freeing.
        self._closing = new_lock()
        vars(conn)["_pool"] = None  # its presence stops psycopg from warning when a pool is never closed

        #: The baseline: its settings, their reset, and the attributes of a connection object that is lent.
        self.settings: Mapping[str, str] = {}
        self.local: LocalSettings | None = None
        self.reset = Reset({})
        self.statements = Statements(self.pgconn)
        self._template: dict[str, Any] = {}

        self.loan: Loan | None = None
        #: A weak reference to the connection object that is lent.
        self.borrower: Callable[[], Any] | None = None
        #: The ids of the threads that are in an exchange with the server, and so perhaps inside libpq.
        self.waiting_threads: set[int] = set()
        self.last_wait_ended_at = 0.0
        #: An exception has left the server running a query that nobody is waiting for.
        self.has_orphan_query = False
        #: A message of the pool's own has been sent, and its answer not read.
        self.pending_result: Literal["message", "pipeline"] | None = None
        self._answers: list[PGresult] = []
        #: When the server was last known to be there.
        self.last_response_at = Clock.now()

        #: Why the session must not be lent again, and what ended it, for error messages.
        self.invalid_reason: CloseReason | None = None
        self.close_detail = ""
        #: Why no write may be committed: another server has become the primary. Empty until then.
        self.fence_reason = ""
        #: The objects of integrations that hear of its close.
        self.watchers: weakref.WeakSet[Any] = weakref.WeakSet()
        _sessions[self] = None

    @property
    def active_at(self) -> float:
        """When the borrower last waited for the server. Infinite while it does."""
        return math.inf if self.waiting_threads else self.last_wait_ended_at

    @property
    def is_querying(self) -> bool:
        """Whether the borrower is waiting for the server."""
        return bool(self.waiting_threads)

    @property
    def is_lost(self) -> bool:
        return self.pgconn.transaction_status == protocol.UNKNOWN

    @property
    def is_writable(self) -> bool:
        """Whether the server took writes at the last round trip."""
        status = self.pgconn.parameter_status
        return b"on" not in (status(b"in_hot_standby"), status(b"default_transaction_read_only"))

    # Setting it up, and lending it.

    def adopt_baseline(self, settings: Mapping[str, str]) -> None:
        """Have each reset restore these settings. Behind a transaction pooler, each transaction sets them."""
        self.settings = normalized(settings)
        if not self.is_shared:
            self.reset = Reset(settings)
        elif settings:
            self.local = LocalSettings(settings, self.pgconn)

    def freeze(self) -> None:
        """Make the connection, as it is now, the pattern for the objects that are lent."""
        conn, pgconn = tracers.unwrap(self.conn), self.pgconn
        self.statements = Statements(pgconn, relevant(self.settings) if self.is_shared else None)
        self._template = template.freeze(conn, self.statements)
        self.was_writable = self.is_writable
        # psycopg's own handlers take a weak reference to a connection object, and pass the news on to that.
        notice, notify = (each.func for each in (pgconn.notice_handler, pgconn.notify_handler))  # type: ignore[union-attr]
        pgconn.notice_handler = partial(_on_notice, weakref.ref(self), notice)
        pgconn.notify_handler = partial(_on_notify, weakref.ref(self), notify)

    def make_read_only(self) -> None:
        """Have every loan's transactions begin read-only."""
        conn = tracers.unwrap(self.conn)
        del conn.wait
        conn.read_only = self.is_read_only = True
        self._template = template.freeze(conn, self.statements)

    def lend(self, conn: Any, borrower: Callable[[], Any], pool: object) -> Any:
        """Make a new connection object stand for the session. Return it, or a tracer's proxy for it.

        A `check` has begun the loan already, and a `reset` goes on with it. They have no `pool`.
        """
        conn.__dict__ = self._template.copy()
        conn.lock, conn._pool = threading.Lock(), pool
        conn._loan = self.loan = self.loan or Loan(self)
        self.borrower = borrower
        return conn if self._wrap is None else self._wrap(conn)

    def is_borrower_locked(self) -> bool:
        """Return whether some thread holds the lock of the lent connection object."""
        conn = self.borrower() if self.borrower else None
        return conn is not None and conn.lock.locked()

    # The pool's own messages.

    def send(self, sql: bytes) -> None:
        """Send SQL now, and leave its answer for `drain_pending`."""
        self.pending_result = "message"
        self.last_response_at = Clock.now()
        self.pgconn.send_query(sql)
        if self.pgconn.flush():
            protocol.drive(self.pgconn, protocol.flush(self.pgconn), self.last_response_at + SEND_TIMEOUT)

    def leave_pending(self) -> None:
        """Leave the answer to what has been sent for `drain_pending`. A pipeline must have had its Sync."""
        self.pending_result = "pipeline" if self.pgconn.pipeline_status else "message"
        self.last_response_at = Clock.now()

    def has_answered(self) -> bool:
        """Return whether the pending answer has begun to come, without waiting."""
        self.pgconn.consume_input()
        return not self.pgconn.is_busy()

    def drain_pending(self, deadline: float) -> list[PGresult]:
        """Read the pending answer, and raise if it is an error. After `NoAnswer` it can be called again."""
        pgconn, results = self.pgconn, self._answers
        pgconn.consume_input()
        if self.pending_result == "pipeline":
            protocol.drive(pgconn, protocol.pipeline_answers(pgconn, results), deadline)
            pgconn.exit_pipeline_mode()
        elif not protocol.take_answer(pgconn, results):  # as a rule it is all there
            protocol.drive(pgconn, protocol.answers(pgconn, results), deadline)
        self.pending_result, self._answers = None, []
        if self.undo is not None and not self.is_lost:
            rollback = b"" if pgconn.transaction_status == protocol.IDLE else b"rollback;"
            undo, self.undo = self.undo, None
            self.send(rollback + undo)
            return self.drain_pending(deadline)
        for result in results:
            if result.status == protocol.FATAL_ERROR:
                protocol.raise_first_error(pgconn, results)
        if pgconn.transaction_status != protocol.IDLE:
            raise psycopg.ProgrammingError("the session is still in a transaction")
        # DROP_TEMP follows the reset's SELECT.
        if len(results) > 1 and is_answer(results[-2]) and self.reset_answered(results[-2], True):
            self.drain_pending(deadline)
        return results

    def take_cleanup(self) -> bytes:
        """Return the SQL that drops the statements which the cache has forgotten. The caller must send it."""
        if not self.statements.has_orphans:
            return b""
        self.statements.all_deallocated()
        return DEALLOCATE_ALL

    def take_reset(self, loan: Loan) -> bytes:
        """Return the whole reset that follows a loan. The caller must send it."""
        return self.take_cleanup() + b";".join((*self.reset.after(loan), DROP_TEMP))

    def reset_answered(self, result: PGresult, has_dropped_temp: bool) -> bool:
        """Take in the result of the reset's SELECT. Return whether that has left another answer pending."""
        while self.pgconn.notifies():  # these came before the UNLISTEN, and would reach the next borrower
            pass
        if rest := self.reset.answered(result, self.statements, has_dropped_temp):
            self.send(rest)
        return bool(rest)

    # Its health, and its end.

    def is_open(self) -> bool:
        """Look for the server's goodbye, with no round trip. No answer may be outstanding."""
        try:
            self.pgconn.consume_input()
        except psycopg.OperationalError as error:
            self.invalidate(CloseReason.LOST, error)
        else:
            # This parses what came in, so a FATAL message reaches `_on_notice` even before the socket closes.
            self.pgconn.get_result()
        return not self.close_detail

    def is_silent(self) -> bool:
        """Return whether the peer has long stopped acknowledging what is sent to it."""
        return self.socket.is_silent(self._silence_limit)

    def invalidate(self, reason: CloseReason, close_detail: object = "") -> None:
        """Keep the session from being lent again. The first reason and the first detail are kept."""
        if self.invalid_reason is None:
            self.invalid_reason = reason
        if close_detail and not self.close_detail:
            self.close_detail = one_line(close_detail)

    def fence(self, reason: str) -> None:
        """Let the session commit no more writes."""
        self.fence_reason = reason

    def start_cancel(self) -> Callable[[float], bool]:
        """Send a cancel. Return a function that says whether its recipient hangs up by a given time."""
        with self._closing:
            request = cancel.prepare(self.pgconn)
        answers: list[bool] = []
        thread = cancel.start(lambda limit: answers.append(request(limit) is not False))

        def has_hung_up(deadline: float) -> bool:
            threads.join_all([thread], deadline)
            return answers == [True]

        return has_hung_up

    def cut(self, reason: CloseReason, why: str) -> threading.Thread | None:
        """End a session that another thread may be using. Return any thread that cancels its query."""
        self.invalidate(reason, why)
        self.has_orphan_query = False
        self.undo = self.loan = request = None  # the loan refers to the session
        with self._closing, suppress(psycopg.Error):
            self._users_at_cut |= (waiting := self.waiting_threads.copy())
            # This thread counts too, if it is a signal handler that has interrupted its own wait.
            if waiting <= {threading.get_ident()} and self.is_borrower_locked():
                self._users_at_cut |= {None}
            if self.pgconn.transaction_status == protocol.ACTIVE:
                request = cancel.prepare(self.pgconn)
        self.socket.shut()
        return None if request is None else cancel.start(request)

    def hang_up(self, reason: CloseReason, why: str) -> None:
        """End the session from the thread that is using it, so that libpq knows it for closed at once."""
        self.cut(reason, why)
        with suppress(psycopg.OperationalError):
            for _ in range(_MOST_READS):
                self.pgconn.consume_input()

    def close(self) -> None:
        """Say goodbye to the server, and free libpq's memory. A connection that is in use must be cut first.

        If another thread was using it then, that thread may still be inside libpq, even after it has been
        woken. The memory is then freed with the last reference to it.
        """
        if self.undo is not None:  # the server may still be running a slow `check`
            self.cut(CloseReason.INTERRUPTED, "")
        self.loan = None
        with self._closing:
            if self._users_at_cut <= {threading.get_ident()}:
                self.pgconn.finish()


def _on_notice(ref: weakref.ref[Session], deliver: Callable[..., object], notice: PGresult) -> None:
    if (session := ref()) is None:
        return
    # libpq passes on an error between queries as a notice. A crash is announced by a WARNING.
    severity = notice.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED)
    severity = severity or notice.error_field(pq.DiagnosticField.SEVERITY)  # a pooler sends only this
    state = notice.error_field(pq.DiagnosticField.SQLSTATE)
    is_crash = severity == b"WARNING" and state in (b"57P01", b"57P02")
    if is_crash or severity in (b"ERROR", b"FATAL", b"PANIC"):
        message = notice.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or b"closed by the server"
        session.fatal_sqlstate = state.decode() if state else None
        session.invalidate(CloseReason.LOST, message.decode(errors="replace"))
    elif notice.error_field(pq.DiagnosticField.SOURCE_FUNCTION) == b"SyncRepWaitForLSN" and session.loan:
        session.loan.is_unreplicated = True
    if (borrower := session.borrower) is not None:
        deliver(borrower, notice)


def _on_notify(ref: weakref.ref[Session], deliver: Callable[..., object], notify: pq.PGnotify) -> None:
    if (session := ref()) is not None and (borrower := session.borrower) is not None:
        deliver(borrower, notify)


def detach_inherited() -> None:
    """Let go of the parent's sockets in a forked child, so that its sessions end when it does."""
    for reference in _sessions.keyrefs():
        if (session := reference()) and not session.process.is_current_process():
            session.socket.detach_after_fork()
            _sessions.pop(session, None)


def end_at_exit() -> None:
    """Stop the queries that nobody is waiting for, which would outlive the process, and report lost work."""
    for reference in _sessions.keyrefs():
        session = reference()
        if not (session and session.process.is_current_process()):
            continue
        if session.has_orphan_query or session.undo is not None:
            session.cut(CloseReason.INTERRUPTED, "the process is ending")
            continue
        checkout = session.borrower and getattr(session.borrower(), "_checkout", None)
        if checkout and (loan := session.loan) and loan.is_write_pending and loan.in_transaction:
            checkout.lender.maintenance.report_uncommitted(checkout)
    cancel.wait_for_all(cancel.CANCEL_TIMEOUT / 2)


atexit.register(end_at_exit)
fork_hooks.register(after_in_child=detach_inherited)
