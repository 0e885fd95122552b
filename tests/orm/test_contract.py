"""The engine's pool keeps the contract of SQLAlchemy's own."""

import gc
import logging
import random
import time
from contextlib import suppress

import psycopg
import pytest
import sqlalchemy as sa
from psycopg.types.string import TextLoader
from sqlalchemy import event, text
from sqlalchemy.orm import Session

import syncpool
from syncpool.sqlalchemy import create_engine

from ..helpers import PATIENCE, backends, ids, in_thread, terminate, until
from .conftest import scalar, url_of

pytestmark = pytest.mark.usefixtures("table")
PID = text("select pg_backend_pid()")
INSERT = text("insert into t values (1)")
EVENTS = "first_connect connect checkout reset checkin invalidate soft_invalidate close detach close_detached"


def plain(engine):
    for _ in range(2):
        scalar(engine, PID)


def session_commits(engine):
    with Session(engine) as session:
        session.scalar(PID)
        session.commit()
        session.scalar(PID)


def invalidated(engine):
    with engine.connect() as conn:
        conn.invalidate()
    scalar(engine, PID)


def soft_invalidated(engine):
    with engine.connect() as conn:
        conn.connection.invalidate(soft=True)
    scalar(engine, PID)


def invalidated_while_idle(engine):
    with engine.connect() as conn:
        record = conn.connection._connection_record
    record.invalidate()
    scalar(engine, PID)


def detached(engine):
    with engine.connect() as conn:
        conn.detach()
        assert conn.scalar(PID) != scalar(engine, PID)


def turned_down_at_checkout(engine):
    scalar(engine, PID)

    def refuse(conn, record, proxy):
        raise sa.exc.DisconnectionError

    event.listen(engine, "checkout", refuse, once=True)
    scalar(engine, PID)


def lost(engine):
    with engine.connect() as conn, pytest.raises(sa.exc.OperationalError):
        conn.execute(text("select pg_terminate_backend(pg_backend_pid())"))
    scalar(engine, PID)


def dropped(engine):
    Session(engine).scalar(PID)
    gc.collect()
    scalar(engine, PID)


def disposed(engine):
    scalar(engine, PID)
    engine.dispose()
    scalar(engine, PID)


def listener_fails(engine):
    def fail(conn, record):
        raise KeyError

    event.listen(engine, "connect", fail, once=True)
    with pytest.raises(KeyError):
        engine.connect()
    scalar(engine, PID)


STORIES = [
    *(plain, session_commits, invalidated, soft_invalidated, invalidated_while_idle, detached),
    *(turned_down_at_checkout, lost, dropped, disposed, listener_fails),
]


@pytest.mark.parametrize("story", STORIES)
def test_events_come_as_they_do_from_queuepool(by_url, make_engine, story):
    def events_of(engine):
        seen = []
        for name in EVENTS.split():
            event.listen(engine, name, lambda conn, *rest, name=name: seen.append((name, conn is None)))
        event.listen(engine, "reset", lambda conn, record, state: None)
        story(engine)
        return [*seen, engine.pool.checkedout()]

    assert events_of(make_engine()) == events_of(by_url(driver="psycopg"))


def test_abandoned_work_is_rolled_back_before_a_checkin_listener_commits(make_engine, server, caplog):
    engine = make_engine()

    @event.listens_for(engine, "checkin")
    def reset_role(conn, record):
        conn.execute("reset role")
        conn.commit()

    Session(engine).execute(INSERT)
    gc.collect()
    raw = engine.raw_connection()
    raw.cursor().execute("insert into t values (2)")
    raw.close()
    metrics = engine.pool.syncpool.metrics()
    assert (ids(server), metrics.in_use, metrics.leaks) == ([], 0, 1)
    [report] = caplog.messages
    assert "garbage-collected" in report and f"{__file__}:" in report


def test_a_checkin_listener_that_raises_costs_no_slot(make_engine):
    engine = make_engine(max_size=1)
    event.listen(engine, "checkin", lambda conn, record: 1 / 0, once=True)
    with pytest.raises(ZeroDivisionError):
        engine.raw_connection().close()
    assert scalar(engine, "select 1") == 1


