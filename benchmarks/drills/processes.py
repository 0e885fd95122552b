"""Forks, signals and exits."""

from __future__ import annotations

import gc
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from .kit import Site, Verdict, error_of, now, start, unless, whole
from .pools import CONTENDERS, Contender, Pool

PID = "select pg_backend_pid()"


def _child(pool: Pool, parents: list[int]) -> NoReturn:
    """Make a request, and shut down as a worker does."""
    status = 2
    try:
        signal.alarm(8)
        status = int(pool.sql(PID) in parents)
        pool.close()
        gc.collect()
    finally:
        os._exit(status)


def _faults_of(child: int) -> list[str]:
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {0: [], 1: ["session shared"], -signal.SIGALRM: ["child hung"]}.get(status, ["child failed"])


def _fork(make: Contender, site: Site, locked: bool) -> Verdict:
    pool = make(site.login(), size=2).warm().warm()
    parents = site.sessions()
    held, forked = threading.Event(), threading.Event()

    def hold() -> None:
        with pool.lock():
            held.set()
            forked.wait()

    if locked:
        holder = start(hold)
        if not held.wait(10):
            holder.result(0)
    if not (child := os.fork()):
        _child(pool, parents)
    forked.set()
    faults = _faults_of(child)
    if not (whole(pool) and set(parents) <= set(site.sessions())):
        faults.append("parent's sessions ended")
    return unless(faults)


def fork(make: Contender, site: Site) -> Verdict:
    return _fork(make, site, locked=False)


def fork_locked(make: Contender, site: Site) -> Verdict:
    return _fork(make, site, locked=True)


def fork_on_loan(make: Contender, site: Site) -> Verdict:
    """The child leaves the block that it was forked in."""
    pool, table = make(site.login(), size=2).warm(), site.table()
    parents, child, faults = site.sessions(), None, []
    try:
        with pool.borrow() as loan:
            loan.sql(f"insert into {table} values (1)")
            if child := os.fork():
                faults += _faults_of(child)
                if site.ids():
                    faults.append("child committed parent's work")
            else:
                signal.alarm(8)
    except Exception:
        faults.append("parent's loan failed")
    if child == 0:
        _child(pool, parents)
    return unless(faults if site.ids() == [1] else [*faults, "parent's work lost"])


class Alarm(Exception):
    """What a signal handler raises."""


def _interrupt(work: Callable[[], object], error: type[BaseException], ready: Callable[[], object]) -> None:
    def handler(*args: object) -> None:
        raise error

    def send() -> None:
        ready()
        signal.pthread_kill(main, signal.SIGUSR1)

    main = threading.get_ident()
    signal.signal(signal.SIGUSR1, handler)
    sender = start(send)
    with suppress(error):
        error_of(work)
        sender.result()


def interrupts(make: Contender, site: Site) -> Verdict:
    table, faults = site.slow_table(), []
    for error in (KeyboardInterrupt, Alarm):
        for place in ("wait", "query", "return"):
            pool = make(site.login(), size=1).warm()
            if place == "wait":
                with pool.borrow():
                    _interrupt(pool.take, error, lambda: threading.Event().wait(0.3))
            else:
                statement = "select pg_sleep(1)" if place == "query" else f"insert into {table} values (null)"
                _interrupt(partial(pool.sql, statement), error, site.await_sleep)
            gc.collect()
            if not whole(pool):
                faults.append(f"in a {place}")
            site.sql("select pg_terminate_backend(pid, 5000) from unnest(%s::int[]) pid", [site.sessions()])
    return unless(faults)


def never_closed(make: Contender, site: Site) -> Verdict:
    script = (
        "import sys; from benchmarks.drills.pools import CONTENDERS; "
        f"pool = CONTENDERS[{CONTENDERS.index(make)}](input()); pool.sql('select 1'); print(flush=True)"
    )
    pipe = subprocess.PIPE
    root = Path(__file__).parents[2]
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=pipe, stdout=pipe, stderr=pipe, text=True, cwd=root
    ) as child:
        assert child.stdin and child.stdout
        print(site.login(), file=child.stdin, flush=True)
        if not child.stdout.readline():
            raise RuntimeError(child.communicate()[1])
        started = now()
        try:
            printed = any(child.communicate(timeout=30))
        except subprocess.TimeoutExpired:
            child.kill()
            return unless(["hung"])
    seconds = now() - started
    return Verdict(seconds < 2 and not printed, seconds, "printed" if printed else "")
