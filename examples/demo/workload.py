"""Threads that send requests through a pool, and remember what they were told about each."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from typing import Any

import psycopg

from syncpool import CommitOutcomeUnknown, ConnectionPool

#: One request's transaction, given a connection and a number that no other request has.
Job = Callable[[psycopg.Connection[Any], int], object]


Pool = ConnectionPool[psycopg.Connection[Any]]


class Outcome(Enum):
    OK = "ok"
    FAILED = "failed"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Request:
    number: int
    outcome: Outcome
    seconds: float
    #: The name of the exception, if there was one.
    error: str = ""


class Workload:
    """Runs for the length of a `with` block. Without `retry`, which uses `run()`, every error shows."""

    def __init__(self, pool: Pool, job: Job, threads: int, pause: float, retry: bool = False) -> None:
        self.pool = pool
        #: In the order that they ended.
        self.requests: list[Request] = []
        self._job = job
        self._threads = threads
        self._pause = pause
        self._attempts = 3 if retry else 1
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._executor = ThreadPoolExecutor(threads, thread_name_prefix="client")
        self._clients: list[Future[None]] = []

    def __enter__(self) -> Workload:
        try:
            self._clients = [self._executor.submit(self._client) for _ in range(self._threads)]
        except BaseException:
            self._stopping.set()
            raise
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._stopping.set()
        if kind is not None:
            self.pool.close(timeout=0.5)  # releases clients that are waiting for a server that is down
        self._executor.shutdown()
        for client in self._clients:
            client.result()

    def _client(self) -> None:
        while not self._stopping.wait(self._pause):
            self.requests.append(self._request())

    def _request(self) -> Request:
        with self._lock:
            number = next(self._numbers)
        started = time.monotonic()
        try:
            self.pool.run(lambda conn: self._job(conn, number), self._attempts)
        except psycopg.Error as error:
            outcome = Outcome.UNKNOWN if isinstance(error, CommitOutcomeUnknown) else Outcome.FAILED
            return Request(number, outcome, time.monotonic() - started, type(error).__name__)
        return Request(number, Outcome.OK, time.monotonic() - started)
