"""Takes stock of what the workers hold, before the faults and after them."""

from __future__ import annotations

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from .faults import Stage, backends
from .terms import MAX_SIZE, PATIENCE, WORKERS, Census, Stuck

#: Growth that is no leak: a check of the servers may be under way, and caches fill. Each of two pools keeps
#: ten minutes of readings of its load, which come to as many as 8,000 blocks with their long loans.
ALLOWANCE = {"threads": 1, "descriptors": 2, "blocks": 19_000, "resident": 24 << 20}
#: A worker's lock and listener have one each, its router six, its Django alias nine and its engine three.
_OTHERS = 20
#: Each worker has its pool, a connection to the standby, and those. Their parent has no more than a worker.
MOST_BACKENDS = (WORKERS + 1) * (MAX_SIZE + 1 + _OTHERS)


@dataclass(frozen=True)
class Levels:
    #: Of the workers that live through the whole run.
    workers: dict[int, Census]
    backends: int


def measure(stage: Stage) -> Levels:
    found: dict[int, Census] = {}
    deadline = time.monotonic() + PATIENCE
    with ThreadPoolExecutor(WORKERS) as executor:
        while not stage.elders <= found.keys():
            if time.monotonic() > deadline:
                raise Stuck("a worker has stopped answering")
            found.update(executor.map(stage.site.request, [()] * WORKERS))
    return Levels({pid: found[pid] for pid in sorted(stage.elders)}, await_few_backends(stage))


def await_few_backends(stage: Stage) -> int:
    """Give their number. This is asked after every fault, since the next restart would hide a leak."""
    deadline = time.monotonic() + PATIENCE
    while (count := _count_sessions(stage)) > MOST_BACKENDS:
        if time.monotonic() > deadline:
            raise Stuck(f"there are {count}, where {MOST_BACKENDS} would do", "backends")
        time.sleep(0.25)
    return count


def _count_sessions(stage: Stage) -> int:
    """Count PgBouncer's clients if there is one, since it keeps backends whatever the pools do."""
    if not stage.bouncers:
        return sum(len(backends(server)) for server in stage.pair.servers)
    clients = [client for bouncer in stage.bouncers for client in bouncer.command("SHOW CLIENTS")]
    return sum(client["database"] == "postgres" for client in clients)


def settled(stage: Stage, before: Levels | None = None) -> Levels:
    """Measure until nothing is in excess, or patience runs out. What is closing goes, and a leak stays."""
    deadline = time.monotonic() + PATIENCE
    while True:
        now = measure(stage)
        if not any(excess(before or now, now)) or time.monotonic() > deadline:
            return now
        time.sleep(0.5)


def excess(before: Levels, after: Levels) -> Iterator[tuple[str, str]]:
    for pid, census in after.workers.items():
        if census.loans < MAX_SIZE:
            yield "slots", f"worker {pid} can borrow only {census.loans} of {MAX_SIZE} connections"
        for name, allowance in ALLOWANCE.items():
            old, new = getattr(before.workers[pid], name), getattr(census, name)
            if new > old + allowance:
                check = "memory" if name in ("blocks", "resident") else name
                which = f": {', '.join(census.thread_names)}" * (name == "threads")
                yield check, f"worker {pid}: {name} went from {old:,} to {new:,}{which}"
