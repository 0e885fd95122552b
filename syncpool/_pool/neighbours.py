"""The pools of this process, which give up idle connections to one another when a server is out of slots."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any, Protocol

from .._connect import addresses
from .._connect.refusals import limit_holder
from .._connect.target import Target
from .._runtime.fork import PerProcess
from .records import Entry
from .state import PoolState


class Neighbour(Protocol):
    state: PoolState[Any]

    def give_up(self, entry: Entry[Any]) -> bool:
        """Close the connection and return True, if it is still idle."""


_pools: PerProcess[weakref.WeakValueDictionary[int, Neighbour]] = PerProcess()


def join(pool: Neighbour) -> None:
    _pools.setdefault(weakref.WeakValueDictionary())[id(pool)] = pool


def make_room(asker: PoolState[Any], target: Target, error: str) -> bool:
    """Close the other pools' longest-idle connection under the limit in `error`. Return False if none is."""
    holder, listed = limit_holder(error), set()
    with suppress(ValueError):  # a connect() of the user's own may mean something else by `host`
        listed = {(each.host, each.port) for each in addresses.entries(target)}

    def frees_a_slot(entry: Entry[Any]) -> bool:
        at = entry.address
        # The error has the IP address, which finds the server under any other name.
        is_there = (at.host, at.port) in listed or f'"{at.ip}", port {at.port} ' in error
        return is_there and holder in (None, *entry.role_and_database)

    pools = [ref() for ref in _pools.setdefault(weakref.WeakValueDictionary()).valuerefs()]
    idle = [(e, p) for p in pools if p and p.state is not asker for e in p.state.idle if frees_a_slot(e)]
    idle.sort(key=lambda pair: pair[0].idle_since)
    return not asker.closed and any(pool.give_up(entry) for entry, pool in idle)
