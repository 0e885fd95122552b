"""Gets a server by the first means that this machine has."""

from __future__ import annotations

import gc
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING

from .programs import Unavailable, install, postgres_dir, say
from .server import LocalServer, Server

if TYPE_CHECKING:
    from .container import ContainerServer


def new_server() -> Server:
    """Start a server from local programs, else in Docker, else from programs installed for the purpose."""
    server = _local() or _in_docker()
    if server is None:
        install("postgresql")
        server = _local()
    if server is None:
        raise Unavailable(
            "PostgreSQL is installed, but initdb wasn't found: set TESTBED_PG_BIN to its folder"
        )
    try:
        server.create()
    except BaseException:
        server.destroy()
        raise
    return server


def _local() -> LocalServer | None:
    programs = postgres_dir()
    return LocalServer(programs) if programs else None


def _in_docker() -> ContainerServer | None:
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
