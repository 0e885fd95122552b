"""The locked state, against a model, with no server."""

import itertools
import math

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from syncpool import CloseReason
from syncpool._pool.breaker import CircuitBreaker, ConnectFailure
from syncpool._pool.records import Attempt, Entry, Reserved, Waiter
from syncpool._pool.state import PoolState

pytestmark = pytest.mark.quick


def check_invariants(state):
    with state._lock:
        snapshot, waiters = state.snapshot(), list(state._waiters)
        assert len(set(snapshot.idle)) == len(snapshot.idle)
        assert set(snapshot.idle) == {entry for entry in snapshot.entries if entry.holder is None}
        assert all(holding.holder.entry is holding.entry for holding in snapshot.held)
        assert not (snapshot.idle and waiters)
        assert all(waiter.entry is None and waiter.event.locked() for waiter in waiters)
        assert not (state.closed and waiters)
        assert not (state.closed and any(entry.generation == state.generation for entry in snapshot.idle))


def new_state(min_size, max_size, at_once=3, **limits):
    return PoolState(min_size, max_size, CircuitBreaker(at_once, 300), **limits)


class Guarded(list):
    """Idle entries that can be taken or added only under the lock. The GIL would hide its absence."""

    def __init__(self, state):
        self.state = state

    def __delitem__(self, index):
        assert self.state.is_locked_by_caller()
        super().__delitem__(index)

    def append(self, entry):
        assert self.state.is_locked_by_caller()
        super().append(entry)


