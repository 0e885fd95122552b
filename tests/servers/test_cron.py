"""The example job waits out a restart, never overlaps itself, and exits with a true status."""

import sys
from contextlib import contextmanager

import psycopg
import pytest

from tests.testbed.server import free_port
from tests.testbed.service import Service

from ..helpers import PATIENCE, backends, run_python, stopped, terminate, until


@pytest.fixture(autouse=True)
def views(server):
    server.sql("create table page_views (path text not null, at timestamptz not null default now())")
    server.sql("insert into page_views select '/', now() - interval '3 days' from generate_series(1, 5)")
    server.sql("insert into page_views values ('/', now() + interval '1 day')")
    yield
    server.sql("drop table if exists page_views, daily_views")


@pytest.fixture
def job(server, start):
    def launch(**env):
        env = {"DATABASE_URL": server.conninfo(), **env}
        return start(Service([sys.executable, "examples/nightly_job.py"], env=env))

    return launch


def status(run):
    return run.process.wait(PATIENCE)


def remaining(server):
    return server.sql("select count(*) from page_views")[0][0]


def assert_folded_once(server):
    assert (server.sql("select path, views from daily_views"), remaining(server)) == ([("/", 5)], 1)


@contextmanager
def held_up(server, job):
    """Gives a run that is in the middle of its work."""
    conn = psycopg.connect(server.conninfo())
    try:
        conn.execute("lock page_views")
        run = job()
        until(lambda: backends(server, "wait_event = 'relation'"))
        yield run
    finally:
        conn.close()


def test_job_connects_once_for_its_lock_and_once_for_its_work(server, job):
    server.sql("create database counted")
    try:
        run = job(DATABASE_URL=server.conninfo(dbname="counted"))
        assert (status(run), run.log()) == (0, "updated 0 daily totals\n")
        until(lambda: not backends(server))
        sessions = "select sessions, sessions_abandoned from pg_stat_database where datname = 'counted'"
        until(lambda: server.sql(sessions)[0][0] >= 2)
        assert server.sql(sessions) == [(2, 0)]
    finally:
        server.sql("drop database counted with (force)")


def test_second_run_leaves_while_the_first_is_at_work(server, job):
    with held_up(server, job) as first:
        second = job()
        assert status(second) == 75
        assert "another run is at work: the lock 'nightly_job' is held by backend pid" in second.log()
    assert (status(first), first.log()) == (0, "updated 1 daily totals\n")
    assert_folded_once(server)


def test_job_that_starts_during_a_restart_waits(server, job):
    with stopped(server):
        run = job()
        until(lambda: "will keep trying" in run.log())
    assert status(run) == 0
    assert_folded_once(server)


def test_job_that_a_restart_interrupts_stops_and_can_be_run_again(server, job):
    with held_up(server, job) as run, stopped(server, "immediate"):
        until(lambda: "will keep trying" in run.log())
    assert (status(run), "has been lost" in run.log(), remaining(server)) == (1, True, 6)
    assert status(job()) == 0
    assert_folded_once(server)


def test_commit_that_may_have_happened_has_its_own_status(server, job, relay):
    server.sql(
        "create or replace function dawdle() returns trigger language plpgsql "
        "as 'begin perform pg_sleep(60); return null; end'"
    )
    server.sql(
        "create constraint trigger slow after delete on page_views initially deferred "
        "for each row execute function dawdle()"
    )
    run = job(DATABASE_URL=relay.conninfo)
    committing = until(lambda: backends(server, "wait_event = 'PgSleep'"))
    relay.drop()
    assert status(run) == 2
    terminate(server, *committing)
    server.sql("drop function dawdle cascade")


@pytest.mark.parametrize("fault", ["down", "password", "sql", "unset"])
def test_failure_is_named_and_changes_nothing(server, job, fault):
    env, words = {
        "down": (
            {"DATABASE_URL": server.conninfo(port=free_port()), "DATABASE_WAIT": "0.5"},
            "connection to server at",
        ),
        "password": ({"DATABASE_URL": server.conninfo(password="sesame")}, "rejected the credentials"),
        "sql": ({}, "more expressions than target columns"),
        "unset": ({"DATABASE_URL": ""}, "set DATABASE_URL"),
    }[fault]
    server.sql("create table daily_views (wrong int)")
    run = job(**env)
    assert status(run) == 1
    assert words in run.log()
    assert [text for text in ("Traceback", "sesame", server.password) if text in run.log()] == []
    assert remaining(server) == 6


def test_pool_that_is_never_closed_leaves_nothing_for_the_exit_to_wait_for(server, pool_class):
    source = """
        import sys, threading, syncpool
        pool = getattr(syncpool, sys.argv[2])(sys.argv[1])
        pool.query("select 1")
        print([thread.name for thread in threading.enumerate() if not thread.daemon])
    """
    assert run_python(source, server.conninfo(), pool_class.__name__) == "['MainThread']\n"
