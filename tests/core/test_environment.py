"""`from_env()`, with variables as people type them."""

import os
import traceback

import pytest

from syncpool import ConnectionPool, FailoverPool

URL = "postgresql://app:sesame@db.invalid/shop"  # never used: a pool connects at its first loan


@pytest.fixture(autouse=True)
def export(monkeypatch):
    def export(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    for name in [name for name in os.environ if name.startswith("SYNCPOOL_")]:
        monkeypatch.delenv(name)
    export(DATABASE_URL=URL)
    return export


def test_variables_override_defaults_and_add_to_dicts(export, server, pool_class):
    export(
        DATABASE_URL=server.conninfo(),
        SYNCPOOL_MAX_SIZE="3",
        SYNCPOOL_MIN_SIZE="",
        SYNCPOOL_SETTINGS='{"app.a": 1}',
        SYNCPOOL_SETTINGS__statement_timeout="7s",
        SYNCPOOL_KWARGS__AUTOCOMMIT="true",
    )
    with pool_class.from_env(min_size=2, max_size=9, settings={"app.b": 2}) as pool:
        assert (type(pool), pool.min_size, pool.max_size) == (pool_class, 2, 3)
        with pool.connection() as conn:
            assert conn.autocommit is True
            shown = [conn.execute(f"show {n}").fetchone()[0] for n in ("app.a", "app.b", "statement_timeout")]
    assert shown == ["1", "2", "7s"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("10", 10), ("30s", 30), ("300ms", 0.3), (" 1.5 MIN\n", 90), ("2m", 120), ("1h", 3600), ("1e1", 10)],
)
def test_a_time_may_have_a_unit(export, text, seconds):
    export(SYNCPOOL_TIMEOUT=text)
    assert ConnectionPool.from_env().timeout == seconds


def test_the_pools_own_url_comes_first(export, server):
    export(SYNCPOOL_URL=server.conninfo())
    with ConnectionPool.from_env() as pool:
        assert pool.query("select 1") == [(1,)]


def test_a_second_database_never_gets_the_first_ones_url(export):
    export(REPORTS_MAX_SIZE="2", SYNCPOOL_MAX_SIZE="7")
    with pytest.raises(ValueError, match="export REPORTS_URL"):
        ConnectionPool.from_env("REPORTS")
    export(REPORTS_URL=URL)
    assert ConnectionPool.from_env("REPORTS").max_size == 2


def test_variables_of_flask_django_and_the_demo_are_left_alone(export):
    export(
        SYNCPOOL_REPLICAS=URL,
        SYNCPOOL_MAX_LAG="1",
        SYNCPOOL_REPLICA_COOKIE="on",
        SYNCPOOL_REPLICA_FALLBACK="off",
        SYNCPOOL_FAILOVER="off",
        SYNCPOOL_DEMO_URL="nonsense",
        SYNCPOOL_UNDER_TEST="1",
        FLASK_SYNCPOOL_MAX_SIZE="2",
    )
    assert ConnectionPool.from_env().max_size == 10


def test_failover_pool_takes_its_own_options_too(export):
    export(SYNCPOOL_FAILOVER="true", SYNCPOOL_GRACE="2s", SYNCPOOL_MAX_SIZE="4")
    pool = FailoverPool.from_env()
    assert (pool._policy.grace, pool.max_size) == (2, 4)


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("DATABASE_URL", " ", "'postgresql://' URL"),
        ("DATABASE_URL", URL.replace("://", "+psycopg://"), "drop the"),
        ("SYNCPOOL_MAXSIZE", "5", "no option's name"),
        ("SYNCPOOL_max_size", "5", "no option's name"),
        ("SYNCPOOL_DSN", URL, "no option's name"),
        ("SYNCPOOL_REPORTS_URL", URL, "no option's name"),
        ("SYNCPOOL_MAX_SIZE", "10s", "must be an int"),
        ("SYNCPOOL_MAX_SIZE__A", "1", "not a dict"),
        ("SYNCPOOL_TIMEOUT", "5 weeks", "number of seconds"),
        ("SYNCPOOL_TIMEOUT", "s", "number of seconds"),
        ("SYNCPOOL_TIMEOUT", "-1s", "finite"),
        ("SYNCPOOL_KWARGS", "{'password': 'sesame'}", "JSON"),
        ("SYNCPOOL_FAILOVER", "maybe", "true or false"),
        ("SYNCPOOL_FAILOVER", "true", "FailoverPool.from_env"),
        ("SYNCPOOL_GRACE", "1", "FailoverPool.from_env"),
    ],
)
def test_a_mistake_names_its_variable_and_no_password(export, name, text, advice):
    export(**{name: text})
    with pytest.raises(ValueError, match=f"{name}.*{advice}") as caught:
        ConnectionPool.from_env()
    assert "sesame" not in "".join(traceback.format_exception(caught.value))


def test_a_bad_default_is_not_blamed_on_a_variable():
    with pytest.raises(TypeError, match=r"^max_size must be an int"):
        ConnectionPool.from_env(max_size=1.5)
