"""The application. gunicorn preloads it, so each worker is forked from a parent whose pool is in use.

Requests and answers are pickles, and come only through a Unix socket in a private folder.
"""

from __future__ import annotations

import gc
import linecache
import logging
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import psutil
import psycopg

from examples.demo.workload import Pool

from .bank import Bank
from .borrower import Borrower, check_label_limit
from .crew import Crew
from .customer import Customer
from .shop import Shop
from .terms import DIRECT, GEVENT, MAX_SIZE, PATIENCE, REPORT, TIMEOUT, Census, Job, Receipt

_TICK = 0.05

logging.basicConfig(level=logging.ERROR, format="%(levelname)s %(name)s: %(message)s")
url = os.environ["DATABASE_URL"]
options: dict[str, Any] = {
    "timeout": TIMEOUT,
    "max_lifetime": 60,
    "settings": {"statement_timeout": "60s", "idle_in_transaction_session_timeout": "60s"},
    **({"pooler": "transaction"} if DIRECT else {}),
}
bank = Bank(url, **options)
sites: list[Bank | Shop] = [bank, Shop(url, **options)]
pool: Pool = bank.pool
pool.wait(PATIENCE)
crew = Crew(pool, url, **options)
for site in sites:  # the frameworks load what they need, which would later look like a leak
    for way in site.exports:
        Customer([site], Job(0, "customer", 0)).export(way)
bank.own_engine.connect().close()
gc.collect()
gc.freeze()  # makes the collections below cheap


def serve(jobs: list[Job]) -> list[Receipt]:
    """Run each job on a new thread, or in turn on the main one if it needs a signal for its interrupt."""
    crew.start()
    borrowers = [Borrower(pool, job) for job in jobs if job.style != "customer"]
    everyone: list[Borrower | Customer] = [*borrowers]
    everyone += [Customer(sites, job) for job in jobs if job.style == "customer"]
    threads = [threading.Thread(target=each.work) for each in everyone if not each.job.interrupt]
    done = threading.Event()
    knocks: list[Receipt] = []
    stalls: list[tuple[float, float]] = []
    bystanders = [
        threading.Thread(target=_watch_for_stalls, args=(done, stalls, time.monotonic())),
        threading.Thread(target=_knock, args=(done, knocks)),
    ]
    for thread in (*bystanders, *threads):
        thread.start()
    for borrower in borrowers:
        if borrower.job.interrupt:
            borrower.work()
    for thread in threads:
        thread.join()
    done.set()
    for thread in bystanders:
        thread.join()
    check_label_limit(borrowers)
    if any(each.receipt.error for each in everyone):
        gc.collect()  # a loan that was dropped keeps its slot until it is collected
    receipts = [each.receipt for each in everyone] + knocks
    for receipt in receipts:
        receipt.stalls = stalls
    return receipts + crew.receipts()


def _watch_for_stalls(done: threading.Event, stalls: list[tuple[float, float]], last: float) -> None:
    """Note when a ready thread can't run. On a busy machine, one worker can starve while others go on."""
    is_done = False
    while not is_done:
        is_done, now = done.wait(_TICK), time.monotonic()
        if now - last > 2 * _TICK:
            stalls.append((last + _TICK, now))
        last = now


def _knock(done: threading.Event, receipts: list[Receipt]) -> None:
    """A silent server holds up every borrower. This goes on putting the checkout's deadline to the test."""
    while not done.wait(0.4):
        borrower = Borrower(pool, Job(0, "knock", 0))
        borrower.work()
        receipts.append(borrower.receipt)


def census() -> Census:
    crew.stop()
    bank.own_engine.dispose()
    linecache.clearcache()  # a formatted traceback leaves a block for each line of its source files
    gc.collect()
    loans = 0
    with ExitStack() as stack:
        with suppress(psycopg.OperationalError):
            while loans < MAX_SIZE:
                stack.enter_context(pool.connection(label=None if loans else REPORT))
                loans += 1
        time.sleep(0.1)  # leaves the requests that came with this one to the other workers
        me = psutil.Process()
        names = tuple(sorted(thread.name for thread in threading.enumerate()))  # greenlets among them
        threads = len(names) if GEVENT else me.num_threads()  # gevent keeps up to ten for name lookups
        return Census(loans, threads, me.num_fds(), sys.getallocatedblocks(), me.memory_info().rss, names)


def application(environ: dict[str, Any], start_response: Callable[..., object]) -> list[bytes]:
    jobs = pickle.loads(environ["wsgi.input"].read())
    body = pickle.dumps((os.getpid(), serve(jobs) if jobs else census()))
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
