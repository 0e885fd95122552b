"""A synchronous, thread-safe PostgreSQL connection pool on psycopg 3."""

from .errors import CommitOutcomeUnknown, ConnectionRejected, PoolClosed, PoolTimeout, TooManyRequests
from .events import CloseReason, Event, EventKind
from .failover import FailoverPool
from .metrics import Metrics, Timing
from .pool import ConnectionPool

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
    "PoolClosed",
    "PoolTimeout",
    "Timing",
    "TooManyRequests",
]
