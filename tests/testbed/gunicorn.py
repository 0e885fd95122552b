"""gunicorn, on a loopback port."""

from __future__ import annotations

import signal
import sys
from collections.abc import Mapping

from .server import free_port
from .service import Service


class Gunicorn(Service):
    """``with Gunicorn("module:app", "--workers=2", env={...}) as web`` serves at ``web.url``.

    The port is open on entry. A request that comes before a worker has booted waits for one.
    """

    def __init__(self, app: str, *arguments: str, env: Mapping[str, str] | None = None) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        # The control socket has one path for all of a user's servers.
        ours = [f"--bind=127.0.0.1:{self.port}", "--no-control-socket"]
        super().__init__([sys.executable, "-m", "gunicorn", *ours, *arguments, app], port=self.port, env=env)

    def reload(self) -> None:
        """Have it read its configuration again and replace its workers. Doesn't wait for that."""
        self.process.send_signal(signal.SIGHUP)
