"""The drills run, and tell a pool that holds from one that doesn't."""

import math
import subprocess
import sys
import threading

import pytest
from docutils import nodes
from docutils.core import publish_doctree

from benchmarks import results
from benchmarks.drills.catalog import DRILLS
from benchmarks.drills.kit import Verdict
from benchmarks.drills.overload import judge_flood
from benchmarks.drills.report import cell
from tests.testbed.arrivals import Call, offering

from .helpers import PATIENCE, ROOT, until

pytestmark = pytest.mark.slow


def drills(*args):
    command = [sys.executable, "-m", "benchmarks.drills", *args]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=150)


def rows(text):
    """Each drill's cells, by its name."""
    table = [
        [" ".join(entry.astext().split()) for entry in row]
        for row in publish_doctree(text, settings_overrides={"halt_level": 2}).findall(nodes.row)
    ]
    return {row[0].partition(":")[0]: row[2:] for row in table}


def test_table_shows_who_holds():
    done = drills("--only", "session-state", "--only", "fork-locked", "--only", "commit-fails")
    assert done.returncode == 0, done.stdout + done.stderr
    table = rows(done.stdout)
    leaked = "FAILED; SET, settings, lock, table, LISTEN, cursor, role"
    assert table["session-state"] == ["held", leaked, "held", leaked, "held"]
    assert table["fork-locked"] == ["held", "FAILED; child hung", "held", "FAILED; child hung", "held"]
    assert table["Rows held"] == ["3 of 3", "1 of 3", "3 of 3", "1 of 3", "3 of 3"]


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("streamed-export", "rows missing"),
        ("retrying-clients", "stored twice"),
        ("late-cancel", "hit the next borrower"),
        ("lost-lock", "went on"),
    ],
)
def test_fault_catches_only_the_peers_on_their_defaults(name, fault):
    done = drills("--only", name)
    assert done.returncode == 0, done.stdout + done.stderr
    table = rows(done.stdout)
    assert [fault in text for text in table[name]] == [False, True, False, True, False]
    assert table["Rows held"] == ["1 of 1", "0 of 1", "1 of 1", "0 of 1", "1 of 1"]


@pytest.mark.parametrize(
    ("theirs", "ours", "shown"),
    [
        ([Verdict(True, 0.1)], [Verdict(True, 0.5)], "**BETTER** held: 0.10 s"),
        ([Verdict(True)], [Verdict(False)], "**BETTER** held"),
        ([Verdict(True, 0.49)], [Verdict(True, 0.5)], "held: 0.49 s"),
        ([Verdict(False, math.inf)], [Verdict(True, 0.5)], "FAILED: never"),
        (
            [Verdict(True, 1), Verdict(False, 3)],
            [Verdict(True, 1)] * 2,
            "FAILED 1 of 2: 2.00 s (1.00 to 3.00)",
        ),
        ([Verdict(None)], [Verdict(True)], "drill broke"),
    ],
)
def test_cell_says_what_held_and_marks_a_better_peer(theirs, ours, shown):
    assert cell(theirs, ours, "s").plain == shown


@pytest.mark.parametrize(("option", "value"), [("--only", "frok"), ("--rounds", "0")])
def test_bad_argument_is_named(option, value):
    done = drills(option, value)
    assert done.returncode == 2
    assert option in done.stderr.splitlines()[-1]


def test_every_drill_has_a_recorded_result():
    recorded = {name: row["pool"] for name, row in results.load("drills").figures.items()}
    assert recorded == {drill.name: drill.pool for drill in DRILLS}


def calls(count, seconds, error=None):
    """Return calls that each took `seconds`, and ended in the timed stretch of a flood."""
    return [Call(due=9 - seconds, ended=9, error=error)] * count


@pytest.mark.parametrize(
    ("answers", "held"),
    [
        (calls(90, 0.15) + calls(400, 0.1, TimeoutError()), True),
        (calls(89, 0.15), False),
        (calls(98, 0.15) + calls(2, 0.5) + calls(400, 0.1, TimeoutError()), False),
        (calls(100, 0.15) + calls(400, 5, TimeoutError()), False),
        (calls(100, 0.15) + [Call(due=3)] * 2, False),
    ],
    ids=["quick", "too few served", "slow answers", "slow refusals", "left waiting"],
)
def test_flood_holds_only_if_enough_is_served_and_nobody_waits_long(answers, held):
    assert judge_flood(answers, capacity=100).held is held


def test_arrivals_do_not_wait_for_earlier_requests():
    everyone = threading.Barrier(3, timeout=PATIENCE)
    with offering(everyone.wait, [0, 0.01, 0.02, 3600]) as offered:
        until(lambda: all(call.served for call in offered[:3]))
    assert offered[3].ended == math.inf
