"""Makes psycopg yield to other greenlets, even if it was imported before gevent patched the process."""

from __future__ import annotations

import os
import selectors
import threading
from functools import cache
from typing import Any

import psycopg.connection
from psycopg import waiting

from .._runtime import fork, gevent


def cooperate() -> str | None:
    """Adapt psycopg to gevent, if that is in use. Return a warning if greenlets will block one another.

    Call it at a pool's first use in each process.
    """
    if (warning := gevent.check_patches()) or not gevent.is_patched("select"):
        return warning
    if "PSYCOPG_WAIT_FUNC" not in os.environ:
        _choose_again()
    elif waiting.wait is getattr(waiting, "wait_c", None):
        return "PSYCOPG_WAIT_FUNC is wait_c, so each query blocks every one of gevent's greenlets. Unset it."
    return None


def _choose_again() -> None:
    """Give psycopg the wait functions and the lock that it picks when gevent has come first.

    `gunicorn -k gevent --preload` needs this: it imports the application, forks, and only then patches.
    """
    waits: dict[str, Any] = vars(waiting)
    waits["DefaultSelector"] = _fork_safe(selectors.DefaultSelector)
    if waits["wait"] is waits.get("wait_c"):
        waits["wait"] = waiting.wait_poll
        if "wait_connect_gen" in waits:
            waits["wait_connect"] = waits["wait_connect_gen"]
    # Now that a query yields, a native lock would deadlock greenlets that share an unpooled connection.
    vars(psycopg.connection)["Lock"] = threading.Lock


@cache
def _fork_safe(base: Any) -> type:
    """Return a selector class in which a forked child can't carry on a handshake of its parent's pool."""

    class Selector(base):  # type: ignore[misc]
        def select(self, timeout: float | None = None) -> Any:
            process, ours = fork.process_mark(), threading.current_thread().name.startswith("syncpool-")
            ready = super().select(timeout)
            if ours:
                gevent.stay_in(process)
            return ready

    return Selector
