"""A program that runs in the background, with all that it forks, for the length of a `with` block."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing_extensions import Self

ROOT = Path(__file__).parents[2]
PATIENCE = 60


class Service:
    """It runs in the project's root. With a `port`, entering waits until that takes connections."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        port: int | None = None,
        env: Mapping[str, str] | None = None,
        stop_with: signal.Signals = signal.SIGTERM,
    ) -> None:
        self._command = command
        self._port = port
        self._stop_with = stop_with
        self._env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", **(env or {})}
        self._last_log: str | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._output = stack.enter_context(tempfile.TemporaryFile("a+b"))
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                cwd=ROOT,
                env=self._env,
                start_new_session=True,
            )
            # Its input closes when this process ends, however that happens.
            self._undertaker = subprocess.Popen(
                ["sh", "-c", 'read -r _; kill -s KILL -- "-$0"', str(self.process.pid)],
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            stack.callback(self._stop)
            if self._port is not None:
                self._await_port(self._port)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    def log(self) -> str:
        """All that it has printed. Still there after the block."""
        if self._last_log is not None:
            return self._last_log
        fd = self._output.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")

    def _await_port(self, port: int) -> None:
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
                return
            time.sleep(0.02)
        raise RuntimeError(f"nothing is listening on port {port}. The program said:\n{self.log()}")

    def _stop(self) -> None:
        try:
            self.process.send_signal(self._stop_with)
            self.process.wait(PATIENCE)
        finally:
            self._undertaker.communicate(b"\n")
            self.process.wait()
            self._last_log = self.log()
