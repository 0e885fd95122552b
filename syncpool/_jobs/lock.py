"""`ConnectionPool.lock`: an advisory lock for a whole job, which stops the job if it is lost."""

from __future__ import annotations

import hashlib
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NoReturn

import psycopg

from .._config import options as checked
from .._pool.checkout import within_deadline
from .._pool.handle import PoolHandle
from .._runtime.clock import Clock
from .._runtime.scope import Scope, current_scope
from .._runtime.worker import Worker
from ..errors import LockLost, LockUnavailable, PoolClosed, one_line
from .link import SILENCE, Link, own_timeouts

#: How often the lock's connection is asked, which also keeps proxies from taking it for idle.
HEARTBEAT = 1.0
#: How often a lock that is taken is tried again. A wait on the server would hold back vacuum.
RETRY = 0.1

_ROWS = b"""from pg_catalog.pg_locks where locktype = 'advisory' and granted
and classid = '%d' and objid = '%d' and objsubid = %d"""
_QUESTION = b"""select case when pg_catalog.pg_try_advisory_xact_lock_shared('%d'::pg_catalog.int8)
then exists(select %s) end"""
_HOLDER = b"""select pid, application_name, usename, client_addr from (select pid %s and database = (
select oid from pg_catalog.pg_database where datname = pg_catalog.current_database())) as holders
left join pg_catalog.pg_stat_activity using (pid)"""


def key_of(name: object) -> int:
    """Return the advisory lock's key. Two releases may run side by side, so this must never change."""
    if isinstance(name, bool) or not isinstance(name, (str, int)):
        raise TypeError(f"a lock's name must be a str or an int, not {type(name).__name__}")
    if isinstance(name, int):
        if not -(2**63) <= name < 2**63:
            raise ValueError("a lock's number must fit a bigint, from -2**63 to 2**63 - 1")
        return name
    if not checked.short_text("a lock's name", name):
        raise ValueError("a lock's name is empty")
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big", signed=True)


def _rows_of(key: int) -> bytes:
    return _ROWS % (*divmod(key % 2**64, 2**32), 1)


class LockBlock:
    """What `ConnectionPool.lock` returns. It decorates nothing: a generator's body would run without it."""

    def __init__(self, handle: PoolHandle, name: str | int, timeout: float) -> None:
        self._block = _holding(handle, name, timeout)
        self._first_use = threading.Lock()

    def __enter__(self) -> Lock:
        if not self._first_use.acquire(blocking=False):
            raise RuntimeError("this `with` block has been entered already: call pool.lock() for each use")
        return self._block.__enter__()

    def __exit__(self, *exc_info: Any) -> bool | None:
        return self._block.__exit__(*exc_info)

    def __call__(self, function: object) -> NoReturn:
        raise TypeError("lock() is not a decorator: put `with pool.lock(...):` inside the function")


@contextmanager
def _holding(handle: PoolHandle, name: str | int, timeout: float) -> Iterator[Lock]:
    """Take a lock, and have every commit in the caller's context make sure of it."""
    lock, scope = Lock(handle, name), Scope(current_scope())
    heartbeat = Worker(handle.reporter.thread_name("lock"), lock, Lock._beat)
    try:
        lock._take(timeout)
        heartbeat.start()
        scope.guard(handle.options.family, lock._question, lock._failure)
        try:
            scope.open()
            yield lock
        finally:
            scope.close()
        if lock._link.pool.is_current_process():
            lock.check()
    finally:
        try:
            lock._let_go()
        finally:
            lock._link.close()
            heartbeat.wake()


