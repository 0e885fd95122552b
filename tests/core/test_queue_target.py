"""`queue_target`: a standing queue is cut short, and a burst or an outage is not."""

import heapq
import itertools
import math
import random
import time
from contextlib import suppress

import pytest

from syncpool import ConnectionPool, PoolTimeout, TooManyRequests
from syncpool._pool.records import Attempt, Entry, Waiter

from ..helpers import assert_whole, closes, in_thread, stopped, until
from .test_state import new_state

pytestmark = pytest.mark.quick

TARGET = 0.1


class Simulation:
    """Callers who use the real locked state as a checkout does, in simulated time."""

    def __init__(self, size=4, query=0.05):
        self.state, self.query, self.now = new_state(0, size, queue_target=TARGET), query, 0.0
        self.served, self.shed = [], []
        self._events, self._order, self._waiting = [], itertools.count(), []
        self._random = random.Random(1)

    def at(self, when, function, *args):
        heapq.heappush(self._events, (when, next(self._order), function, args))

    def run(self):
        while self._events:
            self.now, _, function, args = heapq.heappop(self._events)
            function(*args)
        return self

    def connect(self, count=None):
        for _ in range(count or self.state.max_size):
            holder = Waiter(self)
            self.state.admit(Attempt(0), Entry(object(), self.now, math.inf), holder, 0)
            self._give_back(holder)
        return self

    def offer(self, times_capacity, start, end):
        rate = times_capacity * self.state.max_size / self.query
        while (start := start + self._random.expovariate(rate)) < end:
            self.at(start, self.ask)
        return self

    def burst(self, when, seconds_of_work):
        for _ in range(int(seconds_of_work * self.state.max_size / self.query)):
            self.at(when, self.ask)
        return self

    def ask(self):
        waiter = Waiter(self, self.now)
        self.state.enqueue(waiter)
        if waiter.entry:
            self._begin(waiter)
        else:
            self._waiting.append(waiter)
            self._look(waiter)

    def _look(self, waiter):
        if waiter not in self._waiting:
            return
        if pause := self.state.shed_if_due(waiter, waiter.asked_at, self.now, False):
            self.at(self.now + min(pause, 0.5) + 1e-6, self._look, waiter)
        else:
            self._waiting.remove(waiter)
            self.shed.append((waiter.asked_at, self.now - waiter.asked_at))

    def _begin(self, waiter):
        waiter.lent_at = self.now
        self.served.append((waiter.asked_at, self.now - waiter.asked_at))
        self.at(self.now + self.query, self._give_back, waiter)

    def _give_back(self, holder):
        assert self.state.give_back(holder, self.now)
        if self._waiting and self._waiting[0].entry:
            self._begin(self._waiting.pop(0))


@pytest.mark.parametrize("query", [0.05, 0.3])
@pytest.mark.parametrize("load", [2, 5])
def test_overloaded_pool_serves_its_capacity_within_the_target_and_does_not_flap(load, query):
    run = Simulation(query=query).connect().offer(load, 0, 20).run()
    assert len(run.served) >= 0.9 * 20 * 4 / query
    assert max(wait for asked_at, wait in run.served + run.shed if asked_at > 2) < TARGET + 0.001
    assert run.served == sorted(run.served)
    assert min(wait for _, wait in run.shed) >= TARGET


def test_callers_already_in_line_are_turned_away_when_the_overload_begins():
    run = Simulation().connect().burst(0, 3).run()
    assert all(1 <= wait < 1.01 for _, wait in run.shed)
    assert 80 <= len(run.served) <= 88


def test_bursts_that_clear_within_a_second_lose_nobody():
    run = Simulation().connect()
    for second in range(5):
        run.burst(second, 0.95)
    assert (run.run().shed, max(wait for _, wait in run.served) > 0.8) == ([], True)


