"""A quick answer for a readiness route."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import psycopg

from ..errors import PoolClosed, one_line
from .context import CheckoutContext
from .handle import PoolHandle
from .local import LocalPool


@dataclass(frozen=True)
class Health:
    """The result of `ConnectionPool.health`. It is true if the pool can serve.

    A full pool counts as able to serve, since taking it out of service would only load the others.

    :param status: ``"ok"``; ``"full"`` if every connection is in use; ``"down"`` if no connection answered in
        time; or ``"closed"``.
    :param reason: A sentence that explains any status but ``"ok"``.
    """

    status: Literal["ok", "full", "down", "closed"]
    reason: str = ""

    @property
    def ok(self) -> bool:
        """Whether the status is ``"ok"`` or ``"full"``."""
        return self.status in ("ok", "full")

    def __bool__(self) -> bool:
        return self.ok


def check_health(handle: PoolHandle, ping: CheckoutContext) -> Health:
    """Return the pool's health. `ping` is a checkout that makes a round trip."""
    try:
        local = handle.local()
        if full := _if_full(local):
            return full
        with ping:
            pass
    except PoolClosed as error:
        return Health("closed", str(error))
    except psycopg.Error as error:
        # Only the first line: the rest of a timeout names the holders.
        return _if_full(local) or Health("down", one_line(str(error).partition("\n")[0]))
    return Health("ok")


def _if_full(local: LocalPool) -> Health | None:
    snapshot = local.state.snapshot()
    # A connection that the pool is only tending will be free in a moment, unless others are waiting for it.
    if snapshot.is_full and (snapshot.waiting or all(each.lent_at is not None for each in snapshot.held)):
        if cause := local.source.explain_full():
            return Health("down", cause)
        return Health("full", f"every connection is in use, with {snapshot.waiting} callers waiting")
    return None
