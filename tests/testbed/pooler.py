"""What the throwaway PgBouncer and Pgpool-II share: a port, a folder, and a process that ends with ours."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, TypeVar

from .server import Server, free_port, unprivileged

_Pooler = TypeVar("_Pooler", bound="Pooler")


class Pooler(ABC):
    """A pooler in front of `server`. As a context manager, it runs for the length of the block."""

    def __init__(self, server: Server) -> None:
        self.host, self.port = "127.0.0.1", free_port()
        self._server = server
        self._home = Path(tempfile.mkdtemp(prefix="syncpool-", dir="/tmp"))
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self: _Pooler) -> _Pooler:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()
        shutil.rmtree(self._home)

    def conninfo(self, **overrides: Any) -> str:
        return self._server.conninfo(**{"host": self.host, "port": self.port, **overrides})

    @abstractmethod
    def start(self) -> None:
        """Start the program, and wait until it serves."""

    def stop(self) -> None:
        if self._process is not None:
            self._process.communicate(b"\n")
            self._process = None

    def _hand_over_files(self) -> None:
        """Give the folder to the user that the program runs as."""
        if user := unprivileged():
            for path in (self._home, *self._home.iterdir()):
                shutil.chown(path, user["user"], user["group"])

    def _launch(self, script: str, program: str) -> None:
        """Run a shell script, with the program as `$0` and the folder as `$1`.

        The script must stop the program once its input has a line or closes. That input closes when this
        process ends, however that happens.
        """
        self._process = subprocess.Popen(
            ["sh", "-c", script, program, str(self._home)],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            cwd="/",
            **unprivileged(),
        )
