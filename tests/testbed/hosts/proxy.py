"""A proxy that reads PostgreSQL's protocol, gives each client its own session, and invents its process id."""

from __future__ import annotations

import socket
import socketserver
import struct
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from io import BufferedIOBase
from typing import Any

from ..server import Server

_CANCEL_REQUEST = struct.pack("!i", 80877102)


class Proxy(socketserver.ThreadingTCPServer):
    """Speaks no TLS. It hangs up on a cancel request, and keeps that until `pass_cancels`.

    `parameters` are added to each login, as settings.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, server: Server, port: int = 0, parameters: Mapping[str, str] | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host, self.port, self.password = "127.0.0.1", self.server_address[1], server.password
        self.upstream = (server.host, port or server.port)
        self.parameters = parameters or {}
        #: The SQL that clients have sent, by either protocol.
        self.statements: list[str] = []
        self.cancels: list[bytes] = []
        self._server = server
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()
        self.server_close()

    def conninfo(self, **overrides: Any) -> str:
        return self._server.conninfo(**{"hostaddr": self.host, "port": self.port, **overrides})

    def pass_cancels(self) -> None:
        """Send the server the cancel requests that have come, and wait until it has acted on them."""
        while self.cancels:
            with socket.create_connection(self.upstream) as upstream:
                upstream.sendall(_framed(_CANCEL_REQUEST + _invented(self.cancels.pop())))
                upstream.recv(1)


class _Handler(socketserver.StreamRequestHandler):
    server: Proxy
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError, struct.error), socket.create_connection(self.server.upstream) as upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            login = _read_body(self.rfile)
            if login.startswith(_CANCEL_REQUEST):
                self.server.cancels.append(login.removeprefix(_CANCEL_REQUEST))
                return
            added = "".join(f"{name}\0{value}\0" for name, value in self.server.parameters.items())
            upstream.sendall(_framed(login[:-1] + added.encode() + b"\0"))
            threading.Thread(target=self._pass_answers, args=(upstream,), daemon=True).start()
            for kind, body in _messages(self.rfile):
                if kind in b"QP":
                    self.server.statements.append(body.split(b"\0")[kind == b"P"].decode(errors="replace"))
                upstream.sendall(kind + _framed(body))
            upstream.shutdown(socket.SHUT_RDWR)

    def _pass_answers(self, upstream: socket.socket) -> None:
        with suppress(OSError), upstream.makefile("rb") as answers:
            for kind, body in _messages(answers):
                self.connection.sendall(kind + _framed(_invented(body) if kind == b"K" else body))
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


def _invented(key: bytes) -> bytes:
    """Return the server's BackendKeyData with another process id, or such a key as it was."""
    return bytes([key[0] ^ 0x40]) + key[1:]


def _messages(stream: BufferedIOBase) -> Iterator[tuple[bytes, bytes]]:
    with suppress(OSError, struct.error):
        while kind := stream.read(1):
            yield kind, _read_body(stream)


def _read_body(stream: BufferedIOBase) -> bytes:
    (length,) = struct.unpack("!i", stream.read(4))
    return stream.read(length - 4)


def _framed(body: bytes) -> bytes:
    return struct.pack("!i", len(body) + 4) + body
