"""Tells whether gevent has patched the process, and whether the pool can work with those patches."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from . import fork
from .clock import Clock

_REMEDY = (
    "Start the program with `from gevent import monkey; monkey.patch_all()`, before any other import. "
    "Under gunicorn, put that line at the top of gunicorn.conf.py."
)
TOO_LATE = (
    "gevent patched this process after the pool was first used in it, which has left the pool's threads "
    f"and locks unusable. {_REMEDY}"
)


def is_patched(module: str) -> bool:
    # The function is missing while another thread is still importing gevent.
    ask = getattr(sys.modules.get("gevent.monkey"), "is_module_patched", None)
    return bool(ask and ask(module))


def stay_in(process: fork.ProcessMark) -> None:
    """Block for ever in a forked child, where the pool's own threads live on if they are greenlets.

    They can't end instead: `threading` has forgotten them, and would print a traceback for each.
    """
    if not process.is_current_process():
        threading.Event().wait()


def call_blocking(function: Callable[[], object], deadline: float) -> object:
    """Return the result of a function that blocks in C, and let other greenlets run meanwhile.

    Under gevent it gets a real thread, and the result is False if it fails or is still running at `deadline`.
    The hub's own threads are few, and name lookups need them.
    """
    if not is_patched("threading") or fork.forks_in_c():
        return function()
    results: list[object] = []

    def call() -> None:
        result: object = False
        with suppress(Exception):
            result = function()
        results.append(result)

    try:
        sys.modules["gevent.monkey"].get_original("_thread", "start_new_thread")(call, ())
    except RuntimeError:  # no thread can start
        return False
    while not results and Clock.now() < deadline:
        time.sleep(0.001)
    return results[0] if results else False


def check_patches() -> str | None:
    """Return a warning if greenlets will block one another. Raise if the pool would hang the process."""
    threads, select = is_patched("threading"), is_patched("select")
    if not (threads or select):
        return None
    if threads and not is_patched("queue"):
        raise RuntimeError(
            f"gevent has patched threading but not queue, so the pool would hang the process. {_REMEDY}"
        )
    if not select:
        return f"gevent has not patched select, so each query blocks every greenlet. {_REMEDY}"
    if not threads:
        return (
            "gevent has not patched threading, so a greenlet that waits for a connection blocks those that "
            f"could return one. {_REMEDY}"
        )
    return None
