"""A server that vanishes ends its loans in bounded time. One that is only slow doesn't."""

import os
import socket
import time

import psycopg
import pytest

from syncpool import ConnectionPool
from syncpool._runtime import sockets
from tests.testbed.namespace import isolated

from ..helpers import backends, in_thread, one, until

HASTY = {"keepalives_idle": 1, "keepalives_interval": 1, "keepalives_count": 1}


def tcp_options(pool):
    with pool.connection() as conn, socket.socket(fileno=os.dup(conn.fileno())) as sock:
        names = (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT, socket.TCP_USER_TIMEOUT)
        on = sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        return on and [sock.getsockopt(socket.IPPROTO_TCP, name) for name in names]


def test_keepalives_are_on_and_the_users_values_win(make_pool, server):
    assert tcp_options(make_pool()) == [10, 2, 5, 0]
    custom = make_pool(server.conninfo(keepalives_idle=77), kwargs={"tcp_user_timeout": 9000})
    assert tcp_options(custom) == [77, 2, 5, 9000]
    assert not tcp_options(make_pool(server.conninfo(keepalives=0)))


def test_macos_is_told_to_retransmit_for_as_long_as_keepalives_wait(make_pool, server, monkeypatch):
    """An option of Linux's that can be read back stands in for macOS's."""
    monkeypatch.setattr(sockets, "_RETRANSMIT_LIMIT", socket.TCP_KEEPIDLE)
    assert tcp_options(make_pool())[0] == 20
    assert tcp_options(make_pool(kwargs={"tcp_user_timeout": 9000}))[0] == 10


def lose_the_server(namespace, pool_class):
    """Two borrowers are waiting for an answer when the packets stop, and a third sends afterwards."""
    [address] = namespace.addresses
    conninfo = namespace.conninfo(address)
    with pool_class(conninfo, min_size=3) as pool, ConnectionPool(conninfo, kwargs=HASTY) as hasty:
        *waiting, sending = (each.getconn(leak_threshold=None) for each in (hasty, pool, pool))
        borrowers = [in_thread(one, conn, "select pg_sleep(15)") for conn in waiting]
        until(lambda: len(pool.query("select 1 from pg_stat_activity where wait_event = 'PgSleep'")) == 2)
        time.sleep(0.5)  # so that the queries have been acknowledged
        namespace.drop_packets(address)
        borrowers.append(in_thread(one, sending, "select 1"))
        errors = []
        for borrower in borrowers:
            with pytest.raises(psycopg.OperationalError) as caught:
                borrower(90)
            errors.append(str(caught.value))
        return errors


@pytest.mark.slow
def test_borrowers_get_errors_when_packets_are_dropped(server, pool_class):
    hasty, waiting, sending = isolated(lose_the_server, [server], pool_class)
    assert "timed out" in hasty  # too few probes for the pool to act on, so keepalives alone end this one
    # On the defaults, the kernel and the pool give up on unanswered probes at the same moment.
    assert "timed out" in waiting or "stopped acknowledging" in waiting
    assert "stopped acknowledging" in sending


def copy_rows(cursor, rows):
    with cursor.copy("copy wide from stdin") as copy:
        for row in rows:
            copy.write_row(row)


def insert_rows(cursor, rows):
    cursor.executemany("insert into wide values (%s, %s)", rows)


@pytest.mark.long
@pytest.mark.parametrize("load", [copy_rows, insert_rows])
def test_bulk_load_that_stalls_behind_a_lock_survives(make_pool, server, load):
    server.sql("drop table if exists wide; create table wide (id int primary key, body text)")
    pool = make_pool(kwargs=HASTY)

    def work():
        with pool.connection() as conn:
            load(conn.cursor(), [(number, "x" * 20_000) for number in range(2000)])

    with psycopg.connect(server.conninfo()) as blocker:
        blocker.execute("insert into wide values (1)")
        worker = in_thread(work)
        until(lambda: backends(server, "wait_event_type = 'Lock'"))
        time.sleep(7)  # several times what these keepalives allow a silent server
        blocker.rollback()
    worker()
    assert server.sql("select count(*) from wide") == [(2000,)]
