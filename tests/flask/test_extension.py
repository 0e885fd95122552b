"""Where a request's, a context's and a command's transaction begins and ends."""

import json
import os
import subprocess
import sys

import click
import flask
import psycopg
import pytest
from flask import Flask, Response, abort, stream_with_context

import syncpool
from syncpool.flask import SyncPool
from tests.testbed.pgbouncer import PgBouncer

from ..helpers import ROOT, ids, in_thread, one, run_python, stopped, until

pytestmark = pytest.mark.usefixtures("table")
TENANT = "select nullif(current_setting('app.tenant', true), '')"


def add(db, number, later=None):
    db.connection.execute("insert into t values (%s, %s)", [number, later])
    return "added"


def doom(db):
    """Write what only the commit refuses."""
    return add(db, 98, 0) and add(db, 99, 0)


def fail(db, error, number=1):
    add(db, number)
    raise error


def get(app, view):
    app.add_url_rule("/", "view", view)
    return app.test_client().get("/")


@pytest.mark.parametrize("failover", [False, True])
def test_a_request_borrows_once_under_its_endpoint_and_commits(make, server, failover):
    app, db = make(failover=failover)
    labels = []
    db.pool.add_listener(lambda event: event.kind == "checkout" and labels.append(event.label))
    assert get(app, lambda: add(db, 1) and add(db, 2)).status_code == 200
    assert (ids(server), labels) == ([1, 2], ["view"])


def test_a_request_that_needs_no_connection_makes_none(make):
    app, db = make()
    assert get(app, lambda: db.release() or "hello").text == "hello"
    assert db.pool.metrics().checkouts == db.pool.metrics().total == 0


def test_a_failed_commit_is_a_500(make, server):
    app, db = make()
    assert (get(app, lambda: doom(db)).status_code, ids(server)) == (500, [])


def test_a_swallowed_database_error_is_a_500(make, server):
    app, db = make()

    def view():
        add(db, 1)
        with pytest.raises(psycopg.errors.UniqueViolation):
            add(db, 1)
        return "fine"

    assert (get(app, view).status_code, ids(server)) == (500, [])


@pytest.mark.parametrize("handles", [KeyError, Exception, 500])
def test_a_handled_exception_rolls_back_and_the_handler_has_a_new_transaction(make, server, handles):
    app, db = make()
    app.register_error_handler(handles, lambda error: add(db, 2))
    assert (get(app, lambda: fail(db, KeyError())).status_code, ids(server)) == (200, [2])


def test_abort_rolls_back(make, server):
    app, db = make()
    assert (get(app, lambda: add(db, 1) and abort(403)).status_code, ids(server)) == (403, [])


@pytest.mark.parametrize("hook", ["before_request", "after_request"])
def test_an_exception_in_a_hook_rolls_back(make, server, hook):
    app = Flask("shop")
    getattr(app, hook)(lambda *response: fail(db, KeyError()))
    app.register_error_handler(KeyError, lambda error: ("handled", 500))
    app, db = make(app)
    assert (get(app, lambda: add(db, 2)).status_code, ids(server)) == (500, [])


@pytest.mark.parametrize("error", [KeyError, SystemExit])
def test_an_exception_that_leaves_flask_rolls_back(make, server, error):
    app, db = make()
    app.testing = True
    with pytest.raises(error):
        get(app, lambda: fail(db, error()))
    assert ids(server) == []


def test_teardown_functions_can_use_the_connection(make, server):
    app = Flask("shop")
    app.teardown_request(lambda error: add(db, 2))
    app.teardown_appcontext(lambda error: add(db, 3))
    app, db = make(app)
    get(app, lambda: add(db, 1))
    assert ids(server) == [1, 2, 3]


@pytest.mark.parametrize("hook", ["teardown_request", "teardown_appcontext"])
def test_a_teardown_function_that_raises_is_rolled_back_and_its_connection_returned(make, server, hook):
    app = Flask("shop")
    getattr(app, hook)(lambda error: fail(db, KeyError()))
    app, db = make(app)
    with pytest.raises(KeyError):
        get(app, lambda: add(db, 2))
    assert (ids(server), db.pool.metrics().in_use) == ([2], 0)


def test_release_commits_and_returns_early(make, server):
    app, db = make()
    seen = []

    def view():
        add(db, 1)
        db.release()
        seen.extend([ids(server), db.pool.metrics().in_use])
        fail(db, KeyError(), 2)

    assert (get(app, view).status_code, seen, ids(server)) == (500, [[1], 0], [1])


def test_a_failed_commit_in_one_database_rolls_back_those_used_later(make, server):
    app, first = make()
    app, second = make(app, "REPORTS")
    assert first.pool is not second.pool
    assert (get(app, lambda: doom(second) and add(first, 1)).status_code, ids(server)) == (500, [])
    with app.app_context():
        add(first, 1), add(second, 2)
    assert ids(server) == [1, 2]


