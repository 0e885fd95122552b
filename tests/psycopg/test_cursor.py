"""BEGIN travels with a transaction's first statement, and nothing else differs from psycopg's cursor."""

import inspect
import select
from contextlib import suppress

import psycopg
import pytest

from ..helpers import PATIENCE, ids, one, terminate

pytestmark = pytest.mark.quick

INSERT = "insert into t values (%s)"


@pytest.mark.parametrize("prepare", [None, False, True])
def test_first_statement_is_inside_the_transaction(pool, server, table, prepare):
    for number in range(8):
        with pool.connection() as conn:
            cursor = conn.execute(f"{INSERT} returning id", [number], prepare=prepare, binary=number > 5)
            assert (cursor.fetchall(), cursor.rowcount, cursor.nextset()) == ([(number,)], 1, None)
            assert conn.info.transaction_status == psycopg.pq.TransactionStatus.INTRANS
            assert number not in ids(server)


def test_transaction_has_the_connections_modes(pool):
    with pool.connection() as conn:
        conn.isolation_level, conn.read_only = psycopg.IsolationLevel.SERIALIZABLE, True
        modes = "select current_setting(%s), current_setting('transaction_read_only')"
        assert conn.execute(modes, ["transaction_isolation"]).fetchone() == ("serializable", "on")


def test_statement_is_skipped_if_begin_fails(pool, server, table):
    with pool.connection() as conn:
        conn._begin_statement = b"BEGIN nonsense"
        with pytest.raises(psycopg.errors.SyntaxError):
            conn.execute(INSERT, [1])
    assert ids(server) == []


def test_failing_first_statement_aborts_the_transaction(pool):
    with pytest.raises(psycopg.errors.InFailedSqlTransaction), pool.connection() as conn:
        with pytest.raises(psycopg.errors.DivisionByZero):
            conn.execute("select 1 / %s", [0])
    assert pool.metrics().connects == 1


@pytest.mark.parametrize("params", [[object()], [1] * 70_000], ids=["by psycopg", "by libpq"])
def test_connection_serves_on_after_a_statement_that_is_refused_before_it_is_sent(pool, params):
    with pool.connection() as conn:
        with pytest.raises(psycopg.Error):
            conn.execute("select " + "+".join(["%s"] * len(params)), params)
        assert (conn.autocommit, one(conn, "select %s::int", [7])) == (False, 7)


def test_loss_in_the_first_statement_is_not_taken_for_a_commit(pool, server, table):
    with pytest.raises(psycopg.OperationalError, match="nothing was committed"), pool.connection() as conn:
        terminate(server, conn.info.backend_pid)
        with suppress(psycopg.OperationalError):
            conn.execute(INSERT, [1])


def test_a_notification_that_comes_with_the_first_statement_is_delivered(pool, server):
    heard = []
    with pool.connection() as conn:
        conn.add_notify_handler(lambda notify: heard.append(notify.payload))
        conn.execute("listen news")
        conn.commit()
        server.sql("notify news, 'now'")
        select.select([conn], [], [], PATIENCE)
        conn.execute("select %s", [1])
        assert heard == ["now"]


@pytest.mark.parametrize("sql", ["select 1", "select 1; select 2", "select $$1$$::int", "values (1)"])
def test_client_side_cursor_runs_any_first_statement_in_a_transaction(make_pool, sql):
    with make_pool(kwargs={"cursor_factory": psycopg.ClientCursor}).connection() as conn:
        assert conn.execute(sql).fetchall() == [(1,)]
        assert conn.info.transaction_status.name == "INTRANS"


class Labelled(psycopg.Cursor):
    def __init__(self, label, *, conn):
        super().__init__(conn)
        self.label = label


class OfRepository(psycopg.ClientCursor):
    def __init__(self, repository):
        super().__init__(repository["conn"])


class Counted(psycopg.Cursor):
    def __new__(cls, *args, **kwargs):
        return super().__new__(cls)


@pytest.mark.parametrize(
    "make", [lambda conn: Labelled("x", conn=conn), lambda conn: OfRepository({"conn": conn}), Counted]
)
def test_cursor_with_its_own_constructor_has_the_transaction_and_the_settings(pool, server, table, make):
    with pool.connection() as conn, pool.use_settings({"app.tenant": 7}):
        cursor = make(conn)
        cursor.execute(INSERT, [1])
        conn.rollback()
        assert ids(server) == []
        with pool.use_settings({"app.tenant": 8}):
            assert cursor.execute("select current_setting('app.tenant')").fetchone() == ("8",)


def test_cursor_class_keeps_its_signature_and_the_new_of_a_later_base(pool):
    class Noting:
        def __new__(cls, conn):
            cursor = super().__new__(cls)
            cursor.made_for = conn
            return cursor

    class Cursor(psycopg.Cursor, Noting):
        pass

    with pool.connection() as conn:
        assert Cursor(conn).made_for is conn
    assert list(inspect.signature(psycopg.Cursor).parameters) == ["connection", "row_factory"]


def test_mogrify_during_a_stream_is_not_taken_for_a_statement(pool):
    with pool.connection() as conn:
        cursor = psycopg.ClientCursor(conn)
        for _ in conn.cursor().stream("select 1"):
            cursor.mogrify("select set_config('app.tenant', %s, false)", ["1"])
        with pool.use_settings({"app.tenant": 7}):
            assert one(conn, "select current_setting('app.tenant')") == "7"
