"""A synchronous, thread-safe PostgreSQL connection pool on psycopg 3."""

import importlib
from typing import TYPE_CHECKING

from .errors import (
    CommitOutcomeUnknown,
    ConnectionRejected,
    NoReplica,
    PoolClosed,
    PoolTimeout,
    TooManyRequests,
)
from .events import CloseReason, Event, EventKind
from .failover import FailoverPool
from .metrics import Metrics, Timing
from .pool import ConnectionPool
from .router import Router, RouterMetrics, ServerMetrics
from .sizing import recommended_pool_size

__version__ = "0.1.0"

__all__ = [
    "CloseReason",
    "CommitOutcomeUnknown",
    "ConnectionPool",
    "ConnectionRejected",
    "Event",
    "EventKind",
    "FailoverPool",
    "Metrics",
    "NoReplica",
    "PoolClosed",
    "PoolTimeout",
    "Router",
    "RouterMetrics",
    "ServerMetrics",
    "Timing",
    "TooManyRequests",
    "recommended_pool_size",
]

if TYPE_CHECKING:
    from . import flask as flask
    from . import sqlalchemy as sqlalchemy
else:

    def __getattr__(name):
        """An integration is imported on first use, since each needs an extra."""
        if name in ("flask", "sqlalchemy"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
