"""psycopg's cache of prepared statements, extended to tell the pool what a session runs."""

from __future__ import annotations

import re

from psycopg._preparing import Prepare, PrepareManager
from psycopg._queries import PostgresQuery

_DEALLOCATES = re.compile(rb"\s*(?:discard\s+all|deallocate\s+(?:prepare\s+)?all)\b", re.I).match


class Statements(PrepareManager):
    #: The SQL most recently sent through a cursor on this loan.
    last = b""
    #: While `configure` runs: every statement and parameter that it sends.
    transcript: list[bytes] | None = None
    #: The server holds statements that the cache has forgotten.
    orphans = False

    def get(self, query: PostgresQuery, prepare: bool | None = None) -> tuple[Prepare, bytes]:
        self.last = query.query
        if self.transcript is not None:
            self.transcript += [query.query, *(bytes(param) for param in query.params or () if param)]
        if _DEALLOCATES(query.query):  # psycopg notices these by itself only from 3.3.11
            self.forget()
            prepare = False
        return PrepareManager.get(self, query, prepare)

    def forget(self) -> None:
        """Use no statement prepared so far. Names are never reused, so the server can drop them later."""
        if self._names or self._to_flush:
            self.orphans = True
        self._names.clear()
        self._counts.clear()
        self._to_flush.clear()

    def take_cleanup(self) -> bytes:
        """Give the SQL that brings the server in line with the cache, which the caller must send."""
        if not (self.orphans or self._to_flush):
            return b""
        self.forget()
        self.orphans = False
        return b"deallocate all;"
