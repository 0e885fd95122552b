"""Where a pool's connections come from. The pool is given a `ServerSource`, and knows no more of servers."""

from __future__ import annotations

import logging
import math
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psycopg
from psycopg.pq.abc import PGresult

from .._config.options import Options
from .._connect import addresses
from .._connect.addresses import Address
from .._connect.dialer import Dialer, OnLogin
from .._connect.target import Target
from .._runtime import threads
from .._runtime.clock import Clock
from .._runtime.locks import new_lock
from .._session.session import Session
from ..events import CloseReason
from .breaker import ConnectFailure
from .records import Attempt, Entry
from .reporter import Reporter
from .state import PoolState

#: How long a lookup of a plain pool's host name holds. Past twice this, checkouts wait for the next.
LOOKUP_INTERVAL = 4.0
#: The longest that they wait.
LOOKUP_WAIT = 1.0
#: After this long, a lookup that has not returned is made again.
LOOKUP_OVERDUE = 30.0
#: The least time between two moves, since a name that rotates seems to move at every lookup.
MOVE_INTERVAL = 60.0


@dataclass(frozen=True)
class PoolLink:
    """What a source may use of its pool. None of it keeps a pool alive that its user has dropped."""

    options: Options
    reporter: Reporter
    state: PoolState[Session]
    dialer: Dialer
    #: Has retired connections closed soon. Safe in a signal handler.
    wake_maintenance: Callable[[], object]
    #: Says that the server is there, so that no connect need wait out its backoff.
    end_backoff: Callable[[], object]

    def retire(self, cut_at: float = math.inf, why: str = "", generation: int | None = None) -> None:
        """Replace every connection, as in `PoolState.retire`. This does no I/O."""
        self.state.retire(cut_at, why, generation)
        self.wake_maintenance()


class ServerSource:
    """Decides where to connect, how to probe, and what to do before a checkout and after a failure.

    `FixedSource`, `PrimarySource` and `ReplicaSource` implement it. The pool's lock is not held during a
    call.
    """

    #: Whether the source notices by itself that its server has stopped taking writes.
    follows_primary = False
    #: From then on, a checkout calls `before_checkout` and has its connection probed.
    probe_due = math.inf

    def open(self, attempt: Attempt, target: Target, on_login: OnLogin) -> Session:
        """Return a new session that is ready to lend. `target` is what the pool's arguments say just now."""
        raise NotImplementedError

    def open_spare(self, attempt: Attempt) -> Session:
        """Return a session that has only logged in, outside the pool. `attempt` gets its generation."""
        raise NotImplementedError

    def keep_checking(self, deadline: float) -> None:
        """Watch the servers as if the pool were in use. Wait for overdue checks, but not past `deadline`."""

    def before_checkout(self, deadline: float) -> None:
        """Wait, though not past `deadline`, for any checks that are overdue."""

    def refresh(self) -> None:
        """Make those checks on the calling thread, however long they take."""

    def judge_probe(self, entry: Entry[Session], answer: list[PGresult], asked_at: float) -> None:
        """Raise if the answer to the session's `probe_sql` shows that its server must not be used."""

    def connection_failed(self, reason: CloseReason | None, generation: int) -> None:
        """Take note that a connection has died, or with no `reason`, has been refused a write."""

    def connect_failed(self, attempt: Attempt, failure: ConnectFailure) -> None:
        """Take note of a failed connect, before the pool does."""

    def explain_full(self) -> str:
        """Return why loans aren't coming back, if the server is to blame, or else an empty string."""
        return ""

    def rest(self) -> None:
        """Close any connection of the source's own, as if the pool had long been unused."""

    def stop(self) -> list[threading.Thread]:
        """Tell the source's threads that the pool has closed, and return them."""
        return []


SourceFactory = Callable[[PoolLink], ServerSource]


class FixedSource(ServerSource):
    """Connects to whatever the conninfo says, and replaces the connections when a name leaves their address.

    Only a checkout starts a lookup, so a pool that nobody uses neither asks DNS nor logs in again.
    """

    def __init__(self, pool: PoolLink) -> None:
        self._pool = pool
        #: Where each session is that was reached by a name.
        self._reached: weakref.WeakKeyDictionary[Session, Address] = weakref.WeakKeyDictionary()
        self._lock = new_lock()
        # The lock guards all that follows, and changes of `probe_due`.
        self._lookup_due = math.inf
        #: Until then, checkouts wait for the lookup that is running.
        self._wait_until = -math.inf
        self._moved_at = -math.inf

    def open(self, attempt: Attempt, target: Target, on_login: OnLogin) -> Session:
        session = self._pool.dialer.open_session(target, on_login=on_login)
        address = addresses.reached(session.pgconn)
        if address.ip not in ("", address.host, *target.effective.get("hostaddr", "").split(",")):
            self._reached[session] = address
            with self._lock:
                if self._lookup_due == math.inf:
                    self.probe_due = self._lookup_due = Clock.now() + LOOKUP_INTERVAL
        return session

    def open_spare(self, attempt: Attempt) -> Session:
        return self._pool.dialer.open_bare(self._pool.dialer.read_target())

    def before_checkout(self, deadline: float) -> None:
        now = Clock.now()
        with self._lock:
            if is_due := now >= self._lookup_due:
                if now >= self._lookup_due + LOOKUP_INTERVAL:
                    self._wait_until = now + LOOKUP_WAIT
                self._lookup_due = now + LOOKUP_OVERDUE
        if is_due:
            threads.start_or_call(self._pool.reporter.thread_name("lookup"), self._follow_names)
        threads.wait_until(lambda: Clock.now() >= self._wait_until, now + LOOKUP_WAIT, deadline)
        with self._lock:
            if Clock.now() >= self._wait_until:
                self.probe_due = self._lookup_due

    def _follow_names(self) -> None:
        """Look the names up, and replace every connection if one of them is at an address that is gone."""
        pool = self._pool
        # Taken before the lookups, whose answers may be older than that which a later connect gets.
        generation, entries = pool.state.generation, pool.state.snapshot().entries
        current = [entry.resource for entry in entries if entry.generation == generation]
        gone = _address_left({self._reached[session] for session in current if session in self._reached})
        with self._lock:
            now = Clock.now()
            if moves := gone is not None and now >= self._moved_at + MOVE_INTERVAL:
                self._moved_at = now
        if moves:
            pool.retire(generation=generation + 1)
        with self._lock:
            self.probe_due = self._lookup_due = now + LOOKUP_INTERVAL
            self._wait_until = -math.inf
        if moves:
            pool.reporter.log(logging.INFO, f"replacing every connection, because the name has left {gone}")


def _address_left(reached: set[Address]) -> Address | None:
    """Return an address that its name no longer stands for, if there is one. A failed lookup shows none."""
    for name in {address._replace(ip="") for address in reached}:
        with suppress(psycopg.OperationalError):
            if found := addresses.look_up(name):
                for address in reached.difference(found):
                    if address.comes_from(name):
                        return address
    return None
