"""Watches over the connection that logged in, while the user's `connect` or `configure` has it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import psycopg
from psycopg.abc import PQGen

from .._runtime.clock import Clock
from . import protocol

_TRANSCRIPT = "syncpool transcript"


def connect_recording(base: type, conninfo: str, **kwargs: Any) -> psycopg.Connection[Any]:
    """Call a class's own `connect`, and keep what it sends for `take_transcript`."""
    conn: psycopg.Connection[Any] = _recording_class(base).connect(conninfo, **kwargs)
    vars(conn._prepared).pop("maybe_add_to_cache", None)
    return conn


def take_transcript(conn: psycopg.Connection[Any]) -> list[bytes]:
    """Return the statements and parameters that the `connect` of the connection's class has sent."""
    transcript: list[bytes] = vars(conn).pop(_TRANSCRIPT, [])
    return transcript


@cache
def _recording_class(base: type) -> Any:
    """Return a stand-in for `base` whose `connect` makes a plain instance of `base`, and records its SQL.

    The connection is made inside `connect`, so the call of the class is the only chance to get at it.
    """

    def make(cls: type, *args: Any, **kwargs: Any) -> Any:
        conn = base(*args, **kwargs)
        transcript: list[bytes] = vars(conn).setdefault(_TRANSCRIPT, [])
        add = conn._prepared.maybe_add_to_cache  # every class of cursor calls this for what it has sent

        def record(query: Any, *args: Any) -> Any:
            transcript.extend([query.query, *(bytes(param) for param in query.params or () if param)])
            return add(query, *args)

        vars(conn._prepared)["maybe_add_to_cache"] = record
        return conn

    meta: Any = type("Recording", (type(base),), {"__call__": make})
    stand_in = meta(base.__name__, (base,), {"__slots__": (), "__module__": base.__module__})
    meta.__setattr__ = lambda cls, name, value: setattr(base, name, value)  # `connect` may keep state there
    return stand_in


@contextmanager
def limiting_waits(conn: psycopg.Connection[Any], limit: float) -> Iterator[None]:
    """Raise `NoAnswer` from any one wait for the server that takes over `limit` seconds."""
    wait = conn.wait

    def timed_wait(gen: PQGen[Any], *args: Any, **kwargs: Any) -> Any:
        return wait(protocol.until(gen, Clock.now() + limit), *args, **kwargs)

    vars(conn)["wait"] = timed_wait
    try:
        yield
    finally:
        del vars(conn)["wait"]
