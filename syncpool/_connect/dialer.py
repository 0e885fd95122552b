"""Opens the sessions of one pool in one process: those that it lends, and those of its checks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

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
from .target import Target, build_target

#: Is told when the login has succeeded, and the set-up begins.
OnLogin = Callable[[PGconn], object]
#: Sees a session before anything is set on it, and raises if its server won't do.
Admit = Callable[[Session], object]


class Dialer:
    def __init__(self, options: Options, name: str) -> None:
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

    def _open(self, target: Target, admit: Admit | None, on_login: OnLogin | None) -> Session:
        origin = target.origin
        conn = origin.connect() if origin is not None and origin.connect else self._logins.log_in(target)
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
