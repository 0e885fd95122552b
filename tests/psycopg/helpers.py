"""A deadline that a test can make pass, and the ways to write a row."""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import psycopg

from syncpool._runtime import deadlines

from ..helpers import in_thread

SLEEP = "select pg_sleep(60)"


@contextmanager
def deadline_when(condition=None):
    """A deadline that passes once `condition()` has returned, or when its `expire()` is called."""
    limit = SimpleNamespace(expires_at=math.inf, seconds=1, outer=None)
    limit.expire = lambda: setattr(limit, "expires_at", 0.0)
    watcher = in_thread(lambda: condition and (condition(), limit.expire()))
    token = deadlines._limit.set(limit)
    try:
        yield limit
    finally:
        deadlines._limit.reset(token)
        watcher()


def by_execute(conn):
    conn.execute("insert into t values (1)")


def by_parameters(conn):
    conn.execute("insert into t values (%s)", [1])


def by_own_cursor(conn):
    psycopg.ClientCursor(conn).execute("select 1; insert into t values (%s)", [1])


def by_executemany(conn):
    conn.cursor().executemany("insert into t values (%s)", [[1]])


def by_stream(conn):
    list(conn.cursor().stream("insert into t values (1) returning id"))


def by_copy(conn):
    with conn.cursor().copy("copy t (id) from stdin") as copy:
        copy.write_row([1])


WRITES = [by_execute, by_parameters, by_own_cursor, by_executemany, by_stream, by_copy]
