"""Finds the deadline that a view has of its own, and puts it in place of the application's."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from .. import deadline
from .._runtime.deadlines import OWN_DEADLINE, Limit, current_limit


def deadline_of_view(view: object, method: str) -> deadline | None:
    """Return the outermost deadline that decorates the code with which `view` answers this HTTP method."""
    for function in _functions_of(view, method.lower()):
        if isinstance(own := getattr(function, OWN_DEADLINE, None), deadline):
            return own
    return None


def _functions_of(view: object, method: str) -> Iterator[object]:
    yield view
    while isinstance(view, partial):
        yield (view := view.func)
    # A class-based view has `view_class`. A viewset of Django REST framework has `cls` and `actions`.
    actions = getattr(view, "actions", None)
    if isinstance(actions, dict):
        cls = getattr(view, "cls", None)
    else:
        cls, actions = getattr(view, "view_class", None), {}
    if cls is None:
        yield getattr(type(view), "__call__", None)  # noqa: B004
        return
    yield getattr(cls, "dispatch_request", None)
    yield getattr(cls, "dispatch", None)
    if method == "head" and not hasattr(cls, actions.get(method, method)):
        method = "get"
    yield getattr(cls, actions.get(method, method), None)


def replace_deadlines(outer: Limit | None, new: deadline) -> None:
    """Start `new` in place of every deadline that was entered after `outer`, which stays in force.

    It is entered once for each of them, so that each of their ``with`` blocks still has one to leave.
    """
    count = 0
    while current_limit() not in (outer, None):
        new.__exit__()
        count += 1
    for _ in range(count):
        new.__enter__()
