"""What the reader says of SQL text, and that the server splits it in the same way."""

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from syncpool._sql.reader import read
from syncpool._sql.settings import affects_plans, affects_statements, set_sql

from ..helpers import one


@pytest.mark.parametrize(
    ("sql", "commits"),
    [
        ("select '; commit'", False),
        ('select 1 as "; end" -- ; commit', False),
        ("do $x$ begin null; end $x$", False),
        ("create function f() returns int begin atomic select 1; end", False),
        ("prepare transaction_log as select 1", False),
        ("select $1; commit; select $1", True),
        ("select a$b$; commit; select a$b$", True),
        ("select e'\\''; commit; select ''", True),
        ("select '\\'; commit; select ''", True),
        ("select /* /* */ ' */ 1; commit -- '", True),
        ("select '--'; commit", True),
        ("select 'İİİİİİİİ', İİİİ; END", True),
        ("/* x */ PREPARE TRANSACTION 'x'", True),
    ],
)
def test_commit_is_told_from_text_that_looks_like_one(sql, commits):
    assert read(sql).commits is commits


def test_only_a_plain_read_is_taken_for_one():
    reads = [
        'SELECT COUNT(*) FROM "t" WHERE ("t"."into" IN (%s)) -- pay(1)',
        'SAVEPOINT "s1"',
        "(select 1) union (select 'pay(1)'); show all",
        "with a as (select 1) select * from a",
        "copy t (a, b) to stdout",
    ]
    writes = [
        "select pay(1)",
        'select "count" (1)',
        "select mine.count /* */ (1)",
        "select 1; delete from t",
        "select 1 into u",
        "with gone as (delete from t returning id) select * from gone",
        "explain analyze update t set id = 1",
        "copy (delete from t returning id) to stdout",
        "copy t from stdin",
        "anything else",
    ]
    assert [sql for sql in reads + writes if read(sql).writes] == writes


@pytest.mark.parametrize(
    ("sql", "params", "changes"),
    [
        ("update t set search_path = 1", None, []),
        ("set transaction read only; set constraints all deferred", None, []),
        ("alter role a set work_mem = 1", None, []),
        ("do $$ begin raise notice 'set up'; execute 'update t ' || 'set a = 1'; end $$", None, []),
        ('/* t */ SET SESSION "App" . tenant TO 1', None, [("app.tenant", False, False)]),
        ("select 1; set local time zone local", None, [("timezone", True, True)]),
        ("set app.mode = local", None, [("app.mode", False, False)]),
        ("set session authorization default", None, [("session_authorization", False, True)]),
        ("reset all", None, [("all", False, True)]),
        ("select pg_catalog.set_config('Role', f(a, b[1, 2]), 't')", None, [("role", True, False)]),
        ("select set_config('lock_timeout', NULL, false)", None, [("lock_timeout", False, True)]),
        ("select set_config(a || 'b', 'c', d)", None, [("", False, False)]),
        ("select set_config($1::text, $2, $3)", [b"App.X", None, b"\1"], [("app.x", True, True)]),
        ("select set_config($1, $2, $3)", [b"role", b"a", b"\0"], [("role", False, False)]),
        ("do $$ begin if a then execute 'set role b'; end if; end $$", None, [("role", False, False)]),
    ],
)
def test_changes_of_settings_are_found(sql, params, changes):
    assert [change.bind(params)[:3] for change in read(sql).changes] == changes


@pytest.mark.parametrize(
    ("sql", "leftovers"),
    [
        ("select pg_advisory_xact_lock(1), pg_advisory_unlock(1), 'setseed(1)'", []),
        ("create temp table a () on commit drop; insert into temp values (1)", []),
        ("create table temp_files (); create index on pg_temp.a (id); declare c cursor for select 1", []),
        ("create table pg_temp.a (); select 1 into temporary b", ["temp", "temp"]),
        ("select 1 where pg_try_advisory_lock_shared (1); set seed = 1", ["lock", "seed"]),
        ("do 'begin perform dblink_connect(''x''); listen a; end'", ["dblink", "listen"]),
    ],
)
def test_state_that_outlives_a_transaction_is_found(sql, leftovers):
    assert read(sql).leftovers == leftovers


