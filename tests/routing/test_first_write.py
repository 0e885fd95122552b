"""A router whose `primary` leads to a server that one of its replicas has already replaced."""

import pytest

from tests.testbed import Relay

from ..failover.helpers import port_of
from ..helpers import in_thread, until
from .conftest import login


@pytest.fixture
def heir(cluster, monkeypatch):
    """The promoted replica. It gets all the time that it needs to answer, even on a busy machine."""
    monkeypatch.setattr("syncpool._routing.monitor.WARM_UP", 60)
    monkeypatch.setattr("syncpool._routing.checks.MAX_PROBE_TIMEOUT", 60)
    monkeypatch.setattr("syncpool._failover.monitor.ROUND_TIME", 60)
    heir = cluster.standbys[0]
    until(lambda: heir.sql("select to_regclass('t')")[0][0])
    heir.promote()
    return heir


@pytest.mark.long
@pytest.mark.parametrize(
    "start",
    [lambda router: None, lambda router: router.open(), lambda router: router.pool.open(wait=True)],
    ids=["lazily", "opened", "its pool opened"],
)
def test_first_writes_go_to_the_promoted_replica(route, heir, start):
    with Relay((heir.host, heir.port), delay=0.05) as far:
        router = route([login(heir, port=far.port)], timeout=120, check_interval=600)
        start(router)
        writers = [in_thread(port_of, router.pool) for _ in range(3)]
        assert [writer() for writer in writers] == [heir.port] * 3
        router.close()


def test_write_that_waits_for_the_old_primary_to_start_goes_to_the_promoted_replica(cluster, route, heir):
    cluster.primary.stop()
    router = route([login(heir)], timeout=120, check_interval=600)
    writer = in_thread(port_of, router.pool)
    until(lambda: router.pool.metrics().connect_errors)
    cluster.primary.start()
    assert writer() == heir.port


@pytest.mark.long
def test_replica_that_never_answers_does_not_fail_the_first_write(cluster, route):
    standby = cluster.standbys[0]
    with Relay((standby.host, standby.port)) as relay:
        relay.hang_new = True
        router = route([login(standby, port=relay.port, connect_timeout=600)], timeout=600)
        assert in_thread(port_of, router.pool)() == cluster.primary.port
        router.close()
