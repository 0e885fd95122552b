"""Clients that keep every worker busy, and remember what they were told."""

from __future__ import annotations

import http.client
import itertools
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from examples.demo.workload import Outcome

from .site import Site
from .terms import BORROWERS, PATIENCE, REPORT, WORKERS, Job, Receipt, Stuck

STYLES = ["block", "block", "run", "run", "run", "query", "query", "getconn", "rollback"]
#: The share of jobs that are customers of the Flask or the Django application.
CUSTOMERS = 0.3
#: The least time that a client takes over a request, which bounds the load.
PACE = 0.2
_TICK = 0.05


class Traffic:
    def __init__(self, site: Site, seed: int) -> None:
        self.receipts: list[Receipt] = []
        #: What borrowers do wrong just now: "abandon", "interrupt", "deadline", "overload" or nothing.
        self.mischief = ""
        self._site = site
        self._dice = random.Random(seed)
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        #: For each worker, when the last request that it acknowledged a write for was sent.
        self._served: dict[int, float] = {}
        #: For each worker, the last call that its crew has answered.
        self.answered: dict[int, int] = {}
        self._threads: list[Future[None]] = []

    @contextmanager
    def flowing(self) -> Iterator[None]:
        stop = threading.Event()
        with ThreadPoolExecutor(WORKERS) as executor:
            try:
                self._threads = [executor.submit(self._client, stop) for _ in range(WORKERS)]
                yield
            finally:
                stop.set()
        for thread in self._threads:
            thread.result()

    def await_service(self) -> None:
        """Wait until every worker has acknowledged a write that was sent from now on."""
        since = time.monotonic()
        while sum(sent > since for sent in self._served.copy().values()) < WORKERS:
            for thread in self._threads:
                if thread.done():
                    thread.result()
            if time.monotonic() > since + PATIENCE:
                errors = {receipt.error for receipt in self.receipts[-50:]}
                raise Stuck(f"a worker has written nothing for {PATIENCE:.0f} s. The last errors: {errors}")
            time.sleep(_TICK)

    def _jobs(self) -> list[Job]:
        dice, mischief = self._dice, self.mischief
        with self._lock:
            if mischief == "overload":  # three times what the pool can serve, for two seconds
                return [replace(self._job(mischief, PACE), delay=turn / 45) for turn in range(90)]
            jobs = [
                self._job(mischief, dice.choice([0, dice.uniform(0, 1.5 * PACE)]))
                for _ in range(BORROWERS - (mischief == "interrupt"))
            ]
            if mischief == "interrupt":  # from 10 µs to 20 ms, so that every stage of a loan gets some
                jobs += [
                    replace(self._job(mischief, 0, customers=0), interrupt=10 ** dice.uniform(-5, -1.7))
                    for _ in range(4)
                ]
        return jobs

    def _job(self, mischief: str, nap: float, customers: float = CUSTOMERS) -> Job:
        """Return a new job. Some have a label or a deadline at all times, so that these meet every fault."""
        dice = self._dice
        style = dice.choice(STYLES + ["abandon"] * (6 if mischief == "abandon" else 0))
        style = "customer" if dice.random() < customers else style
        job = Job(next(self._numbers), style, nap, label=REPORT if dice.random() < 0.2 else None)
        if mischief != "deadline" and dice.random() < 0.7:
            return job
        if (
            dice.random() < 0.5
        ):  # from 0.3 ms to 2 s, so that it passes at every stage of a loan, or not at all
            return replace(job, deadline=10 ** dice.uniform(-3.5, 0.3))
        return replace(job, nap=0, deadline=PACE, commit_lead=dice.uniform(-0.01, 0.03))

    def _client(self, stop: threading.Event) -> None:
        sent = 0.0
        while not stop.wait(max(0.0, sent + PACE - time.monotonic())):
            jobs, sent = self._jobs(), time.monotonic()
            try:
                pid, receipts = self._site.request(jobs)
            except TimeoutError:
                raise Stuck(f"a request never came back: {jobs}") from None
            except (ConnectionError, http.client.HTTPException):
                self.receipts.extend([Receipt(job.number, error="worker died") for job in jobs])
                continue
            self.receipts.extend(receipts)
            self.answered[pid] = max([self.answered.get(pid, 0), *(each.answers for each in receipts)])
            if any(receipt.outcome is Outcome.OK for receipt in receipts):
                self._served[pid] = sent
