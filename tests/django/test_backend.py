"""What Django does with a connection, it does with a borrowed one."""

import pytest

from tests.testbed import Pair

from ..helpers import ids
from .helpers import database, run_django


@pytest.mark.parametrize("pool", [None, {"failover": True}], ids=["defaults", "failover"])
def test_requests_are_atomic_and_pass_nothing_on(server, table, pool):
    program = """
        from django.http import HttpResponse
        from django.urls import path
        committed, sessions = [], set()

        def view(request, number):
            sessions.add(sql("select pg_backend_pid()"))
            assert sql("show work_mem") != "77MB"
            sql("set work_mem = '77MB'")
            sql("insert into t values (%s, %s)", [number, number % 10])
            transaction.on_commit(lambda: committed.append(number))
            return HttpResponse(str(1 / (number - 2)))

        urlpatterns.append(path("<int:number>", view))
        connection.pool.wait()
        # 2 fails in the view, and 11 at the commit.
        assert [get(f"/{n}").status_code for n in (1, 2, 11, 3)] == [200, 500, 500, 200]
        assert committed == [1, 3]
        metrics = connection.pool.metrics()
        assert (len(sessions), metrics.checkouts, metrics.in_use) == (1, 4, 0)
        print(type(connection.pool).__name__)
    """
    made = run_django(program, database(server, pool, ATOMIC_REQUESTS=True))
    assert made == ("FailoverPool\n" if pool else "ConnectionPool\n")
    assert ids(server) == [1, 3]


def test_each_alias_keeps_its_own_zone_role_and_isolation(server, role):
    program = """
        from datetime import datetime, timezone
        state = '''select concat_ws(' ', current_user, current_setting('timezone'),
                                    current_setting('transaction_isolation'))'''
        for _ in range(2):
            for alias, expected in [
                ("default", "postgres UTC read committed"), ("other", "visitor Asia/Tokyo serializable")
            ]:
                with transaction.atomic(alias):
                    assert sql(state, using=alias) == expected
                moment = sql("select timestamptz '2030-01-01 00:00Z'", using=alias)
                assert moment == datetime(2030, 1, 1, tzinfo=timezone.utc)
                sql("set timezone = 'America/Lima'; reset role", using=alias)
            connections.close_all()
        assert [(c.pool.name, c.pool.metrics().connects) for c in connections.all()] == [
            ("default", 1), ("other", 1)
        ]
    """
    one = {"max_size": 1}
    other = database(server, one, {"assume_role": role, "isolation_level": 4}, TIME_ZONE="Asia/Tokyo")
    run_django(program, database(server, one), {"other": other})


def test_changed_settings_get_a_new_pool_and_cut_no_loan(server):
    program = """
        from django.test import override_settings
        held = connection.copy()
        held.connect()
        with override_settings(TIME_ZONE="Asia/Tokyo"):
            assert sql("show timezone") == "Asia/Tokyo"
        assert sql("show timezone") == "Europe/Oslo"
        connection.close()
        connection.settings_dict["NAME"] = "template1"
        assert sql("select current_database()") == "template1"
        assert held.is_usable()
    """
    run_django(program, database(server), USE_TZ=False, TIME_ZONE="Europe/Oslo")


def test_iterator_and_contrib_postgres(server):
    server.sql("create extension if not exists hstore")
    program = """
        from django.contrib.postgres.fields import HStoreField
        from django.db import models

        class Thing(models.Model):
            id = models.AutoField(primary_key=True)
            tags = HStoreField()
            class Meta:
                app_label = "things"

        with connection.schema_editor() as editor:
            editor.create_model(Thing)
        Thing.objects.bulk_create(Thing(tags={"n": str(n)}) for n in range(5))
        connection.close()
        things = Thing.objects.order_by("id").iterator(chunk_size=2)
        assert next(things).tags == {"n": "0"}
        assert sql("select count(*) from pg_cursors") == 1
        connection.close()
        assert sql("select count(*) from pg_cursors") == 0
        things.close()
        assert len(list(Thing.objects.iterator(chunk_size=2))) == 5
        sql("drop table things_thing; drop extension hstore")
    """
    run_django(program, database(server, {"max_size": 1}), INSTALLED_APPS=["django.contrib.postgres"])


