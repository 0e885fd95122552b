"""Gets a PgBouncer that shares prepared statements by default, which Debian 12's does not."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

from .programs import Unavailable, cached, install, output_of, program, say

RECENT = (1, 24)
#: The Debian release whose source package is built.
_RELEASE = "trixie"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_BUILD_PACKAGES = ("dpkg-dev", "gcc", "libevent-dev", "libssl-dev", "make", "pkg-config")


def recent_pgbouncer() -> str:
    """Return the path of a PgBouncer of 1.24 or later: the installed one, or one built on first use."""
    installed = program("pgbouncer", "pgbouncer")
    if tuple(map(int, re.findall(r"\d+", output_of(installed, "--version"))[:2])) >= RECENT:
        return installed
    return str(cached(f"pgbouncer-{_RELEASE}", _build))


def _build(work: Path) -> Path:
    if not (shutil.which("apt-get") and os.path.exists(_KEYRING)):
        raise Unavailable("PgBouncer can be built only on Debian: put 1.24 or later on the PATH")
    say(f"building PgBouncer from the source package of Debian {_RELEASE}")
    for package in _BUILD_PACKAGES:
        if subprocess.run(["dpkg", "--status", package], capture_output=True).returncode:
            install(package)
    # apt gets sources, lists and a cache of its own, so that the machine's stay as they are.
    (work / "sources.list").write_text(f"deb-src [signed-by={_KEYRING}] {_mirror()} {_RELEASE} main\n")
    apt = ["apt-get", "-qq", f"-oDir::Etc::SourceList={work}/sources.list"]
    for option, name in (("Etc::SourceParts", "parts"), ("State::Lists", "lists"), ("Cache", "cache")):
        (work / name).mkdir()
        apt.append(f"-oDir::{option}={work / name}")
    output_of(*apt, "update")
    output_of(*apt, "source", "pgbouncer", cwd=work)
    (source,) = work.glob("pgbouncer-*")
    output_of("./configure", "--without-cares", "--disable-debug", "CFLAGS=-O1", cwd=source)
    output_of("make", f"-j{os.cpu_count()}", "pgbouncer", cwd=source)
    return source / "pgbouncer"


def _mirror() -> str:
    """Return the address from which this machine gets Debian's packages."""
    release = platform.freedesktop_os_release().get("VERSION_CODENAME")
    query = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirrors = output_of(*query, f"Release: {release}", "Component: main").split()
    if not mirrors:
        raise Unavailable("apt has no Debian mirror: put PgBouncer 1.24 or later on the PATH")
    return mirrors[0]
