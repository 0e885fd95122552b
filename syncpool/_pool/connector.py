"""Opens and closes a pool's connections. Connects get their own threads, so callers keep their deadlines."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable
from contextvars import Context
from functools import partial

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.pq.abc import PGconn

from .._config.options import Options
from .._connect import addresses
from .._connect.dialer import Dialer
from .._connect.login import LoginPaused, LoginRefused
from .._connect.target import CONNECT_TIMEOUT
from .._runtime import fork, gevent, threads
from .._runtime.backoff import jitter
from .._runtime.bounded import MAX_STUCK
from .._runtime.clock import Clock
from .._runtime.sockets import Socket
from .._session.session import Session
from ..errors import ConnectionRejected, one_line
from ..events import CloseReason, EventKind
from . import neighbours
from .breaker import CircuitBreaker, ConnectFailure
from .records import Attempt, Entry, Reserved, Waiter
from .refusals import Refusals
from .reporter import Reporter
from .source import PoolLink, SourceFactory
from .state import PoolState

#: Each lifetime is cut short by up to this share, so that connections opened together don't end together.
LIFETIME_JITTER = 0.1
#: While an address is left alone after a refusal, callers have the credentials read again this often.
REREAD_DELAY = 0.1
#: Python code may take twice the pool's `timeout` to set a connection up, and at least this long.
MIN_SET_UP_TIME = 5.0
#: That doubles whenever a set-up is cut, up to this factor, so that one which is only slow gets to its end.
MAX_SET_UP_FACTOR = 8
#: With `min_size` unset, a pool that has been unused for this long keeps no connection.
MAX_UNUSED = 300.0
#: After this long it stops trying for one. The default `reconnect_timeout` has been reported by then.
MAX_UNUSED_TRYING = 360.0


class Connector:
    def __init__(
        self,
        options: Options,
        reporter: Reporter,
        make_source: SourceFactory,
        wake_maintenance: Callable[[], object],
        on_long_outage: Callable[[], object],
    ) -> None:
        self.options = options
        self.reporter = reporter
        breaker = CircuitBreaker(options.num_workers, options.reconnect_timeout)
        self.state: PoolState[Session] = PoolState(
            options.min_size,
            options.max_size,
            breaker,
            options.most_idle,
            options.queue_target,
            options.label_limits,
        )
        self.dialer = Dialer(options, reporter.name, partial(neighbours.make_room, self.state))
        end_backoff = partial(_end_backoff, weakref.ref(self))
        self.source = make_source(
            PoolLink(options, reporter, self.state, self.dialer, wake_maintenance, end_backoff)
        )
        self.refusals = Refusals(options, reporter, self.state, self.source)
        self._on_long_outage = on_long_outage
        #: The set-ups under way. Whichever thread pops one decides its fate, so there is no lock.
        self._set_ups: dict[Attempt, tuple[PGconn, Socket, float]] = {}
        #: Attempts that have logged in and whose threads have not come back, whether they were cut or not.
        self._logged_in: set[Attempt] = set()
        self._set_up_factor = 1
        self._threads: set[threading.Thread] = set()
        #: Ends the pause of the connects that are waiting out a backoff.
        self._go = threading.Event()
        self._made_at = Clock.now()
        #: Is called for each connect, since an empty pool has no thread. `Maintenance` sets it.
        self.start_maintenance: Callable[[], object] = lambda: None
        neighbours.join(self)

    def fill(self, floor: int = 0) -> bool:
        """Start the connects that waiters, `min_size` and `floor` call for, as far as an outage allows.

        Return False if one is called for, and this process may start no thread.
        """
        state = self.state
        if self._set_ups:
            self._cut_stuck_set_up(floor)
        while state.size < state.max_size:
            attempt, now = Attempt(CONNECT_TIMEOUT), Clock.now()
            try:
                if not state.plan_connect(attempt, now, floor, self.options.is_min_size_given):
                    break
                threads.start(self.reporter.thread_name("connect"), partial(self._run, attempt))
            except threads.ThreadsUnavailable:
                state.end_connect(attempt)
                return False
            except RuntimeError as error:  # the system is out of threads
                self._failed(attempt, error, now)
                state.end_connect(attempt)
                break
            except BaseException:
                state.abandon_connect(attempt)
                raise
        return True

    def fill_or_connect(self, floor: int = 0) -> None:
        """Start the connects that are called for. If no thread may start, make one here, once it is due.

        That is so in uWSGI's master, and while the interpreter shuts down, and the caller may then overrun
        its timeout. Only a checkout or `wait()` may call this. Any other may be in the middle of a connect.
        """
        if self.fill(floor):
            return
        state, attempt = self.state, Attempt(CONNECT_TIMEOUT)
        try:
            is_planned = state.plan_connect(attempt, Clock.now(), floor, self.options.is_min_size_given)
            if is_planned and attempt.starts_at <= Clock.now():
                self.source.refresh()
                Context().run(self._connect, attempt)  # as on a thread, with no deadline of the caller's
        finally:
            state.end_connect(attempt)

    def put_back(self, holder: Waiter[Session], now: float) -> None:
        """Pass the holder's connection on, or close it if it is not to be used again."""
        if (entry := holder.entry) is None:
            return
        if entry.resource.invalid_reason or not self.state.give_back(holder, now):
            self.discard(holder, entry.resource.invalid_reason or self._why_unwanted(entry, now))

    def discard(self, holder: Waiter[Session], reason: CloseReason) -> None:
        """Close the holder's connection, which nobody is using, and only then free its room."""
        if (entry := holder.entry) is not None:
            entry.resource.close()
            self._remove(holder, entry, reason)

    def discard_all(self, reserved: Reserved[Session], reason: CloseReason) -> None:
        for holder in reserved:
            self.discard(holder, reason)

    def give_up(self, entry: Entry[Session], reason: CloseReason = CloseReason.YIELDED) -> bool:
        """Close the connection and return True, if it is still idle. It is not replaced for `min_size`."""
        if reserved := self.state.reserve_idle(lambda idle: [entry]):
            self.state.stop_refilling()
            self.discard_all(reserved, reason)
        return bool(reserved)

    def discard_retired(self) -> None:
        """Close the idle connections of older generations."""
        state = self.state
        for holder in state.reserve_idle(lambda idle: [e for e in idle if e.generation != state.generation]):
            self.put_back(holder, Clock.now())

    def drain(self) -> None:
        """Replace every connection: idle ones now, and the others as they come back."""
        self.state.retire()
        self.discard_retired()

    def rest(self) -> None:
        """Leave the server until the next checkout: idle connections now, the others as they come back."""
        self.state.rest()
        self.source.rest()
        self.discard_retired()

    def cut(self, holder: Waiter[Session], reason: CloseReason, why: str) -> None:
        """Like `discard`, for a connection that may be in use. Its query is cancelled."""
        if (entry := holder.entry) is not None:
            entry.resource.cut(reason, why)
            self._remove(holder, entry, reason)

    def let_go(self, holder: Waiter[Session]) -> None:
        """Free the room of a connection that stays open, and is now its holder's to close."""
        if (entry := holder.entry) is not None:
            entry.resource.watchers.clear()
            entry.resource.is_detached = True
            self._remove(holder, entry, CloseReason.CLOSED_BY_BORROWER)

    def suspect(self, reason: CloseReason | None, generation: int) -> None:
        """Act on a connection that has died, or with no `reason`, has been refused a write."""
        self.state.suspect(Clock.now(), may_be_restarting=reason is not None)
        self.source.connection_failed(reason, generation)

    def end_backoff(self) -> None:
        """Start every connect that is waiting for its turn, since the server is known to be there."""
        self.state.end_backoff()
        # A connect that reads the new event then finds that the backoff is over, and doesn't wait for it.
        go, self._go = self._go, threading.Event()
        go.set()
        self.fill()

    def stop(self) -> list[threading.Thread]:
        """Wake the threads of a pool that has closed, and return them."""
        self._go.set()
        return [*self._threads.copy(), *self.source.stop()]

    def _why_unwanted(self, entry: Entry[Session], now: float) -> CloseReason:
        if self.state.closed:
            return CloseReason.POOL_CLOSED
        if entry.generation != self.state.generation:
            return CloseReason.DRAINED
        if now >= entry.expires_at:
            return CloseReason.LIFETIME
        return CloseReason.RESIZED if self.state.size > self.state.max_size else CloseReason.IDLE

    def _remove(self, holder: Waiter[Session], entry: Entry[Session], reason: CloseReason) -> None:
        now = Clock.now()
        if holder.entry is not entry:
            return
        # Before the room is freed, so that the connect which takes it knows. What befalls a connection of an
        # older generation says nothing of the present server.
        if (
            reason in (CloseReason.LOST, CloseReason.UNRESPONSIVE)
            and entry.generation == self.state.generation
        ):
            self.suspect(reason, entry.generation)
        if not self.state.remove(holder, reason, now):
            return
        self.fill()
        detail = entry.resource.close_detail
        level = logging.INFO if detail else logging.DEBUG
        self.reporter.log(level, f"closed a connection: {reason}" + (f" ({detail})" if detail else ""))
        self.reporter.emit(EventKind.CLOSE, now - entry.created_at, reason=reason, message=detail)
        for watcher in list(entry.resource.watchers):
            try:
                watcher.connection_closed()
            except Exception:
                self.reporter.exception("a listener failed on a closed connection")

    def _run(self, attempt: Attempt) -> None:
        state, go, is_current_process = self.state, self._go, fork.process_mark()
        self._threads.add(threading.current_thread())
        try:
            if (starts_at := state.begin_connect(attempt)) is None:
                return
            self.start_maintenance()
            go.wait(0 if state.closed else threads.waitable(starts_at - Clock.now()))
            gevent.stay_in(is_current_process)
            has_connected = not state.closed and self._connect(attempt)
            state.end_connect(attempt)
            # With nobody waiting, the next try is left to maintenance. A chain of these threads would keep a
            # pool that has been dropped alive for as long as its server is down.
            if has_connected or state.waiting:
                self.fill()
        finally:
            state.end_connect(attempt)
            self._threads.discard(threading.current_thread())

    def _connect(self, attempt: Attempt) -> bool:
        """Make a planned connect on this thread, and return whether it worked. The caller then ends it."""
        started_at = Clock.now()
        try:
            target = self.dialer.read_target()
            attempt.expect_by(Clock.now() + target.connect_limit)
            session = self.source.open(attempt, target, partial(self._begin_set_up, attempt))
        except Exception as error:
            if self._end_set_up(attempt):
                self._failed(attempt, error, started_at)
            return False
        except BaseException:
            self._end_set_up(attempt)
            raise
        if not self._end_set_up(attempt):
            session.close()
            return False
        now = Clock.now()
        lifetime = self.options.max_lifetime * (1 - jitter.uniform(0, LIFETIME_JITTER))
        owner = Reserved[Session]()
        holder = Waiter[Session](owner)
        entry, pgconn = Entry(session, now, now + lifetime), session.pgconn
        entry.address = addresses.reached(pgconn)
        entry.role_and_database = pgconn.user.decode(errors="replace"), pgconn.db.decode(errors="replace")
        outage = self.state.admit(attempt, entry, holder, now - started_at)
        self.reporter.emit(EventKind.CONNECT, now - started_at)
        self.put_back(holder, now)
        if outage:  # only now: the waiter may be a log handler, which holds a lock that this line needs
            self.reporter.log(logging.WARNING, f"connected again after {now - outage.since:.1f} s")
        return True

    def _begin_set_up(self, attempt: Attempt, pgconn: PGconn) -> None:
        self._set_ups[attempt] = pgconn, Socket(pgconn.socket), Clock.now()
        self._logged_in.add(attempt)

    def _end_set_up(self, attempt: Attempt) -> bool:
        """Return False if the set-up has been cut, which has then been reported as the attempt's failure."""
        was_cut = self._set_ups.pop(attempt, None) is None and attempt in self._logged_in
        self._logged_in.discard(attempt)
        return not was_cut

    def _cut_stuck_set_up(self, floor: int) -> None:
        """Cut one connect that is stuck in Python code, such as `configure`, if its room is needed."""
        limit = max(2 * self.options.timeout, MIN_SET_UP_TIME) * self._set_up_factor
        # A running statement doesn't count. It has its own limit, and would outlive a cut on the server.
        stuck = [
            attempt
            for attempt, (pgconn, _, began) in self._set_ups.copy().items()
            if began < Clock.now() - limit and pgconn.transaction_status != TransactionStatus.ACTIVE
        ]
        if not stuck or len(self._logged_in) - len(self._set_ups) >= MAX_STUCK:
            return
        snapshot = self.state.snapshot()
        size = len(snapshot.entries)
        is_wanted = snapshot.waiting > 0 or size < max(floor, snapshot.min_size)
        is_needed = is_wanted and size + len(snapshot.attempts) >= snapshot.max_size
        if not is_needed or (set_up := self._set_ups.pop(stuck[0], None)) is None:
            return
        self._set_up_factor = min(2 * self._set_up_factor, MAX_SET_UP_FACTOR)
        try:
            set_up[1].shut()
        finally:
            self.state.end_connect(stuck[0])  # only now, or the server would see more than `max_size`
        problem = f"`configure` has not returned after {limit:g} s. Give what it waits for a time limit."
        self._failed(stuck[0], psycopg.OperationalError(problem), Clock.now())

    def _failed(self, attempt: Attempt, error: Exception, started_at: float) -> None:
        failure = ConnectFailure(
            error,
            started_at,
            Clock.now(),
            is_rejection=isinstance(error, ConnectionRejected),
            was_tried=not isinstance(error, LoginPaused),
            pause=REREAD_DELAY if isinstance(error, LoginRefused) else None,
        )
        self.source.connect_failed(attempt, failure)
        if (outage := self.state.connect_failed(attempt, failure)) is None:
            return
        is_news = outage.failures == 1 or outage.is_long
        if failure.was_tried or is_news:
            message = f"can't connect, and will keep trying: {one_line(error)}"
            self.reporter.error(message, error, logging.WARNING if is_news else logging.DEBUG)
        unused = failure.ended_at - max(self._made_at, self.state.queued_at)
        if unused >= MAX_UNUSED_TRYING and not self.options.is_min_size_given:
            self.state.stop_refilling()
        if outage.is_long:
            try:
                self._on_long_outage()
            except Exception:
                self.reporter.exception("reconnect_failed raised")


def _end_backoff(ref: weakref.ref[Connector]) -> None:
    if (connector := ref()) is not None:
        connector.end_backoff()
