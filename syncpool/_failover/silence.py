"""Tells a server that has stopped answering from one that is only slow, while loans wait for it.

A long query and a frozen server look the same from the loan, and a pool whose connections are all on loan
has none to ask. So a short-lived connection asks: a server that is only slow still answers it. Behind a
proxy, that connection also finds the new primary. This module decides, and `Stalls` acts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from .._connect.server import Identity
from .._pool.records import Entry, Waiter
from .._session.session import Session
from ..errors import ConnectionRejected, one_line
from .selector import Primary

#: A server that has kept a loan waiting for this long, and answered no other connection, is stalled.
STALL = 0.5
#: The primary is probed once a stall has lasted this long. A server that has been left is probed at once.
PROBE_AFTER = 1.0
#: The pause after a probe that the server answered, and after one that it didn't.
PAUSE_AFTER_ANSWER = 5.0
PAUSE_AFTER_FAILURE = 0.5
#: The least time for which a probe must hang, to show that the server is silent.
MIN_SILENCE = 1.0


class SilenceWatch:
    """What is known of one server's answers. Only the monitor's thread uses it."""

    def __init__(self, server: Primary, silence_limit: float) -> None:
        self.server = server
        #: The loans that have been waiting for `STALL` or more, if the server is stalled.
        self.stalled: list[Waiter[Session]] = []
        self._silence_limit = silence_limit
        self._is_left = False
        self._waiting_since: dict[Waiter[Session], float] = {}
        self._stalled_since = math.inf
        self._is_traffic_visible = True
        self._probe_at = self._probe_answered_at = -math.inf
        #: When the probe that is under way began.
        self._probing_since = math.inf
        # What probes have shown since the server was last heard from.
        self._suspect_since = math.inf
        self._has_hung = False
        self._failure = ""

    def update(self, entries: Sequence[Entry[Session]], now: float, *, is_left: bool) -> None:
        """Look at the server's connections. `is_left` says that another server has become the primary."""
        if is_left and not self._is_left:
            self._probe_at = -math.inf
        self._is_left = is_left
        waiting = [h for entry in entries if (h := entry.holder) and entry.resource.is_querying]
        self._waiting_since = {holder: self._waiting_since.get(holder, now) for holder in waiting}
        self.stalled = [holder for holder, since in self._waiting_since.items() if now - since >= STALL]
        if self.stalled or self._suspect_since < math.inf:
            heard_at = self._last_heard(entries, now)
            if heard_at > self._suspect_since:
                self._clear_suspicion()
            if now - heard_at < STALL:
                self.stalled = []
            self._stalled_since = max(heard_at, min(self._waiting_since.values(), default=now))
        self._has_hung |= now - max(self._probing_since, self._suspect_since) >= self._silence_limit

    @property
    def is_suspect(self) -> bool:
        """Whether the server is stalled, and no probe has shown that it is only slow."""
        is_vouched_for = self._probe_answered_at > self._stalled_since and self._suspect_since == math.inf
        return bool(self.stalled) and not is_vouched_for

    @property
    def is_silent(self) -> bool:
        """Whether the server is stalled, and has left a probe unanswered too."""
        # Where traffic can't be seen, a loan that seems to wait may be receiving rows.
        return bool(self.stalled) and self._has_hung and self._is_traffic_visible

    def describe(self, now: float) -> str:
        """Return what is wrong with the server, for a caller who got no connection. Empty if nothing is."""
        if not (self.stalled and (self._has_hung or self._failure)):
            return ""
        waited = f"Loans have waited for it for {now - self._stalled_since:.1f} s"
        if self._is_left:
            return f"the primary has moved from {self.server.address}. {waited}, and are cut after `grace`."
        return (
            f"the server at {self.server.address} has stopped answering. {waited}, and a new connection "
            f"{self._failure or 'gets no answer'}. The pool is looking for a new primary."
        )

    def begin_probe(self, now: float) -> bool:
        """Return whether to probe the server now. If so, `end_probe` must follow."""
        if not self.stalled or self._probing_since < math.inf or now < self._probe_at:
            return False
        if not self._is_left and now - self._stalled_since < PROBE_AFTER:
            return False
        self._probing_since, self._suspect_since = now, min(self._suspect_since, now)
        return True

    def end_probe(self, outcome: Identity | Exception, now: float) -> None:
        self._probing_since = math.inf
        is_same_server = isinstance(outcome, Identity) and outcome.is_same_server(self.server.identity)
        if is_same_server or isinstance(outcome, ConnectionRejected):  # a refusal is an answer too
            self._clear_suspicion()
            self._probe_answered_at, self._probe_at = now, now + PAUSE_AFTER_ANSWER
        else:
            self._probe_at = now + PAUSE_AFTER_FAILURE
            if self._suspect_since < math.inf:
                is_error = isinstance(outcome, Exception)
                self._failure = f"fails ({one_line(outcome)})" if is_error else "reaches another server"

    def _clear_suspicion(self) -> None:
        self._suspect_since, self._has_hung, self._failure = math.inf, False, ""

    def _last_heard(self, entries: Sequence[Entry[Session]], now: float) -> float:
        times = [-math.inf]
        for entry in entries:
            if (ago := entry.resource.socket.seconds_since_received()) is None:
                self._is_traffic_visible &= entry.resource.invalid_reason is not None
                times.append(entry.resource.last_response_at)
            else:
                times.append(now - ago)
        return max(times)
