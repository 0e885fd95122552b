"""An engine that is made from a URL alone."""

import gc
from types import SimpleNamespace

import psycopg
import pytest
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import event, text

import syncpool
from syncpool.sqlalchemy import create_engine
from tests.testbed import PgBouncer

from ..helpers import backends, run_python, until
from .conftest import scalar, url_of

PID = text("select pg_backend_pid()")


def test_url_works_with_no_import(server):
    program = """
        import sys, sqlalchemy
        with sqlalchemy.create_engine(sys.argv[1]).connect() as conn:
            print(conn.scalar(sqlalchemy.text("select 1")), type(conn.engine.pool.syncpool).__name__)
    """
    assert run_python(program, url_of(server).render_as_string(False)).split() == ["1", "ConnectionPool"]


def test_flask_sqlalchemy_needs_only_its_uri(server):
    app = Flask("shop")
    app.config["SQLALCHEMY_DATABASE_URI"] = url_of(server).render_as_string(False)
    app.config["SQLALCHEMY_ENGINE_OPTIONS"] = {"pool_size": 2, "max_overflow": 1}
    db = SQLAlchemy(app)
    with app.app_context(), db.engine.pool.syncpool as pool:
        assert (db.session.scalar(text("select 1")), pool.max_size) == (1, 3)
        db.session.close()


@pytest.mark.parametrize("poolclass", [sa.NullPool, sa.QueuePool])
def test_engine_from_config_works_as_alembic_calls_it(server, poolclass):
    url = url_of(server, query={"settings.work_mem": "7MB"}).render_as_string(False)
    engine = sa.engine_from_config({"sqlalchemy.url": url}, poolclass=poolclass)
    assert scalar(engine, "show work_mem") == "7MB"
    assert engine.pool.checkedin() == (poolclass is sa.QueuePool)
    engine.dispose()


def test_a_dropped_engine_closes_its_connections(server):
    scalar(sa.create_engine(url_of(server)), PID)
    until(lambda: gc.collect() >= 0 and not backends(server))


def test_an_engines_url_makes_another(by_url, server):
    engine = by_url({"settings.work_mem": "7MB"})
    assert scalar(by_url(url=engine.url), "show work_mem") == "7MB"


def test_a_shared_engines_url_leads_to_the_same_pool_or_is_refused(make_pool):
    engine = create_engine(make_pool(settings={"work_mem": "7MB"}))
    for _ in range(2):  # the first loan adds the server's address
        for url in (engine.url, str(engine.url)):
            assert scalar(sa.create_engine(url), "show work_mem") == "7MB"
        assert scalar(sa.create_engine(engine.url, poolclass=sa.NullPool), "show work_mem") == "7MB"
    for url, options in [
        (engine.url.set(database="other"), {}),
        (engine.url, {"pool_size": 3}),
        (engine.url, {"connect_args": {"user": "other"}}),
    ]:
        with pytest.raises(TypeError, match="would ignore"):
            sa.create_engine(url, **options)
    with pytest.raises(ValueError, match="another process"):
        sa.create_engine(engine.url.set(query={"borrow_from": "0"}))


@pytest.mark.parametrize(
    ("options", "query", "wanted"),
    [
        ({}, {}, {"max_size": 15, "most_idle": 5, "min_size": 0, "timeout": 30, "max_idle": float("inf")}),
        ({"pool_size": 3, "max_overflow": 0, "pool_timeout": 0.5}, {}, {"max_size": 3, "timeout": 0.5}),
        ({"max_overflow": -1}, {}, {"max_size": 100_000, "most_idle": 5}),
        ({"pool_size": 0}, {}, {"max_size": 100_000, "most_idle": 100_000}),
        ({"pool_recycle": 60, "pool_pre_ping": True}, {}, {"max_lifetime": 60, "ping_after": 0}),
        ({}, {"max_size": "4", "timeout": "500ms"}, {"max_size": 4, "most_idle": 4, "timeout": 0.5}),
        ({}, {"min_size": "8"}, {"min_size": 8, "most_idle": 8}),
        ({}, {"settings": '{"a.b": 1}', "settings.c.d": "2"}, {"settings": {"a.b": "1", "c.d": "2"}}),
        ({}, {"settings__a.b": "1", "label_limits.GET /x": "2"}, {"settings": {"a.b": "1"}}),
        ({}, {"reset_session": "off", "pooler": "session"}, {"reset_session": False}),
    ],
)
def test_options_reach_the_pool(by_url, options, query, wanted):
    found = vars(by_url(query, **options).pool.syncpool._handle.options)
    assert {name: found[name] for name in wanted} == wanted


@pytest.mark.parametrize(
    ("options", "query", "cause"),
    [
        ({"pool_size": 3}, {"max_size": "4"}, "but not both"),
        ({}, {"max_size": "many"}, "max_size must be an int"),
        ({}, {"max_size": ("1", "2")}, "more than once"),
        ({}, {"timeout.x": "1"}, "not a dict"),
        ({}, {"open": "true"}, "opens on first use"),
        ({}, {"failover": "maybe"}, "true or false"),
        ({}, {"grace": "1"}, "FailoverPool"),
        ({"poolclass": sa.StaticPool}, {}, "StaticPool"),
    ],
)
def test_an_option_that_cannot_work_is_refused(by_url, options, query, cause):
    with pytest.raises((TypeError, ValueError, sa.exc.ArgumentError), match=cause):
        by_url(query, **options)


