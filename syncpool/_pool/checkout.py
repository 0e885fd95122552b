"""The pool's record of one loan: who asked for it, from where, and with what options."""

from __future__ import annotations

import sys
import threading
import traceback
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from .._config.options import Options
from .._runtime.clock import Clock
from .._runtime.deadlines import Limit, current_limit
from .._session.connection import PooledConnection
from .._session.loan import Loan
from .._session.session import Session
from .records import Snapshot, Waiter

#: The default of a per-loan option where None has a meaning of its own.
POOL_DEFAULT: Any = object()


#: Libraries that borrow on an application's behalf, and the servers and helpers that call those.
_INTERMEDIARIES = frozenset(
    {"syncpool", "django", "rest_framework", "asgiref", "flask", "flask_sqlalchemy", "werkzeug", "sqlalchemy"}
    | {"gunicorn", "gevent", "contextlib", "functools", "threading", "concurrent", "cachalot"}
)
#: The methods through which a Django engine borrows, whoever has written it.
_ENGINE_HOOKS = ("get_new_connection", "ensure_connection", "_cursor")
#: The names of the modules that have been found to be in one of those libraries.
_passed: set[object] = set()


def calling_frame() -> FrameType:
    """Return the application's frame that called this function's caller, perhaps through an integration."""
    frame = sys._getframe(1)
    return application_frame(frame.f_back or frame)  # a greenlet that starts in the pool has no other


def application_frame(nearest: FrameType) -> FrameType:
    """Return the first frame, from `nearest` outwards, that is not a framework's, or else `nearest`."""
    frame: FrameType | None = nearest
    while frame is not None:
        if (module := frame.f_globals.get("__name__")) not in _passed:
            if str(module).partition(".")[0] in _INTERMEDIARIES:
                _passed.add(module)
            elif frame.f_code.co_name not in _ENGINE_HOOKS:
                return frame
        frame = frame.f_back
    return nearest


#: Where a connection was borrowed: the code, and the offset in it. A frame would keep its variables alive.
CallSite = tuple[CodeType, int]


@dataclass(slots=True)
class CheckoutOptions:
    """What one caller has asked for, with the pool's defaults filled in."""

    timeout: float
    leak_threshold: float
    settings: dict[str, str] | None = None
    label: str | None = None
    #: The caller's whole stack, if the pool has `leak_stacks`.
    stack: traceback.StackSummary | None = None
    #: The first pattern of `label_limits` that the label matches.
    pattern: str | None = None
    #: Make a round trip first, however lately the connection has answered.
    ping: bool = False
    #: The pool's options. None if the checkout is the pool's own, and takes nothing from a scope.
    pool: Options | None = None
    #: The pools in which the caller has a place under `pattern` already. It would wait for itself there.
    placed_in: Sequence[Options] = ()


def within_deadline(ends_at: float) -> float:
    """Return `ends_at`, or the end of the caller's `syncpool.deadline` if that is sooner."""
    limit = current_limit()
    return ends_at if limit is None else min(ends_at, limit.expires_at)


def binding_deadline(ends_at: float) -> Limit | None:
    """Return the caller's `syncpool.deadline`, if that has passed or comes no later than `ends_at`."""
    limit = current_limit()
    return limit if limit is not None and limit.expires_at <= max(ends_at, Clock.now()) else None


#: A thread's name and id. The `Thread` itself could keep an abandoned connection alive.
ThreadId = tuple[str, int]


def current_thread_id() -> ThreadId:
    return threading.current_thread().name, threading.get_ident()


class Checkout(Waiter[Session]):
    """A borrower's wait for a connection, and then its loan. The owner is the lent connection object."""

    __slots__ = ("lender", "loan", "options", "session", "site", "thread")
    #: Set when the loan begins. It outlives `entry`, which the pool can take away from a borrower at work.
    session: Session
    loan: Loan

    def __init__(
        self,
        conn: PooledConnection,
        options: CheckoutOptions,
        site: CallSite,
        lender: Any,
        thread: ThreadId,
        now: float,
    ) -> None:
        self.owner = weakref.ref(conn, lender.on_collected)
        self.asked_at = now
        self.entry = self.lent_at = None
        self.is_reported = False
        self.options = options
        self.thread = thread
        self.site = site
        self.lender = lender

    @property
    def deadline(self) -> float:
        """When the wait for a connection ends. Only the borrower's own thread may ask."""
        return within_deadline(self.asked_at + self.options.timeout)

    def stop_watching(self, conn: PooledConnection) -> None:
        """Spare maintenance a sweep when the connection object of a failed checkout is collected."""
        self.owner = weakref.ref(conn)

    @property
    def line(self) -> int | None:
        """The line at which the connection was borrowed."""
        code, offset = self.site
        # A list, because an interrupt is lost if it strikes while an unfinished generator is being closed.
        line, *_ = [line for start, end, line in code.co_lines() if start <= offset < end] or [None]
        return line

    def origin(self) -> str:
        """Return the label and the place of the checkout."""
        label = "" if self.options.label is None else f"label {self.options.label!r}, "
        code = self.site[0]
        return f"{label}borrowed at {code.co_filename}:{self.line or '?'} in {code.co_name}"

    def describe(self, *, with_stack: bool = False) -> str:
        """Return who has the loan, from where, and on which backend."""
        text, stack = f"thread {self.thread[0]!r}, {self.origin()}", self.options.stack
        if pid := self.session.backend_pid:
            text += f", backend pid {pid}"
        if with_stack and stack:
            text += "\n" + "".join(reversed(stack.format())).rstrip()
        return text


def loans(snapshot: Snapshot[Session]) -> Iterator[tuple[Checkout, float]]:
    """Yield each loan that was under way at the snapshot, and when it began."""
    for holding in snapshot.held:
        if isinstance(holding.holder, Checkout) and holding.lent_at is not None:
            yield holding.holder, holding.lent_at
