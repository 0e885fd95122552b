"""Judges a run, and prints the result."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from examples.demo import ledger
from examples.demo.workload import Outcome, Request
from syncpool import DeadlineExceeded

from . import levels
from .terms import PAGES, TIMEOUT, Receipt

#: What a checkout may take beyond its timeout, apart from time in which the worker stood still.
MARGIN = 2.0
#: A loan whose server is silent is cut this long after its deadline.
CUT_AFTER = 1.0
CHECKS = {
    "ledger": "no acknowledged write is lost or doubled, and no failed one is stored",
    "deposits": "no deposit was made twice, and none that ended in a 503 was made",
    "streams": "no stream showed another tenant's rows, and each that finished had all of its own",
    "locks": "no holder of the lock stored a write that it made after the next holder's first",
    "listeners": "every worker heard again after every fault, and missed nothing without being told",
    "reads": "each read with a token or a cookie saw its write, and some ran on the standby",
    "metrics": "both exporters counted every checkout, and a killed worker's counts stayed",
    "expired": "no write that got DeadlineExceeded is stored, and no commit was begun late",
    "cancels": "no statement was cancelled but by its own deadline",
    "labels": "reports never held more connections than their limit",
    "isolation": "no answer or session state reached the wrong borrower",
    "deadlines": "no checkout outlived its timeout, and no loan its deadline",
    "effect": "deadlines struck at every stage, both other limits refused someone, and clients retried",
    "errors": "no error was of a kind that the faults don't explain",
    "service": "every worker wrote again after every fault",
    "slots": "every slot can still be lent",
    "threads": "threads are level",
    "descriptors": "descriptors are level",
    "backends": "backends are level",
    "memory": "memory is level",
}
#: The name of a check, and what broke it.
Finding = tuple[str, str]


def judge_ledger(receipts: Sequence[Receipt], rows: Sequence[int]) -> Iterator[Finding]:
    """Compare the table's rows with what the borrowers were told."""
    requests = [Request(each.number, each.outcome, 0) for each in receipts if each.number]
    audit = ledger.audit(requests, rows)
    print(
        f"Writes: {len(requests):,} sent, {audit.acknowledged:,} acknowledged, "
        f"{audit.unknown:,} of unknown outcome ({audit.unknown_committed:,} of them stored)"
    )
    if not audit.passed:
        yield "ledger", f"{audit.missing} lost, {audit.duplicated} doubled, {audit.unexpected} unexpected"
    stored = set(rows)
    for receipt in receipts:
        if receipt.outcome is Outcome.OK and receipt.number not in stored:
            limit = "a deadline" if receipt.expires_at < math.inf else "no deadline"
            yield "ledger", f"write {receipt.number}, with {limit}, was acknowledged and is not stored"
        if receipt.error == DeadlineExceeded.__name__ and receipt.number in stored:
            yield "expired", f"write {receipt.number} got DeadlineExceeded, and is stored"


def judge_deposits(receipts: Sequence[Receipt], rows: Sequence[int]) -> Iterator[Finding]:
    """Compare the table's rows with the statuses that the customers got. Only a 503 rules a deposit out."""
    customers, stored = [each for each in receipts if each.statuses], Counter(rows)
    retried = sum(len(each.statuses) > 1 for each in customers)
    print(f"Deposits: {len(customers):,} sent, {retried:,} of them again after Retry-After")
    print(f"Deposits made: {tally(Counter(each.site for each in customers if each.outcome is Outcome.OK))}")
    for each in customers:
        if (copies := stored[each.number]) > (0 if each.statuses[-1] == 503 else 1):
            yield "deposits", f"deposit {each.number} got {each.statuses}, and has {copies} in the ledger"


