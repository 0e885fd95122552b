"""Cancels the query of a connection that has been cut, or whose borrower's deadline has passed.

A server doesn't notice a closed socket until its query ends. A cancel needs a connection of its own, which
can hang on a dead network, so it runs on a thread and nobody waits for it for long.
"""

from __future__ import annotations

import errno
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psycopg
from psycopg.pq.abc import PGcancelConn, PGconn

from .._runtime import gevent, threads
from .._runtime.clock import Clock
from . import libpq, protocol

CANCEL_TIMEOUT = 2.0
#: How long a caller who has other things to do waits for a cancel. On a healthy link it takes far less.
BRIEF_WAIT = 0.25
THREAD_NAME = "syncpool-cancel"

#: Sends a prepared cancel request, by a deadline if libpq allows one. It fails by raising, or with False.
Request = Callable[[float], object]


def prepare(pgconn: PGconn) -> Request:
    """Return a cancel request for the connection, which stays valid after that is closed."""
    if psycopg.capabilities.has_cancel_safe():
        return partial(_send_in_time, pgconn.cancel_conn())
    return partial(gevent.call_blocking, libpq.blocking_cancel(pgconn))


def start(request: Request) -> threading.Thread | None:
    """Send the request on a new thread, and return that. With no thread to be had, send it now."""
    with suppress(RuntimeError):
        return threads.start(THREAD_NAME, partial(_send, request, CANCEL_TIMEOUT))
    _send(request, BRIEF_WAIT)
    return None


def wait_for_all(timeout: float) -> None:
    """Wait for the cancels that are under way, which would die with the process."""
    running = [thread for thread in threading.enumerate() if thread.name == THREAD_NAME and thread.is_alive()]
    threads.join_all(running, Clock.now() + timeout)


def _send(request: Request, timeout: float) -> None:
    deadline = Clock.now() + timeout
    # The connection that was cut is about to free its own descriptor.
    while not _has_free_descriptor() and Clock.now() < deadline:
        time.sleep(0.002)
    with suppress(psycopg.Error):
        request(deadline)


def _has_free_descriptor() -> bool:
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno not in (errno.EMFILE, errno.ENFILE)
    return True


def _send_in_time(request: PGcancelConn, deadline: float) -> bool:
    request.start()
    return protocol.handshake(request.poll, request, deadline)
