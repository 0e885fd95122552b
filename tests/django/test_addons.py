"""The libraries that extend or read the engine, and Celery, each set up as the manual says."""

import json
import sys

import pytest

from tests.testbed import PgBouncer
from tests.testbed.service import Service

from ..helpers import ROOT, until
from ..servers.broker import settings as broker_settings
from .helpers import STOCK, database, run_app, run_django

pytestmark = pytest.mark.slow


@pytest.fixture
def scratch(server):
    server.sql("create database addons")
    yield "addons"
    server.sql("drop database addons with (force)")


POSTGIS = "django.contrib.gis.db.backends.postgis"
REVERSED = """
from django.contrib.gis.db.backends.postgis.base import DatabaseWrapper as PostGIS
from syncpool.django.base import DatabaseWrapper as Pooled

class DatabaseWrapper(Pooled, PostGIS):
    pass
"""


def write_engine(folder, source):
    """Make the ENGINE "own" in a folder, and return that."""
    (folder / "own").mkdir()
    (folder / "own/base.py").write_text(source)
    return folder


@pytest.mark.parametrize(
    "run, engine",
    [
        (run_app, POSTGIS),
        (run_app, "django_prometheus.db.backends.postgis"),
        (run_django, "syncpool.django.postgis"),
        (run_django, "own"),
    ],
)
def test_geodjango_makes_spatial_indexes_and_queries_on_every_loan(server, scratch, tmp_path, run, engine):
    program = """
        from django.contrib.gis.db import models
        from django.contrib.gis.geos import Point, Polygon
        from django.core.management import call_command

        class Place(models.Model):
            id = models.AutoField(primary_key=True)
            point = models.PointField()
            class Meta:
                app_label = "places"

        call_command("migrate", verbosity=0)  # creates the extension
        with connection.schema_editor() as editor:
            editor.create_model(Place)
        assert sql("select count(*) from pg_indexes where indexdef ~ 'places_place USING gist'") == 1
        for x in (1, 2, 9):
            Place.objects.create(point=Point(x, 1))
            connection.close()
        inside = Place.objects.filter(point__within=Polygon.from_bbox((0, 0, 5, 5))).order_by("id")
        assert [place.point.x for place in inside] == [1, 2]
        assert connection.pool.metrics().connects == 1
    """
    default = database(server, {"max_size": 1}, ENGINE=engine, NAME=scratch)
    run(program, default, path=write_engine(tmp_path, REVERSED))


METERED = """
from django_prometheus.db.backends.postgresql import base as prometheus
from syncpool.django import base as pooled

class DatabaseWrapper(prometheus.DatabaseWrapper, pooled.DatabaseWrapper):
    pass
"""


@pytest.mark.parametrize(
    "run, engine", [(run_app, "django_prometheus.db.backends.postgresql"), (run_django, "own")]
)
def test_django_prometheus_counts_queries_errors_and_loans(server, tmp_path, run, engine):
    program = """
        from prometheus_client import REGISTRY

        def count(name, **labels):
            labels |= dict(alias="default", vendor="postgresql")
            return REGISTRY.get_sample_value(f"django_db_{name}_total", labels)

        sql("select 1")
        before = count("execute")
        for _ in range(3):
            connection.close()
            sql("select 1")
        error_of(sql, "select 1 / 0")
        assert count("execute") - before == 4
        assert count("errors", type="DivisionByZero") == 1
        assert (count("new_connections"), connection.pool.metrics().connects) == (4, 1)
    """
    run(program, database(server, {"max_size": 1}, ENGINE=engine), path=write_engine(tmp_path, METERED))


def test_dbbackup_runs_pg_dump_and_restores_a_table_that_has_no_model(server, scratch, tmp_path):
    program = f"""
        import pathlib, warnings
        warnings.simplefilter("ignore", ResourceWarning)  # dbbackup leaves files open
        from django.core.management import call_command
        sql("create table ledger as select 7 as n")
        call_command("dbbackup", verbosity=0, skip_checks=False)
        [backup] = pathlib.Path({str(tmp_path)!r}).glob("*.psql.bin")
        assert backup.read_bytes().startswith(b"PGDMP")
        sql("drop table ledger")
        connection.close()
        call_command("dbrestore", interactive=False, verbosity=0)
        assert sql("select n from ledger") == 7
        assert connection.pool.metrics().in_use == 1
    """
    storage = {"BACKEND": "django.core.files.storage.FileSystemStorage"}
    storages = {"dbbackup": storage | {"OPTIONS": {"location": str(tmp_path)}}}
    run_app(program, database(server, NAME=scratch), apps=["dbbackup"], STORAGES=storages)


PG_DUMP = "dbbackup.db.postgresql.PgDumpBinaryConnector"


@pytest.mark.parametrize(
    "engine, settings, is_json",
    [
        ("syncpool.django", {}, True),
        ("syncpool.django.postgis", {}, True),
        ("own", {}, True),
        ("syncpool.django", {"DBBACKUP_CONNECTORS": {"default": {"USER": "backup"}}}, True),
        ("syncpool.django", {"DBBACKUP_CONNECTORS": {"default": {"CONNECTOR": PG_DUMP}}}, False),
        ("syncpool.django", {"DBBACKUP_CONNECTOR_MAPPING": {"syncpool.django": PG_DUMP}}, False),
        (STOCK, {}, False),
    ],
)
def test_check_fails_if_our_engine_changes_the_format_of_backups(server, tmp_path, engine, settings, is_json):
    program = """
        from dbbackup.db.base import get_connector
        from django.core.checks import run_checks
        print(type(get_connector()).__name__, *(error.id for error in run_checks(tags=["syncpool"])))
    """
    printed = run_django(
        program,
        database(server, ENGINE=engine),
        path=write_engine(tmp_path, METERED),
        INSTALLED_APPS=["dbbackup", "syncpool.django"],
        **settings,
    )
    assert printed == ("DjangoConnector syncpool.E002\n" if is_json else "PgDumpBinaryConnector\n")