def test_counts_are_those_of_queuepool(by_url):
    def counts_of(engine):
        pool, held, seen = engine.pool, [], []
        for step in [lambda: held.append(engine.connect())] * 4 + [lambda: held.pop().close()] * 4:
            step()
            seen.append((pool.size(), pool.checkedin(), pool.checkedout(), pool.overflow(), pool.timeout()))
        return seen, pool.status()

    options = {"pool_size": 2, "max_overflow": 2, "pool_timeout": 7}
    assert counts_of(by_url(**options)) == counts_of(by_url(driver="psycopg", **options))


@pytest.mark.parametrize("target", [sa.QueuePool, sa.Pool, sa.Engine])
def test_a_listener_on_a_class_runs(make_engine, target):
    engine, seen = make_engine(), []

    def listener(*args):
        seen.append(args)

    event.listen(target, "checkout", listener)
    scalar(engine, PID)
    event.remove(target, "checkout", listener)
    assert len(seen) == 1


def test_a_hook_that_declares_a_disconnect_replaces_every_connection(make_engine, server):
    engine = make_engine(min_size=8, max_size=8)

    @event.listens_for(engine, "handle_error")
    def on_demotion(context):
        context.is_disconnect |= isinstance(context.original_exception, psycopg.errors.ReadOnlySqlTransaction)

    server.sql("alter role postgres set default_transaction_read_only = on")
    try:
        for conn in [engine.connect() for _ in range(8)]:
            conn.close()
    finally:
        server.sql("begin read write; alter role postgres reset default_transaction_read_only; commit")
    for number in range(9):
        with suppress(sa.exc.InternalError), engine.begin() as conn:
            conn.execute(text(f"insert into t values ({number})"))
    assert ids(server) == list(range(1, 9))


def test_one_lost_connection_spares_the_others(make_engine, server):
    engine = make_engine()
    with engine.connect() as first:
        other = scalar(engine, PID)
        terminate(server, first.scalar(PID))
        with pytest.raises(sa.exc.OperationalError):
            first.scalar(PID)
    assert scalar(engine, PID) == other


@pytest.mark.parametrize("kind", ["url", "failover", "shared", "shared failover", "router"])
def test_dispose_lets_the_database_be_dropped(by_url, server, kind):
    server.sql("create database doomed")
    conninfo, pool = server.conninfo(dbname="doomed"), None
    if kind in ("url", "failover"):
        query = {"failover": str(kind == "failover"), "min_size": "2"}
        engine = by_url(url=url_of(server, query=query, database="doomed"))
    elif kind == "router":
        engine = create_engine(pool := syncpool.Router(conninfo, [conninfo], min_size=2), replica=True)
    else:
        cls = syncpool.FailoverPool if "failover" in kind else syncpool.ConnectionPool
        engine = create_engine(pool := cls(conninfo, min_size=2))
    with engine.connect() as held:
        scalar(engine, PID)
        engine.dispose()
        assert held.scalar(text("select 1")) == 1
    engine.dispose()
    engine.pool.syncpool._handle.local().maintenance.sweep()
    server.sql("drop database doomed")
    server.sql("create database doomed")
    assert scalar(engine, "select current_database()") == "doomed"
    (pool or engine.pool.syncpool).close(0)
    server.sql("drop database doomed with (force)")


def test_a_detached_connection_frees_its_slot_and_ends_at_its_close(make_engine, server, caplog):
    engine = make_engine(max_size=1, leak_threshold=0.01)
    with engine.connect() as conn:
        conn.detach()
        conn.execute(INSERT)
        pid = conn.scalar(PID)
        engine.pool.syncpool._handle.local().maintenance.sweep()
        caplog.clear()
        assert engine.pool.syncpool.query("select 1", timeout=PATIENCE) == [(1,)]
    until(lambda: pid not in backends(server))
    assert ids(server) == []


SETS = {
    "set work_mem = '7MB'": ("work_mem", "7MB"),
    "set local work_mem = '7MB'": ("work_mem", "7MB"),
    "set search_path = shop, public": ("search_path", "shop, public"),
    "set time zone 'Asia/Tokyo'": ("timezone", "Asia/Tokyo"),
    "set role visitor": ("role", "visitor"),
    "select set_config('app.region', 'eu', false)": ("app.region", "eu"),
    "select choose_region()": ("app.region", "eu"),
}


