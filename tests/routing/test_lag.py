"""The arithmetic of lag, on a simulated replica."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from syncpool._connect.positions import Progress
from syncpool._connect.server import Identity
from syncpool._routing.lag import NO_HISTORY, Lag

INTERVAL, SPACING, MAX_LAG, STEP = 2, 2.5, 2, 0.125


def at(lsn):
    return Progress(Identity("", "", 1, 1), lsn)


def simulate(replayed_at, seconds, *, primary_stops=10**9):
    """The primary writes a byte each step. Gives (time, true lag, whether the replica is used) for each."""
    history, lag = NO_HISTORY, Lag()
    for step in range(800, 800 + int(seconds / STEP)):
        now = step * STEP
        if now % INTERVAL == 0 and now < primary_stops:
            history = history.extended(at(step), now)
        replayed = replayed_at(now)
        lag = lag.updated(history, at(int(replayed / STEP)), now, SPACING, MAX_LAG)
        yield now, now - replayed, not lag.excluded and now < lag.usable_until(MAX_LAG)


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


@given(st.integers(1, 10).map(lambda pages: pages * 8192), st.integers(-8000, 8000))
def test_replica_is_fresh_only_if_it_has_replayed_all_of_a_sample(flushed, gap):
    lag = Lag().updated(NO_HISTORY.extended(at(flushed), 100), at(flushed - gap), 101, SPACING, MAX_LAG)
    assert (lag.proven, lag.at(101), lag.replayed) == (gap <= 0, 0 if gap <= 0 else 1, flushed - gap)
