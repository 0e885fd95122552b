"""What `connection.use_settings` returns."""

from __future__ import annotations

from contextvars import ContextVar

from .._runtime.blocks import SettingsBlock
from .._runtime.scope import Call, Scope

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

    _call: Call | None = None

    def __del__(self) -> None:
        if self._call:
            self._call.share()
        elif not self.is_used:
            _dropped.set(_dropped.get() | {self._family})

    def apply_to(self, request: Scope) -> None:
        """Apply the settings, but not to the request's other threads while a `with` may yet claim them."""
        self._call = Call(request, self._family, self._settings)

    def _claim(self) -> None:
        super()._claim()
        call, self._call = self._call, None
        if call:
            call.withdraw()
