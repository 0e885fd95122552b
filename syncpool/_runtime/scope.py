"""The record of a request, a job or a ``with`` block, which every loan inside it reads.

A *family* is any object that stands for one database: a pool, a router's pools, or a Django alias.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

from .._config import options as checked
from .._sql.settings import normalized
from .clock import Clock

_Function = TypeVar("_Function", bound=Callable[..., Any])


_numbers = itertools.count()


class Layer(NamedTuple):
    """The settings of one call of `use_settings`. Of two that have the same name, the later prevails."""

    number: int
    family: object
    settings: dict[str, str]
    #: Says whether they apply to the running code. Without it they apply to the whole scope.
    applies: Callable[[], bool] | None = None


class Guard(NamedTuple):
    """A job's lock, without which nothing may be committed."""

    family: object
    #: SQL that asks whether the lock is held.
    question: bytes
    #: Returns the error for a lock that is lost, or None. It may be given the answer to `question`.
    failure: Callable[..., Any]


class Write:
    """The last write that reads have to show."""

    def __init__(self, token: str | None = None, conn: object = None) -> None:
        #: Its position. For a write of the scope's own, that is asked for only when someone needs it.
        self.token = token
        #: The connection that committed it, unless it is an earlier request's.
        self.conn = None if conn is None else weakref.ref(conn)
        self.at = Clock.now()


class Scope:
    """A block. Its `unit` is the request or job that it is part of, or else the outermost block."""

    #: Some scope of this process has had settings, or lost some. Until then no statement need look for them.
    has_any_settings = False
    #: Likewise for `guards`, and commits.
    has_any_guards = False

    is_request = is_over = has_committed = False
    #: What made the scope, and what the context variable held until then.
    opener: object = None
    previous: Scope | None = None
    # The rest are read only on a unit.
    #: What errors and logs show of its loans, and what `label_limits` is matched against, if that differs.
    label: str | None = None
    path: str | None = None
    #: The response is a stream that has yet to begin, so the framework's clean-up is not the end.
    awaits_stream = False

    #: Responses that a block's function has returned, each with the scope in which it is to stream.
    streams: tuple[tuple[object, Scope], ...] = ()

    guards: tuple[Guard, ...] = ()
    #: On the scope of `run()`: the loans that may have written in the present attempt.
    writers: set[Any] | None = None

    def __init__(self, outer: Scope | None, *, is_unit: bool = False) -> None:
        self.outer = outer
        self._unit: Scope | None = None if is_unit or outer is None else outer.unit
        self.layers: list[Layer] = []
        self.writes: dict[object, Write] = {}
        #: By family: why no more loans may be made, since one has lost what the application counts on.
        self.losses: dict[object, str] = {}
        #: The connections that have been lent under its label.
        self.loans: list[weakref.ref[Any]] = []
        self.finishers: list[Callable[[], object]] = []

    @classmethod
    def for_request(cls, outer: Scope | None) -> Scope:
        """Return the scope of a new request, which takes nothing from another that is still open."""
        scope = cls(None if outer is None or outer.unit.is_request else outer, is_unit=True)
        scope.is_request = True
        return scope

    @property
    def unit(self) -> Scope:
        return self._unit or self

    def chain(self) -> Iterator[Scope]:
        """Return this scope and those around it, from the inside out."""
        scopes = [self]
        while (outer := scopes[-1].outer) is not None:
            scopes.append(outer)
        return iter(scopes)

    def settings_for(self, family: object, *, only_open: bool = False) -> dict[str, str]:
        """Return the settings in force. With `only_open`, those of a scope that has ended don't count."""
        layers = [
            layer
            for scope in self.chain()
            if not (only_open and scope.is_over)
            for layer in scope.layers.copy()  # other threads may be adding to them
            if layer.family == family and (layer.applies is None or layer.applies())
        ]
        if len(layers) == 1:
            return layers[0].settings
        layers.sort(key=lambda layer: layer.number)
        return {name: value for layer in layers for name, value in layer.settings.items()}

    def use(
        self, family: object, settings: dict[str, str], applies: Callable[[], bool] | None = None
    ) -> Layer:
        """Apply settings until this scope ends, in place of any that are in force under their names."""
        Scope.has_any_settings = True
        self.layers.append(layer := Layer(next(_numbers), family, settings, applies))
        return layer

    def guard(self, family: object, question: bytes, failure: Callable[..., Any]) -> None:
        """Have each commit inside this scope make sure of a lock first."""
        Scope.has_any_guards = True
        self.guards += (Guard(family, question, failure),)

    def withdraw(self, layer: Layer) -> None:
        with suppress(ValueError):
            self.layers.remove(layer)

    def settle(self, layer: Layer) -> None:
        """Drop the layers that this one hides for good, so that a loop over tenants piles none up."""
        for other in self.layers.copy():
            if (
                other.number < layer.number
                and other.family == layer.family
                and other.settings.keys() <= layer.settings.keys()
            ):
                self.withdraw(other)

    def scope_of_stream(self, *parts: object) -> Scope | None:
        """Return the block in whose function a response, or its body, was made."""
        found = [scope for result, scope in self.streams for part in parts if result is part]
        return found[0] if found else None

    def note_commit(self, family: object, conn: object) -> None:
        """Record that a write has been committed, or may have been."""
        write = Write(conn=conn)
        for scope in self.chain():
            scope.has_committed, scope.unit.writes[family] = True, write

    def open(self, opener: object = None) -> None:
        """Make this the current scope."""
        self.opener, self.previous = opener, variable.get()
        variable.set(self)

    def leave(self) -> None:
        """Stop being current, along with any block that has been left open inside."""
        variable.set(self.previous)

    def close(self) -> None:
        """End a scope that `open` has made current."""
        if variable.get() is self:
            self.leave()
        else:  # a generator's block has ended inside a later one, which still leads to it
            self.layers, self.guards = [], ()
        self.finish()

    def finish(self) -> None:
        """End the scope. A thread that has a copy of its context keeps its settings."""
        self.is_over, self.streams = True, ()
        while self.finishers:
            self.finishers.pop()()


variable: ContextVar[Scope | None] = ContextVar("syncpool.scope", default=None)
#: Set by a framework that keeps its requests' scopes by itself. It is given what `variable` holds.
finders: list[Callable[[Scope | None], Scope | None]] = []


def current_scope() -> Scope | None:
    return finders[0](variable.get()) if finders else variable.get()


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
        scope = variable.get()
        while scope is not None and (scope.opener is not self or scope.is_over):
            scope = scope.previous
        if scope is not None:
            scope.close()

    def __call__(self, function: _Function) -> _Function:
        """Return a function that runs `function` inside this block."""
        self._claim()
        return around_calls(self, function, "use_settings", _note_stream)

    def _claim(self) -> None:
        self.is_used = True


def _note_stream(result: object) -> object:
    """Note a result that may be a view's streamed response, which has to keep the block's settings."""
    response = result[0] if type(result) is tuple and result else result
    is_stream = inspect.isgenerator(response) or any(
        hasattr(type(response), name) for name in ("streaming", "is_streamed")
    )
    if is_stream and (scope := variable.get()) and scope.unit.is_request:
        scope.unit.streams += ((response, scope),)
    return result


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
