"""What `connection.use_settings` returns."""

from __future__ import annotations

import weakref
from contextvars import ContextVar

from .._runtime.blocks import SettingsBlock
from .._runtime.scope import Layer, Scope

#: The families whose settings have been thrown away outside a request. Async code queries on another thread,
#: and so on another wrapper, but in the same context.
_dropped: ContextVar[frozenset[object]] = ContextVar("syncpool.django.dropped", default=frozenset())
#: The results of the calls that this context has made in a request.
_made: ContextVar[tuple[weakref.ref[Settings], ...]] = ContextVar("syncpool.django.made", default=())


def check_none_dropped(family: object) -> None:
    """Refuse the first query after a `use_settings` that had no effect."""
    if family in (dropped := _dropped.get()):
        _dropped.set(dropped - {family})
        raise RuntimeError(
            "outside a request, use_settings() needs a `with` statement to say where its settings end. "
            "This query was not run, since it would have lacked them."
        )


class Settings(SettingsBlock):
    """Holds for the rest of the request, unless it is then used as a block or a decorator."""

    _applied: tuple[Scope, Layer] | None = None

    def __del__(self) -> None:
        if self._applied:
            request, layer = self._applied
            request.layers.append(lasting := layer._replace(applies=None))
            request.withdraw(layer)
            request.settle(lasting)
        elif not self.is_used:
            _dropped.set(_dropped.get() | {self._family})

    def apply_to(self, request: Scope) -> None:
        """Apply the settings, but not to the request's other threads while a `with` may yet claim them."""
        _made.set((*(each for each in _made.get() if each()), own := weakref.ref(self)))
        self._applied = request, request.use(self._family, self._settings, lambda: own in _made.get())

    def _claim(self) -> None:
        super()._claim()
        applied, self._applied = self._applied, None
        if applied:
            applied[0].withdraw(applied[1])
