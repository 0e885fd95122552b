"""Servers for tests that run under Wine. They run outside it, and are worked by remote calls."""

from __future__ import annotations

import os
import secrets
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from xmlrpc.client import ServerProxy
from xmlrpc.server import SimpleXMLRPCRequestHandler, SimpleXMLRPCServer

from .server import LocalServer

#: Holds the URL of `hosting`.
VARIABLE = "TESTBED_HOST_URL"


class HostedServer(LocalServer):
    """It can be stopped, started, promoted and followed, but its files are out of reach."""

    def __init__(self) -> None:
        self.host = "127.0.0.1"
        self.port = 0

    def create(self) -> None:
        self.port, self.password = self._call("create", 0)

    def follow(self, primary: LocalServer) -> None:
        if self.port:
            self._call("follow", self.port, primary.port)
        else:
            self.port, self.password = self._call("create", primary.port)

    def rejoin(self, primary: LocalServer) -> None:
        self._call("rejoin", self.port, primary.port)

    def start(self) -> None:
        self._call("start", self.port)

    def stop(self, mode: str = "fast") -> None:
        self._call("stop", self.port, mode)

    def destroy(self) -> None:
        self._call("destroy", self.port)

    def _call(self, method: str, *args: object) -> Any:
        with ServerProxy(os.environ[VARIABLE]) as host:
            return getattr(host, method)(*args)


class _Host:
    """The other end of `HostedServer`. It knows each server by its port."""

    def __init__(self, new_server: Callable[[LocalServer | None], LocalServer]) -> None:
        self._new_server = new_server
        self._servers: dict[int, LocalServer] = {}

    def create(self, primary: int) -> tuple[int, str]:
        server = self._new_server(self._servers[primary] if primary else None)
        self._servers[server.port] = server
        return server.port, server.password

    def follow(self, port: int, primary: int) -> None:
        self._servers[port].follow(self._servers[primary])

    def rejoin(self, port: int, primary: int) -> None:
        self._servers[port].rejoin(self._servers[primary])

    def start(self, port: int) -> None:
        self._servers[port].start()

    def stop(self, port: int, mode: str) -> None:
        self._servers[port].stop(mode)

    def destroy(self, port: int) -> None:
        if server := self._servers.pop(port, None):
            server.destroy()


class _Listener(socketserver.ThreadingMixIn, SimpleXMLRPCServer):
    daemon_threads = True


@contextmanager
def hosting(new_server: Callable[[LocalServer | None], LocalServer]) -> Iterator[str]:
    """Answer the calls of `HostedServer` on the loopback interface. Yields the URL, which is a secret."""
    path = f"/{secrets.token_hex(16)}"
    handler = type("Handler", (SimpleXMLRPCRequestHandler,), {"rpc_paths": (path,)})
    host = _Host(new_server)
    with _Listener(("127.0.0.1", 0), handler, logRequests=False, allow_none=True) as listener:
        listener.register_instance(host)
        threading.Thread(target=listener.serve_forever, name="hosting", daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_address[1]}{path}"
        finally:
            listener.shutdown()
            for port in list(host._servers):
                host.destroy(port)
