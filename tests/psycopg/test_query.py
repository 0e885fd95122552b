"""`query()`."""

import psycopg
import pytest
from psycopg import sql
from psycopg.rows import dict_row

from ..helpers import assert_whole, closes, ids

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("table")]


def test_query_commits_and_gives_rows_or_an_empty_list(pool, server):
    assert pool.query("insert into t values (%s)", [1]) == []
    assert pool.query("insert into t values (%(id)s) returning id", {"id": 2}) == [(2,)]
    assert pool.query(sql.SQL("select {} from t where false").format(sql.Identifier("id"))) == []
    assert pool.query("") == []
    assert pool.query("vacuum t") == []
    assert ids(server) == [1, 2]


@pytest.mark.parametrize("factory", [psycopg.Cursor, psycopg.ClientCursor])
def test_query_uses_the_pools_factories(make_pool, factory):
    pool = make_pool(kwargs={"row_factory": dict_row, "cursor_factory": factory})
    for _ in range(8):
        assert pool.query("select %s::int as n", [1]) == [{"n": 1}]


@pytest.mark.parametrize(
    ("query", "params", "error"),
    [
        ("select 1 / 0", None, psycopg.errors.DivisionByZero),
        ("insert into t values (1, 1), (2, 1) returning id", None, psycopg.errors.UniqueViolation),
        ("insert into t values (1); select 2", None, psycopg.errors.SyntaxError),
        ("select $1::int", None, psycopg.errors.ProtocolViolation),
        ("select %s", [], psycopg.ProgrammingError),
        ("select %s", [object()], psycopg.ProgrammingError),
        ("select %s", 1, TypeError),
    ],
)
def test_failed_query_raises_and_keeps_the_connection(pool, server, query, params, error):
    for _ in range(8):
        with pytest.raises(error):
            pool.query(query, params)
    assert_whole(pool)
    assert (ids(server), closes(pool)) == ([], {})


@pytest.mark.parametrize("query", ["begin", "copy t from stdin", "copy t to stdout"])
def test_statement_that_needs_a_connection_is_refused(pool, query):
    with pytest.raises(psycopg.ProgrammingError, match="connection"):
        pool.query(query)
    assert_whole(pool)


def test_query_keeps_the_transaction_mode_that_configure_chose(make_pool):
    pool = make_pool(configure=lambda conn: conn.set_read_only(True))
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        pool.query("insert into t values (1)")


def test_rows_that_cannot_be_loaded_do_not_pass_for_a_failed_commit(pool, server):
    with pytest.raises(psycopg.DataError, match="was committed"):
        pool.query("insert into t values (1) returning 'infinity'::timestamp")
    assert ids(server) == [1]


def test_a_notification_that_comes_with_a_query_is_delivered(make_pool):
    heard = []

    def configure(conn):
        conn.add_notify_handler(lambda notify: heard.append(notify.payload))
        conn.execute("listen news")

    make_pool(min_size=1, reset_session=False, configure=configure).query("notify news, 'now'")
    assert heard == ["now"]


def watching(seen, first=None):
    """Return options for a pool whose cursors note each statement, and run `first` ahead of it."""

    class Watching(psycopg.Cursor):
        def execute(self, query, params=None, **options):
            seen.append(query)
            if first:
                super().execute(first)
            return super().execute(query, params, **options)

    return {"max_size": 1, "kwargs": {"cursor_factory": Watching}}


def test_query_goes_through_a_cursors_own_execute_and_follows_the_same_rules(make_pool, server):
    pool = make_pool(**watching(seen := []))
    for number in range(8):  # past the point where it is prepared
        assert pool.query("insert into t values (%s) returning id", [number]) == [(number,)]
    assert pool.query("vacuum t") == []
    assert seen == ["insert into t values (%s) returning id"] * 8 + ["vacuum t"]
    with pytest.raises(psycopg.errors.SyntaxError):
        pool.query("insert into t values (8); select 2")
    with pytest.raises(psycopg.errors.UniqueViolation):
        pool.query("insert into t values (8, 1), (9, 1) returning id")
    with pytest.raises(psycopg.ProgrammingError, match="commits by itself"):
        pool.query("begin")
    pool.query("do $$ begin set application_name = 'left'; end $$")
    assert pool.query("show application_name") != [("left",)]
    assert (ids(server), closes(pool)) == (list(range(8)), {})


def test_reset_follows_all_that_a_cursors_own_execute_runs(make_pool):
    pool = make_pool(**watching([], first="set app.tenant = 'acme'"))
    assert pool.query("show app.tenant") == [("acme",)]
    with pool.connection() as conn:
        assert psycopg.Cursor(conn).execute("show app.tenant").fetchone() == ("",)
