import json
import signal
import subprocess
import sys
from contextlib import ExitStack
from time import perf_counter

import psycopg
import pytest

from syncpool.cli import curve
from syncpool.cli.knee import Sweep, conclude, levels
from syncpool.cli.link import Link
from syncpool.cli.load import Point, measure
from tests.testbed import PgBouncer

from ..helpers import ROOT, backends, ids, in_thread, sleeping, terminate, until

BRIEFLY = ("--seconds", 1, "--max-connections", 1)


@pytest.fixture
def sql(tmp_path):
    def save(content):
        path = tmp_path / "load.sql"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return f"--file={path}"

    return save


def report_of(*rates, busy=0.1):
    points = [Point(size, rate, 1, size, 1000, busy) for size, rate in zip(levels(64), rates, strict=False)]
    return conclude(Sweep(points))


def test_the_steps_end_at_the_ceiling():
    assert (levels(1), levels(8), levels(13)) == ([1], [1, 2, 3, 4, 6, 8], [1, 2, 3, 4, 6, 8, 12, 13])


def test_the_knee_is_the_smallest_size_near_the_peak():
    report = report_of(100, 200, 269, 271, 300, 280)
    assert (report["knee"], report["peak"], report["notes"]) == (4, 6, [])


def test_it_says_when_the_curve_is_not_the_servers():
    assert report_of(100, 200, 300)["still_rising"]
    report = report_of(100, 200, 200, busy=0.95)
    assert report["client_limited"] and "The client was the limit" in report["notes"][0]


def test_the_curve_is_drawn(capsys):
    curve.present(report_of(100, 200, 269, 271, 300, 280))
    out = capsys.readouterr().out
    assert sum("\u2800" < char <= "\u28ff" for char in out) > 100
    assert out.count(" 1           2           3           4           6           8") == 2
    assert "The knee is at 4 connections" in out


def test_the_built_in_query_runs_with_progress(cli):
    done = cli("knee", "--seconds", 2, "--max-connections", 3)
    assert done.code == 0 and "The knee is at" in done.out and "p99" in done.out
    assert "Step 2 of 3: 2 connections" in done.err.splitlines()


def test_the_figures_agree_with_what_the_server_did(cli, server, sql):
    """Runs take turns at one lock, so no number of connections can do more than 50 a second."""
    server.sql("drop table if exists runs; create table runs (pid int)")
    script = "select pg_advisory_xact_lock(1), pg_sleep(0.02); insert into runs select pg_backend_pid()"
    report = cli("knee", sql(script), "--allow-writes", "--seconds", 2, "--max-connections", 3, "--json").json
    points = report["points"]
    assert [point["connections"] for point in points] == [1, 2, 3]
    assert all(each["per_second"] < 60 and each["p99_ms"] >= each["p50_ms"] >= 20 for each in points)
    # The rehearsal, and the first run of each later connection, are not measured.
    measured = sum(point["runs"] for point in points)
    assert server.sql("select count(*), count(distinct pid) from runs") == [(measured + 3, 3)]


def test_connections_that_take_turns_do_not_seem_to_do_more(server):
    """The first in line ends early and the last late, so their own rates add up to far too much."""
    with ExitStack() as stack:
        links = [stack.enter_context(Link(server.conninfo())) for _ in range(8)]
        point = measure(links, b"select pg_advisory_xact_lock(1), pg_sleep(0.05)", 0.1, perf_counter() + 30)
    assert 0 < point.per_second <= 20


def test_it_stays_under_the_servers_free_slots(cli, small_server):
    with psycopg.connect(small_server.conninfo()), psycopg.connect(small_server.conninfo()):
        until(lambda: len(backends(small_server)) == 2)
        report = cli("knee", small_server.conninfo(), "--seconds", 1, "--json").json
    assert report["points"][-1]["connections"] <= report["ceiling"] <= 6
    assert "free slots (max_connections 13" in report["notes"][0]


def test_it_stays_under_the_roles_limit(cli, server, app):
    server.sql("alter role app connection limit 1")
    assert "too few slots" in cli("knee", app).complaint
    until(lambda: not backends(server))
    server.sql("alter role app connection limit 4")
    assert cli("knee", app, "--seconds", 1, "--json").json["ceiling"] == 3


@pytest.mark.parametrize(
    "script",
    [
        "insert into t values (1)",
        "commit; insert into t values (1)",
        "begin; select 1; commit; insert into t values (1);",
        "begin read write; insert into t values (1); commit",
        "with added as (insert into t values (1) returning id) select * from added",
        "do $$ begin insert into t values (1); end $$",
    ],
)
def test_a_file_is_read_only_by_default(cli, server, table, sql, script):
    assert "--allow-writes" in cli("knee", sql(script)).complaint
    assert ids(server) == []


