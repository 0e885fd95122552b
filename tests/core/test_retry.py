"""run() tries again only where nothing can have been committed."""

import threading
from contextlib import suppress

import psycopg
import pytest
from psycopg import errors

from syncpool import CommitOutcomeUnknown, ConnectionPool, FailoverPool, PoolTimeout
from tests.testbed import PgBouncer

from ..helpers import backends, closes, ids, in_thread, one, terminate, until

pytestmark = pytest.mark.quick

CONFLICT = "do $$ begin raise exception using errcode = '40001'; end $$"


class Job:
    """Inserts the number of its attempt, and on the first `times` attempts runs `trouble` too."""

    def __init__(self, trouble, times=1):
        self.trouble, self.times, self.calls = trouble, times, 0

    def __call__(self, conn):
        self.calls += 1
        conn.execute("insert into t values (%s)", [self.calls])
        if self.calls <= self.times:
            self.trouble(conn)
        return self.calls


def conflict(conn):
    conn.execute(CONFLICT)


@pytest.mark.parametrize("autocommit", [False, True])
def test_attempt_is_one_transaction_and_the_result_comes_back(make_pool, server, table, autocommit):
    assert make_pool(kwargs={"autocommit": autocommit}).run(Job(conflict, times=2)) == 3
    assert ids(server) == [3]


def test_last_error_comes_through_when_the_attempts_run_out(pool, server, table):
    job = Job(conflict, times=9)
    with pytest.raises(errors.SerializationFailure):
        pool.run(job, attempts=2)
    assert (job.calls, ids(server)) == (2, [])


@pytest.mark.parametrize("noticed", ["by a query", "by the commit"])
def test_connection_lost_before_the_commit_is_retried(pool, server, table, noticed):
    def lose(conn):
        terminate(server, conn.info.backend_pid)
        if noticed == "by a query":
            conn.execute("select 1")

    assert pool.run(Job(lose)) == 2
    assert ids(server) == [2]


def test_session_that_the_server_timed_out_is_retried(pool, server, table):
    def dawdle(conn):
        conn.execute("set idle_in_transaction_session_timeout = 10")
        until(lambda: conn.info.backend_pid not in backends(server))
        conn.execute("select 1")

    assert pool.run(Job(dawdle)) == 2


def test_real_deadlock_is_retried(make_pool, server, table):
    server.sql("insert into t values (1), (2)")
    pool, both, calls = make_pool(settings={"deadlock_timeout": "50ms"}), threading.Barrier(2), []

    def lock_both(first):
        def job(conn):
            calls.append(first)
            conn.execute("select from t where id = %s for update", [first])
            if calls.count(first) == 1:
                both.wait(30)
            conn.execute("select from t where id = %s for update", [3 - first])

        pool.run(job, attempts=10)

    for result in [in_thread(lock_both, 1), in_thread(lock_both, 2)]:
        result()
    assert len(calls) >= 3


@pytest.mark.parametrize("commits_itself", [False, True])
def test_serialization_failure_at_the_commit_is_retried(make_pool, server, table, commits_itself):
    pool, calls = make_pool(), []

    def skew(conn):
        calls.append(conn)
        conn.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        conn.execute("insert into t select count(*) + 10 from t")
        if len(calls) == 1:
            server.sql("begin isolation level serializable; insert into t select count(*) from t; commit")
        if commits_itself:
            conn.commit()

    pool.run(skew)
    assert (len(calls), ids(server)) == (2, [0, 11])


def test_server_made_read_only_is_retried(pool, server, table):
    calls = []

    def write(conn):
        calls.append(conn.info.backend_pid)
        try:
            conn.execute("insert into t values (1)")
        finally:
            set_read_only("off")

    def set_read_only(value):
        server.sql(f"alter system set default_transaction_read_only = {value}")
        server.sql("select pg_reload_conf()")
        until(lambda: server.sql("show default_transaction_read_only") == [(value,)])

    def demote_then_write(conn):
        if not calls:
            set_read_only("on")
            until(lambda: (conn.rollback(), one(conn, "show transaction_read_only"))[1] == "on")
        write(conn)

    pool.run(demote_then_write)
    assert len(calls) == 2
    assert calls[0] != calls[1] or isinstance(pool, FailoverPool)  # which asks the server before it lends
    assert ids(server) == [1]


