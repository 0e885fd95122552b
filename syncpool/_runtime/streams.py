"""Carries a scope into the body of a response, which runs after its view has returned."""

from __future__ import annotations

import inspect
import io
from collections.abc import AsyncIterable, AsyncIterator, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from .scope import Scope, known_rollback, own_calls, variable

_Chunk = TypeVar("_Chunk")
_END: Any = object()


class Stream:
    """Runs the body of a response in a scope, on whichever thread, and nothing between chunks."""

    def __init__(self, scope: Scope) -> None:
        self._scope: Scope | None = scope
        self._calls, self._rollback = own_calls.get(), known_rollback.get()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        outside, calls = variable.get(), own_calls.get()
        variable.set(self._scope)
        own_calls.set(self._calls)
        if self._rollback > known_rollback.get():  # an error page may be read in another context
            known_rollback.set(self._rollback)
        try:
            yield
        finally:
            self._scope, self._calls = variable.get(), own_calls.get()  # the body may have a block open
            variable.set(outside)
            own_calls.set(calls)

    def chunks(self, body: Iterable[_Chunk]) -> Iterator[_Chunk]:
        chunks = iter(body)
        while True:
            with self.resumed():
                chunk = next(chunks, _END)
            if chunk is _END:
                return
            yield chunk

    def closing(self, body: Generator[_Chunk, Any, Any]) -> Iterator[_Chunk]:
        """Like `chunks`, and close the body in the scope too, even if no chunk has been read."""

        def chunks() -> Iterator[Any]:
            try:
                yield
                yield from self.chunks(body)
            finally:
                with self.resumed():
                    body.close()

        next(started := chunks())
        return started

    async def async_chunks(self, body: AsyncIterable[_Chunk]) -> AsyncIterator[_Chunk]:
        chunks = aiter(body)
        while True:
            with self.resumed():
                chunk = await anext(chunks, _END)
            if chunk is _END:
                return
            yield chunk


def follow_stream(result: Any, block: Scope) -> Any:
    """Return a function's result. If that streams or has yet to be rendered, it will be in this block."""
    response = result[0] if type(result) is tuple and result else result
    is_generator = inspect.isgenerator(response)
    is_response = hasattr(type(response), "streaming") or hasattr(type(response), "is_streamed")
    if not (is_generator or is_response):
        return result
    stream = Stream(scope := block.with_open_blocks())
    if is_generator:  # in a request too, where the caller may read it or wrap it in another
        variable.set(block)  # a block that it has open is not its reader's
        body = stream.closing(response)
        response, result = body, body if result is response else (body, *result[1:])
    if getattr(response, "is_rendered", None) is False:  # Django's TemplateResponse
        _render_in(stream, response)
    elif scope.unit.is_request:  # the integration runs the stream, and closes it too
        scope.unit.streams += ((response, scope),)
    elif inspect.isgenerator(getattr(response, "response", None)):  # Werkzeug's
        response.response = stream.closing(response.response)
    elif streams_code(response):
        wrap: Any = stream.async_chunks if response.is_async else stream.chunks
        response.streaming_content = wrap(response.streaming_content)
    return result


def streams_code(response: Any) -> bool:
    """Return whether a response of Django's streams something other than a plain file."""
    if (file := getattr(response, "file_to_stream", None)) is None:
        return bool(getattr(response, "streaming", False))
    with suppress(AttributeError, OSError, ValueError):
        file.fileno()
        return False
    return not isinstance(file, io.BytesIO)


def _render_in(stream: Stream, response: Any) -> None:
    render = response.render

    def render_now() -> object:
        vars(response).pop("render", None)  # a cache pickles the response as it is rendered
        with stream.resumed():
            return render()

    async def render_async() -> object:
        vars(response).pop("render", None)
        with stream.resumed():
            return await render()

    response.render = render_async if inspect.iscoroutinefunction(render) else render_now
