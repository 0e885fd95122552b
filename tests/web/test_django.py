"""Each process stands for a worker. `max_lag` is so long that only a token keeps a read off the standby."""

import textwrap

import pytest

from syncpool.django.replicas import conninfos

from ..django.helpers import database, run_django
from ..helpers import ids

REPLICA = {"ENGINE": "syncpool.django", "REPLICA_OF": "default"}
APP = """
from django.db import models
from django.db.models.expressions import RawSQL
from django.http import JsonResponse
from django.test import Client
from django.urls import path
from tests.web.helpers import pause_once_fit
COOKIE, STALE, FRESH = "syncpool_position_default", [True, 0], [False, 1]

class Row(models.Model):
    id = models.IntegerField(primary_key=True)
    later = models.IntegerField(null=True)
    class Meta:
        app_label, db_table = "app", "t"

def look(using=None):
    on_standby = sql("select pg_is_in_recovery()", using=using or Row.objects.db)
    return [on_standby, Row.objects.using(using).count()]

def write():
    return Row.objects.create(id=1).id

def route(name, view):
    urlpatterns.append(path(name, lambda request: JsonResponse(view(), safe=False)))

route("", look), route("write", write), route("count", Row.objects.count)

class Browser(Client):
    def get(self, *args):
        try:
            return super().get(*args)
        finally:
            close_old_connections()  # the test client leaves this out
"""


def in_a_request(source):
    body = textwrap.indent(textwrap.dedent(source), "    ")
    return f"def view():{body}\nroute('view', view)\nassert Browser().get('/view').status_code == 200"


def run(pair, source, pool=(), **overrides):
    start = f"if not sys.argv[1:]: pause_once_fit(connection.router, {pair.standby.conninfo()!r})\n"
    replicas = [f"{pair.standby.host}:{pair.standby.port}"]
    pool = {"replicas": replicas, "max_lag": 600, "max_size": 1, **dict(pool)}
    return run_django(
        APP + start + textwrap.dedent(source),
        database(pair.primary, pool, **overrides),
        {"replica": REPLICA},
        DATABASE_ROUTERS=["syncpool.django.routing.ReplicaRouter"],
        INSTALLED_APPS=["syncpool.django"],
        ALLOWED_HOSTS=["*"],
        SECRET_KEY="test",
    )


@pytest.mark.long
def test_a_writer_reads_their_write_from_another_worker(paused):
    program = """
        import subprocess
        if sys.argv[1:]:
            sys.exit(print(Browser().get("/write").cookies[COOKIE].value))
        token = subprocess.check_output([*sys.orig_argv, "writer"], text=True).strip()
        browser = Browser()
        for value in [token, "junk", "", "9.1.1.1", "1" * 5000]:
            assert Browser().get("/").json() == STALE
            browser.cookies[COOKIE] = value
            response = browser.get("/")
            assert (response.json(), response.cookies) == (FRESH, {})
        browser.cookies[COOKIE] = token
        sql("select pg_wal_replay_resume()", using="replica")
        connections["replica"].close()
        until(lambda: browser.get("/").json() == [True, 1])
        assert connections["replica"].router is connection.router
        assert connection.router.metrics().fallbacks["behind_token"]
    """
    run(paused, program, {"replica_fallback": False})


@pytest.mark.long
def test_an_atomic_request_sets_a_cookie_only_if_it_wrote(paused):
    program = """
        assert not Browser().get("/count").cookies
        token = Browser().get("/write").cookies[COOKIE].value
        with connection.router.replica(after=token) as conn:
            assert conn.execute("select count(*) from t").fetchone() == (1,)
    """
    run(paused, program, ATOMIC_REQUESTS=True)


