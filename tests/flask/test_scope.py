"""A request is one unit of work: its tenant, its limits and its commits follow every loan."""

import contextvars
import itertools
import sys
import threading
import traceback

import flask
import psycopg
import pytest
from flask import abort, redirect, stream_with_context
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import event, text
from sqlalchemy.orm import Session

import syncpool
from syncpool._runtime.scope import current_scope, own_calls
from syncpool.flask import SyncPool
from syncpool.sqlalchemy import create_engine, engine_options
from tests.testbed import PgBouncer

from ..helpers import ids, in_thread, one, until

pytestmark = pytest.mark.usefixtures("table")
WHO = "select current_user || '/' || coalesce(current_setting('app.tenant', true), '')"
STATES = {
    "set role visitor": "visitor/",
    "set local role visitor": "visitor/",
    "select set_config('app.tenant', '7', true)": "postgres/7",
    "select become(7)": "postgres/7",
}


@pytest.fixture(autouse=True)
def become(server, role):
    server.sql(
        "create or replace function become(id int) returns text language sql "
        "as $$ select set_config('app.tenant', id::text, true) $$"
    )


def with_orm(app, db):
    app.config["SQLALCHEMY_ENGINE_OPTIONS"] = engine_options(db.pool)
    app.config["SQLALCHEMY_DATABASE_URI"] = "postgresql+syncpool://"
    return SQLAlchemy(app)


def test_tenant_reaches_the_orm_the_pool_and_a_bare_stream(make):
    app, db = make(max_size=3)
    orm = with_orm(app, db)

    @app.get("/<int:tenant>")
    def view(tenant):
        orm.session.scalar(text(WHO))
        if tenant:
            db.use_settings({"role": "visitor", "app.tenant": tenant})
        seen, pool = [orm.session.scalar(text(WHO)), one(db.connection, WHO)], db.pool
        orm.session.commit()
        seen.append(orm.session.scalar(text(WHO)))
        return (" ".join({*seen, pool.query(WHO)[0][0]}) for _ in "x")

    assert [app.test_client().get(f"/{tenant}").text for tenant in (7, 0)] == ["visitor/7", "postgres/"]


@pytest.mark.parametrize("entry", ["connection", "orm"])
@pytest.mark.parametrize("sequel", ["stream", "error page"])
@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("sql", STATES)
def test_what_the_requests_sql_has_set_holds_afterwards(make, server, sql, writes, sequel, entry):
    app, db = make()
    orm = with_orm(app, db)

    def run(sql):
        return db.connection.execute(sql) if entry == "connection" else orm.session.execute(text(sql))

    @app.before_request
    def sign_in():
        run("insert into t values (1)" if writes else "select 1")
        run(sql)

    app.register_error_handler(404, lambda error: run(WHO).fetchone()[0])
    app.add_url_rule("/stream", "stream", lambda: stream_with_context(run(WHO).fetchone()[0] for _ in "x"))
    assert app.test_client().get("/" + sequel).text == STATES[sql]
    assert ids(server) == [1] * (writes and sequel == "stream" and entry == "connection")
    assert db.pool.query(WHO) == [("postgres/",)]


def test_local_tenant_reaches_the_stream_behind_a_transaction_pooler(make, server):
    with PgBouncer(server, default_pool_size=1) as bouncer:
        app, db = make(url=bouncer.conninfo(), pooler="transaction")

        @app.get("/")
        def view():
            db.connection.execute("insert into t values (1); set local role visitor; select become(7)")
            return stream_with_context(one(db.connection, WHO) for _ in "x")

        assert (app.test_client().get("/").text, ids(server)) == ("visitor/7", [1])
        assert db.pool.query(WHO) == [("postgres/",)]


def test_error_page_is_refused_a_loan_that_would_lack_the_role(make):
    app, db = make()

    @app.get("/")
    def view():
        db.connection.execute("set role visitor")
        db.connection.execute("select 1 / 0")

    @app.errorhandler(psycopg.DataError)
    def page(error):
        with pytest.raises(psycopg.ProgrammingError, match="use_settings"):
            one(db.connection, WHO)
        return "refused"

    assert app.test_client().get("/").text == "refused"


