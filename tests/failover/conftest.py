import pytest

from syncpool import EventKind, FailoverPool
from tests.testbed.names import Names


@pytest.fixture
def names():
    with Names() as names:
        yield names


@pytest.fixture
def follow():
    """Makes pools, each of which keeps its failover events in `moves`."""
    pools = []

    def make(conninfo, **options):
        pool = FailoverPool(conninfo, **options)
        pool.moves = moves = []
        pool.add_listener(lambda event: event.kind is EventKind.FAILOVER and moves.append(event))
        pools.append(pool)
        return pool

    yield make
    for pool in pools:
        pool.close(0)
