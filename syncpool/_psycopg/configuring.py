"""Watches over the connection that logged in, while the user's `configure` has it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.abc import PQGen

from .._runtime.clock import Clock
from . import protocol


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
