"""Deadlines and limits, through a router."""

import pytest

from syncpool import PoolTimeout, TooManyRequests, deadline

from .conftest import login, pause, reads_reach, served_by, write


def test_deadline_bounds_a_read_and_never_fails_a_committed_write(route, cluster):
    router = route([login(cluster.standbys[0])], max_size=1, timeout=600, max_lag=600)
    reads_reach(router, cluster.standbys[0])
    write(router)
    fallbacks = router.metrics().fallbacks
    with router.replica(), deadline(0.05), pytest.raises(PoolTimeout, match="the deadline"):
        served_by(router)
    with deadline(0), pytest.raises(PoolTimeout, match="the deadline of 0 s passed"):
        served_by(router, fallback=False)
    assert router.metrics().fallbacks == fallbacks

    with router.primary() as conn:
        with deadline(0):
            tokens = [router.position(), router.position(conn)]
        with deadline(0.05):
            tokens.append(router.position())  # its wait for the one connection runs out
    assert [served_by(router, after=token) for token in tokens] == [cluster.primary.port] * 3


@pytest.mark.long
def test_each_server_has_the_limits_and_a_held_back_read_stays_off_the_primary(route, cluster):
    options = {
        "max_size": 2,
        "max_lag": 600,
        "timeout": 600,
        "label_limits": {"report": 1},
        "queue_target": 0.01,
    }
    router = route([login(cluster.standbys[0])], **options)
    reads_reach(router, cluster.standbys[0])
    with router.replica(label="report"):
        with pytest.raises(PoolTimeout, match=r"replica-1.*label_limits"):
            served_by(router, label="report", timeout=0.05)
        with router.primary(label="report"), pytest.raises(PoolTimeout, match="label_limits"):
            router.pool.getconn(0, label="report")
        with router.replica(), pytest.raises(TooManyRequests, match=r"replica-1.*queue_target"):
            served_by(router)


def test_token_read_does_not_wait_at_the_limit_of_a_replica_that_is_behind(cluster, route):
    standby = cluster.standbys[0]
    router = route([standby.conninfo()], max_lag=600, max_size=3, label_limits={"report": 1})
    reads_reach(router, standby)
    pause(standby)
    write(router)
    assert served_by(router, after=router.position()) == cluster.primary.port
    with router.replica(label="report", fallback=False):
        assert served_by(router, after=router.position(), label="report") == cluster.primary.port
