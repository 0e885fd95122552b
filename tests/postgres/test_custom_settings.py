"""A custom setting that a session's set-up makes is kept for every loan, or the pool refuses to connect."""

import psycopg
import pytest
from psycopg.types import TypeInfo

from syncpool import ConnectionPool, ConnectionRejected

OBJECTS = """
create schema set_up;
set search_path = set_up;
create table names (name text, value text);
insert into names values ('app.region', 'eu');
create function plain() returns text language sql as $$ select set_config('app.region', 'eu', false) $$;
create function nested() returns void language plpgsql as $$ begin perform set_up.plain(); end $$;
create procedure "By_Set"() language plpgsql as $$ begin set app.region = 'eu'; end $$;
create function setter(name text, value text) returns text language sql
    as $$ select set_config(name, value, false) $$;
create function dynamic(value text) returns void language plpgsql
    as $$ begin execute format('set app.region = %L', value); end $$;
create function from_a_table() returns text language sql
    as $$ select set_config('app.region', (select max(value) from set_up.names), false) $$;
create function with_asides() returns void language plpgsql as $$ begin
    -- It doesn't call set_config('app.' || name, value, false).
    perform set_config('app.' || lower('X'), concat('a', 'b'), true), set_up.plain();
end $$;
create function on_login() returns trigger language plpgsql
    as $$ begin perform set_up.plain(); return null; end $$;
create table logins (id int);
create trigger on_login before insert on logins for each row execute function on_login();
create view ready as select plain();
create function prefixed(name text) returns text language sql
    as $$ select set_config('app.' || name, 'eu', false) $$;
create function each_row() returns setof text language sql
    as $$ select set_config(name, value, false) from set_up.names $$;
create function formatted(name text) returns void language plpgsql
    as $$ begin execute format('set app.%I = %L', name, 'eu'); end $$;
"""


@pytest.fixture(scope="module", autouse=True)
def objects(server):
    server.sql(OBJECTS)
    yield
    server.sql("drop schema set_up cascade")


@pytest.fixture(params=["configure", "connect"])
def set_up_by(request, server):
    def make(sql, params=None, **options):
        class Connection(psycopg.Connection):
            @classmethod
            def connect(cls, *args, **kwargs):
                conn = super().connect(*args, **kwargs)
                conn.execute(sql, params)
                return conn

        if request.param == "connect":
            return ConnectionPool(server.conninfo(), connection_class=Connection, **options)
        return ConnectionPool(server.conninfo(), configure=lambda conn: conn.execute(sql, params), **options)

    return make


@pytest.mark.parametrize(
    ("sql", "params"),
    [
        ("set app.region = 'eu'", None),
        ("select set_config(%s, value, false) from set_up.names", ["app.region"]),
        ("select set_config(key, value, false) from json_each_text(%s)", ['{"app.region": "eu"}']),
        ("do 'begin perform set_config(''app.region'', ''eu'', false); end'", None),
        ("select set_up.plain()", None),
        ("select set_up.nested()", None),
        ('call set_up."By_Set"()', None),
        ("select set_up.setter(%s, 'eu')", ["app.region"]),
        ("select set_up.dynamic('eu')", None),
        ("select set_up.from_a_table()", None),
        ("select set_up.with_asides()", None),
        ("insert into set_up.logins values (1)", None),
        ("select * from set_up.ready", None),
    ],
)
def test_custom_setting_is_there_for_every_loan(set_up_by, sql, params):
    with set_up_by(sql, params, min_size=1) as pool:
        for _ in range(2):
            assert pool.query("show app.region") == [("eu",)]
            pool.query("do $$ begin set app.region = 'us'; end $$")


@pytest.mark.parametrize(
    ("sql", "place"),
    [
        ("select set_config('app.' || 'region', 'eu', false)", "a setting under"),
        ("select set_config(name, value, false) from set_up.names", "a setting under"),
        ("select set_up.prefixed('region')", "function prefixed"),
        ("select set_up.each_row()", "function each_row"),
        ("select set_up.formatted('region')", "function formatted"),
        ("select set_up.setter(name, value) from set_up.names", "function setter"),
        ("select set_up.setter('app.' || 'region', 'eu')", "function setter"),
    ],
)
def test_computed_name_is_refused_with_a_cure_that_works(set_up_by, sql, place):
    with set_up_by(sql) as pool, pytest.raises(ConnectionRejected, match=f"{place}.*reset_session=False"):
        pool.query("select 1")
    with set_up_by(sql, reset_session=False) as pool:
        assert pool.query("show app.region") == [("eu",)]


def test_ordinary_configure_is_not_refused(make_pool):
    def configure(conn):
        TypeInfo.fetch(conn, "int4")
        conn.execute("select 'a.' || name from set_up.names")
        conn.execute("select set_config(name, '9MB', false) from pg_settings where name = 'work_mem'")
        conn.execute("do $$ begin execute format('set search_path = %I', 'shop'); end $$")

    assert make_pool(configure=configure).query("show work_mem") == [("9MB",)]


def test_connect_makes_an_instance_of_its_own_class_and_keeps_its_state_there(make_pool):
    class Counting(psycopg.Connection):
        made = ()

        @classmethod
        def connect(cls, *args, **kwargs):
            conn = super().connect(*args, **kwargs)
            cls.made += (type(conn),)
            return conn

    make_pool(connection_class=Counting, min_size=1, open=True)
    assert set(Counting.made) == {Counting}
