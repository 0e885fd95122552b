"""Sessions that end or freeze, and servers and resolvers that go away."""

from __future__ import annotations

import math
import random
import re
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tests.testbed import Relay, Server, new_server
from tests.testbed.names import Names

from .kit import Site, Verdict, between, ends, error_of, now, start, unless
from .pools import CONTENDERS, Contender, Pool

GIVE_UP = 20
#: How long the stand-in for a stopped server keeps each attempt, so that those which overlap can be seen.
DWELL = 0.1


def _requests(pool: Pool, count: int, pause: float = 0) -> tuple[int, float]:
    """How many failed, and the longest that one took."""
    failed, worst = 0, 0.0
    for _ in range(count):
        asked = now()
        failed += error_of(pool.sql, "select 1") is not None
        worst = max(worst, now() - asked)
        time.sleep(pause)
    return failed, worst


def idle_ended(make: Contender, site: Site) -> Verdict:
    pool = make(site.login(), size=10).warm()
    time.sleep(0.3)  # for resets that run in the background
    site.sql("select pg_terminate_backend(pid) from unnest(%s::int[]) pid", [site.sessions()])
    site.sql("select pg_terminate_backend(pid, 5000) from unnest(%s::int[]) pid", [site.sessions()])
    failed, worst = _requests(pool, 20)
    return unless([f"{failed} of 20 failed"]) if failed else Verdict(worst < 1, worst)


def idle_frozen(make: Contender, site: Site) -> Verdict:
    with Relay((site.host, site.port)) as relay:
        pool = make(site.login(port=relay.port)).warm()
        time.sleep(0.5)
        relay.freeze()
        time.sleep(1.5)
        request = start(_requests, pool, 1)
        if not ends(request, pool.timeout + 1):
            return unless(["hung"])
        failed, seconds = request.result()
        return Verdict(not failed and seconds < pool.timeout, seconds, "error" if failed else "")


def _first_success(ask: Callable[[], object], pause: float) -> float:
    while error_of(ask):
        time.sleep(pause * random.uniform(0.5, 1.5))
    return now()


def long_outage(phase: float) -> list[Verdict]:
    with new_server() as server:
        pools = [make(server.conninfo()).warm() for make in CONTENDERS]
        server.stop()
        callers = [start(_first_success, partial(pool.sql, "select 1"), 0.05) for pool in pools]
        time.sleep(between(8, 24, phase))
        watcher = start(_first_success, partial(server.sql, "select 1"), 0.01)
        server.start()
        back = watcher.result()
        times = [
            max(0.0, caller.result() - back) if ends(caller, back + GIVE_UP - now()) else math.inf
            for caller in callers
        ]
        return [Verdict(seconds < 2, seconds) for seconds in times]


def _record_attempts(server: Server, go: threading.Event, seconds: float) -> list[list[float]]:
    """Stand at a stopped server's port and turn clients away. Gives the times of each pool's attempts.

    The record starts after a pause, since no pool knows of an outage until an attempt has failed.
    """
    attempts: dict[bytes, list[float]] = defaultdict(list)

    def turn_away(client: socket.socket) -> None:
        with client, suppress(OSError):
            name = re.search(rb"application_name\0([^\0]*)", client.recv(1000))
            if name and now() > first:
                attempts[name[1]].append(now())
            time.sleep(DWELL)

    with socket.create_server((server.host, server.port), backlog=1000) as listener:
        listener.settimeout(0.1)
        first = now() + 3
        go.set()
        while now() < first + seconds:
            with suppress(TimeoutError):
                start(turn_away, listener.accept()[0])
    return list(attempts.values())


def stampede(make: Contender, site: Site) -> Verdict:
    """Each contender has a server of its own, since its pools alone may open 200 connections."""
    seconds, go = random.uniform(6, 9), threading.Event()

    def call(pool: Pool) -> None:
        go.wait()
        _first_success(partial(pool.sql, "select 1"), 2)

    with new_server() as server:
        server.stop()
        pools = [make(server.conninfo(application_name=n), size=10, elastic=True) for n in range(20)]
        callers = [start(call, pool) for pool in pools for _ in range(10)]
        attempts = _record_attempts(server, go, seconds)
        server.start()
        deadline = now() + GIVE_UP
        recovered = all(ends(caller, deadline - now()) for caller in callers)
    at_once = max((_crowd(times, at) for times in attempts for at in times), default=0)
    moments = [at for times in attempts for at in times]
    in_step = max((sum(_crowd(times, at) > 0 for times in attempts) for at in moments), default=0)
    faults = {f"{at_once} at a time": at_once > 1, "in step": in_step > 15, "some stayed down": not recovered}
    return unless([fault for fault, found in faults.items() if found], len(moments) / 20 / seconds)


def _crowd(times: list[float], moment: float) -> int:
    return sum(moment <= at < moment + DWELL for at in times)


def resolver(make: Contender, site: Site) -> Verdict:
    with Names() as names:
        pool = make(names.conninfo(site), failover=True).warm()
        threads, faults = threading.active_count(), []
        names.failing = True
        for _ in ("failing", "hanging"):
            serving = start(_requests, pool, 50, 0.1)
            if not ends(serving, GIVE_UP) or serving.result()[0]:
                return unless(["stopped serving"])
            worst = serving.result()[1]
            names.answering.clear()
        # With its connections gone too, a checkout needs the resolver.
        for relay in names.relays.values():
            relay.drop()
        deadline = now() + pool.timeout + 1
        callers = [start(error_of, pool.sql, "select 1") for _ in range(20)]
        if not all(ends(caller, deadline - now()) for caller in callers):
            return unless(["checkout hung"])
        time.sleep(0.5)
        if threading.active_count() > threads + pool.needs.size + 2:
            faults.append("threads piled up")
        return unless(faults, worst)