class Lock:
    """What ``with pool.lock(name) as lock`` gives. Any thread may use it."""

    def __init__(self, handle: PoolHandle, name: str | int) -> None:
        #: The key of the advisory lock, as `pg_advisory_lock` takes it.
        self.key = key_of(name)
        self._name = name
        self._handle = handle
        #: The key of a shared lock that each commit holds from its question to its end. A new holder waits
        #: until nobody has it, so a commit that was told "held" can't land after the next run has begun.
        self._commit_key = key_of(f"syncpool: a commit under {self.key}")
        #: The key of a second lock that is held with it, and tells this holder from any other. A process id
        #: would not, since a pooler gives the same session to the next one.
        self._token = secrets.randbits(31), secrets.randbits(31)
        #: Asks any connection whether its server has this very lock. CASE makes it take its mark first.
        self._question = _QUESTION % (self._commit_key, _ROWS % (*self._token, 2))
        self._why_lost = ""
        self._is_held = self._is_asking = False
        self._link = Link(handle.local())
        #: How many failovers the pool had made when the lock was last known to be on its server.
        self._failovers = 0
        self._asking = threading.RLock()

    def check(self) -> None:
        """Ask the server whether the lock is still held. As a rule this takes one round trip.

        :raises LockLost: If it is not, if the server doesn't answer, or if the block has ended.
        """
        if not self._link.pool.is_current_process():  # its connection is the parent's
            self._ask_present_server(must_answer=True)
        else:
            self._ask_in_turn()
        if error := self._failure():
            raise error

    def _take(self, timeout: float) -> None:
        link, options, began = self._link, self._handle.options, Clock.now()
        give_up_at, limit = within_deadline(began + timeout), max(options.timeout, SILENCE)
        # Behind a transaction pooler, only an open transaction keeps a session. This one has no snapshot
        # between its statements.
        is_shared = options.route.shares_sessions
        take = b"pg_catalog.pg_try_advisory_%s" % (b"xact_lock" if is_shared else b"lock")
        attempt = b"select case when %s('%d'::pg_catalog.int8) then " % (take, self.key)
        attempt += b"%s(%d, %d) end" % (take, *self._token)
        if is_shared:
            attempt = b"begin isolation level read committed; %s; %s" % (own_timeouts(local=True), attempt)
        while True:
            self._failovers = self._count_failovers()
            link.follow_pool()
            link.connect_or_raise(within_deadline(Clock.now() + options.timeout))
            try:
                is_taken, is_last_try = link.execute(attempt, limit) == ["t"], Clock.now() >= give_up_at
                rows = _rows_of(self._commit_key if is_taken else self.key)
                holder = link.execute(_HOLDER % rows) if is_taken or is_last_try else None
                if is_taken and not holder:
                    break
                if is_taken or is_shared:
                    self._unlock()
                holder = holder if is_last_try else None
            except psycopg.OperationalError:
                if Clock.now() >= max(give_up_at, within_deadline(began + options.timeout)):
                    raise
                holder = None
            if holder is not None:
                raise LockUnavailable(f"the lock {self._name!r} is held by {_describe(holder)}")
            time.sleep(max(RETRY / 10, min(RETRY, give_up_at - Clock.now())))
        self._is_held = True

    def _let_go(self) -> None:
        """Release the lock, and wait for that, so that the next run finds it free."""
        # Said first, so that no other thread's check passes once the lock is free.
        self._why_lost = self._why_lost or "its `with` block has ended, so commit inside it"
        if self._is_held and self._link.pool.is_current_process():
            with self._asking, suppress(psycopg.Error):
                self._unlock()

    def _unlock(self) -> None:
        is_shared = self._handle.options.route.shares_sessions
        self._link.execute(b"rollback" if is_shared else b"select pg_catalog.pg_advisory_unlock_all()")

    def _failure(self, is_held: bool = True) -> LockLost | None:
        """Return the error for a lock that is known to be lost. `is_held` is an answer to `_question`."""
        if not (is_held or self._why_lost):
            self._why_lost = "the server that the pool now reaches doesn't have it"
        if not self._why_lost:
            return None
        return LockLost(
            f"the lock {self._name!r} has been lost, so another run may be at work: {self._why_lost}. "
            "Nothing more is committed under it."
        )

    def _ask_in_turn(self) -> None:
        with self._asking:
            if self._is_asking:  # this is a signal handler, and its thread's own question is under way
                return
            try:
                self._is_asking = True
                self._ask_own_connection()
            finally:
                self._is_asking = False

    def _ask_own_connection(self) -> None:
        link = self._link
        if self._why_lost:
            return
        try:
            link.execute(b"select 1")
        except psycopg.Error as error:
            if link.pool.is_current_process():  # under gevent, a question can go on in a forked child
                self._why_lost = one_line(error)
            return
        with suppress(PoolClosed):  # the lock outlasts its pool
            link.pool.source.keep_checking(Clock.now() + HEARTBEAT)
        if link.generation != (generation := link.pool.state.generation):
            # Short of a failover, a server that can't be asked is no sign of a loss.
            failovers = self._count_failovers()
            if self._ask_present_server(must_answer=failovers != self._failovers):
                link.generation, self._failovers = generation, failovers

    def _count_failovers(self) -> int:
        return self._link.pool.state.snapshot().counters.incidents["failovers"]

    def _ask_present_server(self, must_answer: bool) -> bool:
        """Ask the server that the pool would connect to now. Return whether it has answered."""
        try:
            with closing(Link(self._handle.local())) as other:
                other.connect_or_raise(Clock.now() + SILENCE)
                self._failure(other.execute(self._question) == ["t"])
        except psycopg.Error as error:
            if must_answer:
                self._why_lost = self._why_lost or one_line(error)
            return False
        return True

    def _beat(self, message: object) -> float | None:
        self._ask_in_turn()
        return None if self._why_lost else HEARTBEAT


def _describe(holder: list[str]) -> str:
    """Return who holds a lock, as far as the server shows that to this role."""
    if not holder:
        return "another session"
    pid, application, user, address = holder
    known = [f"application {application!r}" * bool(application), f"user {user!r}" * bool(user), address]
    return one_line(", ".join(filter(None, [f"backend pid {pid or 'unknown'}", *known])))
