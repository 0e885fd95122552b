"""`FailoverPool`: its arguments and its documentation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import psycopg

from .._config import options as checked
from .._connect.target import Target
from ..pool import Conn, ConnectionPool, handle_of
from .source import PrimaryPolicy, PrimarySource


class FailoverPool(ConnectionPool[Conn]):
    """A `ConnectionPool` whose connections follow the primary through a failover.

    It checks names and roles while it is in use, and never goes back to a primary that has been replaced::

        pool = FailoverPool("postgresql://app@db1,db2,db3/shop", max_size=10)
        pool.run(transfer)  # tried again if a failover interrupts it before the commit

    Where a provider withholds the WAL functions, it can't tell which primary is newer, and follows the name.

    :param conninfo: The primary's DNS name, or a list of every member of the cluster, or a function that
        returns the present conninfo.
    :param check_interval: How often, in seconds, to check names and roles while the pool is in use.
    :param grace: How long, in seconds, loans on the old primary may go on before they are cut.
    :param connection_class: A subclass of ``psycopg.Connection`` to connect with.
    :param options: The other options of `ConnectionPool`.
    """

    def __init__(
        self,
        conninfo: str | Callable[[], str] = "",
        *,
        check_interval: float = 2.0,
        grace: float = 5.0,
        connection_class: type[Conn] = cast("Any", psycopg.Connection),  # noqa: B008
        **options: Any,
    ) -> None:
        self._policy = PrimaryPolicy(
            checked.seconds("check_interval", check_interval, zero=False), checked.seconds("grace", grace)
        )
        self._new_source = partial(PrimarySource, policy=self._policy)
        super().__init__(conninfo, connection_class=connection_class, **options)

    def _check_target(self, target: Target) -> None:
        self._policy.check_target(target)

    def reconnect(self, grace: float | None = None, *, force: bool = False) -> None:
        """Look for the primary again, and replace every connection.

        This returns at once, and is safe in a signal handler. No later checkout gets an old connection.

        :param grace: How long present loans may go on before they are cut. By default it is the pool's.
        :param force: Accept a primary on an older timeline, such as a restored backup.
        """
        grace = self._policy.grace if grace is None else checked.seconds("grace", grace)
        force = checked.flag("force", force)
        if local := handle_of(self).existing():
            cast(PrimarySource, local.source).reconnect(grace, force)
        elif force:
            self._policy.timelines.clear()
