"""Watches over the connection that logged in, while the user's `connect` or `configure` has it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import psycopg

from .._runtime.clock import Clock
from . import guards, protocol
from .statements import Query

_TRANSCRIPT = "syncpool transcript"


def connect_recording(base: type, conninfo: str, **kwargs: Any) -> psycopg.Connection[Any]:
    """Call a class's own `connect`, and keep what it sends for `take_transcript`."""
    return _recording_class(base).connect(conninfo, **kwargs)  # type: ignore[no-any-return]


def record(conn: Any) -> None:
    """Keep each statement and parameter that is sent from now on."""
    transcript, manager = vars(conn).setdefault(_TRANSCRIPT, []), conn._prepared

    def add(query: Query, *args: Any) -> Any:
        transcript.extend([query.query, *(bytes(param) for param in query.params or () if param)])
        return type(manager).maybe_add_to_cache(manager, query, *args)

    manager.maybe_add_to_cache = add  # every class of cursor calls this for what it has sent


def take_transcript(conn: Any) -> list[bytes]:
    """Stop recording, and return what has been sent."""
    vars(conn._prepared).pop("maybe_add_to_cache", None)
    return vars(conn).pop(_TRANSCRIPT, [])  # type: ignore[no-any-return]


@contextmanager
def refusing_lasting_sql(conn: Any) -> Iterator[None]:
    """Have the connection's cursors raise for SQL that would stay on a session which a pooler shares."""
    usual = conn.cursor_factory

    def _convert_query(cursor: Any, *args: Any) -> Any:
        query = usual._convert_query(cursor, *args)
        effects = guards.read(query.query, conn.pgconn)
        guards.refuse_if_lasting(effects, [change.bind(query.params) for change in effects.changes])
        return query

    guarded = conn.cursor_factory = type(usual.__name__, (usual,), {"_convert_query": _convert_query})
    yield
    if conn.cursor_factory is guarded:
        conn.cursor_factory = usual


@cache
def _recording_class(base: type) -> Any:
    """Return a stand-in for `base` whose `connect` makes a plain instance of `base`, and records its SQL.

    The connection is made inside `connect`, so the call of the class is the only chance to get at it.
    """

    def make(cls: type, *args: Any, **kwargs: Any) -> Any:
        record(conn := base(*args, **kwargs))
        return conn

    meta: Any = type("Recording", (type(base),), {"__call__": make})
    stand_in = meta(base.__name__, (base,), {"__slots__": (), "__module__": base.__module__})
    meta.__setattr__ = lambda cls, name, value: setattr(base, name, value)  # `connect` may keep state there
    return stand_in


@contextmanager
def limiting_waits(conn: psycopg.Connection[Any], limit: float) -> Iterator[None]:
    """Raise `NoAnswer` from any one wait for the server that takes over `limit` seconds."""
    wait = conn.wait

    def timed_wait(gen: protocol.Exchange[Any], *args: Any, **kwargs: Any) -> Any:
        return wait(protocol.until(gen, Clock.now() + limit), *args, **kwargs)

    vars(conn)["wait"] = timed_wait
    try:
        yield
    finally:
        del vars(conn)["wait"]
