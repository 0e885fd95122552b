"""Checkout and return, for one pool in one process.

Every path that holds a slot ends in one of three ways: the slot is given back; an `except BaseException`
discards it; or, if an interrupt slips past even that, its lease is collected and the slot is reclaimed.
"""

from __future__ import annotations

import threading
import time
from functools import partial
from os import getpid

from . import diagnosis, leaks, vetting
from .clock import Clock
from .connector import Connector
from .driver.ending import end_loan
from .driver.lease import Lease, lease_class
from .driver.session import Session
from .events import CloseReason, EventKind
from .loan import Loan, Terms
from .outage import backoff
from .reaper import Reaper

_new = object.__new__


class Lender:
    def __init__(self, connector: Connector) -> None:
        self.pid = getpid()
        self.connector = connector
        self.inventory = connector.inventory
        self.options = connector.options
        self.reaper = Reaper(connector)
        self._listeners = connector.reporter.listeners
        self._lease_class = lease_class(self.options.connection_class)
        # The callback runs wherever the collector does, perhaps under the lock. So it only fills a queue.
        self._on_collected = self.reaper.alarms.put
        self._complain = partial(vetting.report_failed_reset, connector)

    def checkout(self, pool: object, terms: Terms) -> Lease:
        lease = _new(self._lease_class)
        loan = Loan(lease, self._on_collected)
        loan.lender = self
        loan.terms = terms
        loan.thread_name = threading.current_thread().name
        loan.thread_id = threading.get_ident()
        now = loan.asked = Clock.now()
        options = self.options
        try:
            slot = self.inventory.take(loan)
            if (
                slot is None
                or (session := slot.resource).unread
                or now - session.heard_at >= options.ping_after
                or session.heard_at <= self.connector.suspect_before
                or now >= slot.expires
                or terms[1]
                or options.check
                or not session.is_open()
            ):
                session = self._find(loan)
                now = Clock.now()
            attributes = lease.__dict__ = session.template.copy()
            attributes["_session"] = loan.session = session
            attributes["_loan"] = session.borrower = loan
            attributes["_pool"] = pool
            loan.lent = now
            if self._listeners:
                self.connector.reporter.emit(EventKind.CHECKOUT, now - loan.asked, label=loan.label)
            return lease
        except BaseException:
            self._abort(lease, loan)
            raise

    def give_back(self, lease: Lease, loan: Loan, commit: bool) -> bool:
        """End the loan. False if it had ended already. Raises only if `commit` was asked for and failed."""
        attributes = lease.__dict__
        failure = None
        try:
            if attributes.pop("_loan", None) is None:
                return False
            if self.pid != getpid():  # inherited through a fork: the loan is still the parent's
                return True
            attributes["_session"] = None
            session = loan.session
            if session.used or self.options.reset:
                failure = end_loan(session, lease, commit, self.options, self._complain)
            session.borrower = None
            now = Clock.now()
            lent = loan.lent
            if session.spoiled or not self.inventory.give_back(loan, now):
                self.connector.put_back(loan, now)
        except BaseException:
            self._abort(lease, loan)
            raise
        if loan.reported or self._listeners:
            self._announce_return(loan, 0.0 if lent is None else now - lent)
        if failure is not None:
            try:
                raise failure
            finally:
                del failure  # its traceback holds this frame
        return True

    def close_lease(self, lease: Lease) -> None:
        """`close()` on a lease ends the loan, and unless `close_returns` is set, the connection too."""
        loan: Loan | None = lease._loan
        if loan is None:
            return
        lease._closed = True
        if self.pid == getpid() and not lease._pool.close_returns:
            loan.session.spoil(CloseReason.CLOSED_BY_BORROWER)
        self.give_back(lease, loan, False)

    def _find(self, loan: Loan) -> Session:
        """The slow path: wait if need be, and try connections until one is fit."""
        connector = self.connector
        timeout, settings = loan.terms[:2]
        deadline = loan.asked + timeout
        setback = None
        setbacks = 0
        while True:
            if loan.slot is None:
                self._wait(loan, deadline, setback)
            slot = loan.slot
            assert slot is not None
            # One that was passed straight on has just been looked at, and however short its lifetime, serves.
            if slot.idle_since <= loan.asked and Clock.now() >= slot.expires:
                connector.discard(loan, CloseReason.LIFETIME)
                continue
            setback = vetting.vet(connector, loan, deadline, settings)
            if setback is None:
                if slot.generation == self.inventory.generation:
                    session: Session = slot.resource
                    return session
                connector.put_back(loan, Clock.now())
            elif slot.born >= loan.asked:
                # Even a new connection was unfit. Without a pause this would open them as fast as it could.
                time.sleep(max(0.0, min(backoff(setbacks), deadline - Clock.now())))
                setbacks += 1
            if timeout and Clock.now() >= deadline:
                raise self._timed_out(loan, setback)

    def _wait(self, loan: Loan, deadline: float, setback: Exception | None) -> None:
        """Come back with a slot, or raise."""
        connector, inventory = self.connector, self.inventory
        now = Clock.now()
        self.reaper.keep_running()
        if not self.reaper.alarms.empty():
            leaks.reclaim_abandoned(connector, now)
        if connector.outage.error and connector.breaker_open(now, max(loan.terms[0], self.options.timeout)):
            connector.fill(floor=1)
            raise self._announce_timeout(loan, diagnosis.breaker_open(connector, now))
        # A caller who has been given a connection once is not a new one for `max_waiting` to turn away.
        if not inventory.enqueue(loan, 0 if setback else self.options.max_waiting):
            connector.tally.count("shed")
            raise diagnosis.too_many(connector, now)
        if loan.slot is None:
            connector.fill()
        if not loan.gate.acquire(timeout=max(0.0, deadline - Clock.now())):
            inventory.withdraw(loan)
        if loan.slot is not None:
            return
        if inventory.closed:
            raise diagnosis.closed(connector.reporter.name)
        if loan.refusal is not None:
            raise diagnosis.rejected(connector, loan.refusal)
        raise self._timed_out(loan, setback)

    def _abort(self, lease: Lease, loan: Loan) -> None:
        """Give up a checkout or a return that an exception has stopped at some unknown point."""
        lease._session = lease._loan = None
        if self.pid == getpid():
            self.inventory.withdraw(loan)
            self.connector.cut(loan, CloseReason.INTERRUPTED, "an exception interrupted the pool")

    def _timed_out(self, loan: Loan, setback: Exception | None) -> Exception:
        error = diagnosis.timed_out(self.connector, Clock.now(), loan.terms[0], setback)
        return self._announce_timeout(loan, error)

    def _announce_timeout(self, loan: Loan, error: Exception) -> Exception:
        self.connector.tally.count("timeouts")
        waited = Clock.now() - loan.asked
        self.connector.reporter.emit(
            EventKind.TIMEOUT, waited, label=loan.label, error=error, message=str(error)
        )
        return error

    def _announce_return(self, loan: Loan, held: float) -> None:
        if loan.reported:
            leaks.report_late_return(self.connector, loan, held)
        self.connector.reporter.emit(EventKind.RETURN, held, label=loan.label)
