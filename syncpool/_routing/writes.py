"""Turns a scope's last write into the position that its reads must wait for."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import psycopg

from .._connect.positions import PRIMARY_ONLY, Position
from .._runtime.clock import Clock
from .._runtime.scope import Write
from . import token

_MARGIN = 30
_YEAR = 365 * 86400


def lifetime(max_lag: float, check_interval: float) -> int:
    """Return the seconds after which every replica that serves reads has a write."""
    return math.ceil(min(max_lag + 2 * check_interval + _MARGIN, _YEAR))


def position_of(write: Write | None, seconds: float, ask: Callable[[Any], str]) -> Position | None:
    """Return the position of a write that is younger than `seconds`. `ask` is given its connection."""
    if write is None or Clock.now() - write.at > seconds:
        return None
    # The work is committed, so a failure must not fail the caller. A client may have sent a bad token.
    try:
        if write.token is None:
            write.token = token.write(PRIMARY_ONLY)
            write.token = ask(write.conn and write.conn())
        return token.read(write.token)
    except (psycopg.Error, ValueError):
        return PRIMARY_ONLY


def later(first: Position | None, second: Position) -> Position:
    """Return a position that a replica reaches only when it has reached both."""
    if first is None:
        return second
    return max(first, second) if first[:2] == second[:2] else PRIMARY_ONLY
