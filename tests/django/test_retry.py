"""connection.run() tries again where pool.run() would, and drops nothing that its caller counts on."""

import textwrap

import pytest

from tests.testbed import PgBouncer

from .helpers import database, run_app

TOOLS = """
import contextlib, psycopg, syncpool
from django.db.transaction import TransactionManagementError
from django.http import HttpResponse
from django.urls import path

def admin(query):
    with psycopg.connect({conninfo!r}, autocommit=True) as conn:
        cursor = conn.execute(query)
        return [row[0] for row in cursor] if cursor.description else None

def taken():
    return sorted(admin("delete from t returning id"))

def conflict():
    sql("do $$ begin raise exception using errcode = '40001'; end $$")

def kill():
    admin(f"select pg_terminate_backend({{sql('select pg_backend_pid()')}}, 30000)")

def lose():
    kill()
    sql("select 1")

class Job:
    def __init__(self, trouble, times=1):
        self.trouble, self.times, self.calls, self.hooks = trouble, times, 0, []

    def __call__(self):
        self.calls = number = self.calls + 1
        sql("insert into t values (%s)", [number])
        transaction.on_commit(lambda: self.hooks.append(number))
        if number <= self.times:
            self.trouble()
        return number

def serve(view):
    errors = []
    def respond(request):
        try:
            view()
        except Exception as error:
            errors.append(error)
        return HttpResponse()
    respond.__dict__.update(view.__dict__)
    urlpatterns[:] = [path("pay", respond)]
    django.urls.clear_url_caches()
    assert get("/pay").status_code == 200
    if errors:
        raise errors[0]
"""


@pytest.fixture(params=[False, True], ids=["ConnectionPool", "FailoverPool"])
def run(request, server, table):
    def run(program, pool=(), others=(), **entry):
        source = TOOLS.format(conninfo=server.conninfo()) + textwrap.dedent(program)
        default = database(server, {"failover": request.param, **dict(pool)}, **entry)
        run_app(source, default, {name: database(server) for name in others}, ALLOWED_HOSTS=["localhost"])

    return run


@pytest.mark.long
@pytest.mark.parametrize("mode", [None, "session", "transaction"])
def test_attempts_are_repeated_at_their_level_and_hooks_run_once(run, server, mode):
    program = """
        for trouble in (conflict, lose, transaction.atomic(lose)):
            job, levels = Job(trouble, times=2), []
            def work():
                levels.append(sql("show transaction_isolation") + sql("show app.tenant"))
                return job()
            with connection.use_settings({"app.tenant": 7}):
                assert connection.run(work, isolation_level="serializable") == 3
            assert (taken(), job.hooks, levels) == ([3], [3], ["serializable7"] * 3)
            assert transaction.atomic(sql)("show transaction_isolation") == "read committed"
        job = Job(conflict, times=9)
        assert error_of(connection.run, job, 2).__cause__.sqlstate == "40001"
        assert (job.calls, job.hooks, taken()) == (2, [], [])
    """
    if mode is None:
        return run(program)
    with PgBouncer(server, mode) as bouncer:
        run(program, {"pooler": mode}, PORT=bouncer.port)


@pytest.mark.long
def test_loss_is_retried_whether_the_commit_or_the_first_query_meets_it(run):
    run("""
        assert connection.run(Job(kill)) == 2 and taken() == [2]
        kill()
        connection.run(Job(None, 0))
        assert len(taken()) == 1
        error_of(lose)
        assert connection.run(Job(None, 0)) == 1 and taken() == [1]
    """)


def test_committed_work_and_other_errors_are_not_repeated(run):
    program = """
        for hook in (conflict, lose):
            job = Job(lambda: transaction.on_commit(hook))
            assert isinstance(error_of(connection.run, job), OperationalError)
            assert (job.calls, job.hooks, taken()) == (1, [1], [1])
            connection.close()
        calls = []
        error_of(connection.run, lambda: transaction.on_commit(lambda: (calls.append(1), conflict())))
        assert calls == [1]

        job = Job(lambda: (sql("insert into t values (9)", None, "other"), conflict()))
        error_of(connection.run, job)
        assert (job.calls, taken()) == (1, [9])

        class Stopped(psycopg.OperationalError): pass
        def stop():
            kill()
            with connection.wrap_database_errors:
                raise Stopped
        def translate():
            raise ValueError from error_of(conflict).__cause__
        for trouble, kind in [
            (stop, OperationalError),
            (translate, ValueError),
            (lambda: sql("select 1/0"), DataError),
            (lambda: error_of(sql, "select 1/0"), InternalError),
            (lambda: transaction.set_rollback(True), TransactionManagementError),
            (connection.close, TransactionManagementError),
        ]:
            job = Job(trouble)
            assert isinstance(error_of(connection.run, job), kind), trouble
            assert (job.calls, job.hooks, taken(), sql("select 1")) == (1, [], [], 1)
    """
    run(program, others=["other"])


def test_unknown_outcome_is_raised_without_borrowing_again(run, server):
    run(f"""
        from tests.testbed import Relay
        with Relay({(server.host, server.port)!r}) as relay:
            connection.settings_dict["PORT"] = relay.port
            job = Job(lambda: setattr(relay, "drop_after", b"COMMIT"))
            assert isinstance(error_of(connection.run, job).__cause__, syncpool.CommitOutcomeUnknown)
            assert (job.calls, job.hooks, taken(), connection.connection) == (1, [], [1], None)
            connection.close_pool()
    """)


