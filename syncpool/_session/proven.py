"""Decides which per-loan `settings` can wait for the loan's first statement, and so cost no round trip."""

from __future__ import annotations

from collections.abc import Mapping

MAX_REMEMBERED = 4096
#: The client reads these from the server's reports, and needs them before it sends a statement.
_REPORTED = frozenset(
    {"application_name", "client_encoding", "datestyle", "default_transaction_read_only", "intervalstyle"}
    | {"session_authorization", "standard_conforming_strings", "timezone"}
)


class ProvenSettings:
    """The settings that a pool's server has accepted. Any other is sent at the checkout, and can fail there.

    A custom setting, whose name has a dot, takes any text, so its name alone is remembered. Each step is one
    operation on a set, so threads need no lock.
    """

    def __init__(self) -> None:
        self._accepted: set[str | tuple[str, str]] = set()

    def __contains__(self, settings: Mapping[str, str]) -> bool:
        accepted = self._accepted
        # A list, because an interrupt is lost if it strikes while an unfinished generator is being closed.
        return accepted.issuperset(settings) or not [
            item for item in settings.items() if item[0] not in accepted and item not in accepted
        ]

    def add(self, settings: Mapping[str, str]) -> None:
        if len(self._accepted) >= MAX_REMEMBERED:
            self._accepted.clear()
        for name, value in settings.items():
            if name.lower() not in _REPORTED:
                self._accepted.add(name if "." in name else (name, value))
