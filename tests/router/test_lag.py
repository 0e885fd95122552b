"""The arithmetic of lag, on a simulated replica."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from syncpool.driver.identity import Identity
from syncpool.driver.positions import Progress, Snapshot
from syncpool.router.lag import NO_HISTORY, PAGE, Lag

INTERVAL, SPACING, MAX_LAG, STEP = 2, 2.5, 2, 0.125


def at(lsn, received=0, xmin=5, xmax=9):
    return Progress(Identity("", "", 1, 1), lsn, received, Snapshot(xmin, xmax))


def simulate(replayed_at, seconds, *, primary_stops=10**9):
    """The primary writes a byte each step. Gives (time, true lag, whether the replica is used) for each."""
    history, lag = NO_HISTORY, Lag()
    for step in range(800, 800 + int(seconds / STEP)):
        now = step * STEP
        if now % INTERVAL == 0 and now < primary_stops:
            history = history.extended(at(step), now)
        replayed = replayed_at(now)
        lag = lag.updated(history, at(int(replayed / STEP)), now, SPACING, MAX_LAG)
        yield now, now - replayed, not lag.benched and now < lag.usable_until(MAX_LAG)


@given(st.lists(st.floats(0, 8), min_size=30, max_size=30))
def test_data_that_is_served_is_never_older_than_max_lag_and_one_check(delays):
    reached = list(itertools.accumulate((100 + n - delay for n, delay in enumerate(delays)), max))
    for _, behind, used in simulate(lambda now: reached[int(now) - 100], 30):
        assert not used or behind <= MAX_LAG + INTERVAL


def test_replica_on_the_edge_does_not_flap():
    steps = list(simulate(lambda now: now - (2.4 if now // 6 % 2 else 1.6) * (now > 110), 100))
    assert [used for used, _ in itertools.groupby(used for _, _, used in steps)] == [True, False]


def test_replica_with_a_steady_small_delay_is_always_used():
    assert all(used for now, _, used in simulate(lambda now: now - 1.5, 60) if now > 102)


def test_samples_that_stop_count_as_lag():
    last_used = max(now for now, _, used in simulate(lambda now: now, 30, primary_stops=111) if used)
    assert last_used == 110 + SPACING + MAX_LAG - STEP


CUT = 10 * PAGE


@pytest.mark.parametrize(
    ("flushed", "replica", "is_fresh"),
    [
        pytest.param(CUT, at(CUT - 50, CUT), True, id="waits for the end of a record"),
        pytest.param(CUT + 8, at(CUT - 50, CUT + 8), False, id="no record is cut"),
        pytest.param(CUT, at(CUT - 50, CUT - 50), False, id="has not been sent it"),
        pytest.param(CUT, at(CUT - 3 * PAGE, CUT), False, id="is too far back"),
        pytest.param(CUT, at(CUT - 50, CUT, xmax=8), False, id="lacks the newest transaction"),
        pytest.param(CUT, at(CUT - 50, CUT, xmin=4), False, id="lacks the oldest transaction"),
    ],
)
def test_replica_just_short_of_a_sample(flushed, replica, is_fresh):
    lag = Lag().updated(NO_HISTORY.extended(at(flushed), 100), replica, 101, SPACING, MAX_LAG)
    assert (lag.proven, lag.at(101), lag.replayed) == (is_fresh, 0 if is_fresh else 1, replica.lsn)


def test_long_wait_at_a_cut_record_does_not_turn_into_lag():
    history, lag, waiting = NO_HISTORY, Lag(), at(CUT - 50, CUT)
    for now in range(100, 115):
        if now % INTERVAL == 0:
            history = history.extended(at(CUT), now)
        for look in (now + 0.25, now + 0.5):
            lag = lag.updated(history, waiting, look, SPACING, MAX_LAG)
            assert lag.at(look) == 0
    history = history.extended(at(CUT + 500), 116)
    assert lag.updated(history, waiting, 116.25, SPACING, MAX_LAG).at(116.25) == 0.25


def test_commit_that_shows_after_its_record_was_flushed_is_not_overlooked():
    """As when it has waited for a synchronous standby."""
    history = NO_HISTORY.extended(at(CUT), 100).extended(at(CUT, xmax=10), 102)
    stopped, healthy = at(CUT - 500, CUT), at(CUT - 50, CUT, xmax=10)
    assert Lag().updated(history, stopped, 103, SPACING, MAX_LAG).at(103) == 1
    assert Lag().updated(history, healthy, 103, SPACING, MAX_LAG).at(103) == 0
