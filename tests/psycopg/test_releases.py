"""A psycopg that has changed what the pool relies on is refused, and one that is only newer warns."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from ..helpers import ROOT


@pytest.fixture
def release(tmp_path):
    """Makes a copy of psycopg with a pattern replaced throughout, and runs a program on it."""

    def run(pattern, replacement, program="import syncpool", *args):
        copy = shutil.copytree(Path(psycopg.__file__).parent, tmp_path / "psycopg")
        changed = 0
        for path in copy.rglob("*.py"):
            text, count = re.subn(pattern, replacement, path.read_text(encoding="utf-8"))
            if count:
                path.write_text(text, encoding="utf-8")
            changed += count
            if path.stem == pattern:
                path.rename(path.with_stem(replacement))
        assert changed
        return subprocess.run(
            [sys.executable, "-c", f"import psycopg\n{program}", *args],
            env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])},
            capture_output=True,
            text=True,
            timeout=60,
        )

    return run


@pytest.mark.parametrize(
    ("pattern", "replacement", "named"),
    [
        (r"\b_exec_command\b", "_run_command", "Connection._exec_command is missing"),
        (r"\b_maybe_prepare_gen\b", "_run_gen", "Cursor._maybe_prepare_gen is missing"),
        (r"\b_num_transactions\b", "_depth", "Connection._num_transactions is missing"),
        (r"\bmaybe_add_to_cache\b", "add", "PrepareManager.maybe_add_to_cache is missing"),
        (r"\bforce_extended\b", "extended", "Cursor._execute_send no longer takes (self, query, force_"),
        (r"self\._conn\._exec_command\(", "self._conn._run(", "Transaction no longer uses _exec_command"),
        ("_preparing", "_statements", "psycopg._preparing.Prepare is missing"),
    ],
)
def test_psycopg_that_has_changed_a_private_name_is_refused(release, pattern, replacement, named):
    error = release(pattern, replacement).stderr.splitlines()[-1]
    assert error.startswith(f"ImportError: syncpool can't work safely with psycopg {psycopg.__version__}")
    assert named in error
    assert re.search(r"pip install 'psycopg>=3\.2\.4,<=3\.\d+\.\d+'", error)


@pytest.mark.parametrize("version", ["3.4.0.dev1", "3.10.0", "4.0"])
def test_newer_psycopg_that_passes_runs_with_one_warning(release, server, version):
    program = (
        "import sys, warnings; warnings.simplefilter('always'); import syncpool\n"
        "for _ in range(2):\n"
        "    with syncpool.ConnectionPool(sys.argv[1]) as pool: print(pool.query('select 1'))"
    )
    line = "from .version import __version__ as __version__"
    done = release(
        r"from \.version import __version__.*",
        f"{line}; __version__ = {version!r}",
        program,
        server.conninfo(),
    )
    assert done.stdout == "[(1,)]\n" * 2
    assert done.stderr.count("Warning: ") == 1
    assert f"RuntimeWarning: syncpool has not been tested with psycopg {version}," in done.stderr
