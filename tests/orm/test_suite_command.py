"""The command that runs SQLAlchemy's suite reads pytest's results rightly."""

import subprocess
import sys

import pytest

from tests.testbed.sqlalchemy_suite import DIFFERENCES, Result, differences, parse

from ..helpers import ROOT

SAMPLE = """
import pytest

@pytest.fixture
def broken():
    yield
    1 / 0

def test_passes(): pass
def test_fails(): 1 / 0
def test_skips(): pytest.skip()
def test_cannot_clean_up(broken): pass
"""


def test_a_test_that_fails_or_is_left_out_only_on_our_dialect_is_a_difference(tmp_path):
    (tmp_path / "sample.py").write_text(SAMPLE)
    command = [sys.executable, "-m", "pytest", "-p", "no:ddtrace", "--junit-xml=out.xml", "sample.py"]
    subprocess.run(command, cwd=tmp_path, capture_output=True)
    ours = parse((tmp_path / "out.xml").read_text())
    assert differences(ours, ours) == {}
    found = differences(ours, dict.fromkeys([*ours, "sample.test_absent"], Result("passed")))
    assert {label: result.verdict for label, result in found.items()} == {
        "sample.test_absent": "not run",
        "sample.test_cannot_clean_up": "failed",
        "sample.test_fails": "failed",
        "sample.test_skips": "skipped",
    }


def test_a_run_of_nothing_is_no_pass():
    with pytest.raises(SystemExit, match="did not run"):
        parse("<testsuites/>")


def test_the_manual_gives_each_reason():
    manual = (ROOT / "docs/development.rst").read_text()
    assert [reason for reason in DIFFERENCES if reason not in manual] == []
