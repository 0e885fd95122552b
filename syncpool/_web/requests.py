"""What Flask and Django do alike with a request's scope: its stream, its cookies and its 503."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from .. import DeadlineExceeded, NoReplica, PoolTimeout, Router, TooManyRequests
from .._config.options import MAX_NAME_LENGTH
from .._routing.router import token_for
from .._runtime.scope import Scope, Write, variable

_Chunk = TypeVar("_Chunk")

_OVERLOAD_ERRORS = (DeadlineExceeded, NoReplica, PoolTimeout, TooManyRequests)
_IDEMPOTENT = ("GET", "HEAD", "OPTIONS", "PUT", "DELETE", "TRACE")
_END: Any = object()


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


class Stream:
    """Runs the body of a response in its request's scope, on whichever thread, and nothing between chunks."""

    def __init__(self, scope: Scope) -> None:
        self._scope: Scope | None = scope

    @contextmanager
    def resumed(self) -> Iterator[None]:
        outside = variable.get()
        variable.set(self._scope)
        try:
            yield
        finally:
            self._scope = variable.get()  # the body may have a block open
            variable.set(outside)

    def chunks(self, body: Iterable[_Chunk]) -> Iterator[_Chunk]:
        chunks = iter(body)
        while True:
            with self.resumed():
                chunk = next(chunks, _END)
            if chunk is _END:
                return
            yield chunk

    async def async_chunks(self, body: AsyncIterable[_Chunk]) -> AsyncIterator[_Chunk]:
        chunks = aiter(body)
        while True:
            with self.resumed():
                chunk = await anext(chunks, _END)
            if chunk is _END:
                return
            yield chunk
