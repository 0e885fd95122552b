"""A slip in the connection settings is refused by name, and never shows the password."""

import logging
import os
import socket
import traceback
from contextlib import contextmanager
from unittest.mock import patch

import psycopg
import pytest
from flask import Flask
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from psycopg.conninfo import conninfo_to_dict, make_conninfo

import syncpool
from syncpool.cli.commands import run
from syncpool.flask import SyncPool

HOST = "db.test"
#: The two halves of each password. Neither may show.
HEAD, TAIL = "Zq7xK", "9vWj4"
SECRET = HEAD + TAIL
URL = f"postgresql://app:{SECRET}@{HOST}/shop"


@pytest.fixture(scope="module", autouse=True)
def fence(server):
    """Keep every connect to the test's server, and every name from the real resolver.

    Any other place fails with an error that quotes it, as the resolver's and libpq's errors do.
    """
    resolve, connect = socket.getaddrinfo, psycopg.Connection.connect.__func__

    def look_up(host, port, *args, **kwargs):
        if host not in (HOST, server.host):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(server.host, port, *args, **kwargs)

    def fenced(cls, conninfo="", **kwargs):
        params = {"host": os.environ["PGHOST"], "port": os.environ["PGPORT"]}
        params |= conninfo_to_dict(conninfo) | {k: v for k, v in kwargs.items() if v is not None}
        place = params["host"], params.get("hostaddr") or server.host, str(params["port"])
        if place[0] not in (HOST, server.host) or place[1:] != (server.host, str(server.port)):
            raise psycopg.OperationalError(f"connection to server at {place} failed: Connection refused")
        return connect(cls, conninfo, **kwargs)

    with (
        patch.dict(os.environ, PGHOST=HOST, PGPORT=str(server.port), PGGSSENCMODE="disable"),
        patch("socket.getaddrinfo", look_up),
        patch.object(psycopg.Connection, "connect", classmethod(fenced)),
    ):
        yield


def everything_in(error):
    """The error's text and repr, and those of its causes and contexts, even the suppressed ones."""
    if error is None:
        return ""
    own = "".join(traceback.format_exception_only(error)) + repr(error) + repr(getattr(error, "object", ""))
    return own + everything_in(error.__cause__) + everything_in(error.__context__)


@contextmanager
def no_secret_shows():
    """Yield a list for whatever the user could see. Logs and the block's error are added to it."""
    seen = []
    handler, logger = logging.Handler(), logging.getLogger("syncpool")
    handler.emit = lambda record: seen.append(handler.format(record) + repr(vars(record)))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield seen
    except (ValueError, psycopg.Error) as error:
        seen.append(everything_in(error))
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    shown = "\n".join(map(str, seen)).lower()
    assert HEAD.lower() not in shown and TAIL.lower() not in shown, shown


def use(seen, cls, *args, timeout=0.15, **options):
    events = []
    pool = cls(*args, timeout=timeout, **options)
    pool.add_listener(events.append)
    try:
        if cls is syncpool.Router:
            with pool.replica(fallback=False):
                pass
        else:
            pool.query("select 1")
    finally:
        seen += [repr(pool), repr(pool.metrics())]
        pool.close()
        seen += map(repr, events)


#: Each form is a list of parts. A slip changes one of the marks between the words.
FORMS = [
    "postgresql :// app : {secret} @ {host} : {port} / postgres ? sslmode = disable",
    "postgresql :// app @ {host} : {port} / postgres ? password = {secret} & sslmode = disable",
    "postgresql :// {host} / postgres ? sslmode = disable & user = app & password = {secret}",
    "postgresql :// app : {secret} @ {host} / postgres ? pgbouncer = true & connection_limit = 1",
    "postgresql+psycopg :// app : {secret} @ {host} / postgres",
    "jdbc : postgresql :// {host} : {port} / postgres ? user = app & password = {secret} & ssl = false",
    "host = {host} _ port = {port} _ user = app _ password = {secret} _ dbname = postgres",
    "user = app _ dbname = postgres _ password = ' {secret} '",
    "user = app _ connect_timeout = 5 _ password = {secret}",
    "user = app _ sslmode = disable _ password = {secret}",
    "host = {host} ; port = {port} ; user = app ; password = {secret}",
    "Host = {host} ; Port = {port} ; Username = app ; Password = {secret} ; Database = postgres",
    "Server = {host} ; User _ Id = app ; Pwd = {secret} ;",
]
MARKS = ["", " ", ";", "&", "?", ",", ":", "/", "@", "=", "'", "\n"]


