"""Each request has the app's deadline or its view's, and overload gives a 503."""

import functools

import pytest
from flask import Blueprint, Response, abort, stream_with_context
from flask.views import MethodView, View
from sqlalchemy import text

import syncpool
from syncpool.sqlalchemy import create_engine

from ..helpers import PATIENCE, backends, closes, ids, one, until
from ..web.helpers import outlast_deadline, seconds


@pytest.fixture(autouse=True)
def slow_cancels_cut_nothing(monkeypatch):
    monkeypatch.setattr("syncpool._session.deadline.GRACE", PATIENCE)


def get(app, view, method="GET"):
    app.add_url_rule("/", "view", view, methods=[method])
    return app.test_client().open("/", method=method)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [(2, "2"), (0.5, "0.5"), (" 2s ", "2"), ("500ms", "0.5"), ("None", "none"), ("", "none"), (None, "none")],
)
def test_the_setting_is_a_number_or_text(make, setting, expected):
    app, _ = make(deadline=setting)
    assert get(app, seconds).text == expected


@pytest.mark.parametrize("lengths", [(2, 5), (5, 2), (None, 2)])
def test_the_shortest_of_two_databases_holds_unless_the_view_has_its_own(make, lengths):
    app, _ = make(deadline=lengths[0])
    make(app, "REPORTS", deadline=lengths[1])
    app.add_url_rule("/own", "own", syncpool.deadline(30)(seconds))
    assert (get(app, seconds).text, app.test_client().get("/own").text) == ("2", "30")


def logged_in(view):
    return functools.wraps(view)(lambda: view())


class ByMethod(MethodView):
    @syncpool.deadline(30)
    def get(self):
        return ""

    def post(self):
        return ""


class ByDispatch(View):
    @syncpool.deadline(30)
    def dispatch_request(self):
        return ""


class ByList(ByMethod):
    decorators = (syncpool.deadline(40), logged_in)


@pytest.mark.parametrize(
    ("view", "method", "expected"),
    [
        (syncpool.deadline(30)(seconds), "GET", "30"),
        (syncpool.deadline(1)(seconds), "GET", "1"),
        (syncpool.deadline(None)(seconds), "GET", "none"),
        (logged_in(syncpool.deadline(30)(seconds)), "GET", "30"),
        (functools.partial(syncpool.deadline(30)(seconds)), "GET", "30"),
        (ByMethod.as_view("view"), "GET", "30"),
        (ByMethod.as_view("view"), "HEAD", "30"),
        (ByMethod.as_view("view"), "POST", "2"),
        (ByDispatch.as_view("view"), "GET", "30"),
        (ByList.as_view("view"), "POST", "40"),
    ],
)
def test_a_views_own_deadline_holds_for_its_whole_request(make, view, method, expected):
    app, _ = make(deadline=2)
    seen = []
    app.before_request(lambda: seen.append(seconds()))
    app.after_request(lambda response: seen.append(seconds()) or response)
    assert get(app, view, method).status_code == 200
    assert app.test_client().get("/missing").status_code == 404
    assert (seen, seconds()) == ([expected, expected, "2", "2"], "none")


def test_a_slow_statement_is_a_503_and_the_connection_is_kept(make, server, caplog):
    app, db = make(deadline=0.2)
    db.pool.open(wait=True)
    response = get(app, lambda: one(db.connection, "select pg_sleep(600)"))
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    assert "503 for endpoint view" in caplog.text
    until(lambda: not backends(server, "wait_event = 'PgSleep'"))
    assert (db.pool.query("select 1"), closes(db.pool)) == ([(1,)], {})


def test_sqlalchemys_error_is_a_503_too(make):
    app, db = make(deadline=30)
    engine = create_engine(db.pool)

    def view():
        with engine.connect() as conn, syncpool.deadline(0):
            conn.execute(text("select 1"))

    assert get(app, view).status_code == 503


def test_nothing_is_committed_after_the_deadline(make, server, table):
    app, db = make(deadline=0.3)
    db.pool.open(wait=True)

    def view():
        db.connection.execute("insert into t values (1)")
        outlast_deadline()
        return "done"

    assert (get(app, view).status_code, ids(server)) == (503, [])


def test_a_view_with_a_longer_deadline_commits_after_the_apps(make, server, table):
    app, db = make(deadline=0.01)

    @syncpool.deadline(60)
    def view():
        db.connection.execute("insert into t select 1 from pg_sleep(0.05)")
        return "done"

    assert (get(app, view).status_code, ids(server)) == (200, [1])


def test_a_handler_shares_the_deadline_but_the_page_for_a_503_has_a_new_one(make):
    app, db = make(deadline=60)
    app.register_error_handler(409, lambda error: outlast_deadline() or str(db.pool.query("select 1")))
    app.register_error_handler(503, lambda error: (f"{seconds()} {one(db.connection, 'select 2')}", 503))
    response = get(app, syncpool.deadline(0.01)(lambda: abort(409)))
    assert (response.status_code, response.text) == (503, "60 2")


def test_streams_commands_and_contexts_have_no_deadline(make):
    app, _ = make(deadline=2)
    app.cli.command("job")(lambda: print(seconds()))
    assert get(app, lambda: Response(stream_with_context(seconds() for _ in "1"))).text == "none"
    assert app.test_cli_runner().invoke(args=["job"]).output == "none\n"
    with app.app_context():
        assert seconds() == "none"


def test_an_interrupted_request_leaves_no_deadline_on_its_thread(make):
    app, _ = make(deadline=2)

    def view():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get(app, view)
    assert seconds() == "none"


def test_rolled_back_goes_on_after_a_request_that_ran_out_of_time(make, table):
    app, db = make(deadline=60)
    app.add_url_rule("/count", "count", lambda: str(one(db.connection, "select count(*) from t")))

    @syncpool.deadline(0.2)
    def view():
        db.use_settings({"app.tenant": 7})
        db.connection.execute("insert into t values (1)")
        db.connection.execute("select pg_sleep(600)")

    with db.rolled_back(app):
        assert get(app, view).status_code == 503
        assert app.test_client().get("/count").text == "0"


def test_the_manuals_label_limit_holds_back_only_that_blueprint(make):
    app, db = make(max_size=2, label_limits='{"reports.*": 1}')
    reports = Blueprint("reports", __name__)
    reports.add_url_rule("/monthly", "monthly", syncpool.deadline(0.1)(lambda: str(db.connection)))
    app.register_blueprint(reports)
    db.pool.open(wait=True)
    with db.pool.connection(label="reports.yearly"):
        assert get(app, lambda: str(one(db.connection, "select 1"))).status_code == 200
        assert app.test_client().get("/monthly").status_code == 503


def test_a_queue_that_stays_full_gives_a_503_before_the_timeout(make, caplog):
    app, db = make(queue_target="10ms", timeout=600)
    db.pool.open(wait=True)
    with db.pool.connection():
        assert get(app, lambda: str(db.connection)).status_code == 503
    assert "queue_target" in caplog.text
