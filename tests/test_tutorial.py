"""The tutorial's own files and commands, followed through a real restart of PostgreSQL."""

import os
import re
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import pytest
from docutils import nodes

from tests.testbed import new_server
from tests.testbed.ports import free_port
from tests.testbed.service import Service

from .helpers import ROOT, in_thread, stopped, until
from .test_docs import parse

pytestmark = pytest.mark.slow  # step 6 waits out the app's timeout
BLOCKS = list(parse(ROOT / "docs/tutorial.rst").findall(nodes.literal_block))
NAMED = {name: block.astext() for block in BLOCKS for name in block["names"]}


class Reader:
    """Follows the tutorial in a folder. Only the two ports and the password differ from the page."""

    def __init__(self, folder, server):
        self.folder, self.port = folder, free_port()
        self.changes = {"5544": str(server.port), "8000": str(self.port), "secret": server.password}
        programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = {"PATH": programs, "PYTHONPATH": str(ROOT)}

    def block(self, name):
        return re.sub("|".join(self.changes), lambda found: self.changes[found[0]], NAMED[name])

    def add_to(self, *files):
        for name in files:
            with open(self.folder / name, "a") as file:
                file.write(f"\n{self.block(name)}\n")

    def shell(self, name):
        """Return a command that runs a block. Its last line takes the shell's place, and so gets signals."""
        *first, last = self.block(name).splitlines()
        script = "\n".join(['cd "$0"', self.block("export"), *first, f"exec {last}"])
        return ["sh", "-ec", script, str(self.folder)]

    def run(self, name):
        environment = {**os.environ, **self.environment}
        done = subprocess.run(self.shell(name), env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def visit(self):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request("GET", "/")
            with connection.getresponse() as response:
                return response.read().decode() if response.status == 200 else response.status
        finally:
            connection.close()


def test_every_python_block_is_a_file_that_is_tested():
    files = [block["names"] for block in BLOCKS if "python" in block["classes"]]
    assert files == [
        ["first.py"],
        ["app.py"],
        ["mysite/settings.py"],
        ["mysite/models.py"],
        ["mysite/urls.py"],
    ]


@pytest.mark.parametrize("framework", ["flask", "django"])
def test_the_app_survives_a_restart_and_a_longer_outage(framework, tmp_path):
    with new_server() as server:
        reader = Reader(tmp_path, server)
        reader.add_to("first.py")
        assert reader.run("run-first").splitlines() == re.findall(r"print\(.*\) +# (.*)", NAMED["first.py"])

        if framework == "flask":
            reader.add_to("app.py")
        else:
            reader.run("start-django")
            reader.add_to("mysite/settings.py", "mysite/models.py", "mysite/urls.py")

        with Service(reader.shell(f"run-{framework}"), port=reader.port, env=reader.environment) as app:
            assert reader.visit() == "visit 1\n"

            with stopped(server):
                pass
            assert reader.visit() == "visit 2\n"

            seen = len(app.log())
            with stopped(server):
                waiting = in_thread(reader.visit)
                until(lambda: "can't connect, and will keep trying" in app.log()[seen:])
                assert not waiting.done()
            assert waiting() == "visit 3\n"

            with stopped(server):
                assert reader.visit() == 503
            assert until(lambda: (answer := reader.visit()) != 503 and answer) == "visit 4\n"