LIMITS = {"reports": 2, "mail": 1}
TARGET = 2.5


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.state = new_state(1, 3, queue_target=TARGET, label_limits=LIMITS)
        self.now = 0.0
        self.holding, self.waiting, self.attempts = [], [], []
        self.open = set()
        self.ceiling = 3
        self.loans = 0
        #: For each pattern, its callers in order of arrival. The first few have a place.
        self.lines = {pattern: [] for pattern in LIMITS}
        #: The lock that each caller who is held back waits on.
        self.held_back = {}
        #: Since when the queue has never been empty, and whether it has ever stood for long enough.
        self.standing_since, self.may_be_overloaded = None, False

    def leave_line(self, waiter):
        for line in self.lines.values():
            if waiter in line:
                line.remove(waiter)

    def placed(self):
        return [waiter for pattern, line in self.lines.items() for waiter in line[: LIMITS[pattern]]]

    def give_up(self, waiter):
        self.state.give_up_place(waiter)
        self.leave_line(waiter)

    def waiter(self, early=0.0):
        self.now += 1
        return Waiter(self, self.now - early)

    def lend(self, waiter):
        assert waiter.entry.resource in self.open
        assert waiter.entry.generation == self.state.generation
        waiter.lent_at = self.now
        self.holding.append(waiter)

    def discard(self, holder):
        self.open.remove(holder.entry.resource)
        assert self.state.remove(holder, CloseReason.LOST, self.now)
        assert not self.state.remove(holder, CloseReason.LOST, self.now)

    def pass_on(self, holder):
        entry = holder.entry
        is_wanted = self.now < entry.expires_at and entry.generation == self.state.generation
        is_wanted = is_wanted and len(self.open) <= self.state.max_size
        assert self.state.give_back(holder, self.now) == is_wanted
        if not is_wanted:
            self.discard(holder)
        elif self.waiting:
            first = self.waiting.pop(0)
            assert first.entry is entry and not first.event.locked()
            self.lend(first)
        assert not self.state.give_back(holder, self.now)

    def pick(self, data, items):
        return items.pop(data.draw(st.integers(0, len(items) - 1)))

    @rule(max_waiting=st.integers(0, 2), is_second_try=st.booleans())
    def ask(self, max_waiting, is_second_try):
        self.enqueue(self.waiter(early=3.5 * is_second_try), max_waiting)

    @precondition(lambda self: not self.state.closed)
    @rule(pattern=st.sampled_from(list(LIMITS)), max_waiting=st.integers(0, 2))
    def ask_with_a_label(self, pattern, max_waiting):
        waiter, is_at_limit = self.waiter(), len(self.lines[pattern]) >= LIMITS[pattern]
        assert self.state.is_at_limit(pattern) == is_at_limit
        event = self.state.take_place(waiter, pattern)
        self.lines[pattern].append(waiter)
        assert (event is not None) == is_at_limit
        if event:
            self.held_back[waiter] = pattern, event
        else:
            self.enqueue(waiter, max_waiting)

    @precondition(lambda self: self.held_back and not self.state.closed)
    @rule(data=st.data(), gives_up=st.booleans())
    def wake_from_being_held_back(self, data, gives_up):
        waiter = self.pick(data, list(self.held_back))
        pattern, event = self.held_back[waiter]
        if gives_up:
            del self.held_back[waiter]
            self.give_up(waiter)
        elif waiter in self.placed():
            del self.held_back[waiter]
            assert self.state.take_place(waiter, pattern) is None
            self.enqueue(waiter, 0)
        else:
            assert self.state.take_place(waiter, pattern) is event

    @precondition(lambda self: self.waiting)
    @rule(data=st.data(), is_stalled=st.sampled_from([False, False, False, True]))
    def look_at_the_queue(self, data, is_stalled):
        """A waiter looks twice, some time apart, with nothing else happening in between."""
        state, waiter = self.state, self.pick(data, self.waiting.copy())
        is_pressed = (
            state.is_full and not is_stalled and all(h.entry.cut_at == math.inf for h in self.holding)
        )
        if state.shed_if_due(waiter, waiter.asked_at, self.now, is_stalled):
            self.now += 1
            is_shed = not state.shed_if_due(waiter, waiter.asked_at, self.now, is_stalled)
            assert is_shed == (is_pressed and self.now - waiter.asked_at >= TARGET)
            if not is_shed:
                return
        else:
            assert is_pressed and self.now - waiter.asked_at >= TARGET
            assert self.may_be_overloaded or self.now - self.standing_since >= 1
        assert state.snapshot().overloaded_until > self.now
        self.waiting.remove(waiter)
        self.give_up(waiter)

    def enqueue(self, waiter, max_waiting):
        state = self.state
        idle = state.snapshot().idle
        newest = idle[-1] if idle else None
        room = max(0, state.max_size - len(self.open))
        assert state.is_full == (not newest and not room)
        shed = not newest and not state.closed and 0 < max_waiting <= len(self.waiting) - room
        assert state.enqueue(waiter, max_waiting) == (not shed)
        assert waiter.entry is newest
        if newest:
            self.lend(waiter)
        elif not (shed or state.closed):
            self.waiting = sorted([*self.waiting, waiter], key=lambda each: each.asked_at)
        else:
            self.give_up(waiter)

    @precondition(lambda self: self.waiting)
    @rule(data=st.data())
    def time_out(self, data):
        waiter = self.pick(data, self.waiting)
        self.state.withdraw(waiter)
        self.give_up(waiter)

    @precondition(lambda self: self.holding)
    @rule(data=st.data(), how=st.sampled_from(["healthy", "healthy", "broken", "cut"]))
    def end_loan(self, data, how):
        holder = self.pick(data, self.holding)
        self.loans += 1
        self.leave_line(holder)
        if how == "healthy":
            self.pass_on(holder)
        elif how == "broken":
            self.discard(holder)
        else:
            assert not self.state.reserve_idle(lambda idle: [holder.entry])
            [cutter] = self.state.reserve_from(holder)
            assert not self.state.reserve_from(holder)
            assert not self.state.give_back(holder, self.now)
            self.discard(cutter)

    @rule(floor=st.integers(0, 4))
    def start_connect(self, floor):
        attempt = Attempt(5)
        if self.state.plan_connect(attempt, self.now, floor):
            self.attempts.append(attempt)
            assert len(self.open) + len(self.attempts) <= self.state.max_size
        elif self.waiting and not self.attempts:
            assert len(self.open) >= self.state.max_size

    @precondition(lambda self: self.attempts)
    @rule(data=st.data(), lifetime=st.sampled_from([None, 4, 1000, 1000]))
    def end_connect(self, data, lifetime):
        attempt = self.pick(data, self.attempts)
        if lifetime is None:
            self.state.connect_failed(attempt, ConnectFailure(OSError(), self.now, self.now, pause=0))
            self.state.end_connect(attempt)
        else:
            self.admit(attempt, lifetime)

    def admit(self, attempt, lifetime):
        holder, entry = self.waiter(), Entry(object(), self.now, self.now + lifetime)
        self.open.add(entry.resource)
        self.state.admit(attempt, entry, holder, 0)
        self.pass_on(holder)

    @precondition(lambda self: not self.state.closed)
    @rule()
    def crowd(self):
        """Fill the pool and queue one more caller, which random steps alone seldom do."""
        while self.state.plan_connect(attempt := Attempt(5), self.now, self.state.max_size):
            self.admit(attempt, 1000)
        while self.state.snapshot().idle:
            self.ask(0, False)
        self.ask(0, False)

    @rule(size=st.integers(1, 4))
    def resize(self, size):
        self.state.resize(lambda: (1, size))
        self.ceiling = max(size, len(self.open) + len(self.attempts))

    @rule(close=st.sampled_from([False] * 7 + [True]))
    def retire(self, close):
        if close:
            self.state.close()
            assert not any(waiter.event.locked() for waiter in self.waiting)
            for waiter in self.waiting:
                self.give_up(waiter)
            self.waiting = []
        else:
            self.state.retire(self.now + 5, "a failover")
            assert all(holder.entry.cut_at <= self.now + 5 for holder in self.holding)
        for holder in self.state.reserve_idle(lambda idle: idle):
            assert not self.state.give_back(holder, self.now)
            self.discard(holder)

    @invariant()
    def agrees_with_the_model(self):
        check_invariants(self.state)
        snapshot = self.state.snapshot()
        assert {entry.resource for entry in snapshot.entries} == self.open
        assert {holding.holder for holding in snapshot.held} == set(self.holding)
        assert list(self.state._waiters) == self.waiting
        assert set(snapshot.attempts) == set(self.attempts)
        assert snapshot.counters.loans == self.loans
        assert len(self.open) + len(self.attempts) <= self.ceiling

    @invariant()
    def keeps_each_label_within_its_limit(self):
        placed = self.placed()
        assert {pattern: list(line) for pattern, line in self.state._labels._lines.items()} == self.lines
        assert self.state.snapshot().held_back == sum(map(len, self.lines.values())) - len(placed)
        for waiter in itertools.chain(*self.lines.values()):
            assert waiter in placed or not (waiter in self.holding or waiter in self.waiting)
        for waiter, (_, event) in self.held_back.items():
            assert event.locked() == (waiter not in placed and not self.state.closed)

    @invariant()
    def is_overloaded_only_after_a_standing_queue(self):
        if self.standing_since is not None and self.now - self.standing_since >= 1:
            self.may_be_overloaded = True
        if not self.waiting:
            self.standing_since = None
        elif self.standing_since is None:
            self.standing_since = self.now
        assert self.may_be_overloaded or self.state.snapshot().overloaded_until < self.now


