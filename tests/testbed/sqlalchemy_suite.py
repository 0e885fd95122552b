"""Runs SQLAlchemy's own tests on postgresql+syncpool, and on postgresql+psycopg to compare.

    python -m tests.testbed.sqlalchemy_suite [VERSION] [--suites PATH ...]

It fails if a test passes only on psycopg's dialect, and is not listed here. SQLAlchemy's files stay in a
temporary folder.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import psycopg

from .programs import say
from .provision import new_server
from .server import Server

ROOT = Path(__file__).parents[2]
OURS, STOCK = "syncpool", "psycopg"
SUITES = (
    *(f"engine/test_{name}.py" for name in ("pool", "transaction", "reconnect", "execute", "logging")),
    *(f"orm/test_{name}.py" for name in ("session", "transaction", "bind", "scoping")),
    "dialect/postgresql/test_dialect.py",
)
#: The tests that pass only on psycopg's dialect, by what they do. docs/development.rst says so too.
DIFFERENCES = {
    "use a psycopg connection after its return": [
        f"dialect.postgresql.test_dialect.MiscBackendTest.test_{flag}_flag_{place}"
        for flag in ("deferrable", "readonly")
        for place in ("connection", "engine")
    ],
    "put a mock in place of the psycopg connection": [
        "engine.test_execute.DialectEventTest.test_connect_do_connect",
        "engine.test_execute.DialectEventTest.test_connect_do_connect_no_cargs_cparams_leak_nullpool",
        "engine.test_execute.DialectEventTest.test_connect_replace_params",
    ],
    "expect an error from a failed ping, where the pool replaces the connection": [
        "engine.test_reconnect.RealPrePingEventHandlerTest.test_control",
        "engine.test_reconnect.RealPrePingEventHandlerTest.test_event_handler_can_downgrade_disconnect",
        "engine.test_reconnect.RealPrePingEventHandlerTest.test_event_handler_didnt_upgrade_disconnect",
    ],
    "exceed the pool's size after a dispose": ["engine.test_execute.EngineEventsTest.test_close_parameter"],
    "expect the logger to be named after the pool's class, and not after QueuePool": [
        "engine.test_logging.LoggingNameTest.test_named_logger_echoflags_execute",
        "engine.test_logging.LoggingNameTest.test_unnamed_logger_echoflags_execute",
    ],
    "give the engine a pool class of their own": ["engine.test_pool.QueuePoolTest.test_recycle_pool_no_race"],
    "read a private counter of QueuePool": [
        "engine.test_reconnect.PrePingRealTest.test_pre_ping_db_stays_shutdown"
    ],
}
EXCUSED = {label: reason for reason, labels in DIFFERENCES.items() for label in labels}
# SQLAlchemy looks for a dialect's test set-up in that dialect's package.
_SET_UP = """
import syncpool.sqlalchemy.dialect as ours
ours.Dialect.load_provisioning = ours.PGDialect_psycopg.load_provisioning
"""


class Result(NamedTuple):
    #: "passed", "skipped" or "failed".
    verdict: str
    report: str = ""


def parse(junit: str) -> dict[str, Result]:
    """Return each test's result, by a label that is the same on every driver and server."""
    results: dict[str, Result] = {}
    for case in ElementTree.fromstring(junit).iter("testcase"):
        place = re.sub(r"^test\.|_postgresql\+.*", "", case.attrib["classname"])
        label = f"{place}.{case.attrib['name']}"
        if problems := [each.text or "" for each in case if each.tag in ("failure", "error")]:
            results[label] = Result("failed", "\n".join(problems))
        else:  # a failed teardown is a second case with the same name
            results.setdefault(label, Result("passed" if case.find("skipped") is None else "skipped"))
    if Result("passed") not in results.values():
        raise SystemExit(f"{junit[-5000:]}\nSQLAlchemy's tests did not run")
    return results


def differences(ours: dict[str, Result], stock: dict[str, Result]) -> dict[str, Result]:
    """Return our result for each test that passes only on psycopg's dialect."""
    found = {label: ours.get(label, Result("not run")) for label in stock if stock[label].verdict == "passed"}
    return {label: result for label, result in sorted(found.items()) if result.verdict != "passed"}


def fetch(version: str | None, folder: Path) -> Path:
    """Unpack SQLAlchemy's source distribution, and return its top folder."""
    wanted = f"SQLAlchemy=={version}{'.*' if version.count('.') < 2 else ''}" if version else "SQLAlchemy"
    say(f"fetching {wanted}")
    download = ["download", "--no-deps", "--no-binary", "SQLAlchemy", "--dest", str(folder), wanted]
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *download]).returncode:
        raise SystemExit(f"pip could not fetch {wanted}. Does it support this version of Python?")
    [archive] = folder.glob("*.tar.gz")
    subprocess.run(["tar", "-xzf", archive, "-C", folder], check=True)
    source = folder / archive.name.removesuffix(".tar.gz")
    with (source / "test/conftest.py").open("a") as conftest:
        conftest.write(_SET_UP)
    return source


def run(source: Path, server: Server, driver: str, suites: Sequence[str]) -> dict[str, Result]:
    server.sql("drop database if exists test with (force)")
    server.sql("create database test encoding 'utf8' template template0")
    with psycopg.connect(server.conninfo(dbname="test")) as conn:
        conn.execute("create schema test_schema; create schema test_schema_2")
    url = f"postgresql+{driver}://postgres:{server.password}@{server.host}:{server.port}/test"
    junit = source / f"{driver}.xml"
    options = [f"--dburi={url}", f"--junit-xml={junit}", "--timeout=60", "--maxfail=0"]
    say(f"running on postgresql+{driver}")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "pytest_timeout", *options, *(f"test/{s}" for s in suites)],
        cwd=source,
        env={**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode not in (0, 1) or not junit.exists():
        raise SystemExit(f"{done.stdout[-5000:]}\nSQLAlchemy's tests did not run to their end")
    return parse(junit.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.testbed.sqlalchemy_suite", description=__doc__)
    parser.add_argument("version", nargs="?", help="such as 2.1; by default the newest that this Python runs")
    parser.add_argument("--suites", nargs="+", metavar="PATH", default=SUITES, help="files under its test/")
    arguments = parser.parse_args()
    if arguments.version and not re.fullmatch(r"\d+(\.\d+){0,2}", arguments.version):
        parser.error(f"the version must be like 2.1 or 2.1.1, not {arguments.version!r}")
    with tempfile.TemporaryDirectory(prefix="sqlalchemy-suite-") as folder, new_server() as server:
        source = fetch(arguments.version, Path(folder))
        results = {driver: run(source, server, driver, arguments.suites) for driver in (OURS, STOCK)}
    found = differences(results[OURS], results[STOCK])
    reasons = {label: EXCUSED.get(label.partition("[")[0]) for label in found}
    regressions = [label for label in found if reasons[label] is None]
    for label in regressions:
        print(f"{label}\n{found[label].report}\n")
    for driver, each in results.items():
        counts = sorted(Counter(result.verdict for result in each.values()).items())
        print(f"{source.name} on {driver}:", ", ".join(f"{count} {verdict}" for verdict, count in counts))
    for label, result in found.items():
        print(f"  {label} {result.verdict}: {reasons[label] or 'REGRESSION'}")
    print(f"{len(regressions)} regressions")
    return 1 if regressions else 0


if __name__ == "__main__":
    sys.exit(main())
