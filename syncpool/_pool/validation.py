"""Makes a connection ready for a borrower, or finds out that it is unhealthy.

A caller's deadline ends only that caller's wait. The answer that it was waiting for is left pending, and the
connection goes back to the pool. Only evidence about the connection closes it.
"""

from __future__ import annotations

from collections import deque

import psycopg
from psycopg.pq.abc import PGresult

from .._connect.addresses import Address, reached
from .._runtime.clock import Clock
from .._session.protocol import TICK, NoAnswer
from .._session.release import call_with_connection, leave_check_pending
from .._session.session import Session
from ..errors import one_line
from ..events import CloseReason
from .canary import Canary
from .connector import Connector
from .records import Entry, Waiter

# A connection is taken for frozen after half of the pool's timeout, which leaves room to connect afresh,
# but within these limits. A caller in a hurry is no reason to give it up sooner.
MIN_PROBE_TIMEOUT = 0.5
MAX_PROBE_TIMEOUT = 1.5
#: What each step gets from a caller who has no time left.
LEAST_PROBE_TIME = 0.05
#: How often a caller who waits for a slow answer looks for a reason to stop.
POLL = 0.05


class Unresponsive(NoAnswer):
    """The connection has been silent for longer than a healthy one can be."""


class RecentDurations:
    """How long one step of validation has been taking."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque([0.0], maxlen=8)

    def add(self, seconds: float) -> None:
        self._seconds.append(seconds)

    def time_needed(self) -> float:
        """Return the time to allow for the step. One outlier is ignored, and so is a stall that is over."""
        seconds = self._seconds.copy()
        return 1.5 * min(sorted(seconds)[-2:][0], 2 * seconds[-1])


class Validator:
    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._options = connector.options
        self._state = connector.state
        self._source = connector.source
        self._probe_timeout = min(max(connector.options.timeout / 2, MIN_PROBE_TIMEOUT), MAX_PROBE_TIMEOUT)
        self._round_trips = RecentDurations()
        self._checks = RecentDurations()
        self._canaries: dict[Address, Canary] = {}

    def is_ready(self, holder: Waiter[Session], now: float) -> bool:
        """Return whether the holder's connection can be lent as it is, which is the usual case."""
        entry = holder.entry
        if entry is None or self._options.check:
            return False
        session = entry.resource
        if not self._is_trusted(entry, now) or session.undo is not None:
            return False
        if session.pending_result:
            try:
                session.drain_pending(now)  # this waits for one tick at most
            except psycopg.Error as error:
                if not isinstance(error, NoAnswer):
                    _note_failed_reset(self._connector, session, error)
                return False
        return session.is_open()

    def _is_trusted(self, entry: Entry[Session], now: float) -> bool:
        """Return whether there is no reason to probe the entry's connection, or to close it."""
        state, answered_at = self._state, entry.resource.last_response_at
        return (
            now - answered_at < self._options.ping_after
            and answered_at > state.suspect_before
            and now < self._source.probe_due
            and now < entry.expires_at
            and entry.generation == state.generation
        )

    def validate(self, holder: Waiter[Session], deadline: float, ping: bool = False) -> Exception | None:
        """Make the holder's connection ready. If it can't be lent, let go of it and return the cause."""
        entry = holder.entry
        assert entry is not None
        session, now = entry.resource, Clock.now()
        try:
            if session.pending_result and not session.invalid_reason:
                self._drain(entry, deadline)
            if session.invalid_reason or not session.is_open():
                raise psycopg.OperationalError(f"the server closed the connection: {session.close_detail}")
            ping = ping or not self._is_trusted(entry, now)
            if (ping or self._options.check) and self._state.waiting:
                self._pass_on_if_too_late(ping, holder.asked_at, deadline)
            if ping:
                self._probe(entry, deadline)
            if not (self._options.check and (failure := self._run_check(session, deadline))):
                return None
        except Unresponsive as error:
            self._discard_frozen(holder, error, now)
            return _detached(error)
        except psycopg.Error as error:
            if not isinstance(error, NoAnswer):
                session.invalidate(CloseReason.LOST, error)
            failure = _detached(error)
        self._connector.put_back(holder, Clock.now())
        return failure

    def _pass_on_if_too_late(self, round_trips: int, asked_at: float, deadline: float) -> None:
        """Leave the connection to the next in line, if this caller has too little time left to set it up.

        In an overloaded pool, the first in line is always about to time out. If each began a set-up that it
        couldn't finish, nobody would be served. A caller who has hardly waited always tries.
        """
        needed = round_trips * self._round_trips.time_needed() + self._checks.time_needed()
        if min(needed, 0.75 * (deadline - asked_at)) > max(deadline - Clock.now(), LEAST_PROBE_TIME):
            raise NoAnswer("a connection came free too late to be set up in time")

    def _drain(self, entry: Entry[Session], deadline: float) -> None:
        """Read the answer that the connection's last holder left, which as a rule is the reset's."""
        try:
            self._read_answer(entry, deadline)
        except NoAnswer:
            raise
        except psycopg.Error as error:
            _note_failed_reset(self._connector, entry.resource, error)
            raise

    def _probe(self, entry: Entry[Session], deadline: float) -> None:
        session, asked_at = entry.resource, Clock.now()
        try:
            session.send(session.probe_sql)
            self._source.judge_probe(entry, self._round_trip(entry, deadline), asked_at)
        except NoAnswer:
            raise
        except psycopg.Error as error:
            session.invalidate(CloseReason.LOST, error)
            raise

    def _run_check(self, session: Session, deadline: float) -> Exception | None:
        options, started_at = self._options, Clock.now()
        assert options.check is not None
        try:
            call_with_connection(
                session, options.check, options, max(deadline, started_at + LEAST_PROBE_TIME)
            )
        except Exception as error:
            # A check that has had nearly all of the pool's timeout was not short of time.
            was_hurried = Clock.now() - started_at < max(0.9 * options.timeout, MIN_PROBE_TIMEOUT)
            if isinstance(error, NoAnswer) and was_hurried and leave_check_pending(session, options):
                raise
            session.cut(CloseReason.CHECK_FAILED, one_line(error))  # its query may still be running
            message = f"`check` failed, so the connection is closed: {one_line(error)}"
            self._connector.reporter.error(message, error)
            return _detached(error)
        finally:
            self._checks.add(Clock.now() - started_at)
        return None

    def _round_trip(self, entry: Entry[Session], deadline: float) -> list[PGresult]:
        sent_at, is_sample = Clock.now(), True
        try:
            return self._read_answer(entry, deadline)
        except Unresponsive:
            is_sample = False  # it says nothing of a healthy connection
            raise
        finally:
            if is_sample:
                self._round_trips.add(Clock.now() - sent_at)

    def _read_answer(self, entry: Entry[Session], deadline: float) -> list[PGresult]:
        """Return the pending answer. Raises `Unresponsive`, or `NoAnswer` if the caller can't wait on."""
        look_at = Clock.now() + LEAST_PROBE_TIME
        limit = max(deadline, look_at)
        while True:
            try:
                return entry.resource.drain_pending(min(limit, look_at))
            except NoAnswer as error:
                if self._is_frozen(entry.resource):
                    raise Unresponsive(str(error)) from None
                if Clock.now() >= limit or entry.generation != self._state.generation:
                    raise
            look_at = Clock.now() + POLL

    def _is_frozen(self, session: Session) -> bool:
        asked_at = session.last_response_at
        silence = Clock.now() - asked_at + TICK
        if silence < self._probe_timeout:
            return False
        if silence >= max(self._options.timeout, MAX_PROBE_TIMEOUT):  # so slow an answer serves nobody
            return True
        if self._may_be_checking(session):
            return False
        if not self._options.route.shares_sessions:  # which may only be busy
            return True
        address = reached(session.pgconn)
        canary = self._canaries.get(address)
        if canary is None or (canary.started_at < asked_at and not canary.is_running):
            canary = Canary(self._connector, address, self._probe_timeout)
            running = {where: other for where, other in self._canaries.items() if other.is_running}
            self._canaries = running | {address: canary}
            canary.start()
        return canary.condemns(asked_at)

    def _may_be_checking(self, session: Session) -> bool:
        """Return whether the pending answer may be to a check whose caller has left, which can be slow."""
        return session.undo is not None

    def _discard_frozen(self, holder: Waiter[Session], error: Exception, since: float) -> None:
        """Close a frozen connection, and the idle ones that have not answered `since` then.

        What froze one has most likely frozen the others, and each would cost the same wait to find out.
        """
        assert holder.entry is not None
        if self._may_be_checking(holder.entry.resource):  # that is no evidence against the others
            holder.entry.resource.invalidate(CloseReason.CHECK_FAILED, error)
            self._connector.discard(holder, CloseReason.CHECK_FAILED)
            return
        others = self._state.reserve_idle(
            lambda idle: [e for e in idle if e.resource.last_response_at < since]
        )
        holder.entry.resource.invalidate(CloseReason.UNRESPONSIVE, error)
        self._connector.discard(holder, CloseReason.UNRESPONSIVE)
        self._connector.discard_all(others, CloseReason.UNRESPONSIVE)


