"""One physical connection, as the pool sees it between loans and behind them."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import psycopg
from psycopg.pq.abc import PGresult

from .._config.options import Route
from .._runtime import fork_hooks, threads
from .._runtime.clock import Clock
from .._runtime.locks import new_lock
from .._runtime.sockets import Socket
from .._sql.settings import DATE_FORMATS, IDENTITY, QUOTING, affects_plans, apply_sql, normalized, set_sql
from ..events import CloseReason
from . import cancel, protocol
from .driver_session import DriverSession
from .lending import session_of
from .local_settings import LocalSettings
from .reset import DEALLOCATE_ALL, DROP_TEMP, Reset, is_answer
from .statements import DISCARD_PLANS

#: How long the server may take to accept a message of the pool's own.
SEND_TIMEOUT = 2.0
_READ_BY_CLIENT = frozenset(name.lower() for name in (*DATE_FORMATS, *QUOTING))

#: Unlike a WeakSet, this can be listed while other threads add to it: `keyrefs` copies it in one step.
_sessions: weakref.WeakKeyDictionary[Session, None] = weakref.WeakKeyDictionary()


class Session(DriverSession):
    """Adds the pool's own messages, the settings and the reset, and the ways to end the session.

    Only the holder of its entry may use a session. `cut` and `is_silent` are for any thread.
    """

    __slots__ = (
        "_answers",
        "_closing",
        "_pool_local",
        "_pool_settings",
        "_silence_limit",
        "_users_at_cut",
        "backend_pid",
        "is_detached",
        "is_pinned",
        "last_response_at",
        "loan_names",
        "login_notes",
        "pending_result",
        "probe_sql",
        "reset",
        "route",
        "socket",
        "undo",
        "watchers",
    )

    def __init__(
        self, conn: psycopg.Connection[Any], route: Route, silence_limit: float, family: object
    ) -> None:
        super().__init__(conn, route.has_pooler, family)
        self.route = route
        #: As the server knows it, for reports. None behind a transaction pooler, where it keeps changing.
        self.backend_pid: int | None = None
        self.socket = Socket(self.pgconn.socket)
        self.socket.limit_silence(silence_limit)
        self._silence_limit = silence_limit
        # Keeps `cut` in one thread from reading a pgconn that `close` in another is freeing.
        self._closing = new_lock()
        #: The threads that were using the connection when it was cut. None stands for one that isn't known.
        self._users_at_cut: set[int | None] = set()

        #: The SQL of a probe: by default a ping, or else a question about which server it is.
        self.probe_sql = b""
        #: A message of the pool's own has been sent, and its answer not read.
        self.pending_result: Literal["message", "pipeline"] | None = None
        self._answers: list[PGresult] = []
        #: The pending answer is to a set-up whose caller has left. This says how to undo that afterwards.
        self.undo: Literal["rollback", "reset"] | None = None
        #: When the server was last known to be there.
        self.last_response_at = Clock.now()

        self.reset = Reset({})
        #: Every name that has been in the loan's `settings`.
        self.loan_names: tuple[str, ...] = ()
        #: A transaction pooler is keeping a server for this session, until it is sent any message.
        self.is_pinned = False
        #: Behind a transaction pooler: the pool's `settings`, as given and as a transaction sets them.
        self._pool_settings: Mapping[str, str] = {}
        self._pool_local: LocalSettings | None = None
        #: It has left the pool on loan, and is closed at the return.
        self.is_detached = False
        #: What an integration has noted at the login, and those of its objects that hear of the close.
        self.login_notes: Any = None
        self.watchers: weakref.WeakSet[Any] = weakref.WeakSet()
        _sessions[self] = None

    @property
    def active_at(self) -> float:
        """When the borrower last waited for the server. Infinite while it does."""
        return self.activity.active_at

    @property
    def is_querying(self) -> bool:
        """Whether the borrower is waiting for the server."""
        return bool(self.activity.waiting_threads)

    @property
    def has_orphan_query(self) -> bool:
        """Whether an exception has left the server running a query that nobody is waiting for."""
        return self.activity.has_orphan_query

    @property
    def is_writable(self) -> bool:
        """Whether the server took writes at the last round trip."""
        return self.writes.is_writable

    def runs_on_backend(self, pid: int | None) -> None:
        self.backend_pid = pid

    def probe_with(self, sql: bytes) -> None:
        self.probe_sql = sql

    def server_answered(self, when: float) -> None:
        self.last_response_at = when

    def pipeline_left_pending(self) -> None:
        """Record that a pipeline has been sent up to its Sync, and leave its answer for `drain_pending`."""
        self.pending_result = "pipeline"
        self.last_response_at = Clock.now()

    def send(self, sql: bytes) -> None:
        """Send SQL now, and leave its answer for `drain_pending`."""
        self.pending_result = "message"
        self.last_response_at = Clock.now()
        self.pgconn.send_query(sql)
        if self.pgconn.flush():
            protocol.drive(self.pgconn, protocol.flush(self.pgconn), self.last_response_at + SEND_TIMEOUT)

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
        if self.undo and not self.is_lost:
            rollback = b"" if pgconn.transaction_status == protocol.IDLE else b"rollback;"
            reset = b";".join(self.take_reset_steps()) if self.undo == "reset" else b""
            self.undo = None
            self.send(rollback + self.take_cleanup() + reset)
            return self.drain_pending(deadline)
        protocol.raise_first_error(pgconn, results)
        if pgconn.transaction_status != protocol.IDLE:
            raise psycopg.ProgrammingError("the session is still in a transaction")
        for result in results:
            if is_answer(result) and self.reset_answered(result, has_dropped_temp=True):
                self.drain_pending(deadline)
        return results

    def take_reset_steps(self) -> tuple[bytes, ...]:
        return *self.reset.after(self.statements), DROP_TEMP

    def reset_answered(self, result: PGresult, *, has_dropped_temp: bool) -> bool:
        """Take in the result of the reset's SELECT. Return whether that has left another answer pending."""
        self.drop_notifications()
        if rest := self.reset.answered(result, self.statements, has_dropped_temp=has_dropped_temp):
            self.send(rest)
        return bool(rest)

    def drop_notifications(self) -> None:
        """Drop the notifications that came before the UNLISTEN, which would reach the next borrower."""
        while self.pgconn.notifies():
            pass

    def leave_answer_pending(self) -> bool:
        """Take over the statement that a callback was waiting for. Return False if there is none."""
        pgconn = self.pgconn
        if (
            self.invalid_reason
            or pgconn.transaction_status != protocol.ACTIVE
            or self.activity.is_mid_protocol
        ):
            return False
        self.pending_result = "pipeline" if pgconn.pipeline_status else "message"
        self.last_response_at = Clock.now()
        self.statements.forget(server_may_hold_more=True)  # one may be half prepared
        if self.route.shares_sessions:
            self.statements.all_deallocated()
        self.loan_ended()
        return True

    def undo_after_answer(self, *, reset: bool) -> None:
        """Have `drain_pending` ignore the pending answer, roll back, and with `reset`, reset the session."""
        self.undo = "reset" if reset else "rollback"

    def take_cleanup(self) -> bytes:
        """Return the SQL that drops the statements which the cache has forgotten. The caller must send it."""
        if not self.statements.needs_cleanup():
            return b""
        self.statements.all_deallocated()
        return DEALLOCATE_ALL

    def adopt_baseline(self, baseline: Mapping[str, str]) -> None:
        """Have each reset restore these settings."""
        self.reset = Reset(baseline)
        self.statements.adopt_pool_settings(baseline)

    def set_in_each_transaction(self, settings: Mapping[str, str]) -> None:
        """Behind a transaction pooler, take the pool's `settings`."""
        self._pool_settings, self._pool_local = settings, LocalSettings(settings, self.pgconn)
        self.begin_with(self._pool_local)

    def send_settings(self, settings: Mapping[str, str]) -> None:
        """Set `settings` on the session, and leave the answer pending. If one is refused, none is set."""
        self.send(b";".join(_steps_for(settings)))

    def adopt_settings(self, settings: Mapping[str, str], *, are_sent: bool) -> None:
        """Note the coming loan's `settings`. Unless they `are_sent`, they go with its first statement.

        Behind a transaction pooler, each transaction sets them. This raises if one can't hold there.
        """
        if self.is_shared:
            self.begin_with(LocalSettings({**self._pool_settings, **settings}, self.pgconn))
        else:
            # They are committed at once, so that a rollback of the borrower's doesn't undo them.
            self.apply_with((*_steps_for(settings), b"begin", b"commit"), are_sent=are_sent)
        self._note_settings(settings, tuple(settings))

    def change_settings(self, wanted: dict[str, str]) -> Sequence[bytes]:
        statements, status = self.statements, self.pgconn.transaction_status
        is_idle = status == protocol.IDLE and (not self.pgconn.pipeline_status or bool(self.unsent_settings))
        if wanted == self.settings and not (
            statements.is_provisional and (is_idle or statements.has_unwound)
        ):
            return ()
        if status == protocol.INERROR:  # nothing but a rollback can run
            statements.enter_scope(self.settings, is_provisional=True)
            statements.unwound()
            return ()
        before, base = normalized(self.settings), normalized(statements.pool_settings)
        changed = {name for name in (*before, *wanted) if before.get(name) != wanted.get(name)}
        if not (is_idle or self.is_sandbox):
            for name in [
                name for name in wanted if name in changed and name.startswith("default_transaction_")
            ]:
                raise psycopg.ProgrammingError(
                    f"use_settings() can't change {name} for a transaction that has begun, so this statement "
                    "was not sent. Commit first, or apply it before the transaction's first statement."
                )
        own = statements.traces.own_names if statements.traces and not self.is_sandbox else set()
        for name in own & changed & wanted.keys():
            raise psycopg.ProgrammingError(
                f"this loan's own SQL has set {name}, and use_settings() could not put that value back, so "
                "this statement was not sent. Make both settings with use_settings()."
            )
        # Each name is set again, since a rollback may have taken any of them back to an earlier value.
        names = [*normalized(dict.fromkeys(self.loan_names, "")) | wanted]
        names.sort(key=lambda name: name in IDENTITY and 1 + IDENTITY.index(name))
        kept = set() if statements.is_provisional and statements.has_unwound else own - changed
        values = {name: wanted.get(name, base.get(name)) for name in names if name not in kept}
        if self.is_shared:
            both = {**self._pool_settings, **wanted}
            self.begin_with(LocalSettings(both, self.pgconn) if both else None)
        elif is_idle:
            steps = (*_steps_for(values), b"begin", b"commit") if values else ()
            self.apply_with(steps, is_urgent=not _READ_BY_CLIENT.isdisjoint(values))
        self.follow_scope()
        self._note_settings(wanted, tuple(names), is_provisional=not is_idle)
        return (
            () if is_idle else [set_sql(name, value, local=self.is_shared) for name, value in values.items()]
        )

    def _note_settings(
        self, settings: Mapping[str, str], names: tuple[str, ...], is_provisional: bool = False
    ) -> None:
        self.loan_names = names
        self.run_under(settings)
        self.mark_used()
        self.writes.loan_set_read_only("default_transaction_read_only" in map(str.lower, settings))
        self.statements.enter_scope(settings, is_provisional=is_provisional)

    def set_again(self, names: set[str]) -> None:
        """Have the next statement find these settings as the pool and the scope have them."""
        self.follow_scope()
        self._note_settings(self.settings, (*self.loan_names, *names), is_provisional=True)

    def pin_taken(self) -> None:
        self.mark_used()
        self.is_pinned = True

    def pin_used(self) -> None:
        self.is_pinned = False

    def loan_ended(self) -> None:
        """Forget all that was noted of the loan."""
        if self.is_used:
            self.mark_clean()
        self.activity.loan_ended()
        self.statements.loan_ended()
        self.is_pinned = False
        if self.loan_names or self.is_following:
            self.writes.loan_set_read_only(False)
            self.begin_with(self._pool_local)
            self.loan_names = ()
            self.leave_scope()
            self.apply_with(())

    def is_silent(self) -> bool:
        """Return whether the peer has long stopped acknowledging what is sent to it."""
        return self.socket.is_silent(self._silence_limit)

    def close(self) -> None:
        """Say goodbye to the server, and free libpq's memory. A connection that is in use must be cut first.

        If another thread was using it then, that thread may still be inside libpq, even after it has been
        woken. The memory is then freed with the last reference to it.
        """
        if self.undo:  # the server may still be running a slow `check`
            self.cut(CloseReason.INTERRUPTED, "")
        with self._closing:
            if self._users_at_cut <= {threading.get_ident()}:
                self.pgconn.finish()

    def start_cancel(self) -> Callable[[float], bool]:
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
        self.activity.query_cancelled()
        self.undo = None
        request = None
        with self._closing, suppress(psycopg.Error):
            self._users_at_cut.update(waiting := self.activity.waiting_threads.copy())
            # This thread counts too, if it is a signal handler that has interrupted its own wait.
            if waiting <= {threading.get_ident()} and self.is_borrower_locked():
                self._users_at_cut.add(None)
            if self.pgconn.transaction_status == protocol.ACTIVE:
                request = cancel.prepare(self.pgconn)
        self.socket.shut()
        return None if request is None else cancel.start(request)


