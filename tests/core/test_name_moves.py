"""A plain `ConnectionPool` follows its host name, under a clock that the test moves."""

import threading

import pytest

from syncpool import ConnectionPool
from syncpool._runtime.clock import Clock
from tests.testbed.names import Names

from ..helpers import closes, in_thread, one, until


@pytest.fixture
def names():
    with Names() as names:
        yield names


@pytest.fixture
def pool(server, names, clock):
    with ConnectionPool(names.conninfo(server), min_size=1, max_size=2, timeout=60, open=True) as pool:
        yield pool


@pytest.fixture
def patient(monkeypatch):
    """A checkout that waits for a lookup gets its answer, even on a busy machine."""
    monkeypatch.setattr("syncpool._pool.source.LOOKUP_WAIT", 30)


def address_of(pool):
    with pool.connection() as conn:
        assert one(conn, "select 1") == 1
        return conn.info.hostaddr


def lookups_running():
    return sum(thread.name.endswith("-lookup") for thread in threading.enumerate())


def use_for(pool, clock, seconds):
    """Borrow once a second, and give the addresses that served."""
    served = []
    for _ in range(seconds):
        clock.tick(1)
        served.append(address_of(pool))
        until(lambda: not lookups_running())
    return served


def test_pool_in_use_leaves_an_address_within_ten_seconds_and_ends_no_loan(server, names, pool, clock):
    with pool.connection(leak_threshold=None) as held:
        use_for(pool, clock, 4)
        names.point(new := names.new_address(server))
        assert use_for(pool, clock, 10)[-1] == new
        assert one(held, "select 1") == 1
    until(lambda: closes(pool) == {"drained": 2})


def test_first_loans_after_an_idle_spell_wait_for_the_lookup(server, names, pool, clock, patient):
    names.point(new := names.new_address(server))
    names.answering.clear()
    clock.tick(10)
    borrowers = [in_thread(address_of, pool) for _ in range(2)]
    until(lookups_running)
    names.answering.set()
    assert [borrower() for borrower in borrowers] == [new, new]


def test_name_that_rotates_replaces_connections_once_a_minute(server, names, pool, clock):
    both, moved_at = {names.address(server), names.new_address(server)}, []
    for _ in range(130):
        before = address_of(pool)
        names.point(*both - {before})
        use_for(pool, clock, 1)
        if address_of(pool) != before:
            moved_at.append(Clock.now())
    first, second, third = moved_at
    assert min(second - first, third - second) > 59.9


def test_more_addresses_and_failed_lookups_change_nothing(server, names, pool, clock):
    old, before = names.address(server), names.lookups
    names.point(new := names.new_address(server), old)
    assert set(use_for(pool, clock, 10)) == {old}
    names.point(new)
    names.failing = True
    assert set(use_for(pool, clock, 10)) == {old}
    assert (closes(pool), names.lookups - before) == ({}, 5)
    names.failing = False
    assert use_for(pool, clock, 10)[-1] == new


def test_hung_lookup_holds_up_neither_loans_nor_maintenance(server, names, clock):
    with ConnectionPool(names.conninfo(server), min_size=0, max_idle=30, timeout=60) as pool:
        address_of(pool)
        names.answering.clear()
        for _ in range(3):
            clock.tick(9)
            in_thread(address_of, pool)()
        assert lookups_running() == 1
        clock.tick(31)
        until(lambda: closes(pool) == {"idle": 1})


def test_unused_pool_looks_nothing_up_and_does_not_log_in_again(server, names, pool, clock):
    before = names.lookups
    names.point(names.new_address(server))
    for _ in range(5):
        clock.tick(60)
        clock.sweep(pool)
    assert (names.lookups, lookups_running(), pool.metrics().connects) == (before, 0, 1)


def test_address_that_the_conninfo_gives_is_kept(server, names, clock):
    fixed = names.new_address(server)
    with ConnectionPool(names.conninfo(server, hostaddr=fixed)) as pool:
        assert set(use_for(pool, clock, 10)) == {fixed}
        assert (names.lookups, closes(pool)) == (0, {})
