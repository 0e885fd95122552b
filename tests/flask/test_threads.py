"""Threads and tasks of a request get its tenant and its transaction, or an error."""

import asyncio
import contextvars
import itertools
import sys
import threading
from contextlib import suppress

import flask
import psycopg
import pytest
from werkzeug.test import create_environ

from syncpool._runtime.scope import Call
from syncpool.flask.loans import Loans, current_loans

from ..helpers import PATIENCE, ids, in_thread

pytestmark = pytest.mark.usefixtures("table")
TENANT = "select nullif(current_setting('app.tenant', true), '')"


@pytest.mark.parametrize("tenants", ["aa", "ab"])
@pytest.mark.parametrize("copies_context", [False, True])
def test_connection_that_a_task_hands_to_a_thread_has_no_other_tasks_tenant(make, copies_context, tenants):
    app, db = make(max_size=2)

    async def task(tenant):
        db.use_settings({"app.tenant": tenant})
        with db.pool.connection() as conn:
            await asyncio.sleep(0)
            if copies_context:
                cursor = await asyncio.to_thread(conn.execute, TENANT)
            else:
                cursor = await asyncio.get_running_loop().run_in_executor(None, conn.execute, TENANT)
            return cursor.fetchone()[0]

    async def both():
        return await asyncio.gather(*map(task, tenants), return_exceptions=True)

    with app.test_request_context():
        found = asyncio.run(both())
    if copies_context or tenants == "aa":
        assert found == [*tenants]
    else:
        assert [type(each) for each in found] == [psycopg.ProgrammingError] * 2
        assert "copy of the caller's context" in str(found[0])


@pytest.mark.parametrize("wrap", ["".join, iter, flask.stream_with_context])
def test_thread_that_outlasts_a_response_is_refused_a_connection(make, wrap):
    app, db = make()
    copies = []

    @app.get("/")
    def view():
        copies.append(contextvars.copy_context())
        return wrap(chunk for chunk in "ab")

    assert app.test_client().get("/", buffered=True).text == "ab"
    with pytest.raises(RuntimeError, match="has ended"):
        in_thread(copies[0].run, lambda: db.connection)()
    assert db.pool.metrics().in_use == 0


@pytest.mark.parametrize("wrap", ["".join, iter])
def test_app_context_that_ends_before_the_first_chunk_commits(make, server, wrap):
    app, db = make()
    go, workers = threading.Event(), []

    def work():
        with app.app_context():
            db.connection.execute("insert into t values (1)")
            assert go.wait(PATIENCE)

    @app.get("/")
    def view():
        workers.append(in_thread(contextvars.copy_context().run, work))
        return wrap(chunk for chunk in "ab")

    @app.teardown_request
    def let_it_end(error):
        go.set()
        workers[0]()

    assert app.test_client().get("/", buffered=True).text == "ab"
    assert ids(server) == [1]


def fail_after_a_threads_write(app, db):
    """Add a view that does so. Return a list that gets the thread's context, and the function that writes."""
    thread = []

    def insert(number):
        db.connection.execute("insert into t values (%s)", [number])

    @app.get("/")
    def view():
        thread.append(contextvars.copy_context())
        in_thread(thread[0].run, insert, 1)()
        flask.abort(409)

    return thread, insert


@pytest.mark.parametrize("handler_is_first", [False, True])
def test_thread_commits_no_second_half_after_the_view_has_failed(make, server, handler_is_first):
    app, db = make()
    thread, insert = fail_after_a_threads_write(app, db)

    @app.errorhandler(409)
    def page(error):
        if handler_is_first:
            insert(3)
        with pytest.raises(RuntimeError, match="has been rolled back"):
            in_thread(thread[0].run, insert, 2)()
        in_thread(contextvars.copy_context().run, insert, 4)()
        return "", 409

    assert app.test_client().get("/").status_code == 409
    assert ids(server) == [3] * handler_is_first + [4]


def test_thread_commits_no_second_half_in_the_teardown_of_the_app_context(make, server):
    app, db = make()
    thread, insert = fail_after_a_threads_write(app, db)

    @app.teardown_appcontext
    def go_on(error):
        with suppress(RuntimeError):
            in_thread(thread[0].run, insert, 2)()
        insert(3)

    assert app.test_client().get("/").status_code == 409
    assert ids(server) == [3]


