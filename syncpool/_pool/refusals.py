"""Says why a caller got no connection and what to do about it, and counts and reports each such caller."""

from __future__ import annotations

from .._config.options import Options
from .._connect.naming import signed
from .._runtime.clock import Clock
from .._runtime.deadlines import Limit
from .._session.session import Session
from ..errors import ConnectionRejected, PoolClosed, PoolTimeout, TooManyRequests, one_line
from ..events import EventKind, Refusal
from .breaker import Outage
from .checkout import Checkout, CheckoutOptions, binding_deadline, current_thread_id, loans
from .overload import OVERLOAD_AFTER
from .records import Snapshot
from .reporter import Reporter
from .source import ServerSource
from .state import PoolState

HOLDERS_SHOWN = 5


class Refusals:
    """Each method returns the error to raise."""

    def __init__(
        self, options: Options, reporter: Reporter, state: PoolState[Session], source: ServerSource
    ) -> None:
        self._options = options
        self._reporter = reporter
        self._state = state
        self._source = source
        self._pool = f"pool {reporter.name!r}"

    def too_late(self, options: CheckoutOptions, limit: Limit) -> Exception:
        """Refuse a checkout that begins after its deadline."""
        now = Clock.now()
        error = _signed(
            PoolTimeout,
            f"{self._pool}: the deadline of {limit.seconds:g} s passed {now - limit.expires_at:.3f} s "
            "before a connection was asked for. The time went on earlier work inside syncpool.deadline().",
        )
        return self._timeout("deadline", options.label, now, error)

    def timed_out(self, checkout: Checkout, last_error: Exception | None) -> Exception:
        """Refuse a caller whose time is up. `last_error` is why its last connection wouldn't do."""
        options, asked_at = checkout.options, checkout.asked_at
        limit = binding_deadline(asked_at + options.timeout)
        error = self.explain_timeout(options.timeout, limit, last_error)
        return self._timeout("deadline" if limit else None, options.label, asked_at, error)

    def explain_timeout(self, timeout: float, limit: Limit | None, last_error: Exception | None) -> Exception:
        """Return the error of `timed_out`, and count nothing. `limit` is the deadline that ended the wait."""
        snapshot, now = self._state.snapshot(), Clock.now()
        holders, cause = _holders(snapshot), None
        if snapshot.outage is not None and not snapshot.is_full:
            cause, problem = snapshot.outage.last.error, _problem(snapshot.outage)
            why = (
                f"{problem}. Connects have failed for {now - snapshot.outage.since:.1f} s: {one_line(cause)}"
            )
            why += self._empty_conninfo()
        elif last_error is not None and not (snapshot.is_full and holders):
            cause = last_error
            why = f"the connections that it tried were unfit for use. The last: {one_line(cause)}"
        elif snapshot.attempts:
            age = max(0, now - min(attempt.starts_at for attempt in snapshot.attempts))
            why = (
                f"a connect has been under way for {age:.1f} s. Check the network, the name server, "
                "`configure` and any function given as `conninfo` or `kwargs`, or raise `timeout`."
            )
        else:
            why = self._source.explain_full() or (
                f"the pool is full, with max_size={snapshot.max_size} and {snapshot.waiting} more waiting. "
                "Return connections sooner, or raise max_size."
            )
        error = _signed(PoolTimeout, f"{self._pool}: {_no_connection(timeout, limit)}: {why}{holders}")
        error.__cause__ = cause
        return error

    def held_back(self, checkout: Checkout, pattern: str) -> Exception:
        """Refuse a caller whose time ran out while its label was at its limit."""
        options, most = checkout.options, self._options.label_limits[pattern]
        limit = binding_deadline(checkout.asked_at + options.timeout)
        error = _signed(
            PoolTimeout,
            f"{self._pool}: {_no_connection(options.timeout, limit)}: "
            f"label {options.label!r} is at its limit, label_limits[{pattern!r}]={most}. "
            "Try again later, or raise that limit." + _holders(self._state.snapshot(), pattern),
        )
        return self._timeout("label_limits", options.label, checkout.asked_at, error)

    def breaker_open(self, checkout: Checkout, outage: Outage) -> Exception:
        cause, lasted = outage.last.error, Clock.now() - outage.since
        error = _signed(
            PoolTimeout,
            f"{self._pool}: {_problem(outage)}. Connects have failed for {lasted:.1f} s, "
            f"so callers fail at once while the pool keeps trying: {one_line(cause)}",
        )
        error.__cause__ = cause
        return self._timeout(None, checkout.options.label, checkout.asked_at, error)

    def queue_too_long(self, checkout: Checkout) -> Exception:
        cause = self._source.explain_full()
        advice = f"since {cause}" if cause else "return connections sooner, or raise max_size."
        error = _signed(
            TooManyRequests,
            f"{self._pool}: max_waiting={self._options.max_waiting} callers are waiting already. "
            f"Try again later, {advice}" + _holders(self._state.snapshot()),
        )
        return self.report("max_waiting", checkout.options.label, Clock.now() - checkout.asked_at, error)

    def overloaded(self, checkout: Checkout) -> Exception:
        error = _signed(
            TooManyRequests,
            f"{self._pool} is overloaded: its queue has not cleared for {OVERLOAD_AFTER:g} s, "
            f"so callers wait at most queue_target={self._options.queue_target:g} s. "
            "Try again later, return connections sooner, or raise max_size."
            + _holders(self._state.snapshot()),
        )
        return self.report("queue_target", checkout.options.label, Clock.now() - checkout.asked_at, error)

    def rejected(self, cause: Exception) -> Exception:
        # Each caller gets an exception of its own: a shared one would collect every thread's traceback.
        error = _signed(ConnectionRejected, f"{self._pool}: {cause}{self._empty_conninfo()}")
        error.__cause__ = cause.__cause__
        return error

    def borrowed_in_report(self) -> Exception:
        return RuntimeError(
            f"{self._pool} lends nothing to a listener, or to a log handler while it has one of syncpool's "
            "own lines, since that could deadlock or keep the connection for good. Hand the work to another "
            "thread, as logging.handlers.QueueHandler does."
        )

    def report(self, refusal: Refusal, label: str | None, waited: float, error: Exception) -> Exception:
        """Count a refusal, and send its event."""
        self._state.count(refusal)
        self._reporter.emit(
            EventKind.REFUSAL, waited, refused_by=refusal, label=label, error=error, message=str(error)
        )
        return error

    def _timeout(
        self, refusal: Refusal | None, label: str | None, asked_at: float, error: Exception
    ) -> Exception:
        waited = Clock.now() - asked_at
        self._state.count_timeout(waited)
        self._reporter.emit(EventKind.TIMEOUT, waited, label=label, error=error, message=str(error))
        return self.report(refusal, label, waited, error) if refusal else error

    def _empty_conninfo(self) -> str:
        """Return a hint if no server was named, as happens when an environment variable is set but empty."""
        if self._options.conninfo or self._options.kwargs:
            return ""
        return "\nThe conninfo is empty, so the PG* variables and libpq's defaults were used."


