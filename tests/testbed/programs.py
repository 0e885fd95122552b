"""Finds the programs that the testbed runs, and installs those that are missing."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from glob import glob
from pathlib import Path

from .server import unprivileged

#: The testbed runs PostgreSQL's programs through a POSIX shell. On Windows it has only Docker.
HAS_LOCAL_SERVERS = sys.platform != "win32"

# Most systems keep PostgreSQL's server programs off the PATH.
_POSTGRES_DIRS = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/usr/libexec/postgresql*",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
)
_INSTALLERS = {
    "apt-get": ["install", "-y", "-qq", "--no-install-recommends"],
    "dnf": ["install", "-y"],
    "zypper": ["--non-interactive", "install"],
    "pacman": ["-S", "--noconfirm"],
    "apk": ["add"],
    "brew": ["install"],
}
_PACKAGE_NAMES = {
    ("dnf", "postgresql"): "postgresql-server",
    ("zypper", "postgresql"): "postgresql-server",
    ("brew", "postgresql"): "postgresql@18",
}


class Unavailable(RuntimeError):
    """This machine lacks something, and it can't be installed from here."""


def say(message: str) -> None:
    print(f"testbed: {message}", file=sys.stderr, flush=True)


@contextmanager
def locked(path: str | Path) -> Iterator[None]:
    """Hold a lock on an existing file, against other processes and threads."""
    import fcntl  # Windows has none, and must be able to import the testbed

    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if another thread has forked


def output_of(*command: str, cwd: Path | None = None) -> str:
    """Run a step of an installation, and return its output. Anyone may read the files that it makes."""
    done = subprocess.run(
        command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, umask=0o022
    )
    if done.returncode:
        raise Unavailable(f"{' '.join(command)} failed:\n{(done.stdout + done.stderr)[-2000:]}")
    return done.stdout


def cached(name: str, make: Callable[[Path], Path]) -> Path:
    """Return the path of a file or folder that is made on first use, and kept for later runs.

    `make` gets an empty folder to work in, and returns what to keep from it. The cache is under /tmp, where
    the unprivileged user that runs the servers can reach it.
    """
    cache = Path(f"/tmp/testbed-programs-{os.geteuid()}")
    cache.mkdir(mode=0o755, exist_ok=True)
    if cache.lstat().st_uid != os.geteuid():
        raise Unavailable(f"{cache} belongs to another user: remove it")
    cache.chmod(0o755)
    kept = cache / name
    (cache / f"{name}.lock").touch()
    with locked(cache / f"{name}.lock"):  # of tests that run side by side, one makes it and the others wait
        if not kept.exists():
            with tempfile.TemporaryDirectory(dir=cache) as work:
                make(Path(work)).rename(kept)
    return kept


@contextmanager
def _package_lock() -> Iterator[None]:
    """Keep processes that run side by side from installing at once, or finding a half-installed program."""
    with locked(__file__):
        yield


@_package_lock()
def postgres_dir() -> Path | None:
    """Give the folder of the server programs: the one chosen, else the one on the PATH, else the newest."""
    if chosen := os.environ.get("TESTBED_PG_BIN"):
        folder = Path(chosen).absolute()
        if flaw := _flaw(folder):
            raise Unavailable(f"TESTBED_PG_BIN is {chosen!r}, {flaw}")
        return folder
    folders = [Path(path) for pattern in _POSTGRES_DIRS for path in glob(pattern)]
    folders.sort(key=lambda path: [int(n) for n in re.findall(r"\d+", str(path))], reverse=True)
    if on_path := shutil.which("initdb"):
        folders.insert(0, Path(on_path).resolve().parent)
    return next((folder for folder in folders if not _flaw(folder)), None)


def _flaw(folder: Path) -> str | None:
    # Client packages, such as Homebrew's libpq, have an initdb and no server.
    for name in ("initdb", "pg_ctl", "postgres"):
        if not os.path.exists(folder / name):
            return f"which holds no {name}"
    user = unprivileged()
    if subprocess.run(["/bin/sh", "-c", 'test -x "$0"', folder / "postgres"], **user).returncode:
        return f"whose programs the server's user, uid {user.get('user', os.geteuid())}, may not run"
    return None


def program(name: str, package: str) -> str:
    """Give the path of a program, installing its package first if need be."""
    if not _which(name):
        install(package)
    if found := _which(name):
        return found
    raise Unavailable(f"{name} is still missing after {package} was installed")


@_package_lock()
def _which(name: str) -> str | None:
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
    return shutil.which(name, path=path)


@_package_lock()
def install(package: str) -> None:
    manager = next(filter(shutil.which, _INSTALLERS), None)
    if manager is None:
        raise Unavailable(f"no known package manager is here: install {package}, and run this again")
    command = [manager, *_INSTALLERS[manager], _PACKAGE_NAMES.get((manager, package), package)]
    sudo = [] if os.geteuid() == 0 or manager == "brew" else ["sudo"]
    say(f"{package} is missing, so it is being installed with: {' '.join(sudo + command)}")
    if manager == "apt-get":
        # Debian starts what it installs, unless told that this is single-user mode and systemd is offline.
        # The testbed runs servers of its own, and leaves none behind.
        quiet = ["env", "DEBIAN_FRONTEND=noninteractive", "RUNLEVEL=1", "SYSTEMD_OFFLINE=1"]
        steps = [[*sudo, manager, "update", "-qq"], [*sudo, *quiet, *command]]
    else:
        steps = [sudo + command]
    try:
        for step in steps:
            subprocess.run(step, check=True, stdout=sys.__stderr__)
    except (OSError, subprocess.CalledProcessError) as error:
        raise Unavailable(f"could not install {package}. As root, run: {' '.join(command)}") from error