def drain_idle(connector: Connector, holder: Waiter[Session]) -> None:
    """Read an answer that no borrower has come for. A failed reset may have left locks held."""
    assert holder.entry is not None
    session = holder.entry.resource
    is_overdue = Clock.now() - session.last_response_at >= max(connector.options.timeout, MAX_PROBE_TIMEOUT)
    try:
        if session.pending_result and session.has_answered():
            session.drain_pending(Clock.now() + LEAST_PROBE_TIME)
        elif session.undo is not None and is_overdue:  # a `check` whose caller has left is still running
            session.invalidate(CloseReason.UNRESPONSIVE, "the server did not answer in time")
    except NoAnswer:
        pass  # the rest is still on its way
    except psycopg.Error as error:
        _note_failed_reset(connector, session, error)
    connector.put_back(holder, Clock.now())


def report_failed_reset(connector: Connector, error: Exception) -> None:
    message = f"cleaning up after a loan failed, so its connection is closed: {one_line(error)}"
    connector.reporter.error(message, error)


def _note_failed_reset(connector: Connector, session: Session, error: psycopg.Error) -> None:
    session.invalidate(CloseReason.LOST if session.is_lost else CloseReason.RESET_FAILED, error)
    if session.invalid_reason is CloseReason.RESET_FAILED:
        report_failed_reset(connector, error)


def _detached(error: Exception) -> Exception:
    """Return the error without its traceback, which would keep the connection object from being collected."""
    error.__context__ = None
    return error.with_traceback(None)