CHECKED = "-- it's a test; é\nselect 1 / (length('é;\n--') = 5)::int; /* and; */\nselect $$;$$; -- the end"


@pytest.mark.parametrize(
    "content",
    [
        CHECKED,
        CHECKED.replace("\n", "\r\n").encode("utf-8-sig"),
        CHECKED.replace("\n", "\r\n").encode("utf-16"),
        "select 'a%' like '%s', 7 % 2;;\n\n/* done */\n",
        "select 1 -- no semicolon\n",
        "BEGIN ISOLATION LEVEL REPEATABLE READ;\nselect case when true then 1 end;\nEND;\n",
        r"select 'C:\'; select E'it\'s;', 'it''s;' as " + '"a;b"; select 5 # 3; select $x$ $$; $x$ a$b$',
        "/* outer /* inner; */ it's; */ select /* ; */ 1 -- ;\n + 1",
    ],
    ids=range(8),
)
def test_a_file_works_as_editors_save_it(cli, sql, content):
    done = cli("knee", sql(content), *BRIEFLY)
    assert done.code == 0, done.err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no SQL"),
        ("-- nothing\n;\n/* here */", "holds no SQL"),
        ("select 1;\n\n-- next\nselect 1\nfrm t t;", "line 5: syntax error"),
        ("select * from missing", '"missing" does not exist'),
        ("\\set id random(1, 9)\nselect :id", r"\set is a command of psql or pgbench"),
        ("select 1;\n/* open", "line 2: this comment is never closed"),
        ("select 1;\nselect 'open; select 2", "line 2: unterminated quoted string"),
        ("begin; select 1", "leaves a transaction open"),
        ("copy (select 1) to stdout", "COPY"),
        ("select 1;\n-- é".encode("latin-1"), "line 2: this is not UTF-8"),
        ("select 1\0; select 2", "NUL"),
        ("do $$ begin raise '%[2J', chr(27); end $$", r"\x1b[2J"),
    ],
)
def test_a_bad_file_gets_one_line(cli, sql, content, cause):
    assert cause in cli("knee", sql(content)).complaint


def test_a_missing_file_gets_one_line(cli, tmp_path):
    assert "No such file" in cli("knee", "--file", tmp_path / "absent.sql").complaint


def test_a_query_that_outlasts_the_time_is_cancelled(cli, server, sql):
    assert "raise --seconds" in cli("knee", sql("select pg_sleep(600)"), *BRIEFLY).complaint
    until(lambda: not backends(server))


#: Quick on the first connection, and stuck once there is a second.
STALLS = "select pg_sleep(600) from pg_stat_activity where application_name = 'syncpool' having count(*) > 1"


@pytest.mark.long
def test_a_server_that_stalls_midway_does_not_hold_it_up(cli, server, sql):
    report = cli("knee", sql(STALLS), "--seconds", 1, "--max-connections", 2, "--json").json
    assert len(report["points"]) == 1 and any("Time ran out at 2" in note for note in report["notes"])
    until(lambda: not backends(server))


def test_a_lost_connection_gets_one_line(cli, server, sql):
    result = in_thread(cli, "knee", sql("select pg_sleep(600)"))
    terminate(server, *sleeping(server))
    assert result().complaint.startswith("syncpool: ")


def test_ctrl_c_keeps_the_finished_steps_and_leaves_no_query_running(server, sql):
    # A process that starts with SIGINT ignored passes that on, so the handler is put back.
    program = "import signal as s, syncpool.cli as c; s.signal(2, s.default_int_handler); exit(c.main())"
    command = [sys.executable, "-c", program, "knee", sql(STALLS), "--seconds=12", "--json"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        sleeping(server)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    report = json.loads(out)
    assert (process.returncode, report["interrupted"], len(report["points"])) == (130, True, 1)
    assert b"Traceback" not in err
    until(lambda: not backends(server))


def test_behind_a_pooler_it_leaves_nothing_on_the_session(cli, server, sql):
    with PgBouncer(server, default_pool_size=1) as bouncer:
        assert "A pooler is in the path" in cli("knee", bouncer.conninfo(), *BRIEFLY).prose
        assert "SET LOCAL" in cli("knee", bouncer.conninfo(), sql("set work_mem = '1GB'; select 1")).complaint
        with psycopg.connect(bouncer.conninfo()) as conn:
            assert conn.execute("show transaction_read_only").fetchone() == ("off",)
