"""An engine over a pool."""

import ipaddress
import json
from contextlib import ExitStack
from decimal import Decimal
from functools import partial

import psycopg
import pytest
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb
from psycopg.types.string import TextLoader
from sqlalchemy import orm, text
from sqlalchemy.dialects.postgresql import HSTORE, JSON, JSONB

import syncpool
from syncpool.sqlalchemy import create_engine, engine_options

from ..helpers import PATIENCE, assert_whole, ids, in_thread, one, run_python, sleeping, terminate
from .conftest import scalar

pytestmark = pytest.mark.usefixtures("table")
PID = text("select pg_backend_pid()")
INSERT = text("insert into t values (1)")


class Base(orm.DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "t"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    later: orm.Mapped[int | None]


def test_the_orm_works_from_many_threads_whatever_the_pools_kwargs(make_pool, server):
    kwargs = {"autocommit": True, "row_factory": dict_row, "cursor_factory": psycopg.RawCursor}
    pool = make_pool(max_size=2, timeout=30, kwargs=kwargs)
    engine = create_engine(pool)

    def work(number):
        with orm.Session(engine) as session:
            session.add(Row(id=number))
            session.commit()
            session.add(Row(id=number + 100))
            session.flush()
            return session.get(Row, number).id

    assert [result() for result in [in_thread(work, n) for n in range(8)]] == ids(server) == list(range(8))
    with orm.Session(engine) as session:
        assert len(list(session.scalars(sa.select(Row).execution_options(yield_per=3)))) == 8
    assert pool.metrics().connects <= 2
    assert pool.query("select $1::int as n", [1]) == [{"n": 1}]


def test_a_borrower_sees_nothing_of_the_last_and_a_kept_connection_is_dead(pool):
    engine = create_engine(pool)
    with engine.begin() as conn:
        conn.execute(text("set application_name = 'left'"))
        pid, kept = conn.scalar(PID), conn.connection.driver_connection
    with engine.connect() as conn:
        assert (conn.scalar(PID), conn.scalar(text("show application_name")).split("@")[0]) == (
            pid,
            pool.name,
        )
        assert len(conn.connection.driver_connection._notice_handlers) == 1
        with pytest.raises(psycopg.InterfaceError):
            kept.execute("select 1")


@pytest.mark.parametrize("kind", [JSON, JSONB])
def test_json_options_apply_to_their_engine_alone(pool, kind):
    engine = create_engine(
        pool,
        json_serializer=partial(json.dumps, default=float),
        json_deserializer=partial(json.loads, parse_float=Decimal),
    )
    for _ in range(2):
        assert scalar(engine, sa.select(sa.cast({"a": Decimal("0.1")}, kind))) == {"a": Decimal("0.1")}
    assert scalar(create_engine(pool), sa.select(sa.cast({"a": 0.1}, kind))) == {"a": 0.1}
    with pytest.raises(TypeError, match="Decimal"):
        pool.query("select %s", [Jsonb(Decimal(1))])


def test_hstore_inet_and_the_pools_own_adapters_work_on_every_loan(make_pool, server):
    server.sql("create extension if not exists hstore")
    pool = make_pool(configure=lambda conn: conn.adapters.register_loader("date", TextLoader))
    engine = create_engine(pool, native_inet_types=False)
    for _ in range(2):
        assert scalar(engine, sa.select(sa.cast({"a": "b"}, HSTORE))) == {"a": "b"}
        assert scalar(engine, "select '192.0.2.1'::inet") == "192.0.2.1"
        assert scalar(engine, "select '2030-01-01'::date") == "2030-01-01"
    assert pool.query("select '192.0.2.1'::inet") == [(ipaddress.ip_address("192.0.2.1"),)]
    server.sql("drop extension hstore")


def test_isolation_levels_last_for_one_loan(pool, server):
    engine, level = create_engine(pool, isolation_level="REPEATABLE READ"), "show transaction_isolation"
    assert scalar(engine.execution_options(isolation_level="SERIALIZABLE"), level) == "serializable"
    assert scalar(engine.execution_options(postgresql_readonly=True), "show transaction_read_only") == "on"
    assert scalar(engine, level) == "repeatable read"
    with pool.connection() as conn:
        assert one(conn, level) == "read committed"
    with create_engine(pool, isolation_level="AUTOCOMMIT").connect() as conn:
        conn.execute(INSERT)
    assert (ids(server), pool.metrics().connects) == ([1], 1)


@pytest.mark.parametrize("soft", [False, True])
def test_an_invalidated_connection_is_replaced(pool, soft):
    engine = create_engine(pool)
    engine.dispose()
    with engine.connect() as conn:
        pid = conn.scalar(PID)
        conn.connection.invalidate(soft=True) if soft else conn.invalidate()
    assert scalar(engine, PID) != pid
    assert_whole(pool)


def test_a_connection_that_dies_idle_or_on_loan_costs_no_slot(pool, server):
    engine = create_engine(pool)
    terminate(server, scalar(engine, PID))
    with engine.connect() as conn:
        terminate(server, conn.scalar(PID))
        with pytest.raises(sa.exc.OperationalError) as caught:
            conn.scalar(PID)
        assert caught.value.connection_invalidated
        conn.rollback()
        assert conn.scalar(text("select 1")) == 1
    assert_whole(pool)


def test_a_commit_lost_in_flight_is_unknown(make_pool, relay, server):
    server.sql(
        "create or replace function dawdle() returns trigger language plpgsql "
        "as 'begin perform pg_sleep(60); return null; end';"
        "create constraint trigger slow after insert on t initially deferred "
        "for each row execute function dawdle()"
    )
    engine = create_engine(make_pool(relay.conninfo))

    def write():
        with engine.begin() as conn:
            conn.execute(INSERT)

    result = in_thread(write)
    pids = sleeping(server)
    relay.drop()
    with pytest.raises(sa.exc.OperationalError) as caught:
        result()
    terminate(server, *pids)
    assert isinstance(caught.value.orig, syncpool.CommitOutcomeUnknown)


@pytest.mark.long
def test_a_forked_child_leaves_its_parents_transaction_alone(server):
    program = """
        import gc, os, sys, warnings, syncpool
        from sqlalchemy import text

        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        engine = syncpool.sqlalchemy.create_engine(syncpool.ConnectionPool(sys.argv[1]))
        conn = engine.connect()
        conn.execute(text("insert into t values (1)"))
        if not os.fork():
            del conn
            gc.collect()
            with engine.begin() as conn:
                conn.execute(text("insert into t values (2)"))
            sys.exit()
        os.wait()
        conn.commit()
        conn.close()
    """
    run_python(program, server.conninfo())
    assert ids(server) == [1, 2]


def test_flask_sqlalchemy_returns_its_loan_and_a_full_pool_is_a_503(server):
    app = Flask("shop")
    app.config.update(SYNCPOOL_URL=server.conninfo(), SYNCPOOL_MAX_SIZE=1)
    with syncpool.flask.SyncPool(app).pool as pool:
        app.config["SQLALCHEMY_ENGINE_OPTIONS"] = engine_options(pool)
        db = SQLAlchemy(app)
        app.add_url_rule("/", "view", lambda: [db.session.scalar(text("select 1"))])
        assert (app.test_client().get("/").json, pool.metrics().in_use) == ([1], 0)
        with pool.connection():
            pool._handle.options.timeout = 0.01
            response = app.test_client().get("/")
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")


def test_a_url_left_in_flask_sqlalchemy_is_named(make_pool, server):
    app = Flask("shop")
    app.config["SQLALCHEMY_DATABASE_URI"] = f"postgresql+psycopg://{server.host}:{server.port}"
    app.config["SQLALCHEMY_ENGINE_OPTIONS"] = engine_options(make_pool())
    db = SQLAlchemy(app)
    with app.app_context(), pytest.raises(Exception, match="leave_the_engine_url_unset"):
        db.engine.connect()


def test_a_connect_listeners_set_holds_for_every_loan_of_its_engine_alone(pool, caplog):
    engine = create_engine(pool)
    sa.event.listen(engine, "connect", lambda conn, record: conn.execute("set work_mem = '7MB'"))
    assert [scalar(engine, "show work_mem") for _ in range(5)] == ["7MB"] * 5
    assert pool.query("show work_mem") != [("7MB",)]
    assert (pool.metrics().connects, caplog.messages) == (1, [])


def test_a_do_connect_listener_that_changes_the_arguments_is_refused(pool):
    engine = create_engine(pool)

    @sa.event.listens_for(engine, "do_connect")
    def add_token(dialect, record, args, kwargs):
        kwargs["password"] = "token"

    with pytest.raises(TypeError, match="connect arguments: give them to the pool"):
        engine.connect()
    assert_whole(pool)


def test_what_the_engine_cannot_honour_is_refused(make_pool):
    with pytest.raises(TypeError, match="set 'max_size' on the pool"):
        create_engine(make_pool(), pool_size=5)
    with pytest.raises(TypeError, match=r"ConnectionPool, not a str$"):
        create_engine("postgresql://app:sesame@db.invalid")
    with pytest.raises(ValueError, match="close_returns"):
        create_engine(make_pool(close_returns=True))
    with pytest.raises(TypeError, match="replica=True needs a syncpool"):
        create_engine(make_pool(), replica=True)
    options = engine_options(make_pool()) | {"url": "postgresql+syncpool://db.invalid"}
    with pytest.raises(TypeError, match="would ignore its URL"):
        sa.create_engine(**options).connect()


@pytest.fixture
def slow_cancels_cut_nothing(monkeypatch):
    monkeypatch.setattr("syncpool._session.deadline.GRACE", PATIENCE)


def test_a_deadline_rolls_back_and_keeps_the_connection(pool, server, slow_cancels_cut_nothing):
    engine = create_engine(pool)
    with orm.Session(engine) as session:
        pid = session.scalar(PID)
        session.execute(INSERT)
        with pytest.raises(sa.exc.OperationalError) as caught, syncpool.deadline(0.05):
            session.execute(text("select pg_sleep(600)"))
        assert isinstance(caught.value.orig, syncpool.DeadlineExceeded)
        assert not caught.value.connection_invalidated
        session.rollback()
        session.execute(INSERT)
        with pytest.raises(sa.exc.OperationalError) as caught, syncpool.deadline(0):
            session.commit()
        assert isinstance(caught.value.orig, syncpool.DeadlineExceeded)
        session.rollback()
        assert (session.scalar(PID), ids(server)) == (pid, [])


def test_a_transaction_outlives_a_deadline_in_its_savepoint(pool, server, slow_cancels_cut_nothing):
    with create_engine(pool).begin() as conn:
        conn.execute(INSERT)
        with pytest.raises(sa.exc.OperationalError), ExitStack() as stack:
            savepoint = conn.begin_nested()
            stack.enter_context(syncpool.deadline(0.05))
            stack.enter_context(savepoint)  # so it is rolled back after the deadline, and inside it
            conn.execute(text("insert into t select 2 from pg_sleep(600)"))
    assert ids(server) == [1]


def test_return_of_an_open_transaction_logs_nothing(pool, caplog):
    raw = create_engine(pool).raw_connection()
    raw.cursor().execute("select 1")
    raw.close()
    assert (pool.metrics().in_use, caplog.messages) == (0, [])


def test_what_is_set_up_inside_rolled_back_is_not_relied_on_after_it(server):
    app = Flask("shop")
    app.config.update(SYNCPOOL_URL=server.conninfo(), SYNCPOOL_MAX_SIZE=1)
    app.config["SYNCPOOL_KWARGS"] = {"autocommit": True}
    db = syncpool.flask.SyncPool(app)
    with db.pool:
        engine = create_engine(db.pool)
        with db.rolled_back(), engine.begin() as conn:
            conn.execute(INSERT)
        with engine.connect() as conn:
            conn.execute(INSERT)
            conn.rollback()
    assert ids(server) == []


def test_a_connect_listeners_settings_and_a_tenant_hold_inside_rolled_back(server):
    app = Flask("shop")
    app.config.update(SYNCPOOL_URL=server.conninfo(), SYNCPOOL_MAX_SIZE=1)
    db = syncpool.flask.SyncPool(app)
    show = "select current_setting('work_mem') || current_setting('app.tenant')"
    with db.pool:
        engine = create_engine(db.pool)
        sa.event.listen(
            engine, "connect", lambda conn, _: conn.execute("set work_mem = '7MB'; set app.tenant = 0")
        )
        assert scalar(engine, show) == "7MB0"
        with db.rolled_back(), db.pool.use_settings({"app.tenant": 7}):
            assert [scalar(engine, show) for _ in range(2)] == ["7MB7"] * 2
