"""`syncpool.deadline`: a time limit that follows the caller's context."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from .._config import options as checked
from .blocks import around_calls
from .clock import Clock

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: A decorated function has its deadline under this name. `functools.wraps` passes it on to other decorators.
OWN_DEADLINE = "_syncpool_deadline"


class Limit(NamedTuple):
    """The deadline that is in force."""

    expires_at: float
    #: The length of the deadline that ends first, for error messages.
    seconds: float
    outer: Limit | None


_limit: ContextVar[Limit | None] = ContextVar("syncpool.deadline", default=None)
#: Returns the caller's `Limit`, or None outside any `deadline`.
current_limit: Callable[[], Limit | None] = _limit.get


class deadline:
    """Limits the time of all database work inside a ``with`` block or a decorated function, on every pool::

        with syncpool.deadline(2.0), pool.connection() as conn:
            conn.execute("select report()")

    When the time is up, a checkout raises `PoolTimeout`. A statement is cancelled on the server, or is not
    sent, and raises `DeadlineExceeded`. No commit is begun after that. Python code is not interrupted.

    A deadline follows threads and greenlets as a context variable does, and an inner one can only shorten
    it. On a Flask or Django view, the decorator takes the place of the application's deadline.

    :param seconds: The time from entering the block, or from each call. ``None`` adds no limit.
    """

    def __init__(self, seconds: float | None) -> None:
        self._seconds = checked.seconds_or_never("deadline", seconds)

    def __repr__(self) -> str:
        return f"syncpool.deadline({None if self._seconds == math.inf else self._seconds})"

    def __enter__(self) -> None:
        # All state is in the context, so threads can share this object.
        outer, expires_at = _limit.get(), Clock.now() + self._seconds
        if outer is not None and outer.expires_at <= expires_at:
            _limit.set(Limit(outer.expires_at, outer.seconds, outer))
        else:
            _limit.set(Limit(expires_at, self._seconds, outer))

    def __exit__(self, *exc_info: object) -> None:
        if (limit := _limit.get()) is not None:
            _limit.set(limit.outer)

    def __call__(self, function: _Function) -> _Function:
        """Return a function that runs `function` under this deadline."""
        wrapper = around_calls(self, function, "syncpool.deadline")
        setattr(wrapper, OWN_DEADLINE, self)
        return wrapper
