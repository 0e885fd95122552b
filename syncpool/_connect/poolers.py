"""What changes behind PgBouncer and its like."""

from __future__ import annotations

import re

from psycopg.pq.abc import PGconn

from .._config.options import Pooler
from ..errors import ConnectionRejected
from .hosting import SERVICES, Endpoint


def known_endpoint(pgconn: PGconn) -> Endpoint | None:
    """Return the hosted service's proxy that the connection's host name and port stand for, if any."""
    host, port = pgconn.host.decode(errors="replace").rstrip("."), int(pgconn.port or 5432)
    for service in SERVICES:
        for endpoint in service.endpoints:
            if endpoint.port in (None, port) and re.fullmatch(endpoint.host, host, re.I):
                return endpoint
    return None


def check_mode(endpoint: Endpoint, pooler: Pooler | None) -> None:
    """Raise `ConnectionRejected` unless `pooler` is safe behind this hosted pooler."""
    if pooler is None:
        problem = f"{endpoint.name} is in the path, and the pool must be told so."
    elif pooler == "session" and endpoint.always_shares:
        problem = (
            f"{endpoint.name} shares sessions, so pooler='session' would leak state between its clients."
        )
    else:
        return
    raise ConnectionRejected(f"{problem} Pass pooler={endpoint.pooler!r}.")


def unannounced() -> ConnectionRejected:
    """Return the error for a pooler whose mode is not known."""
    return ConnectionRejected(
        "a pooler such as PgBouncer is in the path, and resetting a session there could harm its other "
        "clients. Pass pooler='transaction' or pooler='session', to match its pool_mode. If you don't know "
        "that, 'transaction' is safe in every mode."
    )


def changes_session(culprit: str) -> ConnectionRejected:
    """Return the error for code that would leave state on a shared session."""
    return ConnectionRejected(
        f"{culprit}, which with pooler='transaction' could reach other clients. "
        "Use `settings`, which apply to each transaction, or ALTER ROLE ... SET."
    )
