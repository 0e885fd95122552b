"""What `use_settings` returns, and how such a block decorates a function."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .._config import options as checked
from .._sql.settings import normalized
from .scope import Layer, Scope, current_scope, variable
from .streams import follow_stream

_Function = TypeVar("_Function", bound=Callable[..., Any])


def checked_settings(settings: object) -> dict[str, str]:
    """Return a user's settings as text, under names that can be compared. Raises if one can't work."""
    return normalized(checked.session_settings(settings))


class SettingsBlock:
    """What `use_settings` returns: a context manager and a decorator. Threads may share one."""

    #: True until it has been given settings that are good.
    is_used = True

    def __init__(self, family: object, settings: object) -> None:
        self._family, self._settings = family, checked_settings(settings)
        self.is_used = False

    def __del__(self) -> None:
        if not self.is_used:
            message = "use_settings() had no effect: use it in a `with` statement, or as a decorator"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def __enter__(self) -> None:
        self._claim()
        scope = Scope(current_scope())
        scope.use(self._family, self._settings)
        scope.open(self)

    def __exit__(self, *exc_info: object) -> None:
        if scope := self._open_scope():
            scope.close()

    def __call__(self, function: _Function) -> _Function:
        """Return a function that runs `function` inside this block."""
        self._claim()
        return around_calls(self, function, "use_settings", self._follow_stream)

    def _open_scope(self) -> Scope | None:
        scope = variable.get()
        while scope is not None and (scope.opener is not self or scope.is_over):
            scope = scope.previous
        return scope

    def _follow_stream(self, result: object) -> object:
        if (scope := self._open_scope()) is None:
            return result
        scope.for_stream = layers_of_blocks(scope)
        return follow_stream(result, scope)

    def _claim(self) -> None:
        self.is_used = True


def layers_of_blocks(inner: Scope | None) -> list[Layer]:
    """Return the settings that ``with`` blocks and decorators give to a scope."""
    scopes = inner.chain() if inner else ()
    return [layer for scope in scopes if isinstance(scope.opener, SettingsBlock) for layer in scope.layers]


def in_block(hook: Callable[[], object]) -> Callable[[], object]:
    """Return a hook that will run under the settings of the blocks in which it is given, if there are any."""
    layers = layers_of_blocks(current_scope())
    return _Hook(hook, layers) if layers and callable(hook) else hook


class _Hook:
    """Passes for its function with a test that has captured it."""

    def __init__(self, function: Callable[[], object], layers: list[Layer]) -> None:
        self.__wrapped__, self._layers = function, layers

    def __call__(self) -> object:
        scope = Scope(current_scope())
        scope.layers += self._layers
        try:
            scope.open()
            return self.__wrapped__()
        finally:
            scope.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def around_calls(
    block: Any, function: _Function, name: str, then: Callable[[Any], Any] = lambda result: result
) -> _Function:
    """Return a function that runs `function`, and `then`, inside a block that errors call `name`."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(
            f"{name}() can't decorate a generator, whose body runs after the call has returned: "
            f"put `with {name}(...):` around the loop that reads it"
        )
    if inspect.isclass(function) or not callable(function):
        raise TypeError(f"{name}() decorates a function or a method, not {function!r}")

    def call(*args: Any, **kwargs: Any) -> Any:
        with block:
            return then(function(*args, **kwargs))

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with block:
            return then(await function(*args, **kwargs))

    wrapper = call_async if inspect.iscoroutinefunction(function) else call
    return cast(_Function, functools.wraps(function)(wrapper))
