"""Carries a tracer's proxy from the connection that logged in over to each object that is lent.

Some tracers, such as ddtrace, make `Connection.connect` return a proxy that is built on wrapt. Such a proxy
passes all attributes through to `__wrapped__`, except those of its own, whose names start with ``_self_``.
"""

from __future__ import annotations

from functools import cache
from types import CodeType
from typing import Any, Protocol, TypeVar

_Value = TypeVar("_Value")


class Wrap(Protocol):
    def __call__(self, conn: _Value) -> _Value:
        """Return a connection inside proxies like those that the tracers gave to another."""


def is_proxy(value: object) -> bool:
    """Return whether `value` claims to be of the class of an object that it wraps."""
    return type(value) is not value.__class__ and hasattr(value, "__wrapped__")


def unwrap(value: _Value) -> _Value:
    """Return the object inside any proxies."""
    while is_proxy(value):
        value = value.__wrapped__  # type: ignore[attr-defined]
    return value


def wrapper_like(proxy: Any) -> Wrap | None:
    """Return a function that wraps a connection just as `proxy` does, or None if that is no proxy."""
    if not is_proxy(proxy):
        return None
    cls: Any = type(proxy)
    wrap_inner = wrapper_like(proxy.__wrapped__)
    own = {name: getattr(proxy, name) for name in _own_names(cls) if hasattr(proxy, name)}

    def wrap(conn: Any) -> Any:
        twin = cls.__new__(cls)  # the constructor's arguments are the tracer's own affair
        twin.__wrapped__ = wrap_inner(conn) if wrap_inner else conn
        for name, value in own.items():
            # Tags that are added during one loan, as for Django's alias, must not reach the next.
            setattr(twin, name, value.copy() if type(value) is dict else value)
        return twin

    return wrap


@cache
def _own_names(cls: type) -> set[str]:
    """Return the names of a proxy's own attributes, from its methods: `vars` shows the wrapped object's."""
    codes = [getattr(member, "__code__", None) for base in cls.__mro__ for member in vars(base).values()]
    names = {name for code in codes if isinstance(code, CodeType) for name in code.co_names}
    return {name for name in names if name.startswith("_self_") and not hasattr(cls, name)}
