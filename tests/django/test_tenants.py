"""A database alias for each tenant."""

import pytest

from .helpers import database, run_django


@pytest.mark.parametrize("options", [{}, {"failover": True}], ids=["ConnectionPool", "FailoverPool"])
@pytest.mark.slow
def test_200_aliases_are_served_by_a_role_with_40_connections(server, role, options):
    source = """
        for alias in connections:
            assert sql("select current_user", using=alias) == "visitor"
            connections[alias].close()
        assert sum(connections[alias].pool.metrics().checkouts for alias in connections) == 200
        assert sum(connections[alias].pool.metrics().closes["yielded"] for alias in connections) >= 160
    """
    tenant = database(server, options or None, USER=role, PASSWORD="sesame")
    server.sql(f"alter role {role} connection limit 40")
    try:
        run_django(source, tenant, {f"tenant{n}": tenant for n in range(199)})
    finally:
        server.sql(f"alter role {role} connection limit -1")