def test_thread_commits_no_second_half_on_a_connection_that_is_kept_for_its_lock(make, server):
    app, db = make()
    thread = []

    @app.get("/")
    def view():
        db.connection.execute("select pg_advisory_lock(1)")
        thread.extend([contextvars.copy_context().run, db.connection.execute])
        in_thread(*thread, "insert into t values (1)")()
        flask.abort(409)

    @app.errorhandler(409)
    def page(error):
        with suppress(RuntimeError):
            in_thread(*thread, "insert into t values (2)")()
        db.connection.execute("insert into t values (3)")
        return "", 409

    assert app.test_client().get("/").status_code == 409
    assert ids(server) == [3]


def test_error_page_may_stream_in_another_context(make):
    app, db = make()

    @app.get("/")
    def view():
        db.connection.execute("select pg_advisory_lock(1)")
        flask.abort(409)

    @app.errorhandler(409)
    def page(error):
        return flask.stream_with_context(db.connection.execute("select 'a'").fetchone()[0] for _ in "a"), 409

    body = contextvars.Context().run(app, create_environ(), lambda *args: None)
    assert contextvars.Context().run(list, body) == [b"a"]
    body.close()


def test_closing_a_stream_that_has_ended_drops_no_later_loan(make, server):
    app, db = make()
    app.get("/")(lambda: (chunk for chunk in "ab"))
    with app.test_client() as client:  # which keeps the request's context
        with client.get("/") as response:
            assert response.text == "ab"
            db.connection.execute("insert into t values (1)")
    assert ids(server) == [1]


def test_stream_whose_close_raises_returns_its_connection(make):
    app, db = make()

    def chunks():
        try:
            yield "a"
        finally:
            raise KeyError

    @app.get("/")
    def view():
        db.connection.execute("select pg_advisory_lock(1)")
        return chunks()

    with pytest.raises(KeyError) as raised:
        app.test_client().get("/").close()
    assert raised.tb and db.pool.metrics().in_use == 0


@pytest.mark.parametrize("inner", ["block", "app context"])
def test_connection_that_is_handed_on_from_an_inner_scope_has_no_other_tasks_tenant(make, inner):
    app, db = make()
    with app.test_request_context():
        db.use_settings({"work_mem": "8MB"})
        other = contextvars.copy_context()
        with db.pool.use_settings({"app.tenant": "a"}) if inner == "block" else app.app_context():
            if inner != "block":
                db.use_settings({"app.tenant": "a"})
            with db.pool.connection() as conn:
                other.run(db.use_settings, {"app.tenant": "b"})
                assert conn.execute(TENANT).fetchone() == ("a",)
                with pytest.raises(psycopg.ProgrammingError, match="several values"):
                    in_thread(contextvars.Context().run, conn.execute, TENANT)()


def at_each_line(function, code, step):
    """Call a function, and run `step` as another thread might, before each line of `code`."""

    def trace(frame, event, arg):
        if frame.f_code is not code:
            return None
        step()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)


def test_connection_that_is_handed_on_has_no_tenant_that_another_task_is_just_giving(make):
    app, db = make()
    seen = set()

    def look():
        with suppress(psycopg.ProgrammingError):
            seen.update(in_thread(contextvars.Context().run, conn.execute, TENANT)().fetchone())

    with app.test_request_context():
        db.use_settings({"app.tenant": "a"})
        conn, other = db.connection, contextvars.copy_context()
        at_each_line(lambda: other.run(db.use_settings, {"app.tenant": "b"}), Call.share.__code__, look)
    assert seen == {"a"}


@pytest.mark.parametrize("line", range(6))
def test_thread_may_release_while_the_request_ends(make, server, line):
    app, db = make()
    lines = itertools.count()
    with app.test_request_context():
        db.connection.execute("insert into t values (1)")
        loans = current_loans()
        at_each_line(loans.end, Loans.end.__code__, lambda: next(lines) == line and loans.release(db))
    assert ids(server) == [1]


def test_thread_that_first_asks_just_as_the_app_context_ends_is_refused(make, monkeypatch):
    app, db = make()
    is_made, is_over, make_loans = threading.Event(), threading.Event(), Loans.__init__

    def make_slowly(*args):
        make_loans(*args)
        is_made.set()
        assert is_over.wait(PATIENCE)

    monkeypatch.setattr(Loans, "__init__", make_slowly)
    with app.app_context():
        worker = in_thread(contextvars.copy_context().run, lambda: db.connection)
        assert is_made.wait(PATIENCE)
    is_over.set()
    with pytest.raises(RuntimeError, match="has ended"):
        worker()
