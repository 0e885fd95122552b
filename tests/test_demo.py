"""The demo and the make target that starts it, run as a user would run them."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest
from psycopg import sql

from examples.demo import ledger
from examples.demo.workload import Outcome, Request
from tests.testbed import Relay

ROOT = Path(__file__).parent.parent
DEMO = [sys.executable, "-m", "examples.demo"]
PASSWORD = "hunter2 $HOME $(id) & ? 'a' \"b\" `c` \\ # % ; $("
DEADLINE = 120


def environment(**extra):
    """Without what an enclosing make was given."""
    dropped = (
        "MAKE",
        "MFLAGS",
        "SYNCPOOL_DEMO_URL",
        "PYTHON",
        "VENV",
        "PSYCOPG",
        "ARGS",
        "JOBS",
        "FORCE_COLOR",
    )
    return {name: value for name, value in os.environ.items() if name not in dropped} | {
        "MAKEFLAGS": "",
        "COLUMNS": "100",
        **extra,
    }


def run(command, cwd=ROOT, **env):
    return subprocess.run(
        command, cwd=cwd, env=environment(**env), capture_output=True, text=True, timeout=DEADLINE
    )


@contextmanager
def running_demo():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell starts background jobs with Ctrl-C ignored, and a child inherits that, though not a handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(DEMO, cwd=ROOT, env=environment(), start_new_session=True, **pipes) as demo:
        try:
            yield demo
        finally:
            demo.kill()


def read_until(demo, words):
    lines = []
    for line in demo.stdout:
        lines.append(line)
        if words in line:
            return "".join(lines)
    pytest.fail(f"the demo ended without {words!r}:\n{''.join(lines)}{demo.stderr.read()}")


def server_home(demo):
    """The directory of the demo's server, which its clean-up process has as an argument."""
    arguments = {word for child in psutil.Process(demo.pid).children() for word in child.cmdline()}
    homes = [Path(word) for word in arguments if re.fullmatch(r"/tmp/syncpool-\w+", word)]
    if not homes:
        pytest.skip("the demo's server is not a local one")
    return homes[0]


def assert_one_clear_line(done, words):
    assert done.returncode == 1
    assert done.stdout == ""
    [line] = done.stderr.splitlines()
    assert line.startswith("demo: ")
    assert words in line
    assert "hunter2" not in line


@pytest.mark.slow
def test_the_demo_rides_out_a_restart_an_overload_and_a_failover_and_accounts_for_every_write():
    done = run(DEMO)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    seconds = len(re.findall(r"^ *\d+ s ", done.stdout, re.MULTILINE))
    assert seconds >= 8 + 6 + 8
    assert len(done.stdout.splitlines()) - seconds < 50, done.stdout
    for pattern in (
        "the server stops",
        "the server starts",
        r"closed: .*\d lost",
        r"Writes +[1-9]\d* acknowledged; 0 missing, 0 duplicated, 0 unexpected",
        "PASS: service must resume",
        "PASS: with queue_target",
        "failed over",
        r"[1-9]\d* before, \d+ during, [1-9]\d* after",
        "PASS: writes must follow",
    ):
        assert re.search(pattern, done.stdout), done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "moment", [" 1 s ", " 4 s ", " | "], ids=["while serving", "while the server is down", "under overload"]
)
def test_ctrl_c_stops_the_demo_and_its_server(moment):
    with running_demo() as demo:
        read_until(demo, moment)
        home = server_home(demo)
        os.killpg(demo.pid, signal.SIGINT)
        _, errors = demo.communicate(timeout=DEADLINE)
    assert (demo.returncode, errors) == (130, "demo: interrupted\n")
    assert not home.exists()


@pytest.mark.parametrize(
    ("rows", "finding"),
    [([], "missing"), ([1, 1], "duplicated"), ([1, 3, 3], "duplicated"), ([1, 2], "unexpected")],
)
def test_the_audit_notices_a_table_that_belies_the_clients(rows, finding):
    requests = [Request(1, Outcome.OK, 0), Request(2, Outcome.FAILED, 0), Request(3, Outcome.UNKNOWN, 0)]
    audit = ledger.audit(requests, rows)
    assert getattr(audit, finding) == 1
    assert not audit.passed


def test_the_audit_counts_unknown_outcomes_and_allows_either_result():
    requests = [Request(1, Outcome.OK, 0), Request(2, Outcome.UNKNOWN, 0), Request(3, Outcome.UNKNOWN, 0)]
    audit = ledger.audit(requests, [1, 3])
    assert (audit.unknown, audit.unknown_committed, audit.passed) == (2, 1, True)


@pytest.fixture
def superuser(server):
    """A role that could change anything, with an awkward password."""
    server.sql(sql.SQL("create role demo_user superuser login password {}").format(PASSWORD))
    yield "demo_user"
    deadline = time.monotonic() + DEADLINE
    while server.sql("select from pg_stat_activity where usename = 'demo_user' limit 1"):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    server.sql("drop role demo_user")