def test_cachalot_caches_and_invalidates(server, scratch):
    program = """
        from django.contrib.contenttypes.models import ContentType
        from django.core.management import call_command
        call_command("migrate", verbosity=0)
        count = ContentType.objects.count()
        connection.close()
        before = connection.pool.metrics().checkouts
        assert ContentType.objects.count() == count
        assert connection.pool.metrics().checkouts == before
        with transaction.atomic():
            ContentType.objects.create(app_label="shop", model="order")
        connection.close()
        assert ContentType.objects.count() == count + 1
        assert "borrowed at <string>" in str(error_of(connection.pool.getconn, 0))
    """
    run_app(
        program,
        database(server, {"max_size": 1}, NAME=scratch),
        apps=["django.contrib.contenttypes", "cachalot"],
    )


def test_reset_db_makes_the_database_anew(server, scratch):
    program = """
        from django.core.management import call_command
        import warnings
        warnings.simplefilter("ignore", ResourceWarning)  # the command leaves its own connection open
        sql("create table old ()")
        connection.close()
        connection.close_pool()
        call_command("reset_db", interactive=False, verbosity=0)
        assert sql("select to_regclass('old')") is None
    """
    run_app(program, database(server, {"max_size": 1}, NAME=scratch), apps=["django_extensions"])


TENANTS = {
    "ORIGINAL_BACKEND": "syncpool.django",
    "INSTALLED_APPS": ["django.contrib.contenttypes"],
}
TENANT_ENGINE = "django_tenants.postgresql_backend"
TENANTS_WITH_APP = {"INSTALLED_APPS": ["django.contrib.contenttypes", "syncpool.django"]}


@pytest.mark.parametrize("way", [TENANTS, TENANTS_WITH_APP], ids=["engine", "app"])
@pytest.mark.parametrize("limit_set_calls", [True, False])
def test_each_loan_and_each_forked_child_reads_its_own_tenant(server, scratch, limit_set_calls, way):
    program = """
        import multiprocessing, warnings
        from django_tenants.utils import schema_context
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        sql("create schema acme; create schema zenith")
        for schema in ("public", "acme", "zenith"):
            sql(f"create table {schema}.owner as select '{schema}' as name")

        def reads(schema):
            assert sql("select name from owner") == schema

        for schema in ("acme", "zenith"):
            with schema_context(schema):
                reads(schema)
                connection.close()
                assert connection.pool.query("select name from owner") == [("public",)]
                reads(schema)
                child = multiprocessing.get_context("fork").Process(target=reads, args=[schema])
                child.start()
                child.join()
                assert child.exitcode == 0
                reads(schema)
        with schema_context("acme"):  # a worker whose lock keeps its connection from job to job
            sql("select pg_advisory_lock(42)")
            close_old_connections()
            reads("acme")
        reads("public")
    """
    default = database(server, {"max_size": 1}, ENGINE=TENANT_ENGINE, NAME=scratch)
    run_django(program, default, TENANT_LIMIT_SET_CALLS=limit_set_calls, **way)


def test_django_tenants_is_refused_behind_a_transaction_pooler(server):
    program = """
        error = error_of(sql, "select 1")
        assert isinstance(error, ImproperlyConfigured) and "other tenants' rows" in str(error)
    """
    with PgBouncer(server) as bouncer:
        default = database(server, {"pooler": "transaction"}, ENGINE=TENANT_ENGINE, PORT=bouncer.port)
        run_django(program, default, **TENANTS)


def test_django_tenants_is_refused_with_replicas(server):
    program = """
        error = error_of(sql, "select 1")
        assert isinstance(error, ImproperlyConfigured) and "one alias only" in str(error)
    """
    run_django(program, database(server, {"replicas": []}, ENGINE=TENANT_ENGINE), **TENANTS)


WORKER = """
import json, pathlib
from celery import Celery, signals
from django.db import connection

app = Celery(**{broker!r})
seen = []

def backend(**kwargs):
    with connection.cursor() as cursor:
        cursor.execute("select pg_backend_pid()")
        return cursor.fetchone()[0]

@signals.worker_before_create_process.connect
def hold_a_connection_at_the_fork(**kwargs):
    backend()

@app.task
def work():
    seen.append(backend())
    if len(seen) == 20:
        draft = pathlib.Path({folder!r}, "draft")
        draft.write_text(json.dumps([len(set(seen)), connection.pool.metrics().checkouts]))
        draft.rename(draft.with_name("answer"))

@signals.worker_init.connect
def send(**kwargs):
    for _ in range(20):
        work.delay()
"""


def test_twenty_celery_tasks_share_one_session(server, tmp_path):
    (tmp_path / "queue").mkdir()
    (tmp_path / "project.py").write_text(f"DATABASES = {dict(default=database(server, {'max_size': 1}))!r}")
    (tmp_path / "jobs.py").write_text(WORKER.format(broker=broker_settings(tmp_path), folder=str(tmp_path)))
    command = [sys.executable, "-m", "celery", "--app=jobs", "worker", "--pool=prefork", "--concurrency=1"]
    command += ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    env = {"PYTHONPATH": f"{ROOT}:{tmp_path}", "DJANGO_SETTINGS_MODULE": "project"}
    with Service(command, env=env) as worker:
        until(lambda: (tmp_path / "answer").exists() or "Traceback" in worker.log(), patience=120)
        assert "Traceback" not in worker.log()
    assert json.loads((tmp_path / "answer").read_text()) == [1, 20]
