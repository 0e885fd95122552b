"""Threads and tasks of a request get its tenant and its transaction, or an error."""

import asyncio
import contextvars
import threading

import flask
import psycopg
import pytest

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


@pytest.mark.parametrize("handler_is_first", [False, True])
def test_thread_commits_no_second_half_after_the_view_has_failed(make, server, handler_is_first):
    app, db = make()
    thread = []

    def insert(number):
        db.connection.execute("insert into t values (%s)", [number])

    @app.get("/")
    def view():
        thread.append(contextvars.copy_context())
        in_thread(thread[0].run, insert, 1)()
        flask.abort(409)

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
