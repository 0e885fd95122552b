"""The connection for the pool's own work is replaced when it fails, and is never left open."""

import threading

import pytest

from syncpool import ConnectionPool
from syncpool._connect.side import SideConnection

from ..helpers import PATIENCE, backends, in_thread, terminate, until


@pytest.fixture
def sessions():
    """Every session that was opened. The list keeps the collector from closing one that has leaked."""
    return []


@pytest.fixture
def connect(make_pool, sessions):
    dialer = make_pool(min_size=0)._handle.local().connector.dialer

    def open_one():
        sessions.append(session := dialer.open_bare(dialer.read_target()))
        return session

    yield open_one
    for session in sessions:
        session.close()


@pytest.fixture
def pool_class():
    return ConnectionPool


def pid(session):
    session.send(b"select pg_backend_pid()")
    return int(session.drain_pending(session.last_response_at + PATIENCE)[0].get_value(0, 0))


def test_session_is_kept_until_it_dies(server, connect):
    side = SideConnection()
    first = side.ask(pid, connect)
    assert side.ask(pid, connect) == first
    terminate(server, first)
    assert side.ask(pid, connect) != first
    side.disconnect()
    until(lambda: not backends(server))


@pytest.mark.parametrize(("meanwhile", "left"), [("close", 0), ("ask", 1)])
def test_question_under_way_keeps_its_session_and_leaks_none(server, connect, sessions, meanwhile, left):
    side, go = SideConnection(), threading.Event()
    slow = in_thread(side.ask, lambda session: go.wait(PATIENCE) and pid(session), connect)
    until(lambda: sessions)
    if meanwhile == "close":
        side.close()
    else:
        side.ask(pid, connect)
    go.set()
    assert slow()
    until(lambda: len(backends(server)) == left)
