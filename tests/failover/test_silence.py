"""A primary that has stopped answering is left quickly, and one that is only slow is not."""

import time

import psycopg
import pytest

from syncpool import PoolTimeout
from tests.testbed import Relay

from ..helpers import backends, closes, in_thread, one, sleeping, until
from .helpers import NEVER, port_of

CUT = "the pool ended this loan: the primary moved .* stopped answering"


@pytest.fixture
def link(pair):
    """A relay to the primary. `listed` names it and the standby, and `proxied` names it alone."""
    with Relay((pair.primary.host, pair.primary.port)) as relay:
        relay.listed = pair.primary.conninfo(
            host="127.0.0.1,127.0.0.1", port=f"{relay.port},{pair.standby.port}"
        )
        relay.proxied = pair.primary.conninfo(port=relay.port)
        yield relay


def freeze_with_all_on_loan(pool, link):
    """Return the borrowers, each of which is waiting for an answer."""

    def borrow(conn):
        try:
            return one(conn, "select 1")
        finally:
            pool.putconn(conn)

    loans = [pool.getconn() for _ in range(pool.max_size)]
    link.hang_new = True
    link.freeze()
    return [in_thread(borrow, conn) for conn in loans]


def assert_cut(borrowers, message=CUT):
    for borrower in borrowers:
        with pytest.raises(psycopg.OperationalError, match=message):
            borrower()


@pytest.mark.long
def test_loans_on_a_frozen_leader_wait_for_neither_the_next_check_nor_their_grace(pair, link, follow):
    pool = follow(link.listed, max_size=2, check_interval=NEVER, grace=NEVER, timeout=30)
    borrowers = freeze_with_all_on_loan(pool, link)
    pair.promote()
    assert port_of(pool) == pair.primary.port
    assert_cut(borrowers)


@pytest.mark.long
def test_loans_on_a_frozen_server_are_not_cut_while_no_other_has_taken_over(pair, link, follow):
    pool = follow(link.listed, max_size=2, grace=0)
    borrowers = freeze_with_all_on_loan(pool, link)
    until(lambda: "stopped answering" in timeout_of(pool))
    timeout_of(pool)
    link.hang_new = False
    link.thaw()
    assert [borrower() for borrower in borrowers] == [1, 1]
    assert (port_of(pool), closes(pool)) == (pair.primary.port, {})


@pytest.mark.long
def test_loan_that_still_gets_answers_keeps_its_grace_though_logins_hang(pair, link, follow):
    old = pair.primary
    pool = follow(link.listed, grace=NEVER)
    with pool.connection() as conn:
        link.hang_new = True
        pair.promote()
        until(lambda: pool.moves)
        # One statement, so that the loan is waiting for the server all the while.
        talk = "do $$ begin for i in 1..80 loop raise notice 'hi'; perform pg_sleep(0.05); end loop; end $$"
        conn.execute(talk)
        assert one(conn, "select current_setting('port')::int") == old.port


@pytest.mark.long
@pytest.mark.parametrize("route", ["listed", "proxied"])
def test_long_query_on_an_old_primary_that_is_healthy_keeps_its_grace(pair, link, follow, route):
    old = pair.primary
    pool = follow(getattr(link, route), max_size=1, grace=NEVER)
    with psycopg.connect(old.conninfo()) as blocker, pool.connection() as conn:
        blocker.execute("select pg_advisory_xact_lock(1)")
        borrower = in_thread(one, conn, "select 7 from pg_advisory_xact_lock(1)")
        pair.promote()
        if route == "proxied":
            link.upstream = (pair.primary.host, pair.primary.port)
        until(lambda: pool.moves)
        time.sleep(3)  # long enough for a cut that must not come
        blocker.rollback()
        assert borrower() == 7


def timeout_of(pool):
    with pytest.raises(PoolTimeout) as caught:
        pool.getconn(timeout=0.5)
    return str(caught.value)


@pytest.mark.long
def test_new_primary_is_found_behind_a_proxy_that_keeps_every_loan_on_the_frozen_one(pair, link, follow):
    pool = follow(link.proxied, max_size=2, grace=NEVER, timeout=30)
    borrowers = freeze_with_all_on_loan(pool, link)
    message = until(lambda: "stopped answering" in (text := timeout_of(pool)) and text)
    assert "max_size" not in message
    assert pool.health().status == "down"
    pair.promote()
    link.upstream, link.hang_new = (pair.primary.host, pair.primary.port), False
    assert port_of(pool) == pair.primary.port
    assert_cut(borrowers)
    assert pool.metrics().failovers == 1


@pytest.mark.long
def test_proxy_that_drops_new_clients_is_not_blamed_on_max_size(pair, link, follow):
    pool = follow(link.proxied, max_size=1, grace=0.5, timeout=30)
    borrowers = freeze_with_all_on_loan(pool, link)
    pair.primary.stop("immediate")
    link.hang_new = False
    message = until(lambda: "stopped answering" in (text := timeout_of(pool)) and text)
    assert "max_size" not in message
    pair.promote()
    link.upstream = (pair.primary.host, pair.primary.port)
    assert port_of(pool) == pair.primary.port
    assert_cut(borrowers, "the primary moved")


@pytest.mark.long
def test_pool_full_of_long_queries_on_a_healthy_server_is_only_full(server, relay, follow):
    pool = follow(relay.conninfo, max_size=1, grace=0)
    with pool.connection() as conn:
        borrower = in_thread(one, conn, "select 7 from pg_sleep(4)")
        sleeping(server)
        until(lambda: len(relay.links) > 1)
        until(lambda: len(backends(server)) == 1)  # the connection that asked is not kept
        assert "raise max_size" in timeout_of(pool)
        assert borrower() == 7
    assert len(relay.links) <= 3
    assert closes(pool) == {}
