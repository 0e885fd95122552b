import pytest

from tests.testbed import Pair

from ..helpers import until


@pytest.fixture(scope="package")
def servers():
    with Pair() as pair:
        pair.primary.sql(
            "create table t (id int primary key, later int unique deferrable initially deferred)"
        )
        yield pair


@pytest.fixture
def paused(servers):
    """A primary with an empty table `t`, and a standby that replays nothing more."""
    servers.primary.sql("delete from t")
    servers.catch_up()
    servers.standby.sql("select pg_wal_replay_pause()")
    until(lambda: servers.standby.sql("select pg_get_wal_replay_pause_state()") == [("paused",)])
    yield servers
    servers.standby.sql("select pg_wal_replay_resume()")
