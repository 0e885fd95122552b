"""What Neon, Supabase and RDS Proxy put between a client and its server."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from ..pgbouncer import PgBouncer
from ..relay import Relay
from ..server import Server
from .proxy import Proxy

NEON_DIRECT = "ep-still-lake-a1b2c3d4.c-2.us-east-2.aws.neon.tech"
NEON_POOLED = "ep-still-lake-a1b2c3d4-pooler.c-2.us-east-2.aws.neon.tech"
SUPAVISOR = "aws-0-eu-west-1.pooler.supabase.com"
RDS_PROXY = "shop.proxy-abcdefghijkl.us-east-1.rds.amazonaws.com"
_NEON_SETTINGS = {"neon.endpoint_id": "ep-still-lake-a1b2c3d4"}

#: The conditions for PostgreSQL in "Avoiding pinning an RDS Proxy". The local forms count here too.
_PINS = re.compile(
    r"(?:\A|;)\s*(?:set|reset|prepare|execute|deallocate|discard|declare|listen|load|create\s+temp\w*)\b"
    r"|\b(?:set_config|nextval|setval|pg_(?:try_)?advisory_lock\w*)\s*\(",
    re.I,
)
_LONGEST_UNPINNED = 16 * 1024


def neon(server: Server) -> Proxy:
    """Return the proxy of a direct endpoint."""
    return Proxy(server, parameters=_NEON_SETTINGS)


@contextmanager
def neon_pooled(server: Server) -> Iterator[PgBouncer]:
    """Yield the PgBouncer of a pooled endpoint. Neon's logs in to the server under its own name."""
    with (
        Proxy(server, parameters={**_NEON_SETTINGS, "application_name": "pgbouncer"}) as compute,
        PgBouncer(cast(Server, compute)) as bouncer,
    ):
        yield bouncer


@contextmanager
def supavisor(server: Server, port: int) -> Iterator[str]:
    """Yield a conninfo for Supabase's pooler, which is in session mode on port 5432 only."""
    address = "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in range(3))  # where the port is free
    with (
        PgBouncer(server, "session" if port == 5432 else "transaction") as bouncer,
        Relay((bouncer.host, bouncer.port), listen=(address, port)),
    ):
        yield server.conninfo(host=SUPAVISOR, hostaddr=address, port=port)


class RdsProxy:
    """Shares sessions between transactions, and reports the statements on which the real one would pin."""

    def __init__(self, server: Server) -> None:
        with ExitStack() as stack:
            self.bouncer = stack.enter_context(PgBouncer(server))
            self._proxy = stack.enter_context(Proxy(server, self.bouncer.port))
            self._stack = stack.pop_all()
        self.statements = self._proxy.statements

    def __enter__(self) -> RdsProxy:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stack.close()

    def conninfo(self, **overrides: Any) -> str:
        return self._proxy.conninfo(**{"host": RDS_PROXY, **overrides})

    @property
    def pinning(self) -> list[str]:
        return [sql for sql in self.statements if _PINS.search(sql) or len(sql) > _LONGEST_UNPINNED]
