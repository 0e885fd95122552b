"""Once a failover has been announced, no write on the old primary is acknowledged."""

import psycopg
import pytest

from syncpool import CommitOutcomeUnknown

from ..helpers import backends, ids, in_thread, one, until
from ..psycopg.helpers import WRITES
from .helpers import BRISK, NEVER


def fail_over(pair, pool):
    pair.promote()
    until(lambda: pool.moves)


def test_run_tries_again_on_the_new_primary(pair, follow):
    pool, calls = follow(pair.conninfo(), check_interval=BRISK, grace=NEVER), []

    def work(conn):
        conn.execute("insert into t values (1)")
        if not calls:
            fail_over(pair, pool)
        calls.append(conn)

    pool.run(work)
    assert (len(calls), ids(pair.primary), ids(pair.standby)) == (2, [1], [])


def in_a_pipeline(conn):
    with conn.pipeline():
        conn.commit()


def test_loans_on_the_old_primary_can_read_and_commit_no_write(pair, follow):
    pool = follow(pair.conninfo(), check_interval=BRISK, grace=NEVER, max_size=20)
    commits = [psycopg.Connection.commit, lambda conn: conn.execute("end"), in_a_pipeline]
    writers, readers, single = ([pool.getconn() for _ in ways] for ways in (commits, commits, WRITES))
    for writer, reader in zip(writers, readers, strict=True):
        writer.execute("insert into t values (1)")
        reader.execute("select pg_sleep_for('0')")  # which, for all that the pool knows, might write
    with pool.connection() as last:
        last.execute("select pg_sleep_for('0')")
        fail_over(pair, pool)

    refused = pytest.raises(psycopg.OperationalError, match="nothing was committed: the primary moved")
    for commit, writer, reader in zip(commits, writers, readers, strict=True):
        commit(reader)
        with refused:
            commit(writer)
    for write, conn in zip(WRITES, single, strict=True):
        conn.autocommit = True
        with refused:
            write(conn)
        assert one(conn, "select count(*), pg_sleep_for('0') from t") == 0
    for notify in ("notify jobs", "select pg_notify('jobs', '')"):
        with refused:
            single[0].execute(notify)
    for conn in (*writers, *readers, *single):
        pool.putconn(conn)
    assert ids(pair.standby) == []


def test_commit_that_is_in_flight_at_the_failover_has_an_unknown_outcome(pair, follow):
    pool, old = follow(pair.conninfo(), check_interval=BRISK, grace=NEVER), pair.primary
    old.sql(
        "create function held() returns trigger language plpgsql as "
        "$$ begin perform pg_advisory_xact_lock_shared(7); return null; end $$; "
        "create constraint trigger held after insert on t initially deferred "
        "for each row execute function held()"
    )

    def write(ending):
        with pytest.raises(CommitOutcomeUnknown, match="in flight on the old one"):
            if ending == "query":
                return pool.query("insert into t values (1)")
            with pool.connection() as conn:
                conn.autocommit = ending == "autocommit"
                conn.execute("insert into t values (1)")
                if ending == "commit":
                    conn.commit()

    with psycopg.connect(old.conninfo(), autocommit=True) as holder:
        holder.execute("select pg_advisory_lock(7)")
        writers = [in_thread(write, ending) for ending in ("exit", "commit", "autocommit", "query")]
        until(lambda: len(backends(old, "wait_event = 'advisory'")) == len(writers))
        fail_over(pair, pool)
    for writer in writers:
        writer()
