"""Checks of what users pass in, and the checked options of one pool."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping
from decimal import Decimal
from inspect import iscoroutinefunction, isgeneratorfunction
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_origin

import psycopg

from .conninfo import check_kwargs

MAX_SECONDS = 10**9
MAX_COUNT = 100_000
MAX_SETTINGS = 500
MAX_SETTING_LENGTH = 100_000
MAX_NAME_LENGTH = 200
MAX_PATTERNS = 100
#: Enough for the longest label with every character escaped.
MAX_PATTERN_LENGTH = 3 * MAX_NAME_LENGTH

# `uuid` is imported where it is needed, since it would slow the package's import.
if TYPE_CHECKING:
    from uuid import UUID

Settings = Mapping[str, "str | int | float | bool | Decimal | UUID"]
Pooler = Literal["transaction", "session"]
_Callback = TypeVar("_Callback")
_Hook = Callable[[Any], object] | None


class Route:
    """What stands between a pool and its server, as the option `pooler` says, and what follows from that."""

    def __init__(self, pooler: Pooler | None) -> None:
        self.pooler = pooler
        #: Statements may wait in a pooler's queue, and what it reports may be another server's greeting.
        self.has_pooler = pooler is not None
        #: Each transaction may get another of the server's sessions, which other clients use too.
        self.shares_sessions = pooler == "transaction"


class Options:
    """The checked options of one pool. `given` has the arguments of `ConnectionPool`."""

    def __init__(self, given: SimpleNamespace) -> None:
        self.min_size, self.max_size = sizes(given.min_size, given.max_size)
        #: `min_size` was given, so it holds even for a pool that nobody uses.
        self.is_min_size_given = given.min_size is not None
        self.connection_class = _connection_class(given.connection_class)
        conninfo, kwargs, workers = given.conninfo, given.kwargs, given.num_workers
        self.conninfo: str | Callable[[], str] = (
            callback("conninfo", conninfo) if callable(conninfo) else conninfo
        )
        self.kwargs: Mapping[str, Any] | Callable[[], Mapping[str, Any]] = (
            callback("kwargs", kwargs)
            if callable(kwargs)
            else check_kwargs({} if kwargs is None else kwargs, self.connection_class)
        )
        reset_session = _reset_mode(given.reset_session)
        self.route = Route(_pooler_mode(given.pooler, reset_session, given.reset))
        self.reset_session = False if self.route.shares_sessions else reset_session
        self.timeout = seconds("timeout", given.timeout)
        self.max_waiting = count("max_waiting", given.max_waiting)
        self.queue_target = _queue_target(given.queue_target)
        self.label_limits = _label_limits(given.label_limits)
        self.max_idle = seconds_or_never("max_idle", given.max_idle)
        self.max_lifetime = seconds_or_never("max_lifetime", given.max_lifetime, zero=False)
        self.ping_after = seconds("ping_after", given.ping_after)
        self.settings = session_settings(given.settings)
        self.leak_threshold = seconds_or_never("leak_threshold", given.leak_threshold, zero=False)
        self.leak_stacks = flag("leak_stacks", given.leak_stacks)
        self.configure: _Hook = callback("configure", given.configure)
        self.check: _Hook = callback("check", given.check)
        self.reset: _Hook = callback("reset", given.reset)
        #: The reset can travel with a loan's last statement.
        self.resets_inline = self.reset_session is True and self.reset is None
        self.reconnect_timeout = seconds("reconnect_timeout", given.reconnect_timeout)
        self.reconnect_failed: _Hook = callback("reconnect_failed", given.reconnect_failed)
        self.num_workers = sys.maxsize if workers is None else count("num_workers", workers, 1)

        # An integration may change these two, before the pool's first use.
        #: With this many idle, a connection that nobody is waiting for is closed. It is 0 in a null pool.
        self.most_idle: int = given.most_idle
        #: Stands for the database in a scope. A router's pools share one, as do those of a Django alias.
        self.family = object()

    def sizes(self) -> tuple[int, int]:
        return self.min_size, self.max_size

    def resize(self, min_size: int, max_size: int) -> None:
        # In one step, as another call may race.
        vars(self).update(min_size=min_size, max_size=max_size, is_min_size_given=True)


def seconds(name: str, value: object, *, zero: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number of seconds, such as 5 or 0.5, not {_describe(value)}")
    if not 0 <= value <= MAX_SECONDS:  # also false of NaN
        raise ValueError(f"{name} must be a finite number of seconds, from 0 to {MAX_SECONDS:,}, not {value}")
    if not (value or zero):
        raise ValueError(f"{name} must be more than 0 seconds")
    return float(value)


def seconds_or_never(name: str, value: object, *, zero: bool = True) -> float:
    return math.inf if value is None else seconds(name, value, zero=zero)


def count(name: str, value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {_describe(value)}")
    if not least <= value <= MAX_COUNT:
        raise ValueError(f"{name} must be from {least} to {MAX_COUNT:,}, not {value}")
    return value


def sizes(min_size: object, max_size: object) -> tuple[int, int]:
    low = 1 if min_size is None else count("min_size", min_size)
    if max_size is None:
        return low, (low if min_size else 10)
    high = count("max_size", max_size, least=1)
    if low > high:
        raise ValueError(f"min_size ({low}) is above max_size ({high}): lower the one or raise the other")
    return low, high


def _queue_target(value: object) -> float:
    target = seconds_or_never("queue_target", value)
    if not target:
        raise ValueError("queue_target must be more than 0 seconds, such as 0.1. None turns it off.")
    return target


def _label_limits(value: object) -> dict[str, int]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise TypeError(
            f"label_limits must be a dict, such as {{'GET /reports/*': 2}}, not {type(value).__name__}"
        )
    if len(value) > MAX_PATTERNS:
        raise ValueError(f"label_limits has {len(value)} entries, and the limit is {MAX_PATTERNS}")
    for pattern in value:
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern in label_limits must be a str, not {_describe(pattern)}")
        if not 0 < len(pattern) <= MAX_PATTERN_LENGTH:
            raise ValueError(f"a pattern in label_limits must have 1 to {MAX_PATTERN_LENGTH} characters")
    return {pattern: count(f"label_limits[{pattern!r}]", most, 1) for pattern, most in value.items()}


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {_describe(value)}")
    return value


def _reset_mode(value: object) -> bool | Literal["discard"]:
    if value == "discard":
        return "discard"
    if not isinstance(value, bool):
        raise ValueError(f"reset_session must be True, False or 'discard', not {_describe(value)}")
    return value


def _pooler_mode(value: Any, reset_session: object, reset: object) -> Pooler | None:
    if value not in (None, "transaction", "session"):
        raise ValueError(
            f"pooler must be 'transaction', 'session' or None, not {_describe(value)}. "
            "For a pooler in statement mode, pass 'transaction'."
        )
    if value == "transaction" and (reset_session == "discard" or reset is not None):
        option = "reset" if reset is not None else "reset_session='discard'"
        raise ValueError(
            f"{option} can't work with pooler='transaction': after a transaction, the server's session "
            "belongs to another client"
        )
    mode: Pooler | None = value
    return mode


def short_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {_describe(value)}")
    if len(value) > MAX_NAME_LENGTH:
        raise ValueError(f"{name} has {len(value)} characters, and the limit is {MAX_NAME_LENGTH}")
    return value


def callback(name: str, value: _Callback) -> _Callback:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function, not a value of type {type(value).__name__}")
    if iscoroutinefunction(value):
        raise TypeError(f"{name} is an async function, and syncpool is synchronous: use a plain `def`")
    return value


def plain_function(name: str, value: _Callback) -> _Callback:
    if value is None:
        raise TypeError(f"{name} must be a function, not None")
    if isgeneratorfunction(value):
        raise TypeError(f"{name} is a generator, so calling it would run none of its code: use `return`")
    return callback(name, value)


def session_settings(value: object) -> dict[str, str]:
    """Return each setting as the text for the server. No error quotes a value: it may be secret."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise TypeError(
            f"settings must be a dict, such as {{'statement_timeout': '5s'}}, not {type(value).__name__}"
        )
    if len(value) > MAX_SETTINGS:
        raise ValueError(f"settings has {len(value)} entries, and the limit is {MAX_SETTINGS}")
    checked = {}
    for name, setting in value.items():
        if not short_text("a name in settings", name):
            raise ValueError("a name in settings is empty")
        if not isinstance(setting, (str, int, float, Decimal)) and not _is_uuid(setting):
            raise TypeError(
                f"settings[{name!r}] must be a str, number, bool or UUID, not {type(setting).__name__}: "
                "write it as the text that SHOW would give"
            )
        if isinstance(setting, bool):
            setting = "on" if setting else "off"
        # str() of a member of a str-based Enum is its name, where its value is what is meant.
        text = str.__str__(setting) if isinstance(setting, str) else format(setting)
        if len(text) > MAX_SETTING_LENGTH:
            raise ValueError(f"settings[{name!r}] is over the limit of {MAX_SETTING_LENGTH:,} characters")
        both = name + text
        if "\0" in both or both.encode(errors="ignore").decode() != both:
            raise ValueError(
                f"settings[{name!r}] holds a NUL or a lone surrogate, which PostgreSQL can't store"
            )
        # Each transaction starts afresh on these three, so it is their defaults that are meant.
        is_mode = name.lower() in ("transaction_isolation", "transaction_read_only", "transaction_deferrable")
        checked[f"default_{name}" if is_mode else name] = text
    return checked


def _is_uuid(value: object) -> bool:
    from uuid import UUID

    return isinstance(value, UUID)


def _connection_class(value: Any) -> type[psycopg.Connection[Any]]:
    cls = get_origin(value) or value  # Connection[DictRow] stands for Connection
    if isinstance(cls, type) and issubclass(cls, psycopg.AsyncConnection):
        raise TypeError("connection_class is async, and syncpool is synchronous: use psycopg.Connection")
    if not (isinstance(cls, type) and issubclass(cls, psycopg.Connection)):
        raise TypeError("connection_class must be psycopg.Connection or a subclass of it")
    return cls


def _describe(value: object) -> str:
    if isinstance(value, str) and any(mark in value for mark in ":=@"):
        return "text that looks like a conninfo"  # which may hold a password
    if value is None or isinstance(value, (str, int, float)):
        return f"{value!r:.40}"
    return f"a value of type {type(value).__name__}"
