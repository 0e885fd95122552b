"""Each hook that an engine overrides is honoured, or refused by name."""

import textwrap

import pytest

from .helpers import database, run_app, run_django

ENGINE = """
import psycopg, types
from {parent}.base import DatabaseWrapper as Parent
local = threading.local()

class DatabaseWrapper(Parent):
{body}

sys.modules["own.base"] = sys.modules["__main__"]

def once(query, using="default", **chosen):
    vars(local).update(chosen)
    try:
        return sql(query, using=using)
    finally:
        connections[using].close()
"""


@pytest.fixture(params=["app", "engine"])
def run(request):
    """Run a program on an engine that extends Django's, with the app, or that extends ours."""
    parent = "django.db.backends.postgresql" if request.param == "app" else "syncpool.django"
    runner = run_app if request.param == "app" else run_django

    def run(body, program, default, others=()):
        engine = ENGINE.format(parent=parent, body=textwrap.indent(textwrap.dedent(body), "    "))
        return runner(engine + textwrap.dedent(program), default | {"ENGINE": "own"}, others)

    return run


CHOOSING = """
    def get_connection_params(self):
        return super().get_connection_params() | local.params
"""
CHOOSING_LATE = """
    def get_new_connection(self, params):
        return super().get_new_connection(params | local.params)
"""
either_hook = pytest.mark.parametrize(
    "body", [CHOOSING, CHOOSING_LATE], ids=["get_connection_params", "get_new_connection"]
)


@either_hook
def test_each_thread_reaches_the_database_and_the_user_that_it_chose(server, role, run, body):
    program = """
        who = "select current_database() || ' ' || session_user"

        def work(params):
            seen = {once(who, params=params) for _ in range(10)}
            assert connection.pool.query(who) == [(*seen,)]
            return seen.pop(), connection.pool.metrics().connects

        choices = {}, {"dbname": "template1"}, {"user": "visitor", "password": "sesame"}
        results = [in_thread(work, params) for params in choices]
        assert [result() for result in results] == [
            ("postgres postgres", 1), ("template1 postgres", 1), ("postgres visitor", 1)
        ]
    """
    run(body, program, database(server, {"max_size": 1}))


@either_hook
def test_a_replica_alias_reads_as_the_user_that_the_primarys_engine_chose(server, role, run, body):
    program = """
        assert once("select session_user", "replica", params={}) == "postgres"
        login = {"user": "visitor", "password": "sesame"}
        assert once("select session_user", "replica", params=login) == "visitor"
    """
    replica = {"ENGINE": "syncpool.django", "REPLICA_OF": "default"}
    run(body, program, database(server, {"replicas": []}), {"replica": replica})


@either_hook
def test_an_idle_connection_lets_no_wrong_password_in(server, role, run, body):
    program = """
        import logging
        logging.getLogger("syncpool").addHandler(logging.NullHandler())
        for user, password in ("visitor", "sesame"), ("postgres", connection.settings_dict["PASSWORD"]):
            for _ in range(2):
                local.params = {"user": user, "password": "wrong"}
                error = error_of(once, "select 1")
                assert isinstance(error, OperationalError) and "password authentication failed" in str(error)
                assert once("select session_user", params={"user": user, "password": password}) == user
    """
    run(body, program, database(server))


@either_hook
def test_a_rotating_password_keeps_its_pool_and_reaches_the_pools_own_connects(server, role, run, body):
    program = """
        local = types.SimpleNamespace()  # the same for all threads
        first, pool = once("select pg_backend_pid()", params={"password": "sesame"}), connection.pool
        for old, new in ("sesame", "barley"), ("barley", "millet"):
            once(f"alter role visitor password '{new}'", params={"password": old})
            assert once("select pg_backend_pid()", params={"password": new}) == first
        once("alter role visitor password 'rye'")
        local.params = {"password": "rye"}
        pool.drain()
        assert pool.query("select pg_backend_pid()") != [(first,)] and connection.pool is pool
    """
    run(body, program, database(server, {"max_size": 1}, USER=role, PASSWORD=""))


def test_a_timeout_names_the_applications_line_and_not_the_engines(server, run):
    program = """
        def report():
            local.params = {}
            connection.cursor().close()

        report()
        assert " in report" in str(error_of(connection.pool.getconn, 0))
    """
    run(CHOOSING_LATE, program, database(server, {"max_size": 1}))


def test_pools_are_bounded_and_unused_ones_are_closed(server, run):
    program = """
        import logging
        from syncpool.django import pools
        warned, made = [], []
        logging.getLogger("syncpool").addFilter(lambda record: warned.append(record.getMessage()))
        for n in range(20):
            assert once("show application_name", params={"application_name": f"job {n}"}) == f"job {n}"
            made.append(connection.pool)
        assert [pool.closed for pool in made] == [True] * 4 + [False] * 16
        assert len([text for text in warned if "differ in application_name" in text]) == 1
        pools.MAX_UNUSED = 0
        until(lambda: once("select count(*) from pg_stat_activity where application_name ~ '^job'") == 1)
    """
    run(CHOOSING, program, database(server, {"min_size": 1}))


def test_cursor_classes_share_a_pool_only_if_they_are_alike(server, run):
    body = """
        def get_connection_params(self):
            params, tag = super().get_connection_params(), local.tag

            class Tagging(params["cursor_factory"]):
                def execute(self, query, *args):
                    return super().execute(f"{query} -- {tag}", *args)

            return params | {"cursor_factory": Tagging}
    """
    program = """
        for tag in "abab":
            assert once("select current_query()", tag=tag).endswith(f"-- {tag}")
        assert connection.pool.metrics().checkouts == 2
    """
    run(body, program, database(server))