@st.composite
def slipped(draw):
    parts = [part.replace("_", " ") if part == "_" else part for part in draw(st.sampled_from(FORMS)).split()]
    at = draw(st.sampled_from([n for n, part in enumerate(parts) if not any(map(str.isalnum, part))]))
    inside = draw(st.sampled_from([*MARKS, "%", "#", "&x=", " x=", "?x="]))
    # If the password's own : or @ stands in for the one that was lost, the URL is a valid, different one.
    assume(not (inside == parts[at] and inside in ":@"))
    parts[at] = draw(st.sampled_from([parts[at], parts[at] * 2, *MARKS]))
    secret = HEAD + inside + TAIL
    return "".join(parts).replace("{secret}", secret + draw(st.sampled_from(["", "="])))


def filled(text, server):
    return text.replace("{host}", HOST).replace("{port}", str(server.port))


@pytest.mark.long
@settings(max_examples=200)
@given(text=slipped(), as_function=st.booleans())
@example(text=f"host={{host}};port=1;password={SECRET}", as_function=False)
@example(text=f"postgresql://app:x@{{host}}/db&password={SECRET}", as_function=True)
@example(text=f"postgresql://app:{HEAD}@@{TAIL}/db", as_function=False)
@example(text=f"postgresql://{{host}}:{{port}}@app:{SECRET}/db", as_function=False)
@example(text=f"postgresql://{{host}}:{{port}}?password={HEAD}@{TAIL}", as_function=False)
@example(text=f"user=app port={SECRET} password={{port}}", as_function=False)
@example(text=f"user=app host={HEAD}!{TAIL} password={{host}}", as_function=False)
@example(text=f"user=app dbname={SECRET} password=postgres", as_function=False)
@example(text=f"user=app {SECRET}=password", as_function=False)
def test_no_slip_in_a_conninfo_shows_the_password(server, text, as_function):
    text = filled(text, server)
    with no_secret_shows() as seen:
        use(seen, syncpool.ConnectionPool, (lambda: text) if as_function else text)


@settings(max_examples=60)
@given(text=slipped(), way=st.sampled_from(["failover", "replica", "flask", "command"]))
def test_no_slip_shows_the_password_by_any_other_way_in(server, text, way):
    text = filled(text, server)
    with no_secret_shows() as seen:
        if way == "failover":
            use(seen, syncpool.FailoverPool, text)
        elif way == "replica":
            use(seen, syncpool.Router, server.conninfo(), [text])
        elif way == "flask":
            app = Flask("shop")
            app.config.update(SYNCPOOL_URL=text, SYNCPOOL_TIMEOUT=0.15)
            with SyncPool(app).pool as pool:
                pool.query("select 1")
        else:
            with patch("sys.stderr") as stderr:
                assert run(["doctor", text]) == 2
            seen.append(repr(stderr.write.call_args_list))


PASTED = [
    URL,
    f"jdbc:postgresql://{HOST}/shop?user=app&password={SECRET}",
    f"host={HOST} password={SECRET}",
    f"Server={HOST};Pwd={SECRET}",
    f"shop&password={SECRET}",
]
VARIABLES = {
    "dbname": "PGDATABASE",
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "port": "PGPORT",
    "user": "PGUSER",
    "service": "PGSERVICE",
    "sslmode": "PGSSLMODE",
    "options": "PGOPTIONS",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "target_session_attrs": "PGTARGETSESSIONATTRS",
}


@pytest.mark.parametrize("keyword", VARIABLES)
def test_a_conninfo_pasted_into_one_field_is_refused_by_name(pool_class, monkeypatch, capsys, keyword):
    def refused(name, *args, **options):
        with no_secret_shows() as seen:
            use(seen, pool_class, *args, timeout=30, **options)
        assert name.lower().removeprefix("pg") in seen[-1].lower() and "connection to" not in seen[-1]

    for text in PASTED:
        refused(keyword, kwargs={keyword: text})
        refused(keyword, kwargs=lambda text=text: {keyword: text})
        refused(keyword, make_conninfo(**{keyword: text}))
        with monkeypatch.context() as patched:
            patched.setenv(VARIABLES[keyword], text)
            refused(keyword if keyword == "connect_timeout" else VARIABLES[keyword])
            assert run(["doctor"]) == 2
            complaint = capsys.readouterr().err
            assert VARIABLES[keyword] in complaint and SECRET not in complaint