@pytest.mark.parametrize("sql", SETS)
def test_a_connect_listener_runs_once_and_its_setting_holds(make_engine, server, role, sql):
    server.sql(
        "create or replace function choose_region() returns text language sql "
        "as $$ select set_config('app.region', 'eu', false) $$"
    )
    engine, calls, (name, value) = make_engine(max_size=1), [], SETS[sql]
    event.listen(engine, "connect", lambda conn, record: calls.append(conn.execute(sql)))
    show, pool = text(f"select current_setting('{name}', true)"), engine.pool.syncpool
    for _ in range(3):
        with Session(engine) as session:
            assert session.scalar(show) == value
            session.connection().connection.rollback()
            assert session.scalar(show) == value
            session.commit()
        assert pool.query(show.text) != [(value,)]
    assert len(calls) == 1


def test_a_scope_prevails_over_a_connect_listener_and_leaves_nothing_with_it(make_engine):
    engine = make_engine(max_size=1)
    event.listen(engine, "connect", lambda conn, record: conn.execute("set app.tenant = 'none'"))
    show = "select current_setting('app.tenant') || current_setting('search_path')"
    with engine.pool.syncpool.use_settings({"app.tenant": 7, "search_path": "pg_catalog"}):
        assert [scalar(engine, show) for _ in range(2)] == ["7pg_catalog"] * 2
    assert (scalar(engine, show), engine.dialect.default_schema_name) == ('none"$user", public', "public")


def test_a_connect_listener_whose_work_the_reset_removes_runs_for_each_loan(make_engine):
    engine = make_engine(max_size=1)
    event.listen(engine, "connect", lambda conn, record: conn.execute("create temp table seen as select 1"))
    assert [scalar(engine, "table seen") for _ in range(3)] == [1] * 3


def test_what_a_connect_listener_sets_on_the_object_holds_and_a_loans_own_does_not(make_engine):
    engine, notices = make_engine(max_size=1), []

    @event.listens_for(engine, "connect")
    def connect(conn, record):
        conn.adapters.register_loader("date", TextLoader)
        conn.add_notice_handler(notices.append)
        conn.prepare_threshold, conn.shard, record.pid, record.info["pid"] = None, 3, 1, 2

    for _ in range(3):
        with engine.connect() as conn:
            raw = conn.connection.driver_connection
            assert conn.execute(text("select '2030-01-01'::date, 1")).one() == ("2030-01-01", 1)
            assert (raw.prepare_threshold, raw.shard, conn.info) == (None, 3, {"pid": 2})
            conn.execute(text("do $$ begin raise notice 'hello'; end $$"))
            raw.adapters.register_loader("int4", TextLoader)
    assert len(notices) == 3


def test_info_lasts_unless_it_may_describe_what_the_reset_has_cleared(make_engine):
    engine = make_engine(max_size=1)
    for count in range(3):
        with Session(engine) as session, session.begin():
            info = session.connection().info
            assert info.setdefault("loans", 0) == count
            info["loans"] += 1

    @event.listens_for(engine, "checkout")
    def set_once(conn, record, proxy):
        if not record.info.get("is_set"):
            conn.execute("set work_mem = '7MB'")
            record.info["is_set"] = True

    for _ in range(3):
        with Session(engine) as session, session.begin():
            assert session.scalar(text("show work_mem")) == "7MB"


def test_close_is_announced_when_the_pool_closes_a_connection(make_engine):
    engine, closed = make_engine(), []
    event.listen(engine, "close", lambda conn, record: closed.append(record))
    with engine.connect() as conn:
        record = conn.connection._connection_record
    engine.pool.syncpool.drain()
    assert until(lambda: closed) == [record]


def test_no_thread_queries_before_the_first_connect_has_set_the_dialect_up(make_engine):
    engine = make_engine(max_size=8)
    # The pause gives the other threads time to overtake the set-up.
    engine.dialect.initialize = lambda conn, real=engine.dialect.initialize: (time.sleep(0.2), real(conn))

    def version():
        with engine.connect():
            return engine.dialect.default_isolation_level

    assert {result() for result in [in_thread(version) for _ in range(8)]} == {"READ COMMITTED"}