def url(user, password, port, database="postgres"):
    login = f"{user}:{quote(password, safe='')}"
    return f"postgresql://{login}@127.0.0.1:{port}/{database}?sslmode=disable&gssencmode=disable"


@pytest.mark.slow
def test_on_the_users_server_the_demo_changes_nothing_and_restarts_nothing(server, superuser):
    started = "select pg_postmaster_start_time()"
    # Every write takes a transaction id, even the making of a temporary table.
    next_transaction = "select pg_snapshot_xmax(pg_current_snapshot())::text"
    server.sql("alter system set autovacuum = off")  # its ANALYZE takes one too
    server.sql("select pg_reload_conf()")
    try:
        server.sql("analyze")
        before = server.sql(started), server.sql(next_transaction)
        with Relay((server.host, server.port)) as relay:
            relay.recording = True
            done = run(DEMO, SYNCPOOL_DEMO_URL=url(superuser, PASSWORD, relay.port))
        after = server.sql(started), server.sql(next_transaction)
    finally:
        server.sql("alter system reset autovacuum")
        server.sql("select pg_reload_conf()")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert after == before
    assert relay.sent.count(b"BEGIN READ ONLY") == relay.sent.count(b"BEGIN") > 0
    assert re.search(r"closed: \d drained", done.stdout)
    assert "PASS" in done.stdout
    assert "hunter2" not in done.stdout


def test_a_wrong_password_gets_one_clear_line(server):
    done = run([*DEMO, url("postgres", PASSWORD, server.port)])
    assert_one_clear_line(done, "password authentication failed")


def test_a_missing_database_gets_one_clear_line(server, superuser):
    done = run([*DEMO, url(superuser, PASSWORD, server.port, "nowhere")])
    assert_one_clear_line(done, '"nowhere" does not exist')


@pytest.fixture
def dead_port():
    """Bound, so that nobody else has it, and not listening."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.long
def test_an_unreachable_server_gets_one_clear_line(dead_port):
    assert_one_clear_line(run([*DEMO, url("app", PASSWORD, dead_port)]), "can't be reached")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["hunter2"], "neither a postgresql:// URL nor"),
        (["mysql://app:hunter2@{address}/shop"], "must start with exactly 'postgresql://'"),
        (["postgresql+psycopg://app:hunter2@{address}/shop"], "SQLAlchemy"),
        (["postgresql://app:hunter2%zz@{address}/shop"], "percent-encode"),
        (["postgresql://app:hunter2@{address}/shop?sslmod=disable"], "sslmod"),
        (["postgresql://app:a", "hunter2@{address}/shop"], "put it in quotes"),
    ],
)
def test_a_bad_url_gets_one_clear_line(dead_port, arguments, words):
    arguments = [argument.format(address=f"127.0.0.1:{dead_port}") for argument in arguments]
    assert_one_clear_line(run([*DEMO, *arguments]), words)


@pytest.fixture
def project(tmp_path):
    """The Makefile, with a stand-in for Python that records its arguments and the URL."""
    for name in ("Makefile", "setup.cfg"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/pip").touch()
    python = tmp_path / ".venv/bin/python"
    python.write_text('#!/bin/sh\necho "$*" >> calls\nprintf %s "$SYNCPOOL_DEMO_URL" > url\n')
    python.chmod(0o755)
    return tmp_path


@pytest.mark.parametrize("given", [f"postgresql://app:{PASSWORD}@db/shop?a=$b&c=$$", f"password={PASSWORD}"])
def test_make_hands_the_url_over_intact_and_never_shows_it(project, given):
    done = run(["make", "demo", f"URL={given}"], project)
    assert done.returncode == 0, done.stderr
    assert (project / "url").read_text() == given
    assert "hunter2" not in done.stdout + done.stderr + (project / "calls").read_text()


def test_make_ignores_a_url_that_is_merely_in_the_environment(project):
    assert run(["make", "demo"], project, URL="meant for another program").returncode == 0
    assert (project / "url").read_text() == ""


def test_make_installs_again_only_for_a_new_setup_cfg_or_another_psycopg(project):
    def installs(*arguments):
        (project / "calls").unlink(missing_ok=True)
        assert run(["make", "test", *arguments], project).returncode == 0
        return re.findall(r"pip install .* (psycopg\S+)", (project / "calls").read_text())

    assert installs() == ["psycopg[binary]"]
    assert installs() == []
    assert installs("PSYCOPG=3.2.4") == ["psycopg[binary]==3.2.4"]
    assert installs() == ["psycopg[binary]"]
    for stamp in project.glob(".venv/installed-*"):
        os.utime(stamp, (1e9, 1e9))
    assert installs() == ["psycopg[binary]"]


def test_make_names_the_remedy_when_python_cannot_make_a_virtual_environment(project):
    (project / "ensurepip.py").write_text("raise ImportError")
    done = run(["make", "demo", f"PYTHON={sys.executable}", "VENV=fresh"], project)
    assert done.returncode != 0
    [line] = [line for line in done.stderr.splitlines() if not re.match(r"make\S*: ", line)]
    assert "apt-get install python3-venv" in line
    assert not (project / "fresh").exists()
