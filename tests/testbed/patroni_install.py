"""Installs Patroni where the unprivileged user that runs it can reach it and its interpreter."""

from __future__ import annotations

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from .programs import Unavailable, cached, output_of, say
from .server import unprivileged

_PACKAGES = ("patroni[etcd3]>=4.1,<5", "psycopg[binary]")


def patroni_command() -> list[str]:
    """Return the command that runs Patroni, installing it on first use."""
    python, version = _interpreter()

    def install(work: Path) -> Path:
        say("Patroni is missing, so pip is installing it")
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
        output_of(*pip, "--target", str(work / "packages"), *_PACKAGES)
        return work / "packages"

    packages = cached(f"patroni-{version}", install)
    return ["env", f"PYTHONPATH={packages}", python, "-m", "patroni"]


def _interpreter() -> tuple[str, str]:
    """Return a Python that Patroni's user may run, and its version. One under root's home won't do."""
    for python in ("/usr/bin/python3", sys.executable):
        with suppress(OSError, subprocess.CalledProcessError):
            ask = [python, "-c", "import ssl, sys; print(sys.implementation.cache_tag)"]
            done = subprocess.run(ask, capture_output=True, text=True, check=True, cwd="/", **unprivileged())
            return python, done.stdout.strip()
    raise Unavailable("Patroni needs a Python that an unprivileged user may run: install python3")