def test_a_full_pool_raises_queuepools_error_and_names_the_holder(make_engine):
    engine = make_engine(max_size=1)
    with engine.connect():
        engine.pool.syncpool._handle.options.timeout = 0.01
        with pytest.raises(sa.exc.TimeoutError) as caught:
            engine.connect()
    assert isinstance(caught.value, sa.exc.OperationalError)
    assert isinstance(caught.value.orig, syncpool.PoolTimeout) and f"{__file__}:" in str(caught.value)


def test_echo_pool_logs_under_queuepools_name(by_url, caplog):
    with caplog.at_level(logging.DEBUG, "sqlalchemy.pool"):
        scalar(by_url(), PID)
    assert "checked out from pool" in caplog.text


@pytest.mark.parametrize("end", ["commit", "close"])
def test_the_reset_travels_with_the_end_of_a_session(by_url, server, relay, end):
    engine = by_url(url=url_of(server, port=relay.port, query={"ping_after": "600"}))

    def work():
        with Session(engine) as session:
            session.scalar(text("select :n"), {"n": 1})
            getattr(session, end)()

    work()
    work()
    before = relay.round_trips
    work()
    work()
    assert relay.round_trips - before == 4


def test_a_commit_that_fails_is_no_disconnect(make_engine, server):
    engine = make_engine(max_size=1)
    with Session(engine) as session:
        pid = session.scalar(PID)
        session.execute(text("insert into t values (1, 5), (2, 5)"))
        with pytest.raises(sa.exc.IntegrityError) as caught:
            session.commit()
        session.rollback()
        assert (caught.value.connection_invalidated, session.scalar(PID), ids(server)) == (False, pid, [])


def test_a_connection_is_not_reset_while_it_can_still_be_used(make_engine, server):
    server.sql("drop sequence if exists numbers; create sequence numbers")
    engine, seen = make_engine(), []
    draw, last = text("select nextval('numbers')"), text("select lastval()")
    with Session(engine) as session:
        conn = session.connection()
        conn.execute(draw)
        conn.commit()
        seen.append(conn.scalar(last))
    with Session(engine) as session:
        conn = session.connection()
        event.listen(session, "after_commit", lambda session: seen.append(conn.scalar(last)))
        session.execute(draw)
        session.commit()
    with engine.connect() as conn:
        with Session(conn) as session:
            session.execute(draw)
            session.commit()
        seen.append(conn.scalar(last))
    assert seen == [1, 2, 3]


def test_a_session_does_not_keep_a_connection_that_another_gives_up_during_its_commit(make_engine, role):
    engine = make_engine()
    others = [Session(engine)]
    others[0].execute(text(f"set role {role}"))
    others[0].connection().commit()

    def collect(session):  # the collector can run anywhere
        others.clear()
        gc.collect()

    with Session(engine) as session:
        event.listen(session, "before_commit", collect)
        session.commit()
        assert (engine.pool.checkedout(), session.scalar(text("select current_user"))) == (0, "postgres")


def test_a_disconnect_that_is_declared_at_a_sessions_commit_replaces_every_connection(make_engine):
    engine = make_engine()
    event.listen(engine, "handle_error", lambda context: setattr(context, "is_disconnect", True))
    with Session(engine) as session:
        session.execute(text("insert into t values (1, 5), (2, 5)"))
        other = scalar(engine, PID)
        with pytest.raises(sa.exc.IntegrityError):
            session.commit()
    assert scalar(engine, PID) != other


def test_an_interrupt_after_the_return_spares_the_next_borrower(make_engine):
    engine, taken = make_engine(max_size=1), []
    raw, give_back = engine.raw_connection(), engine.pool.give_back

    def interrupted(record):
        give_back(record)
        taken.append(in_thread(engine.connect)())
        raise KeyboardInterrupt

    engine.pool.give_back = interrupted
    with pytest.raises(KeyboardInterrupt):
        raw.close()
    del engine.pool.give_back
    with taken[0] as conn:
        assert conn.scalar(text("select 1")) == 1


def test_dispose_without_close_leads_to_new_connections(make_engine):
    engine = make_engine()
    pid = scalar(engine, PID)
    engine.dispose(close=False)
    assert scalar(engine, PID) != pid


