"""Counts and reports each caller who gets no connection. Each function returns the error to raise."""

from __future__ import annotations

from .._runtime.clock import Clock
from .._runtime.deadlines import Limit
from ..events import EventKind, Refusal
from . import messages
from .breaker import Outage
from .checkout import CheckoutOptions, binding_deadline
from .connector import Connector


def too_late(connector: Connector, options: CheckoutOptions, limit: Limit) -> Exception:
    """Refuse a checkout that begins after its deadline."""
    error = messages.too_late(connector.reporter.name, limit, Clock.now())
    return _timeout(connector, options, Clock.now(), error, "deadline")


def timed_out(
    connector: Connector, options: CheckoutOptions, asked_at: float, last_error: Exception | None
) -> Exception:
    limit = binding_deadline(asked_at + options.timeout)
    error = messages.timed_out(connector, Clock.now(), options.timeout, limit, last_error)
    return _timeout(connector, options, asked_at, error, "deadline" if limit else None)


def held_back(connector: Connector, options: CheckoutOptions, asked_at: float) -> Exception:
    """Refuse a caller whose time ran out while its label was at its limit."""
    limit = binding_deadline(asked_at + options.timeout)
    error = messages.held_back(connector, Clock.now(), options, limit)
    return _timeout(connector, options, asked_at, error, "label_limits")


def breaker_open(
    connector: Connector, options: CheckoutOptions, asked_at: float, outage: Outage
) -> Exception:
    error = messages.breaker_open(connector.reporter.name, outage, Clock.now())
    return _timeout(connector, options, asked_at, error, None)


def queue_too_long(connector: Connector, options: CheckoutOptions, asked_at: float) -> Exception:
    now = Clock.now()
    return report(connector, "max_waiting", options.label, now - asked_at, messages.too_many(connector, now))


def overloaded(connector: Connector, options: CheckoutOptions, asked_at: float) -> Exception:
    now = Clock.now()
    error = messages.overloaded(connector, now)
    return report(connector, "queue_target", options.label, now - asked_at, error)


def report(
    connector: Connector, refusal: Refusal, label: str | None, duration: float, error: Exception
) -> Exception:
    """Count a refusal, and send its event."""
    connector.state.count(refusal)
    connector.reporter.emit(
        EventKind.REFUSAL, duration, refused_by=refusal, label=label, error=error, message=str(error)
    )
    return error


def _timeout(
    connector: Connector, options: CheckoutOptions, asked_at: float, error: Exception, refusal: Refusal | None
) -> Exception:
    waited = Clock.now() - asked_at
    connector.state.count_timeout(waited)
    connector.reporter.emit(EventKind.TIMEOUT, waited, label=options.label, error=error, message=str(error))
    return report(connector, refusal, options.label, waited, error) if refusal else error
