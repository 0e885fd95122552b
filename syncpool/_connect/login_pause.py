"""How long an address is left alone after it has refused a login. It does no I/O and reads no clock."""

from __future__ import annotations

import math

from .._runtime.backoff import REJECTED_REFILL_DELAY

#: Under traffic, the pause after a refused login doubles from this up to `REJECTED_REFILL_DELAY`. That makes
#: at most nine logins in 150 s, and Supavisor blocks an address at ten.
FIRST_PAUSE = 2.0
#: How often new credentials may end the pause. Some, such as signed tokens, are new at every reading.
MAX_FRESH_STARTS = 2


class LoginPause:
    """When one address may be tried again, after it has refused logins and accepted none since."""

    def __init__(self) -> None:
        #: What the last refusal said.
        self.message = ""
        self._credentials = 0
        self._refusals = 0
        #: How many of those were of earlier credentials, and so don't lengthen the pause.
        self._forgiven = 0
        self._fresh_starts = 0
        self._refused_at = self._changed_at = -math.inf

    def refused(self, message: str, credentials: int, now: float) -> None:
        """Record a refusal. `credentials` is a hash of all that the login was made with."""
        if credentials != self._credentials:
            self._fresh_starts += self._refusals > 0
            self._forgiven = self._refusals if self._fresh_starts < MAX_FRESH_STARTS else 0
            self._changed_at = now
        elif now >= self._changed_at + REJECTED_REFILL_DELAY:
            self._fresh_starts = 0
        self._refusals += 1
        self.message, self._credentials, self._refused_at = message, credentials, now

    def remaining(self, credentials: int, now: float) -> float:
        """Return how long a login with these credentials must still wait."""
        if credentials != self._credentials and self._fresh_starts < MAX_FRESH_STARTS:
            return 0.0
        doublings = min(self._refusals - self._forgiven - 1, 10)
        return max(0.0, self._refused_at + min(FIRST_PAUSE * 2.0**doublings, REJECTED_REFILL_DELAY) - now)