def test_settings_last_for_the_request_and_no_longer(make):
    app, db = make()

    @app.get("/<int:tenant>")
    def view(tenant):
        if tenant:
            db.use_settings({"app.tenant": tenant})
        seen = [one(db.connection, TENANT)]
        db.release()
        seen.append(in_thread(flask.copy_current_request_context(lambda: one(db.connection, TENANT)))())
        return stream_with_context(json.dumps([*seen, one(db.connection, TENANT)]) for _ in "x")

    with app.app_context():  # so that the requests share `g`
        answers = [json.loads(app.test_client().get(f"/{tenant}").text) for tenant in (7, 0)]
    assert answers == [["7"] * 3, [None] * 3]


def test_concurrent_tenants_stay_apart_behind_a_transaction_pooler(make, server):
    with PgBouncer(server, default_pool_size=1) as bouncer:
        app, db = make(url=bouncer.conninfo(), pooler="transaction", max_size=3, timeout=30)

        @app.get("/<int:tenant>")
        def view(tenant):
            if tenant % 2:
                db.use_settings({"app.tenant": tenant})
            add(db, tenant)
            return [one(db.connection, TENANT)]

        with db.pool:
            results = [in_thread(app.test_client().get, f"/{n}") for n in range(12)]
            assert [result().json for result in results] == [[str(n) if n % 2 else None] for n in range(12)]
    assert ids(server) == list(range(12))


def test_a_copied_request_context_does_not_commit_for_the_view(make, server):
    app, db = make(max_size=2)

    def view():
        add(db, 1)
        in_thread(flask.copy_current_request_context(lambda: add(db, 2)))()
        flask.copy_current_request_context(lambda: add(db, 3))()
        abort(400)

    assert (get(app, view).status_code, ids(server)) == (400, [2])


@pytest.mark.parametrize(
    ("handles", "status", "retry"),
    [(404, 503, "1"), (500, 503, "1"), (503, 503, "1"), (psycopg.Error, 429, None), (Exception, 429, None)],
)
def test_a_full_pool_is_a_503_unless_the_app_handles_it(make, handles, status, retry):
    app, db = make()
    app.register_error_handler(handles, lambda error: ("ours", 503 if handles == 503 else 429))
    with db.pool.connection():
        db.pool._handle.defaults.timeout = 0.01
        response = get(app, lambda: add(db, 1))
    assert (response.status_code, response.headers.get("Retry-After")) == (status, retry)
    assert (response.text == "ours") == (handles not in (404, 500))


def test_a_full_queue_is_a_503_and_the_cause_is_logged(make, caplog):
    app, db = make(max_waiting=1, timeout=30)
    with db.pool.connection(label="hog"):
        waiter = in_thread(db.pool.query, "select 1")
        until(lambda: db.pool.metrics().waiting)
        response = get(app, lambda: add(db, 1))
    waiter()
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    assert "503 for endpoint view" in caplog.text


def test_an_open_breaker_is_a_503_until_the_server_is_back(make, server):
    app, db = make(timeout=0.2)
    client = app.test_client()
    with stopped(server):
        assert get(app, lambda: add(db, 1)).status_code == 503
        until(lambda: client.get("/").status_code == 503 and db.pool.metrics().breaker_open)
        assert client.get("/").headers["Retry-After"] == "1"
    until(lambda: client.get("/").status_code == 200)


def test_a_bare_context_commits_rolls_back_and_reports_a_failed_commit(make, server):
    app, db = make()
    with pytest.raises(KeyError), app.app_context():
        fail(db, KeyError())
    with pytest.raises(psycopg.errors.UniqueViolation), app.app_context():
        doom(db)
    try:
        raise KeyError
    except KeyError:
        with app.app_context():
            add(db, 2)
    assert ids(server) == [2]
    with pytest.raises(RuntimeError, match="stream_with_context"):
        add(db, 3)


@pytest.mark.parametrize(
    ("work", "status", "rows"),
    [
        (lambda db: add(db, 1), 0, [1]),
        (lambda db: fail(db, SystemExit(0)), 0, [1]),
        (lambda db: fail(db, click.exceptions.Exit(0)), 0, [1]),
        (lambda db: fail(db, SystemExit(3)), 3, []),
        (lambda db: add(db, 1) and click.get_current_context().exit(3), 3, []),
        (lambda db: fail(db, click.ClickException("no")), 1, []),
        (lambda db: fail(db, KeyError()), 1, []),
        (doom, 1, []),
    ],
)
def test_a_command_commits_only_if_it_succeeds(make, server, work, status, rows):
    app, db = make()
    app.cli.command("work")(lambda: work(db))
    group = flask.cli.FlaskGroup(create_app=lambda: app, load_dotenv=False)
    result = app.test_cli_runner().invoke(group, ["work"], env={"FLASK_RUN_FROM_CLI": None})
    assert (result.exit_code, ids(server)) == (status, rows)


