"""Calls that may hang are made again, and their outcomes are kept apart."""

import queue
import threading

import pytest

from syncpool._runtime.bounded import BoundedCalls

from ..helpers import PATIENCE, in_thread, until


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()
    until(lambda: not any(thread.name == "bounded" for thread in threading.enumerate()))


def test_run_is_not_repeated_until_it_is_overdue_and_is_then_overtaken(release, skip_ahead):
    calls, ended = BoundedCalls("bounded"), queue.SimpleQueue()
    old = calls.start("key", release.wait, ended.put)
    assert calls.start("key", lambda: "early", ended.put) is None
    skip_ahead(6)
    new = calls.start("key", lambda: "new", ended.put)
    assert ended.get(timeout=PATIENCE) is new
    assert (calls.finish(new), new.outcome) == (True, "new")
    release.set()
    assert ended.get(timeout=PATIENCE) is old
    assert (calls.finish(old), calls.running) == (False, [])


def test_caller_who_is_overdue_gets_no_result_of_another_key(release, skip_ahead):
    calls = BoundedCalls("bounded", timeout=0.5)
    slow = in_thread(calls.call, "slow", lambda: release.wait() and "slow", "a call", 1)
    until(lambda: calls.running)
    assert calls.call("quick", lambda: "quick", "a call", 1) == "quick"
    skip_ahead(1)
    until(lambda: slow.done() or len(calls.running) > 1)
    release.set()
    assert slow() == "slow"


def test_at_most_three_runs_of_a_key_are_left_hanging(release, skip_ahead):
    calls = BoundedCalls("bounded")
    for _ in range(5):
        calls.start("key", release.wait, calls.finish)
        skip_ahead(60)
    assert len(calls.running) == 3
