"""Puts a time limit on a call that has none and can't be interrupted, by making it on another thread."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

import psycopg

from .._config.options import Options
from . import fork, gevent, threads
from .clock import Clock
from .locks import new_lock

#: The longest that one `call` waits.
LIMIT = 5.0
#: How many threads may be stuck in one function, beyond one for each of the pool's connections.
MAX_STUCK = 8
#: While no call returns, the gap between new ones doubles up to this.
MAX_GAP = 30.0
#: How long a result that came too late is kept for the next `call`.
KEEP_FOR = 2.0
POLL = 0.05

Result = TypeVar("Result")


class _Run(Generic[Result]):
    result: Result

    def __init__(self, started: float) -> None:
        self.started = started
        self.ended = math.inf
        #: False while its result is of an overdue run, and no caller has had it.
        self.taken = True
        self.done = threading.Event()
        self.error: Exception | None = None


class BoundedCall(Generic[Result]):
    """The calls of one function. One that is overdue is left running, and made again.

    Whichever returns first serves all who are overdue, so a function that is only slow still works.
    """

    def __init__(self, what: str, function: Callable[[], Result], options: Options) -> None:
        self._what = what
        self._function = function
        self._overdue_after = min(max(options.timeout, 0.5), LIMIT)
        self._lock = new_lock()
        # The lock guards all that follows.
        self._running: list[_Run[Result]] = []
        self._returned_at = -math.inf
        #: The run that ended last, if it gave a result.
        self._last: _Run[Result] | None = None

    def call(self, max_size: int) -> Result:
        """Return the function's result, or raise its error. Raise `OperationalError` if there is neither."""
        process, began = fork.process_mark(), Clock.now()
        mine = _Run[Result](math.inf)
        while True:
            with self._lock:
                now = Clock.now()
                is_waiting = mine in self._running and now < mine.started + self._overdue_after
                last = self._last
                if mine.done.is_set():
                    break
                if last and not is_waiting and began < last.ended + (0 if last.taken else KEEP_FOR):
                    mine = last
                    break
                if now >= began + LIMIT:
                    raise psycopg.OperationalError(
                        f"{self._what} has not returned after {LIMIT:g} s, and {len(self._running)} such "
                        "calls are still running. Give it a time limit of its own."
                    )
                starts = not is_waiting and self._may_start(now, max_size)
                if starts:
                    mine = _Run(now)
                    self._running.append(mine)
            if starts:
                threads.start_or_call("syncpool-call", partial(self._run, mine))
            mine.done.wait(POLL)
            gevent.stay_in(process)
        mine.taken = True
        if mine.error is not None:
            raise mine.error
        return mine.result

    def _may_start(self, now: float, max_size: int) -> bool:
        if len(self._running) >= max_size + MAX_STUCK:
            return False
        unanswered = [run.started for run in self._running if run.started > self._returned_at]
        if not unanswered or now < unanswered[0] + self._overdue_after:
            return True
        gap = min(max(unanswered[-1] - unanswered[0], self._overdue_after), MAX_GAP)
        return now >= unanswered[-1] + gap

    def _run(self, run: _Run[Result]) -> None:
        run.error = psycopg.OperationalError(f"{self._what} was interrupted")
        try:
            run.result, run.error = self._function(), None
        except Exception as error:
            run.error = error
        finally:
            with self._lock:
                run.ended = self._returned_at = Clock.now()
                self._running.remove(run)
                run.taken = run.ended < run.started + self._overdue_after
                self._last = run if run.error is None else None
                run.done.set()