@pytest.mark.parametrize(("ending", "rows"), [("read", [1, 2]), ("hang up", [1]), ("raise", [1])])
def test_a_stream_has_a_transaction_of_its_own(make, server, ending, rows):
    app, db = make()

    def chunks():
        yield add(db, 2)
        yield "more"
        if ending == "raise":
            raise KeyError

    response = get(app, lambda: add(db, 1) and Response(stream_with_context(chunks())))
    assert ids(server) == [1]
    if ending == "read":
        assert response.text == "addedmore"
    elif ending == "raise":
        with pytest.raises(KeyError):
            response.get_data()
    response.close()
    assert ids(server) == rows


def test_one_extension_serves_several_apps(server):
    db, apps = SyncPool(), [Flask("a"), Flask("b")]
    for app in apps:
        app.config.update(SYNCPOOL_URL=server.conninfo(application_name=app.name))
        with app.app_context(), pytest.raises(RuntimeError, match="init_app"):
            add(db, 1)
        db.init_app(app)
    for app in apps:
        with app.app_context(), db.pool:
            assert one(db.connection, "show application_name") == app.name
            db.release()
    with pytest.raises(RuntimeError, match="another prefix"):
        SyncPool(apps[0])


@pytest.mark.parametrize("kwargs", [{}, {"autocommit": True}])
def test_rolled_back_acts_like_real_transactions_and_leaves_nothing(make, server, kwargs):
    app, db = make(kwargs=kwargs)

    def by_hand():
        db.use_settings({"app.tenant": 7})
        add(db, 3)
        db.connection.commit()
        add(db, 4)
        db.connection.rollback()
        with db.connection.transaction():
            add(db, 5)
        return one(db.connection, TENANT)

    def refused():
        db.use_settings({"work_mem": "plenty"})
        return add(db, 6)

    views = [lambda: add(db, 1), lambda: fail(db, KeyError(), 2), lambda: doom(db), refused, by_hand]
    app.add_url_rule("/<int:n>", "view", lambda n: views[n]())
    with app.app_context():
        with db.rolled_back():
            assert one(db.connection, "select count(*) from t") == 0
            responses = [app.test_client().get(f"/{n}") for n in range(5)]
            assert [response.status_code for response in responses] == [200, 500, 500, 500, 200]
            assert (responses[-1].text, one(db.connection, TENANT)) == ("7", None)
            assert one(db.connection, "select array_agg(id order by id) from t") == [1, 3, 5]
        assert ids(server) == []
        add(db, 9)
        with pytest.raises(RuntimeError, match="borrowed already"), db.rolled_back():
            pass
    assert ids(server) == [9]


@pytest.mark.parametrize("extra", ["flask", "sqlalchemy"])
def test_an_extra_is_imported_on_first_use_and_a_missing_one_is_named(extra):
    program = f"""
        import sys, syncpool
        assert {extra!r} not in sys.modules
        sys.modules[{extra!r}] = None
        try:
            syncpool.{extra}
        except ImportError as error:
            print(error)
        del sys.modules[{extra!r}]
        assert syncpool.{extra}.__all__
    """
    assert f"pip install 'syncpool[{extra}]'" in run_python(program)
    assert not hasattr(syncpool, "bottle")


@pytest.mark.long
def test_the_example_shop_never_oversells(server):
    server.sql("drop table if exists shop_orders, shop_products")
    environment = {"FLASK_SYNCPOOL_URL": server.conninfo(), "FLASK_SYNCPOOL_MAX_SIZE": "3"}
    environment |= {
        "FLASK_SYNCPOOL_DEADLINE": "60s",
        "FLASK_SYNCPOOL_QUEUE_TARGET": "60s",
    }  # for a busy machine
    subprocess.run(
        [sys.executable, "-m", "flask", "--app", ROOT / "examples/flask_shop.py", "stock", "tea", "10"],
        env={**os.environ, **environment, "PYTHONPATH": str(ROOT)},
        check=True,
    )
    program = """
        from concurrent.futures import ThreadPoolExecutor
        from examples.flask_shop import app

        def buy(product, quantity=2):
            order = {"product": product, "quantity": quantity}
            return app.test_client().post("/orders", json=order).status_code

        print(sorted(ThreadPoolExecutor(8).map(buy, ["tea"] * 8)), buy("gin"), buy("tea", -1))
        client = app.test_client()
        print(client.get("/products").json, len(client.get("/orders.jsonl").text.splitlines()))
    """
    assert run_python(program, **environment) == f"{[201] * 5 + [409] * 3} 404 400\n{{'tea': 0}} 5\n"
