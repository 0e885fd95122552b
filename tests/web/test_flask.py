"""Each app stands for a worker. `max_lag` is so long that only a token keeps a read off the standby."""

import psycopg
import pytest
from flask import Flask, abort

from syncpool import PoolTimeout
from syncpool.flask import SyncPool
from syncpool.sqlalchemy import create_engine
from tests.testbed.server import free_port

from ..helpers import ids, one, run_python, terminate, until
from .helpers import pause_once_fit

COOKIE = "syncpool_position"
STALE, FRESH = [True, 0], [False, 1]


def look(db):
    return list(db.replica.execute("select pg_is_in_recovery(), count(*) from t").fetchone())


@pytest.fixture
def worker(paused):
    made = []

    def make(view=None, **keys):
        app, db = Flask("worker"), SyncPool()
        usual = {"URL": paused.primary.conninfo(), "REPLICAS": [paused.standby.conninfo()], "MAX_SIZE": 1}
        keys = {**usual, "MAX_LAG": "600", **keys}
        app.config.update({f"SYNCPOOL_{key}": value for key, value in keys.items()})
        db.init_app(app)
        app.add_url_rule("/", "look", lambda: look(db))
        app.add_url_rule("/view", "view", lambda: view(db))
        with app.app_context():
            made.append(db.router or db.pool)
            if keys["REPLICAS"] == usual["REPLICAS"]:
                pause_once_fit(db.router, paused.standby.conninfo())
        client = app.test_client()
        client.db = db
        return client

    yield make
    for each in made:
        each.close(0)


def write(db):
    db.connection.execute("insert into t values (1)")
    return "written"


def test_a_writer_reads_their_write_from_another_worker(paused, worker):
    writer, reader = worker(write), worker()
    writer.get("/view")
    cookie = writer.get_cookie(COOKIE)
    assert (cookie.http_only, cookie.same_site, cookie.max_age) == (True, "Lax", 634)
    assert reader.get("/").json == STALE
    reader.set_cookie(COOKIE, cookie.value)
    response = reader.get("/")
    assert (response.json, response.headers.get("Set-Cookie")) == (FRESH, None)
    paused.standby.sql("select pg_wal_replay_resume()")
    until(lambda: reader.get("/").json == [True, 1])


@pytest.mark.parametrize("cookie", [True, False])
def test_a_request_reads_its_own_write(worker, cookie):
    def view(db):
        before = look(db)
        write(db)
        during = look(db)
        db.release()
        return [before, during, look(db)]

    response = worker(view, REPLICA_COOKIE=cookie).get("/view")
    assert response.json == [STALE, FRESH, FRESH]
    assert ("Set-Cookie" in response.headers) is cookie


@pytest.mark.parametrize("value", ["", "junk", "9.1.1.1", "1.é.1.1", "1" * 3000])
def test_a_bad_cookie_means_the_primary(worker, value):
    def view(db):
        assert look(db) == [False, 0]
        return write(db)  # the pool has one connection, so the read's must have gone back

    client = worker(view, REPLICA_FALLBACK=False)
    client.set_cookie(COOKIE, value)
    assert client.get("/view").text == "written"


def test_what_was_committed_before_an_error_is_read(paused, worker):
    def view(db):
        write(db)
        db.connection.commit()
        db.connection.execute("insert into t values (2)")
        abort(409)

    client = worker(view)
    assert (client.get("/view").status_code, client.get("/").json) == (409, FRESH)


@pytest.mark.parametrize("statement", ["insert into t values (1, 1), (2, 1)", "select 1/0"])
def test_a_failed_commit_is_still_a_500(paused, worker, statement):
    def view(db):
        try:
            db.connection.execute(statement)
        except psycopg.DataError:
            return "swallowed"
        return "written"

    assert (worker(view).get("/view").status_code, ids(paused.primary)) == (500, [])


def test_a_commit_stands_when_its_token_is_lost(paused, worker):
    def view(db):
        write(db)
        conn = db.connection
        commit = conn.commit
        conn.commit = lambda: (commit(), terminate(paused.primary, conn.info.backend_pid))
        return "written"

    client = worker(view)
    assert (client.get("/view").text, client.get_cookie(COOKIE).value) == ("written", "1.0.0.0")
    assert client.get("/").json == FRESH


def test_no_replica_is_a_503(worker):
    url = f"postgresql://127.0.0.1:{free_port()}/"
    response = worker(REPLICAS=url, REPLICA_FALLBACK="no").get("/")
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")


@pytest.mark.parametrize("keys", [{}, {"REPLICAS": ""}], ids=["replicas", "none"])
def test_reads_are_read_only_and_have_the_requests_settings(worker, keys):
    client = worker(**keys)
    db = client.db
    with client.application.app_context():
        assert (db.router is None) is bool(keys)
        db.use_settings({"app.tenant": 7})
        assert one(db.replica, "select current_setting('app.tenant')") == "7"
        db.use_settings({"app.tenant": 8})
        assert one(db.replica, "select current_setting('app.tenant')") == "8"
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            db.replica.execute("insert into t values (1)")


