"""What the pool does to a connection's socket behind libpq's back."""

from __future__ import annotations

import _socket
import errno
import math
import os
import selectors
import socket
import struct
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psycopg
from psycopg.pq import ConnStatus
from psycopg.pq.abc import PGconn

_Value = TypeVar("_Value")

# From Linux's struct tcp_info: retransmits, probes, last_data_sent, last_data_recv and last_ack_recv.
_TCP_INFO = struct.Struct("=2xBB40xI4xII")
# With this flag, a default timeout in the application can't change a socket's mode when it is wrapped.
_KEEP_MODE: int = getattr(socket, "SOCK_NONBLOCK", 0)
#: macOS's TCP_RXT_CONNDROPTIME: the seconds of retransmission after which a connection is dropped.
_RETRANSMIT_LIMIT = 0x80 if sys.platform == "darwin" else None
_A_DAY = 86400

#: On Windows a thread that waits for a socket sleeps on through its shutdown. See `noticing_shutdown`.
SHUTDOWN_WAKES = sys.platform != "win32"


class Socket:
    """A descriptor that libpq owns. Its number may be reused at any time, so each use checks."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._identity = _identity(fd)

    def shut(self) -> None:
        """End the session, and wake a thread that is blocked on it. Safe while that thread is in libpq."""
        with suppress(OSError), self._duplicate() as sock:
            sock.shutdown(socket.SHUT_RDWR)

    def detach_after_fork(self) -> None:
        """In a forked child: point the descriptor at the null device, so nothing can reach the session."""
        if self._is_at(self._fd):
            with suppress(OSError), open(os.devnull, "r+b", buffering=0) as null:
                os.dup2(null.fileno(), self._fd, inheritable=False)

    def is_silent(self, limit: float) -> bool:
        """Return whether the peer has ignored what we sent for `limit` seconds. Only Linux can tell.

        Keepalives don't run while data is unacknowledged, and the kernel retransmits for a quarter of an
        hour. A server that has only stopped reading still answers probes, so it doesn't count as silent.
        """
        if (info := self._tcp_info()) is None:
            return False
        retransmits, probes, sent_ms_ago, _, acked_ms_ago = info
        ignored = probes >= 3 or (retransmits >= 3 and 1000 < sent_ms_ago < acked_ms_ago)
        return ignored and acked_ms_ago >= limit * 1000

    def seconds_since_received(self) -> float | None:
        """Return how long ago data last came in. Only Linux can tell, and only of TCP: else return None."""
        return info[3] / 1000 if (info := self._tcp_info()) else None

    def limit_silence(self, limit: float) -> None:
        """Have macOS do what `is_silent` is for. Windows gives up by itself, after five retransmissions."""
        if _RETRANSMIT_LIMIT is not None and limit <= _A_DAY:
            with suppress(OSError), self._duplicate() as sock:
                sock.setsockopt(socket.IPPROTO_TCP, _RETRANSMIT_LIMIT, math.ceil(limit))

    def _tcp_info(self) -> tuple[int, ...] | None:
        if sys.platform == "linux":
            with suppress(OSError), self._duplicate() as sock:  # a Unix socket has no TCP_INFO
                return _TCP_INFO.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
        return None

    def _is_at(self, fd: int) -> bool:
        return self._identity is not None and _identity(fd) == self._identity

    @contextmanager
    def _duplicate(self) -> Iterator[_socket.socket]:
        # The copy is checked, not the original, whose number could change hands after the check.
        try:
            fd = _socket.dup(self._fd)
        except OSError:  # with no descriptor free, a borrower that is never woken is worse than that risk
            fd = self._fd
        try:
            if not self._is_at(fd):
                raise OSError("the descriptor has been closed or reused")
            yield _view(fd)
        finally:
            if fd != self._fd:
                _socket.close(fd)


def local_address(fd: int) -> Any:
    """Return this end's address, as `getsockname` does."""
    return _view(fd).getsockname()


def is_ready(fd: int, events: int) -> bool:
    """Return whether a socket is ready now for any of `events`. This takes no descriptor of its own."""
    with selectors.SelectSelector() if sys.platform == "win32" else selectors.PollSelector() as selector:
        selector.register(fd, events)
        return bool(selector.select(0))


def noticing_shutdown(exchange: Generator[Any, Any, _Value], pgconn: PGconn) -> Generator[Any, Any, _Value]:
    """Run an exchange so that `Socket.shut` ends it, and leaves the connection lost, on Windows too.

    It tries the socket at each interval, ready or not, which is harmless since libpq's sockets never block.
    """
    try:
        wanted = next(exchange)
        while True:
            wanted = exchange.send((yield wanted) or int(wanted))
    except StopIteration as stop:
        value: _Value = stop.value
        return value
    except psycopg.OperationalError:
        # libpq doesn't take this error for a loss, so a commit that was cut would seem to have failed.
        if pgconn.status == ConnStatus.OK and _is_shut(pgconn.socket):
            pgconn.finish()
        raise


def _is_shut(fd: int) -> bool:
    try:
        _view(fd).recv(1, socket.MSG_PEEK)
    except OSError as error:
        return error.errno == errno.ESHUTDOWN
    return False


def _identity(fd: int) -> object:
    """Return what tells this socket from every other, or None if it is closed or has lost its peer."""
    with suppress(OSError):
        if sys.platform != "win32" and (status := os.fstat(fd)).st_ino:
            return status.st_dev, status.st_ino
        # Windows has no inodes, and macOS gives 0 for each TCP socket. No two connections share both ends.
        sock = _view(fd)
        return sock.getsockname(), sock.getpeername()
    return None


class _View(_socket.socket):  # the class that gevent doesn't replace
    """A socket object that leaves its descriptor open, even if an interrupt makes us drop it."""

    __del__ = _socket.socket.detach


def _view(fd: int) -> _socket.socket:
    if _KEEP_MODE or sys.platform == "win32" or not os.get_blocking(fd):
        return _View(type=socket.SOCK_STREAM | _KEEP_MODE, fileno=fd)
    # Without the flag, wrapping can make a socket non-blocking. One that blocks is none of libpq's.
    raise OSError("the descriptor has been reused")
