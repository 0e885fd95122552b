"""The doctor on stand-ins for hosted services."""

import pytest

from tests.testbed.hosts import RdsProxy, imitate_aurora, neon
from tests.testbed.hosts.endpoints import NEON_DIRECT

from ..helpers import until


@pytest.fixture
def findings(cli):
    return lambda conninfo: {
        each["check"]: each for each in cli("doctor", conninfo, "--json").json["findings"]
    }


def test_only_lag_is_unseen_on_aurora(findings, pair):
    checks = findings(pair.primary.conninfo()).keys()
    imitate_aurora(pair.primary)
    until(lambda: pair.standby.sql("select to_regproc('aurora_version')")[0][0])
    for server in pair.servers:
        found = findings(server.conninfo())
        assert found.keys() == checks
        assert [check for check in found if found[check]["status"] == "unseen"] == ["replica_lag"]
    pair.primary.sql("select pg_create_physical_replication_slot('abandoned')")
    assert "abandoned" in findings(pair.primary.conninfo())["replica_lag"]["summary"]


def test_hosted_proxies_get_the_pools_own_verdict(findings, server):
    with neon(server) as direct, RdsProxy(server) as proxy:
        found = findings(direct.conninfo(host=NEON_DIRECT))
        assert found["pooler"]["status"] == found["connections"]["status"] == "ok"
        assert findings(proxy.conninfo())["pooler"]["remedy"] == "Give the pool pooler='transaction'."


def test_cost_of_the_missing_grant_is_named(findings, pair):
    pair.primary.sql("create role app login password 'app'")
    pair.catch_up()
    for server in pair.servers:
        summary = findings(server.conninfo(user="app", password="app"))["replica_lag"]["summary"]
        assert "lacks pg_read_all_stats uses no replica" in summary
