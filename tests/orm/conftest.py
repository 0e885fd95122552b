import pytest
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict

import syncpool
from syncpool.sqlalchemy import create_engine


def url_of(server, driver="syncpool", query=None, **parts):
    parts = {"username": "postgres", "host": server.host, "port": server.port, "database": "postgres"} | parts
    password = conninfo_to_dict(server.conninfo()).get("password")
    return sa.URL.create(f"postgresql+{driver}", query=query or {}, **{"password": password} | parts)


def scalar(engine, query):
    with engine.connect() as conn:
        return conn.scalar(sa.text(query) if isinstance(query, str) else query)


@pytest.fixture
def by_url(server):
    """Makes engines with sqlalchemy.create_engine()."""
    engines = []

    def make(query=None, url=None, driver="syncpool", **options):
        engines.append(sa.create_engine(url or url_of(server, driver, query), **options))
        return engines[-1]

    yield make
    for engine in engines:
        engine.pool.syncpool.close(0) if hasattr(engine.pool, "syncpool") else engine.dispose()


@pytest.fixture(params=["url", "shared"])
def make_engine(request, by_url, server):
    """Makes engines of each kind. The options are those of the pool."""
    pools = []

    def make(**options):
        if request.param == "url":
            return by_url({name: str(value) for name, value in options.items()})
        pools.append(syncpool.ConnectionPool(server.conninfo(), **options))
        return create_engine(pools[-1])

    yield make
    for pool in pools:
        pool.close(0)