def in_pipeline(conn):
    with conn.pipeline():
        conn.commit()


def in_autocommit(conn):
    conn.rollback()
    conn.autocommit = True
    conn.execute("insert into t values (1)")


@pytest.mark.parametrize(
    "commit",
    [
        lambda conn: conn.commit(),
        lambda conn: conn.execute("commit"),
        lambda conn: conn.execute("/* keep */ COMMIT AND CHAIN"),
        lambda conn: conn.execute("select ';'; end; begin"),
        lambda conn: conn.execute("rollback; insert into t values (1)"),
        in_pipeline,
        in_autocommit,
    ],
)
def test_function_that_has_committed_is_not_run_again(pool, server, table, commit):
    job = Job(lambda conn: (commit(conn), conflict(conn)))
    with pytest.raises(errors.SerializationFailure):
        pool.run(job)
    assert (job.calls, ids(server)) == (1, [1])


def test_function_whose_write_is_open_on_another_loan_is_not_run_again(make_pool, server, table):
    with make_pool().connection() as other:
        job = Job(lambda conn: (other.execute("insert into t values (-%s)", [job.calls]), conflict(conn)))
        with pytest.raises(errors.SerializationFailure):
            make_pool().run(job)
    assert ids(server) == [-1]


def test_other_loans_that_keep_no_write_of_the_attempt_leave_the_retries(make_pool, server, table):
    pool = make_pool(max_size=3)

    def trouble(conn):
        other.execute("select 1")
        with pool.connection() as inner:
            inner.execute("insert into t values (-2)")
            conflict(conn)

    with pool.connection() as other:
        other.execute("insert into t values (-1)")
        assert pool.run(Job(trouble)) == 2
    assert ids(server) == [-1, 2]


def test_transaction_block_is_a_savepoint(pool, server, table):
    job = Job(lambda conn: None)

    def nested(conn):
        with conn.transaction():
            job(conn)
        if job.calls == 1:
            conflict(conn)

    pool.run(nested)
    assert ids(server) == [2]


@pytest.mark.parametrize("swallowed", [False, True])
def test_unknown_outcome_is_never_retried(make_pool, relay, server, table, swallowed):
    def doom(conn):
        relay.drop_after = b"COMMIT"
        if swallowed:
            with suppress(CommitOutcomeUnknown):
                conn.commit()
            conn.execute("select 1")

    job = Job(doom)
    with pytest.raises(psycopg.OperationalError if swallowed else CommitOutcomeUnknown):
        make_pool(relay.conninfo).run(job)
    assert (job.calls, ids(server)) == (1, [1])


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        ("select 1/0", errors.DivisionByZero),
        ("set transaction read only; insert into t values (9)", errors.ReadOnlySqlTransaction),
        ("set statement_timeout = 1; select pg_sleep(9)", errors.QueryCanceled),
    ],
)
def test_other_errors_are_not_retried(pool, table, sql, error):
    job = Job(lambda conn: conn.execute(sql))
    with pytest.raises(error):
        pool.run(job)
    assert job.calls == 1


def test_error_with_a_cause_of_its_own_is_not_retried_though_the_connection_is_lost(pool, server, table):
    class Stopped(psycopg.OperationalError):
        pass

    def stop(conn):
        terminate(server, conn.info.backend_pid)
        with suppress(psycopg.OperationalError):
            conn.execute("select 1")
        raise Stopped

    job = Job(stop)
    with pytest.raises(Stopped):
        pool.run(job)
    assert job.calls == 1


@pytest.mark.parametrize("level", ["serializable", "SERIALIZABLE", psycopg.IsolationLevel.SERIALIZABLE])
def test_isolation_level_holds_for_each_attempt_and_no_longer(pool, table, level):
    seen = []
    job = Job(conflict)
    pool.run(
        lambda conn: (seen.append(one(conn, "show transaction_isolation")), job(conn)), isolation_level=level
    )
    assert seen == ["serializable"] * 2
    assert pool.run(lambda conn: one(conn, "show transaction_isolation")) == "read committed"
    with pytest.raises(ValueError, match=r"isolation_level must be .* not 'autocommit'"):
        pool.run(job, isolation_level="autocommit")


