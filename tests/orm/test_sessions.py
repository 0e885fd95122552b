"""A session keeps what its own SQL has left on a connection, until it is closed."""

import flask
import pytest
from sqlalchemy import Column, Integer, event, exc, func, select, text
from sqlalchemy.exc import InvalidRequestError
from sqlalchemy.orm import DeclarativeBase, Session

from syncpool.flask import SyncPool
from syncpool.sqlalchemy import run

pytestmark = pytest.mark.usefixtures("table")
PATH, LOCKS = (
    text("show search_path"),
    "select objid::int from pg_locks where locktype = 'advisory' order by 1",
)


class Base(DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "t"
    id = Column(Integer, primary_key=True)


def test_state_outlasts_a_block_whose_flush_fails(make_engine, server):
    server.sql("insert into t values (1)")
    with Session(make_engine()) as session:
        with session.begin():
            session.execute(text("set search_path = public, acme; select pg_advisory_lock(1)"))
        with pytest.raises(exc.IntegrityError), session.begin():
            session.add(Row(id=1))
            session.flush()
        assert (session.scalar(PATH), server.sql(LOCKS)) == ("public, acme", [(1,)])


@pytest.mark.parametrize("end", ["close", "reset", "invalidate"])
@pytest.mark.parametrize("commits", [False, True])
def test_each_way_to_close_a_session_returns_its_connection(make_engine, end, commits):
    session = Session(engine := make_engine())
    session.execute(text("set search_path = acme"))
    if commits:
        session.commit()
    getattr(session, end)()
    assert engine.pool.checkedout() == engine.pool.syncpool.metrics().in_use == 0


def test_session_inside_another_ones_listener_keeps_its_state(make_engine):
    engine, seen = make_engine(), []

    def audit(_):
        with Session(engine) as inner:
            inner.execute(text("set search_path = acme"))
            inner.commit()
            seen.append(inner.scalar(PATH))

    with Session(engine) as outer:
        event.listen(outer, "after_commit", audit)
        outer.execute(text("select 1"))
        outer.commit()
    assert seen == ["acme"]


def test_two_binds_on_one_pool_each_keep_their_own_state(make_engine, server):
    engine = make_engine()
    binds = {1: {"bind": engine}, 2: {"bind": engine.execution_options(logging_token="reports")}}
    with Session(engine) as session:
        for n, bind in binds.items():
            session.execute(
                text(f"set search_path = s{n}; select pg_advisory_lock({n})"), bind_arguments=bind
            )
        for order in [(2, 1), (1, 2)]:
            session.commit()
            assert server.sql(LOCKS) == [(1,), (2,)]
            assert [session.scalar(PATH, bind_arguments=binds[n]) for n in order] == [f"s{n}" for n in order]
    assert engine.pool.checkedout() == 0


def test_bind_with_no_state_takes_none_from_another(make_engine):
    engine = make_engine()
    with Session(engine) as session:
        session.execute(text("set search_path = acme"))
        session.commit()
        other = engine.execution_options(isolation_level="AUTOCOMMIT")
        assert session.scalar(PATH, bind_arguments={"bind": other}) != "acme"
        assert session.scalar(PATH) == "acme"


def test_state_follows_a_session_into_run_and_onto_a_new_bind(make_engine):
    with Session(engine := make_engine()) as session:
        session.execute(text("set search_path = acme"))
        session.commit()
        assert run(lambda: session, lambda each: each.scalar(PATH), isolation_level="serializable") == "acme"
        session.bind = engine.execution_options(logging_token="later")
        assert session.scalar(PATH) == "acme"


CHOOSE = "perform set_config('search_path', name, false)"


def define(server, name, body):
    server.sql(
        f"create or replace function {name}(name text) returns void language plpgsql "
        f"set work_mem = '8MB' as $$ begin {body}; end $$"
    )


@pytest.mark.parametrize("level", ["READ COMMITTED", "AUTOCOMMIT"])
@pytest.mark.parametrize(
    "body",
    [
        CHOOSE,
        "set search_path = acme",
        "execute format('set search_path = %I', name)",
        "perform choose(name)",
    ],
)
def test_setting_of_a_stored_function_outlasts_the_commit(make_engine, server, body, level):
    define(server, "choose", CHOOSE)
    define(server, "enter", body)
    engine = make_engine(max_size=1).execution_options(isolation_level=level)
    for _ in range(2):
        with Session(engine) as session:
            assert session.scalar(PATH) != "acme"
            session.execute(select(func.enter("acme")))
            for _ in range(2):
                session.commit()
                assert session.scalar(PATH) == "acme"
        assert engine.pool.checkedout() == 0


def test_setting_of_a_function_in_standard_sql_outlasts_the_commit(make_engine, server):
    server.sql(
        "create or replace function pick(text) returns text return set_config('app.tenant', $1, false)"
    )
    with Session(make_engine()) as session:
        session.execute(select(func.pick("acme")))
        session.commit()
        assert session.scalar(text("show app.tenant")) == "acme"


@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_lock_of_a_stored_function_outlasts_the_transaction(make_engine, server, end):
    define(server, "claim", "perform pg_advisory_lock(5)")
    with Session(make_engine()) as session:
        session.execute(select(func.claim("acme")))
        getattr(session, end)()
        assert session.scalar(text(LOCKS + " limit 1")) == 5


def test_setting_of_a_function_outlasts_the_commit_after_many_other_calls(make_engine, server):
    define(server, "choose", CHOOSE)
    with Session(make_engine()) as session:
        for number in range(40):
            session.execute(text(f"select pg_size_pretty({number}::int8)"))
        session.execute(select(func.choose("acme")))
        session.commit()
        assert session.scalar(PATH) == "acme"


def test_function_that_leaves_nothing_keeps_no_connection(make_engine, server):
    define(server, "touch", "update t set id = id; perform set_config('app.tenant', name, true)")
    engine = make_engine(max_size=1)
    with Session(engine) as session:
        for _ in range(2):  # the function is read, and then remembered
            session.execute(select(func.touch("acme")))
            session.commit()
            assert engine.pool.checkedout() == 0


def test_connection_kept_since_startup_takes_no_tenant_to_the_next_request(make_engine, server):
    app = flask.Flask(__name__)
    app.config["SYNCPOOL_URL"] = server.conninfo()
    db, session = SyncPool(app), Session(make_engine())

    @app.get("/<int:tenant>")
    def view(tenant):
        if tenant:
            session.execute(text(f"set app.tenant = {tenant}"))
        found = session.scalar(text("select current_setting('app.tenant', true)")) or "none"
        found += " " + session.scalar(text("show work_mem"))
        session.commit()
        return found

    app.testing, get = True, lambda tenant: app.test_client().get(f"/{tenant}").text
    with db.pool, session:
        session.execute(text("set work_mem = '8MB'"))
        session.commit()
        assert [get(0), get(0), get(7)] == ["none 8MB", "none 8MB", "7 8MB"]
        with pytest.raises(InvalidRequestError, match="from before a request"):  # work_mem has gone too
            get(0)
        session.close()
        assert get(0) == "none 4MB"


def test_job_keeps_its_sessions_state_through_a_request_context_of_its_own(make_engine, server):
    app = flask.Flask(__name__)
    app.config["SYNCPOOL_URL"] = server.conninfo()
    with SyncPool(app).pool, app.app_context(), Session(make_engine()) as session:
        session.execute(text("set app.tenant = 7"))
        session.commit()
        with app.test_request_context():  # as for url_for()
            session.execute(text("select 1"))
            session.commit()
        assert session.scalar(text("select current_setting('app.tenant', true)")) == "7"


@pytest.mark.parametrize(
    ("sql", "adds_state"),
    [
        ("select pg_notify('jobs', '')", False),
        ("select pg_advisory_xact_lock(1)", False),
        ("insert into t values (1)", False),
        ("select enter(7)", True),
        ("select 1 from pg_class where oid = 1259 and enter(7) > 0", True),
        ("with entered as (select enter(7)) select * from entered", True),
        ("insert into t values (enter(7))", True),
    ],
)
def test_state_from_startup_ends_only_with_a_request_that_may_add_some(make_engine, server, sql, adds_state):
    server.sql(
        "create or replace function enter(id int) returns int language sql "
        "as $$ select set_config('app.tenant', id::text, false)::int $$"
    )
    app = flask.Flask(__name__)
    app.config["SYNCPOOL_URL"] = server.conninfo()
    with SyncPool(app).pool, Session(make_engine()) as session:
        session.execute(text("set work_mem = '8MB'"))
        session.commit()
        with app.test_request_context():
            session.execute(text(sql))
            session.commit()
        with app.test_request_context():
            if adds_state:
                with pytest.raises(InvalidRequestError, match="from before a request"):
                    session.scalar(text("show app.tenant"))
            else:
                assert session.scalar(text("show work_mem")) == "8MB"
