"""A worker's background threads. They take turns at a lock, listen, read their own writes, and scrape."""

from __future__ import annotations

import random
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from typing import Any

import django.db
import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from examples.demo.workload import Pool
from syncpool import LockLost, PoolTimeout, Router

from .scraper import Scraper
from .terms import CHANNEL, DIRECT, REPLAY_DELAY, Receipt

#: How long a holder keeps the lock, and how long the others wait for it before they start again.
_TURN = 2.0
_PAUSE = 0.2
_NOTE = "insert into notes default values returning id"
_FIND = "select count(*), pg_is_in_recovery() from notes where id = %s"
_DUE_TO_A_FAULT = (
    psycopg.OperationalError,
    psycopg.InternalError,
    django.db.OperationalError,
    django.db.InternalError,
)


class Crew:
    """The lock and the listener are `pool`'s. `url` and `options` are for a router."""

    def __init__(self, pool: Pool, url: str, **options: Any) -> None:
        self._pool = pool
        address = conninfo_to_dict(url)
        # Either server may be the standby, so both are listed as replicas.
        replicas = [make_conninfo(url, host=host) for host in str(address["host"]).split(",")]
        self._new_router: Callable[[], Router[Any]] = partial(Router, url, replicas, max_size=1, **options)
        self._scraper = Scraper(pool)
        self._threads: list[threading.Thread] = []
        self._stop = threading.Event()
        self._news: SimpleQueue[Receipt] = SimpleQueue()
        self._heard = 0
        self._may_have_missed = True

    def start(self) -> None:
        if not self._threads:
            self._stop.clear()
            duties: list[Callable[[], None]] = [self._listen, self._write_and_read]
            duties += [partial(self._repeat, step) for step in (self._take_turn, self._scrape)]
            self._threads = [threading.Thread(target=duty, daemon=True) for duty in duties]
            for thread in self._threads:
                thread.start()

    def stop(self) -> None:
        """End the threads and close their connections, so that a census finds only what has leaked."""
        self._stop.set()
        while self._threads:
            self._threads.pop().join()

    def receipts(self) -> list[Receipt]:
        """Return what has happened since the last call."""
        return [self._news.get() for _ in range(self._news.qsize())]

    def _repeat(self, step: Callable[[], None]) -> None:
        while not self._stop.wait(_PAUSE):
            try:
                step()
            except _DUE_TO_A_FAULT:
                pass
            except Exception as error:
                self._news.put(Receipt(0, findings=[("errors", repr(error))]))

    def _scrape(self) -> None:
        self._news.put(Receipt(0, findings=[("metrics", problem) for problem in self._scraper.scrape()]))
        self._stop.wait(_TURN)

    def _take_turn(self) -> None:
        """Hold the lock, and write through any other error, so that only the lock can stop it."""
        holder = secrets.randbits(63)
        try:
            with self._pool.lock("soak", timeout=_TURN):
                ends_at = time.monotonic() + _TURN
                while time.monotonic() < ends_at and not self._stop.wait(_PAUSE / 2):
                    try:
                        with self._pool.connection() as conn:
                            conn.execute("insert into turns (holder) values (%s)", [holder])
                    except LockLost:
                        raise
                    except _DUE_TO_A_FAULT:
                        pass
        except LockLost:
            self._news.put(Receipt(0, error=LockLost.__name__))

    def _listen(self) -> None:
        """Keep one listener through every fault. If it raises, the thread ends, which fails the run."""
        while not self._stop.is_set():
            try:
                listener = self._pool.listen(CHANNEL, on_reconnect=self._note_gap, conninfo=DIRECT)
            except PoolTimeout:
                continue
            self._note_gap()
            with listener:
                while not self._stop.is_set():
                    for note in listener.notifies(timeout=_PAUSE):
                        self._hear(int(note.payload))

    def _note_gap(self) -> None:
        self._may_have_missed = True

    def _hear(self, call: int) -> None:
        if call != self._heard + 1 and not self._may_have_missed:
            detail = f"notification {call} came after {self._heard}, with no call of on_reconnect"
            self._news.put(Receipt(0, findings=[("listeners", detail)]))
        self._heard, self._may_have_missed = call, False

    def _write_and_read(self) -> None:
        with closing(self._new_router()) as router:
            self._repeat(partial(self._read_own_writes, router))
        django.db.connection.close_pool()  # type: ignore[attr-defined]

    def _read_own_writes(self, router: Router[Any]) -> None:
        """Write through Django and then the router, and read each back. Then answer the last call heard."""
        call = self._heard
        with closing(django.db.connection), django.db.transaction.atomic():
            note = django.db.connection.cursor().execute(_NOTE).fetchall()[0][0]
        self._read(router, note)
        self._read(router, router.pool.query(_NOTE)[0][0])
        self._news.put(Receipt(0, answers=call))

    def _read(self, router: Router[Any], note: int) -> None:
        token = router.position()
        time.sleep(random.choice([0, 2 * REPLAY_DELAY]))  # before the standby has replayed it, or after
        with router.replica(after=token) as conn:
            ((found, on_standby),) = conn.execute(_FIND, [note])
        server = "standby" if on_standby else "primary"
        findings = [] if found else [("reads", f"the {server} lacked note {note}")]
        self._news.put(Receipt(0, read_from=server, findings=findings))
