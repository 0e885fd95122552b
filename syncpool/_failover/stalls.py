"""Keeps a `SilenceWatch` for each server that the pool has connections to, and acts on what they find."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable

from .._connect.server import Identity
from .._connect.side import SideConnection
from .._pool.records import Entry
from .._pool.source import PoolLink
from .._runtime.bounded import BoundedCalls, Run
from .._runtime.clock import Clock
from .._session.session import Session
from .selector import Primary, PrimarySelector
from .silence import MIN_SILENCE, SilenceWatch
from .topology import Topology


class Stalls:
    """Only the monitor's thread uses it, except where a member says."""

    def __init__(
        self, pool: PoolLink, selector: PrimarySelector, topology: Topology, deliver: Callable[[Run], object]
    ) -> None:
        #: Why loans aren't coming back, if a server is to blame. Any thread may read it.
        self.explanation = ""
        #: The primary is stalled, and has not been shown to be only slow.
        self.is_primary_suspect = False
        self._pool = pool
        self._selector = selector
        self._topology = topology
        self._deliver = deliver
        self._calls = BoundedCalls(pool.reporter.thread_name("check"))
        self._logins: weakref.WeakKeyDictionary[Session, tuple[Primary, float]] = weakref.WeakKeyDictionary()
        self._watches: dict[tuple[int, str], SilenceWatch] = {}

    @property
    def has_any(self) -> bool:
        return any(watch.stalled for watch in self._watches.values())

    def note_login(self, session: Session, server: Primary, seconds: float) -> None:
        """Record where a new session is, and how long it took to get that answer. Any thread may call it."""
        self._logins[session] = server, seconds

    def check(self) -> None:
        """Probe stalled servers, and cut the loans of a silent old primary."""
        pool, primary, now = self._pool, self._selector.primary, Clock.now()
        self.is_primary_suspect = False
        for watch, entries in self._entries_by_watch().items():
            is_left = primary is not None and not primary.identity.is_same_server(watch.server.identity)
            watch.update(entries, now, is_left=is_left)
            if watch.begin_probe(now):
                target = self._topology.target_for(watch.server.address, watch.server)
                probe = self._topology.probe(SideConnection(keeps_session=False), target)
                if self._calls.start(watch, probe, self._deliver) is None:
                    watch.end_probe(RuntimeError("no thread could be started"), now)
            if not is_left:
                self.is_primary_suspect = watch.is_suspect
            elif watch.is_silent:
                for holder in watch.stalled:
                    pool.state.cut_sooner(holder, now, "the old one has stopped answering")
                pool.wake_maintenance()
        self.explanation = next(filter(None, (watch.describe(now) for watch in self._watches.values())), "")

    def finish(self, run: Run) -> None:
        """Take in the outcome of a probe."""
        watch, outcome = run.key, run.outcome
        assert isinstance(watch, SilenceWatch) and isinstance(outcome, (Identity, Exception))
        self._calls.finish(run)
        watch.end_probe(outcome, Clock.now())
        if isinstance(outcome, Identity) and not outcome.is_same_server(watch.server.identity):
            self._topology.record(("probe", watch.server.address), outcome)

    def _entries_by_watch(self) -> dict[SilenceWatch, list[Entry[Session]]]:
        """Return each server's entries, and drop the watches of servers that have none."""
        watches: dict[tuple[int, str], SilenceWatch] = {}
        entries: dict[SilenceWatch, list[Entry[Session]]] = {}
        for entry in self._pool.state.snapshot().entries:
            server, login_time = self._logins[entry.resource]
            key = server.identity.cluster, server.identity.started
            if key not in watches:
                watches[key] = self._watches.get(key) or SilenceWatch(server, self._silence_limit(login_time))
            entries.setdefault(watches[key], []).append(entry)
        self._watches = watches
        return entries

    def _silence_limit(self, login_time: float) -> float:
        # A probe waits in a pooler's queue, so there its silence proves nothing.
        return math.inf if self._pool.options.route.has_pooler else max(MIN_SILENCE, 2 * login_time)
