"""Failovers under load: what callers are told is true."""

import pytest

from examples.demo import ledger
from examples.demo.workload import Outcome, Workload
from tests.testbed import Pair

from ..helpers import until


@pytest.fixture
def synchronous():
    with Pair(synchronous=True) as pair:
        ledger.create(pair.primary)
        yield pair


def serve_some(workload):
    start = len(workload.requests)
    until(lambda: sum(request.outcome is Outcome.OK for request in workload.requests[start:]) >= 40, 60)


@pytest.mark.parametrize("way", ["shutdown", "read-only"])
def test_planned_switchover_fails_no_run_but_a_commit_in_flight(synchronous, follow, way):
    pair = synchronous
    pool = follow(pair.conninfo(), max_size=4, timeout=30)
    pair.standby.alter(synchronous_standby_names="")
    with Workload(pool, ledger.write, threads=8, pause=0, retry=True) as workload:
        serve_some(workload)
        if way == "shutdown":
            pair.primary.stop()
        else:
            pair.primary.alter(default_transaction_read_only="on")
            until(lambda: pool.metrics().connect_errors and not pool.metrics().total)
        pair.promote()
        until(lambda: pool.moves)
        serve_some(workload)
    audit = ledger.audit(workload.requests, ledger.read(pair.primary))
    assert [request.error for request in workload.requests if request.outcome is Outcome.FAILED] == []
    assert audit.passed, audit
    assert audit.unknown <= (pool.max_size if way == "shutdown" else 0)


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_twenty_failovers_lose_and_double_no_row(synchronous, follow):
    pair = synchronous
    pool = follow(pair.conninfo(), max_size=4, timeout=30)
    with Workload(pool, ledger.write, threads=8, pause=0, retry=True) as workload:
        for number in range(20):
            serve_some(workload)
            crash = number % 2 == 0
            pair.primary.stop("immediate" if crash else "fast")
            pair.promote()
            pair.restore_standby(copy=crash)
        serve_some(workload)
    audit = ledger.audit(workload.requests, ledger.read(pair.primary))
    print(audit)
    assert audit.passed, audit
    assert audit.unknown <= 20 * pool.max_size
    assert pool.metrics().failovers == 20
    until(lambda: len(pool.moves) == 20)
