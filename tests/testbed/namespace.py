"""Runs a function in network and mount namespaces of its own, where it may drop packets and edit /etc/hosts.

The servers stay outside. Inside, the first is at 127.0.0.11, the second at 127.0.0.12 and so on, each through
a pair of relays that meet at a Unix socket.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from psycopg.conninfo import make_conninfo

from .programs import program
from .relay import Relay
from .server import Server

_Value = TypeVar("_Value")
PORT = 5432


class Namespace:
    """What the function is given. Its methods work only inside."""

    def __init__(self, folder: Path, servers: Sequence[Server]) -> None:
        self.addresses = [f"127.0.0.{11 + number}" for number in range(len(servers))]
        self._folder = folder
        self._login = servers[0].conninfo(port=PORT)
        self._ip, self._nft = program("ip", "iproute2"), program("nft", "nftables")

    def conninfo(self, host: str, **overrides: Any) -> str:
        return make_conninfo(self._login, host=host, **overrides)

    def drop_packets(self, address: str) -> None:
        # On the way in: a packet that is dropped on the way out fails the sender's call.
        rules = f"ip daddr {address} drop; ip saddr {address} drop;"
        table = f"table ip faults {{ chain arrivals {{ type filter hook input priority 0; {rules} }}; }}"
        subprocess.run([self._nft, table], check=True)

    def point(self, name: str, *addresses: str) -> None:
        """Have the system's resolver give these addresses for the name."""
        with open(self._folder / "hosts", "r+") as hosts:  # one write, so that no lookup finds it empty
            hosts.write("".join(f"{address} {name}\n" for address in addresses).ljust(500, "\n"))

    def _enter(self, stack: ExitStack) -> None:
        subprocess.run([self._ip, "link", "set", "lo", "up"], check=True)
        (self._folder / "hosts").touch()
        subprocess.run(["mount", "--bind", self._folder / "hosts", "/etc/hosts"], check=True)
        for address in self.addresses:
            stack.enter_context(Relay(str(self._folder / address), listen=(address, PORT)))


def isolated(function: Callable[..., _Value], servers: Sequence[Server], *args: object) -> _Value:
    """Give ``function(namespace, *args)``. The function, its arguments and its result travel by pickle."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        namespace = Namespace(folder, servers)
        for address, server in zip(namespace.addresses, servers, strict=True):
            stack.enter_context(Relay((server.host, server.port), listen=str(folder / address)))
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        python = [sys.executable, "-c", f"import {__name__} as inside; inside._main()"]
        subprocess.run(
            [program("unshare", "util-linux"), "--net", "--mount", *as_root, *python],
            input=pickle.dumps((function, namespace, args)),
            cwd=Path(__file__).parents[2],
            check=True,
        )
        result: _Value = pickle.loads((folder / "result").read_bytes())
        return result


def _main() -> None:
    function, namespace, args = pickle.load(sys.stdin.buffer)
    with ExitStack() as stack:
        namespace._enter(stack)
        (namespace._folder / "result").write_bytes(pickle.dumps(function(namespace, *args)))
