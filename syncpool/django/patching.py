"""Fits our classes in between an engine's and Django's own.

Django's own code sees no pool, and a driver whose ``connect()`` borrows. So it calls each of an engine's
hooks for each loan, with the arguments and in the order that it has for a new connection.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any, cast

from django.db.backends.postgresql.base import DatabaseWrapper


def mix_in(ours: type, instance: Any) -> None:
    """Put our class among an object's bases: after its engine's, and before Django's, which both extend."""
    if not isinstance(instance, ours):
        instance.__class__ = _combined(cast("type", type(instance)), ours)


@cache
def _combined(theirs: type, ours: type) -> type:
    bases = (ours,) if issubclass(ours, theirs) else (theirs, ours)
    # Django sends `connection_created` from `__class__`, and receivers may listen for the engine's alone.
    return type(
        theirs.__name__, bases, {"__module__": ours.__module__, "__class__": property(lambda self: theirs)}
    )


class _Unpooled:
    """A wrapper as Django's own methods must see it: with no pool, and with a driver that borrows."""

    pool = None
    _wrapper: Any

    def __init__(self, wrapper: object) -> None:
        vars(self)["_wrapper"] = wrapper

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for super()
        return type(self._wrapper)

    @property
    def Database(self) -> object:
        return SimpleNamespace(connect=self._wrapper._connect)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapper, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._wrapper, name, value)


class Asked(BaseException):
    """Brings the parameters out of an engine's hooks, at the point where they would have connected."""


def hide_pool(pooled: type[DatabaseWrapper]) -> None:
    """Have the methods of Django's that look for a pool take each wrapper of this class for `_Unpooled`.

    They are replaced in Django's own class, since an engine that names that class would skip an override.
    """
    for name in ("get_new_connection", "init_connection_state", "close_if_health_check_failed", "_close"):
        setattr(DatabaseWrapper, name, _hiding_pool(getattr(DatabaseWrapper, name), name, pooled.pool))


def _hiding_pool(method: Callable[..., Any], name: str, pool_property: object) -> Callable[..., Any]:
    @wraps(method)
    def call(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if type(wrapper).pool is not pool_property:
            return method(wrapper, *args, **kwargs)
        if wrapper._is_asking and name == "get_new_connection":
            raise Asked(*args, *kwargs.values())
        return method(_Unpooled(wrapper), *args, **kwargs)

    return call