@pytest.mark.long
def test_the_cookie_works_under_asgi(paused):
    program = """
        import asyncio
        from asgiref.sync import sync_to_async
        from django.test import AsyncClient

        async def count(request):
            return JsonResponse(await Row.objects.acount(), safe=False)

        async def main():
            writer = AsyncClient()
            await writer.get("/write")
            await sync_to_async(close_old_connections)()
            return [(await client.get("/async")).json() for client in (AsyncClient(), writer)]

        urlpatterns.append(path("async", count))
        assert asyncio.run(main()) == [0, 1]
    """
    run(paused, program)


@pytest.mark.long
def test_a_request_reads_its_own_write(paused):
    program = """
        assert look() == STALE
        with transaction.atomic():
            assert look() == [False, 0]
            write()
            assert look() == FRESH
        assert look() == FRESH
        connection.close()
        assert (Row.objects.db, look()) == ("replica", FRESH)
        assert "read-only" in str(error_of(sql, "delete from t", None, "replica"))
        row = Row.objects.get()
        assert router.allow_relation(row, Row())
        row.delete()  # the pool has one connection, so the read's must go back
    """
    run(paused, in_a_request(program))
    assert ids(paused.primary) == []


def test_a_job_reads_from_the_primary_unless_it_asks_and_then_sees_its_own_write(paused):
    program = """
        assert (Row.objects.db, look("replica")) == ("default", STALE)
        write()
        connection.close()
        assert look("replica") == FRESH
    """
    run(paused, program)


@pytest.mark.long
def test_a_jobs_replica_alias_sees_what_its_block_has_committed_through_the_pool(paused):
    program = """
        with connection.use_settings({"app.tenant": 7}):
            assert look("replica") == STALE
            connection.pool.query("insert into t values (1)")
            assert look("replica") == FRESH
    """
    run(paused, program)


@pytest.mark.long
def test_the_tenant_holds_on_the_replica_alias_and_a_write_through_the_pool_is_read(paused):
    program = """
        connection.use_settings({"app.tenant": 7})
        assert (look(), sql("show app.tenant", using="replica")) == (STALE, "7")
        connection.pool.query("insert into t values (1)")
        assert (look(), sql("show app.tenant", using="replica")) == (FRESH, "7")
    """
    run(paused, in_a_request(program))


@pytest.mark.parametrize("debug", [False, True])
def test_the_replica_alias_shows_a_copy_and_keeps_an_open_cursor(paused, debug):
    program = f"""
        connection.force_debug_cursor = {debug}
        with connections["replica"].chunked_cursor() as rows:
            rows.execute("select 7")
            with connection.cursor() as cursor, cursor.copy("copy t (id) from stdin") as copy:
                copy.write_row([1])
            connection.close()
            assert look() == FRESH
            assert rows.fetchall() == [(7,)]
        assert look("replica") == FRESH
    """
    run(paused, in_a_request(program), {"max_size": 2})


@pytest.mark.long
def test_a_busy_replica_alias_waits_for_a_later_write_or_raises(paused):
    program = f"""
        import psycopg, pytest, django.db
        with connections["replica"].cursor() as held:
            assert look("replica") == STALE
            write()
            with pytest.raises(django.db.OperationalError, match="lacks a write"):
                look("replica")
            with pytest.raises(django.db.OperationalError, match="lacks a write"):
                held.execute("select count(*) from t")
            with psycopg.connect({paused.standby.conninfo()!r}) as standby:
                standby.execute("select pg_wal_replay_resume()")
                until(lambda: standby.execute("select count(*) from t").fetchone() == (1,))
            assert look("replica") == [True, 1]
    """
    run(paused, in_a_request(program), {"leak_threshold": None})


@pytest.mark.long
def test_the_replica_alias_keeps_what_a_stored_function_has_set_through_a_write(paused):
    paused.standby.sql("select pg_wal_replay_resume()")
    paused.primary.sql(
        "create or replace function pick(text) returns text return set_config('app.tenant', $1, false)"
    )
    paused.catch_up()
    program = """
        sql("select pick('7'), pg_wal_replay_resume()", using="replica")
        write()
        assert (look("replica"), sql("show app.tenant", using="replica")) == ([True, 1], "7")
    """
    run(paused, in_a_request(program))


