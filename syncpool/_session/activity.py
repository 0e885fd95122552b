"""What a session's borrower is waiting for, and how far its transaction has got."""

from __future__ import annotations

import math
import threading

from .._runtime.clock import Clock
from .protocol import ACTIVE, IDLE, NEVER, UNKNOWN


class Activity:
    """The borrower's threads change it, through these methods. Any thread may read it."""

    def __init__(self) -> None:
        #: The ids of the threads that are in an exchange with the server, and so perhaps inside libpq.
        self.waiting_threads: set[int] = set()
        self.last_wait_ended_at = 0.0
        #: An exception has left the server running a query that nobody is waiting for.
        self.has_orphan_query = False
        #: A callback ran out of time in a COPY, a stream or a pipeline, which only it could finish.
        self.is_mid_protocol = False
        #: As last seen, so that it is still known once the connection is lost.
        self.in_transaction = False
        self.is_committing = False
        #: That is a step of a two-phase commit, which must not be cut short.
        self.is_two_phase = False
        #: The open transaction is one that the pool has begun around an autocommit statement.
        self.is_wrapped = False
        #: libpq may still be in single-row mode, which would spoil the first statement of a pipeline.
        self.has_streamed = False
        #: Limits each wait, while one of the pool's callbacks has the session.
        self.deadline = NEVER
        #: What the borrower's `syncpool.deadline` has done to this loan, if anything.
        self.deadline_report = ""
        #: A deadline's cancel may still arrive, so nothing more may run but a rollback.
        self.has_stray_cancel = False
        #: A cancel has ended a commit's wait for a synchronous standby.
        self.is_unreplicated = False

    @property
    def active_at(self) -> float:
        """When the borrower last waited for the server. Infinite while it does."""
        return math.inf if self.waiting_threads else self.last_wait_ended_at

    def has_other_thread(self) -> bool:
        """Return whether any thread but the caller is in an exchange."""
        return bool(self.waiting_threads - {threading.get_ident()})

    def wait_began(self) -> None:
        self.waiting_threads.add(threading.get_ident())
        self.has_orphan_query = False

    def wait_ended(self, status: int, has_queued_results: bool = False) -> None:
        """Record the end of an exchange, which has left the transaction in `status`."""
        self.last_wait_ended_at = Clock.now()
        if status != ACTIVE and status != UNKNOWN:
            self.in_transaction = status != IDLE
            if not has_queued_results:
                self.is_committing = self.is_two_phase = False
        self.waiting_threads.discard(threading.get_ident())

    def wait_refused(self) -> None:
        self.waiting_threads.discard(threading.get_ident())

    def wait_interrupted(self, status: int) -> None:
        self.has_orphan_query = status == ACTIVE

    def timed_out_mid_protocol(self) -> None:
        self.is_mid_protocol = True

    def query_cancelled(self) -> None:
        self.has_orphan_query = False

    def transaction_began(self) -> None:
        self.in_transaction = True

    def commit_began(self, *, is_two_phase: bool) -> None:
        self.is_committing, self.is_two_phase = True, is_two_phase

    def wrap_began(self) -> None:
        self.is_wrapped = True

    def wrap_ended(self) -> None:
        self.is_wrapped = False

    def stream_began(self) -> None:
        self.has_streamed = True

    def outcome_became_unknown(self) -> None:
        """Record that a commit may have happened, so that the end of the loan doesn't claim a rollback."""
        self.in_transaction = False

    def limit_waits(self, deadline: float) -> None:
        self.deadline = deadline

    def deadline_struck(self, report: str) -> None:
        self.deadline_report = self.deadline_report or report

    def take_deadline_report(self) -> str:
        report, self.deadline_report = self.deadline_report, ""
        return report

    def cancel_went_astray(self) -> None:
        self.has_stray_cancel = True

    def replication_wait_cancelled(self) -> None:
        self.is_unreplicated = True

    def take_unreplicated(self) -> bool:
        was_unreplicated, self.is_unreplicated = self.is_unreplicated, False
        return was_unreplicated

    def loan_ended(self) -> None:
        self.in_transaction = self.is_wrapped = self.has_streamed = self.is_unreplicated = False
        if self.waiting_threads:  # an interrupt has kept this thread from `wait_ended`
            self.waiting_threads.discard(threading.get_ident())