@pytest.mark.parametrize(("sql", "in_use"), [("select 1", "0"), ("select pg_advisory_lock(42)", "1")])
@pytest.mark.parametrize("is_read", [True, False])
def test_stream_keeps_its_connection_only_for_state(make, sql, in_use, is_read):
    app, db = make()

    @app.get("/")
    def view():
        db.connection.execute(sql)
        return stream_with_context(str(db.pool.metrics().in_use) for _ in "xy")

    with app.test_client().open("/", method="GET" if is_read else "HEAD") as response:
        assert response.text == in_use * 2 * is_read
    assert db.pool.metrics().in_use == 0


def test_orm_loans_count_against_the_requests_label(make):
    app, db = make(max_size=4, label_limits={"report": 1}, timeout=30)
    orm, may_end = with_orm(app, db), threading.Event()

    @app.get("/")
    def report():
        orm.session.execute(text("select 1"))
        db.pool.query("select 1")  # a second loan needs no second place
        may_end.wait()
        return ""

    requests = [in_thread(app.test_client().get, "/") for _ in range(3)]
    until(lambda: (metrics := db.pool.metrics()).in_use == 1 and metrics.held_back == 2)
    may_end.set()
    assert [request().status_code for request in requests] == [200] * 3


@pytest.mark.parametrize("sql", ["commit", "select 1; END", "rollback"])
def test_rolled_back_refuses_sql_that_would_end_its_transaction(make, server, sql):
    app, db = make()
    with db.rolled_back(app), app.app_context():
        db.connection.execute("insert into t values (1)")
        with pytest.raises(psycopg.ProgrammingError, match="rolled_back"):
            db.connection.execute(sql)
        assert one(db.connection, "select count(*) from t") == 1
    assert ids(server) == []


def test_rolled_back_undoes_the_orm_and_the_pool(make, server):
    app, db = make()
    orm = with_orm(app, db)

    @app.post("/")
    def view():
        db.use_settings({"app.tenant": 7})
        one(db.connection, "select 1")
        orm.session.execute(text("insert into t values (1)"))
        orm.session.commit()
        orm.session.execute(text("insert into t values (9)"))
        orm.session.rollback()
        db.pool.query("insert into t values (2)")
        db.pool.run(lambda conn: conn.execute("insert into t values (3)"))
        return orm.session.scalar(text(WHO))

    with db.rolled_back(app):
        assert app.test_client().post("/").text == "postgres/7"
        assert db.pool.query("select id from t order by id") == [(1,), (2,), (3,)]
        assert db.pool.query(WHO) == [("postgres/",)]
    assert ids(server) == []


@pytest.mark.parametrize(
    ("answer", "status", "rows"),
    [(lambda: ("", 500), 500, []), (lambda: abort(redirect("/")), 302, [1]), (lambda: abort(409), 409, [])],
)
def test_status_decides_the_commit(make, server, answer, status, rows):
    app, db = make()
    app.add_url_rule("/", "view", lambda: db.connection.execute("insert into t values (1)") and answer())
    assert (app.test_client().get("/").status_code, ids(server)) == (status, rows)


@pytest.mark.parametrize(
    ("method", "sql", "answer"),
    [
        ("GET", "select 1", (503, "1")),
        ("POST", "select 1", (503, None)),
        ("PUT", "delete from t", (500, None)),
    ],
)
def test_retry_is_invited_only_where_it_is_safe(make, method, sql, answer):
    app, db = make()

    @app.route("/", methods=[method])
    def view():
        db.pool.query(sql)
        with db.pool.connection():
            db.pool.query("select 1", timeout=0)

    response = app.test_client().open("/", method=method)
    assert (response.status_code, response.headers.get("Retry-After")) == answer


def test_request_that_has_committed_is_not_shed(make):
    app, db = make(max_waiting=1, timeout=30)
    has_committed, is_full = threading.Event(), threading.Event()

    @app.post("/")
    def view():
        db.pool.query("insert into t values (1)")
        has_committed.set()
        is_full.wait()
        return flask.jsonify(db.pool.query("select id from t"))

    request = in_thread(app.test_client().post, "/")
    until(has_committed.is_set)
    with db.pool.connection():
        other = in_thread(db.pool.query, "select 1")
        until(lambda: db.pool.metrics().waiting == 1)
        with pytest.raises(syncpool.TooManyRequests):
            db.pool.query("select 1")
        is_full.set()
        until(lambda: db.pool.metrics().waiting == 2)
    assert (request().json, other()) == ([[1]], [(1,)])


