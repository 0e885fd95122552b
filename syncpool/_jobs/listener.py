"""`ConnectionPool.listen`: notifications on a connection that is made again whenever it is lost.

All is done on the reader's thread, which reads from the socket only when it has passed on what it had. So
what a slow reader has yet to read stays with the server.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg import Notify, sql
from psycopg.conninfo import conninfo_to_dict

from .._config import options as checked
from .._config.conninfo import check_conninfo
from .._config.options import Options, Route
from .._pool.checkout import within_deadline
from .._pool.handle import PoolHandle
from .._runtime.clock import Clock
from .._runtime.locks import is_held, new_lock
from .._session import protocol
from .._session.session import Session
from ..errors import DeadlineExceeded, one_line
from .link import SILENCE, Link

if TYPE_CHECKING:
    from typing_extensions import Self

#: After this long with nothing from the server, it is asked whether it is there.
PING_AFTER = 2.0
#: How often a reader who waits looks whether the pool has moved to another server.
LOOK_AFTER = 0.25
_MAX_CHANNEL_BYTES = 63


class Listener:
    """What `ConnectionPool.listen` returns. Close it, or use it in a ``with`` statement."""

    def __init__(
        self,
        handle: PoolHandle,
        channels: Sequence[str],
        on_reconnect: Callable[[], object] | None,
        owner: PoolHandle,
    ) -> None:
        if not channels:
            raise TypeError("listen() needs the name of a channel")
        for channel in channels:
            if (
                not 0 < len(checked.short_text("a channel", channel).encode()) <= _MAX_CHANNEL_BYTES
                or "\0" in channel
            ):
                raise ValueError(f"a channel's name must have 1 to {_MAX_CHANNEL_BYTES} bytes, and no NUL")
        #: The pool that connects, and the user's. They differ if it was given a direct address.
        self._handle, self._owner = handle, owner
        self._on_reconnect = on_reconnect and checked.plain_function("on_reconnect", on_reconnect)
        self._set_up = partial(_listen, channels, max(handle.options.timeout, SILENCE))
        self._link, self._reading = Link(handle.local(), self._set_up), new_lock()
        #: Notifications may have been missed since `on_reconnect` last returned.
        self._has_gap = self._is_closed = False
        try:
            self._link.connect_or_raise(within_deadline(Clock.now() + handle.options.timeout))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def notifies(self, *, timeout: float | None = None, stop_after: int | None = None) -> Iterator[Notify]:
        """Yield each notification as it comes, as psycopg's method does, until the listener is closed.

        :param timeout: Stop after this many seconds, also if the server is down. 0 yields what has come.
        :param stop_after: Stop after this many notifications.
        :raises ~syncpool.ConnectionRejected: If the server refuses to let it connect again.
        :raises ~syncpool.PoolClosed: If the pool has been closed.
        :raises ~syncpool.DeadlineExceeded: If the caller's deadline passes before `timeout`.
        """
        times_out_at = Clock.now() + checked.seconds_or_never("timeout", timeout)
        ends_at = within_deadline(times_out_at)
        left = math.inf if stop_after is None else stop_after
        may_read = True
        while left > 0 and not self._is_closed:
            try:
                note = self._next(ends_at, may_read)
            except BaseException:
                # `on_reconnect` has failed, or an interrupt may have dropped a notification.
                self._has_gap = True
                raise
            if note is not None:
                left -= 1
                yield note
            elif Clock.now() >= times_out_at:
                return
            elif Clock.now() >= ends_at:
                raise DeadlineExceeded("the deadline has passed, so the wait for notifications has ended")
            may_read = Clock.now() < ends_at

    def close(self) -> None:
        """Stop listening, and end `notifies`. Another thread or a signal handler may call this."""
        self._is_closed = True
        self._link.close()
        if self._handle is not self._owner:
            self._handle.close(None)

    def _next(self, ends_at: float, may_read: bool) -> Notify | None:
        """Return a notification, or None after a short while. Connect again if need be."""
        if not self._link.pool.is_current_process():  # a forked child listens for itself
            self._link, self._reading = Link(self._handle.local(), self._set_up), new_lock()
            self._has_gap = True
        try:
            if not self._reading.acquire(timeout=max(0.0, min(LOOK_AFTER, ends_at - Clock.now()))):
                return None  # another thread is reading
            link, until = self._link, min(ends_at, Clock.now() + LOOK_AFTER)
            if not self._is_closed:
                self._owner.local()  # which raises if the pool is closed
            self._has_gap |= not link.is_connected
            if not link.connect(until):
                return None
            if not self._has_gap:
                return self._read(link, until, may_read)
            self._has_gap = False
        finally:
            if is_held(self._reading):
                self._reading.release()
        if self._on_reconnect:
            self._on_reconnect()
        return None

    def _read(self, link: Link, until: float, may_read: bool) -> Notify | None:
        try:
            note = link.ask(partial(_receive, link, until if may_read else None))
        except psycopg.Error as error:
            if not link.is_closed:
                link.pool.reporter.log(
                    logging.WARNING, f"a listener has lost its connection: {one_line(error)}"
                )
            return None
        link.follow_pool()
        return note


def direct_options(options: Options, conninfo: str) -> Options:
    """Return a pool's options, with the parameters of `conninfo` over its own, and no pooler."""
    given = conninfo_to_dict(check_conninfo(conninfo))
    if not given.keys() & {"host", "hostaddr", "service"}:
        raise ValueError("listen()'s conninfo must name the server, as 'host=db port=5432' does")

    def arguments() -> dict[str, Any]:
        own = options.conninfo() if callable(options.conninfo) else options.conninfo
        kwargs = options.kwargs() if callable(options.kwargs) else options.kwargs
        merged = {**conninfo_to_dict(check_conninfo(own)), **kwargs}
        return {
            name: value for name, value in merged.items() if name not in ("host", "hostaddr", "port")
        } | given

    direct = copy(options)
    direct.conninfo, direct.kwargs, direct.route = "", arguments, Route(None)
    direct.resize(0, 1)
    return direct


def _listen(channels: Sequence[str], limit: float, session: Session) -> None:
    commands = sql.SQL(";").join(sql.SQL("listen {}").format(sql.Identifier(name)) for name in channels)
    protocol.execute(session.pgconn, commands.as_bytes(session.conn), Clock.now() + limit)
    session.last_response_at = Clock.now()


def _receive(link: Link, until: float | None, session: Session) -> Notify | None:
    """Return a notification that is in hand, or else one that comes by `until`. Raise for a dead link."""
    pgconn = session.pgconn
    if (found := pgconn.notifies()) is None and until is not None:
        is_readable = False
        with suppress(protocol.NoAnswer):
            is_readable = protocol.drive(
                pgconn, protocol.ready(pgconn, protocol.READABLE, lambda: link.is_closed), until
            )
        now = Clock.now()
        if is_readable:  # anything shows that the server is there
            pgconn.consume_input()
            session.last_response_at = now
            if session.pending_result and protocol.take_answer(pgconn, []):
                session.pending_result = None
        elif not session.pending_result and now >= session.last_response_at + PING_AFTER:
            session.send(b"")
        elif session.pending_result and now >= session.last_response_at + SILENCE:
            raise protocol.NoAnswer("the server did not answer in time")
        found = pgconn.notifies()
    if found is None:
        return None
    encoding = protocol.encoding(pgconn)
    return Notify(found.relname.decode(encoding), found.extra.decode(encoding), found.be_pid)
