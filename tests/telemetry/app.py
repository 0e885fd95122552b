"""A Flask application with both exporters, for gunicorn."""

import os

import prometheus_client
from flask import Flask
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client.multiprocess import MultiProcessCollector

from syncpool import opentelemetry, prometheus
from syncpool.flask import SyncPool
from syncpool.prometheus import workers

workers.INTERVAL = 0.1
app = Flask(__name__)
app.config.update(
    SYNCPOOL_URL=os.environ["DATABASE_URL"], SYNCPOOL_NAME="shop", SYNCPOOL_MAX_SIZE=1, SYNCPOOL_TIMEOUT=60
)
db = SyncPool(app)
reader = InMemoryMetricReader()
prometheus.export(db.pool)
opentelemetry.export(db.pool, meter_provider=MeterProvider([reader]))
if os.environ.get("QUERY_AT_IMPORT"):
    db.pool.query("select 1")


@app.get("/work")
def work():
    db.connection.execute("select 1")
    return str(os.getpid())


@app.get("/gate")
def gate():
    db.connection.execute("select set_config('application_name', %s, false)", [str(os.getpid())])
    db.connection.execute("select pg_advisory_xact_lock_shared(1)")
    return str(os.getpid())


@app.get("/metrics")
def metrics():
    return prometheus_client.generate_latest()


@app.get("/usual")
def usual():
    """The endpoint of an application that knows nothing of syncpool."""
    registry = prometheus_client.CollectorRegistry()
    MultiProcessCollector(registry)
    return prometheus_client.generate_latest(registry)


@app.get("/otel")
def otel():
    (resource,) = reader.get_metrics_data().resource_metrics
    points = {each.name: each.data.data_points[0] for each in resource.scope_metrics[0].metrics}
    return {
        "pid": os.getpid(),
        "instance": resource.resource.attributes["service.instance.id"],
        "checkouts": points["syncpool.checkouts"].value,
        "returns": getattr(points.get("db.client.connection.use_time"), "count", 0),
    }