def test_only_known_settings_are_taken_for_harmless():
    names = ["app.tenant", "Statement_Timeout", "role", "search_path", "TimeZone", "enable_seqscan", ""]
    assert [name for name in names if affects_statements(name)] == names[2:]
    assert [name for name in names if affects_plans(name)] == names[4:]


PIECES = ["'", "/*", "/* */", "$a$", "$a", "e'\\", '"', "(", "set_config(", ";", "do $$", "begin ", "a.", " "]


@pytest.mark.parametrize("piece", PIECES)
def test_text_of_any_shape_is_read_in_linear_time(piece):
    """In quadratic time, each of these would take hours."""
    for opening in ("select ", "set ", "create ", "do $x$ "):
        assert read(opening + piece * 100_000 + " x; commit").count >= 1


TEXT = st.lists(st.sampled_from([*"'\"\\;$-\n é", "/*", "*/", "--", "$$", "$a$", "commit"])).map("".join)
INERT = st.one_of(
    TEXT.map(lambda text: "select '{}'".format(text.replace("'", "''"))),
    TEXT.map(lambda text: "select e'{}'".format(text.replace("\\", "\\\\").replace("'", "\\'"))),
    TEXT.map(lambda text: f"select $q${text}$q$"),
    TEXT.map(lambda text: 'select 1 as "x{}"'.format(text.replace('"', '""'))),
    TEXT.map(lambda text: "select 1 --{}\n".format(text.replace("\n", ""))),
    TEXT.map(lambda text: "select /* /* {} */ */ 1".format(text.replace("*", ""))),
    st.sampled_from(["select 1 as a$b$", "commit", "/**/ end", ""]),
)


@pytest.fixture
def conn(server):
    with psycopg.connect(server.conninfo(), autocommit=True) as conn:
        yield conn


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(INERT, min_size=1, max_size=5).map(";".join))
def test_statements_are_those_that_the_server_finds(conn, sql):
    cursor = conn.execute(sql, prepare=False)
    tags = [cursor.statusmessage] if cursor.statusmessage else []
    while cursor.nextset():
        tags.append(cursor.statusmessage)
    assert (read(sql).count, read(sql).commits) == (len(tags), "COMMIT" in tags)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("search_path", ' "$user" ,Public,"a ""b"", c",É'),
        ("search_path", ""),
        ("app.tenant", "é'; \\ 😀"),
        ("app.é", "default"),
        ("app." + "x" * 70, "1"),
        ("DateStyle", "SQL, DMY"),
        ("role", "none"),
    ],
)
def test_set_does_what_set_config_does(conn, name, value):
    conn.execute('create schema "a ""b"", c"; create schema "É"')
    state = (
        "select current_schemas(false)::text" if name == "search_path" else "select current_setting(%(name)s)"
    )
    with conn.transaction():
        conn.execute(set_sql(name, value, local=True))
        found = one(conn, state, {"name": name})
    conn.execute("select set_config(%s, %s, false)", [name, value])
    conn.execute("select 1")
    wanted = one(conn, state, {"name": name})
    conn.execute('drop schema "a ""b"", c", "É"')
    assert found == wanted


@pytest.mark.parametrize(
    ("sql", "leftovers"),
    [
        ("grant execute on function pg_advisory_lock(bigint) to app", []),
        ("create view locks as select pg_try_advisory_lock(1)", []),
        ("do $$ declare listen int; begin listen := 1; end $$", []),
        ("with a as (select 1) select * into temp b from a", ["temp"]),
        ("with a as (select 1) insert into temp select * from a", []),
        ("explain analyze create temp table b as select 1", ["temp"]),
    ],
)
def test_state_is_left_only_by_what_runs_now(sql, leftovers):
    assert read(sql).leftovers == leftovers


def test_reset_that_only_a_commit_follows_affects_no_statement():
    [change] = read("begin; update t set id = 1; reset statement_timeout; commit").changes
    assert not change.is_followed
