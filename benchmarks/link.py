"""A link to the server that adds 0.5 ms to each round trip.

The delay comes from a small compiled relay, delay.c. The testbed's relay is written in Python, and would take
a large share of the cores that it shares with the pools. netem needs root, and some kernels lack it.
"""

from __future__ import annotations

import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import psycopg

from tests.testbed import Server
from tests.testbed.ports import free_port
from tests.testbed.programs import program
from tests.testbed.service import Service

#: Seconds that the link adds to a round trip.
DELAY = 0.0005
_CALIBRATIONS = 3


@dataclass
class Link:
    server: Server
    conninfo: str
    relay: psutil.Process

    def added(self, trips: int = 300) -> float:
        """Measure the seconds that the link adds to the median round trip."""
        return _round_trip(self.conninfo, trips) - _round_trip(self.server.conninfo(), trips)

    def cpu_seconds(self) -> float:
        """Return the processor time that the relay has used."""
        times = self.relay.cpu_times()
        return times.user + times.system


def _round_trip(conninfo: str, trips: int) -> float:
    times = []
    with psycopg.connect(conninfo) as conn:
        for _ in range(trips):
            started = time.perf_counter()
            conn.pgconn.exec_(b"")
            times.append(time.perf_counter() - started)
    return statistics.median(times)


@contextmanager
def holding(server: Server, seconds: float) -> Iterator[Link]:
    """Run a relay that holds each reply for this long."""
    with tempfile.TemporaryDirectory() as folder:
        relay, port = f"{folder}/delay", free_port()
        subprocess.run(
            [program("cc", "gcc"), "-O2", "-o", relay, Path(__file__).with_name("delay.c")], check=True
        )
        upstream = [socket.gethostbyname(server.host), str(server.port)]
        with Service([relay, str(port), *upstream, str(round(seconds * 1e6))], port=port) as service:
            yield Link(
                server, server.conninfo(host="127.0.0.1", port=port), psutil.Process(service.process.pid)
            )


@contextmanager
def calibrated(server: Server) -> Iterator[Link]:
    """Run a relay whose hold and own latency add up to `DELAY`."""
    with holding(server, DELAY) as trial:
        latency = statistics.median(trial.added() for _ in range(_CALIBRATIONS)) - DELAY
    with holding(server, max(0.0, DELAY - latency)) as link:
        yield link
