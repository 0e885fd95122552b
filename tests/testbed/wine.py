"""Runs Windows CPython under Wine, with PostgreSQL outside it.

    python -m tests.testbed.wine FOLDER [ARGUMENTS OF python.exe]

The first run sets up that Python and Wine's files in FOLDER.
"""

from __future__ import annotations

import configparser
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import hosted
from .programs import Unavailable, program, say
from .provision import new_local_server

ROOT = Path(__file__).parents[2]
#: Its `time.monotonic` is coarse on Windows. From 3.12, `platform` makes a call that crashes Wine 8.
PYTHON = "3.11"


def main(folder: Path, arguments: list[str]) -> int:
    """Run python.exe in the project's root, and return its exit status."""
    python = _windows_python(folder / "python")
    with _wine(folder / "wine") as (wine, environment), hosted.hosting(new_local_server) as url:
        # Windows programs under Wine can use pipes, though not every kind of terminal or file.
        with subprocess.Popen(
            [wine, python, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=ROOT,
            env={**environment, hosted.VARIABLE: url},
        ) as process:
            assert process.stdout
            while output := os.read(process.stdout.fileno(), 1 << 16):
                sys.stdout.buffer.write(output)
                sys.stdout.buffer.flush()
        return process.returncode


def _windows_python(folder: Path) -> Path:
    """Return the path of python.exe, with setup.cfg's `windows` extra installed."""
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    wanted = f"{config['options']['install_requires']} {config['options.extras_require']['windows']}".split()
    stamp, contents = folder / "installed", "\n".join([PYTHON, *wanted])
    if not (stamp.exists() and stamp.read_text() == contents):
        if not shutil.which("micromamba"):
            raise Unavailable(
                "Windows CPython comes from conda-forge: install micromamba, and run this again"
            )
        say(f"installing Windows CPython {PYTHON} in {folder}")
        shutil.rmtree(folder, ignore_errors=True)
        source = ["--override-channels", "-c", "conda-forge", "--platform", "win-64"]
        _run("micromamba", "create", "-q", "-y", *source, "-p", folder, f"python={PYTHON}")
        shutil.rmtree(folder / "lib", ignore_errors=True)  # pip, laid out for Linux. It would hide Lib.
        wheels = ["--platform", "win_amd64", "--python-version", PYTHON, "--only-binary", ":all:"]
        target = ["--no-compile", "--target", str(folder / "Lib/site-packages")]
        _run(sys.executable, "-m", "pip", "install", "-q", *wheels, *target, *wanted)
        stamp.write_text(contents)
    return folder / "python.exe"


@contextmanager
def _wine(prefix: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield Wine's program and its environment. No process of this prefix outlives the block."""
    wine, server = program("wine", "wine"), program("wineserver", "wine")
    environment = {
        **{name: value for name, value in os.environ.items() if "DISPLAY" not in name},
        "WINEPREFIX": str(prefix),
        "WINEDEBUG": "-all",
        # Compiling takes seconds at each start. The bytecode is kept apart, since it holds Windows paths.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": r"C:\bytecode",
        # Or Wine offers to download Mono and Gecko, joins the user's menus, and meets a crash with a dialog.
        "WINEDLLOVERRIDES": "mscoree=;mshtml=;winemenubuilder.exe=;winedbg.exe=",
    }
    # Its input closes when this process ends, however that happens.
    undertaker = subprocess.Popen(
        ["sh", "-c", 'read -r _; "$0" --kill; "$0" --wait', server],
        stdin=subprocess.PIPE,
        env=environment,
        start_new_session=True,
    )
    try:
        # The first program starts Wine's services, which keep its output open. So it gets none of ours.
        prefix.mkdir(parents=True, exist_ok=True)
        for command in ([server, "--persistent"], [wine, "winecfg", "-v", "win10"]):
            nowhere = subprocess.DEVNULL
            subprocess.run(
                command, env=environment, stdin=nowhere, stdout=nowhere, stderr=nowhere, check=True
            )
        yield wine, environment
    finally:
        undertaker.communicate(b"\n")


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    try:
        sys.exit(main(Path(sys.argv[1]).absolute(), sys.argv[2:]))
    except (Unavailable, subprocess.CalledProcessError) as error:
        sys.exit(f"testbed: {error}")
