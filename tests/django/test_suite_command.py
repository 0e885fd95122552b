"""The command that runs Django's suite reads unittest's output rightly."""

import subprocess
import sys

import pytest

from tests.testbed.django_suite import EXCUSED, parse

from ..helpers import ROOT

SAMPLE = """
import unittest

class Mixed(unittest.TestCase):
    def test_passes(self): pass
    def test_fails(self): self.fail()
    def test_raises_twice(self):
        for n in range(2):
            with self.subTest(n=n):
                1 / 0

class Broken(Mixed):
    @classmethod
    def setUpClass(cls): 1 / 0
"""


def test_each_failure_gets_a_label_that_runs_it_again(tmp_path):
    (tmp_path / "sample.py").write_text(SAMPLE)
    done = subprocess.run([sys.executable, "-m", "unittest", "sample"], cwd=tmp_path, capture_output=True)
    outcome = parse(done.stderr.decode())
    assert outcome.summary == "Ran 3 tests: FAILED (failures=1, errors=3)"
    assert set(outcome.failures) == {
        "sample.Broken",
        "sample.Mixed.test_fails",
        "sample.Mixed.test_raises_twice",
    }


@pytest.mark.parametrize("output", ["ImportError", "Ran 0 tests in 0.0s\n\nOK"])
def test_a_run_of_nothing_is_no_pass(output):
    with pytest.raises(SystemExit, match="did not run"):
        parse(output)


def test_the_manual_lists_each_excused_test():
    manual = (ROOT / "docs/development.rst").read_text()
    assert [label for label in EXCUSED if f"``{label.rpartition('.')[2]}``" not in manual] == []