@pytest.mark.long
def test_errors_arrive_as_djangos(server, table):
    program = """
        import syncpool
        connection.pool.wait()

        @transaction.atomic
        def swallow_an_error():
            sql("insert into t values (1)")
            transaction.on_commit(lambda: print("committed"))
            error_of(sql, "select 1 / 0")

        assert isinstance(error_of(swallow_an_error), InternalError)
        with connection.schema_editor() as editor:
            editor.execute("insert into t values (2)")
            error_of(editor.execute, "select 1 / 0")
        error = error_of(connection.copy().ensure_connection)
        assert isinstance(error, OperationalError) and isinstance(error.__cause__, syncpool.PoolTimeout)
    """
    assert run_django(program, database(server, {"max_size": 1, "timeout": 0.5})) == ""
    assert ids(server) == []


def test_only_a_request_is_reported_as_a_leak(server):
    program = """
        import logging
        from django.http import HttpResponse
        from django.urls import path
        logging.getLogger("syncpool").addHandler(logging.NullHandler())
        leaks = []
        connection.pool.add_listener(lambda event: event.kind == "leak" and leaks.append(event.label))

        def view(request):
            sql("select 1")
            until(lambda: leaks)
            return HttpResponse()

        urlpatterns.extend([path("slow", view), path("quick", lambda request: HttpResponse())])
        get("/quick")
        sql("select 1")  # unused for longer than the request's connection will be
        assert in_thread(get, "/slow")().status_code == 200
        assert leaks == ["GET /slow"]
    """
    run_django(program, database(server, {"leak_threshold": 0.2}))


def test_asgi_requests_borrow_under_their_label_and_return(server):
    program = """
        import asyncio
        from django.http import HttpResponse
        from django.test import AsyncClient
        from django.urls import path
        from asgiref.sync import ThreadSensitiveContext
        labels = []
        connection.pool.add_listener(lambda event: event.kind == "return" and labels.append(event.label))
        urlpatterns.append(path("one", lambda request: HttpResponse(str(sql("select 1")))))

        async def ask():
            async with ThreadSensitiveContext():  # a thread for each request, as Django's handler has
                return (await AsyncClient().get("/one")).content

        assert [asyncio.run(ask()) for _ in range(3)] == [b"1"] * 3
        until(lambda: labels == ["GET /one"] * 3)
    """
    run_django(program, database(server, {"max_size": 1}), ALLOWED_HOSTS=["testserver"])


def test_a_thread_that_ends_returns_its_connection(server, table):
    program = """
        gc.disable()

        def work():
            transaction.set_autocommit(False)
            sql("insert into t values (1)")

        for _ in range(3):
            in_thread(work)()
        assert connection.pool.metrics().connects == 1

        shared = connections["default"]
        shared.inc_thread_sharing()
        in_thread(shared.ensure_connection)()
        assert shared.is_usable()
    """
    run_django(program, database(server, {"max_size": 1}))
    assert ids(server) == []


def test_a_forked_child_borrows_afresh_but_not_inside_its_parents_transaction(server):
    program = """
        import multiprocessing, warnings
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        parent = sql("select pg_backend_pid()")

        def in_child(function):
            child = multiprocessing.get_context("fork").Process(target=function)
            child.start()
            child.join()
            assert child.exitcode == 0
            assert sql("select pg_backend_pid()") == parent

        def borrows():
            with transaction.atomic():
                assert sql("select pg_backend_pid()") != parent
            connection.close()

        def is_refused():
            assert "forked" in str(error_of(sql, "select 1"))

        in_child(borrows)
        in_child(connections.close_all)
        in_child(connection.close_pool)
        with transaction.atomic():
            sql("select 1")
            in_child(is_refused)
    """
    run_django(program, database(server))


def test_threads_that_start_together_share_one_pool(server):
    program = """
        from django.db.backends.postgresql import psycopg_any
        from syncpool.django import config
        together, make_pool = threading.Barrier(4), config.make_pool
        register = psycopg_any.register_tzloader  # so that each thread makes Django's adapters for itself
        psycopg_any.register_tzloader = lambda *arguments: (together.wait(), register(*arguments))[1]
        config.make_pool = lambda *arguments: (together.wait(), make_pool(*arguments))[1]
        results = [in_thread(lambda: connection.pool) for _ in range(4)]
        assert {result() for result in results} == {connection.pool}
    """
    run_django(program, database(server))


def test_a_subclass_can_rotate_the_password(server, role):
    program = """
        from syncpool.django.base import DatabaseWrapper
        password = "sesame"

        class Rotating(DatabaseWrapper):
            def get_connection_params(self):
                return {**super().get_connection_params(), "password": password}

        connections["default"] = Rotating(connection.settings_dict)
        pool = connection.pool
        sql("alter role visitor password 'barley'")
        password = "barley"
        connection.close()
        pool.drain()
        assert sql("select 1") == 1 and connection.pool is pool
    """
    run_django(program, database(server, USER=role, PASSWORD=""))


