"""The part of a session that psycopg's connection objects deal with. It sends no SQL."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult

from .._runtime import fork
from ..errors import one_line
from ..events import CloseReason
from . import protocol, template, tracers
from .activity import Activity
from .local_settings import LocalSettings
from .shared_statements import SharedStatements
from .statements import DISCARD_PLANS, Statements
from .writes import WriteAccess

#: libpq reads what has come before it meets the end of a socket, and at least 8 kB at a time.
_MOST_READS = 4096


class Lender(Protocol):
    """The pool that has lent a connection."""

    #: Is called when a connection object is collected while it is on loan.
    on_collected: Callable[[Any], object]

    def release(self, conn: Any, checkout: Any, commit: bool) -> None:
        """Commit or roll back, and take the connection back."""


class LoanRecord(Protocol):
    """The pool's record of a loan."""

    @property
    def owner(self) -> Callable[[], Any]:
        """A weak reference to the lent connection object."""

    @property
    def session(self) -> DriverSession: ...

    @property
    def lender(self) -> Lender: ...


class Lendable(Protocol):
    """A connection object that can stand for a session."""

    _session: DriverSession | None
    _checkout: LoanRecord
    _pool: Any


_Conn = TypeVar("_Conn", bound=Lendable)


class DriverSession(ABC):
    """One libpq connection: whether it is sound, and which connection object stands for it just now."""

    # With this many fields in a dict, CPython would look each method up the slow way.
    __slots__ = (
        "__weakref__",
        "_template",
        "_wrap",
        "activity",
        "borrower",
        "close_detail",
        "conn",
        "family",
        "fatal_sqlstate",
        "fence_reason",
        "invalid_reason",
        "is_direct",
        "is_following",
        "is_sandbox",
        "is_shared",
        "is_used",
        "loan_settings",
        "local",
        "pgconn",
        "process",
        "sends_first",
        "settings",
        "statements",
        "traced_conn",
        "unsent_settings",
        "writes",
    )

    def __init__(self, conn: psycopg.Connection[Any], is_behind_pooler: bool, family: object) -> None:
        #: Stands for its database in a scope.
        self.family = family
        self._wrap = tracers.wrapper_like(conn)
        #: The connection that logged in, inside its tracer's proxy if it has one.
        self.traced_conn = conn
        #: The same, with no proxy. It is never lent.
        self.conn = conn = tracers.unwrap(conn)
        self.pgconn = conn.pgconn
        self.process = fork.process_mark()
        self.activity = Activity()
        self.writes = WriteAccess(self.pgconn, is_behind_pooler)
        self.statements = conn._prepared = Statements(self.pgconn, conn._prepared)
        vars(conn)["_pool"] = None  # its presence stops psycopg from warning when a pool is never closed
        self._template: dict[str, Any] = {}

        #: Why the session must not be lent again.
        self.invalid_reason: CloseReason | None = None
        #: What ended the session, for error messages.
        self.close_detail = ""
        #: The SQLSTATE with which the server ended the session, if it gave one.
        self.fatal_sqlstate: str | None = None
        #: Why no write may be committed: another server has become the primary. Empty until then.
        self.fence_reason = ""
        #: No proxy stands between the session and its server.
        self.is_direct = False
        #: A transaction pooler shares the server's session with other clients.
        self.is_shared = False

        #: A weak reference to the connection object that is lent.
        self.borrower: Callable[[], psycopg.Connection[Any] | None] | None = None
        #: The borrower has reached the session, so there may be something to clean up.
        self.is_used = False
        #: Behind a transaction pooler: the settings of the pool and the loan, if there are any.
        self.local: LocalSettings | None = None
        #: What the loan runs under, on top of the pool's settings, and whether a scope has had a say in that.
        self.settings: Mapping[str, str] = {}
        self.is_following = False
        #: A test's loans share the session, inside one transaction.
        self.is_sandbox = False
        #: psycopg must hear of `unsent_settings` before it writes a statement.
        self.sends_first = False
        #: The statements that apply the loan's `settings` to the session.
        self.loan_settings: tuple[bytes, ...] = ()
        #: The same, until they have run. Nothing may run before them.
        self.unsent_settings: tuple[bytes, ...] = ()

    @abstractmethod
    def start_cancel(self) -> Callable[[float], bool]:
        """Send a cancel. Return a function that says whether its recipient hangs up by a given time."""

    @abstractmethod
    def change_settings(self, wanted: dict[str, str]) -> Sequence[bytes]:
        """Bring the loan under other settings. Return what the caller must send at once for that."""

    @abstractmethod
    def take_reset_steps(self) -> Sequence[bytes]:
        """Return the whole reset as single statements. The caller must send them."""

    @abstractmethod
    def pipeline_left_pending(self) -> None:
        """Record that a pipeline has been sent up to its Sync, and that nobody will wait for its answer."""

    @abstractmethod
    def cut(self, reason: CloseReason, why: str) -> object:
        """End a session that may be in use."""

    def share_statements(self, pool_settings: Mapping[str, str]) -> None:
        """Deal with statements in the way that is safe behind a transaction pooler."""
        self.statements = self.conn._prepared = SharedStatements(self.statements, pool_settings)
        self.is_shared = True

    def freeze(self, pooled_cursor: Callable[[Any], Any]) -> None:
        """Make the connection, as it is now, the pattern for the objects that are lent."""
        self._template = template.freeze(self.conn, pooled_cursor)
        self.statements.set_up_ended()
        self.writes.set_up_ended()
        self.pgconn.notice_handler = partial(DriverSession._on_notice, weakref.ref(self))
        self.pgconn.notify_handler = partial(_on_notify, weakref.ref(self))

    def make_read_only(self) -> None:
        """Have every loan's transactions begin read-only."""
        self._template.update(template.READ_ONLY)

    def lend(self, conn: _Conn, checkout: LoanRecord, pool: object) -> _Conn:
        """Make a new connection object stand for this session, until `take_back`.

        Return what the borrower is to get: that object, or a tracer's proxy for it.
        """
        conn.__dict__ = self._template.copy()
        conn._session = self
        conn._checkout = checkout
        conn._pool = pool
        self.borrower = checkout.owner
        return conn if self._wrap is None else self._wrap(conn)

    def lend_to_callback(self, conn: _Conn) -> _Conn:
        """Lend the session for `check` or `reset`, which is no loan of the pool's."""
        conn.__dict__ = self._template.copy()
        conn._session = self
        conn._pool = None
        self.borrower = weakref.ref(conn)  # type: ignore[assignment]
        return conn if self._wrap is None else self._wrap(conn)

    def take_back(self) -> None:
        """Stop passing notices and notifications to the borrower."""
        self.borrower = None

    def mark_used(self) -> None:
        self.is_used = True

    def mark_clean(self) -> None:
        """Record that nothing of the loan is left to clean up."""
        self.is_used = False

    def begin_with(self, local: LocalSettings | None) -> None:
        """Have each transaction set these."""
        self.local = local

    def opening(self, begin: bytes) -> tuple[bytes, ...]:
        """Return the statements that begin a transaction, in place of psycopg's `begin`."""
        if self.local is None:
            return (begin,)
        # DISCARD takes a snapshot, so it has a transaction of its own.
        discard = (b"begin", DISCARD_PLANS, b"commit") if self.must_discard_plans() else ()
        return *discard, *self.local.opening(begin)

    def closing(self, end: bytes) -> tuple[bytes, ...]:
        """Return the statements that end a transaction with `end`. They must go in one message."""
        if not self.must_discard_plans():
            return (end,)
        # A commit that fails skips what follows it, and one that works may have run deferred triggers.
        can_fail = end != b"ROLLBACK" and self.pgconn.transaction_status != protocol.INERROR
        return (DISCARD_PLANS, end, DISCARD_PLANS) if can_fail else (end, DISCARD_PLANS)

    def must_discard_plans(self) -> bool:
        """Return whether this loan and a pooler's other clients must not use one another's cached plans."""
        if not self.is_shared:
            return False
        self.statements.notice_new_dates()
        return self.statements.has_own_plans or bool(self.local and self.local.changes_dates)

    def apply_with(
        self, loan_settings: tuple[bytes, ...], *, are_sent: bool = False, is_urgent: bool = False
    ) -> None:
        """Take the statements that apply the loan's `settings`, to be sent ahead of the borrower's first."""
        self.loan_settings = loan_settings
        self.unsent_settings = () if are_sent else loan_settings
        self.sends_first = is_urgent

    def run_under(self, settings: Mapping[str, str]) -> None:
        self.settings = settings

    def follow_scope(self) -> None:
        self.is_following = True

    def become_sandbox(self) -> None:
        self.is_sandbox = self.is_following = True

    def leave_scope(self) -> None:
        self.settings, self.is_following, self.is_sandbox = {}, False, False

    def settings_answered(self, results: list[PGresult]) -> None:
        """Take in the results of a pipeline that began with `unsent_settings`."""
        steps = len(self.unsent_settings)
        if len(results) >= steps and results[steps - 1].status == protocol.COMMAND_OK:
            self.unsent_settings = ()

    def invalidate(self, reason: CloseReason, close_detail: object = "") -> None:
        """Keep the session from being lent again. The first reason and the first detail are kept."""
        if self.invalid_reason is None:
            self.invalid_reason = reason
        if close_detail and not self.close_detail:
            self.close_detail = one_line(close_detail)

    def fence(self, reason: str) -> None:
        """Let the session commit no more writes. Any thread may call this."""
        self.fence_reason = reason

    def found_direct(self) -> None:
        self.is_direct = True

    def connection_lost(self, error: psycopg.Error) -> None:
        self.fatal_sqlstate = self.fatal_sqlstate or error.sqlstate
        self.invalidate(CloseReason.LOST, error)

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

    def hang_up(self, reason: CloseReason, why: str) -> None:
        """End the session from the thread that is using it, so that libpq knows it for closed at once."""
        self.cut(reason, why)
        with suppress(psycopg.OperationalError):
            for _ in range(_MOST_READS):
                self.pgconn.consume_input()

    @property
    def is_lost(self) -> bool:
        return self.pgconn.transaction_status == protocol.UNKNOWN

    def is_borrower_locked(self) -> bool:
        """Return whether some thread holds the lock of the lent connection object."""
        conn = self.borrower() if self.borrower else None
        lock = None if conn is None else conn.__dict__.get("lock")
        return lock is not None and lock.locked()

    @staticmethod
    def _on_notice(ref: weakref.ref[DriverSession], notice: PGresult) -> None:
        if (session := ref()) is None:
            return
        # libpq passes on an error between queries as a notice. A crash is announced by a WARNING.
        severity = notice.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED)
        severity = severity or notice.error_field(pq.DiagnosticField.SEVERITY)  # a pooler sends only this
        state = notice.error_field(pq.DiagnosticField.SQLSTATE)
        is_crash = severity == b"WARNING" and state in (b"57P01", b"57P02")
        if is_crash or severity in (b"ERROR", b"FATAL", b"PANIC"):
            message = notice.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or b"closed by the server"
            session._server_said_goodbye(state.decode() if state else None, message.decode(errors="replace"))
        elif notice.error_field(pq.DiagnosticField.SOURCE_FUNCTION) == b"SyncRepWaitForLSN":
            session.activity.replication_wait_cancelled()
        if (borrower := session.borrower) is not None:
            psycopg.Connection._notice_handler(borrower, notice)  # type: ignore[arg-type]

    def _server_said_goodbye(self, sqlstate: str | None, message: str) -> None:
        self.fatal_sqlstate = sqlstate
        self.invalidate(CloseReason.LOST, message)


def _on_notify(ref: weakref.ref[DriverSession], notify: pq.PGnotify) -> None:
    if (session := ref()) is not None and (borrower := session.borrower) is not None:
        psycopg.Connection._notify_handler(borrower, notify)  # type: ignore[arg-type]
