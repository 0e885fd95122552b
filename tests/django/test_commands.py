"""Management commands are spared the limits of requests, and `check` reports bad settings."""

import os
import subprocess
import sys

import pytest

from ..helpers import ROOT
from .helpers import STOCK, database, run_django

LIMITS = {"settings": {"statement_timeout": "1s"}, "command_settings": {"statement_timeout": 0}}
MIGRATION = """
from django.db import migrations

class Migration(migrations.Migration):
    atomic = False
    operations = [
        migrations.RunSQL([
            "create table items as select 1 as n",
            "create function slow(int) returns int immutable language sql as 'select 1 from pg_sleep(1.2)'",
            "create index concurrently items_slow on items (slow(n))",
        ])
    ]
"""


@pytest.fixture
def scratch(server):
    server.sql("create database commands")
    yield "commands"
    server.sql("drop database commands with (force)")


def manage(folder, databases, *arguments, apps=()):
    (folder / "project.py").write_text(f"DATABASES = {databases!r}\nINSTALLED_APPS = {apps!r}")
    return subprocess.run(
        [sys.executable, "-m", "django", *arguments, "--settings=project"],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.long
def test_migrate_builds_an_index_that_outlasts_the_statement_timeout(server, scratch, tmp_path):
    (tmp_path / "items/migrations").mkdir(parents=True)
    for name, text in {"models": "", "migrations/__init__": "", "migrations/0001_initial": MIGRATION}.items():
        (tmp_path / f"items/{name}.py").write_text(text)
    default = database(server, LIMITS, NAME=scratch)
    done = manage(tmp_path, {"default": default}, "migrate", apps=["items"])
    assert done.returncode == 0, done.stderr
    program = """assert sql("select indisvalid from pg_index where indexrelid = 'items_slow'::regclass")"""
    run_django(program, database(server, NAME=scratch))


def test_only_commands_get_command_settings(server, scratch):
    program = """
        from django.core.management import BaseCommand, call_command
        from django.http import HttpResponse
        from django.urls import path

        def limit(using="default"):
            return sql("show statement_timeout", using=using)

        urlpatterns.append(path("", lambda request: HttpResponse(limit())))

        class Serve(BaseCommand):
            def handle(self, **options):
                assert limit("replica") == limit() == "0"
                assert get("/").content == b"1min"

        call_command(Serve())
        assert limit("replica") == limit() == "1min"

        class Report(BaseCommand):
            def handle(self, **options):
                with connection.use_settings({"statement_timeout": "7s"}):
                    assert limit() == "7s"
                assert limit() == "0"

        connection.close()
        call_command(Report())
        assert limit() == "1min"

        # A script that holds a connection, with a lock or a transaction on it, and then runs a command.
        sql("select pg_advisory_lock(1)")
        call_command(Report())
        with transaction.atomic():
            assert limit() == "1min"
            call_command(Report())
        assert limit() == "1min" and sql("select pg_advisory_unlock(1)")

        class Look(BaseCommand):
            def handle(self, **options):
                seen.extend([limit(), worker.submit(limit).result()])

        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(1) as worker:
            seen = [worker.submit(limit).result()]
            sql("set statement_timeout = '2min'")
            call_command(Look())
        assert [*seen, limit()] == ["1min", "2min", "1min", "2min"], seen
    """
    in_commands = {"statement_timeout": 0, "default_transaction_read_only": "off"}
    pool = {"settings": {"statement_timeout": "1min"}, "command_settings": in_commands, "replicas": []}
    replica = {"ENGINE": "syncpool.django", "REPLICA_OF": "default"}
    run_django(program, database(server, pool, NAME=scratch), {"replica": replica})


def test_shell_runs_its_command(server, tmp_path):
    program = "from django.db import connection as c; print(c.cursor().execute('select 42').fetchone())"
    databases = {"default": database(server, ENGINE=STOCK)}
    done = manage(tmp_path, databases, "shell", "-v0", "-c", program, apps=["syncpool.django"])
    assert (done.stdout, done.stderr) == ("(42,)\n", "")


def test_check_reports_each_bad_alias(server, tmp_path):
    cases = {
        "argument 'maxsize'": database(server, {"maxsize": 3}),
        "['command_settings']: settings must be a dict": database(server, {"command_settings": 0}),
        "use TIME_ZONE": database(server, {"command_settings": {"timezone": "Asia/Tokyo"}}),
        "psycopg.IsolationLevel": database(server, options={"isolation_level": "serializable"}),
        "REPLICA_OF must name": {"ENGINE": "syncpool.django", "REPLICA_OF": "nothing"},
    }
    databases = {f"db{n}": entry for n, entry in enumerate(cases.values())}
    # The default alias has no engine of ours, so only INSTALLED_APPS brings the check in.
    done = manage(tmp_path, {"default": {}, **databases}, "check", "--tag=syncpool", apps=["syncpool.django"])
    errors = [line for line in done.stderr.splitlines() if "syncpool.E001" in line]
    assert done.returncode == 1
    for alias, cause, line in zip(databases, cases, errors, strict=True):
        assert f"DATABASES['{alias}']: " in line and cause in line


def test_check_needs_no_installed_app_no_address_and_no_connection(server):
    program = """
        from django.core.checks import run_checks
        [error] = run_checks(tags=["syncpool"])
        assert error.msg.startswith("DATABASES['bad']: ")
        assert connection.pool.metrics().connects == 0
    """
    others = {
        "bad": database(server, {"max_size": 0}),
        "unset": {"ENGINE": "syncpool.django", "OPTIONS": {"pool": {"failover": True}}},
        "routed": {"ENGINE": "syncpool.django", "OPTIONS": {"pool": {"replicas": []}}},
        "unpooled": database(server, False, CONN_MAX_AGE=60),
    }
    apps = ["django.contrib.contenttypes", "django.contrib.auth"]  # their models load the default engine
    run_django(program, database(server), others, INSTALLED_APPS=apps)
