"""What `connection.use_settings` returns."""

from __future__ import annotations

from .._runtime.scope import Scope, SettingsBlock, current_scope
from .requests import current_request


class Settings(SettingsBlock):
    """Holds for the rest of the request, unless it is then used as a block or a decorator."""

    def __init__(self, family: object, settings: object) -> None:
        super().__init__(family, settings)
        #: What each scope had before, until it is known that this is no block.
        self._before: list[tuple[Scope, dict[str, str]]] = []

    def apply_to_request(self) -> bool:
        """Apply the settings for the rest of the request. Return False outside one."""
        if (scope := current_scope()) is None or (request := current_request()) is None:
            return False
        scopes = [each for each in scope.chain() if each.unit is request]
        self._before = [(each, each.settings.get(self._family, {})) for each in scopes]
        scope.use_in_unit(self._family, self._settings)
        self.is_used = True
        return True

    def _claim(self) -> None:
        super()._claim()
        while self._before:
            scope, settings = self._before.pop()
            scope.settings[self._family] = settings