@pytest.mark.parametrize(
    "hook", ["_configure_connection", "_configure_role", "_configure_timezone", "init_connection_state"]
)
def test_a_hook_that_sets_up_the_session_runs_for_each_loan_on_its_thread(server, role, run, hook):
    body = f"""
        def {hook}(self, *connection):
            super().{hook}(*connection)
            self.connection.execute(f"set app.tenant = {{local.tenant}}")
    """
    program = """
        state = '''select concat_ws(' ', current_setting('app.tenant'), current_user,
                                    current_setting('timezone'))'''
        assert isinstance(error_of(sql, state), AttributeError) and connection.connection is None
        for tenant in (1, 2):
            assert in_thread(lambda: once(state, tenant=tenant))() == f"{tenant} visitor Asia/Tokyo"
        assert connection.pool.metrics().connects == 1
    """
    run(body, program, database(server, {"max_size": 1}, {"assume_role": role}, TIME_ZONE="Asia/Tokyo"))


@pytest.mark.long
def test_an_engine_can_leave_the_zone_and_the_role_alone(server, role, run):
    body = """
        def _configure_connection(self, connection):
            return False
    """
    program = """
        assert sql("select current_user") == "postgres" and sql("show timezone") != "Asia/Tokyo"
        assert "_configure_" in str(error_of(connection.use_settings, {"role": "visitor"}))
    """
    run(body, program, database(server, None, {"assume_role": role}, TIME_ZONE="Asia/Tokyo"))


@pytest.mark.long
def test_an_engine_may_name_djangos_class_and_have_options_of_its_own(server, run):
    body = """
        Database = psycopg

        def get_new_connection(self, params):
            from django.db.backends.postgresql import base
            params["application_name"] = params.pop("region")
            return base.DatabaseWrapper.get_new_connection(self, params)
    """
    program = """
        from django.core.checks import run_checks
        assert run_checks(tags=["syncpool"]) == []
        assert once("show application_name") == "north" and connection.pool.metrics().checkouts == 1
    """
    run(body, program, database(server, None, {"region": "north"}))


def test_an_engines_creation_and_schema_editor_combine_with_ours(server, table, run):
    body = """
        from django.db.backends.postgresql.base import DatabaseCreation, DatabaseSchemaEditor

        class SchemaEditorClass(DatabaseSchemaEditor):
            sql_delete_table = "select 'own'"

        class Creation(DatabaseCreation):
            def _get_test_db_name(self):
                return "own_name"

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.creation = self.Creation(self)
    """
    program = """
        with connection.schema_editor() as editor:
            assert editor.sql_delete_table == "select 'own'"
            error_of(editor.execute, "select 1 / 0")  # the block still ends quietly
        import logging
        logging.getLogger("syncpool").addHandler(logging.NullHandler())
        real = connection.pool
        connection.creation.create_test_db(verbosity=0, autoclobber=True)
        assert sql("select current_database()") == "own_name" and real.closed
        held = in_thread(connection.pool.getconn)()  # Django's class alone couldn't drop the database
        connection.creation.destroy_test_db("postgres", verbosity=0)
    """
    run(body, program, database(server))


@pytest.mark.parametrize(
    "name, body, is_checked",
    [
        ("`Database`", "Database = types.ModuleType('psycopg2'); vars(Database).update(vars(psycopg))", True),
        ("`pool`", "pool = None", True),
        (
            "get_new_connection()",
            "def get_new_connection(self, params): return psycopg.connect(**params)",
            False,
        ),
    ],
    ids=["Database", "pool", "get_new_connection"],
)
def test_an_engine_that_would_bypass_the_pool_is_refused_by_name(server, run, name, body, is_checked):
    program = f"""
        from django.core.checks import run_checks
        for _ in range(2):
            error = error_of(sql, "select 1")
            assert isinstance(error, ImproperlyConfigured) and {name!r} in str(error), error
        assert [each.msg for each in run_checks(tags=["syncpool"])] == [str(error)] * {is_checked}
        assert once("select 1", "off") == 1
    """
    run(body, program, database(server), {"off": database(server, False, ENGINE="own")})


def test_async_code_gets_the_pool_of_the_database_that_the_engine_chose(server, run):
    program = """
        import asyncio
        local.params = {"dbname": "template1"}

        async def look():
            return connection.pool

        assert asyncio.run(look()).query("select current_database()") == [("template1",)]
    """
    run(CHOOSING_LATE, program, database(server))


def test_an_engine_may_rewrite_its_settings_when_it_is_made(server, run):
    body = """
        def __init__(self, entry, alias):
            super().__init__(entry | {"NAME": "template" + entry["NAME"]}, alias)
    """
    program = """
        for _ in range(2):
            assert in_thread(once, "select current_database()")() == "template1"
        assert connection.pool.metrics().checkouts == 2
    """
    run(body, program, database(server, NAME="1"))


def test_hooks_see_the_pool_and_may_name_djangos_class(server, run):
    body = """
        from django.db.backends.postgresql.base import DatabaseWrapper as Stock

        def init_connection_state(self):
            self.Stock.init_connection_state(self)

        def _configure_role(self, connection):
            connection.execute(f"set app.pool = '{self.pool.name}'")

        def _close(self):
            self.Stock._close(self)
    """
    program = """
        assert once("show app.pool") == "default" and connection.pool.metrics().in_use == 0
    """
    run(body, program, database(server))