def test_commit_stands_if_the_connection_or_the_time_goes_just_after_it(run):
    run("""
        import time
        after = []
        class Unlucky(psycopg.Connection):
            def commit(self):
                super().commit()
                while after:
                    after.pop()()
        connection.settings_dict["OPTIONS"]["pool"]["connection_class"] = Unlucky
        job = Job(lambda: after.append(lambda: (
            admin(f"select pg_terminate_backend({connection.connection.info.backend_pid}, 30000)"),
            error_of(connection.connection.execute, "select 1"),
        )))
        assert (connection.run(job), job.hooks, taken()) == (1, [1], [1])
        from syncpool._runtime.clock import Clock
        job = Job(lambda: after.append(lambda: setattr(Clock, "now", lambda: time.monotonic() + 99)))
        with syncpool.deadline(60):
            assert (connection.run(job), job.hooks, taken()) == (1, [1], [1])
    """)


def test_open_transaction_is_refused_but_a_test_case_runs_once(run):
    program = """
        job = Job(conflict)
        def refused(**options):
            error = error_of(lambda: connection.run(job, **options))
            assert isinstance(error, TransactionManagementError) and "non_atomic_requests" in str(error)
        serve(refused)
        transaction.atomic(refused)()
        transaction.atomic("other")(refused)()
        connection.run(refused)
        sql("begin"), refused(), sql("rollback")
        transaction.set_autocommit(False), refused(), transaction.set_autocommit(True)
        assert job.calls == 0
        serve(transaction.non_atomic_requests(lambda: connection.run(job)))
        assert taken() == [2]

        from django.test import TestCase
        class Case(TestCase):
            def test(self):
                refused(isolation_level="serializable")
                transaction.atomic(refused)()
                job = Job(conflict)
                error_of(connection.run, job)
                with self.captureOnCommitCallbacks(execute=True):
                    assert (job.calls, connection.run(job)) == (1, 2)
                assert (job.hooks, sql("select array_agg(id) from t")) == ([2], [2])
        Case.setUpClass(), Case("test").test(), Case.tearDownClass(), Case.doClassCleanups()
        assert taken() == []

        connections["other"].close()
        connections["other"].settings_dict["OPTIONS"]["pool"] = False
        assert "needs a connection from the pool" in str(error_of(connections["other"].run, job))
        connections["other"].close()
    """
    run(program, others=["other"], ATOMIC_REQUESTS=True)


def test_request_keeps_its_settings_and_label_on_a_new_connection(run):
    run("""
        from django.db.backends.signals import connection_created
        from syncpool._session.connection import checkout_of
        def greet(**details):
            sql("set work_mem = '7MB'; delete from t where id < 0")
        connection_created.connect(greet)
        seen, job = [], Job(lose)
        def look():
            seen.append((sql("show app.tenant"), checkout_of(connection.connection).options.label))
        def view():
            connection.use_settings({"app.tenant": 7})
            connection.run(lambda: (look(), job()))
            look()
        serve(view)
        assert (seen, taken()) == ([("7", "GET /pay")] * 3, [2])
    """)


@pytest.mark.long
def test_state_of_the_callers_own_sql_is_never_exchanged_away(run):
    run("""
        LOCKS = "select count(*) from pg_locks where locktype = 'advisory'"
        admin("create or replace function enter() returns text language sql "
              "as $$ select set_config('app.tenant', '7', false) $$")
        for query in ("select pg_advisory_lock(1)", "set app.tenant = 7", "select enter()"):
            def view():
                sql(query)
                pid = sql("select pg_backend_pid()")
                assert connection.run(Job(conflict)) == 2
                assert (taken(), sql("select pg_backend_pid()")) == ([2], pid)
                job = Job(lose)
                assert isinstance(error_of(connection.run, job), OperationalError)
                assert (job.calls, taken()) == (1, [])
            view()
            if "lock" in query:
                assert "advisory lock" in str(error_of(close_old_connections))
            seen = []
            serve(lambda: (view(), seen.append(str(error_of(sql, "select 1")))))
            assert "has been lost" in seen[0]
        admin("drop function enter")

        sql("select pg_advisory_lock(1), pg_advisory_unlock(1)")
        assert connection.run(Job(lose)) == 2 and taken() == [2]
        connection.run(Job(lambda: (sql("select pg_advisory_lock(1)"), conflict())))
        until(lambda: admin(LOCKS) == [0])
    """)


@pytest.mark.parametrize("mode", [None, "transaction"])
def test_write_that_a_standby_refuses_is_retried(pair, mode):
    program = """
        calls = []
        def write():
            calls.append(1)
            try:
                transaction.atomic(sql)("insert into t values (1)")
            finally:
                connection.settings_dict["PORT"] = {port}
        connection.run(write)
        assert (len(calls), sql("select count(*) from t")) == (2, 1)
    """
    with PgBouncer(pair.standby) as bouncer:
        entry = database(pair.standby, {"pooler": mode}, PORT=(bouncer if mode else pair.standby).port)
        run_app(program.format(port=pair.primary.port), entry)