def test_a_two_phase_session_commits_on_both_engines_and_keeps_their_connections(make_engine, server):
    engines = make_engine(), make_engine()
    for tens, end in enumerate([Session.commit, Session.rollback, Session.commit]):
        with Session(twophase=True) as session:
            for ones, engine in enumerate(engines):
                session.execute(text(f"insert into t values ({tens}{ones})"), bind_arguments={"bind": engine})
            session.prepare()
            assert len(server.sql("table pg_prepared_xacts")) == 2
            end(session)
    assert (ids(server), server.sql("table pg_prepared_xacts")) == ([0, 1, 20, 21], [])
    assert [engine.pool.syncpool.metrics().connects for engine in engines] == [1, 1]


@pytest.mark.long
def test_threads_that_end_their_loans_in_every_way_keep_their_tenants_and_the_counts(make_engine, caplog):
    engine, opened, closed = make_engine(max_size=3, timeout=PATIENCE), [], []
    pool, show = (
        engine.pool.syncpool,
        text("select current_setting('app.tenant'), current_setting('work_mem')"),
    )
    event.listen(engine, "close", lambda conn, record: closed.append(record))

    @event.listens_for(engine, "connect")
    def connect(conn, record):
        conn.execute("set work_mem = '7MB'")
        record.info["pid"] = conn.info.backend_pid
        opened.append(record)

    def keep(session):
        session.execute(text("set lock_timeout = 1234"))
        session.commit()
        assert session.scalar(text("show lock_timeout")) == "1234ms"

    def soft(session):
        session.connection().connection.invalidate(soft=True)

    ends = [*[Session.commit, Session.rollback, keep] * 4, Session.invalidate, soft, lambda _: pool.drain()]

    def work(tenant):
        for end in random.Random(tenant).choices(ends, k=60):
            with pool.use_settings({"app.tenant": tenant}), Session(engine) as session:
                assert session.execute(show).one() == (str(tenant), "7MB")
                assert session.scalar(PID) == session.connection().info["pid"]
                end(session)

    # A return wakes a waiter, and this lets that run before the returning thread's next line.
    pool.add_listener(lambda event: time.sleep(0.001) if event.kind is syncpool.EventKind.RETURN else None)
    for result in [in_thread(work, tenant) for tenant in range(6)]:
        result()
    assert (engine.pool.checkedout(), pool.metrics().in_use, caplog.messages) == (0, 0, [])
    engine.dispose()
    assert sorted(map(id, closed)) == sorted(map(id, opened))


def test_a_hook_can_use_the_connection_of_a_commit_that_has_failed(make_engine):
    engine, seen = make_engine(), []
    event.listen(engine, "handle_error", lambda each: seen.append(each.connection.connection.closed))
    with Session(engine) as session:
        session.execute(text("insert into t values (1, 5), (2, 5)"))
        with pytest.raises(sa.exc.IntegrityError):
            session.commit()
    assert seen == [False]


def test_use_settings_leaves_what_a_checkout_listener_has_set_over_a_connect_listeners(make_engine):
    engine = make_engine()
    event.listen(engine, "connect", lambda conn, record: conn.execute("set app.tenant = 0"))
    event.listen(engine, "checkout", lambda conn, record, proxy: conn.execute("set app.tenant = 7"))
    with engine.connect() as conn, engine.pool.syncpool.use_settings({"lock_timeout": "1s"}):
        assert conn.scalar(text("show app.tenant")) == "7"


def test_a_connect_listener_may_make_a_privileged_setting_and_then_drop_its_role(make_engine, role):
    engine = make_engine()
    sql = f"set session_replication_role = replica; set role {role}"
    event.listen(engine, "connect", lambda conn, record: conn.execute(sql))
    assert [scalar(engine, "show session_replication_role") for _ in range(2)] == ["replica"] * 2


def test_commit_that_finds_a_goodbye_on_an_open_socket_is_a_disconnect(make_pool):
    """A pooler passes on the warning of an immediate shutdown a moment before it hangs up."""
    with create_engine(make_pool()).connect() as conn:
        conn.execute(text("do $$ begin raise warning using errcode = '57P01'; end $$"))
        with pytest.raises(sa.exc.OperationalError, match="lost before the commit") as caught:
            conn.commit()
    assert caught.value.connection_invalidated
