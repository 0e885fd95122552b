"""Each fault does its harm for some seconds, and then undoes it."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import psutil

from tests.testbed.pair import Pair
from tests.testbed.pgbouncer import PgBouncer
from tests.testbed.server import Server

from .site import Site
from .terms import APPLICATION, PATIENCE, Strike, Stuck
from .traffic import Traffic


@dataclass(frozen=True)
class Stage:
    pair: Pair
    #: One for each server, or none.
    bouncers: list[PgBouncer]
    site: Site
    traffic: Traffic
    #: Workers that are never killed, so that whatever they leak adds up.
    elders: frozenset[int]


def backends(server: Server) -> list[int]:
    rows = server.sql("select pid from pg_stat_activity where application_name = %s", [APPLICATION])
    return [pid for (pid,) in rows]


def _terminate(server: Server) -> None:
    server.sql("select pg_terminate_backend(pid) from unnest(%s::int[]) pid", [backends(server)])


def restart(mode: str, stage: Stage, seconds: float) -> None:
    stage.pair.primary.stop(mode)
    time.sleep(seconds)
    stage.pair.primary.start()


def promote(mode: str, stage: Stage, seconds: float) -> None:
    stage.pair.primary.stop(mode)
    time.sleep(seconds)
    stage.pair.promote()
    stage.pair.restore_standby(copy=mode == "immediate")


def partition(stage: Stage, seconds: float) -> None:
    """The old primary comes back into sight still taking writes, though with no standby to confirm them."""
    pair = stage.pair
    with stage.site.cut_off_from(pair.primary):
        pair.promote()
        time.sleep(seconds / 2)
    time.sleep(seconds / 2)
    pair.standby.stop("immediate")
    pair.restore_standby(copy=True)


def kill_backends(stage: Stage, seconds: float) -> None:
    for _ in range(3):
        _terminate(stage.pair.primary)
        time.sleep(seconds / 3)


def kill_commits(stage: Stage, seconds: float) -> None:
    """Commits that wait for the standby are durable already, so a retry of one would double it."""
    stage.pair.standby.stop()
    time.sleep(seconds)
    _terminate(stage.pair.primary)
    stage.pair.standby.start()


def freeze_backends(stage: Stage, seconds: float) -> None:
    def thaw(process: psutil.Process) -> None:
        with suppress(psutil.NoSuchProcess):
            process.resume()

    with ExitStack() as stack:
        for pid in backends(stage.pair.primary):
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                stack.callback(thaw, process)
                process.suspend()
        time.sleep(seconds)


def drop_packets(stage: Stage, seconds: float) -> None:
    with stage.site.cut_off_from(stage.pair.primary):
        time.sleep(seconds)


def kill_worker(stage: Stage, seconds: float) -> None:
    for worker in stage.site.workers():
        if worker.pid not in stage.elders:
            worker.kill()
    time.sleep(seconds)


#: The errors and strikes that show each kind of mischief to have had its effect.
_SIGNS: dict[str, set[str | Strike | None]] = {
    "abandon": {"abandoned"},
    "interrupt": {"KeyboardInterrupt"},
    "deadline": {
        Strike.QUEUE,
        Strike.STATEMENT,
        Strike.BEFORE_COMMIT,
        Strike.DURING_COMMIT,
        Strike.AFTER_COMMIT,
    },
    "overload": {Strike.QUEUE_TARGET, Strike.LABEL_LIMIT, Strike.RETRY_AFTER},
}


def misbehave(mischief: str, stage: Stage, seconds: float) -> None:
    """Have the borrowers do wrong, and go on until they have reported each of its signs."""
    traffic = stage.traffic
    start = len(traffic.receipts)
    traffic.mischief = mischief
    time.sleep(seconds)
    give_up_at = time.monotonic() + PATIENCE
    while missing := _SIGNS[mischief].difference(
        *((each.error, each.strike) for each in traffic.receipts[start:])
    ):
        if time.monotonic() > give_up_at:
            raise Stuck(f"in {PATIENCE:.0f} s, no borrower reported {missing}", "effect")
        traffic.await_service()
    traffic.mischief = ""


@dataclass(frozen=True)
class Fault:
    name: str
    cause: Callable[[Stage, float], None]
    shortest: float
    longest: float


# At their shortest, the silent faults outlast a checkout's deadline and its margin. At their longest, they
# outlast the pool's grace period and its keepalives.
FAULTS = (
    Fault("restart", partial(restart, "fast"), 0.2, 8),
    Fault("crash", partial(restart, "immediate"), 0.2, 8),
    Fault("switchover", partial(promote, "fast"), 0, 4),
    Fault("crash and promotion", partial(promote, "immediate"), 0, 4),
    Fault("partition and promotion", partition, 2, 25),
    Fault("killed backends", kill_backends, 0.6, 4),
    Fault("killed commits", kill_commits, 0.6, 4),
    Fault("frozen backends", freeze_backends, 4, 12),
    Fault("dropped packets", drop_packets, 4, 28),
    Fault("killed worker", kill_worker, 0.2, 1),
    Fault("abandoned loans", partial(misbehave, "abandon"), 1, 8),
    Fault("interrupts", partial(misbehave, "interrupt"), 2, 20),
    Fault("tight deadlines", partial(misbehave, "deadline"), 2, 20),
    Fault("overload", partial(misbehave, "overload"), 1, 10),
)


def schedule(seed: int) -> Iterator[tuple[Fault, float, float]]:
    """Give faults for ever, each with its length and the calm after it. A round has one of each kind.

    The first round is as brief as can be, so that a short run meets them all.
    """
    dice = random.Random(seed)
    for fault in dice.sample(FAULTS, len(FAULTS)):
        yield fault, fault.shortest, 0.0
    while True:
        for fault in dice.sample(FAULTS, len(FAULTS)):
            seconds = fault.shortest + (fault.longest - fault.shortest) * dice.random() ** 2
            yield fault, seconds, dice.uniform(0, 3)