def test_failed_checkout_is_not_retried(pool):
    with pool.connection(), pytest.raises(PoolTimeout):
        pool.run(print, timeout=0.05)
    assert pool.metrics().timeouts == 1


def test_bad_arguments_are_named(pool):
    async def later(conn): ...

    def lazily(conn):
        yield

    for arguments, complaint in [
        ((print, 0), "attempts must be from 1"),
        (("select 1",), "fn must be a function"),
        ((later,), "fn is an async function"),
        ((lazily,), "fn is a generator"),
    ]:
        with pytest.raises((TypeError, ValueError), match=complaint):
            pool.run(*arguments)


@pytest.mark.parametrize("mode", ["session", "transaction"])
@pytest.mark.parametrize("read_only", ["set transaction read only", "set local transaction_read_only = on"])
@pytest.mark.posix("starts PgBouncer")
def test_callers_own_read_only_transaction_is_no_demotion_behind_a_pooler(
    make_pool, server, table, mode, read_only
):
    with PgBouncer(server, mode) as bouncer:
        pool = make_pool(bouncer.conninfo(), pooler=mode, min_size=2, open=True)
        job = Job(lambda conn: conn.execute(f"{read_only}; insert into t values (9)"), times=9)
        with pytest.raises(errors.ReadOnlySqlTransaction):
            pool.run(job)
        assert (job.calls, pool.query("select count(*) from t"), closes(pool)) == (1, [(0,)], {})
        pool.close()


@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_write_that_a_standby_refuses_is_retried_behind_a_pooler(pair, mode):
    def write(conn):
        calls.append(conn)
        try:
            conn.execute("insert into t values (1)")
        finally:
            where[0] = to_primary

    with PgBouncer(pair.standby, mode) as to_standby, PgBouncer(pair.primary, mode) as to_primary:
        where, calls = [to_standby], []
        with ConnectionPool(lambda: where[0].conninfo(), pooler=mode) as pool:
            pool.run(write)
    assert (len(calls), ids(pair.primary)) == (2, [1])


@pytest.mark.posix("starts PgBouncer")
def test_wait_for_a_poolers_server_ends_with_the_timeout_and_the_first_error(make_pool, server, table):
    def lose(conn):
        pid = one(conn, "select pg_backend_pid()")
        bouncer.command("DISABLE postgres")
        terminate(server, pid)
        conn.execute("select 1")

    with PgBouncer(server) as bouncer, make_pool(bouncer.conninfo(), pooler="transaction") as pool:
        pool.wait()
        job = Job(lose)
        with pytest.raises(psycopg.OperationalError) as caught:
            pool.run(job, timeout=1)
        assert (job.calls, isinstance(caught.value, PoolTimeout)) == (1, False)


@pytest.mark.parametrize("noticed", ["in a query", "by a query", "by the commit"])
def test_transaction_that_ran_too_long_is_not_retried(pool, server, table, noticed):
    def overrun(conn):
        conn.execute("set transaction_timeout = 200")
        if noticed == "in a query":
            conn.execute("select pg_sleep(600)")
        until(lambda: conn.info.backend_pid not in backends(server))
        if noticed == "by a query":
            conn.execute("select 1")

    job = Job(overrun)
    # PostgreSQL has the setting from 17 on. Before that, its error names the setting too.
    with pytest.raises(psycopg.Error, match=r"transaction.timeout"):
        pool.run(job)
    assert (job.calls, ids(server)) == (1, [])


def test_commit_of_the_reset_callback_is_not_taken_for_the_attempts(make_pool, server, table):
    pool, attempts = make_pool(min_size=1, reset=lambda conn: conn.execute("select 1")), []

    def work(conn):
        attempts.append(conn.execute("insert into t values (%s)", [len(attempts)]))
        if len(attempts) == 1:
            raise psycopg.errors.SerializationFailure

    pool.run(work)
    assert ids(server) == [1]
