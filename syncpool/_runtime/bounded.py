"""Makes calls that may hang on threads of their own, without letting those threads pile up."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar, cast

import psycopg

from . import fork, gevent, threads
from .clock import Clock
from .locks import new_lock

#: The longest that one `call` waits. A run that has lasted this long is overdue, and may never end.
LIMIT = 5.0
#: How many threads `call` may leave stuck in one function, beyond one for each of the pool's connections.
MAX_STUCK = 8
#: How many `start` may.
MAX_STARTED = 3
#: While no run of a key returns, the gap between new ones doubles up to this.
MAX_GAP = 30.0
#: How long a result that came too late is kept for the next `call`.
KEEP_FOR = 2.0
POLL = 0.05

Result = TypeVar("Result")


class Run:
    """One call of a function. Runs with the same key ask the same question."""

    def __init__(self, key: Hashable, started: float) -> None:
        self.key = key
        self.started = started
        self.ended = math.inf
        #: What the function returned, or the exception that it raised.
        self.outcome: Any = None
        self.done = threading.Event()
        #: Another run of its key has finished since it began. It is overtaken if that one began later.
        self.is_answered = self.is_overtaken = False
        #: False while its result is of an overdue run, and no caller has had it.
        self.taken = True


class BoundedCalls:
    """Calls that can't be interrupted. One that is overdue is left running, and made again.

    `call` waits for the outcome, and `start` has it delivered.
    """

    def __init__(self, thread_name: str, timeout: float = math.inf) -> None:
        self._thread_name = thread_name
        self._overdue_after = min(max(timeout, 0.5), LIMIT)
        self._lock = new_lock()
        # The lock guards all that follows.
        self.running: list[Run] = []
        #: For each key, the run that ended last, if it gave a result and a caller may still want that.
        self._last: dict[Hashable, Run] = {}

    def call(self, key: Hashable, function: Callable[[], Result], what: str, max_size: int) -> Result:
        """Return the function's result, or raise its error. Raise `OperationalError` if there is neither.

        Whichever run returns first serves all who are overdue, so a function that is only slow still works.
        """
        process, began = fork.process_mark(), Clock.now()
        mine = Run(key, math.inf)
        while True:
            with self._lock:
                now, last = Clock.now(), self._last.get(key)
                is_waiting = mine in self.running and now < mine.started + self._overdue_after
                if mine.done.is_set():
                    break
                if last and not is_waiting and began < last.ended + (0 if last.taken else KEEP_FOR):
                    mine = last
                    break
                if now >= began + LIMIT:
                    raise psycopg.OperationalError(
                        f"{what} has not returned after {LIMIT:g} s, and {len(self._runs_of(key))} such "
                        "calls are still running. Give it a time limit of its own."
                    )
                if starts := not is_waiting and self._may_start(key, now, max_size + MAX_STUCK):
                    mine = Run(key, now)
                    self.running.append(mine)
            if starts:
                threads.start_or_call(self._thread_name, partial(_run, mine, function, self.finish))
            mine.done.wait(POLL)
            gevent.stay_in(process)
        mine.taken = True
        if isinstance(mine.outcome, Exception):
            raise mine.outcome
        return cast(Result, mine.outcome)

    def start(
        self, key: Hashable, function: Callable[[], object], deliver: Callable[[Run], object]
    ) -> Run | None:
        """Start a run, and return it. Return None if one of its key is not yet overdue, or none can start.

        `deliver` gets the run when it ends. It counts as running until it is passed to `finish`.
        """
        with self._lock:
            run = Run(key, Clock.now())
            due = [each.started + self._overdue_after for each in self._runs_of(key) if not each.is_overtaken]
            if any(run.started < at for at in due) or not self._may_start(key, run.started, MAX_STARTED):
                return None
            self.running.append(run)
        try:
            threads.start(self._thread_name, partial(_run, run, partial(outcome_of, function), deliver))
        except RuntimeError:
            with self._lock:
                self.running.remove(run)
            return None
        return run

    def finish(self, run: Run) -> bool:
        """Take a run that has ended off the list. Return False if a later one has made it out of date."""
        with self._lock:
            now = run.ended = Clock.now()
            self.running.remove(run)
            for other in self._runs_of(run.key):
                other.is_answered = True
                other.is_overtaken |= other.started < run.started
            run.taken = now < run.started + self._overdue_after
            wanted = (each for each in self._last.values() if now < each.ended + LIMIT + KEEP_FOR)
            self._last = {each.key: each for each in wanted if each.key != run.key}
            if not isinstance(run.outcome, Exception):
                self._last[run.key] = run
            run.done.set()
        return not run.is_overtaken

    def _runs_of(self, key: Hashable) -> list[Run]:
        return [run for run in self.running if run.key == key]

    def _may_start(self, key: Hashable, now: float, most: int) -> bool:
        runs = self._runs_of(key)
        if len(runs) >= most:
            return False
        unanswered = [run.started for run in runs if not run.is_answered]
        if not unanswered or now < unanswered[0] + self._overdue_after:
            return True
        gap = min(max(unanswered[-1] - unanswered[0], self._overdue_after), MAX_GAP)
        return now >= unanswered[-1] + gap


def outcome_of(function: Callable[[], object]) -> object:
    """Return what the function returns, or the exception that it raises, without its traceback."""
    try:
        return function()
    except Exception as error:
        return error.with_traceback(None)


def _run(run: Run, function: Callable[[], object], deliver: Callable[[Run], object]) -> None:
    run.outcome = psycopg.OperationalError("the call was interrupted")
    try:
        run.outcome = function()
    except Exception as error:
        run.outcome = error
    finally:
        deliver(run)