@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_session_keeps_its_role_and_its_lock_until_it_is_closed(make, end):
    _, db = make(max_size=2)
    engine, lock = create_engine(db.pool), text("select pg_try_advisory_lock(42)")
    with Session(engine) as first, Session(engine) as second:
        assert first.scalar(lock)
        getattr(first, end)()
        assert not second.scalar(lock)
        second.commit()
        assert db.pool.metrics().in_use == 1
        second.execute(text("set role visitor"))
        second.commit()
        assert (first.scalar(text(WHO)), second.scalar(text(WHO))) == ("postgres/", "visitor/")
        second.commit()
    assert db.pool.metrics().in_use == 0


def test_session_returns_its_connection_after_a_function_or_a_listener(make):
    _, db = make()
    with Session(create_engine(db.pool)) as session:
        event.listen(session, "after_begin", lambda _, __, conn: conn.exec_driver_sql("set role visitor"))
        session.execute(text("select become(7)"))
        session.commit()
        assert db.pool.metrics().in_use == 0


def test_session_that_outlives_its_request_takes_no_role_into_the_next(make):
    app, db = make()
    session = Session(create_engine(db.pool))

    @app.get("/<role>")
    def view(role):
        before = session.scalar(text(WHO))
        session.execute(text(f"set role {role}"))
        session.commit()
        return before

    assert [app.test_client().get("/visitor").text for _ in range(2)] == ["postgres/"] * 2


def test_session_of_a_thread_outlasts_the_request_that_began_it_but_serves_no_other(make):
    app, db = make()
    session, jobs = Session(create_engine(db.pool)), []

    def become():
        session.execute(text("set role visitor"))
        session.commit()

    def batch():
        with session.begin():
            return session.scalar(text(WHO))

    @app.get("/start")
    def start():
        in_thread(flask.copy_current_request_context(become))()
        jobs.append(flask.copy_current_request_context(batch))
        return ""

    app.get("/next")(batch)
    for other in (batch, lambda: app.test_client().get("/next").text):
        app.test_client().get("/start")
        assert [in_thread(jobs.pop())(), other()] == ["visitor/", "postgres/"]
        assert db.pool.metrics().in_use == 0


@pytest.mark.parametrize("streams", [False, True])
def test_teardown_of_the_app_context_has_the_requests_tenant(make, streams):
    app, db = make(max_size=2)
    orm, seen = with_orm(app, db), []
    app.teardown_appcontext(
        lambda error: seen.extend([orm.session.scalar(text(WHO)), one(db.connection, WHO)])
    )

    @app.get("/<int:tenant>")
    def view(tenant):
        if tenant:
            db.use_settings({"app.tenant": tenant})
        orm.session.execute(text("select 1"))
        return stream_with_context(each for each in "x") if streams else "x"

    for tenant, right in [(7, "postgres/7"), (0, "postgres/")]:
        seen.clear()
        assert app.test_client().get(f"/{tenant}").text == "x"
        assert set(seen) == {right}
    assert db.pool.metrics().in_use == 0


@pytest.mark.parametrize("options", [{"direct_passthrough": True}, {"status": 422}])
def test_any_generator_is_a_stream(make, options):
    app, db = make()

    @app.get("/")
    def view():
        db.connection.execute("set role visitor")
        return flask.Response(stream_with_context(one(db.connection, WHO).encode() for _ in "x"), **options)

    assert app.test_client().get("/").text == "visitor/"


def test_stream_begins_outside_the_views_transaction(make):
    app, db = make()

    @app.get("/")
    def view():
        db.connection.execute("select become(7)")
        return stream_with_context(db.connection.info.transaction_status.name for _ in "x")

    assert app.test_client().get("/").text == "IDLE"


def test_stream_of_a_decorated_view_has_its_settings(make):
    app, db = make()
    view = db.pool.use_settings({"app.tenant": 7})(
        lambda: stream_with_context(one(db.connection, WHO) for _ in "x")
    )
    app.add_url_rule("/", "view", view)
    assert app.test_client().get("/").text == "postgres/7"


def test_later_use_settings_prevails_over_the_views_sql_in_the_stream(make):
    app, db = make()

    @app.get("/")
    def view():
        db.connection.execute("set app.tenant = 1")
        db.use_settings({"app.tenant": 2})
        return stream_with_context(one(db.connection, WHO) for _ in "x")

    assert app.test_client().get("/").text == "postgres/2"