def test_failover_follows_the_primary():
    with Pair() as pair:
        old, new = pair.servers
        program = f"""
            import logging
            logging.getLogger("syncpool").addHandler(logging.NullHandler())

            def port():
                try:
                    return sql("select inet_server_port()")
                finally:
                    close_old_connections()

            assert port() == {old.port}
            with connection._nodb_cursor() as cursor:
                cursor.execute("create database made_on_the_primary")
            sql("select pg_promote()", using="standby")
            until(lambda: port() == {new.port})
            assert connection.pool.metrics().failovers == 1
        """
        pool = {"failover": True, "check_interval": 0.1}
        both = database(old, pool, HOST=f"{new.host},{old.host}", PORT=f"{new.port},{old.port}")
        run_django(program, both, {"standby": database(new, False)})


def test_options_may_be_text(server):
    program = """
        pool = connection.pool
        assert (type(pool).__name__, pool.max_size, pool.timeout) == ("FailoverPool", 10, 30)
        assert sql("show work_mem") == "7MB"
        assert type(connections["plain"].pool).__name__ == "ConnectionPool"
        assert sql("select current_user", None, "shared") == "visitor"
    """
    pool = {"max_size": "10", "timeout": "30s", "max_idle": "", "failover": "true"}
    others = {
        "plain": database(server, {"failover": "false"}),
        "shared": database(server, {"pooler": " Transaction"}, {"assume_role": "visitor"}),
    }
    run_django(program, database(server, pool | {"settings": '{"work_mem": "7MB"}'}), others)


def test_settings_that_cannot_work_are_refused_with_the_cause(server):
    cases = {
        "must be a dict, True or False": database(server, "yes"),
        "argument 'maxsize'": database(server, {"maxsize": 3}),
        "max_size must be an int": database(server, {"max_size": "three"}),
        "must be True or False, not 'maybe'": database(server, {"failover": "maybe"}),
        "needs 'failover'": database(server, {"grace": 1}),
        "can't have 'conninfo'": database(server, {"conninfo": server.conninfo()}),
        "['settings'] must be a dict": database(server, {"settings": "x=1"}),
        "use TIME_ZONE": database(server, {"settings": {"TimeZone": "Asia/Tokyo"}}),
        "kwargs has 'ssl_mode'": database(server, options={"ssl_mode": "require"}),
    }
    program = """
        for alias in list(connections)[1:]:
            error = error_of(connections[alias].ensure_connection)
            assert isinstance(error, ImproperlyConfigured), repr(error)
            print(error)
        assert connection.pool is None and sql("select 1") == 1
        connection.close()
    """
    others = {f"db{n}": entry for n, entry in enumerate(cases.values())}
    printed = run_django(program, database(server, False, CONN_MAX_AGE=60), others)
    for alias, cause, line in zip(others, cases, printed.splitlines(), strict=True):
        assert line.startswith(f"DATABASES['{alias}']: ") and cause in line
    assert server.password not in printed


@pytest.mark.parametrize("pool", [None, False, {"replicas": []}], ids=["pool", "no pool", "router"])
def test_a_conninfo_in_one_setting_is_refused_without_its_password(server, pool):
    program = """
        import psycopg, socket, traceback
        psycopg.connect = psycopg.Connection.connect = socket.getaddrinfo = None  # nothing may get that far
        entry = connection.settings_dict
        url = "postgresql://app:hunter2@db.test/shop"
        for key in ("NAME", "USER", "HOST", "PORT"):
            for text in (url, url + "x" * 60, "host=db.test;password=hunter2"):
                entry[key], right = text, entry[key]
                errors = [error_of(sql, "select 1"), error_of(connection.creation.create_test_db, 0)]
                entry[key] = right
                for error in errors:
                    assert isinstance(error, ImproperlyConfigured) and f": {key} h" in str(error), error
                    assert "hunter2" not in "".join(traceback.format_exception(error))
    """
    run_django(program, database(server, pool))


@pytest.mark.long
def test_atomic_block_with_one_query_takes_two_round_trips(server, relay):
    program = """
        for query in ("select 'warm'", "select 'first'"):
            with transaction.atomic():
                sql(query)
    """
    relay.recording = True
    run_django(program, database(server, PORT=relay.port))
    # From the first block's COMMIT on: one Sync (S) after BEGIN and the query, and one simple message (Q).
    sent = bytes(relay.sent).partition(b"'warm'")[2].partition(b"COMMIT\0")[2].partition(b"COMMIT\0")[0]
    assert sent.index(b"BEGIN") < sent.index(b"'first'") < sent.index(b"S\0\0\0\4")
    assert sent[:1] == b"P" and sent.count(b"S\0\0\0\4") == 1
