"""A program that does the same work on one pool library or the other, and prints ddtrace's spans as JSON.

Its arguments are the conninfo, the library, and whether to patch before or after the imports.
"""

import gc
import json
import sys
from contextlib import contextmanager

import ddtrace
from ddtrace.trace import TraceFilter, tracer

conninfo, library, order = sys.argv[1:]
is_ours = library == "syncpool"
spans, found = [], {}


class Keep(TraceFilter):
    def process_trace(self, trace):
        spans.extend(trace)  # and returns None, so that nothing is written


tracer.configure(trace_processors=[Keep()])
if order == "before":
    ddtrace.patch(psycopg=True, django=True)

import django  # noqa: E402
import psycopg  # noqa: E402
import psycopg_pool  # noqa: E402
import sqlalchemy  # noqa: E402
from django.conf import settings  # noqa: E402

import syncpool.sqlalchemy  # noqa: E402

if order == "after":
    ddtrace.patch(psycopg=True, django=True)


@contextmanager
def case(name):
    with tracer.trace(name) as root:
        yield
    tags = ("db.name", "db.user", "out.host", "django.db.alias")
    found[name] = [
        [span.name, span.service, span.resource, span.error, span.get_metric("db.row_count")]
        + [span.get_tag(tag) for tag in tags]
        for span in spans
        if span.parent_id == root.span_id
    ]


def check(conn):
    if checks:
        conn.execute("select 'check'")


def configure(conn):
    conn.execute("select 'configure'")
    conn.commit()


checks = False
cls = syncpool.ConnectionPool if is_ours else psycopg_pool.ConnectionPool
with cls(conninfo, min_size=1, max_size=1, configure=configure, check=check, open=True) as pool:
    pool.wait()
    found["configure"] = [span.resource for span in spans if "'configure'" in span.resource]
    with case("loan"), pool.connection() as conn:
        conn.execute("select %s", [1])
        conn.cursor().executemany("select %s", [[1], [2]])
        psycopg.Cursor(conn).execute("select 2")
        conn.commit()
        try:
            conn.execute("select 1 / 0")
        except psycopg.DataError:
            conn.rollback()
    checks = True
    with case("getconn"):
        conn = pool.getconn()
        conn.execute("select 3")
        conn.commit()
        pool.putconn(conn)
    checks = False
    with case("query"):
        if is_ours:
            assert pool.query("select %s::int", [4]) == [(4,)]
        else:
            with pool.connection() as conn:
                conn.execute("select %s::int", [4])

    if is_ours:
        engine = syncpool.sqlalchemy.create_engine(pool)
    else:
        engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(conninfo))
    engine.connect().close()
    with case("sqlalchemy"), engine.begin() as conn:
        conn.execute(sqlalchemy.text("select 5"))
    # The stock engine rolls back once more at the return, where the pool has its reset.
    found["sqlalchemy"] = found["sqlalchemy"][:2]
    engine.dispose()

    if is_ours:  # a proxy is no way around the promises
        with pool.connection() as kept:
            connects = pool.metrics().connects
            kept.execute("set application_name = 'left'")
            cursor = kept.cursor()
            assert type(cursor.__wrapped__) is not psycopg.cursor.Cursor, "BEGIN has a round trip of its own"
        for use in (kept.execute, cursor.execute):
            try:
                use("select 1")
            except psycopg.InterfaceError:
                continue
            raise AssertionError("a returned connection ran a statement")
        assert pool.query("show application_name") != [("left",)]
        assert pool.metrics().connects == connects
        syncpool.events.logger.disabled = True
        pool.getconn()
        gc.collect()
        assert pool.query("select 'reclaimed'", timeout=30) == [("reclaimed",)]

given = psycopg.conninfo.conninfo_to_dict(conninfo)
database = {key.upper(): given.get(key, "") for key in ("host", "port", "user", "password")}
database |= {"NAME": given["dbname"], "OPTIONS": {"pool": {"min_size": 1, "max_size": 1}}}
database["ENGINE"] = "syncpool.django" if is_ours else "django.db.backends.postgresql"
settings.configure(DATABASES={"default": database})
django.setup()
from django.db import connection, transaction  # noqa: E402

connection.ensure_connection()
connection.close()
with case("django"), transaction.atomic(), connection.cursor() as cursor:
    cursor.execute("select 6")
connection.close()
connection.close_pool()
print(json.dumps(found))
