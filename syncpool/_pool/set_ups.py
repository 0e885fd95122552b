"""Frees the room of a connect that has logged in and is stuck in Python code, such as `configure`."""

from __future__ import annotations

from .._connect.login import SetUp
from .._runtime.bounded import MAX_STUCK
from .._runtime.clock import Clock
from .._session.session import Session
from .records import Attempt
from .state import PoolState

#: Python code may take twice the pool's `timeout` to set a connection up, and at least this long.
MIN_SET_UP_TIME = 5.0
#: That doubles whenever a set-up is cut, up to this factor, so that one which is only slow gets to its end.
MAX_SET_UP_FACTOR = 8


class SetUps:
    """The set-ups that are under way. Whichever thread pops one decides its fate, so there is no lock."""

    def __init__(self, state: PoolState[Session], timeout: float) -> None:
        self._state = state
        self._timeout = timeout
        self._factor = 1
        self._running: dict[Attempt, SetUp] = {}
        #: Attempts that have logged in and whose threads have not come back, whether they were cut or not.
        self._logged_in: set[Attempt] = set()

    def begin(self, attempt: Attempt, set_up: SetUp) -> None:
        self._running[attempt] = set_up
        self._logged_in.add(attempt)

    def end(self, attempt: Attempt) -> bool:
        """Return False if the set-up has been cut, which has then been reported as the attempt's failure."""
        was_cut = self._running.pop(attempt, None) is None and attempt in self._logged_in
        self._logged_in.discard(attempt)
        return not was_cut

    def cut_one_if_needed(self, floor: int) -> tuple[Attempt, str] | None:
        """Cut a stuck set-up whose room is needed. Return its attempt, and what to report."""
        if not self._running or len(self._logged_in) - len(self._running) >= MAX_STUCK:
            return None
        limit = max(2 * self._timeout, MIN_SET_UP_TIME) * self._factor
        stuck = [a for a, set_up in self._running.copy().items() if set_up.is_stuck(Clock.now() - limit)]
        if (
            not (stuck and self._is_room_needed(floor))
            or (set_up := self._running.pop(stuck[0], None)) is None
        ):
            return None
        self._factor = min(2 * self._factor, MAX_SET_UP_FACTOR)
        try:
            set_up.socket.shut()
        finally:
            self._state.end_connect(stuck[0])  # only now, or the server would see more than `max_size`
        problem = f"`configure` has not returned after {limit:g} s. Give what it waits for a time limit."
        return stuck[0], problem

    def _is_room_needed(self, floor: int) -> bool:
        snapshot = self._state.snapshot()
        size = len(snapshot.entries)
        is_wanted = snapshot.waiting > 0 or size < max(floor, snapshot.min_size)
        return is_wanted and size + len(snapshot.attempts) >= snapshot.max_size
