"""Exports a worker's pool to Prometheus and OpenTelemetry, and reads back what they say."""

from __future__ import annotations

from collections.abc import Iterator

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader, NumberDataPoint
from prometheus_client import CollectorRegistry

from examples.demo.workload import Pool
from syncpool import opentelemetry, prometheus


class Scraper:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._registry, self._reader = CollectorRegistry(), InMemoryMetricReader()
        prometheus.export(pool, registry=self._registry)
        opentelemetry.export(pool, meter_provider=MeterProvider([self._reader]))
        self._last_total = 0.0

    def scrape(self) -> Iterator[str]:
        """Yield what is wrong with the count of checkouts: this worker's, and that of all there have been."""
        before, own, after = self._checkouts(), self._from_opentelemetry(), self._checkouts()
        if not before <= own <= after:
            yield f"OpenTelemetry has {own} checkouts, where the pool had {before} and then {after}"
        total = self._registry.get_sample_value("syncpool_checkouts_total", {"pool": self._pool.name}) or 0
        if total < max(self._last_total, after):
            yield f"Prometheus has {total} checkouts, after {self._last_total}, and this worker has {after}"
        self._last_total = total

    def _checkouts(self) -> int:
        return self._pool.metrics().checkouts

    def _from_opentelemetry(self) -> float:
        data = self._reader.get_metrics_data()
        return sum(
            point.value
            for resource in (data.resource_metrics if data else ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
            for point in metric.data.data_points
            if metric.name == "syncpool.checkouts" and isinstance(point, NumberDataPoint)
        )
