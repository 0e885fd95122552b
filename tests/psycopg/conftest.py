import psycopg
import pytest

from syncpool import ConnectionPool
from syncpool._session import deadline as enforcement

from ..helpers import PATIENCE


@pytest.fixture
def pool_class():
    """Every kind of pool lends the same connections."""
    return ConnectionPool


@pytest.fixture
def patient(monkeypatch):
    """A busy machine must not be taken for a silent link."""
    monkeypatch.setattr(enforcement, "GRACE", PATIENCE)


@pytest.fixture
def held_commits(server, table):
    """Commits of rows in `t` wait until the function that this gives is called."""
    server.sql(
        "create or replace function wait_for_lock() returns trigger language plpgsql as "
        "$$ begin perform pg_advisory_xact_lock(7); return null; end $$"
    )
    server.sql(
        "create constraint trigger held after insert on t initially deferred "
        "for each row execute function wait_for_lock()"
    )
    with psycopg.connect(server.conninfo(), autocommit=True) as holder:
        holder.execute("select pg_advisory_lock(7)")
        yield holder.close