@pytest.mark.long
def test_the_replica_alias_never_migrates(paused):
    program = """
        from django.core.management import call_command
        assert router.allow_migrate("default", "app") and not router.allow_migrate("replica", "app")
        assert "can't be migrated" in str(error_of(lambda: call_command("migrate", database="replica")))
    """
    run(paused, program)


@pytest.mark.long
def test_the_test_runner_keeps_the_replica_alias_off_the_real_database(paused):
    program = """
        from django.test.utils import setup_databases, teardown_databases
        assert sql("select current_database()", using="replica") == "postgres"
        real = connection.router
        made = setup_databases(0, False, serialized_aliases=())
        assert real.pool.closed and Row.objects.db == "default"
        where = sql("select current_database() || pg_is_in_recovery()", using="replica")
        assert where == "test_postgresfalse"
        teardown_databases(made, 0)
    """
    run(paused, program, {"replica_fallback": False, "max_size": 2})
    program = """
        from django.test.utils import setup_databases
        setup_databases(0, False, aliases={"replica"})
        assert "has no test database" in str(error_of(sql, "select 1", None, "replica"))
    """
    run(paused, program)


@pytest.mark.long
def test_settings_that_cannot_work_are_refused_with_the_cause(server):
    cases = {
        "must name an alias that has": REPLICA,
        "needs 'replicas'": database(server, {"max_lag": 1}),
        "replica 1 must be": database(server, {"replicas": ["postgresql://app:sesame@db/shop"]}),
        "must be a list": database(server, {"replicas": None}),
        "max_lag must be": database(server, {"replicas": [], "max_lag": "soon"}),
        "True or False": database(server, {"replicas": [], "replica_fallback": "maybe"}),
    }
    others = {f"db{n}": entry for n, entry in enumerate(cases.values())}
    program = f"for alias in {list(others)}: print(error_of(sql, 'select 1', None, alias))"
    printed = run_django(program, database(server), others)
    for alias, cause, line in zip(others, cases, printed.splitlines(), strict=True):
        assert line.startswith(f"DATABASES['{alias}']: ") and cause in line
    assert "sesame" not in printed


def test_replicas_as_people_write_them():
    assert conninfos("a, b:5433 [::1]:7", 6432) == ["host=a port=6432", "host=b port=5433", "host=::1 port=7"]
    assert conninfos(["", " a "], "") == ["host=a"]


@pytest.mark.long
def test_a_locks_holder_reads_what_the_last_one_wrote(paused):
    program = """
        def holding(work):
            with connection.pool.lock("job"):
                return work()

        route("first", lambda: holding(write))
        route("second", lambda: holding(look))
        route("both", lambda: [Row.objects.update(later=1), holding(int)])
        Browser().get("/first")
        assert (Browser().get("/").json(), Browser().get("/second").json()) == (STALE, FRESH)
        assert COOKIE in Browser().get("/both").cookies and not Browser().get("/second").cookies
    """
    run(paused, program)


@pytest.mark.long
@pytest.mark.parametrize("has_called", [False, True])
def test_a_worker_leaves_a_replica_that_falls_behind_unless_a_function_may_have_left_state(
    paused, has_called
):
    program = f"""
        import logging
        from syncpool._runtime.clock import Clock
        logging.disable(logging.WARNING)  # the router reports the lag
        assert look("replica") == STALE
        if {has_called}:
            sql("select information_schema._pg_truetypid(null, null)", using="replica")
        in_thread(write)()
        until(lambda: connection.router.metrics().replicas[0].lag)
        Clock.now = lambda now=Clock.now: now() + 700
        assert look("replica") == (STALE if {has_called} else FRESH)
    """
    run(paused, program)
