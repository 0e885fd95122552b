"""psycopg's cache of prepared statements, extended to tell the pool what a loan's SQL may have done."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import psycopg
from psycopg._preparing import Prepare, PrepareManager
from psycopg.abc import Buffer
from psycopg.pq.abc import PGconn

from .._sql import reader
from .._sql.reader import NOTHING, Change, Effects
from .._sql.settings import IDENTITY, affects_plans, affects_statements
from . import protocol
from .traces import Traces

DISCARD_PLANS = b"discard plans"
DISCARD_SEQUENCES = b"discard sequences"

#: The scope of a loan whose own SQL has changed what names or literals mean. Nothing is prepared in it, since
#: the change can end with any transaction or savepoint.
UNSETTLED = object()
#: In these encodings, the second byte of a character can look like a backslash.
_AMBIGUOUS_ENCODINGS = (b"SJIS", b"SHIFT_JIS_2004", b"BIG5", b"GBK", b"GB18030", b"UHC", b"JOHAB")
#: A value that its type can't read, or can't hold.
_BAD_VALUE = ("22P02", "22003", "22007")
_CURSOR_NAME = re.compile(rb'DECLARE ((?:"[^"]*")+)').match
_NO_CURSORS: Mapping[bytes, Mapping[str, str]] = {}
_NAMES = {
    "setting": "the setting",
    "lock": "the advisory lock",
    "temp": "the temporary table",
    "cursor": "the cursor",
    "listen": "the LISTEN",
    "prepare": "the PREPARE",
    "dblink": "the dblink connection",
}
_PREPARED, _UNPREPARED = Prepare.YES, Prepare.NO  # enum members are slow to look up


class Query(Protocol):
    """A statement that psycopg has made ready to send."""

    query: bytes
    types: tuple[int, ...]
    params: Sequence[Buffer | None] | None


class Statements(PrepareManager):
    """Takes the place of a connection's `original` cache, with all that it holds."""

    #: Changes when any session finds that a migration has made a statement stale, as the others' then are.
    schema_mark = b""

    def __init__(self, pgconn: PGconn, original: PrepareManager | None = None) -> None:
        super().__init__()
        self.pgconn = pgconn
        #: The server holds statements that the cache has forgotten.
        self.has_orphans = False
        #: The session may hold an earlier loan's currval().
        self.has_old_currval = False
        #: A loan has called currval() or lastval(), so others will.
        self.reads_sequences = False
        self._transcript: list[bytes] | None = None
        self.configured_limits = self.prepare_threshold, self.prepared_max
        #: The settings that a RESET must go back to, other than the loan's own.
        self.pool_settings: Mapping[str, str] = {}

        # All that follows is of the present loan.
        self._loan_settings: Mapping[str, str] = {}
        #: What the SQL that was last sent through a cursor may do.
        self.last = NOTHING
        self._was_last_prepared = False
        #: The settings that it takes back to their defaults, each with its value and whether that is local.
        self.undone: dict[str, tuple[str, bool]] = {}
        #: The loan may have written: by now, before the last statement, and in the open transaction.
        self.has_written = self._had_written = self.is_write_pending = False
        #: Among what is pending there is a NOTIFY, or a procedure that can commit by itself.
        self.is_notify_pending = self.is_procedure_pending = False
        #: Stands for what names and literals mean: in the last statement, and from the next one on.
        self.scope: object = None
        self.next_scope: object = None
        #: The loan may make plans that suit no other, and the server may hold some that don't suit this one.
        self.has_own_plans = self._has_unfit_plans = False
        #: The date formats from before the loan first called the application's own code.
        self._dates_before_call: object = None
        #: What the loan may have left that the usual reset doesn't clear.
        self.leftovers: frozenset[str] = frozenset()
        self.traces: Traces | None = None
        #: The settings under which each open server-side cursor was declared, by its quoted name.
        self.cursor_settings: Mapping[bytes, Mapping[str, str]] = _NO_CURSORS
        #: The statement of `query()`, as it was given, if the reset follows it.
        self._final: object = None
        #: Its settings were changed inside a transaction, and since then something may have been rolled back.
        self.is_provisional = self.has_unwound = False
        for name, value in () if original is None else vars(original).items():
            setattr(self, name, value)  # `vars(self)` would make every later access slower

    def key(self, query: Query) -> Any:  # type: ignore[override]
        """Return what a statement is cached under.

        The server fixes parameter types and literals when it prepares a statement. So one that was prepared
        for another tenant's schema, or in another time zone, must not be reused.
        """
        return query.query, query.types, self.scope, self._dates(), self.schema_mark

    def get(self, query: Query, prepare: bool | None = None) -> tuple[Prepare, bytes]:
        """Return whether to prepare a statement, and its name. One that is prepared counts as used."""
        if prepare is False or self.prepare_threshold is None or self.scope is UNSETTLED:
            self._was_last_prepared = False
            return _UNPREPARED, b""
        if self._names and (name := self._names.get(key := self.key(query))):
            self._names.move_to_end(key)
            decision = _PREPARED
        else:
            decision, name = PrepareManager.get(self, query, prepare)  # type: ignore[arg-type]
        # Behind a pooler, even a statement that this session prepares now may be an old one on the server.
        self._was_last_prepared = bool(name)
        return decision, name

    def maybe_add_to_cache(self, query: Query, prep: Prepare, name: bytes) -> Any:
        """Record a statement. Every class of cursor calls this, once it has sent one and before it waits."""
        if self._transcript is not None:
            self._transcript += [query.query, *(bytes(param) for param in query.params or () if param)]
        if self.last.deallocates:  # psycopg notices this by itself only from 3.3.11
            self.forget()
            return None
        if prep is _PREPARED or self.scope is UNSETTLED:  # `get` has dealt with these
            return None
        return PrepareManager.maybe_add_to_cache(self, query, prep, name)  # type: ignore[arg-type]

    def admit(self, query: Query, given: object = None) -> None:
        """Read a statement that is about to be sent, and note what it may do. Raise if it must not be."""
        sql, status = query.query, self.pgconn.parameter_status
        has_escapes = b"\\" in sql and status(b"standard_conforming_strings") == b"off"
        is_ambiguous = not sql.isascii() and status(b"client_encoding") in _AMBIGUOUS_ENCODINGS
        text = (
            sql.decode(protocol.encoding(self.pgconn), "replace") if is_ambiguous else sql.decode("latin-1")
        )
        effects = reader.read(text, has_escapes)
        self.scope = self.next_scope
        if self._dates_before_call is not None:
            self.notice_new_dates()
        if effects.touches_session or effects.controls:
            changes = [change.bind(query.params) for change in effects.changes]
            if given is not None and self._is_final(given):
                _refuse_if_pointless(text, effects, changes)
            self._follow(effects, changes)
            if effects.ends and self.traces:
                self.traces.transaction_ended()
            if effects.touches_session:
                self.take_traces().note(sql, effects, changes)
        if effects.command == "declare" and (declared := _CURSOR_NAME(sql)):
            self.cursor_settings = {**self.cursor_settings, declared[1]: self._loan_settings}
        self.last, self._was_last_prepared, self._had_written = effects, False, self.has_written
        if effects.writes:
            self.has_written = self.is_write_pending = True
            self.is_notify_pending |= effects.notifies
            self.is_procedure_pending |= effects.is_procedure

    def take_traces(self) -> Traces:
        """Return `traces`, which is made when it is first needed."""
        self.traces = self.traces or Traces()
        return self.traces

    def cursor_closed(self, name: bytes) -> None:
        self.cursor_settings = {other: each for other, each in self.cursor_settings.items() if other != name}
        if self.traces:
            self.traces.cursor_closed()

    def drop_traces(self) -> None:
        self.traces = None

    def end_with(self, query: object) -> None:
        self._final = query

    def _is_final(self, given: object) -> bool:
        """Return whether this is the statement of `query()`, to which a tracer may have added a comment."""
        final = self._final
        return given is final or (isinstance(given, str) and isinstance(final, str) and final in given)

    def unwound(self) -> None:
        """Note that a transaction or a savepoint may have been rolled back."""
        self.has_unwound = True
        if self.traces:
            self.traces.unwound()

    def write_began(self) -> None:
        """Note that a write is waiting for its commit."""
        self.is_write_pending = True

    def transaction_ended(self) -> None:
        """Note that no write is waiting for a commit."""
        self.is_write_pending = self.is_notify_pending = self.is_procedure_pending = False

    def _follow(self, effects: Effects, changes: list[Change]) -> None:
        if effects.controls and self.is_provisional and effects.count > 1:
            raise psycopg.ProgrammingError(
                "use_settings() has changed a setting inside this transaction, and this SQL could undo that "
                "and go on. It was not sent. Send its statements one by one."
            )
        self.has_unwound |= effects.controls
        if effects.unwinds:
            self.unwound()
        self.undone.update(self._undone_by(changes))
        if effects.unwinds and effects.ends:
            self.transaction_ended()
        self.reads_sequences |= effects.reads_sequence
        if effects.is_opaque:
            self._dates_before_call = self._dates_before_call or self._dates()
            self.leftovers |= {"prepare", "seed"}  # which the reset can look for, or clear, at little cost
            if self.next_scope is not UNSETTLED:
                self.next_scope = object()  # what is prepared from here on serves this loan alone
        if effects.makes_temporary or [change for change in changes if affects_statements(change.name)]:
            self.next_scope = UNSETTLED
        if [change for change in changes if affects_plans(change.name)]:
            self.has_own_plans = self._has_unfit_plans = True
        self.leftovers |= {*effects.leftovers}

    def _undone_by(self, changes: list[Change]) -> dict[str, tuple[str, bool]]:
        """Return the settings of the pool and the loan that these changes leave at the server's default."""
        if not [change for change in changes if change.is_reset]:
            return {}
        given = {**self.pool_settings, **self._loan_settings}
        ours = {name.lower(): value for name, value in given.items()}
        undone: dict[str, tuple[str, bool]] = {}
        for change in changes:
            names = {"all": ours.keys() - {*IDENTITY}, "session_authorization": IDENTITY}.get(change.name)
            for name in [name for name in ours if name in (names or (change.name,))]:
                if not change.is_reset:
                    undone.pop(name, None)
                elif change.is_followed and name != "application_name":
                    raise psycopg.ProgrammingError(
                        f"this SQL resets {name}, and its next statement would run before the pool could put "
                        "back the value from `settings` or `configure`. Send the RESET by itself."
                    )
                else:
                    undone[name] = ours[name], change.is_local
        return undone

    def take_undone(self) -> dict[str, tuple[str, bool]]:
        """Return `undone`, and forget it."""
        undone, self.undone = self.undone, {}
        return undone

    def take_preamble(self, effects: Effects) -> tuple[bytes, ...]:
        """Return what must run ahead of a statement, so that it meets nothing of an earlier loan's."""
        steps: tuple[bytes, ...] = ()
        # DISCARD takes the transaction's snapshot, so it waits for a statement that would do so anyway.
        if self._has_unfit_plans and effects.takes_snapshot and not _only_sets(effects):
            self._has_unfit_plans, steps = bool(effects.changes), (DISCARD_PLANS,)
        if effects.reads_sequence and self.has_old_currval and not self._had_written:
            self.has_old_currval, steps = False, (*steps, DISCARD_SEQUENCES)
        return steps

    def notice_new_dates(self) -> None:
        """Note whether the application's own code has changed the time zone or the format of dates."""
        if self._dates_before_call is not None and (dates := self._dates()) != self._dates_before_call:
            self._dates_before_call, self.has_own_plans, self._has_unfit_plans = dates, True, True

    def _dates(self) -> object:
        status = self.pgconn.parameter_status
        return status(b"TimeZone"), status(b"DateStyle"), status(b"IntervalStyle")

    def enter_scope(self, settings: Mapping[str, str], *, is_provisional: bool = False) -> None:
        """Note the settings that the loan runs under from now on, on top of the pool's."""
        before, scope = relevant(self._loan_settings), relevant(settings)
        self._loan_settings, self.is_provisional, self.has_unwound = settings, is_provisional, False
        if self.next_scope is not UNSETTLED and scope != before:
            self.scope = self.next_scope = (scope or None) if self._dates_before_call is None else object()
        if [name for name, _ in {*scope} ^ {*before} if affects_plans(name)]:
            self.has_own_plans, self._has_unfit_plans = True, is_provisional

    def adopt_pool_settings(self, settings: Mapping[str, str]) -> None:
        self.pool_settings = settings

    def sequences_reset(self, *, were_discarded: bool) -> None:
        self.has_old_currval = not were_discarded

    def command_sent(self) -> None:
        """Note that psycopg is sending a command of its own, such as COMMIT."""
        self.last, self._was_last_prepared = NOTHING, False

    @contextmanager
    def recording(self, transcript: list[bytes]) -> Iterator[None]:
        """Add every statement and parameter that is sent to `transcript`."""
        self._transcript = transcript
        try:
            yield
        finally:
            self._transcript = None

    def set_up_ended(self) -> None:
        """Keep the limits that `configure` has chosen, for every loan to start from."""
        self.configured_limits = self.prepare_threshold, self.prepared_max
        self.detach()
        self.loan_ended()

    def detach(self) -> None:
        """Forget what a connection object has set, and the statement that it sent last."""
        self.prepare_threshold, self.prepared_max = self.configured_limits
        self.last = NOTHING

    def loan_ended(self) -> None:
        self.has_written = self.is_write_pending = self.is_notify_pending = self.is_procedure_pending = False
        self.traces, self._final, self.is_provisional = None, None, False
        self.cursor_settings = _NO_CURSORS
        if (
            self.next_scope is not None
            or self._loan_settings
            or self.leftovers
            or self.undone
            or self.has_own_plans
        ):
            self._loan_settings, self.undone, self.leftovers = {}, {}, frozenset()
            self.scope = self.next_scope = self._dates_before_call = None
            self.has_own_plans = self._has_unfit_plans = False

    def forget(self, *, server_may_hold_more: bool = False) -> None:
        """Use no statement prepared so far. Names are never reused, so the server can drop them later."""
        if self._names or self._to_flush or server_may_hold_more:
            self.has_orphans = True
        self._names.clear()
        self._counts.clear()
        self._to_flush.clear()

    def note_if_stale(self, error: psycopg.Error) -> bool:
        """Return whether the statement that was last sent failed only because its prepared form is stale."""
        if not (self._was_last_prepared and is_stale(error)):
            return False
        self.note_failure(error)
        return True

    def note_failure(self, error: psycopg.Error) -> None:
        """Stop using the prepared statements that an error casts doubt on.

        A parameter keeps the type that it was prepared with. After a migration that type may be gone, which
        is an error of class XX, or fit its column no more (42), or not take the new values (22).
        """
        self.unwound()
        state = error.sqlstate or ""
        is_misfit = self._was_last_prepared and state.startswith(("42", "XX")) and state != "42501"
        if is_misfit or state in ("0A000", "26000") or (self._was_last_prepared and state in _BAD_VALUE):
            self.forget()
        if is_misfit or is_stale(error):
            Statements.schema_mark = os.urandom(8)  # a pooler shares statements between processes

    def prepared_in_vain(self) -> None:
        """Note that the server may have prepared a statement that never reached the cache."""
        self.has_orphans = True

    def all_deallocated(self) -> None:
        """Note that the server holds no statement any more, or none that is this session's to drop."""
        self.forget()
        self.has_orphans = False

    def needs_cleanup(self) -> bool:
        """Return whether the server holds statements that the cache has dropped."""
        return self.has_orphans or bool(self._to_flush)


def is_stale(error: psycopg.Error) -> bool:
    """Return whether the server would not start a prepared statement, whose columns have changed."""
    diag = error.diag
    return error.sqlstate == "0A000" and diag.source_function == "RevalidateCachedQuery" and not diag.context


def _refuse_if_pointless(sql: str, effects: Effects, changes: list[Change]) -> None:
    """Raise if a statement is there to leave something on a session that is reset straight after it."""
    left: list[str] = [each for each in effects.leftovers if each != "seed" and not effects.unlocks]
    if _only_sets(effects) and "from" not in sql.lower():
        left += ["setting" for change in changes if not (change.is_local or change.is_reset)]
    if left and effects.command != "do":
        raise psycopg.ProgrammingError(
            f"query() returns its connection at once, and {_NAMES[left[0]]} would end there, so this SQL was "
            "not sent. Keep a connection with `with pool.connection()`, or for a setting use use_settings()."
        )


def _only_sets(effects: Effects) -> bool:
    return effects.count == 1 and bool(effects.changes) and not effects.writes


def relevant(settings: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """Return those of `settings` that can change what a statement means, or how it is planned."""
    return tuple([item for item in settings.items() if affects_statements(item[0])])
