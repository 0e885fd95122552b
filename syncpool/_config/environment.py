"""Makes a pool from environment variables, for `ConnectionPool.from_env`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .text import closest_option, is_unset, keys_at_fault, parse_kwargs, parse_option

_Pool = TypeVar("_Pool")

DEFAULT_PREFIX = "SYNCPOOL"
#: Flask's keys for replicas. A script that shares the app's environment uses the primary alone.
_REPLICA_KEYS = ("replicas", "max_lag", "replica_cookie", "replica_fallback")
#: The demo's variable, and the one that the Django backend sets for its test runner's processes.
_NOT_OPTIONS = ("SYNCPOOL_DEMO_URL", "SYNCPOOL_UNDER_TEST")
_FAILOVER_OPTIONS = ("check_interval", "grace")


def pool_from_environment(
    make: Callable[..., _Pool], types: Mapping[str, str], prefix: str, defaults: Mapping[str, Any]
) -> _Pool:
    """Return `make(**options)`. `types` has the annotation of each option that it takes."""
    if not (isinstance(prefix, str) and re.fullmatch(r"\w*[^\W_]", prefix)):
        raise ValueError("prefix must be a name such as 'REPORTS', with no underscore at its end")
    options = _read(types, prefix)
    keys = {option: f"{prefix}_{option.upper()}" for option in options}
    if "url" not in options and prefix == DEFAULT_PREFIX and not is_unset(os.environ.get("DATABASE_URL", "")):
        options["url"], keys["url"] = os.environ["DATABASE_URL"].strip(), "DATABASE_URL"
    if "url" in options:
        options["conninfo"] = options.pop("url")
    elif "conninfo" not in defaults:
        names = f"DATABASE_URL or {prefix}_URL" if prefix == DEFAULT_PREFIX else f"{prefix}_URL"
        raise ValueError(f"the database's address is not set: export {names} with a 'postgresql://' URL")
    for option, value in options.items():
        if isinstance(value, Mapping) and isinstance(defaults.get(option), Mapping):
            options[option] = {**defaults[option], **value}
    try:
        return make(**{**defaults, **options})
    except (TypeError, ValueError) as error:
        blamed = keys_at_fault(error, {**dict.fromkeys(defaults, ""), **keys})
        if not blamed:
            raise
        raise ValueError(f"bad {blamed}: {error}") from None


def _read(types: Mapping[str, str], prefix: str) -> dict[str, Any]:
    known = {**types, "url": "str", "failover": "bool"}
    can_fail_over = "grace" in types
    options: dict[str, Any] = {}
    for key, text in sorted(os.environ.items()):  # a whole dict sorts before its entries
        if not key.upper().startswith(f"{prefix.upper()}_") or key in _NOT_OPTIONS:
            continue
        name, nested, entry = key[len(prefix) + 1 :].partition("__")
        option = name.lower()
        if option in _REPLICA_KEYS or is_unset(text):
            continue
        if option in _FAILOVER_OPTIONS and not can_fail_over:
            raise ValueError(f"{key} is an option of FailoverPool: call FailoverPool.from_env()")
        if option not in known or not key.startswith(f"{prefix}_{option.upper()}"):
            raise ValueError(
                f"the environment has an unknown variable, {key!r}. {_advice(option, known, prefix)}"
            )
        if not nested:
            options[option] = parse_option(key, text, known[option])
        elif known[option].startswith(("Settings", "Mapping")) and isinstance(
            options.setdefault(option, {}), dict
        ):
            if option == "label_limits":  # labels are case-sensitive
                options[option][entry] = parse_option(key, text, "int")
            else:
                options[option][entry.lower()] = text
        else:
            raise ValueError(f"{key!r} names an entry of {prefix}_{name}, which is not a dict")
    failover = options.pop("failover", False)
    if not isinstance(failover, bool):
        raise ValueError(f"{prefix}_FAILOVER must be true or false")
    if failover and not can_fail_over:
        raise ValueError(
            f"{prefix}_FAILOVER is on, and this pool can't fail over: call FailoverPool.from_env()"
        )
    if isinstance(kwargs := options.get("kwargs"), Mapping):
        options["kwargs"] = parse_kwargs(f"{prefix}_KWARGS", kwargs)
    return options


def _advice(option: str, known: Mapping[str, str], prefix: str) -> str:
    """Return a sentence on what to write in place of an unknown variable."""
    if meant := closest_option(option, [*known, *_FAILOVER_OPTIONS, *_REPLICA_KEYS]):
        return f"Did you mean {prefix}_{'URL' if meant == 'conninfo' else meant.upper()}?"
    return (
        f"The variables are {prefix}_URL and the pool's options in capitals. "
        f"A second database needs a prefix that doesn't start with {prefix}_."
    )
