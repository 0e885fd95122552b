"""Opens the sessions of one pool in one process: those that it lends, and those of its checks."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import psycopg
from psycopg.pq.abc import PGconn

from .._config.conninfo import has_own_connect
from .._config.options import Options
from .._runtime.bounded import BoundedCalls
from .._runtime.clock import Clock
from .._session.session import Session
from ..errors import ConnectionRejected
from . import connect
from .login import Logins
from .naming import with_name
from .refusals import is_out_of_slots
from .target import Target, build_target

#: Is told when the login has succeeded, and the set-up begins.
OnLogin = Callable[[PGconn], object]
#: Sees a session before anything is set on it, and raises if its server won't do.
Admit = Callable[[Session], object]
#: Is given the error of a server that is out of slots. Returns whether it has closed a connection to that.
MakeRoom = Callable[[Target, str], bool]
#: The server frees a slot a moment after its connection is closed.
EXIT_TIME = 0.005


class Dialer:
    def __init__(self, options: Options, name: str, make_room: MakeRoom = lambda *_: False) -> None:
        self._make_room = make_room
        self._options = options
        self._name = name
        self._logins = Logins(options)
        self._calls = BoundedCalls("syncpool-call", options.timeout)

    def read_target(self) -> Target:
        """Return the arguments for a connect. Where threads can start, this has a time limit."""
        options, began = self._options, Clock.now()
        if callable(options.conninfo) or callable(options.kwargs):
            what = "the function given as `conninfo` or `kwargs`"
            arguments = self._calls.call(what, partial(_read_arguments, options), what, options.max_size)
        else:
            arguments = _read_arguments(options)
        try:
            target = replace(build_target(*arguments, options), read_at=began)
        except (TypeError, ValueError) as error:
            raise ConnectionRejected(str(error)) from None
        # A class's own connect() may not take one more argument, or may pass that one itself.
        return target if has_own_connect(options.connection_class) else with_name(target, self._name)

    def open_session(self, target: Target, *, on_login: OnLogin, admit: Admit | None = None) -> Session:
        """Return a session that has been brought to its baseline, and is ready to lend."""
        session = self._open(target, admit, on_login)
        try:
            connect.bring_to_baseline(session, target, self._options)
        except BaseException:
            session.close()
            raise
        return session

    def open_bare(self, target: Target, admit: Admit | None = None) -> Session:
        """Return a session that has only logged in, for the pool's own questions."""
        return self._open(target, admit, None)

    def end_pauses(self) -> None:
        """Let every address that has refused a login be tried again at once."""
        self._logins.end_pauses()

    def _log_in(self, target: Target) -> psycopg.Connection[Any]:
        """Return a new connection. If the server is out of slots, have room made, and try again."""
        origin, limit = target.origin, Clock.now() + target.login_timeout
        while True:
            try:
                return (
                    origin.connect() if origin is not None and origin.connect else self._logins.log_in(target)
                )
            except psycopg.Error as error:
                if not (
                    is_out_of_slots(error) and Clock.now() < limit and self._make_room(target, str(error))
                ):
                    raise
            time.sleep(EXIT_TIME)

    def _open(self, target: Target, admit: Admit | None, on_login: OnLogin | None) -> Session:
        origin, conn = target.origin, self._log_in(target)
        try:
            if on_login:
                on_login(conn.pgconn)
            session = connect.new_session(conn, target, self._options)
            session.login_notes = None if origin is None else origin.notes
            if admit:
                admit(session)
        except BaseException:
            conn.pgconn.finish()
            raise
        return session


def _read_arguments(options: Options) -> tuple[object, object]:
    conninfo, kwargs = options.conninfo, options.kwargs
    return conninfo() if callable(conninfo) else conninfo, kwargs() if callable(kwargs) else kwargs
