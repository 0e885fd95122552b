"""Configuration as people type it."""

import math
import os
import traceback

import psycopg
import pytest
from flask import Flask

import syncpool
from syncpool.flask import SyncPool

URL = "postgresql://app:sesame@db.invalid/shop"  # never used: a pool connects at its first loan


@pytest.fixture(params=["raw", "from_prefixed_env"])
def configure(request, monkeypatch):
    def configure(**keys):
        app = Flask("shop")
        keys = {f"SYNCPOOL_{key}": value for key, value in {"URL": URL, **keys}.items()}
        if request.param == "raw":
            app.config.update(keys)
        else:
            for key, value in keys.items():
                monkeypatch.setenv(f"FLASK_{key}", value)
            app.config.from_prefixed_env()
        return SyncPool(app).pool

    return configure


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("MAX_SIZE", " 20\r\n", 20),
        ("MAX_SIZE", "", 10),
        ("MIN_SIZE", "0", 0),
        ("TIMEOUT", ".5", 0.5),
        ("TIMEOUT", "30s", 30),
        ("MAX_IDLE", "None", math.inf),
        ("LEAK_THRESHOLD", "null", math.inf),
        ("LEAK_STACKS", "1", True),
        ("LEAK_STACKS", "Yes", True),
        ("RESET_SESSION", "False", False),
        ("RESET_SESSION", "0", False),
        ("RESET_SESSION", "DISCARD", "discard"),
        ("POOLER", "Transaction", "transaction"),
        ("POOLER", "session", "session"),
        ("POOLER", "None", None),
        ("SETTINGS", '{"statement_timeout": "5s"}', {"statement_timeout": "5s"}),
        ("KWARGS", '{"autocommit": "False"}', {"autocommit": False}),
        ("CONFIGURE", "os.path:basename", os.path.basename),
        ("CONNECTION_CLASS", "psycopg.Connection", psycopg.Connection),
    ],
)
def test_text_is_read_as_the_options_type(configure, key, text, value):
    options = configure(**{key: text})._handle.options
    assert getattr(options.route if key == "POOLER" else options, key.lower()) == value


@pytest.mark.parametrize("name", ["Shop", "2024"])
def test_a_name_stays_text(configure, name):
    assert configure(NAME=name).name == name


def test_an_entry_adds_to_its_dict(configure):
    pool = configure(SETTINGS='{"app.a": "x"}', SETTINGS__lock_timeout="5s")
    assert pool._handle.options.settings == {"app.a": "x", "lock_timeout": "5s"}


def test_failover_is_one_key(configure):
    assert type(configure(FAILOVER="off")) is syncpool.ConnectionPool
    pool = configure(FAILOVER="True", CHECK_INTERVAL="0.5")
    assert (type(pool), pool._policy.check_interval) == (syncpool.FailoverPool, 0.5)


@pytest.mark.parametrize(
    ("key", "text", "advice"),
    [
        ("URL", "", "is not set"),
        ("URL", f'"{URL} ', "must start with"),
        ("URL", URL.replace("://", "+psycopg://"), "drop the"),
        ("MAXSIZE", "5", "no option's name"),
        ("max_size", "5", "no option's name"),
        ("DSN", URL, "no option's name"),
        ("CONNECTION_LIMIT", "5", "no option's name"),
        ("REPORTS_URL", URL, "no option's name"),
        ("MAX_SIZE", "1,000", "must be an int"),
        ("MAX_SIZE", "0", "must be from 1"),
        ("TIMEOUT", "5 weeks", "number of seconds"),
        ("TIMEOUT", "None", "number of seconds"),
        ("TIMEOUT", "nan", "finite"),
        ("LEAK_STACKS", "2", "True or False"),
        ("FAILOVER", "maybe", "true or false"),
        ("DEADLINE", "soon", "number of seconds"),
        ("DEADLINE", "true", "number of seconds"),
        ("DEADLINE", "0", "more than 0.*None"),
        ("DEADLINE", "-2s", "finite"),
        ("DEADLIN", "2", "no option's name"),
        ("GRACE", "1", "SYNCPOOL_FAILOVER"),
        ("POOLER", "pgbouncer", "transaction"),
        ("SETTINGS", "statement_timeout=5s", "JSON"),
        ("KWARGS", "{'password': 'sesame'}", "JSON"),
        ("KWARGS", '{"autocommit": "perhaps"}', "autocommit"),
        ("CONFIGURE", "os.path:nothing", "can't be imported"),
    ],
)
def test_a_mistake_names_its_key_and_no_password(configure, key, text, advice):
    with pytest.raises(ValueError, match=f"SYNCPOOL_{key}.*{advice}") as caught:
        configure(**{key: text})
    assert "sesame" not in "".join(traceback.format_exception(caught.value))


def test_a_foreign_parameter_is_blamed_on_the_url(configure):
    with pytest.raises(ValueError, match=r"^bad SYNCPOOL_URL: .*'connection_limit'"):
        configure(URL=f"{URL}?connection_limit=1", MAX_SIZE="5")
