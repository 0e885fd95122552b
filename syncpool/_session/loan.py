"""All that ends when a connection is returned. A loan is dropped then, so no later one can see any of it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import psycopg

from .._runtime.scope import Guard, Scope, current_scope, variable
from .._sql import reader
from .._sql.reader import NOTHING, Change, Effects
from .._sql.settings import affects_plans, affects_statements
from . import guards
from .protocol import INERROR, NEVER
from .reset import DISCARD_PLANS, DISCARD_SEQUENCES
from .settings import LoanSettings
from .statements import UNSETTLED, Query
from .traces import Traces

if TYPE_CHECKING:
    from .local_settings import LocalSettings
    from .outcome import CommitWatch

_NONE: Mapping[str, str] = MappingProxyType({})
_CURSOR_NAME = re.compile(rb'DECLARE ((?:"[^"]*")+)').match


class Loan:
    """The borrower's threads change it, as a rule under the connection's lock. Few fields ever change."""

    # In a test's sandbox, the borrowers of one loan share its `__dict__`, and each has its own slots.
    __slots__ = ("__dict__", "defaults", "first_settings", "own_settings", "scope")

    #: The borrower has reached the session, so there may be something to clean up.
    is_used = False
    #: It has had the raw `pgconn`, and can send what the pool doesn't see.
    is_exposed = False
    #: The thread on which psycopg is reading `pgconn` for itself, without the connection's lock.
    insider = 0
    #: Behind a transaction pooler, even autocommit statements are read-only.
    is_read_only = False
    #: A test's borrowers share the session, inside one transaction.
    is_sandbox = False
    #: Keeps a replica's loan on one server, behind a transaction pooler.
    pin: Any = None
    #: Has a replica's loan wait for what its scope commits meanwhile.
    own_writes: Any = None

    # Its scope.

    #: One more scope that hears of its commits.
    also_told: Scope | None = None
    #: The thread that keeps it from one task to the next. There it takes no settings from its own `scope`.
    keeper = 0
    #: Its statements take nothing from a scope just now, and no scope hears of its commits.
    is_apart = False
    #: The number of a request's rollback that it has outlasted. Only those who know of that may go on.
    rollback = 0
    #: Made when it first runs under settings of its own or of a scope.
    settings: LoanSettings | None = None

    # The statement under way.

    #: What it may do.
    last = NOTHING
    #: What must precede it has been sent.
    is_started = False
    #: The settings that it takes back to their defaults, each with its value and whether that is local.
    undone: Mapping[str, tuple[str, bool]] = MappingProxyType({})
    #: It is that of `query()`. If a reset follows: its text as given, and whether they travel as one.
    is_alone = False
    final: object = None
    resets_along = False
    #: A pipeline has been given a statement since its last Sync.
    is_unsynced = False
    #: libpq may still be in single-row mode, which would spoil the first statement of a pipeline.
    has_streamed = False

    # The transaction.

    #: As last seen, so that it is still known once the connection is lost.
    in_transaction = False
    #: The BEGIN of a transaction() block, while nothing has followed it.
    fresh_begin = b""
    #: The pool has begun it, around an autocommit statement.
    is_wrapped = False
    #: It is being committed, perhaps by a step of a two-phase commit, which must not be cut short.
    is_committing = is_two_phase = False
    #: It was begun by `tpc_begin`.
    has_xid = False
    #: The loan may have written: by now, before the last statement, and in the open transaction.
    has_written = had_written = is_write_pending = False
    #: Among what is pending there is a NOTIFY, or a procedure that can commit by itself.
    is_notify_pending = is_procedure_pending = False
    #: The locks under which that was written.
    guards: Sequence[Guard] = ()
    #: A cancel has ended a commit's wait for a synchronous standby.
    is_unreplicated = False
    #: The server, not the borrower, is why a write was refused. Behind a pooler this is a suspicion.
    is_demoted = False
    #: Set inside `run()`.
    commit_watch: CommitWatch | None = None

    # Time limits.

    #: Limits each wait, while one of the pool's callbacks has the session.
    time_limit = NEVER
    #: That ran out in a COPY, a stream or a pipeline, which only the callback could finish.
    is_mid_protocol = False
    #: What the borrower's `syncpool.deadline` has done to the loan, if anything.
    deadline_report = ""
    was_copy_cancelled = False
    #: A deadline's cancel may still arrive, so nothing more may run but a rollback.
    has_stray_cancel = False

    # What its SQL has done to the session.

    #: Stands for what names and literals mean from the next statement on.
    meaning: object = None
    #: It may make plans that suit no other loan, and the server may hold some that don't suit this one.
    has_own_plans = has_unfit_plans = False
    #: The date formats from before it first called the application's own code.
    _dates_before_call: object = None
    #: What it may have left that the usual reset doesn't clear.
    leftovers: frozenset[str] = frozenset()
    traces: Traces | None = None
    #: Is given the loan. Says whether the running code is a listener, which sets the same for each loan.
    is_renewed: Callable[[Loan], bool] | None = None

    def __init__(self, session: Any) -> None:
        self.session = session
        #: Behind a transaction pooler: what each transaction sets, if anything.
        self.local: LocalSettings | None = session.local
        #: The scope in which it was borrowed, and that scope's settings back then.
        self.scope: Scope | None = None
        #: The settings that were passed to the checkout, and those that all others prevail over.
        self.first_settings = self.own_settings = self.defaults = _NONE

    def admit(self, query: Query, given: object = None) -> None:
        """Read a statement that is about to be sent, and note what it may do. Raise if it must not be."""
        sql, session = query.query, self.session
        if sql.isascii() and b"\\" not in sql:
            effects = reader.read(sql.decode())
        else:
            effects = guards.read(sql, session.pgconn)
        session.statements.meaning, session.statements.was_last_prepared = self.meaning, False
        if self._dates_before_call is not None:
            self.notice_new_dates()
        if effects.touches_session or effects.controls:
            changes = [change.bind(query.params) for change in effects.changes]
            if given is not None and self._is_final(given):
                guards.refuse_if_pointless(sql, effects, changes)
            self._follow(sql, effects, changes)
        if effects.command == "declare" and (declared := _CURSOR_NAME(sql)):
            settings = self.take_settings()
            settings.of_cursors[declared[1]] = settings.values
        self.last, self.is_started, self.had_written = effects, False, self.has_written
        if effects.writes:
            self.has_written = self.is_write_pending = True
            self.is_notify_pending |= effects.notifies
            self.is_procedure_pending |= effects.is_procedure
            if self.traces:
                self.traces.note_write(sql)
            for scope in inner.chain() if (inner := variable.get()) else ():
                if scope.writers is not None:
                    scope.writers.add(self)

    def _is_final(self, given: object) -> bool:
        """Return whether this is the statement of `query()`, to which a tracer may have added a comment."""
        final = self.final
        return given is final or (isinstance(given, str) and isinstance(final, str) and final in given)

    def _follow(self, sql: bytes, effects: Effects, changes: list[Change]) -> None:
        session = self.session
        if self.is_sandbox and effects.ends:
            raise psycopg.ProgrammingError(
                "inside rolled_back(), this SQL would end the test's own transaction, so it was not sent. "
                "Call the connection's commit() or rollback()."
            )
        if session.is_shared:
            guards.refuse_if_lasting(effects, changes)
            if effects.goes_on_after_end and self.local:
                raise psycopg.ProgrammingError(
                    "with pooler='transaction', `settings` end with each transaction, so what follows the "
                    "COMMIT or ROLLBACK in this SQL would run without them. It was not sent. Send its parts "
                    "one by one."
                )
        if effects.controls and self.settings:
            self.settings.before_control(effects)
        if effects.unwinds:
            self.unwound()
        if [change for change in changes if change.is_reset]:
            self.undone = {**self.undone, **self.take_settings().undone_by(changes)}
        if effects.unwinds and effects.ends:
            self.nothing_pending()
        session.reset.reads_sequences |= effects.reads_sequence
        if effects.deallocates:  # psycopg notices this by itself only from 3.3.11
            session.statements.forget()
            session.statements.meaning = UNSETTLED
        if effects.is_opaque:
            self._dates_before_call = self._dates_before_call or self._dates()
            self.leftovers |= {"prepare", "seed"}  # which the reset can look for, or clear, at little cost
            # What is prepared from here on serves this loan alone, which no pooler can be told.
            self.meaning = UNSETTLED if session.is_shared or self.meaning is UNSETTLED else object()
        if effects.makes_temporary or [change for change in changes if affects_statements(change.name)]:
            self.meaning = UNSETTLED
        if [change for change in changes if affects_plans(change.name)]:
            self.has_own_plans = self.has_unfit_plans = True
        self.leftovers |= {*effects.leftovers}
        if effects.ends and self.traces:
            self.traces.transaction_ended()
        if effects.touches_session:
            self.take_traces().note(
                sql, effects, changes, partial(self.is_renewed, self) if self.is_renewed else bool
            )

    def take_traces(self) -> Traces:
        """Return `traces`, which is made when it is first needed."""
        self.traces = self.traces or Traces()
        return self.traces

    def take_settings(self) -> LoanSettings:
        """Return `settings`, which is made when it is first needed."""
        self.settings = self.settings or LoanSettings(self.session)
        return self.settings

    def settings_changed(self, meaning: object, has_new_plans: bool, is_provisional: bool) -> None:
        """Note that names and literals now have this `meaning`, which is None under the pool's settings."""
        if self.meaning is not UNSETTLED:
            self.meaning = meaning if self._dates_before_call is None else object()
        if has_new_plans:
            self.has_own_plans, self.has_unfit_plans = True, is_provisional

    def take_preamble(self) -> tuple[bytes, ...]:
        """Return what must run ahead of the statement, so that it meets nothing of an earlier loan's."""
        effects, reset = self.last, self.session.reset
        steps: tuple[bytes, ...] = ()
        # DISCARD takes the transaction's snapshot, so it waits for a statement that would do so anyway.
        if self.has_unfit_plans and effects.takes_snapshot and not guards.only_sets(effects):
            self.has_unfit_plans, steps = bool(effects.changes), (DISCARD_PLANS,)
        if effects.reads_sequence and reset.has_old_currval and not self.had_written:
            reset.has_old_currval, steps = False, (*steps, DISCARD_SEQUENCES)
        return steps

    def opening(self, begin: bytes) -> tuple[bytes, ...]:
        """Return the statements that begin a transaction, in place of psycopg's `begin`."""
        if self.local is None:
            return (begin,)
        # DISCARD takes a snapshot, so it has a transaction of its own.
        discard = (b"begin", DISCARD_PLANS, b"commit") if self.must_discard_plans() else ()
        return *discard, *self.local.opening(begin)

    def closing(self, end: bytes) -> tuple[bytes, ...]:
        """Return the statements that end a transaction with `end`. They must go in one message."""
        if not (self.session.is_shared and self.must_discard_plans()):
            return (end,)
        # A commit that fails skips what follows it, and one that works may have run deferred triggers.
        can_fail = end != b"ROLLBACK" and self.session.pgconn.transaction_status != INERROR
        return (DISCARD_PLANS, end, DISCARD_PLANS) if can_fail else (end, DISCARD_PLANS)

    def must_discard_plans(self) -> bool:
        """Return whether this loan and a pooler's other clients must not use one another's cached plans."""
        if not self.session.is_shared:
            return False
        self.notice_new_dates()
        return self.has_own_plans or bool(self.local and self.local.changes_dates)

    def notice_new_dates(self) -> None:
        """Note whether the application's own code has changed the time zone or the format of dates."""
        if self._dates_before_call is not None and (dates := self._dates()) != self._dates_before_call:
            self._dates_before_call, self.has_own_plans, self.has_unfit_plans = dates, True, True

    def _dates(self) -> object:
        status = self.session.pgconn.parameter_status
        return status(b"TimeZone"), status(b"DateStyle"), status(b"IntervalStyle")

    def unwound(self) -> None:
        """Note that a transaction or a savepoint may have been rolled back."""
        if self.settings:
            self.settings.has_unwound = True
        if self.traces:
            self.traces.unwound()

    def note_failure(self, error: psycopg.Error) -> None:
        self.unwound()
        self.session.statements.note_failure(error)

    def nothing_pending(self) -> None:
        """Note that no write is waiting for a commit."""
        self.is_write_pending = self.is_notify_pending = self.is_procedure_pending = False
        self.guards = ()

    def note_commit(self, conn: Any) -> None:
        """Tell the scopes that the loan has committed a write, or may have."""
        if not (conn.read_only or self.is_apart):
            for scope in {current_scope(), self.scope, self.also_told}:
                if scope is not None:
                    scope.note_commit(self.session.family, conn)

    def write_refused(self, conn: Any) -> None:
        """Decide whether the server's role is why a write was refused, and not the loan's read-only mode."""
        session = self.session
        is_meant = self.settings is not None and "default_transaction_read_only" in self.settings.values
        if session.route.has_pooler:  # what it reports may be the greeting of another server
            self.is_demoted |= not (conn.read_only or is_meant)
        elif session.pgconn.parameter_status(b"in_hot_standby") == b"on":
            self.is_demoted = True
        elif session.was_writable:
            self.is_demoted |= not (session.is_writable or is_meant)

    def deadline_struck(self, report: str) -> None:
        self.deadline_report = self.deadline_report or report