def _steps_for(settings: Mapping[str, str | None]) -> tuple[bytes, ...]:
    """Return the statements that bring a session under a loan's `settings`."""
    has_own_plans = [name for name in settings if affects_plans(name)]
    return (apply_sql(settings), DISCARD_PLANS) if has_own_plans else (apply_sql(settings),)


def lent_session(conn: Any) -> Session:
    """Return the session of a connection object that has just been lent."""
    session = session_of(conn)
    assert isinstance(session, Session)
    return session


def detach_inherited() -> None:
    """Let go of the parent's sockets in a forked child, so that its sessions end when it does."""
    for reference in _sessions.keyrefs():
        if (session := reference()) and not session.process.is_current_process():
            session.socket.detach_after_fork()
            _sessions.pop(session, None)


def cancel_orphan_queries() -> None:
    """Stop the queries that nobody is waiting for at exit, which would outlive the process."""
    for reference in _sessions.keyrefs():
        session = reference()
        if session and session.process.is_current_process() and (session.has_orphan_query or session.undo):
            session.cut(CloseReason.INTERRUPTED, "the process is ending")
    cancel.wait_for_all(cancel.CANCEL_TIMEOUT / 2)


atexit.register(cancel_orphan_queries)
fork_hooks.register(after_in_child=detach_inherited)
