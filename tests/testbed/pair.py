"""A primary and its streaming standby, which can change places."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from .provision import new_local_server

PATIENCE = 60


class Pair:
    def __init__(self, *, synchronous: bool = False) -> None:
        self.primary = new_local_server()
        try:
            self.standby = new_local_server(standby_of=self.primary)
        except BaseException:
            self.primary.destroy()
            raise
        #: In a fixed order, whatever their roles.
        self.servers = (self.primary, self.standby)
        self._synchronous = synchronous
        self._await_standby()

    def __enter__(self) -> Pair:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for server in self.servers:
            server.destroy()

    def conninfo(self, **overrides: Any) -> str:
        """Lists both servers."""
        hosts = ",".join(server.host for server in self.servers)
        ports = ",".join(str(server.port) for server in self.servers)
        return self.primary.conninfo(host=hosts, port=ports, **overrides)

    def catch_up(self) -> None:
        """Wait until the standby has replayed all that is committed."""
        ((position,),) = self.primary.sql("select pg_current_wal_flush_lsn()")
        _until(lambda: self.standby.sql("select pg_last_wal_replay_lsn() >= %s", [position])[0][0])

    def promote(self) -> None:
        """The standby takes over. Nothing is done to the old primary, which is `standby` from now on."""
        self.standby.promote()
        self.primary, self.standby = self.standby, self.primary

    def restore_standby(self, *, copy: bool) -> None:
        """Start the old primary as a standby. Unless it was shut down cleanly, that takes a `copy`."""
        if copy:
            self.standby.follow(self.primary)
        else:
            self.standby.rejoin(self.primary)
        self._await_standby()

    def _await_standby(self) -> None:
        if self._synchronous:
            # The standby is set first, so that once promoted it acknowledges nothing until it has one too.
            for server in (self.standby, self.primary):
                server.alter(synchronous_standby_names="*")
        ready = "sync_state = 'sync'" if self._synchronous else "true"
        _until(
            lambda: self.primary.sql(
                f"select 1 from pg_stat_replication where state = 'streaming' and {ready}"
            )
        )


def _until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the standby has not caught up")
        time.sleep(0.01)
