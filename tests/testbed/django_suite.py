"""Runs Django's own tests with the pool, and those that fail there without it.

    python -m tests.testbed.django_suite [VERSION] [--engine] [--postgis] [--suites NAME ...]

The pool comes from INSTALLED_APPS, or with --engine from our ENGINE.
It fails if a test passes only without the pool. Django's files stay in a temporary folder.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .programs import say
from .provision import new_server
from .server import Server

ROOT = Path(__file__).parents[2]
OURS, STOCK = "syncpool.django", "django.db.backends.postgresql"
OURS_POSTGIS, STOCK_POSTGIS = "syncpool.django.postgis", "django.contrib.gis.db.backends.postgis"
SUITES = (
    "backends",
    "transactions",
    "transaction_hooks",
    "migrations",
    "postgres_tests",
    "select_for_update",
    "queries",
    "timezones",
)
#: Tests of the stock pool's internals. docs/development.rst lists them too.
EXCUSED = {
    "backends.postgresql.tests.Tests.test_connect_pool": "expects psycopg_pool's PoolTimeout class",
    "backends.postgresql.tests.Tests.test_pooling_health_checks": "reads psycopg_pool's private _check",
    "backends.postgresql.tests.Tests.test_pool_check_can_be_overridden": "reads the same _check",
    "backends.postgresql.tests.Tests.test_pooling_not_support_persistent_connections": (
        "expects CONN_MAX_AGE to be refused"
    ),
}


@dataclass
class Outcome:
    #: Such as "Ran 10 tests: FAILED (errors=1, skipped=2)".
    summary: str
    #: The report of each test that failed, by its label.
    failures: dict[str, str]


def parse(output: str) -> Outcome:
    ending = re.findall(r"^(Ran [1-9]\d* tests?) in .*\n\n((?:OK|FAILED).*)", output, re.MULTILINE)
    if not ending:
        raise SystemExit(f"{output[-5000:]}\nDjango's tests did not run to their end")
    failures = {}
    for report in output.split("=" * 70 + "\n")[1:]:
        for name, place in re.findall(r"^(?:FAIL|ERROR|UNEXPECTED SUCCESS): (\S+) \((\S+)\)", report, re.M):
            # Python 3.10 leaves the method out of the brackets. A failed fixture stands for its whole class.
            whole = place.endswith(f".{name}") or name.startswith(("setUp", "tearDown"))
            failures[place if whole else f"{place}.{name}"] = report
    if ending[-1][1].startswith("FAILED") and not failures:
        raise SystemExit(f"{output[-5000:]}\nDjango's tests failed, and did not say which")
    return Outcome(": ".join(ending[-1]), failures)


def fetch(version: str | None, folder: Path) -> Path:
    """Unpack Django's source distribution, with what it needs beside it. Gives its top folder."""
    requirement = f"Django=={version}{'.*' if version.count('.') < 2 else ''}" if version else "Django"
    say(f"fetching {requirement}")
    for arguments in (
        ["download", "--no-deps", "--no-binary", "Django", "--dest", str(folder), requirement],
        ["install", "--target", str(folder / "needs"), "asgiref", "sqlparse"],
    ):
        if subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments]).returncode:
            raise SystemExit(f"pip could not fetch {requirement}. Does it support this version of Python?")
    [archive] = folder.glob("*.tar.gz")
    subprocess.run(["tar", "-xzf", archive, "-C", folder], check=True)
    return folder / archive.name.removesuffix(".tar.gz")


def run(source: Path, server: Server, engine: str, labels: Sequence[str], has_app: bool = False) -> Outcome:
    folder = source.parent
    login = {"USER": "postgres", "PASSWORD": server.password, "HOST": server.host, "PORT": server.port}
    settings = {
        "DATABASES": {alias: {"ENGINE": engine, "NAME": alias, **login} for alias in ("default", "other")},
        "SECRET_KEY": "test",
        "PASSWORD_HASHERS": ["django.contrib.auth.hashers.MD5PasswordHasher"],
        "USE_TZ": False,
    }
    if source.name.lower().startswith("django-5."):
        settings["DEFAULT_AUTO_FIELD"] = "django.db.models.AutoField"
    module = f"settings_{engine.replace('.', '_')}_{has_app}"
    lines = [f"{name} = {value!r}" for name, value in settings.items()]
    if has_app:  # runtests.py replaces INSTALLED_APPS with this list
        lines += ["import __main__", f"__main__.ALWAYS_INSTALLED_APPS.append({OURS!r})"]
    (folder / f"{module}.py").write_text("\n".join(lines))
    path = os.pathsep.join(map(str, [source, folder, folder / "needs", ROOT]))
    say(f"running on {engine}{' with the app' * has_app}: {' '.join(labels)}")
    done = subprocess.run(
        [sys.executable, "runtests.py", "--noinput", "--parallel=1", f"--settings={module}", *labels],
        cwd=source / "tests",
        env={**os.environ, "PYTHONPATH": path, "NO_COLOR": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    outcome = parse(done.stdout)
    if done.returncode and "Traceback" in done.stdout.rpartition("\nRan ")[2]:
        raise SystemExit(f"{done.stdout[-5000:]}\nDjango's tests ran, and then their cleanup failed")
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.testbed.django_suite", description=__doc__)
    parser.add_argument("version", nargs="?", help="such as 5.2; by default the newest that this Python runs")
    parser.add_argument(
        "--postgis", action="store_true", help="run GeoDjango's tests, on the PostGIS engines"
    )
    parser.add_argument("--engine", action="store_true", help="name our ENGINE, and install no app")
    parser.add_argument("--suites", nargs="+", metavar="NAME")
    arguments = parser.parse_args()
    engine, stock_engine = (OURS_POSTGIS, STOCK_POSTGIS) if arguments.postgis else (OURS, STOCK)
    engine = engine if arguments.engine else stock_engine
    suites = arguments.suites or (["gis_tests"] if arguments.postgis else SUITES)
    if arguments.version and not re.fullmatch(r"\d+(\.\d+){0,2}", arguments.version):
        parser.error(f"the version must be like 5.2 or 5.2.1, not {arguments.version!r}")
    with tempfile.TemporaryDirectory(prefix="django-suite-") as folder, new_server() as server:
        source = fetch(arguments.version, Path(folder))
        ours = run(source, server, engine, suites, has_app=not arguments.engine)
        stock = run(source, server, stock_engine, sorted(ours.failures)).failures if ours.failures else {}
    regressions = sorted(ours.failures.keys() - stock.keys() - EXCUSED.keys())
    for label in regressions:
        print(ours.failures[label])
    print(f"{source.name} on {engine}, pooled. {ours.summary}")
    for label in sorted(ours.failures):
        verdict = "fails without the pool too" if label in stock else EXCUSED.get(label, "REGRESSION")
        print(f"  {label}: {verdict}")
    print(f"{len(regressions)} regressions")
    return 1 if regressions else 0


if __name__ == "__main__":
    sys.exit(main())
