"""The pool's threads start whatever interrupts their starter, and wake on time."""

import itertools
import queue
import sys
import threading

import pytest

from syncpool._runtime import fork, threads

from ..helpers import in_thread, until


def test_interrupt_as_a_connect_starts_comes_through_and_leaves_no_thread(make_pool):
    pool = make_pool(min_size=0, max_size=1)

    def connects():
        return [thread for thread in threading.enumerate() if thread.name.endswith("-connect")]

    for step in itertools.count():
        pool.query("select 1")
        pool.drain()
        until(lambda: not connects(), 5)
        steps, raised = itertools.count(), []

        def interrupt(frame, event, arg, step=step, steps=steps, raised=raised):
            """At each return inside `Thread.start()` in turn: a signal's handler can run there."""
            while frame and frame.f_code is not threading.Thread.start.__code__:
                frame = frame.f_back
            if frame and event in ("return", "c_return") and next(steps) == step:
                raised.append(True)
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            pool.query("select 1")
        except KeyboardInterrupt:
            continue
        finally:
            sys.setprofile(None)
        assert not raised, "the interrupt was swallowed"
        break
    assert pool.metrics().connect_errors == 0


@pytest.mark.long
def test_thread_wakes_even_if_its_pause_is_over_before_it_sleeps():
    def count_timeouts():
        timeouts = 0
        for _ in range(20_000):  # it takes a pause of a microsecond at just the right place
            try:
                threads.next_message(queue.SimpleQueue(), 1e-7, fork.process_mark())
            except queue.Empty:
                timeouts += 1
        return timeouts

    assert in_thread(count_timeouts)() == 20_000
