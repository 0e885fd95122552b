"""What docs/monitoring.rst says of the server's statistics, and the queries that it gives."""

import re
from contextlib import suppress

import psycopg
import pytest

from syncpool import ConnectionPool
from syncpool._connect.naming import worker_name
from tests.testbed import new_local_server

from ..helpers import ROOT, backends, in_thread, until

PAGE = (ROOT / "docs/monitoring.rst").read_text()
SESSIONS, RESETS, ACTIVITY, STATEMENTS = re.findall(r"code:: sql\n\n((?:    .*\n)+)", PAGE)
COUNTS = {loan: (int(a), int(b)) for loan, a, b in re.findall(r"^(\S.*?) +(\d) +(\d)$", PAGE, re.M)}
WORK = "select count(*) from t"


@pytest.fixture(scope="module")
def server():
    """The pools use the database `shop`, so that looking at its statistics adds nothing to them."""
    with new_local_server() as server:
        server.configure(shared_preload_libraries="pg_stat_statements", autovacuum="off")
        server.stop()
        server.start()
        server.sql("create database shop")
        server.sql("create extension pg_stat_statements")
        in_shop(server, "create extension pg_stat_statements")
        in_shop(server, "create table t (id int unique deferrable initially deferred)")
        yield server


def in_shop(server, query):
    with psycopg.connect(server.conninfo(dbname="shop"), autocommit=True) as conn:
        cursor = conn.execute(query)
        return cursor.fetchall() if cursor.description else []


def shop_pool(server, **options):
    options = {"name": "shop", "min_size": 1, "max_size": 1, "ping_after": 600, **options}
    pool = ConnectionPool(server.conninfo(dbname="shop"), **options)
    pool.open(wait=True)
    return pool


def commit(pool, query=WORK):
    with pool.connection() as conn:
        conn.execute(query)


def roll_back(pool):
    with suppress(KeyError), pool.connection() as conn:
        conn.execute(WORK)
        raise KeyError


def query(pool):
    pool.query(WORK)


def autocommit(pool):
    with pool.connection() as conn:
        conn.autocommit = True
        conn.execute(WORK)


def unused(pool):
    pool.putconn(pool.getconn())


LOANS = {
    "A transaction that commits": (commit, {}),
    "A transaction that rolls back": (roll_back, {}),
    "``query()``": (query, {}),
    "No statement": (unused, {}),
    "No statement, after a ping": (unused, {"ping_after": 0}),
    "A transaction that commits, with the reset off": (commit, {"reset_session": False}),
}


def transactions(server):
    until(lambda: not backends(server))  # a session reports its counts as it ends
    return server.sql("select xact_commit, xact_rollback from pg_stat_database where datname = 'shop'")[0]


def test_loans_count_as_the_table_says(server):
    measured, times = {}, 50  # enough that the connect's own few transactions round away
    for name, (loan, options) in LOANS.items():
        before = transactions(server)
        with shop_pool(server, **options) as pool:
            for _ in range(times):
                loan(pool)
        pairs = zip(before, transactions(server), strict=True)
        measured[name] = tuple(round((new - old) / times) for old, new in pairs)
    assert measured == COUNTS


def test_reset_takes_no_transaction_id(server):
    following = "select pg_snapshot_xmax(pg_current_snapshot())::text"
    before = server.sql(following)
    with shop_pool(server) as pool:
        for loan in (commit, roll_back, query, autocommit):
            loan(pool)
    assert server.sql(following) == before


def test_activity_filter_hides_idle_resets_and_shows_a_waiting_commit(server):
    name = f"shop@{worker_name()}"
    with shop_pool(server) as pool:
        for loan in (commit, roll_back, query, autocommit):
            loan(pool)
            until(lambda: server.sql(SESSIONS) == [(name, "idle", 1)] and not server.sql(ACTIVITY))

        with psycopg.connect(server.conninfo(dbname="shop")) as rival:
            rival.execute("insert into t values (1)")
            finish = in_thread(commit, pool, "insert into t values (1)")
            [row] = until(lambda: [row for row in server.sql(ACTIVITY) if row[3] == "transactionid"])
            rival.rollback()
        finish()
    assert row[1:3] == (name, "active")
    assert row[4].startswith("COMMIT;reset all;set session authorization default;")


@pytest.mark.parametrize(("utility", "rows"), [("on", 7), ("off", 1)])
def test_statements_filter_leaves_only_the_applications_own(server, utility, rows):
    recorded = (
        "select query from pg_stat_statements join pg_database d on d.oid = dbid where datname = 'shop'"
    )
    with shop_pool(server, kwargs={"options": f"-c pg_stat_statements.track_utility={utility}"}) as pool:
        server.sql("select pg_stat_statements_reset()")
        for loan in (query, autocommit, roll_back, commit):
            loan(pool)
    until(lambda: not backends(server))
    everything = {text for (text,) in server.sql(recorded)}
    kept = everything & {row[0] for row in server.sql(STATEMENTS)}
    assert kept - {"BEGIN", "COMMIT", "ROLLBACK"} == {WORK}
    assert len(everything - kept) == rows
    assert in_shop(server, RESETS) == [(4,)]
