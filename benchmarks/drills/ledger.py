"""Failovers under a load of numbered writes."""

from __future__ import annotations

import itertools
import random
import threading
import time
from collections import Counter

from syncpool import CommitOutcomeUnknown
from tests.testbed import Server

from .failovers import everyone, new_pair
from .kit import Verdict, between, ends, error_of, now, start, unless, until
from .pools import Pool, Unknown

WRITERS = 3
_numbers = itertools.count()


class Ledger:
    def __init__(self, pool: Pool) -> None:
        #: The time at which each number was acknowledged.
        self.acknowledged: dict[int, float] = {}
        self.unknown: list[int] = []
        self.failed: list[int] = []
        self.over = threading.Event()
        self.writers = [start(self._write, pool) for _ in range(WRITERS)]

    def __enter__(self) -> Ledger:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.over.set()

    def _write(self, pool: Pool) -> None:
        while not self.over.wait(random.uniform(0, 0.1)):
            number = next(_numbers)
            error = error_of(pool.run, f"insert into t values ({number})")
            if error is None:
                self.acknowledged[number] = now()
            elif isinstance(error, (CommitOutcomeUnknown, Unknown)):
                self.unknown.append(number)
            else:
                self.failed.append(number)

    def audit(self, primary: Server) -> list[str]:
        acknowledged = list(self.acknowledged)
        rows = Counter(number for (number,) in primary.sql("select id from t"))
        faults = {
            "rows lost": any(not rows[number] for number in acknowledged),
            "rows doubled": any(rows[number] > 1 for number in acknowledged + self.unknown + self.failed),
            "failed rows kept": any(rows[number] for number in self.failed),
        }
        return [fault for fault, found in faults.items() if found]


def _finish(ledgers: list[Ledger]) -> list[bool]:
    """Stop the load. Says which ledgers had gone back to writing."""
    marks = [(ledger, len(ledger.acknowledged)) for ledger in ledgers]

    def resumed() -> list[bool]:
        return [len(ledger.acknowledged) > mark + 3 for ledger, mark in marks]

    until(lambda: all(resumed()), 10)
    for ledger in ledgers:
        ledger.over.set()
    deadline = now() + 6
    for ledger in ledgers:
        for writer in ledger.writers:
            ends(writer, deadline - now())
    return resumed()


def switchover(phase: float) -> list[Verdict]:
    with new_pair() as pair:
        ledgers = [Ledger(pool) for pool in everyone(pair.conninfo())]
        time.sleep(1)
        pair.primary.stop()
        time.sleep(between(0, 2, phase))
        pair.promote()
        pair.restore_standby(copy=False)
        verdicts = []
        for ledger, resumed in zip(ledgers, _finish(ledgers), strict=True):
            faults = ledger.audit(pair.primary) + ([] if resumed else ["never resumed"])
            verdicts.append(Verdict(not faults and not ledger.failed, len(ledger.failed), ", ".join(faults)))
        return verdicts


def twenty_failovers(phase: float) -> list[Verdict]:
    with new_pair(synchronous=True) as pair:
        ledgers = [Ledger(pool) for pool in everyone(pair.conninfo())]
        for crash in [False, True] * 10:
            time.sleep(random.uniform(0.5, 1.5))
            pair.primary.stop("immediate" if crash else "fast")
            pair.promote()
            pair.restore_standby(copy=crash)
        _finish(ledgers)
        verdicts = [unless(ledger.audit(pair.primary)) for ledger in ledgers]
        for ledger, verdict in zip(ledgers, verdicts, strict=True):
            counts = f"{len(ledger.acknowledged)} written, {len(ledger.unknown)} unknown"
            verdict.note = ", ".join(filter(None, [verdict.note, counts, f"{len(ledger.failed)} failed"]))
        return verdicts
