"""The one kind of background thread: it runs a step, and sleeps until the next is due or it is woken."""

from __future__ import annotations

import math
import queue
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from ..events import logger
from . import fork, threads

Owner = TypeVar("Owner")
#: Takes the owner and the message that woke it, if any. Returns the seconds to sleep, or None to end.
#: After `math.inf` the thread ends too, but `start` begins another.
Step = Callable[[Owner, object], "float | None"]
Inbox = queue.SimpleQueue[object]

PAUSE_AFTER_ERROR = 0.5


class Worker(Generic[Owner]):
    """A thread that works for `owner` without keeping it alive, and ends when that is collected.

    So `step` must be a plain function, and not a method that is bound to the owner.
    """

    def __init__(self, name: str, owner: Owner, step: Step[Owner], inbox: Inbox | None = None) -> None:
        #: Anything put here wakes the thread. This kind of queue is safe in finalizers and signal handlers.
        self.inbox: Inbox = queue.SimpleQueue() if inbox is None else inbox
        #: Set by the thread itself, while it runs.
        self.thread: threading.Thread | None = None
        #: `start` has been called since the last step began.
        self._is_wanted = False
        self._name = name
        self._owner = weakref.ref(owner, self.inbox.put)
        self._step = step
        self._elected: dict[None, threading.Thread] = {}

    def start(self) -> bool:
        """Start the thread unless it is running. Return False if no thread can start just now.

        Call it after giving the thread its work. A step that begins later is then sure to follow.
        """
        self._is_wanted = True
        if self.thread is None:
            try:
                threads.start(self._name, self._run)
            except RuntimeError:
                return False
        return True

    def wake(self, message: object = None) -> None:
        self.inbox.put(message)

    def _run(self) -> None:
        # Of threads that were started at the same moment, one stays. So no interrupt can leave us with none.
        current = threading.current_thread()
        while self._elected.setdefault(None, current) is current:
            self.thread = current
            if not self._work():
                return
            self.thread = None
            self._elected.clear()
            # Looked at afterwards: either `start` has seen that there is no thread, or this sees its call.
            if not self._is_wanted:
                return

    def _work(self) -> bool:
        """Run steps. Return True when there is nothing to do for now, and False at the end for good."""
        process, message = fork.process_mark(), None
        while (owner := self._owner()) is not None:
            self._is_wanted = False
            try:
                pause = self._step(owner, message)
            except Exception:
                logger.exception("thread %s failed, and will try again", self._name)
                pause = PAUSE_AFTER_ERROR
            if pause is None or pause == math.inf:
                return pause is not None
            owner = message = None
            with suppress(queue.Empty):
                message = threads.next_message(self.inbox, pause, process)
        while not self.inbox.empty():  # a weak reference in its own callback's queue would be a cycle
            self.inbox.get()
        return False
