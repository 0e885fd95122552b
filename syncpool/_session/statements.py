"""psycopg's cache of prepared statements, made to keep apart those that only look alike."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from typing import Any, Protocol

import psycopg
from psycopg._preparing import Prepare, PrepareManager
from psycopg.pq.abc import PGconn, PGresult

from .._sql.settings import DATE_FORMATS, QUOTING

#: The meaning of names in a loan whose own SQL has changed it. Nothing is prepared there, since the change
#: can end with any transaction or savepoint.
UNSETTLED = object()
PREPARED, UNPREPARED = Prepare.YES, Prepare.NO  # enum members are slow to look up
#: A value that its type can't read, or can't hold.
_BAD_VALUE = ("22P02", "22003", "22007")
#: What PgBouncer can carry from a client's login to each of its transactions.
_CARRIED = tuple(name.encode() for name in (*DATE_FORMATS, *QUOTING, "search_path"))
#: After a command with one of these tags, psycopg empties its cache.
_EMPTYING = (b"DROP", b"ALTER", b"ROLLBACK", b"DISCARD ALL", b"DEALLOCATE ALL")


class Query(Protocol):
    """A statement that psycopg has made ready to send."""

    query: bytes
    types: tuple[int, ...]
    params: Any


class Statements(PrepareManager):
    """The server fixes a statement's types and literals when it prepares it. So one that was prepared for
    another tenant's schema, or in another time zone, must not be reused.

    From 1.21, PgBouncer keeps one statement on the server for each text, whichever client prepared it. So
    where sessions are shared, `shared_meaning` stands for the pool's settings, and the text gets a comment
    that stands for all the settings in force.
    """

    #: Changes when any session finds that a migration has made a statement stale, as the others' then are.
    schema_mark = b""

    def __init__(self, pgconn: PGconn, shared_meaning: object = None) -> None:
        super().__init__()
        self._status = pgconn.parameter_status
        self._shared_meaning = shared_meaning
        #: Stands for what names and literals mean in the statement that is about to be sent.
        self.meaning: object = None
        self.was_last_prepared = False
        #: The server holds statements that the cache has forgotten.
        self.has_orphans = False
        self._prepared_count = 0
        #: Ends each name, so that a forgotten statement's is never used again.
        self._epoch = 0
        #: The comment that was last added to a statement.
        self._tag = b""

    @property
    def is_full(self) -> bool:
        """Whether a new statement may push another out, which then has to be dropped."""
        return self._prepared_count > self.prepared_max

    def key(self, query: Query) -> Any:  # type: ignore[override]
        status = self._status
        if self._shared_meaning is None:
            reported: Any = status(b"TimeZone"), status(b"DateStyle"), status(b"IntervalStyle")
        else:
            reported = self._shared_meaning, *map(status, _CARRIED)
        return query.query, query.types, self.meaning, self.schema_mark, reported

    def get(self, query: Query, prepare: bool | None = None) -> tuple[Prepare, bytes]:
        """Return whether to prepare a statement, and its name. Any comment stays until it has been sent."""
        if self.meaning is UNSETTLED:
            prepare = False
        decision, name = PrepareManager.get(self, query, prepare)  # type: ignore[arg-type]
        # Behind a pooler, even a statement that this session prepares now may be an old one on the server.
        self.was_last_prepared = bool(name)
        if decision is PREPARED or decision is UNPREPARED:
            return decision, name
        self._prepared_count += 1
        if self._shared_meaning is not None:
            digest = hashlib.sha256(ascii(self.key(query)[2:]).encode()).hexdigest()[:24]
            self._tag = b"\n/* syncpool %s */" % digest.encode()
            query.query += self._tag
        return decision, b"%s_%d" % (name, self._epoch)

    def maybe_add_to_cache(self, query: Query, prep: Prepare, name: bytes) -> Any:
        if self._tag:
            query.query, self._tag = query.query.removesuffix(self._tag), b""
        if self.meaning is UNSETTLED:
            return None
        return PrepareManager.maybe_add_to_cache(self, query, prep, name)  # type: ignore[arg-type]

    def validate(self, key: Any, prep: Prepare, name: bytes, results: Sequence[PGresult]) -> None:
        """Take in a statement's results, and have the return finish any emptying of the cache.

        psycopg may put off its DEALLOCATE ALL until after the next statement. If that were another loan's,
        and had just been prepared, it would be dropped from the server and stay in the cache.
        """
        if self._prepared_count and self._shared_meaning is None:
            for result in results:
                self.has_orphans |= (result.command_status or b"").startswith(_EMPTYING)
        PrepareManager.validate(self, key, prep, name, results)

    def forget(self, *, server_may_hold_more: bool = False) -> None:
        """Use no statement prepared so far. The server can drop them later."""
        self.has_orphans |= bool(self._prepared_count) or server_may_hold_more
        self._prepared_count = 0
        self._epoch += 1
        PrepareManager.__init__(self)  # which leaves the two limits as they are

    def all_deallocated(self) -> None:
        """Note that the server holds no statement any more, or none that is this session's to drop."""
        self.forget()
        self.has_orphans = False

    def note_failure(self, error: psycopg.Error) -> None:
        """Stop using the prepared statements that an error casts doubt on.

        A parameter keeps the type that it was prepared with. After a migration that type may be gone, which
        is an error of class XX, or fit its column no more (42), or not take the new values (22).
        """
        state = error.sqlstate or ""
        is_misfit = self.was_last_prepared and state.startswith(("42", "XX")) and state != "42501"
        if is_misfit or state in ("0A000", "26000") or (self.was_last_prepared and state in _BAD_VALUE):
            self.forget()
        if is_misfit or is_stale(error):
            Statements.schema_mark = os.urandom(8)  # a pooler shares statements between processes


def is_stale(error: psycopg.Error) -> bool:
    """Return whether the server would not start a prepared statement, whose columns have changed."""
    diag = error.diag
    return error.sqlstate == "0A000" and diag.source_function == "RevalidateCachedQuery" and not diag.context
