"""Finds the names of the custom settings that a session's set-up may have made.

The server lists those nowhere. So anything with a dot in it is tried as a name, if it is in the SQL that was
sent, or in the source of a function, trigger or view which that SQL leads to.
"""

from __future__ import annotations

from collections.abc import Iterator

import psycopg
from psycopg.pq.abc import PGconn

from .._runtime.clock import Clock
from .._sql.custom_names import Findings, find
from .._sql.settings import literal
from ..errors import ConnectionRejected
from . import protocol

# The server's own objects have OIDs below 16384. Hex keeps the text clear of the client encoding.
_SOURCES = b"""
select pg_catalog.encode(pg_catalog.convert_to(key || ' ' || source, 'UTF8'), 'hex') from (
    select 'function ' || pg_catalog.lower(proname), pg_catalog.pg_get_functiondef(oid)
    from pg_catalog.pg_proc where oid >= 16384 and prokind in ('f', 'p')
        and 'function ' || pg_catalog.lower(proname) = any(%(keys)s)
    union select 'table ' || pg_catalog.lower(relname), pg_catalog.pg_get_functiondef(tgfoid)
    from pg_catalog.pg_trigger join pg_catalog.pg_class as class on class.oid = tgrelid
    where tgfoid >= 16384 and 'table ' || pg_catalog.lower(relname) = any(%(keys)s)
    union select 'view ' || pg_catalog.lower(relname), pg_catalog.pg_get_viewdef(oid)
    from pg_catalog.pg_class where oid >= 16384 and relkind = 'v'
        and 'view ' || pg_catalog.lower(relname) = any(%(keys)s)
) as sources (key, source)
"""
#: The set-up calls these so often that they are not worth a round trip.
_BUILT_IN = {"function set_config", "function current_setting"}


def custom_names(pgconn: PGconn, transcript: list[bytes], limit: float, *, must_find_all: bool) -> set[str]:
    """Return what may be names. With `must_find_all`, raise `ConnectionRejected` if one is computed."""
    names: set[str] = set()
    for place, _, found in reachable(pgconn, transcript, limit):
        if found.hides_name and must_find_all:
            raise _refusal(place)
        names |= found.names
    return names


def reachable(pgconn: PGconn, transcript: list[bytes], limit: float) -> Iterator[tuple[str, str, Findings]]:
    """Yield each text that was sent and the stored code that it leads to, which alone has a place."""
    # Each has where it is, its SQL, and whether its caller may pass it a name that no text holds.
    texts = [("", sent.decode(protocol.encoding(pgconn), "replace"), False) for sent in transcript]
    seen = {(key, is_fed) for key in _BUILT_IN for is_fed in (False, True)}
    while texts:
        references: dict[str, bool] = {}
        for place, text, is_fed in texts:
            found = find(text, is_sent=not place, is_fed=is_fed)
            yield place, text, found
            for key in found.references:
                if (key, found.makes_names) not in seen:
                    seen.add((key, found.makes_names))
                    references[key] = references.get(key, False) or found.makes_names
        texts = [(key, source, references[key]) for key, source in _sources(pgconn, list(references), limit)]


def _sources(pgconn: PGconn, keys: list[str], limit: float) -> Iterator[tuple[str, str]]:
    """Yield the key and the source of each stored object that `keys` name, if the server will show them."""
    if not keys:
        return
    sql = _SOURCES % {b"keys": b"array[%s]" % b",".join(map(literal, keys))}
    try:
        result = protocol.execute(pgconn, sql, Clock.now() + limit)
    except (psycopg.ProgrammingError, psycopg.NotSupportedError, psycopg.DataError):
        return
    for row in range(result.ntuples):
        if text := result.get_value(row, 0):  # it is NULL for an object that has just been dropped
            kind, name, source = bytes.fromhex(text.decode()).decode().split(" ", 2)
            yield f"{kind} {name}", source


def _refusal(place: str) -> ConnectionRejected:
    where = f", in the {place.replace('table ', 'trigger of table ')}," if place else ""
    return ConnectionRejected(
        f"`configure` or the connect() of connection_class makes a setting{where} under a name that the "
        "server computes or reads from a table. The pool can't learn that name, so the reset after each loan "
        "would clear the setting. Work the name out in Python and pass it whole to set_config(), put the "
        "setting in `settings`, or pass reset_session=False."
    )
