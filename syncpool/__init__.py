"""A synchronous, thread-safe PostgreSQL connection pool on psycopg 3."""

import importlib
from typing import TYPE_CHECKING

from ._pool.stats import Health
from ._runtime.deadlines import deadline
from ._sizing.advice import Advice
from .errors import (
    CommitOutcomeUnknown,
    ConnectionRejected,
    DeadlineExceeded,
    LockLost,
    LockUnavailable,
    NoReplica,
    PoolClosed,
    PoolTimeout,
    TooManyRequests,
)
from .events import CloseReason, Event, EventKind
from .metrics import LoanInfo, Metrics, RouterMetrics, ServerMetrics, Timing
from .pool import ConnectionPool

__version__ = "0.2.0"

__all__ = [
    "Advice",
    "CloseReason",
    "CommitOutcomeUnknown",
    "ConnectionPool",
    "ConnectionRejected",
    "DeadlineExceeded",
    "Event",
    "EventKind",
    "FailoverPool",
    "Health",
    "LoanInfo",
    "LockLost",
    "LockUnavailable",
    "Metrics",
    "NoReplica",
    "PoolClosed",
    "PoolTimeout",
    "Router",
    "RouterMetrics",
    "ServerMetrics",
    "Timing",
    "TooManyRequests",
    "deadline",
    "recommended_pool_size",
]

if TYPE_CHECKING:
    from . import compat as compat
    from . import flask as flask
    from . import opentelemetry as opentelemetry
    from . import prometheus as prometheus
    from . import sqlalchemy as sqlalchemy
    from ._failover.pool import FailoverPool
    from ._routing.router import Router
    from ._sizing.formulas import recommended_pool_size
else:
    # Imported on first use: an integration needs its extra, and a short script shouldn't wait for the rest.
    _INTEGRATIONS = ("compat", "flask", "opentelemetry", "prometheus", "sqlalchemy")
    _HOMES = {
        "FailoverPool": "_failover.pool",
        "Router": "_routing.router",
        "recommended_pool_size": "_sizing.formulas",
    }

    def __getattr__(name):
        if name in _INTEGRATIONS:
            return importlib.import_module(f"{__name__}.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
