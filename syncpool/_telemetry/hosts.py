"""What the pool knows of hosted services, for a report on a connection that is not the pool's."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from psycopg.pq.abc import PGconn, PGresult

from .._connect import path, poolers
from .._connect.server import WITHHELD

__all__ = ["WITHHELD", "HostedProxy", "find_hosted_proxy"]


class HostedProxy(NamedTuple):
    name: str
    #: The value of `pooler` to pass. None if the pool needs none.
    pooler: str | None


def find_hosted_proxy(pgconn: PGconn, execute: Callable[[bytes], PGresult]) -> HostedProxy | None:
    """Return the hosted service's proxy that the connection goes through, if the pool would recognise it."""
    endpoint = poolers.known_endpoint(pgconn)
    if endpoint and (endpoint.pooler or path.is_own_session(endpoint, execute)):
        return HostedProxy(endpoint.name, endpoint.pooler)
    return None
