"""Logs in to a server, and says what kind of failure it was if that doesn't work.

Every login of a pool comes through here, those of its checks too. So this is where an address that has
refused one is left alone for a while.
"""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import psycopg

from .._config.conninfo import LIBPQ_KEYWORDS, has_own_connect
from .._config.options import Options
from .._runtime.backoff import jitter
from .._runtime.bounded import BoundedCalls
from .._runtime.clock import Clock
from .._runtime.locks import new_lock
from .._session.configuring import connect_recording
from ..errors import ConnectionRejected, one_line
from . import addresses, refusals
from .addresses import Address
from .login_pause import LoginPause
from .target import Target

#: The most addresses or names of which one pool keeps a record.
MAX_RECORDS = 256

#: host, hostaddr and port.
Where = tuple[str, ...]
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class LoginRefused(ConnectionRejected):
    """A login was refused, and its address won't be tried again until a pause is over."""


class LoginPaused(LoginRefused):
    """No login was tried, because that pause is still running."""


class Logins:
    """Makes the logins of one pool in one process, and keeps what they have shown."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._lookups = BoundedCalls("syncpool-call", options.timeout)
        self._lock = new_lock()
        # The lock guards all that follows.
        self._pauses: dict[Where, LoginPause] = {}

    def end_pauses(self) -> None:
        """Let every address be tried again at once."""
        with self._lock:
            self._pauses.clear()

    def log_in(self, target: Target) -> psycopg.Connection[Any]:
        """Return a new connection. Raise `ConnectionRejected` for a refusal that waiting won't cure."""
        failures: list[psycopg.Error] = []
        for route in self._routes(target, failures.append):
            try:
                return self._log_in_unless_paused(target, route)
            except psycopg.Error as error:
                failures.append(error.with_traceback(None))
        raise _summary(failures)

    def _routes(self, target: Target, failed: Callable[[psycopg.Error], object]) -> Iterator[dict[str, str]]:
        """Yield, for each address in the order of libpq's rules, the arguments that lead to it alone.

        psycopg could go through them itself, but with no limit on a lookup, and one error for them all.
        """
        entries: list[Address] = []
        # A connect() of the user's own may mean something else by `host`.
        if not has_own_connect(self._options.connection_class):
            with suppress(ValueError):  # psycopg names what is wrong with the lists
                entries = addresses.entries(target)
        if len(entries) <= 1 and not any(map(_is_name, entries)):
            yield {}
            return
        is_random = target.effective.get("load_balance_hosts") == "random"
        order: Callable[[list[Address]], list[Address]] = (
            (lambda items: jitter.sample(items, len(items))) if is_random else list
        )
        prefers_standby = target.effective.get("target_session_attrs") == "prefer-standby"
        for wanted in (
            [{"target_session_attrs": kind} for kind in ("standby", "any")] if prefers_standby else [{}]
        ):
            for entry in order(entries):
                try:
                    found = self._look_up(entry) if _is_name(entry) else [entry]
                except psycopg.Error as error:
                    failed(error.with_traceback(None))
                    continue
                for address in order(found):
                    yield {"host": address.host, "hostaddr": address.ip, "port": address.port, **wanted}

    def _look_up(self, entry: Address) -> list[Address]:
        what = f"the lookup of {entry.host!r}"
        return self._lookups.call(entry, partial(addresses.look_up, entry), what, self._options.max_size)

    def _log_in_unless_paused(self, target: Target, route: dict[str, str]) -> psycopg.Connection[Any]:
        where = tuple((target.effective | route).get(key, "") for key in ("host", "hostaddr", "port"))
        credentials = _fingerprint(target)
        with self._lock:
            pause = self._pauses.get(where)
            if pause and (left := pause.remaining(credentials, Clock.now())):
                raise LoginPaused(f"{pause.message} (The next login is in {left:.1f} s.)")
        kwargs: dict[str, Any] = {**target.kwargs, **route}
        cls = self._options.connection_class
        connect = partial(connect_recording, cls) if has_own_connect(cls) else cls.connect
        try:
            conn = connect(target.conninfo, **kwargs)
        except psycopg.Error as error:
            # A copy, without the traceback and the `pgconn`: both hold the password.
            failure = type(error)(one_line(error))
            cause = refusals.cause_of(error)
        else:
            with self._lock:
                self._pauses.pop(where, None)
            return conn
        if cause == refusals.TEMPORARY:
            raise failure
        advice = "" if cause == refusals.UNKNOWN else " Correct the connection settings."
        message = f"{cause}.{advice} In full: {failure}"
        with self._lock:
            _record(self._pauses, where, LoginPause()).refused(message, credentials, Clock.now())
        raise LoginRefused(message) from failure


def _is_name(entry: Address) -> bool:
    """Return whether the entry's host must be looked up."""
    with suppress(ValueError):
        ipaddress.ip_address(entry.host)
        return False
    return entry.needs_lookup


def _fingerprint(target: Target) -> int:
    """Return a hash that changes with the arguments, the password variable, or a file that libpq reads."""
    given = target.effective | {key: str(target.kwargs[key]) for key in LIBPQ_KEYWORDS & target.kwargs.keys()}
    paths = [given.get(key, "") for key in ("passfile", "sslcert", "sslkey", "sslrootcert")]
    if "service" in given:
        paths.append(os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf"))
    files = []
    for path in filter(None, paths):
        with suppress(OSError):
            stat = os.stat(path)
            files.append((path, stat.st_ino, stat.st_size, stat.st_mode, stat.st_ctime_ns))
    return hash((target.conninfo, frozenset(given.items()), os.environ.get("PGPASSWORD"), *files))


def _record(records: dict[_Key, _Value], key: _Key, default: _Value) -> _Value:
    """Return the key's record, which is `default` if it is new. Drop the oldest if there are too many."""
    if key not in records and len(records) >= MAX_RECORDS:
        del records[next(iter(records))]
    return records.setdefault(key, default)


def _summary(failures: list[psycopg.Error]) -> psycopg.Error:
    """Return one error for all the addresses that were tried."""
    if len(failures) == 1:
        return failures[0]
    refused = [failure for failure in failures if isinstance(failure, LoginRefused)]
    others = [failure for failure in failures if failure not in refused]
    if not refused:
        return type(others[-1])("; ".join(dict.fromkeys(map(str, others))))
    first = min(refused, key=lambda failure: isinstance(failure, LoginPaused))
    if not others:
        return first
    # The others are not paused, so the next attempt is paced like any in an outage.
    error = ConnectionRejected("; ".join(dict.fromkeys(map(str, [first, *others]))))
    error.__cause__ = first.__cause__
    return error
