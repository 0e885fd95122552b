"""Which sessions a `FailoverPool` fences, and when."""

import logging
import threading

import pytest

from syncpool._session.session import Session
from tests.testbed import Relay

from ..helpers import in_thread, until
from .helpers import BRISK, NEVER, port_of, writes_reach


def sessions(pool):
    return [entry.resource for entry in pool._handle.local().state.snapshot().entries]


def fences(sessions):
    return [session.fence_reason for session in sessions]


@pytest.mark.parametrize("was_retired", [False, True], ids=["current", "after reconnect"])
def test_loans_are_fenced_before_the_failover_is_logged(pair, follow, monkeypatch, was_retired):
    pool, at_the_warning = follow(pair.conninfo(), check_interval=BRISK, grace=NEVER), []
    with pool.connection(), pool.connection():
        old = sessions(pool)

        def note(record):
            if "failover from" in record.getMessage():
                at_the_warning.extend(fences(old))
            return True

        monkeypatch.setattr(logging.getLogger("syncpool"), "filters", [note])
        if was_retired:
            pool.reconnect()
        pair.promote()
        [move] = until(lambda: pool.moves)
    assert set(at_the_warning) == {f"the primary moved to {move.to_server}"}
    assert port_of(pool) == pair.primary.port
    assert set(fences(set(sessions(pool)) - set(old))) == {""}


def test_session_that_is_validated_and_not_yet_lent_is_fenced(pair, follow, monkeypatch):
    pool = follow(pair.conninfo(), check_interval=BRISK, grace=NEVER)
    lend, about_to_be_lent, may_lend = Session.lend, [], threading.Event()

    def held_up(session, *args):
        about_to_be_lent.append(session)
        may_lend.wait()
        return lend(session, *args)

    with pool.connection():  # a loan keeps the checks going
        monkeypatch.setattr(Session, "lend", held_up)
        borrower = in_thread(pool.getconn)
        until(lambda: about_to_be_lent)
        pair.promote()
        until(lambda: pool.moves)
        may_lend.set()
        pool.putconn(borrower())
    assert all(fences(about_to_be_lent))


def promote_read_only(pair):
    pair.standby.alter(default_transaction_read_only="on")
    pair.promote()


def test_loans_are_fenced_while_the_listed_successor_is_still_read_only(pair, follow):
    pool = follow(pair.conninfo(), check_interval=BRISK, grace=NEVER, timeout=NEVER)
    with pool.connection():
        old = sessions(pool)
        promote_read_only(pair)
        until(lambda: set(fences(old)) == {"another server has replaced the primary"})


def test_loans_are_fenced_when_a_proxy_leads_to_a_successor_that_is_still_read_only(pair, follow):
    with Relay((pair.primary.host, pair.primary.port)) as proxy:
        pool = follow(pair.primary.conninfo(port=proxy.port), grace=NEVER, timeout=NEVER)
        with pool.connection():
            old = sessions(pool)
            promote_read_only(pair)
            proxy.upstream = (pair.primary.host, pair.primary.port)
            writer = in_thread(port_of, pool)
            until(lambda: set(fences(old)) == {"another server has replaced the primary"})
        pair.primary.alter(default_transaction_read_only="off")
        assert writer() == pair.primary.port
        pool.close()


def test_neither_reconnect_nor_a_restart_fences(pair, follow):
    pool = follow(pair.conninfo(), grace=NEVER)
    loan, old = pool.getconn(), sessions(pool)
    pool.reconnect()
    assert port_of(pool) == pair.primary.port
    pair.primary.stop()
    pair.primary.start()
    writes_reach(pool, pair.primary)
    assert set(fences(old)) == {""}
    pool.putconn(loan)
