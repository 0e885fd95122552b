"""Which server is the primary. It does no I/O and reads no clock. `PrimaryTracker` holds the lock."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .._connect.addresses import Address
from .._connect.server import STANDBY, Identity
from .._connect.target import Target


@dataclass(frozen=True)
class Primary:
    address: Address
    identity: Identity
    #: What reached it, for when the conninfo no longer names it.
    target: Target


@dataclass(frozen=True)
class Failover:
    old: Address
    new: Address
    why: str


@dataclass(frozen=True)
class ReadOnlySpell:
    """A server that would be the primary, but has been made read-only."""

    identity: Identity
    since: float
    #: It has lasted so long that the server is used as it is.
    is_accepted: bool = False


class PrimarySelector:
    def __init__(self, timelines: dict[int, int]) -> None:
        #: The highest timeline of a primary so far, for each cluster. A forked child inherits it.
        self.timelines = timelines
        #: The server followed last. It is kept while it is suspect, as it may come back.
        self.primary: Primary | None = None
        #: Why new connections can't simply go to it. Empty if they can.
        self.suspect_reason = ""
        #: It ends when a server that takes writes is followed.
        self.read_only: ReadOnlySpell | None = None

    @property
    def trusted(self) -> Primary | None:
        return None if self.suspect_reason else self.primary

    def suspect(self, reason: str) -> None:
        self.suspect_reason = reason

    def forget_timelines(self) -> None:
        self.timelines.clear()

    def reject_reason(self, identity: Identity) -> str:
        """Return why a server is not to be used as the primary, or an empty string if it may be."""
        highest = self.timelines.get(identity.cluster, 0)
        if self.is_stale(identity):
            return (
                f"is on timeline {identity.timeline}, behind the {highest} that the pool has seen "
                "(to follow it all the same, call reconnect(force=True))"
            )
        spell = self.read_only
        is_accepted = spell is not None and spell.is_accepted and spell.identity == identity
        return "" if is_accepted else identity.refusal

    def is_stale(self, identity: Identity) -> bool:
        """Return whether this is a former primary, which another has replaced."""
        return identity.refusal != STANDBY and identity.timeline < self.timelines.get(identity.cluster, 0)

    def note_read_only(self, identity: Identity, now: float) -> None:
        """Take note of a server if it is read-only. It has still replaced those on lower timelines."""
        if identity.refusal not in ("", STANDBY) and not self.is_stale(identity):
            self.timelines[identity.cluster] = identity.timeline
            if self.read_only is None or self.read_only.identity != identity:
                self.read_only = ReadOnlySpell(identity, now)

    def accept_read_only(self) -> None:
        assert self.read_only is not None
        self.read_only = replace(self.read_only, is_accepted=True)

    def candidates(self, listed: Sequence[Address]) -> list[Address]:
        """Return where the primary may be. The last one stays, since a name can flap back to a stale one."""
        return list(dict.fromkeys([*listed, *([self.primary.address] if self.primary else [])]))

    def choose(
        self, listed: Sequence[Address], seen: Mapping[Address, Identity], *, is_forced: bool = False
    ) -> Address | None:
        """Return the best of the servers just seen and the trusted one, or None if none will do.

        If the choice `is_forced`, a server that is no longer listed doesn't count against those that are.
        """
        known = ({self.trusted.address: self.trusted.identity} if self.trusted else {}) | dict(seen)
        usable = {
            a: known[a] for a in self.candidates(listed) if a in known and not self.reject_reason(known[a])
        }
        rivals = [identity for address, identity in usable.items() if address in listed or not is_forced]

        def rank(address: Address) -> tuple[bool, ...]:
            identity, last = usable[address], self.primary
            overtaken = any(o.cluster == identity.cluster and o.timeline > identity.timeline for o in rivals)
            if last is None:
                return (not identity.refusal, not overtaken)
            return (
                not identity.refusal,
                not overtaken,
                address in listed,
                identity.is_same_server(last.identity),
                identity.cluster == last.identity.cluster,
                address == last.address,
            )

        return max(usable, key=rank, default=None)  # of equals, the first in the list

    def is_promotion(self, identity: Identity) -> bool:
        """Return whether this server has taken over from one that was followed."""
        return not identity.refusal and identity.timeline > self.timelines.get(identity.cluster, 2**32)

    def follow(self, new: Primary, listed: Sequence[Address]) -> Failover | None:
        """Make `new` the primary, and return the failover. A restart or a second address is none."""
        old, suspect_reason = self.primary, self.suspect_reason
        self.primary, self.suspect_reason = new, ""
        if not new.identity.refusal:
            self.read_only = None
        self.timelines[new.identity.cluster] = new.identity.timeline
        if old is None or old.identity.is_same_server(new.identity):
            return None
        before, after = old.identity, new.identity
        if old.address == new.address and (before.cluster, before.timeline) == (
            after.cluster,
            after.timeline,
        ):
            return None
        suspect_reason = suspect_reason or before.refusal
        reasons = [f"the old server {suspect_reason}"] if suspect_reason else []
        if old.address not in listed:
            reasons.append("the name or conninfo has moved")
        if before.cluster != after.cluster:
            reasons.append("the new server is of another cluster")
        elif before.timeline != after.timeline:
            reasons.append(f"timeline {after.timeline} replaces {before.timeline}")
        return Failover(old.address, new.address, "; ".join(reasons))
