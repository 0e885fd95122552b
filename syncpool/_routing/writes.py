"""Turns a scope's last write into a position, and has its reads wait for that."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import psycopg

from .._connect.positions import PRIMARY_ONLY, Position, has_replayed
from .._pool.checkout import binding_deadline, within_deadline
from .._runtime.clock import Clock
from .._runtime.scope import Write, current_scope
from .._session.loan import Loan
from .._session.protocol import INERROR, Exchange
from .._session.transactions import ahead_of_block
from ..errors import NoReplica
from . import token

_MARGIN = 30
_YEAR = 365 * 86400
_REPLAY_POLL = 0.005
#: When a wait first has the primary send the end of its WAL, and how soon again if that can't be done.
_FLUSH_AFTER, _FLUSH_RETRY = 0.05, 0.5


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


class OwnWrites:
    """Holds back the statements of a loan while its replica lacks what the caller's scope has committed."""

    def __init__(self, router: Any, shown: Write | None) -> None:
        self._router = router
        #: The last write that the replica is known to have.
        self.shown = shown
        #: Returns the write to show, for an integration that knows of more than the scope does.
        self.find: Callable[[], Write | None] | None = None

    def wait(self, conn: Any, loan: Loan) -> Exchange[None]:
        """Wait until the replica has the last write. Raises `NoReplica`."""
        router, session = self._router, loan.session
        write = self.find() if self.find else last_write(session.family)
        # In the last two cases the statement is about to fail with an error of its own.
        if write is self.shown or session.pgconn.transaction_status == INERROR or binding_deadline(-math.inf):
            return
        deadline, position = within_deadline(Clock.now() + router.pool.timeout), router._position_of(write)
        if position == PRIMARY_ONLY:  # a new loan could go to the primary, but this one can only ask again
            position = router._present_position()
        is_shown = position is None
        if position and position != PRIMARY_ONLY:
            is_shown = yield from ahead_of_block(conn, loan, self._poll(conn, loan, position, deadline))
        if not is_shown:
            raise NoReplica(
                f"router {router.name!r}: this connection's replica lacks a write that was committed "
                "after the checkout, so the read was not run. After a write, borrow a new connection."
            )
        self.shown = write

    def _poll(self, conn: Any, loan: Loan, position: Position, deadline: float) -> Exchange[bool]:
        """Return whether the replica reaches a position by the deadline."""
        flush_at = Clock.now() + _FLUSH_AFTER
        while not (yield from has_replayed(conn, loan, position)):
            if Clock.now() >= flush_at:
                flush_at = math.inf if self._router._flush_to(position) else Clock.now() + _FLUSH_RETRY
            if Clock.now() + 2 * _REPLAY_POLL >= deadline:
                return False
            time.sleep(_REPLAY_POLL)
        return True


def last_write(family: object) -> Write | None:
    """Return the write that a read in the caller's scope has to show."""
    return None if (scope := current_scope()) is None else scope.unit.writes.get(family)