def test_reads_see_a_tests_work(paused, worker):
    client = worker(write)
    with client.db.rolled_back(client.application):
        client.get("/view")
        assert client.get("/").json == FRESH
    assert ids(paused.primary) == []


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("postgresql://a/db postgres://b/db", 2),
        ("postgresql://a/db?options=-csearch_path%3Dx,y, postgresql://b/db,", 2),
        ('["host=a", "host=b"]', 2),
        ("host=a dbname=db", 1),
    ],
)
def test_replicas_as_text(text, count):
    app = Flask("shop")
    app.config.update(SYNCPOOL_URL="host=db.invalid", SYNCPOOL_REPLICAS=text)
    db = SyncPool(app)
    assert (len(db.router.metrics().replicas), db.router.pool) == (count, db.pool)


@pytest.mark.parametrize(
    ("key", "value"),
    [("REPLICAS", "db2"), ("REPLICAS", "['a']"), ("REPLICAS", 5), ("MAX_LAG", "2x"), ("REPLICA_COOKIE", "x")],
)
def test_a_mistake_names_its_key(key, value):
    app = Flask("shop")
    app.config.update({"SYNCPOOL_URL": "host=a", "SYNCPOOL_REPLICAS": "host=b", f"SYNCPOOL_{key}": value})
    with pytest.raises(ValueError, match=f"SYNCPOOL_{key}"):
        SyncPool(app)


@pytest.mark.long
def test_the_example_shows_an_entry_to_its_author_first(paused):
    def run(source):
        start = "from examples.replica_reads import *; app = create_app(); client = app.test_client()\n"
        keys = {"URL": paused.primary.conninfo(), "REPLICAS": paused.standby.conninfo(), "MAX_LAG": "600"}
        keys["DEADLINE"] = "60s"  # for a busy machine
        return run_python(start + source, **{f"FLASK_SYNCPOOL_{key}": value for key, value in keys.items()})

    paused.standby.sql("select pg_wal_replay_resume()")
    run("assert app.test_cli_runner().invoke(args=['init']).exit_code == 0")
    paused.catch_up()
    shown = run(
        "import subprocess, sys\n"
        "if sys.argv[1:]:\n"
        "    client.post('/entries', data=dict(text='Hi'))\n"
        f"    sys.exit(print(client.get_cookie({COOKIE!r}).value))\n"
        "from tests.web.helpers import pause_once_fit\n"
        f"with app.app_context(): pause_once_fit(db.router, {paused.standby.conninfo()!r})\n"
        "token = subprocess.check_output([*sys.orig_argv, 'writer'], text=True).strip()\n"
        "print(client.get('/entries').json, client.get('/replicas').json[0]['role'])\n"
        f"client.set_cookie({COOKIE!r}, token); print(client.get('/entries').json)"
    )
    assert shown.splitlines() == [
        "{'entries': [], 'from': 'replica'} replica",
        "{'entries': ['Hi'], 'from': 'primary'}",
    ]


@pytest.mark.parametrize("way", ["query", "connection", "run", "engine"])
def test_a_write_by_any_entry_point_is_read_in_its_request_and_in_the_next(worker, way):
    def view(db):
        assert look(db) == STALE
        insert = "insert into t values (1)"
        if way == "query":
            db.pool.query(insert)
        elif way == "run":
            db.pool.run(lambda conn: conn.execute(insert))
        elif way == "connection":
            with db.pool.connection() as conn:
                conn.execute(insert)
        else:
            with create_engine(db.pool).begin() as conn:
                conn.exec_driver_sql(insert)
        return look(db)

    client = worker(view)
    assert client.get("/view").json == client.get("/").json == FRESH


def test_a_request_that_only_reads_from_the_primary_sets_no_cookie(worker):
    client = worker(lambda db: [one(db.connection, "select count(*) from t")])
    assert "Set-Cookie" not in client.get("/view").headers


def test_app_contexts_inside_a_block_read_what_the_block_has_committed(paused, worker):
    client = worker()
    app, db = client.application, client.db
    with app.app_context():
        router = db.router
    with router.use_settings({"app.tenant": 7}):
        with app.app_context():
            assert look(db) == STALE
            write(db)
        with router.replica() as conn:
            assert one(conn, "select count(*) from t") == 1
        with app.app_context():
            assert look(db) == FRESH
    with app.app_context():
        assert look(db) == STALE


def test_a_request_counts_once_under_the_limit_of_each_server(worker):
    def view(db):
        for first in db.router.replica, db.router.primary:
            with first(), db.router.replica(0.5) as second:
                assert one(second, "select pg_is_in_recovery()")
                with pytest.raises(PoolTimeout, match=r"replica-1.*label_limits"):
                    db.router.replica(0.05, label="view").__enter__()
        with db.router.replica(), db.router.primary(), pytest.raises(PoolTimeout, match="label_limits"):
            db.pool.getconn(0, label="view")
        return "served"

    client = worker(view, MAX_SIZE=3, LABEL_LIMITS={"view": 1})
    client.application.testing = True
    assert client.get("/view").text == "served"
