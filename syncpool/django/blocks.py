"""What `connection.use_settings` returns."""

from __future__ import annotations

from contextvars import ContextVar

from .._runtime.scope import Layer, Scope, SettingsBlock

#: The families whose settings have been thrown away outside a request. Async code queries on another thread,
#: and so on another wrapper, but in the same context.
_dropped: ContextVar[frozenset[object]] = ContextVar("syncpool.django.dropped", default=frozenset())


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
            self._applied[0].settle(self._applied[1])
        elif not self.is_used:
            _dropped.set(_dropped.get() | {self._family})

    def apply_to(self, request: Scope) -> None:
        self._applied = request, request.use(self._family, self._settings)

    def _claim(self) -> None:
        super()._claim()
        applied, self._applied = self._applied, None
        if applied:
            applied[0].withdraw(applied[1])
