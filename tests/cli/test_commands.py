import subprocess
import sys
from importlib.metadata import EntryPoint

import pytest

from syncpool.cli import link, main

from ..helpers import ROOT, run_python, stopped


@pytest.mark.long
def test_the_module_and_the_console_script_are_the_same_command():
    done = subprocess.run(
        [sys.executable, "-m", "syncpool", "size", "--cores", "8"], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "Use max_size=17.")
    target = (ROOT / "setup.cfg").read_text().partition("    syncpool = ")[2].split()[0]
    assert EntryPoint("syncpool", target, "console_scripts").load() is main


@pytest.mark.parametrize("library", ["click", "plotille", "rich"])
def test_without_the_extra_it_says_what_to_install(library):
    program = f"""
        import sys
        sys.modules[{library!r}], sys.stderr = None, sys.stdout
        from syncpool.cli import main
        print(main())
    """
    assert (
        run_python(program) == f"syncpool: the command needs {library}. Run: pip install 'syncpool[cli]'\n2\n"
    )


@pytest.mark.parametrize("command", ["size", "doctor", "knee"])
def test_help_has_an_example(cli, command):
    done = cli(command, "--help")
    assert done.code == 0 and f"  syncpool {command} " in done.out and "--json" in done.out


def test_size_shows_its_working(cli):
    done = cli("size", "--qps", 200, "--avg-query-ms", 20, "--instances", 3, "--cores", 8)
    for step in (
        "200 a second x 20 ms 4",
        "4 x 2, rounded up 8",
        "8 / 3 pools, rounded up 3",
        "1 spindle 17",
    ):
        assert step in done.prose
    assert done.prose.endswith("Use max_size=3.")


@pytest.mark.parametrize(
    ("arguments", "size", "note"),
    [
        ("--qps 200 --avg-query-ms 20", 8, ""),
        ("--qps 200 --avg-query-ms 20 --instances 2 --workers 2", 2, ""),
        ("--cores 8 --instances 4", 4, ""),
        ("--cores 8 --instances 50", 2, "PgBouncer"),
        ("--qps 2000 --avg-query-ms 20 --cores 8", 80, "larger pools won't help"),
    ],
)
def test_size_compares_the_load_with_the_server(cli, arguments, size, note):
    report = cli("size", *arguments.split(), "--json").json
    assert report["max_size"] == size
    assert [note in each for each in report["notes"]] == [True] * bool(note)


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"size --avg-query-ms 20 --qps {bad}" for bad in ("-1", "nan", "inf", "1,000", "1e400", "many")),
        "size --qps 200 --avg-query-ms 20ms",
        "size --cores 0",
        "size --qps",
        "doctor --instances 2.5",
        "doctor --max-size 0",
        "knee --seconds 0",
    ],
)
def test_a_bad_number_gets_one_line_that_names_its_flag(cli, arguments):
    flag = [word for word in arguments.split() if word.startswith("--")][-1]
    assert flag in cli(*arguments.split()).complaint


@pytest.mark.parametrize("arguments", ["size", "size --qps 200", "size --avg-query-ms 20 --cores 8"])
def test_size_says_what_it_lacks(cli, arguments):
    assert "give both" in cli(*arguments.split()).complaint


@pytest.mark.parametrize("command", ["doctor", "knee"])
def test_a_wrong_password_gets_one_line(cli, server, command):
    line = cli(command, server.conninfo(password="hunter2"), "--json").complaint
    assert "password authentication failed" in line and "hunter2" not in line


def test_an_unreachable_server_gets_one_line(cli, small_server):
    with stopped(small_server):
        for command in ("doctor", "knee"):
            assert "connection to server at" in cli(command, small_server.conninfo()).complaint


def test_a_server_that_never_greets_is_given_up_on(cli, relay, monkeypatch):
    relay.hang_new = True
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "0.5")
    assert "timeout expired" in cli("doctor", relay.conninfo).complaint


def test_a_server_that_stops_answering_is_given_up_on(relay, monkeypatch):
    monkeypatch.setattr(link, "ANSWER_TIMEOUT", 0.1)
    with link.Link(relay.conninfo) as connection, pytest.raises(link.Overdue):
        relay.freeze()
        connection.rows("select 1")
    relay.drop()


@pytest.mark.parametrize(
    "arguments",
    [
        "{url}",
        "doctor --instances {url}",
        "doctor --instances={url}",
        "doctor {url} extra",
        "size {url}",
        "size --cores 8 password=hunter2",
        "size --cores 8 Server=db;Uid=app;Pwd=hunter2",
        "doctor --instances=passwd=hunter2",
        "knee --file {url}",
        "doctor --password=hunter2",
        "doctor password=hunter2",
        "doctor user=postgres password=x hunter2",
        "doctor postgresql://postgres:a@hunter2@{address}",
        "doctor postgresql://postgres:hunter2%zz@{address}",
    ],
)
def test_a_misplaced_password_is_not_printed(cli, server, arguments):
    address = f"{server.host}:{server.port}"
    words = arguments.format(url=f"postgresql://postgres:hunter2@{address}/postgres", address=address)
    assert "hunter2" not in cli(*words.split()).complaint


@pytest.mark.parametrize("words", [[], ["postgres"], ["dbname=postgres", "user=postgres"], ["postgresql://"]])
def test_the_pg_variables_fill_in_what_conninfo_leaves_out(cli, words):
    assert cli("doctor", *words).code == 0


def test_an_error_from_the_server_sends_no_escape_code(cli, server):
    line = cli("doctor", server.conninfo(dbname="\x1b[2Jgone")).complaint
    assert r"\x1b[2Jgone" in line and "\x1b" not in line