@pytest.mark.parametrize("long_loans", [0, 1])
def test_callers_have_their_whole_timeout_once_the_queue_has_cleared(long_loans):
    run = Simulation().connect()
    for _ in range(long_loans):
        run.state.take(Waiter(run))
    run.offer(3, 0, 3).burst(3.8 if long_loans else 3.2, 0.6).run()
    assert 0 < max(asked_at for asked_at, _ in run.shed) < 3


def test_wait_for_connects_is_not_overload():
    run = Simulation().burst(0, 0.9)
    run.at(2, run.connect, 1)
    run.at(2.5, run.connect, 3)
    assert (run.run().shed, len(run.served)) == ([], 72)


def test_replacing_a_connection_does_not_end_an_overload():
    run = Simulation().connect().offer(3, 0, 6)
    run.at(3, run.state.resize, lambda: (0, 5))
    run.at(3.02, run.connect, 1)
    assert max(wait for asked_at, wait in run.run().served + run.shed if asked_at > 2) < 2 * TARGET


@pytest.mark.parametrize("cause", ["none", "failover", "stall", "probe"])
def test_full_pool_that_waits_for_its_server_is_not_overloaded(cause):
    run = Simulation(size=1).connect()
    state, holder, waiter = run.state, Waiter(run), Waiter(run)
    state.take(holder)
    holder.lent_at = None if cause == "probe" else 0
    if cause == "failover":
        state.retire(5, "a failover")
    state.enqueue(waiter)
    is_kept = all(state.shed_if_due(waiter, 0, now, cause == "stall") for now in range(4))
    assert is_kept == (cause != "none")


def test_standing_queue_is_turned_away_and_reported(make_pool):
    pool = make_pool(min_size=1, timeout=600, queue_target=0.01, open=True)
    events = []
    pool.add_listener(events.append)
    with pool.connection(label="hog"):
        with pytest.raises(TooManyRequests, match=r"(?s)overloaded.*queue_target=0.01 s.*'hog'") as caught:
            pool.getconn(label="page")
    [event] = [event for event in events if event.kind == "refusal"]
    assert (event.refused_by, event.label, event.error) == ("queue_target", "page", caught.value)
    assert event.duration >= 1
    metrics = pool.metrics()
    assert (metrics.shed, metrics.refusals["queue_target"], metrics.timeouts) == (1, 1, 0)
    assert (metrics.waiting, metrics.overloaded, closes(pool)) == (0, False, {})
    with pool.connection(), pytest.raises(PoolTimeout):
        pool.getconn(timeout=0.1)
    assert_whole(pool)


def test_overload_shows_in_the_metrics_and_cuts_the_next_wait_short(server, monkeypatch):
    monkeypatch.setattr("syncpool._pool.overload.RELIEF_NEEDED", 600)
    with ConnectionPool(server.conninfo(), min_size=1, timeout=600, queue_target=0.01) as pool:
        with pool.connection():
            with suppress(TooManyRequests):
                pool.getconn()
            assert pool.metrics().overloaded
            with pytest.raises(TooManyRequests):
                pool.getconn(timeout=0.9)


def test_callers_wait_out_a_restart(make_pool, server):
    pool = make_pool(min_size=2, timeout=60, queue_target=0.01, open=True)
    with stopped(server):
        callers = [in_thread(pool.query, "select 1") for _ in range(2)]
        until(lambda: pool.metrics().waiting == 2)
        time.sleep(1.2)  # longer than a queue may stand
    assert [caller() for caller in callers] == [[(1,)]] * 2


def test_max_waiting_is_reported_as_its_own_refusal(make_pool):
    pool = make_pool(min_size=1, max_waiting=1, timeout=600, open=True)
    events = []
    pool.add_listener(events.append)
    with pool.connection():
        waiter = in_thread(pool.query, "select 1")
        until(lambda: pool.metrics().waiting)
        with pytest.raises(TooManyRequests):
            pool.getconn()
    waiter()
    assert [event.refused_by for event in events if event.kind == "refusal"] == ["max_waiting"]
    assert pool.metrics().refusals == {"max_waiting": 1, "queue_target": 0, "label_limits": 0, "deadline": 0}
