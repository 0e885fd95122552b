"""Keeps connections busy from one thread, so that no latency includes a wait for the GIL."""

from __future__ import annotations

import math
import selectors
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

from .link import Link, Overdue


@dataclass(frozen=True)
class Point:
    connections: int
    per_second: float
    p50_ms: float
    p99_ms: float
    runs: int
    #: The part of the time in which this process was not waiting for the server.
    client_busy: float


@dataclass
class _Client:
    link: Link
    sent_at: float = 0.0


def measure(links: Sequence[Link], message: bytes, seconds: float, deadline: float) -> Point:
    """Repeat `message` on each link for `seconds`, and at least once. Raises `Overdue` at `deadline`."""

    def send(client: _Client) -> None:
        client.sent_at = perf_counter()
        client.link.pgconn.send_query(message)
        client.link.flush(deadline)

    latencies = []
    rate = waited = 0.0
    with selectors.DefaultSelector() as selector:
        started = perf_counter()
        for link in links:
            send(selector.register(link.pgconn.socket, selectors.EVENT_READ, _Client(link)).data)
        while selector.get_map():
            now = perf_counter()
            if now >= deadline:
                raise Overdue("the server did not answer in time")
            if not (ready := selector.select(0)):
                now = perf_counter()
                ready = selector.select(deadline - now)
                waited += perf_counter() - now
            for key, _ in ready:
                client = key.data
                if client.link.receive() is None:
                    continue
                now = perf_counter()
                latencies.append(now - client.sent_at)
                if now - started < seconds:
                    send(client)
                else:
                    # An early reading misses the runs in flight, and a late one counts links that have
                    # stopped. Neither can be too high, so the best is the nearest.
                    rate = max(rate, len(latencies) / (now - started))
                    selector.unregister(key.fd)
        busy = 1 - waited / (perf_counter() - started)
    latencies.sort()
    p50, p99 = (latencies[math.ceil(part * len(latencies)) - 1] * 1000 for part in (0.5, 0.99))
    return Point(len(links), rate, p50, p99, len(latencies), busy)
