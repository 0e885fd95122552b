"""A TCP load balancer: a relay that sends each new connection to the next of several servers."""

from __future__ import annotations

import asyncio
import itertools

from .relay import Relay
from .server import Server


class Balancer(Relay):
    def __init__(self, *servers: Server) -> None:
        self.balance(*servers)
        super().__init__((servers[0].host, servers[0].port))

    def balance(self, *servers: Server) -> None:
        """Send new connections to these servers in turn. Those that are open stay where they are."""
        self._turns = itertools.cycle([(server.host, server.port) for server in servers])

    async def _serve(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        self.upstream = next(self._turns)
        await super()._serve(from_client, to_client)
