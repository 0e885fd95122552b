"""Starts the pool's threads where no interrupt can reach, and puts them to sleep."""

from __future__ import annotations

import _thread
import queue
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context

from . import fork, gevent
from .clock import Clock

POLL = 0.002


class ThreadsUnavailable(RuntimeError):
    """This process may not start threads, so work that can't wait falls to the caller."""


def start(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread. Raises `ThreadsUnavailable`, or RuntimeError if the system has no more."""
    # A thread can inherit its starter's context, and with that a `deadline` that is not its own.
    thread = threading.Thread(target=Context().run, args=(target,), name=name, daemon=True)
    if fork.forks_in_c():
        raise ThreadsUnavailable
    try:
        _start_out_of_reach(thread)
    except RuntimeError as error:
        if "shutdown" in str(error):  # Python 3.12 starts no threads in `atexit`
            raise ThreadsUnavailable from None
        raise
    return thread


def start_or_call(name: str, target: Callable[[], object]) -> None:
    """Call `target` on a new thread, or on this one if none can start."""
    with suppress(RuntimeError):
        start(name, target)
        return
    target()  # outside the handler, or its errors would chain to that one


def waitable(seconds: float) -> float:
    """Return the nearest timeout that locks, queues and threads accept. On Windows the most is 49 days."""
    return max(0.0, min(seconds, threading.TIMEOUT_MAX))


def join_all(threads: Iterable[threading.Thread | None], deadline: float) -> None:
    """Wait for the threads to end, though not past `deadline`."""
    for thread in threads:
        if thread is not None and thread is not threading.current_thread():
            thread.join(waitable(deadline - Clock.now()))


def _start_out_of_reach(thread: threading.Thread) -> None:
    """Start the thread where no interrupt can strike.

    One inside `Thread.start()` can block the new thread for ever, or become a RuntimeError.
    Signal handlers run only on the main thread, so that has a bare thread make the call.
    """
    if gevent.is_patched("threading") or threading.get_ident() != threading.main_thread().ident:
        thread.start()
        return
    failures: list[RuntimeError] = []
    done = threading.Lock()
    done.acquire()

    def call() -> None:
        try:
            thread.start()
        except RuntimeError as error:
            failures.append(error)
        finally:
            done.release()

    _thread.start_new_thread(call, ())
    done.acquire(timeout=1)  # a signal handler may be calling, from where `threading` holds a lock of its own
    if failures:
        raise failures.pop()


def next_message(inbox: queue.SimpleQueue[object], timeout: float, process: fork.ProcessMark) -> object:
    """Wait for a message, or raise `queue.Empty`. Only one thread may read `inbox`, in that `process`."""
    # Before Python 3.13, a timed `get` starts by taking a lock of the queue's, and waits for ever if its time
    # has run out by then. This takes that lock first. The same can follow from a signal that is sent to
    # this very thread just as the time runs out, and then the next message wakes it.
    try:
        with suppress(queue.Empty):
            return inbox.get_nowait()
        return inbox.get(timeout=waitable(timeout))
    finally:
        gevent.stay_in(process)


def wait_until(condition: Callable[[], bool], limit: float, deadline: float) -> None:
    """Wait for the condition, but not past `limit`, nor for more than half of the time to `deadline`.

    The other half is kept back, so that a check that hangs fails no caller.
    """
    now = Clock.now()
    limit = min(limit, now + (deadline - now) / 2)
    for _ in range(int(max(0.0, limit - now) / POLL)):
        if condition() or Clock.now() >= limit:
            return
        time.sleep(POLL)
