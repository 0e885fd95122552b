"""Hands out loopback ports that no other process of the testbed will pick."""

from __future__ import annotations

import secrets
import socket
import threading

# Below the range that outgoing connections use, so that a port is still free after a server's restart.
_BLOCKS = range(15000, 30000, 50)

_lock = threading.Lock()
_unused: list[int] = []


def free_port() -> int:
    """Return a port that stays this caller's while nothing listens on it, as when its server is stopped."""
    with _lock:
        while True:
            if not _unused:
                _unused.extend(_reserve_block())
            port = _unused.pop()
            with socket.socket() as probe:
                if _bind(probe, port):
                    return port


def _reserve_block() -> range:
    """Reserve a block of TCP ports until this process ends, by holding the UDP port at its start."""
    for first in secrets.SystemRandom().sample(_BLOCKS, len(_BLOCKS)):
        with socket.socket(type=socket.SOCK_DGRAM) as reservation:
            if _bind(reservation, first):
                reservation.detach()
                return range(first, first + _BLOCKS.step)
    raise RuntimeError(f"all ports from {_BLOCKS.start} to {_BLOCKS.stop} are reserved")


def _bind(sock: socket.socket, port: int) -> bool:
    try:
        sock.bind(("127.0.0.1", port))
    except OSError:
        return False
    return True