def pool_closed(name: str) -> PoolClosed:
    return PoolClosed(signed(f"pool {name!r} is closed, and can't be used again: make a new one"))


def _signed(kind: type[Exception], message: str) -> Exception:
    return kind(signed(message))


def _problem(outage: Outage) -> str:
    if outage.is_at_limit:
        return "the server is out of connection slots, so raise its limit or lower max_size"
    return "logins are refused" if outage.last.is_rejection else "the server can't be reached"


def _no_connection(timeout: float, limit: Limit | None) -> str:
    if limit is None:
        return f"no connection within {timeout:g} s"
    return f"no connection before the deadline of {limit.seconds:g} s"


def _holders(snapshot: Snapshot[Session], pattern: str | None = None) -> str:
    """Return lines on the loans under way, or on those that count towards one of `label_limits`."""
    chosen = [loan for loan in loans(snapshot) if pattern in (None, loan[0].options.pattern)]
    held, now = sorted(chosen, key=lambda loan: loan[1]), Clock.now()
    if not held:
        return ""
    lines = [
        f"\n  {max(0, now - lent_at):.1f} s: {each.describe()}" for each, lent_at in held[:HOLDERS_SHOWN]
    ]
    return _own_loans([each for each, _ in held]) + f"\n{len(held)} on loan, longest first:" + "".join(lines)


def _own_loans(checkouts: list[Checkout]) -> str:
    # A thread that has ended leaves its id to a new one, so the name is compared too.
    own = [checkout for checkout in checkouts if checkout.thread == current_thread_id()]
    if not own:
        return ""
    held = "a connection" if len(own) == 1 else f"{len(own)} connections"
    return (
        f"\nThis thread itself holds {held} of this pool ({own[0].origin()}), so it may be waiting for "
        "itself. Pass that connection down, or return it first."
    )
