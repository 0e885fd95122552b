"""What a pool counts. `PoolState` owns the counters, and changes them under its lock."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal

from ..events import CloseReason, Refusal

Incident = Literal["timeouts", "leaks", "connect_errors", "failovers", Refusal]


@dataclass(slots=True)
class Counters:
    incidents: Counter[Incident] = field(default_factory=Counter)
    closes: Counter[CloseReason] = field(default_factory=Counter)
    #: Those of `closes` that ended a loan.
    closes_on_loan: Counter[CloseReason] = field(default_factory=Counter)
    queued: int = 0
    #: The time that callers waited for a connection that never came.
    timed_out_total: float = 0.0
    #: Loans that have ended, with the time that they waited and were held.
    loans: int = 0
    wait_total: float = 0.0
    wait_max: float = 0.0
    held_total: float = 0.0
    held_max: float = 0.0
    connects: int = 0
    connect_total: float = 0.0
    connect_max: float = 0.0

    def loan_ended(self, asked_at: float, lent_at: float, now: float) -> None:
        held = now - lent_at
        self.loans += 1
        self.held_total += held
        if held > self.held_max:
            self.held_max = held
        if lent_at > asked_at:
            self.wait_total += lent_at - asked_at
            self.wait_max = max(self.wait_max, lent_at - asked_at)

    def connected(self, took: float) -> None:
        self.connects += 1
        self.connect_total += took
        self.connect_max = max(self.connect_max, took)

    def copy(self) -> Counters:
        return replace(
            self,
            incidents=self.incidents.copy(),
            closes=self.closes.copy(),
            closes_on_loan=self.closes_on_loan.copy(),
        )
