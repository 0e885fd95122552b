"""What is known of the names and servers in a conninfo, and the calls that bring it up to date.

Only the thread that made it uses one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import partial

import psycopg

from .._connect import addresses, server
from .._connect.addresses import Address
from .._connect.dialer import Dialer
from .._connect.server import STANDBY, Identity
from .._connect.side import SideConnection
from .._connect.target import Target
from .._pool.validation import MAX_PROBE_TIMEOUT
from .._runtime.backoff import REJECTED_REFILL_DELAY
from .._runtime.clock import Clock
from .._session.session import Session
from ..errors import ConnectionRejected, one_line
from .selector import Primary, PrimarySelector

Call = tuple[Hashable, Callable[[], object]]
READ_CONNINFO = ("conninfo", None)
#: How long a server's word that it is no primary is taken to hold.
RECENT = 2.0


class Topology:
    def __init__(self, dialer: Dialer, selector: PrimarySelector) -> None:
        self.target: Target | None = None
        #: Servers that have answered since the last decision.
        self._news: dict[Address, Identity] = {}
        self._dialer = dialer
        self._selector = selector
        self._entries: list[Address] = []
        #: The last good answer for each name. A failed lookup changes nothing.
        self._answers: dict[Address, list[Address]] = {}
        #: The last that was heard of each name or server, and when.
        self._last: dict[Address, tuple[Identity | Exception, float]] = {}
        self._probes: dict[Address, SideConnection] = {}
        self._had_primary = False

    def aim(self, target: Target) -> None:
        if self.target is None or target.read_at >= self.target.read_at:
            self.target, self._entries = target, addresses.entries(target)

    def listed(self) -> list[Address]:
        return [address for entry in self._entries for address in self._addresses_of(entry)]

    def target_for(self, address: Address, last: Primary | None) -> Target:
        if last is not None and address == last.address and address not in self.listed():
            return last.target
        assert self.target is not None
        return addresses.aimed(self.target, address)

    def lookups(self) -> Iterator[Call]:
        for entry in self._entries:
            if entry.needs_lookup:
                yield ("lookup", entry), partial(addresses.look_up, entry)

    def probes(self, *, connected_only: bool = False, for_a_connect: bool = False) -> Iterator[Call]:
        """Yield a call for each server to probe.

        The pool's own connections vouch for the trusted server, and try a server that has no rival.
        """
        selector, listed = self._selector, self.listed()
        candidates, last, trusted = selector.candidates(listed), selector.primary, selector.trusted
        if self._had_primary and not trusted:  # a standby may begin to take logins when it is promoted
            self._dialer.end_pauses()
        self._had_primary = trusted is not None
        # Only a new login can see that a read-only database has been made writable again.
        if trusted and trusted.identity.refusal and not connected_only:
            side = self._probes.setdefault(trusted.address, SideConnection())
            yield ("probe", trusted.address), self.probe(side, self.target_for(trusted.address, last))
        for address in candidates if len(candidates) > 1 else ():
            if trusted and address == trusted.address:
                continue
            # While all is well, these can wait: each probe costs a login on the primary, or a failed one.
            is_urgent = trusted.address not in listed if trusted else for_a_connect
            is_costly = self._is_rejected(address) or (trusted and self._is_alias(address, trusted))
            if is_costly and not is_urgent and Clock.now() < self._last[address][1] + REJECTED_REFILL_DELAY:
                continue
            side = self._probes.setdefault(address, SideConnection())
            if side.is_connected or not connected_only:
                yield ("probe", address), self.probe(side, self.target_for(address, last))

    def probe(self, side: SideConnection, target: Target) -> Callable[[], Identity]:
        """Return a call that asks what server is at `target`. Any thread may make it."""

        def identify(session: Session) -> Identity:
            if session.probe_sql:  # it has answered before
                return server.ask(session, Clock.now() + MAX_PROBE_TIMEOUT)
            return server.identify(session, Clock.now() + target.connect_timeout)

        return partial(side.ask, identify, partial(self._dialer.open_bare, target))

    @property
    def has_news(self) -> bool:
        return bool(self._news)

    def has_seen_promotion(self) -> bool:
        return any(map(self._selector.is_promotion, self._news.values()))

    def has_no_rival(self, chosen: Identity) -> bool:
        """Return whether every other server has just said that it is a standby, or a former primary.

        A switchover leaves the old primary read-only, so a server that can't be asked may have replaced it.
        """
        candidates = self._selector.candidates(self.listed())

        def is_no_rival(address: Address) -> bool:
            heard = self._heard(address)
            if not isinstance(heard, Identity):
                return False
            is_recent = Clock.now() < self._last[address][1] + RECENT
            is_other = heard.refusal == STANDBY or self._selector.is_stale(heard)
            return heard.is_same_server(chosen) or (is_recent and is_other)

        is_resolved = all(map(self._addresses_of, self._entries))
        return is_resolved and (len(candidates) == 1 or all(map(is_no_rival, candidates)))

    def take_news(self) -> dict[Address, Identity]:
        """Return the servers that have answered since the last call."""
        news, self._news = self._news, {}
        return news

    def record(self, key: Hashable, outcome: object) -> None:
        """Take in what one of the calls returned or raised."""
        assert isinstance(key, tuple)
        kind, address = key
        if isinstance(outcome, Target):
            self.aim(outcome)
        elif isinstance(outcome, list):
            self._answers[address] = outcome
            self._last.pop(address, None)
        elif kind != "conninfo" and isinstance(outcome, (Identity, Exception)):
            self._last[address] = outcome, Clock.now()
            if isinstance(outcome, Identity):
                self._news[address] = outcome
            else:
                self._news.pop(address, None)

    def tidy(self) -> None:
        """Drop what is known of servers that left, and any probe of the primary, whose room is the pool's."""
        trusted, wanted = self._selector.trusted, self._selector.candidates(self.listed())
        for address in list(self._probes):
            if (
                address not in wanted
                or len(wanted) == 1
                or (trusted and (address == trusted.address or self._is_alias(address, trusted)))
            ):
                self._probes.pop(address).close()
        self._answers = {entry: found for entry, found in self._answers.items() if entry in self._entries}
        self._last = {a: last for a, last in self._last.items() if a in wanted or a in self._entries}

    def close_probes(self) -> None:
        while self._probes:
            self._probes.popitem()[1].close()

    def failure(self) -> Exception:
        """Return the error that says why no server will do."""
        last = self._selector.primary
        # A standby with stricter rules must not fail the callers who are waiting out the primary's restart.
        for address in [last.address] if last else self.listed():
            if isinstance(heard := self._heard(address), ConnectionRejected):
                return type(heard)(str(heard))
        unresolved = [entry for entry in self._entries if not self._addresses_of(entry)]
        states = [f"{a} {self._state(a)}" for a in (*self._selector.candidates(self.listed()), *unresolved)]
        return psycopg.OperationalError(f"no server takes writes: {'; '.join(states)}")

    def _state(self, address: Address) -> str:
        heard = self._heard(address)
        if isinstance(heard, Identity):
            return self._selector.reject_reason(heard) or "has stopped answering"
        if heard is None:
            return "has not been resolved" if address.needs_lookup else "has not answered"
        return f"can't be used: {one_line(heard)}"

    def _addresses_of(self, entry: Address) -> list[Address]:
        return self._answers.get(entry, []) if entry.needs_lookup else [entry]

    def _heard(self, address: Address) -> Identity | Exception | None:
        return self._last[address][0] if address in self._last else None

    def _is_rejected(self, address: Address) -> bool:
        return isinstance(self._heard(address), ConnectionRejected)

    def _is_alias(self, address: Address, primary: Primary) -> bool:
        heard = self._heard(address)
        return isinstance(heard, Identity) and heard.is_same_server(primary.identity)