def test_a_service_file_is_checked_too(monkeypatch, tmp_path):
    (tmp_path / "services").write_text(f"[shop]\ndbname={URL}\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    with pytest.raises(ValueError, match="the service file's dbname holds a URL"):
        syncpool.ConnectionPool("service=shop")


def test_a_variable_that_is_overridden_does_no_harm(make_pool, server, monkeypatch):
    monkeypatch.setenv("PGDATABASE", URL)
    assert make_pool().query("select 1") == make_pool(server.conninfo).query("select 1") == [(1,)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"conninfo": f"host=h;port=1;password={SECRET}"}, "host has a password in it.*Put spaces between"),
        (
            {"conninfo": f"postgresql://app@h/db&password={SECRET}"},
            r"dbname has a password in it.*put \? bef",
        ),
        ({"conninfo": "postgresql://app@h/db&sslmode=require"}, "dbname has other parameters in it"),
        ({"conninfo": "postgresql://app@h/db&pgbouncer=true"}, "dbname has other parameters in it"),
        ({"conninfo": f"postgresql://u:{SECRET}@@h/db"}, "stray '@'"),
        ({"conninfo": f"Host=h;Password={SECRET}"}, "semicolons"),
        ({"conninfo": f"jdbc:{URL}"}, "drop the 'jdbc:'"),
        ({"conninfo": f"DATABASE_URL={URL}"}, "must start with exactly"),
        ({"conninfo": f"postgresql://h/db?password={HEAD}&schema={TAIL}"}, "name is not shown"),
        ({"conninfo": f"postgresql://app:1/{HEAD}?schema={TAIL}@h/db"}, "name is not shown"),
        ({"kwargs": {"host": "db:5432"}}, "Give the port, the user and the password separately"),
        ({"kwargs": {"dbname": f"app:{SECRET}@h/shop"}}, "holds a URL, or part of one"),
        ({"kwargs": {"port": SECRET}}, "is not a number"),
        ({"kwargs": {"password": f"{SECRET}\udce9"}}, "not valid UTF-8"),
        ({"kwargs": {f"password={SECRET}": ""}}, "kwargs has a key"),
        ({"pooler": URL}, "looks like a conninfo"),
    ],
)
def test_the_refusal_names_the_mistake(arguments, message):
    with no_secret_shows() as seen, pytest.raises(ValueError, match=message) as caught:
        try:
            syncpool.ConnectionPool(**arguments)
        except ValueError as error:
            seen.append(everything_in(error))
            raise
    assert "schema" not in str(caught.value)


@pytest.mark.parametrize(
    ("conninfo", "name"),
    [
        (f"{URL}?pgbouncer=true&connection_limit=1&schema=x", "pgbouncer"),
        (f"{URL}?pool_max_conns=10", "pool_max_conns"),
        (f"{URL}?ssl=true&currentSchema=x", "currentSchema"),
        (f"{URL}?max_size=3", "max_size"),
        (f"{URL}?autocommit=true", "autocommit"),
        (f"postgresql://h/db?user=app@server&schema=x&password={SECRET}", "schema"),
        (f"password='{SECRET}' lock_timeout=5", "lock_timeout"),
        ("database=shop", "database"),
    ],
)
def test_unknown_parameter_is_named(conninfo, name):
    with pytest.raises(
        ValueError, match=f"^conninfo has '{name}', which is no connection parameter"
    ) as caught:
        syncpool.ConnectionPool(conninfo)
    assert not any(text in str(caught.value) for text in (SECRET, "percent-encode", "connect_timeout"))


@pytest.mark.parametrize(
    "params",
    [
        *({"user": user} for user in ("app@server", "IAM:ann@example.com", "CN=app,OU=it", "spiffe://a/b")),
        *({"dbname": name} for name in ("password", "my shop", "a=b", "R&D", "shop@eu", "a:b", "café")),
        *({"host": host} for host in ("/cloudsql/a:b:c", "/tmp/my dir", "@abstract", r"C:\sockets", "")),
        *({"host": host} for host in ("::1", "fe80::1%eth0", "my_db.", "a, b", "bücher.test")),
        {"host": "project:instance", "hostaddr": "127.0.0.1"},
        {"host": "a,b", "port": "5432,"},
        {"options": "-c search_path=a,b -c app.password=x --app.url=https://a/b -c password_encryption=md5"},
        {"options": "endpoint=ep-1"},
        {"application_name": "password reset: host=web1; https://shop.test/"},
        {"passfile": "/run/secrets/password"},
    ],
    ids=str,
)
def test_unusual_values_are_accepted(pool_class, params):
    for pool in (pool_class(make_conninfo(**params), open=False), pool_class(kwargs=params, open=False)):
        assert pool.closed


@pytest.mark.parametrize("password", [URL, "host=h;password=x", "a b'c\\d@e/f?g&h=%", "endpoint=e;pwd=é"])
def test_a_password_may_hold_anything(make_pool, server, role, password):
    server.sql(psycopg.sql.SQL("alter role visitor password {}").format(password).as_string())
    encoded = "".join(f"%{byte:02x}" for byte in password.encode())
    for pool in (
        make_pool(server.conninfo(user=role, password=password)),
        make_pool(kwargs={"user": role, "password": password}),
        make_pool(f"postgresql://{role}:{encoded}@{server.host}:{server.port}/postgres"),
    ):
        assert pool.query("select current_user") == [(role,)]
