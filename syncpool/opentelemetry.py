"""Reports pools to OpenTelemetry. See docs/monitoring.rst."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

try:
    from opentelemetry import metrics, trace
    from opentelemetry.context import Context
except ImportError as error:
    raise ImportError("syncpool.opentelemetry needs: pip install 'syncpool[opentelemetry]'") from error

from . import Event, EventKind, Router, __version__
from ._telemetry.catalog import DISTRIBUTIONS, MEASURES, Measure
from ._telemetry.registry import Registry, Source, checked_source, export_lock

__all__ = ["export"]

_POOL = "db.client.connection.pool.name"
_ATTRIBUTES = {"state": "db.client.connection.state", "reason": "syncpool.reason", "role": "syncpool.role"}
#: The conventions have renamed this one, and dashboards use both.
_FORMER_NAMES = {"db.client.connection.limit": ["db.client.connection.max"]}
#: A batch is recorded during some other request, whose trace must not become its exemplar.
_NO_TRACE = trace.set_span_in_context(trace.INVALID_SPAN, Context())


#: A meter ignores a second instrument of one name, so all of a provider's pools share a registry.
_registries: WeakKeyDictionary[metrics.MeterProvider, Registry] = WeakKeyDictionary()
#: The global provider is a stand-in until the real one is set, and its registry then belongs to that one.
_global_registry: Registry | None = None
#: The providers that get each pool's spans. None stands for the global one, whichever that comes to be.
_traced: WeakKeyDictionary[Source, list[trace.TracerProvider | None]] = WeakKeyDictionary()


def export(
    pool: Source,
    *,
    meter_provider: metrics.MeterProvider | None = None,
    tracer_provider: trace.TracerProvider | None = None,
) -> None:
    """Report a pool's metrics and waits to OpenTelemetry. Exporting the same pool again does nothing.

    The names follow the ``db.client.connection`` conventions. Each process reports for itself. A checkout
    that waits for a return or a connect, or times out, adds a child to the borrower's current span.

    :param pool: A `ConnectionPool`, a `FailoverPool` or a `Router`. Its ``name`` labels each metric. The
        export doesn't keep it alive.
    :param meter_provider: Where to report metrics. By default the global provider, which may be set later.
    :param tracer_provider: Where to report spans, with the same default.
    """
    global _global_registry
    source = checked_source(pool)
    provider = metrics.get_meter_provider() if meter_provider is None else meter_provider
    if not isinstance(provider, metrics.MeterProvider):
        raise TypeError(f"meter_provider must be a MeterProvider, not a {type(provider).__name__}")
    if not isinstance(tracer_provider, trace.TracerProvider | None):
        raise TypeError(f"tracer_provider must be a TracerProvider, not a {type(tracer_provider).__name__}")
    with export_lock():
        is_global = provider is metrics.get_meter_provider()
        registry = (
            _registries.get(provider) or (_global_registry if is_global else None) or _new_registry(provider)
        )
        _registries[provider] = registry
        if is_global:
            _global_registry = registry
        registry.add(source)
        _trace_waits(source, tracer_provider)


def _trace_waits(source: Source, provider: trace.TracerProvider | None) -> None:
    """Send a pool's spans to a provider, unless they go there already. Hold `export_lock`."""
    known = _traced.setdefault(source.pool if isinstance(source, Router) else source, [])
    default = trace.get_tracer_provider()
    if (provider or default) not in [each or default for each in known]:
        known.append(provider)
        source.add_listener(partial(_add_span, trace.get_tracer("syncpool", __version__, provider)))


def _add_span(tracer: trace.Tracer, event: Event) -> None:
    """Record a wait that has just ended. This runs on the borrower's thread, and so in its trace."""
    if not (event.queued or event.kind is EventKind.TIMEOUT):
        return
    if not trace.get_current_span().get_span_context().is_valid:
        return
    end = time.time_ns()
    attributes = {_POOL: event.pool, "syncpool.outcome": "acquired" if event.error is None else "timeout"}
    if event.label is not None:
        attributes["syncpool.label"] = event.label
    start = end - round(event.duration * 1e9)
    span = tracer.start_span("syncpool.checkout", attributes=attributes, start_time=start)
    if event.error is not None:
        span.set_attribute("error.type", type(event.error).__name__)
        span.set_status(trace.StatusCode.ERROR, event.message)
    span.end(end)


def _new_registry(provider: metrics.MeterProvider) -> Registry:
    meter = provider.get_meter("syncpool", __version__)
    histograms = {
        kind: meter.create_histogram(
            each.opentelemetry, "s", each.help, explicit_bucket_boundaries_advisory=each.bounds
        )
        for kind, each in DISTRIBUTIONS.items()
    }

    def record(kind: EventKind, pool: str, durations: list[float]) -> None:
        histogram, attributes = histograms[kind], {_POOL: pool}
        for duration in durations:
            histogram.record(duration, attributes, _NO_TRACE)

    registry = Registry(record)
    makers: dict[str, Callable[..., object]] = {
        "sum": meter.create_observable_up_down_counter,
        "max": meter.create_observable_gauge,
        "counter": meter.create_observable_counter,
    }
    for measure in MEASURES.values():
        for name in (measure.opentelemetry, *_FORMER_NAMES.get(measure.opentelemetry, ())):
            makers[measure.kind](name, [partial(_observe, registry, measure)], measure.unit, measure.help)
    return registry


def _observe(registry: Registry, measure: Measure, _: metrics.CallbackOptions) -> list[metrics.Observation]:
    registry.flush()  # callbacks run before histograms are read, so a collection misses no loan
    return [
        metrics.Observation(value, {_POOL: name} | ({_ATTRIBUTES[measure.label]: label} if label else {}))
        for (each, name, label), value in registry.read().items()
        if each is measure
    ]