TestPoolState = Machine.TestCase
TestPoolState.settings = settings(max_examples=150, stateful_step_count=60)


def test_entry_is_given_back_and_taken_under_the_lock():
    state, entry, owner = new_state(1, 1), Entry(object(), 0, 1000), Reserved()
    state._idle = Guarded(state)
    waiter = Waiter(owner)
    state.admit(Attempt(5), entry, waiter, 0)
    assert state.give_back(waiter, 1)
    assert state.take(waiter) is entry


def test_retiring_for_a_given_generation_twice_does_it_once():
    state = new_state(1, 1)
    for _ in range(2):
        state.retire(generation=1)
    assert state.generation == 1


@pytest.mark.parametrize("why", ["it is new", "it is being tended"])
def test_entry_that_the_pool_holds_for_a_moment_counts_against_one_waiter_until_it_is_overdue(why):
    state, owner = new_state(0, 5), Reserved()
    holder = Waiter(owner)
    state.admit(Attempt(5), Entry(object(), 0, 1000), holder, 0)
    if why == "it is being tended":
        state.give_back(holder, 0)
        assert state.reserve_idle(lambda idle: idle, back_by=5)
    state.enqueue(Waiter(owner))
    assert not state.plan_connect(Attempt(60), 1)
    state.enqueue(Waiter(owner))
    assert [state.plan_connect(Attempt(60), 1) for _ in range(2)] == [True, False]
    assert [state.plan_connect(Attempt(60), 5) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("fate", ["lent", "retired"])
def test_new_entry_is_not_counted_on_once_it_is_lent_or_retired(fate):
    state, owner = new_state(0, 5), Reserved()
    holder = Waiter(owner)
    state.admit(Attempt(5), Entry(object(), 0, 1000), holder, 0)
    if fate == "lent":
        assert state.give_back(holder, 0) and state.take(Waiter(owner))
    else:
        state.retire()
    state.enqueue(Waiter(owner))
    assert state.plan_connect(Attempt(5), 1)
