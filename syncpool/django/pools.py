"""The pools of each alias, which all threads share: one for each set of connection parameters.

An engine may choose the parameters for each thread, and Django's test runner changes ``DATABASES`` in place.
So a pool serves only what it was made from. There is no lock here, since none can be trusted after a fork.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from operator import itemgetter
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from django.db.backends.postgresql.base import DatabaseWrapper

from .. import ConnectionPool, Router
from .._routing.router import set_family
from .._runtime.clock import Clock
from . import config, requests

Params = dict[str, Any]

#: The most pools of one alias, and the seconds for which one of several may go unused.
MAX_POOLS, MAX_UNUSED = 16, 60.0
_POOL_SETTINGS = itemgetter("NAME", "USER", "HOST", "PORT", "OPTIONS")

_entries: dict[str, list[Entry]] = {}
#: The database and the ``NAME`` of each pool and router, even if it is closed and only has loans out.
_databases: WeakKeyDictionary[ConnectionPool[Any] | Router[Any], tuple[str | None, str]] = WeakKeyDictionary()


class Entry:
    """A pool, with its router if it has one, and what they were made from."""

    def __init__(self, wrapper: DatabaseWrapper, params: Params, ask: Callable[[Any], Params]) -> None:
        self.source, self.used_at = wrapper.settings_dict, Clock.now()
        frozen = type(wrapper)(_snapshot(wrapper.settings_dict), wrapper.alias)
        frozen.settings_dict = _snapshot(wrapper.settings_dict)  # an engine's __init__ may rewrite them
        vars(frozen).update(timezone=wrapper.timezone, timezone_name=wrapper.timezone_name)
        self.settings, self.key, self.params = _settings(frozen), _key(params), dict(params)
        fixed = frozen.settings_dict["PASSWORD"] or frozen.settings_dict["OPTIONS"].get("password")
        #: Whether the pool's password needs no trial: it is the one in the settings, or has passed one.
        self._is_accepted = params.get("password") == fixed
        key, latest = self.key, self.params  # the pool's threads must not keep the entry alive

        def arguments() -> Params:
            """Ask for a password that rotates. A choice that depends on the thread can't be made here."""
            with suppress(Exception):
                fresh = latest if latest.get("password") == fixed else ask(frozen)
                if fresh.get("password") != fixed and _key(fresh) == key:
                    return fresh
            return latest

        made = config.make_pool(frozen, params, arguments)
        set_family(made, requests.family(wrapper.alias))
        self.router = made if isinstance(made, Router) else None
        self.pool: ConnectionPool[Any] = made.pool if isinstance(made, Router) else made
        _databases[made] = _databases[self.pool] = params.get("dbname"), frozen.settings_dict["NAME"]

    def log_in(self, wrapper: DatabaseWrapper, params: Params) -> None:
        """Try a new password on the server, since an idle connection would let a wrong one in."""
        if (password := params.get("password")) != self.params.get("password") or not self._is_accepted:
            config.try_login(wrapper, params)
            self.params["password"], self._is_accepted = password, True

    def close(self, alias: str) -> None:
        """Close the idle connections now, and the others as they come back."""
        with suppress(ValueError):  # another thread has been first
            _entries[alias].remove(self)
            (self.router or self.pool).close(None)


def entry_for(wrapper: DatabaseWrapper, params: Params, ask: Callable[[Any], Params]) -> Entry:
    """Return the pool for these parameters. `ask` gets them from a wrapper, on one of the pool's threads."""
    alias, settings, now = wrapper.alias, _settings(wrapper), Clock.now()
    entries = _entries.setdefault(alias, [])
    if len(known := entries.copy()) == 1:
        entry = known[0]
        if entry.params == params and entry.settings == settings and not entry.pool.closed:
            entry.used_at = now
            return entry
    key = _key(params)

    def find() -> list[Entry]:
        return [e for e in entries.copy() if (e.key, e.settings) == (key, settings) and not e.pool.closed]

    while not (found := find()):
        entries.append(made := Entry(wrapper, params, ask))
        settings = made.settings  # another thread may have changed them meanwhile, as the test runner does
    entry = found[0]  # of threads that race, all take the first one's pool
    entry.used_at = now
    others = sorted((each for each in entries.copy() if each is not entry), key=lambda each: -each.used_at)
    for number, other in enumerate(others, 2):
        is_outdated = other.source is wrapper.settings_dict and other.settings != settings
        if other in found or other.pool.closed or is_outdated or now - other.used_at > MAX_UNUSED:
            other.close(alias)
        elif number > MAX_POOLS:
            _warn_once(alias, ", ".join(sorted(name for name in key if key[name] != other.key.get(name))))
            other.close(alias)
    return entry


def close_alias(alias: str) -> None:
    for entry in _entries.get(alias, []).copy():
        entry.close(alias)


def close_database(name: str) -> None:
    """Close every pool on a database of this name, and cut other threads' loans."""
    for reference in _databases.keyrefs():
        if (pool := reference()) is not None and name in _databases[pool]:
            pool.close(0)


def _settings(wrapper: DatabaseWrapper) -> tuple[object, ...]:
    return wrapper.timezone_name, _POOL_SETTINGS(wrapper.settings_dict)


def _key(params: Params) -> Params:
    return {name: _comparable(value) for name, value in params.items() if name != "password"}


def _comparable(value: Any) -> object:
    """Return what a class or a function is made of. django-prometheus makes a cursor class for each call."""
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return value.__code__, value.__defaults__, [cell for name, cell in cells if name != "__class__"]
    if isinstance(value, type) and "<locals>" in value.__qualname__:
        return [*map(_comparable, (value.__qualname__, *value.__bases__, *vars(value).values()))]
    return value


def _snapshot(value: Any) -> Any:
    """Copy the dicts alone: a deep copy of a callback would not equal the original."""
    return {key: _snapshot(item) for key, item in value.items()} if isinstance(value, dict) else value


@cache
def _warn_once(alias: str, differences: str) -> None:
    logging.getLogger("syncpool").warning(
        f"DATABASES[{alias!r}] has needed over {MAX_POOLS} pools, so connections are closed before they can "
        f"be reused. They differ in {differences or 'OPTIONS'}. Set what varies with use_settings(), or give "
        "each database an alias."
    )
