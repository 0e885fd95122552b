"""What Flask and Django do alike with a request's scope: its label, its cookies and its 503."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import DeadlineExceeded, NoReplica, PoolTimeout, Router, TooManyRequests
from .._config.options import MAX_NAME_LENGTH
from .._routing.router import token_for
from .._runtime.scope import Scope, Write

_OVERLOAD_ERRORS = (DeadlineExceeded, NoReplica, PoolTimeout, TooManyRequests)
_IDEMPOTENT = ("GET", "HEAD", "OPTIONS", "PUT", "DELETE", "TRACE")


def as_label(text: str | None) -> str | None:
    """Return `text` cut to the length that a checkout's label may have."""
    return text and text[:MAX_NAME_LENGTH]


def is_shed(error: BaseException | None, scope: Scope | None) -> bool:
    """Return whether an error is to be a 503, which tells the client that nothing was committed."""
    return isinstance(error, _OVERLOAD_ERRORS) and not (scope and scope.unit.has_committed)


def retry_headers(method: str | None) -> dict[str, str]:
    """Return the headers of a 503. A POST may have charged a card before it reached the pool."""
    return {"Retry-After": "1"} if method in _IDEMPOTENT else {}


def take_cookie(scope: Scope, family: object, token: str | None) -> None:
    """Have a request's reads show the write that its user's cookie stands for."""
    if token is not None:
        scope.writes[family] = Write(token)


def own_write(scope: Scope, family: object) -> Write | None:
    """Return the last write that a request has made by itself."""
    write = scope.writes.get(family)
    return write if write and write.conn else None


def give_cookie(
    set_cookie: Callable[..., object], name: str, router: Router[Any], write: Write, **flags: Any
) -> None:
    """Have the user's later requests show a write."""
    if found := token_for(router, write):
        set_cookie(name, found[0], max_age=found[1], httponly=True, **flags)
