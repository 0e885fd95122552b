"""The side connection of a lock or a listener. What it holds ends with it, so it is never replaced unseen."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

import psycopg

from .._connect import path
from .._connect.naming import signed
from .._connect.side import SideConnection
from .._connect.target import CONNECT_TIMEOUT
from .._pool.checkout import binding_deadline
from .._pool.local import LocalPool
from .._pool.records import Attempt
from .._runtime import fork, gevent, threads
from .._runtime.backoff import backoff
from .._runtime.clock import Clock
from .._session import protocol
from .._session.session import Session
from ..errors import ConnectionRejected, PoolTimeout, one_line

_Answer = TypeVar("_Answer")

#: A connection that has not answered after this long is taken for dead.
SILENCE = 3.0
#: How often a caller who waits for a connect looks for a reason to stop.
POLL = 0.02


def own_timeouts(*, local: bool) -> bytes:
    """Return the SQL that lifts the server's limits on a session, and has it notice a dead client in 20 s.

    It also marks the default name, so that `syncpool doctor` doesn't count the session as one of the pool's.
    """
    return b"""select pg_catalog.set_config(name, value, %s) from pg_catalog.pg_settings join (values
('statement_timeout', '0'), ('idle_session_timeout', '0'), ('idle_in_transaction_session_timeout', '0'),
('transaction_timeout', '0'), ('tcp_keepalives_idle', '10'), ('tcp_keepalives_interval', '2'),
('tcp_keepalives_count', '5'), ('application_name', pg_catalog.current_setting('application_name')
|| case when pg_catalog.current_setting('application_name') ~ '@.*:[0-9]+$' then ' job' else '' end))
as ours (name, value) using (name)""" % (b"true" if local else b"false")


class Link:
    """One thread at a time may connect or ask. Any may close it."""

    def __init__(self, pool: LocalPool, set_up: Callable[[Session], object] = bool) -> None:
        self.pool = pool
        #: The pool's generation when the connection was made. A later one may be on another server.
        self.generation = -1
        #: Why the last connect failed, or the last connection was lost.
        self.error: Exception | None = None
        self.is_closed = False
        self._set_up = set_up
        self._side = SideConnection()
        self._connecting: threading.Event | None = None
        #: Taken by the thread that makes that connect.
        self._claim = threading.Lock()
        self._failures = 0

    @property
    def is_connected(self) -> bool:
        return self._connecting is None and self._side.is_connected

    def connect(self, deadline: float) -> bool:
        """Connect with the pool's backoff, unless there is a connection. Return False if time runs out.

        A connect that is under way then goes on, for the next call. Raises `ConnectionRejected`.
        """
        while not self.is_closed:
            if self._connecting is None:
                if self._side.is_connected:
                    return True
                self._claim, self._connecting = threading.Lock(), threading.Event()
            if not self._claim.locked():  # also if an interrupt has kept the last call from starting it
                work = partial(self._open, self._claim, self._connecting)
                threads.start_or_call(self.pool.reporter.thread_name("connect"), work)
            if self._connecting.wait(max(0.0, min(POLL, deadline - Clock.now()))):
                self._connecting = None
                if isinstance(self.error, ConnectionRejected):
                    raise ConnectionRejected(f"pool {self.pool.reporter.name!r}: {self.error}")
                if self._side.is_connected:
                    return True
            if Clock.now() >= deadline:
                break
        return False

    def connect_or_raise(self, deadline: float) -> None:
        if not self.connect(deadline):
            why = one_line(self.error) if self.error else "a connect is still under way"
            when = "before the deadline" if binding_deadline(Clock.now()) else "in time"
            message = f"pool {self.pool.reporter.name!r}: no connection {when}: {why}"
            raise PoolTimeout(signed(message)) from self.error

    def ask(self, question: Callable[[Session], _Answer]) -> _Answer:
        """Return what `question` makes of the connection. If that raises, the connection has been closed."""

        def noting_failure(session: Session) -> _Answer:
            try:
                return question(session)
            except psycopg.Error as error:
                self.error = error.with_traceback(None)
                raise

        return self._side.ask(noting_failure, self._gone)

    def execute(self, sql: bytes, limit: float = SILENCE) -> list[str]:
        """Run one message of SQL. Return the first row of its last result."""
        result = self.ask(lambda session: protocol.execute(session.pgconn, sql, Clock.now() + limit))
        columns = range(result.nfields) if result.ntuples else ()
        return [(result.get_value(0, column) or b"").decode(errors="replace") for column in columns]

    def follow_pool(self) -> None:
        """Disconnect if the pool may have moved to another server. A failover can leave this one running."""
        self.pool.source.keep_checking(Clock.now())
        if self.is_connected and self.generation != self.pool.state.generation:
            self.disconnect()

    def disconnect(self) -> None:
        self._side.disconnect()

    def close(self) -> None:
        self.is_closed = True
        if self.pool.is_current_process():  # or else the connection is the parent's
            self._side.close()

    def _gone(self) -> NoReturn:
        raise psycopg.OperationalError(one_line(self.error or "the connection was closed"))

    def _open(self, claim: threading.Lock, done: threading.Event) -> None:
        if not claim.acquire(blocking=False):
            return
        pool, attempt, process = self.pool, Attempt(CONNECT_TIMEOUT), fork.process_mark()
        try:
            time.sleep(backoff(self._failures - 1) if self._failures else 0)
            gevent.stay_in(process)
            attempt.renew(pool.state.generation)
            if not self.is_closed:
                self._side.ask(self._prepare, partial(pool.source.open_spare, attempt))
            self.generation, self.error, self._failures = attempt.generation, None, 0
        except Exception as error:
            self.error, self._failures = error.with_traceback(None), self._failures + 1
            if self._failures == 1 and not (self.is_closed or isinstance(error, ConnectionRejected)):
                pool.reporter.log(logging.WARNING, f"can't connect, and will keep trying: {one_line(error)}")
        finally:
            done.set()

    def _prepare(self, session: Session) -> None:
        limit = max(self.pool.options.timeout, SILENCE)  # a pooler may queue these
        path.inspect(
            session.pgconn,
            session.route,
            lambda sql: protocol.execute(session.pgconn, sql, Clock.now() + limit),
        )
        if not session.is_shared:
            protocol.execute(session.pgconn, own_timeouts(local=False), Clock.now() + limit)
        self._set_up(session)
