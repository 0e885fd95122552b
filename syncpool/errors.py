"""The exceptions that the pool raises beside psycopg's own."""

from psycopg import InterfaceError, OperationalError
from psycopg.errors import QueryCanceled


class PoolTimeout(OperationalError):
    """No connection could be lent in time: the pool is full, or the server can't be reached."""


class PoolClosed(OperationalError):
    """The pool is closed, or was made with ``open=False`` and has not been opened."""


class TooManyRequests(OperationalError):
    """The pool is overloaded: its queue is at ``max_waiting``, or the wait has passed ``queue_target``."""


class DeadlineExceeded(QueryCanceled):
    """A `deadline` has passed, so a statement was cancelled or not sent. Its transaction can't commit."""


class ConnectionRejected(OperationalError):
    """Connecting failed for a reason that waiting won't cure, such as a wrong password."""


class CommitOutcomeUnknown(OperationalError):
    """The connection was lost with a commit in flight. The work may or may not be committed."""


class NoReplica(OperationalError):
    """No replica can serve a read, and ``fallback=False`` keeps it off the primary."""


class LockUnavailable(OperationalError):
    """Another session holds the lock that `ConnectionPool.lock` was asked for."""


class LockLost(OperationalError):
    """The lock of `ConnectionPool.lock` is no longer held. A commit that raises this was rolled back."""


class ConnectionClosed(InterfaceError, OperationalError):
    """A connection was used after a loan that closed or lost it.

    Any use after a loan is an ``InterfaceError``, and psycopg raises ``OperationalError`` for a closed one.
    """


def one_line(error: object) -> str:
    """Return text from a server or a callback in a form that is safe in a log line or on a terminal."""
    text = " ".join(str(error).split()) or type(error).__name__
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