def judge_exports(receipts: Sequence[Receipt]) -> Iterator[Finding]:
    """Check the rows of each stream, including one that a fault has cut short."""
    exports = [each.export for each in receipts if each.export]
    whole = sum(each.is_whole for each in exports)
    print(f"Streams: {len(exports):,} asked for, {whole:,} finished")
    if not whole:
        yield "streams", "no stream finished"
    for each in exports:
        if each.rows != [each.tenant] * (PAGES if each.is_whole else len(each.rows)):
            yield "streams", f"tenant {each.tenant} got rows of the tenants {each.rows}"


def judge_turns(holders: Sequence[int]) -> Iterator[Finding]:
    """Check that no holder's rows go on after another's. They are in the order of their inserts."""
    turns = Counter(holder for holder, _ in itertools.groupby(holders))
    print(f"Lock: {len(turns):,} holders stored {len(holders):,} writes")
    if len(turns) < 2:
        yield "locks", "the lock never changed hands"
    for holder, stretches in turns.items():
        if stretches > 1:
            yield "locks", f"the writes of holder {holder} are in {stretches} stretches, among another's"


def judge_reads(receipts: Sequence[Receipt]) -> Iterator[Finding]:
    servers = Counter(each.read_from for each in receipts if each.read_from)
    print(f"Reads with a token: {tally(servers)}")
    if not servers["standby"]:
        yield "reads", "no read ran on the standby"


def judge_receipts(receipts: Sequence[Receipt]) -> Iterator[Finding]:
    longest = latest = 0.0
    for receipt in receipts:
        for check, detail in receipt.findings:
            yield check, f"write {receipt.number}: {detail}" if receipt.number else detail
        took = _running_time(receipt.asked, receipt.answered, receipt.stalls)
        longest = max(longest, took)
        if took > TIMEOUT + MARGIN:
            yield "deadlines", f"write {receipt.number}: its checkout took {took:.2f} s"
        late = _running_time(receipt.expires_at, receipt.ended, receipt.stalls)
        latest = max(latest, late)
        if late > CUT_AFTER + MARGIN:
            yield "deadlines", f"write {receipt.number}: it ended {late:.2f} s after its deadline"
    print(f"Errors: {tally(Counter(receipt.error for receipt in receipts if receipt.error))}")
    print(f"Limits met: {tally(Counter(receipt.strike.value for receipt in receipts if receipt.strike))}")
    print(f"Longest checkout: {longest:.2f} s without stalls, with a timeout of {TIMEOUT:g} s")
    print(f"Latest end of a loan: {latest:.2f} s after its deadline, without stalls")


def _running_time(since: float, until: float, stalls: Sequence[tuple[float, float]]) -> float:
    """Return the seconds between two times, leaving out the worker's stalls."""
    return until - since - sum(max(0, min(end, until) - max(at, since)) for at, end in stalls)


def judge_log(log: str) -> Iterator[Finding]:
    for entry in re.split(r"^(?=\[|ERROR |Exception )", log, flags=re.M):
        if entry.startswith(("ERROR syncpool", "Exception in thread")):
            yield "errors", entry.strip()


def judge_levels(before: levels.Levels, after: levels.Levels) -> Iterator[Finding]:
    for pid, new in after.workers.items():
        old = before.workers[pid]
        print(
            f"Worker {pid}: threads {old.threads} -> {new.threads}, "
            f"descriptors {old.descriptors} -> {new.descriptors}, blocks {old.blocks:,} -> {new.blocks:,}, "
            f"resident {old.resident / 2**20:.1f} -> {new.resident / 2**20:.1f} MiB"
        )
    print(f"Backends: {before.backends} -> {after.backends}")
    return levels.excess(before, after)


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items())) or "none"


def announce(findings: Sequence[Finding], finished: bool) -> None:
    """A run that was cut short can fail a check, but not pass one."""
    for check, claim in CHECKS.items():
        details = [detail for name, detail in findings if name == check]
        if details or finished:
            print(f"{'FAILED' if details else 'ok':6}  {claim}")
        for detail in details[:5]:
            print(f"          {detail}")
        if details[5:]:
            print(f"          and {len(details) - 5:,} more")
