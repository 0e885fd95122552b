from contextlib import suppress

import psycopg

from ..helpers import until

#: A check interval that keeps tests short.
BRISK = 0.1
#: One so long that only an error or reconnect() can lead to a check.
NEVER = 3600


def port_of(pool, **terms):
    """Write, and give the port of the server that took it."""
    return pool.query("insert into t values (0) returning current_setting('port')::int", **terms)[0][0]


def writes_reach(pool, server):
    def arrived():
        with suppress(psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction):
            return port_of(pool) == server.port

    return until(arrived)


def use_through_checks(pool, names, server, checks=4):
    """Every write goes to `server` while the name is looked up so many more times."""
    enough = names.lookups + checks

    def done():
        assert port_of(pool) == server.port
        return names.lookups >= enough

    until(done)
