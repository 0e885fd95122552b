"""A short soak passes, and its checks can tell when a run should not."""

import re
import subprocess
import sys
from dataclasses import replace
from itertools import islice

import pytest

from benchmarks.soak import __main__ as command
from benchmarks.soak import levels, verdict
from benchmarks.soak.faults import FAULTS, schedule
from benchmarks.soak.terms import MAX_SIZE, PAGES, Census, Export, Receipt
from examples.demo.workload import Outcome

from .helpers import ROOT


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("route", [["--gevent"], ["--pgbouncer"]], ids=["gevent", "pgbouncer"])
def test_short_soak_meets_every_fault_and_passes(route):
    soak = [sys.executable, "-m", "benchmarks.soak", "--seconds=0", "--seed=1", *route]
    done = subprocess.run(soak, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert set(re.findall(r"^ *[\d.]+ s  (.*),", done.stdout, re.M)) == {fault.name for fault in FAULTS}
    assert re.findall(r"^ok +(.*)", done.stdout, re.M) == list(verdict.CHECKS.values())


def test_seed_decides_the_faults():
    first, again, other = (list(islice(schedule(seed), 50)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("route", ["", " --pgbouncer", " --pgbouncer --gevent"])
def test_failure_prints_its_seed(route, monkeypatch, capsys):
    seeds = []
    monkeypatch.setattr(sys, "argv", ["soak", *route.split()])
    monkeypatch.setattr(command, "soak", lambda seconds, seed, *ways: seeds.append(seed))
    assert command.main() == 1
    assert capsys.readouterr().out.endswith(f"--seconds 1800 --seed {seeds[0]}{route}\n")


@pytest.mark.parametrize(("stalls", "failed"), [([], True), ([(0, 101)], True), ([(100.5, 104)], False)])
def test_late_checkout_fails_unless_the_worker_stood_still(stalls, failed):
    late = Receipt(1, asked=100, answered=105, stalls=stalls)
    assert [check for check, _ in verdict.judge_receipts([late])] == ["deadlines"] * failed


@pytest.mark.parametrize(("ended", "failed"), [(101.5, False), (105, True)])
def test_loan_that_outlives_its_deadline_fails(ended, failed):
    receipt = Receipt(1, asked=99, answered=99, expires_at=100, ended=ended)
    assert [check for check, _ in verdict.judge_receipts([receipt])] == ["deadlines"] * failed


@pytest.mark.parametrize(
    ("rows", "checks"), [([1], set()), ([1, 3], set()), ([3], {"ledger"}), ([1, 2], {"ledger", "expired"})]
)
def test_ledger_holds_each_reported_commit_and_no_write_that_ran_out_of_time(rows, checks):
    receipts = [
        Receipt(1, Outcome.OK, expires_at=100, ended=100.5),
        Receipt(2, Outcome.FAILED, "DeadlineExceeded", expires_at=100),
        Receipt(3, Outcome.UNKNOWN, "CommitOutcomeUnknown", expires_at=100),
    ]
    assert {check for check, _ in verdict.judge_ledger(receipts, rows)} == checks


@pytest.mark.parametrize(
    ("statuses", "copies", "failed"),
    [([503, 200], 1, False), ([503, 200], 2, True), ([500], 1, False), ([503], 0, False), ([503], 1, True)],
)
def test_deposit_fails_if_it_is_doubled_or_was_made_in_spite_of_a_503(statuses, copies, failed):
    findings = verdict.judge_deposits([Receipt(1, statuses=statuses)], [1] * copies)
    assert [check for check, _ in findings] == ["deposits"] * failed


@pytest.mark.parametrize(
    ("rows", "is_whole", "failed"),
    [([1], False, False), ([1, 2], False, True), ([2] * PAGES, True, True), ([], True, True)],
)
def test_stream_fails_if_it_has_another_tenants_row_or_lacks_its_own(rows, is_whole, failed):
    exports = [Export(1, [1] * PAGES, is_whole=True), Export(1, rows, is_whole)]
    findings = verdict.judge_exports([Receipt(1, export=each) for each in exports])
    assert [check for check, _ in findings] == ["streams"] * failed


@pytest.mark.parametrize(("holders", "failed"), [([7, 7, 3, 3], False), ([7, 3, 7], True), ([7, 7], True)])
def test_lock_fails_if_a_holder_writes_after_the_next_or_it_never_changes_hands(holders, failed):
    assert [check for check, _ in verdict.judge_turns(holders)] == ["locks"] * failed


@pytest.mark.parametrize(("role", "failed"), [("standby", False), ("primary", True)])
def test_run_in_which_no_read_ran_on_the_standby_fails(role, failed):
    assert [check for check, _ in verdict.judge_reads([Receipt(0, read_from=role)])] == ["reads"] * failed


def test_run_in_which_no_stream_finished_fails():
    assert list(verdict.judge_exports([Receipt(1, export=Export(1))])) == [("streams", "no stream finished")]


@pytest.mark.parametrize(
    ("change", "check"),
    [
        ({"loans": MAX_SIZE - 1}, "slots"),
        ({"threads": 5}, "threads"),
        ({"descriptors": 19}, "descriptors"),
        ({"blocks": 180_000}, "memory"),
        ({"resident": 60 << 20}, "memory"),
    ],
)
def test_leak_is_named(change, check):
    census = Census(loans=MAX_SIZE, threads=3, descriptors=16, blocks=160_000, resident=35 << 20)
    before, after = (levels.Levels({1: each}, backends=12) for each in (census, replace(census, **change)))
    assert [name for name, _ in levels.excess(before, after)] == [check]
