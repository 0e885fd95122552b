"""Judges a pool's size by its recent load, and tells a pool that is too small from what size won't cure."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from .._pool.checkout import loans
from .._pool.records import Snapshot
from .._session.session import Session
from ..errors import one_line
from .limits import cure_for
from .load import LONG, Reading

#: The stretch that is judged. Older readings only show what is normal.
RECENT = 30.0
LEAST_SECONDS = 5.0
LEAST_LOANS = 50
#: Waiting is steady if this share of the readings found the pool full.
STEADY = 0.25
MOSTLY_IDLE = 0.8
#: A queue overstates the need, so one step never grows a pool by more than this.
MOST_GROWTH = 4
SLOWDOWN = 2.0

Verdict = Literal["unknown", "right", "too_small", "too_large", "leak", "long_holders", "slow_server"]


@dataclass(frozen=True)
class Advice:
    """The result of `ConnectionPool.advice`.

    :param verdict: ``"right"``, ``"too_small"`` or ``"too_large"``; a cause that size won't cure, which is
        ``"leak"``, ``"long_holders"`` or ``"slow_server"``; or ``"unknown"`` if there is too little data.
    :param size: The ``max_size`` to use. It is the present one, unless the pool is too small or too large.
    :param reason: What the pool saw, and what to do about it.
    """

    verdict: Verdict
    size: int
    reason: str


def advise(snapshot: Snapshot[Session], readings: Sequence[Reading], limits: Mapping[str, int]) -> Advice:
    size = snapshot.max_size
    leaked = [checkout.origin() for checkout, _ in loans(snapshot) if checkout.is_reported]
    outage = snapshot.outage.last.error if snapshot.outage and not snapshot.entries else None
    if leaked:
        return Advice(
            "leak",
            size,
            f"{len(leaked)} of {size} connections are on loan and have sat unused: {_most(leaked)}. "
            "A larger pool would only fill later. Return them sooner.",
        )
    if outage is not None:
        return Advice(
            "slow_server", size, f"The server can't be reached, so size is not the cause: {one_line(outage)}"
        )
    return judge(readings, size, limits)


def judge(readings: Sequence[Reading], size: int, limits: Mapping[str, int]) -> Advice:
    changed = max((r.at for r in readings if r.max_size != size), default=-math.inf)
    recent = [r for r in readings if r.at > max(changed, readings[-1].at - RECENT)]
    seconds = recent[-1].at - recent[0].at if recent else 0.0
    loans = recent[-1].loans - recent[0].loans if recent else 0
    full = _mean([r.is_full for r in recent])
    waiting = _mean([r.waiting > 0 for r in recent])
    if seconds < LEAST_SECONDS or (loans < LEAST_LOANS and max(full, waiting - full) < STEADY):
        return Advice(
            "unknown",
            size,
            f"Too little data: {loans} loans in {seconds:.0f} s at this size, where it takes "
            f"{LEAST_LOANS} in {LEAST_SECONDS:g} to {RECENT:g} s. Ask again under real load.",
        )
    symptom = f"Callers were waiting for {waiting:.0%} of the last {seconds:.0f} s"
    if full >= STEADY:
        return _beyond_size(readings, recent, size, limits, symptom) or _too_small(recent, size, symptom)
    if waiting - full >= STEADY:
        return Advice(
            "slow_server",
            size,
            f"{symptom}, though the pool had room: connects are slow or failing, so size is not the cause. "
            "See the log, and run `syncpool doctor`.",
        )
    busy = max((_held(recent[-1]) - _held(recent[0])) / seconds, _mean([r.in_use for r in recent]))
    peak = max(r.in_use + r.waiting for r in recent)
    enough = max(2, math.ceil(2 * busy), peak)
    usage = f"Over {seconds:.0f} s, {busy:.1f} of {size} connections were in use on average"
    if busy <= (1 - MOSTLY_IDLE) * size and enough < size:
        return Advice(
            "too_large", enough, f"{usage}, and at most {peak} were seen. {enough} would do for this load."
        )
    return Advice("right", size, f"{usage}, and callers were waiting for {waiting:.0%} of the time.")


def _beyond_size(
    readings: Sequence[Reading], recent: Sequence[Reading], size: int, limits: Mapping[str, int], symptom: str
) -> Advice | None:
    if leaks := recent[-1].leaks - recent[0].leaks:
        return Advice(
            "leak",
            size,
            f"{symptom}, and {leaks} loans were left unused or never returned. The log names them.",
        )
    long = [loan for reading in recent for loan in reading.long]
    share = len(long) / (len(recent) * size)
    callers = recent[-1].loans - recent[0].loans + sum(r.waiting for r in recent)
    querying = sum(r.querying for r in recent) / max(1, sum(r.in_use for r in recent))
    now = _pace([step for step in pairwise(recent) if step[1].is_full])
    # What is normal comes from when the pool was not full, or was smaller.
    before = _pace(
        [(a, b) for a, b in pairwise(readings) if b.max_size < size or not (a.is_full or b.is_full)]
    )
    is_few = len(set(long)) <= (recent[-1].loans - recent[0].loans) / 5
    is_slower = before and (not now or (now[1] >= SLOWDOWN * before[1] and now[0] <= 1.25 * before[0]))
    if share >= 0.25 and (is_few or querying < 0.5 or not is_slower) and len(set(long)) <= callers / 5:
        return Advice(
            "long_holders",
            size,
            f"{symptom}, while a few loans of over {LONG:g} s took {share:.0%} of the pool: "
            f"{_most([loan.origin for loan in long])}. {cure_for(long, size, limits)}",
        )
    if before and is_slower and querying >= 0.5:
        took = f"{now[1] * 1000:.0f} ms" if now else "far longer"
        return Advice(
            "slow_server",
            size,
            f"{symptom}. A loan now takes {took}, against {before[1] * 1000:.0f} ms before, mostly "
            "waiting for the server, and no more work gets done. More connections would add to its load. "
            "Look for locks and slow queries.",
        )
    return None


def _too_small(recent: Sequence[Reading], size: int, symptom: str) -> Advice:
    wanted = sorted(r.in_use + r.waiting for r in recent)[int(0.95 * len(recent))]
    better = min(max(wanted, size + 1), MOST_GROWTH * size)
    return Advice(
        "too_small",
        better,
        f"{symptom}, and up to {wanted} wanted a connection at once. Raise max_size to {better} and "
        "ask again, if the server has the room: `syncpool doctor` checks that.",
    )


def _held(reading: Reading) -> float:
    """Return the seconds on loan so far. A long loan counts as it goes, and not all at once when it ends."""
    return reading.held + sum(reading.at - loan.lent_at for loan in reading.long)


def _pace(steps: Sequence[tuple[Reading, Reading]]) -> tuple[float, float] | None:
    """Return loans per second and seconds per loan, over the steps in which any ended, if enough did."""
    steps = [(a, b) for a, b in steps if b.loans > a.loans]
    loans = sum(b.loans - a.loans for a, b in steps)
    if loans < LEAST_LOANS / 5:
        return None
    return loans / sum(b.at - a.at for a, b in steps), sum(b.held - a.held for a, b in steps) / loans


def _most(sites: Sequence[str]) -> str:
    return "; ".join(site for site, _ in Counter(sites).most_common(3))


def _mean(values: list[float]) -> float:
    """Return the mean. Every short script would pay for importing `statistics.fmean`."""
    return sum(values) / len(values) if values else 0.0
