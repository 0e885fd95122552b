"""Starts the pool's threads where no interrupt can reach."""

from __future__ import annotations

import _thread
import threading

from . import green


def start(thread: threading.Thread) -> None:
    """An interrupt inside `Thread.start()` can block the new thread for ever, or become a RuntimeError.

    Signal handlers run only on the main thread, so that has a bare thread make the call.
    """
    if green.is_patched("threading") or threading.get_ident() != threading.main_thread().ident:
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
