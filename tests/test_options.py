"""Bad input is refused when the pool is made, by name."""

import traceback

import psycopg
import pytest

from syncpool._connect.target import build_target

pytestmark = pytest.mark.quick

TIMES = ["timeout", "max_idle", "max_lifetime", "ping_after", "leak_threshold", "reconnect_timeout"]


async def coroutine(conn):
    pass


@pytest.mark.parametrize("name", TIMES)
@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), "5s", True, 10**400])
def test_bad_time(pool_class, name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must be a.* number of seconds"):
        pool_class(**{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timeout": None}, "timeout must be a number"),
        ({"min_size": 5, "max_size": 2}, r"min_size \(5\) is above max_size \(2\)"),
        ({"min_size": -1}, "min_size must be from 0"),
        ({"max_size": 0}, "max_size must be from 1"),
        ({"max_size": "10"}, "max_size must be an int, not '10'"),
        ({"max_size": 10**9}, "max_size must be from 1 to 100,000"),
        ({"maxsize": 3}, "unexpected keyword argument 'maxsize'"),
        ({"_policy": None}, "unexpected keyword argument '_policy'"),
        ({"connection_class": psycopg.AsyncConnection}, "connection_class is async"),
        ({"connection_class": dict}, "connection_class must be"),
        ({"configure": coroutine}, "configure is an async function"),
        ({"check": True}, "check must be a function"),
        ({"reset_session": "false"}, "reset_session must be True, False or 'discard'"),
        ({"open": "no"}, "open must be True or False"),
        ({"name": "x" * 201}, "name has 201 characters"),
        ({"settings": "a=b"}, "settings must be a dict"),
        ({"settings": {"a.b": None}}, r"settings\['a.b'\] must be a str"),
        ({"settings": {"a.b": "x\0"}}, "NUL"),
        ({"settings": {"a.b": "x" * 100_001}}, "over the limit"),
        ({"kwargs": {"database": "shop"}}, "kwargs has 'database'"),
        ({"kwargs": {"connect_timeout": "5s"}}, "connect_timeout must be a plain number"),
        ({"conninfo": None}, "conninfo must be a str"),
    ],
)
def test_bad_option(pool_class, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pool_class(**options)


@pytest.mark.parametrize(
    ("conninfo", "message"),
    [
        ("postgresql+psycopg://app:hunter2@db/shop", "SQLAlchemy URL: drop the '\\+driver'"),
        ("mysql://app:hunter2@db/shop", "must start with exactly"),
        ('"postgresql://app:hunter2@db/shop"', "must start with exactly"),
        ("postgresql://app:hunter2%@db/shop", "percent-encode"),
        ("postgresql://app:x@hunter2@db/shop", "stray '@'"),
        ("postgresql://app:x@hunter2/y@db/shop", "stray '@'"),
        ("postgresql://app:hunter2/x@db/shop", "malformed"),
        ("host=db password=my hunter2", "neither a postgresql:// URL nor"),
        ("host=db password='hunter2", "unterminated"),
        ("host=db user= password=hunter2", "no value"),
        ("hots=db password=hunter2", "conninfo has 'hots'"),
        ("host=db\0 password=hunter2", "NUL"),
    ],
)
def test_malformed_conninfo_is_refused_without_its_password(pool_class, conninfo, message):
    with pytest.raises(ValueError, match=message) as caught:
        pool_class(conninfo)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    "terms", [{"timeout": -1}, {"label": 7}, {"leak_threshold": 0}, {"settings": {"a.b": []}}], ids=str
)
def test_bad_terms_of_a_loan(pool, terms):
    for borrow in (pool.connection, pool.getconn):
        with pytest.raises((TypeError, ValueError), match=next(iter(terms))):
            borrow(**terms)
    assert pool.metrics().idle == 1


def test_url_read_from_a_file_works(make_pool, server):
    url = f"postgres://postgres:{server.password}@{server.host}:{server.port}/postgres\r\n"
    assert make_pool(url).query("select 1") == [(1,)]


def test_connect_timeout_is_five_seconds_unless_the_user_set_one(make_pool, monkeypatch):
    def timeout(conninfo="", **kwargs):
        return build_target(conninfo, kwargs, make_pool()._handle.options).kwargs["connect_timeout"]

    assert [timeout(), timeout("connect_timeout=9"), timeout(connect_timeout=0.5)] == [5, 9, 1]
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "7")
    assert timeout() == 7


@pytest.mark.parametrize("name", ["conninfo", "kwargs", "max_idle", "timeout"])
def test_option_that_is_assigned_later_is_refused_and_not_ignored(pool_class, name):
    with pytest.raises(AttributeError):
        setattr(pool_class("dbname=shop"), name, "new")