def test_an_unknown_key_in_the_url_is_named(by_url):
    with pytest.raises(sa.exc.OperationalError, match="pool_size"):
        by_url({"pool_size": "3"}).connect()


def test_an_async_engine_is_refused(server):
    with pytest.raises(sa.exc.ArgumentError, match="synchronous"):
        sa.create_engine(url_of(server), _is_async=True)


def test_pool_recycle_replaces_an_old_connection(by_url, clock):
    engine = by_url(pool_recycle=60)
    pid = scalar(engine, PID)
    clock.tick(50)
    assert scalar(engine, PID) == pid
    clock.tick(11)
    assert scalar(engine, PID) != pid


def test_connect_args_and_the_urls_own_reach_the_connection(by_url):
    engine = by_url(
        {"application_name": "shop", "prepare_threshold": "none"}, connect_args={"options": "-c work_mem=7MB"}
    )
    with engine.connect() as conn:
        found = conn.execute(text("select current_setting('application_name'), current_setting('work_mem')"))
        assert (found.one(), conn.connection.prepare_threshold) == (("shop", "7MB"), None)


@pytest.mark.parametrize("failover", ["false", "true"])
def test_do_connect_gives_each_connect_its_arguments(by_url, role, failover):
    engine, login = by_url({"failover": failover}), {}

    @event.listens_for(engine, "do_connect")
    def add_token(dialect, record, args, kwargs):
        kwargs.update(login)
        record.info["user"] = kwargs["user"]

    assert scalar(engine, "select current_user") == "postgres"
    login.update(user=role, password="sesame")
    engine.dispose()
    with engine.connect() as conn:
        assert (conn.scalar(text("select current_user")), conn.info) == (role, {"user": role})


@pytest.mark.parametrize("hook", ["creator", "do_connect"])
def test_a_connection_that_the_application_makes_is_pooled_and_reset(by_url, server, hook):
    made = []

    def connect(*args):
        made.append(psycopg.connect(server.conninfo(application_name="own")))
        return made[-1]

    engine = by_url(creator=lambda: connect()) if hook == "creator" else by_url()
    if hook == "do_connect":
        event.listen(engine, "do_connect", connect)
    with engine.begin() as conn:
        conn.execute(text("set application_name = 'left'"))
    assert (scalar(engine, "show application_name"), len(made)) == ("own", 1)


def test_a_connection_that_the_pool_cannot_use_is_refused(by_url, server):
    class Mine(psycopg.Connection):
        pass

    with pytest.raises(sa.exc.OperationalError, match="connection_class="):
        by_url(creator=lambda: Mine.connect(server.conninfo())).connect()
    with pytest.raises(sa.exc.OperationalError, match="failover=true"):
        by_url({"failover": "true"}, creator=lambda: psycopg.connect(server.conninfo())).connect()


def test_a_wrong_password_reaches_handle_error_at_once(by_url, server, role):
    engine, seen = by_url(url=url_of(server, username=role, password="wrong")), []
    event.listen(engine, "handle_error", lambda context: seen.append(type(context.original_exception)))
    with pytest.raises(sa.exc.OperationalError):
        engine.connect()
    assert issubclass(seen[0], syncpool.ConnectionRejected)


def test_behind_a_transaction_pooler_settings_hold_and_a_sessions_set_is_refused(by_url, server):
    with PgBouncer(server, mode="transaction") as bouncer:
        query = {"pooler": "transaction", "settings.work_mem": "7MB"}
        engine, other = (by_url(url=url_of(server, port=bouncer.port, query=query)) for _ in range(2))
        event.listen(engine, "connect", lambda conn, record: conn.execute("set local app.region = 'eu'"))
        show = "select current_setting('work_mem') || current_setting('app.region')"
        assert [scalar(engine, show) for _ in range(3)] == ["7MBeu"] * 3
        event.listen(other, "connect", lambda conn, record: conn.execute("set app.region = 'eu'"))
        with pytest.raises(sa.exc.ProgrammingError, match="SET LOCAL"):
            other.connect()
        engine.dispose()


def test_a_module_that_wraps_psycopg_makes_the_connections(by_url, make_pool):
    def connect(*args, **kwargs):
        return psycopg.connect(*args, **kwargs, application_name="wrapped")

    module = SimpleNamespace(**vars(psycopg) | {"connect": connect})
    assert scalar(by_url(module=module), "show application_name") == "wrapped"
    with pytest.raises(TypeError, match="would ignore"):
        create_engine(make_pool(), module=module)


def test_a_listeners_malformed_conninfo_is_rejected_and_not_quoted(by_url):
    engine = by_url(pool_timeout=1)
    event.listen(engine, "do_connect", lambda dialect, record, args, kwargs: args.append("sesame"))
    with pytest.raises(sa.exc.OperationalError) as caught:
        engine.connect()
    assert isinstance(caught.value.orig, syncpool.ConnectionRejected) and "sesame" not in str(caught.value)


@pytest.mark.long
@pytest.mark.parametrize("close", [None, False, True])
def test_a_forked_child_has_connections_of_its_own_with_or_without_dispose(server, close):
    program = f"""
        import os, sys, warnings, sqlalchemy

        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        engine = sqlalchemy.create_engine(sys.argv[1])

        def print_pid():
            with engine.connect() as conn:
                print(conn.scalar(sqlalchemy.text("select pg_backend_pid()")), flush=True)

        print_pid()
        if os.fork():
            os.wait()
        elif {close} is not None:
            engine.dispose(close={close})
        print_pid()
    """
    before, child, after = run_python(program, url_of(server).render_as_string(False)).split()
    assert before == after != child
