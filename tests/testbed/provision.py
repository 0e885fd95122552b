"""Gets a server by the first means that this machine has."""

from __future__ import annotations

import gc
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from . import hosted
from .programs import HAS_LOCAL_SERVERS, Unavailable, install, postgres_dir, say
from .server import LocalServer, Server

if TYPE_CHECKING:
    from .container import ContainerServer


def new_server() -> Server:
    """Start a server from local programs, else in Docker, else from programs installed for the purpose."""
    server = _local() or _in_docker() or _installed()
    with _destroyed_on_failure(server):
        server.create()
    return server


def new_local_server(standby_of: LocalServer | None = None) -> LocalServer:
    """Start a server that can take part in replication, which the container can't."""
    server = _local() or _installed()
    with _destroyed_on_failure(server):
        if standby_of:
            server.follow(standby_of)
        else:
            server.create()
    return server


@contextmanager
def _destroyed_on_failure(server: Server) -> Iterator[None]:
    try:
        yield
    except BaseException:
        server.destroy()
        raise


def _installed() -> LocalServer:
    if not HAS_LOCAL_SERVERS:
        raise Unavailable("on Windows, start Docker, or set SYNCPOOL_DEMO_URL to a server of your own")
    install("postgresql")
    if server := _local():
        return server
    raise Unavailable("PostgreSQL is installed, but initdb wasn't found: set TESTBED_PG_BIN to its folder")


def _local() -> LocalServer | None:
    if hosted.VARIABLE in os.environ:
        return hosted.HostedServer()
    programs = postgres_dir() if HAS_LOCAL_SERVERS else None
    return LocalServer(programs) if programs else None


def _in_docker() -> ContainerServer | None:
    if not find_spec("testcontainers"):  # as under `make quick`
        return None
    from .container import ContainerServer  # slow to import, and seldom needed

    # Where no engine answers, the Docker client drops an open socket. Collected later, it would fail a test.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        with suppress(Unavailable):
            server = ContainerServer()
            say("PostgreSQL is not installed, so the server runs in Docker")
            return server
        gc.collect()
    return None