def test_context_inside_a_request_has_settings_of_its_own(make):
    app, db = make(max_size=3)

    def as_tenant(tenant):
        inherited = one(db.connection, WHO)
        db.use_settings({"app.tenant": tenant})
        return [inherited, one(db.connection, WHO)]

    @app.get("/")
    def view():
        db.use_settings({"app.tenant": 1})
        with app.app_context():
            seen = as_tenant(2)
        return [
            *seen,
            *in_thread(flask.copy_current_request_context(as_tenant), 3)(),
            one(db.connection, WHO),
        ]

    assert app.test_client().get("/").json == [f"postgres/{n}" for n in (1, 2, 1, 3, 1)]


@pytest.mark.parametrize("context", ["app_context", "test_request_context"])
def test_nested_contexts_begin_with_the_settings_of_the_one_around_them(make, context):
    app, db = make(max_size=3)
    with getattr(app, context)():
        db.use_settings({"role": "visitor", "app.tenant": 1})
        with app.app_context():
            seen = [one(db.connection, WHO)]
            db.use_settings({"app.tenant": 2})
            with app.app_context():
                seen.append(one(db.connection, WHO))
        seen.append(one(db.connection, WHO))
    assert seen == ["visitor/1", "visitor/2", "visitor/1"]


@pytest.mark.parametrize("context", ["app_context", "test_request_context"])
def test_request_context_that_is_pushed_for_url_for_keeps_the_tenant_and_the_lock(make, server, context):
    app, db = make()
    with getattr(app, context)(), pytest.raises(syncpool.LockLost), db.pool.lock("job"):
        db.use_settings({"app.tenant": 1})
        server.sql("select pg_terminate_backend(pid, 30000) from pg_locks where locktype = 'advisory'")
        with app.test_request_context():
            seen = one(db.connection, WHO)
            db.connection.execute("insert into t values (1)")
    assert (seen, ids(server)) == ("postgres/1", [])


@pytest.mark.parametrize("context", ["app_context", "test_request_context"])
def test_threads_that_borrow_together_share_the_contexts_transaction(make, server, context):
    app, db = make(max_size=2, min_size=0)

    def insert(n):
        db.connection.execute("insert into t values (%s)", [n])

    with getattr(app, context)():
        with db.pool.connection(), db.pool.connection():
            threads = [in_thread(contextvars.copy_context().run, insert, n) for n in (1, 2)]
            until(lambda: sum(map(is_borrowing, sys._current_frames().values())) == 2)
        for join in threads:
            join()
    assert ids(server) == [1, 2]


def is_borrowing(frame):
    return any(each.f_code is SyncPool.connection.fget.__code__ for each, _ in traceback.walk_stack(frame))


@pytest.mark.parametrize("context", ["app_context", "test_request_context"])
def test_thread_that_outlasts_its_context_is_refused_a_connection(make, context):
    app, db = make()
    with getattr(app, context)():
        copy = contextvars.copy_context()
    with pytest.raises(RuntimeError, match="has ended"):
        in_thread(copy.run, lambda: db.connection)()


def test_rolled_back_refuses_a_commit_that_follows_its_lock(make):
    app, db = make()

    @app.post("/<int:releases>")
    def view(releases):
        with db.pool.lock("job"):
            db.connection.execute("insert into t values (%s)", [releases])
            if releases:
                db.release()
        return ""

    with db.rolled_back(app):
        assert [app.test_client().post(f"/{n}").status_code for n in (0, 1, 2)] == [500, 200, 200]
        assert db.pool.query("select id from t order by id") == [(1,), (2,)]


def test_context_that_is_made_for_a_worker_takes_no_tenant_there(make):
    app, db = make(max_size=3)

    def work(context):
        with context:
            return one(db.connection, WHO)

    with app.app_context():
        db.use_settings({"app.tenant": 1})
        assert in_thread(work, app.app_context())() == "postgres/"
        with db.pool.use_settings({"role": "visitor"}):
            after_block = app.app_context()
        assert work(after_block) == "postgres/1"
        for_later = app.app_context()
    assert work(for_later) == "postgres/"


