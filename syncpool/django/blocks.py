"""What `connection.use_settings` returns."""

from __future__ import annotations

from collections.abc import Callable

from .._runtime.scope import Layer, Scope, SettingsBlock


class Settings(SettingsBlock):
    """Holds for the rest of the request, unless it is then used as a block or a decorator."""

    _applied: tuple[Scope, Layer] | None = None

    def __init__(self, family: object, settings: object, if_dropped: Callable[[], object]) -> None:
        super().__init__(family, settings)
        self._if_dropped = if_dropped

    def __del__(self) -> None:
        if self._applied:
            self._applied[0].settle(self._applied[1])
        elif not self.is_used:
            self._if_dropped()

    def apply_to(self, request: Scope) -> None:
        self._applied = request, request.use(self._family, self._settings)

    def _claim(self) -> None:
        super()._claim()
        applied, self._applied = self._applied, None
        if applied:
            applied[0].withdraw(applied[1])
