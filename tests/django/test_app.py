"""With the app installed, a project keeps its ENGINE and its settings, and gets the pool."""

import pytest

from .helpers import STOCK, database, run_app, run_django
from .test_commands import manage


def test_each_postgresql_alias_is_pooled_unless_it_says_not(server):
    program = f"""
        import psycopg, syncpool
        for alias in ("default", "true", "options", "old name"):
            wrapper = connections[alias]
            for _ in range(3):
                sql("select 1", using=alias)
                wrapper.close()
            assert isinstance(wrapper.pool, syncpool.ConnectionPool) and wrapper.Database is psycopg
            assert wrapper.pool.metrics().checkouts == 3
        assert connection.settings_dict["ENGINE"] == {STOCK!r}
        assert connections["options"].pool.max_size == 3
        assert type(connections["off"]).__module__ == "{STOCK}.base" and connections["off"].pool is None
        assert sql("select 1", using="off") == sql("select 1", using="sqlite") == 1
        connections.close_all()
    """
    of_psycopg_pool = {"min_size": 2, "max_size": 3, "max_waiting": 9, "num_workers": 2, "max_idle": 600}
    others = {
        "true": database(server, True, CONN_HEALTH_CHECKS=True),
        "options": database(server, of_psycopg_pool),
        "old name": database(server, ENGINE=f"{STOCK}_psycopg2"),
        "off": database(server, False),
        "sqlite": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
    }
    run_app(program, database(server), others)


EARLY = """
import threading
from django.db import connection, connections
ours, made, installed, seen = connections["default"], threading.Event(), threading.Event(), []
ours.ensure_connection()

def work():
    wrapper = connections["default"]
    made.set()
    installed.wait()
    with wrapper.use_settings({"app.tenant": 7}), wrapper.cursor() as cursor:
        seen.append(cursor.execute("show app.tenant").fetchone())

thread = threading.Thread(target=work, daemon=True)
thread.start()
made.wait()
"""


def test_wrappers_that_an_earlier_app_has_made_are_pooled(server, tmp_path):
    (tmp_path / "early.py").write_text(EARLY)
    program = """
        import early
        early.installed.set()
        early.thread.join()
        assert early.seen == [("7",)]
        assert "older than the pool" in str(error_of(connection.use_settings, {"app.tenant": 7}))
        close_old_connections()
        sql("select 1")
        assert connections["default"] is early.ours and connection.pool.metrics().checkouts == 2
    """
    run_app(program, database(server, CONN_MAX_AGE=None), apps=["early"], path=tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("run", [run_app, run_django])
@pytest.mark.parametrize("age", [600, None])
def test_conn_max_age_keeps_no_connection_out_of_the_pool(server, run, age):
    program = """
        from django.http import HttpResponse
        from django.urls import path
        urlpatterns.append(path("", lambda request: HttpResponse(str(sql("select pg_backend_pid()")))))
        first = get("/").content
        assert in_thread(get, "/")().content == first
        sql("select 1")
        close_old_connections()
        assert connection.pool.metrics().in_use == 0
    """
    run(program, database(server, {"max_size": 1}, CONN_MAX_AGE=age))


@pytest.mark.long
def test_conn_max_age_limits_the_age_of_connections(server):
    program = """
        def backend():
            try:
                return sql("select pg_backend_pid()")
            finally:
                connection.close()

        first = backend()
        until(lambda: backend() != first)
    """
    run_app(program, database(server, {"max_size": 1}, CONN_MAX_AGE=1))


def test_a_receiver_for_the_engines_own_class_runs_for_each_loan(server):
    program = """
        from django.db.backends.postgresql.base import DatabaseWrapper
        from django.db.backends.signals import connection_created
        connection_created.connect(lambda **_: sql("set work_mem = '77MB'"), DatabaseWrapper, weak=False)
        for _ in range(2):
            assert sql("show work_mem") == "77MB"
            connection.close()
        assert connection.pool.metrics().checkouts == 2
    """
    run_app(program, database(server))


def test_a_connection_from_get_new_connection_can_be_rolled_back(server, table):
    program = """
        conn = connection.get_new_connection(connection.get_connection_params())
        conn.execute("insert into t values (1)")
        conn.rollback()
        conn.close()
        assert sql("select count(*) from t") == 0 and connection.pool.metrics().checkouts == 2
    """
    run_app(program, database(server, CONN_MAX_AGE=60))


def test_autocommit_cannot_be_switched_inside_a_transaction(server, table):
    program = """
        transaction.set_autocommit(False)
        sql("insert into t values (1)")
        assert isinstance(error_of(transaction.set_autocommit, True), ProgrammingError)
        transaction.rollback()
        transaction.set_autocommit(True)
        assert sql("select count(*) from t") == 0
    """
    run_app(program, database(server))


def test_replicas_work_as_a_plain_alias_and_through_the_router(pair):
    primary, standby = pair.servers
    program = """
        assert sql("select pg_is_in_recovery()", using="plain")
        assert connections["plain"].pool.metrics().in_use == 1
        connection.router.open(wait=True)
        until(lambda: (sql("select pg_is_in_recovery()", using="replica"), connections.close_all())[0])
        assert not sql("select pg_is_in_recovery()")
    """
    default = database(primary, {"replicas": [f"{standby.host}:{standby.port}"]})
    run_app(
        program, default, {"plain": database(standby), "replica": {"ENGINE": STOCK, "REPLICA_OF": "default"}}
    )


@pytest.mark.parametrize("pool", [None, {"replicas": []}], ids=["pool", "router"])
def test_close_pool_lets_another_threads_transaction_commit(server, table, pool):
    program = """
        began, closed = threading.Event(), threading.Event()

        def write():
            with transaction.atomic():
                sql("insert into t values (1)")
                began.set()
                closed.wait()
                sql("insert into t values (2)")
            connection.close()

        old, written = connection.pool, in_thread(write)
        began.wait()
        sql("select 1")
        connection.close()
        connection.close_pool()
        assert old.closed and old.metrics().idle == 0
        closed.set()
        written()
        assert sql("select count(*) from t") == 2
        assert old.metrics().idle == old.metrics().in_use == 0
    """
    run_app(program, database(server, pool))


def test_close_pool_sends_a_waiting_thread_to_the_next_pool(server):
    program = """
        old = connection.pool
        sql("select 1")
        waiter = in_thread(sql, "select 2")
        until(lambda: old.metrics().waiting)
        connection.close_pool()
        assert waiter() == 2 and sql("select 3") == 3
    """
    run_app(program, database(server, {"max_size": 1, "timeout": 60}))


TESTS = """
from django.db import connection
from django.test import TestCase

class First(TestCase):
    def test_is_pooled_on_a_clone(self):
        with connection.cursor() as cursor:
            cursor.execute("select current_database()")
            self.assertRegex(cursor.fetchone()[0], "^test_postgres_[12]$")
        self.assertEqual(connection.pool.metrics().in_use, 1)

class Second(First):
    pass
"""


@pytest.mark.long
def test_the_test_runner_works_in_parallel(server, tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    databases = {"default": database(server, ENGINE=STOCK, CONN_MAX_AGE=600)}
    done = manage(tmp_path, databases, "test", "--parallel=2", "--noinput", apps=["syncpool.django"])
    assert done.returncode == 0 and "Ran 2 tests" in done.stderr, done.stderr
    assert not server.sql("select 1 from pg_database where datname like 'test_postgres%'")
