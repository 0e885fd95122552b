"""gunicorn, in a network namespace where its packets can be dropped, and the means to reach it there."""

from __future__ import annotations

import http.client
import multiprocessing.connection as ipc
import pickle
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, cast

import psutil

from tests.testbed.gunicorn import Gunicorn
from tests.testbed.namespace import Namespace, isolated
from tests.testbed.pgbouncer import PgBouncer
from tests.testbed.programs import Unavailable, program
from tests.testbed.server import Server

from .terms import APPLICATION, PATIENCE, WORKERS, Job, Stuck


class Site:
    def __init__(self, folder: str, control: ipc.Connection, servers: Sequence[Server]) -> None:
        self._folder = folder
        self._control = control
        self._servers = servers
        self._master = psutil.Process(self._order("pid"))

    def workers(self) -> list[psutil.Process]:
        return self._master.children()

    def log(self) -> str:
        return str(self._order("log"))

    @contextmanager
    def cut_off_from(self, server: Server) -> Iterator[None]:
        self._order(self._servers.index(server))
        try:
            yield
        finally:
            self._order("mend")

    def request(self, jobs: Sequence[Job] = ()) -> tuple[int, Any]:
        """Give the pid of the worker that answered, and its receipts or, for no jobs, its census."""
        with closing(http.client.HTTPConnection("soak")) as web:
            web.sock = socket.socket(socket.AF_UNIX)
            web.sock.settimeout(2 * PATIENCE)
            web.sock.connect(f"{self._folder}/web")
            web.request("POST", "/", pickle.dumps(jobs))
            with web.getresponse() as response:
                if response.status != 200:
                    raise Stuck(f"a worker answered with status {response.status}")
                pid, answer = pickle.loads(response.read())
        return pid, answer

    def _order(self, order: str | int) -> Any:
        self._control.send(order)
        return self._control.recv()


@contextmanager
def open_site(servers: Sequence[Server], bouncers: Sequence[PgBouncer], gevent: bool) -> Iterator[Site]:
    """Start gunicorn. `bouncers` is empty, or has one for each server."""
    reachable = cast("list[Server]", [*servers, *bouncers])  # only their addresses are used
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(f"{folder}/control")
        listener.listen()
        inside = stack.enter_context(ThreadPoolExecutor(1)).submit(
            isolated, _host, reachable, folder, len(servers), gevent
        )
        stack.callback(listener.close)  # before the wait for `_host`, which ends when its orders do
        while not ipc.wait([listener], 0.1):
            if inside.done():
                raise Unavailable(f"gunicorn did not start in a network namespace: {inside.exception()}")
        control = stack.enter_context(ipc.Connection(listener.accept()[0].detach()))
        yield Site(folder, control, servers)


def _host(namespace: Namespace, folder: str, servers: int, gevent: bool) -> None:
    """Runs inside the namespace. An order is a word, or the index of a server to lose touch with."""
    _probe_for_vanished_clients()
    arguments = [f"--bind=unix:{folder}/web", f"--workers={WORKERS}", "--preload", "--timeout=0"]
    arguments += ["--config=python:benchmarks.soak.patched"] * gevent
    direct, pooled = namespace.addresses[:servers], namespace.addresses[servers:]
    env = {
        "DATABASE_URL": namespace.conninfo(",".join(pooled or direct), application_name=APPLICATION),
        "SOAK_DIRECT": namespace.conninfo(",".join(direct)) if pooled else "",
        "SOAK_GEVENT": "1" * gevent,
        "PROMETHEUS_MULTIPROC_DIR": tempfile.mkdtemp(dir=folder),
    }
    with (
        suppress(EOFError, ConnectionError, KeyboardInterrupt),
        Gunicorn("benchmarks.soak.app", *arguments, "--graceful-timeout=2", env=env) as web,
        ipc.Client(f"{folder}/control") as control,
    ):
        while True:
            order = control.recv()
            if order == "mend":
                subprocess.run([program("nft", "nftables"), "delete table ip faults"], check=True)
            elif isinstance(order, int):
                for address in namespace.addresses[order::servers]:  # the server's and its PgBouncer's
                    namespace.drop_packets(address)
            control.send(web.log() if order == "log" else web.process.pid)


def _probe_for_vanished_clients() -> None:
    """Give the relays keepalives, as a server has. Else a dropped goodbye would leave a backend for ever."""
    for listener in psutil.Process().net_connections("tcp4"):
        with socket.fromfd(listener.fd, socket.AF_INET, socket.SOCK_STREAM) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