@pytest.mark.parametrize("context", ["app_context", "test_request_context"])
def test_copies_of_a_context_each_keep_their_own_tenant(make, context):
    app, db = make()
    with getattr(app, context)():
        copies = []
        for tenant in range(3):
            db.use_settings({"app.tenant": tenant})
            copies.append(contextvars.copy_context())
        in_thread(copies[1].run, db.use_settings, {"app.tenant": 9})()
        seen = [in_thread(each.run, db.pool.query, WHO)()[0][0] for each in copies]
        assert [*seen, one(db.connection, WHO)] == [f"postgres/{n}" for n in (0, 9, 2, 2)]


def test_session_keeps_its_role_if_the_reset_is_rolled_back(make):
    _, db = make()
    with Session(create_engine(db.pool)) as session:
        for sql, end in [("set role visitor", session.commit), ("reset role", session.rollback)]:
            session.execute(text(sql))
            end()
        assert session.scalar(text(WHO)) == "visitor/"
        session.execute(text("reset role"))
        session.commit()
        assert db.pool.metrics().in_use == 0


def test_job_that_loops_over_tenants_keeps_only_the_last(make):
    app, db = make()
    with app.app_context():
        db.use_settings({"role": "visitor"})
        for tenant in range(100):
            db.use_settings({"app.tenant": tenant})
        assert (one(db.connection, WHO), len(current_scope().layers)) == ("visitor/99", 2)
        assert len(own_calls.get()) == 2


def test_tenant_that_is_set_after_many_other_calls_reaches_the_stream(make):
    app, db = make()

    @app.get("/")
    def view():
        for number in range(40):
            db.connection.execute(f"select cbrt({number})")
        db.connection.execute("select become(7)")
        return stream_with_context(one(db.connection, WHO) for _ in "x")

    assert app.test_client().get("/").text == "postgres/7"


@pytest.mark.parametrize(
    "respond",
    [
        lambda body: body,
        lambda body: (body, 200),
        flask.Response,
        lambda body: flask.Response(flask.stream_with_context(body)),
    ],
    ids=["generator", "tuple", "response", "with context"],
)
def test_decorator_covers_a_stream_in_an_app_without_the_extension(pool, respond):
    app, seen = flask.Flask(__name__), []

    def tenant():
        return pool.query("select current_setting('app.tenant', true)")[0][0]

    def body():
        try:
            while True:
                yield tenant()
        finally:
            seen.append(tenant())

    app.add_url_rule("/", "view", pool.use_settings({"app.tenant": 7})(lambda: respond(body())))
    with app.test_client().get("/") as response:
        chunks = response.iter_encoded()
        seen += [next(chunks), tenant(), next(chunks)]
    assert seen == [b"7", "", b"7", "7"]


@pytest.mark.parametrize("wrap", [iter, stream_with_context])
@pytest.mark.parametrize("is_decorated", [False, True])
def test_generator_that_the_view_has_started_keeps_its_block(make, wrap, is_decorated):
    app, db = make()
    pool = db.pool

    def rows():
        with pool.use_settings({"app.tenant": "inner"}):
            yield pool.query(WHO)[0][0] + " "
            yield pool.query(WHO)[0][0] + " "
        yield pool.query(WHO)[0][0]

    def view():
        body = rows()
        return flask.Response(wrap(itertools.chain([next(body)], body)))

    app.before_request(lambda: db.use_settings({"app.tenant": "request"}))
    app.get("/")(pool.use_settings({"role": "visitor"})(view) if is_decorated else view)
    role = "visitor" if is_decorated else "postgres"
    assert app.test_client().get("/").text == f"{role}/inner {role}/inner {role}/request"
    assert pool.query(WHO) == [("postgres/",)]


def test_generator_that_a_request_leaves_half_read_leaves_no_tenant_on_the_thread(make):
    app, db = make()

    def rows():
        with db.pool.use_settings({"work_mem": "8MB"}):
            yield "x"

    body = rows()
    app.get("/")(lambda: db.use_settings({"app.tenant": 7}) or next(body))
    assert app.test_client().get("/").text == "x"
    assert db.pool.query(WHO) == [("postgres/",)]
    body.close()


def test_end_of_a_stream_leaves_its_readers_block_in_force(make):
    app, db = make()
    app.get("/")(lambda: (chunk for chunk in "ab"))
    with app.test_client() as client:  # which keeps the request's context
        response = client.get("/")
        with db.pool.use_settings({"app.tenant": 7}):
            assert response.text == "ab"
            assert db.pool.query(WHO) == [("postgres/7",)]
