"""What each thread is doing: whether it serves a request, and the connections to return if it ends."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from django.core.signals import request_finished, request_started
from django.db.backends.base.base import BaseDatabaseWrapper


class _Borrowers:
    """Returns a thread's connections when it ends. Django's wrappers are in cycles, and would await a GC."""

    def __init__(self) -> None:
        self.wrappers: WeakSet[BaseDatabaseWrapper] = WeakSet()
        self._owner = threading.get_ident()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        # A fork, and the interpreter's exit, drop the state of threads that have not ended.
        if is_finalizing() or threading.get_ident() != self._owner:
            return
        for wrapper in list(self.wrappers):
            if wrapper.connection is not None and not wrapper.allow_thread_sharing:
                wrapper.connection.close()


class _State(threading.local):
    #: From ``request_started`` to ``request_finished``: what to call at the latter.
    finish: Callable[[], object] | None = None
    borrowers: _Borrowers | None = None


_state = _State()


def is_in_request() -> bool:
    return _state.finish is not None


def request_began(finish: Callable[[], object] = bool) -> None:
    _state.finish = finish


def close_at_thread_exit(wrapper: BaseDatabaseWrapper) -> None:
    if wrapper._thread_ident != threading.get_ident():  # type: ignore[attr-defined]
        return  # lent by its own thread, which may outlive this one
    if _state.borrowers is None:
        _state.borrowers = _Borrowers()
    _state.borrowers.wrappers.add(wrapper)


def _on_start(environ: object = None, scope: object = None, **kwargs: object) -> None:
    _on_finish()
    if environ or scope:  # task runners send this signal too, with neither
        request_began()


def _on_finish(**kwargs: object) -> None:
    finish, _state.finish = _state.finish, None
    if finish is not None:
        finish()


request_started.connect(_on_start, weak=False)
request_finished.connect(_on_finish, weak=False)
