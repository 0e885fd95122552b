"""One server, with the poolers in front of it, serves all of this folder's tests in a process.

It is not the `server` of the other tests, because a pooler keeps sessions open between tests.
"""

from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from tests.testbed import PgBouncer, Pgpool, new_local_server

from ..helpers import PATIENCE
from .routes import DIRECT, PGPOOL, SESSION, TRANSACTION, Route

POOLERS = {
    SESSION: lambda server: PgBouncer(server, "session"),
    # With one server session, whatever a client leaves on it is there for every other.
    TRANSACTION: lambda server: PgBouncer(
        server, "transaction", default_pool_size=1, query_wait_timeout=PATIENCE
    ),
    # Pgpool would take a killed backend for a dead server. Each cancel occupies a child for a second.
    PGPOOL: lambda server: Pgpool(
        server,
        failover_on_backend_error="off",
        failover_on_backend_shutdown="off",
        connection_cache="off",
        num_init_children=32,
    ),
}


@pytest.fixture(scope="session")
def route_named():
    """A function that returns the route of a name. It starts each pooler at its first use."""
    with ExitStack() as stack:
        server = stack.enter_context(new_local_server())
        # These tests log in thousands of times, and checking a password is most of the cost of that.
        (server.data / "pg_hba.conf").write_text("host all all 127.0.0.1/32 trust\n")
        server.sql("select pg_reload_conf()")
        server.sql(Path(__file__).with_name("schema.sql").read_text())

        @cache
        def route_named(name):
            front = server if name == DIRECT else stack.enter_context(POOLERS[name](server))
            return Route(name, front.conninfo(), server.conninfo())

        yield route_named


@pytest.fixture
def route(request, route_named):
    return route_named(request.param)
