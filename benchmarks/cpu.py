"""Where the processor's time goes in a one-query transaction."""

from __future__ import annotations

import os

import psutil
from rich.table import Table

from testbed import Server

from .contenders import contenders
from .timing import rate, turns

THREADS = 4


def shares(server: Server, rounds: int, seconds: float) -> Table:
    table = Table("Pool", "Checks", "Client", "Client's kernel", "Server and others", "Idle")
    table.title = f"µs of the machine's cores for each transaction: {THREADS} threads"
    with contenders(server.conninfo(), THREADS) as pools:
        spent = [[0.0] * 4 for _ in pools]
        calls = [0.0] * len(pools)
        for index in turns(len(pools), rounds):
            before = _clocks()
            calls[index] += rate(pools[index].transaction, THREADS, 2 * seconds) * 2 * seconds
            spent[index] = [t + b - a for t, a, b in zip(spent[index], before, _clocks(), strict=True)]
    for pool, times, count in zip(pools, spent, calls, strict=True):
        table.add_row(pool.name, pool.kind, *(f"{1e6 * time / count:.0f}" for time in times))
    return table


def _clocks() -> list[float]:
    ours, machine = os.times(), psutil.cpu_times()
    rest = (os.cpu_count() or 1) * ours.elapsed - machine.idle - ours.user - ours.system
    return [ours.user, ours.system, rest, machine.idle]
