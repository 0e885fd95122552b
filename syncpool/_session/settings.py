"""Keeps a loan under the settings that its checkout and its caller's scope ask for."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import psycopg

from .._runtime.scope import AMBIGUOUS, Scope, current_scope, refuse_if_undone
from .._sql.reader import Change, Effects
from .._sql.settings import (
    DATE_FORMATS,
    IDENTITY,
    QUOTING,
    affects_plans,
    apply_sql,
    normalized,
    relevant,
    set_sql,
)
from .local_settings import LocalSettings
from .protocol import IDLE, INERROR
from .reset import DISCARD_PLANS

_READ_BY_CLIENT = frozenset(name.lower() for name in (*DATE_FORMATS, *QUOTING))


def follow(loan: Any) -> Sequence[bytes]:
    """Bring a loan under the settings that are now in force. Return what must be sent for that at once."""
    if loan.rollback:
        refuse_if_undone(loan.rollback)
    scope, origin = (None, None) if loan.is_apart else (current_scope(), loan.scope)
    family = loan.session.family
    wanted: dict[str, str] = {}
    if scope is not None:
        if scope.unit.losses:
            refuse_after_loss(scope.unit, family)
        wanted = scope.settings_for(family)
    # A connection that is handed to another thread keeps its tenant, but takes none into another request.
    if (
        origin not in (None, scope)
        and loan.keeper != threading.get_ident()
        and not (scope and scope.unit.is_request and scope.unit is not origin.unit)
    ):
        wanted = {**origin.settings_for(family, is_handed_on=True), **wanted}
        if AMBIGUOUS in wanted.values():
            raise psycopg.ProgrammingError(
                "use_settings() has given one setting several values in this request, and this thread is in "
                "none of its contexts, so the statement was not sent. Run the thread in a copy of the "
                "caller's context, as asyncio.to_thread() and contextvars.copy_context().run() do."
            )
    if own := loan.own_settings:
        # The loan's own settings prevail over the blocks that were open at its checkout, not later ones.
        later = {name: value for name, value in wanted.items() if loan.first_settings.get(name) != value}
        wanted = {**wanted, **normalized(own), **later}
    if loan.defaults:
        wanted = {**loan.defaults, **wanted}
    return loan.take_settings().change(loan, wanted) if wanted or loan.settings else ()


def refuse_after_loss(unit: Scope, family: object) -> None:
    if what := unit.losses.get(family):
        raise psycopg.ProgrammingError(
            f"this request's SQL made {what}, which has been lost with its transaction or its connection, so "
            "further queries would run without it. Give settings to use_settings(), which applies them to "
            "every loan of the request. Take a lock in the code that needs it, or with pool.lock()."
        )


class LoanSettings:
    """What one loan runs under, on top of the pool's settings."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self.values: dict[str, str] = {}
        #: Every name that it has had.
        self.names: tuple[str, ...] = ()
        #: Those whose values have yet to be sent, or may still be rolled back.
        self._unsure: set[str] = set()
        #: The statements that last applied `values`, and the same until they have run. Nothing may run first.
        self.steps: tuple[bytes, ...] = ()
        self.unsent: tuple[bytes, ...] = ()
        #: psycopg must hear of `unsent` before it writes a statement.
        self.is_urgent = False
        #: They were changed inside a transaction, and since then something may have been rolled back.
        self.is_provisional = self.has_unwound = False
        #: The values under which each open server-side cursor was declared, by its quoted name.
        self.of_cursors: dict[bytes, dict[str, str]] = {}

    @property
    def may_be_undone(self) -> bool:
        return self.is_provisional and self.has_unwound

    def change(self, loan: Any, wanted: dict[str, str]) -> Sequence[bytes]:
        """Go over to other values. Return what the caller must send at once, which is nothing if idle."""
        session = self._session
        status = session.pgconn.transaction_status
        is_idle = status == IDLE and not loan.is_unsynced
        if wanted == self.values and not (self.is_provisional and (is_idle or self.has_unwound)):
            return ()
        if status == INERROR:  # nothing but a rollback can run
            self.is_provisional = self.has_unwound = True
            return ()
        changed = {name for name in (*self.values, *wanted) if self.values.get(name) != wanted.get(name)}
        own = loan.traces.own_names if loan.traces and not loan.is_sandbox else set()
        for name in changed & wanted.keys():
            if name.startswith("default_transaction_") and not (is_idle or loan.is_sandbox):
                raise psycopg.ProgrammingError(
                    f"use_settings() can't change {name} for a transaction that has begun, so this statement "
                    "was not sent. Commit first, or apply it before the transaction's first statement."
                )
            if name in own:
                raise psycopg.ProgrammingError(
                    f"this loan's own SQL has set {name}, and use_settings() could not put that value back, "
                    "so this statement was not sent. Make both settings with use_settings()."
                )
        names = [*dict.fromkeys((*self.names, *wanted))]
        names.sort(key=lambda name: name in IDENTITY and 1 + IDENTITY.index(name))
        self._unsure = changed | self._unsure if self.is_provisional or self.unsent else changed
        due, base = self._unsure if self.may_be_undone else self._unsure - (own - changed), session.settings
        if "session_authorization" in due:  # setting it takes the role away
            due = due | {"role"}
        values = {name: wanted.get(name, base.get(name)) for name in names if name in due}
        if session.is_shared:
            loan.local = LocalSettings(both, session.pgconn) if (both := {**base, **wanted}) else None
        elif is_idle:
            discard = (DISCARD_PLANS,) * any(map(affects_plans, values))
            # They are committed at once, so that a rollback of the borrower's doesn't undo them.
            self.steps = self.unsent = (apply_sql(values), *discard, b"begin", b"commit") if values else ()
            self.is_urgent = not _READ_BY_CLIENT.isdisjoint(values)
        before, after = relevant(self.values), relevant(wanted)
        if before != after:
            has_new_plans = any([affects_plans(name) for name, _ in {*before} ^ {*after}])
            loan.settings_changed(after or None, has_new_plans, not is_idle)
        self.values, self.names = wanted, tuple(names)
        self.is_provisional, self.has_unwound = not is_idle, False
        if is_idle:
            return ()
        return [set_sql(name, value, local=session.is_shared) for name, value in values.items()]

    def set_again(self, names: set[str]) -> None:
        """Have the next statement find these settings as the pool and the scope have them."""
        self._unsure = names | self._unsure if self.is_provisional or self.unsent else names
        self.names, self.is_provisional, self.has_unwound = (*self.names, *names), True, False

    def before_control(self, effects: Effects) -> None:
        """Take in SQL that begins or ends a transaction or a savepoint."""
        if self.is_provisional and effects.count > 1:
            raise psycopg.ProgrammingError(
                "use_settings() has changed a setting inside this transaction, and this SQL could undo that "
                "and go on. It was not sent. Send its statements one by one."
            )
        self.has_unwound = True

    def undone_by(self, changes: list[Change]) -> Mapping[str, tuple[str, bool]]:
        """Return the settings of the pool and the loan that these changes leave at the server's default."""
        ours = {**self._session.settings, **self.values}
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
