"""syncpool.sqlalchemy.run() tries again where pool.run() would."""

import select
from contextlib import ExitStack

import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, scoped_session, sessionmaker

from syncpool import CommitOutcomeUnknown, ConnectionPool
from syncpool.sqlalchemy import create_engine, run
from tests.testbed import PgBouncer

from ..helpers import PATIENCE, ids, terminate

pytestmark = pytest.mark.usefixtures("table")


class Base(DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "t"
    id: Mapped[int] = mapped_column(primary_key=True)


def ask(session, query, **options):
    result = session.execute(sa.text(query), **options)
    return result.scalar() if result.returns_rows else None


def conflict(session):
    ask(session, "do $$ begin raise exception using errcode = '40001'; end $$")


class Job:
    """Adds the number of its attempt, and on the first `times` attempts runs `trouble` too."""

    def __init__(self, trouble, times=1):
        self.trouble, self.times, self.calls = trouble, times, 0

    def __call__(self, session):
        self.calls += 1
        session.add(Row(id=self.calls))
        if self.calls <= self.times:
            self.trouble(session)
        return self.calls


@pytest.fixture
def kill(server):
    def kill(session):
        fd = session.connection().connection.driver_connection.fileno()
        terminate(server, ask(session, "select pg_backend_pid()"))
        # Until a pooler has passed the goodbye on, a commit would be sent, and its outcome be unknown.
        assert select.select([fd], [], [], PATIENCE)[0]

    return kill


@pytest.fixture
def engine(make_pool):
    return create_engine(make_pool(max_size=2))


@pytest.mark.parametrize("mode", [None, "session", "transaction"])
def test_attempts_are_repeated_at_their_level_with_the_scopes_settings(make_pool, server, kill, mode):
    with ExitStack() as stack:
        front = stack.enter_context(PgBouncer(server, mode)) if mode else server
        pool = stack.enter_context(make_pool(front.conninfo(), pooler=mode, max_size=1))
        maker, seen, commits = sessionmaker(create_engine(pool)), [], []
        show = sa.text("select current_setting('transaction_isolation') || current_setting('app.tenant')")
        sa.event.listen(maker, "after_begin", lambda session, _, conn: seen.append(conn.scalar(show)))
        sa.event.listen(maker, "after_commit", commits.append)
        troubles = [conflict, kill]
        with pool.use_settings({"app.tenant": 7}):
            assert run(maker, Job(lambda s: troubles.pop()(s), 2), isolation_level="serializable") == 3
            assert (ids(server), len(commits)) == ([3], 1)
            run(maker, lambda session: session.connection())
        assert seen == ["serializable7"] * 3 + ["read committed7"]
        assert pool.metrics().in_use == 0


def test_loss_that_the_commit_meets_is_retried_on_an_engine_of_either_kind(make_engine, server, kill):
    job = Job(lambda session: (session.flush(), kill(session)))
    assert (run(sessionmaker(make_engine()), job), ids(server)) == (2, [2])


def test_serialization_failure_at_the_commit_is_retried(engine, server):
    calls = []

    def skew(session):
        calls.append(ask(session, "insert into t select count(*) + 10 from t"))
        if len(calls) == 1:
            server.sql("begin isolation level serializable; insert into t select count(*) from t; commit")

    run(sessionmaker(engine), skew, isolation_level="serializable")
    assert (len(calls), ids(server)) == (2, [0, 11])


@pytest.mark.parametrize("way", ["session", "connection", "sql", "hook"])
def test_committed_work_is_not_repeated(engine, server, way):
    def hook(session):
        with engine.connect() as conn:
            conflict(conn)

    def commit(session):
        session.flush()
        if way == "hook":
            return sa.event.listen(session, "after_commit", hook)
        if way == "sql":
            ask(session, "commit")
        else:
            (session if way == "session" else session.connection()).commit()
        conflict(session)

    job = Job(commit)
    with pytest.raises(sa.exc.OperationalError):
        run(sessionmaker(engine), job)
    assert (job.calls, ids(server), engine.pool.checkedout()) == (1, [1], 0)


def test_unknown_outcome_is_never_retried(make_pool, relay, server):
    job = Job(lambda session: (session.flush(), setattr(relay, "drop_after", b"COMMIT")))
    maker = sessionmaker(create_engine(make_pool(relay.conninfo, reset_session=False)))
    sa.event.listen(maker, "after_commit", pytest.fail)
    with pytest.raises(sa.exc.OperationalError) as caught:
        run(maker, job)
    assert (type(caught.value.orig), job.calls, ids(server)) == (CommitOutcomeUnknown, 1, [1])


def test_error_with_a_cause_of_its_own_is_not_retried(engine, kill):
    class Stopped(psycopg.OperationalError):
        pass

    def stop(session):
        kill(session)
        raise Stopped

    job = Job(stop)
    with pytest.raises(Stopped):
        run(sessionmaker(engine), job)
    assert job.calls == 1


def test_every_bind_is_watched_and_has_the_level(engine, make_pool, server, kill):
    maker, levels = sessionmaker(create_engine(make_pool()), binds={Row: engine}), []

    def trouble(session):
        session.flush()
        for bind in ({}, {"mapper": Row}):
            levels.append(ask(session, "show transaction_isolation", bind_arguments=bind))
        kill(session)
        ask(session, "select 1")

    assert run(maker, Job(trouble), isolation_level="repeatable read") == 2
    assert (levels, ids(server)) == (["repeatable read"] * 2, [2])


def test_no_attempt_follows_once_one_bind_has_committed(engine, make_pool, server):
    other, commits = create_engine(make_pool()), []

    def fail_second(conn):
        commits.append(conn)
        if len(commits) == 2:
            conflict(conn)

    for each in (engine, other):
        sa.event.listen(each, "commit", fail_second)
    job = Job(lambda session: ask(session, "insert into t values (9)"))
    with pytest.raises(sa.exc.OperationalError):
        run(sessionmaker(other, binds={Row: engine}), job)
    assert (job.calls, len(ids(server))) == (1, 1)


def test_scoped_session_stays_open_and_its_lock_is_never_exchanged_away(engine, server, kill):
    scoped = scoped_session(sessionmaker(engine))
    assert run(scoped, Job(kill)) == 2
    row = scoped.get(Row, 2)
    scoped.delete(row)
    ask(scoped, "select pg_advisory_lock(1)")
    with pytest.raises(sa.exc.InvalidRequestError, match="commit or roll back"):
        run(scoped, print)
    scoped.commit()
    assert run(scoped, Job(conflict), isolation_level="serializable") == 2
    assert server.sql("select count(*) from pg_locks where locktype = 'advisory'") == [(1,)]
    assert ask(scoped, "show transaction_isolation") == "read committed"
    scoped.commit()
    job = Job(kill)
    with pytest.raises(sa.exc.OperationalError):
        run(scoped, job)
    assert job.calls == 1
    scoped.remove()


def test_binds_that_cannot_be_retried_are_refused(engine, by_url, server):
    job = Job(None, times=0)
    with engine.begin() as conn:
        ask(conn, "insert into t values (9)")
        for bind in (conn, by_url(driver="psycopg")):
            with pytest.raises(sa.exc.InvalidRequestError, match="bind the session"):
                run(sessionmaker(bind), job)
    maker = sessionmaker(engine.execution_options(isolation_level="AUTOCOMMIT"))
    with pytest.raises(sa.exc.InvalidRequestError, match="AUTOCOMMIT"):
        run(maker, job)
    with pytest.raises(TypeError, match="sessionmaker must"):
        run(engine, job)
    assert ids(server) == [9]


def test_level_prevails_over_the_engines(engine):
    maker = sessionmaker(engine.execution_options(isolation_level="REPEATABLE READ"))
    for level, shown in [("serializable", "serializable"), (None, "repeatable read")]:
        assert run(maker, lambda s: ask(s, "show transaction_isolation"), isolation_level=level) == shown


@pytest.mark.parametrize("mode", [None, "transaction"])
def test_flush_that_a_standby_refuses_is_retried(pair, mode):
    with PgBouncer(pair.standby) as to_standby, PgBouncer(pair.primary) as to_primary:
        fronts = [to_primary, to_standby] if mode else [pair.primary, pair.standby]
        with ConnectionPool(lambda: fronts[-1].conninfo(), pooler=mode) as pool:
            job = Job(lambda session: (session.connection(), fronts.pop()))
            assert run(sessionmaker(create_engine(pool)), job) == 2
    assert ids(pair.primary) == [2]
