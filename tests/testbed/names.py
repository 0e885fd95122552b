"""A stand-in for DNS within this process: one name, which can be pointed at servers, fail or hang."""

from __future__ import annotations

import socket
import threading
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from .relay import Relay
from .server import Server, free_port

NAME = "primary.test"


class Names:
    """A name gives addresses and no ports, so each server is reached through a relay at one common port."""

    def __init__(self) -> None:
        self.port = free_port()
        self.lookups = 0
        self.failing = False
        #: Lookups hang while this is clear.
        self.answering = threading.Event()
        self.answering.set()
        self.relays: dict[str, Relay] = {}
        self._addresses: dict[Server, str] = {}
        self._answer: list[str] = []
        self._resolve = socket.getaddrinfo
        self._stack = ExitStack()

    def __enter__(self) -> Names:
        self._stack.enter_context(patch("socket.getaddrinfo", self._look_up))
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.answering.set()
        self._stack.close()

    def conninfo(self, server: Server, **overrides: Any) -> str:
        """Point the name at `server`, and give its login under that name."""
        self.point(server)
        return server.conninfo(host=NAME, port=self.port, **overrides)

    def new_address(self, server: Server) -> str:
        address = f"127.0.0.{11 + len(self.relays)}"
        relay = Relay((server.host, server.port), listen=(address, self.port))
        self.relays[address] = self._stack.enter_context(relay)
        return address

    def address(self, server: Server) -> str:
        if server not in self._addresses:
            self._addresses[server] = self.new_address(server)
        return self._addresses[server]

    def point(self, *where: Server | str) -> None:
        self._answer = [place if isinstance(place, str) else self.address(place) for place in where]

    def _look_up(self, host: str, *args: Any, **kwargs: Any) -> list[Any]:
        if host != NAME:
            return self._resolve(host, *args, **kwargs)
        self.lookups += 1
        self.answering.wait()
        if self.failing:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return [found for address in self._answer for found in self._resolve(address, *args, **kwargs)]
