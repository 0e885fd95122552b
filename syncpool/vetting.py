"""Decides whether a connection is fit to lend."""

from __future__ import annotations

import psycopg

from .clock import Clock
from .connector import Connector
from .driver import wire
from .driver.ending import call_with_lease
from .driver.session import Session
from .errors import one_line
from .events import CloseReason
from .inventory import Claim

# A connection is given up for frozen after half of the pool's timeout, which leaves room to connect afresh,
# but within these limits. A caller in a hurry is no reason to give it up sooner.
MIN_PATIENCE = 0.5
MAX_PATIENCE = 1.5
#: What a probe gets from a caller who has no time left.
LEAST_PROBE_TIME = 0.05


def vet(
    connector: Connector,
    claim: Claim,
    deadline: float,
    settings: dict[str, str] | None,
    *,
    ping: bool = False,
) -> Exception | None:
    """Make the claim's connection ready for a borrower. If it is unfit, discard it and give the cause.

    Raises if the server refuses `settings`; the connection is then back in the pool.
    """
    assert claim.slot is not None
    session: Session = claim.slot.resource
    options = connector.options
    started = Clock.now()
    patience = min(max(options.timeout / 2, MIN_PATIENCE), MAX_PATIENCE)
    stage = CloseReason.RESET_FAILED
    try:
        if session.unread:
            session.settle(_probe_deadline(session.heard_at + patience, deadline))
        stage = CloseReason.LOST
        if not session.is_open():
            raise psycopg.OperationalError(f"the server closed the connection: {session.last_words}")
        heard_at = session.heard_at
        if (
            ping
            or started - heard_at >= options.ping_after
            or heard_at <= connector.suspect_before
            or started >= connector.check_due
        ):
            connector.probe(claim.slot, _probe_deadline(Clock.now() + patience, deadline))
        if options.check and (failure := _run_check(connector, session, deadline)):
            connector.discard(claim, session.spoiled or CloseReason.CHECK_FAILED)
            return failure
        if settings:
            stage = CloseReason.CHECK_FAILED
            session.apply(settings, _probe_deadline(Clock.now() + patience, deadline))
        return None
    except wire.NoAnswer as error:
        frozen = Clock.now() >= (session.heard_at if session.unread else started) + patience - wire.TICK
        if session.unread and not frozen:  # the caller's time ran out first; the next one reads the answer
            connector.put_back(claim, Clock.now())
            return _detached(error)
        # What froze one has most likely frozen the others, and each would cost the same wait to find out.
        inventory = connector.inventory
        others = inventory.seize_idle(
            s for s in inventory.idle.copy() if frozen and s.resource.heard_at < started
        )
        session.spoil(CloseReason.UNRESPONSIVE, error)
        connector.discard(claim, CloseReason.UNRESPONSIVE)
        connector.discard_all(others, CloseReason.UNRESPONSIVE)
        return _detached(error)
    except psycopg.Error as error:
        if session.spoiled is CloseReason.DRAINED:
            stage = CloseReason.DRAINED
        elif session.is_lost or session.spoiled:
            stage = CloseReason.LOST
        elif stage is CloseReason.CHECK_FAILED:
            connector.put_back(claim, Clock.now())
            raise
        elif stage is CloseReason.RESET_FAILED:
            report_failed_reset(connector, error)
        session.spoil(stage, error)
        connector.discard(claim, stage)
        return _detached(error)


def settle_idle(connector: Connector, claim: Claim) -> None:
    """Read the answer to a reset that no borrower has come for. A failed one may have left locks held."""
    assert claim.slot is not None
    session: Session = claim.slot.resource
    try:
        if session.unread and session.has_answered():
            session.settle(Clock.now() + MAX_PATIENCE)
    except psycopg.Error as error:
        session.spoil(CloseReason.LOST if session.is_lost else CloseReason.RESET_FAILED, error)
        if session.spoiled is CloseReason.RESET_FAILED:
            report_failed_reset(connector, error)
    connector.put_back(claim, Clock.now())


def report_failed_reset(connector: Connector, error: Exception) -> None:
    connector.reporter.error(
        f"cleaning up after a loan failed, so its connection is closed: {one_line(error)}", error
    )


def _run_check(connector: Connector, session: Session, deadline: float) -> Exception | None:
    options = connector.options
    assert options.check is not None
    try:
        call_with_lease(session, options.check, options, max(deadline, Clock.now() + LEAST_PROBE_TIME))
    except Exception as error:
        session.cut(CloseReason.CHECK_FAILED, one_line(error))  # its query may still be running
        connector.reporter.error(f"`check` failed, so the connection is closed: {one_line(error)}", error)
        return _detached(error)
    return None


def _probe_deadline(given_up: float, deadline: float) -> float:
    return max(min(given_up, deadline), Clock.now() + LEAST_PROBE_TIME)


def _detached(error: Exception) -> Exception:
    """The error outlives the checkout, and its traceback would keep the lease from being collected."""
    error.__context__ = None
    return error.with_traceback(None)
