"""Which worker, and which line, holds the connections."""

import os
import socket
import sys

import pytest

from syncpool import ConnectionRejected, LoanInfo, PoolClosed, PoolTimeout, TooManyRequests

from ..helpers import in_thread, one, until

WORKER = f"[worker {socket.gethostname()}:{os.getpid()}]"


def test_loans_are_listed_oldest_first_and_health_has_the_oldest(make_pool, skip_ahead):
    pool = make_pool(max_size=2, leak_threshold=None)
    assert pool.loans() == [] and pool.metrics().total == 0 and pool.health().oldest_loan is None
    with pool.connection(label="report %s") as conn:
        line, pid = sys._getframe().f_lineno - 1, one(conn, "select pg_backend_pid()")
        skip_ahead(7)
        assert pool.health().oldest_loan.line == line
        other = in_thread(pool.getconn, name="other")()
        first, second = pool.loans()
        assert first == LoanInfo("report %s", __file__, line, "MainThread", first.age, pid)
        assert first.age - second.age >= 7 and (second.label, second.thread) == (None, "other")
        health = pool.health()
        assert (health.status, health.oldest_loan.backend_pid) == ("full", pid) and WORKER in health.reason
        pool.putconn(other)
    assert pool.loans() == []


def test_errors_and_log_lines_name_the_worker_and_metrics_do_not(make_pool, server, skip_ahead, caplog):
    pool = make_pool(max_size=1, max_waiting=1)
    with pool.connection():
        with pytest.raises(PoolTimeout) as timeout:
            pool.getconn(0)
        wait = in_thread(pool.query, "select 1", timeout=60)
        until(lambda: pool.metrics().waiting)
        with pytest.raises(TooManyRequests) as shed:
            pool.getconn()
        skip_ahead(6)
        until(lambda: "possible leak" in caplog.text)
    wait()
    with pytest.raises(ConnectionRejected) as rejected:
        make_pool(server.conninfo(dbname="missing")).getconn()
    pool.close()
    with pytest.raises(PoolClosed) as closed:
        pool.getconn()
    for text in [*caplog.messages, *(str(each.value) for each in (timeout, shed, rejected, closed))]:
        assert text.splitlines()[0].endswith(WORKER) and text.count(WORKER) == 1
    assert f":{os.getpid()}" not in repr(pool.metrics())
