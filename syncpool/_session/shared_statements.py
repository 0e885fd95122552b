"""Statements behind a transaction pooler, where the server's session is shared with other clients.

SQL that would leave something on that session is refused.

From 1.21, PgBouncer keeps one prepared statement on the server for each text, whichever client prepared it
and under whatever name. The server fixes its literals and types at the first prepare. So the text gets a
comment that stands for the settings in force, and only transactions that agree on those share a statement.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import psycopg
from psycopg._preparing import Prepare
from psycopg.abc import PQGen

from .._sql.reader import Change, Effects
from .._sql.settings import DATE_FORMATS, PER_TRANSACTION, QUOTING
from .statements import UNSETTLED, Query, Statements, relevant

#: What PgBouncer can carry from a client's login to each of its transactions.
_CARRIED = (*DATE_FORMATS, *QUOTING, "search_path")
#: A RESET of these would lose what the client logged in with, for all its later loans too.
_OF_THE_LOGIN = {"all", "application_name", *(name.lower() for name in (*DATE_FORMATS, *QUOTING))}
#: For each thing that outlives its transaction: what to call it, and what to do in its place.
_LOCAL_FORMS = {
    "setting": (
        "a SET or set_config() for the session",
        "Use SET LOCAL, set_config(..., true) or `settings`",
    ),
    "reset": ("a RESET of what the client logged in with", "Use SET LOCAL ... TO DEFAULT"),
    "temp": ("a temporary table", "Create it ON COMMIT DROP, in the transaction that uses it"),
    "lock": ("a session's advisory lock", "Use pg_advisory_xact_lock() in a transaction"),
    "cursor": ("a cursor WITH HOLD", "Declare it without, and read it inside its transaction"),
    "prepare": ("PREPARE", "Execute the statement itself, with parameters"),
    "listen": ("LISTEN", "Listen on a connection that goes straight to the server"),
    "seed": ("a random seed", "Set it on a connection that goes straight to the server"),
    "dblink": ("a dblink connection", "Give the connection string to dblink() itself"),
}


class OutlivesTransaction(psycopg.ProgrammingError):
    """SQL was not sent, because it would have left something on a session that others share."""


class SharedStatements(Statements):
    def __init__(self, original: Statements, pool_settings: Mapping[str, str]) -> None:
        super().__init__(original.pgconn, original)
        self.adopt_pool_settings(pool_settings)
        self._pool_scope = relevant(pool_settings)
        #: The comment that was last added to a statement.
        self._tag = b""

    def key(self, query: Query) -> Any:  # type: ignore[override]
        return query.query, query.types, self._conditions()

    def get(self, query: Query, prepare: bool | None = None) -> tuple[Prepare, bytes]:
        """Return whether to prepare the statement. If so, its text has the comment until it has been sent."""
        query.query = query.query.removesuffix(self._tag)
        decision, name = super().get(query, prepare)
        if decision is Prepare.SHOULD:
            digest = hashlib.sha256(ascii(self._conditions()).encode()).hexdigest()[:24]
            self._tag = b"\n/* syncpool %s */" % digest.encode()
            query.query += self._tag
        return decision, name

    def maybe_add_to_cache(self, query: Query, prep: Prepare, name: bytes) -> Any:
        query.query = query.query.removesuffix(self._tag)
        return super().maybe_add_to_cache(query, prep, name)

    def maintain_gen(self, conn: Any) -> PQGen[None]:
        # Before 17, libpq drops a statement by SQL, under a name that only the pooler knows.
        if self._to_flush and not psycopg.capabilities.has_send_close_prepared():
            self.forget()
        return super().maintain_gen(conn)

    def _conditions(self) -> object:
        """Return all that decides what a statement would mean if it were prepared now."""
        carried = [self.pgconn.parameter_status(name.encode()) for name in _CARRIED]
        return self._pool_scope, self.scope, self.schema_mark, *carried

    def _follow(self, effects: Effects, changes: list[Change]) -> None:
        lasting: list[str] = [*effects.leftovers]
        for name, is_local, is_reset, _ in changes:
            if not (is_local or name in PER_TRANSACTION or (is_reset and name not in _OF_THE_LOGIN)):
                lasting.append("reset" if is_reset else "setting")
        if lasting:
            what, cure = _LOCAL_FORMS[lasting[0]]
            raise OutlivesTransaction(
                f"{what} would outlive its transaction, and with pooler='transaction' would reach the "
                f"pooler's other clients, so this SQL was not sent. {cure}."
            )
        if effects.goes_on_after_end and (self.pool_settings or self._loan_settings):
            raise psycopg.ProgrammingError(
                "with pooler='transaction', `settings` end with each transaction, so what follows the COMMIT "
                "or ROLLBACK in this SQL would run without them. It was not sent. Send its parts one by one."
            )
        super()._follow(effects, changes)
        if effects.is_opaque:  # no tag can stand for what a function has done
            self.next_scope = UNSETTLED
