"""The client's multiprocess mode, with no hook in the web server.

A scrape reaches one worker, so each writes its figures to the shared folder on a timer. Each also locks a
file there. The kernel frees that lock however the process ends, and whoever finds it free drops the dead
one's gauges. Its counters stay, so that totals never go down.
"""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prometheus_client import Metric, multiprocess, values

from .._runtime import file_locks
from .._runtime.fork import PerProcess
from ..events import logger
from .publisher import Publisher

INTERVAL = 1.0
VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
#: In this mode the application's own metrics share a lock with ours, and a finalizer that returns a
#: connection may run under it. So a borrower leaves durations to the thread, unless none can run.
MOST_QUEUED = 100_000


def shared_folder() -> Path | None:
    """Return the folder of multiprocess mode, or None if that is off."""
    folder = os.environ.get(VARIABLE, os.environ.get(VARIABLE.lower()))
    if values.ValueClass is values.MutexValue:
        if folder:
            raise RuntimeError(
                f"{VARIABLE} was set after prometheus_client was imported, which is too late: "
                "set it in the environment that starts the server"
            )
        if os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn") or "uwsgi" in sys.modules:
            logger.warning(
                "%s is not set, so a scrape shows only the worker that answers it. "
                "With more than one worker, set it to an empty folder.",
                VARIABLE,
            )
        return None
    if not (folder and os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        raise RuntimeError(f"{VARIABLE} is {folder!r}, which is not a folder that this user can write to")
    return Path(folder).absolute()


class SharedPublisher(Publisher):
    """Publishes to the shared folder. There is one in a process, as there is one set of files."""

    def __init__(self, folder: Path) -> None:
        super().__init__(batch=MOST_QUEUED, background=("syncpool-prometheus", self._step))
        self._folder = folder
        #: The file whose lock shows that this process is alive.
        self._own_file: PerProcess[Path] = PerProcess()
        self._is_failing = False
        self._remove_dead()
        atexit.register(self._at_exit)
        self.pools.guard_forks(self._remove_dead)  # the child may replace the only worker

    def publish(self) -> None:
        """Write this process's figures to the folder, if it has used a pool."""
        # A master that only loads the application must not add to the maximum.
        state = self.pools.state()
        if state.is_used:
            with state.client_lock:
                if self._own_file.get() is None:
                    path = self._folder / f"syncpool_{os.getpid()}.lock"
                    file_locks.create_locked(path)
                    self._own_file.setdefault(path)
            super().publish()

    def collect(self) -> Iterable[Metric]:
        """Return our metrics, merged over all processes."""
        self._remove_dead()
        ours = {family.name for family in self.describe()}
        collector = multiprocess.MultiProcessCollector(None, str(self._folder))  # type: ignore[no-untyped-call]
        return [family for family in collector.collect() if family.name in ours]  # type: ignore[no-untyped-call]

    def _step(self) -> float:
        """Publish, and return the seconds until the next time. Only the first failure of a run is logged."""
        try:
            self.publish()
            self._remove_dead()
            self._is_failing = False
        except Exception:
            if not self._is_failing:
                logger.exception("the pools' metrics could not be written to %s", self._folder)
            self._is_failing = True
        return INTERVAL

    def _at_exit(self) -> None:
        """Publish the last counts and drop our gauges. After a reload, no other process may be doing so."""
        if self.pools.state().is_used:
            with suppress(Exception):  # the folder may be gone already
                self.publish()
                self._remove_dead()
                self._drop_gauges(str(os.getpid()))

    def _remove_dead(self) -> None:
        """Drop the gauges and the file of each process that has ended."""
        for path in self._folder.glob("syncpool_*.lock"):
            pid = path.stem.removeprefix("syncpool_")
            if pid != str(os.getpid()) and file_locks.is_abandoned(path):
                with suppress(OSError):  # another process may be doing the same
                    self._drop_gauges(pid)
                    path.unlink()

    def _drop_gauges(self, pid: str) -> None:
        multiprocess.mark_process_dead(pid, str(self._folder))  # type: ignore[no-untyped-call]
