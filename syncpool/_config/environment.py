"""Makes a pool from environment variables, for `ConnectionPool.from_env`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .text import is_unset, keys_at_fault, read_options

_Pool = TypeVar("_Pool")

DEFAULT_PREFIX = "SYNCPOOL"
#: Flask's keys for replicas. A script that shares the app's environment uses the primary alone.
_REPLICA_KEYS = ("REPLICAS", "MAX_LAG", "REPLICA_COOKIE", "REPLICA_FALLBACK")
#: The demo's variable, and the one that the Django backend sets for its test runner's processes.
_NOT_OPTIONS = ("SYNCPOOL_DEMO_URL", "SYNCPOOL_UNDER_TEST")
_FAILOVER_TYPES = {"failover": "bool", "check_interval": "float", "grace": "float"}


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
    ignored = {*_NOT_OPTIONS, *(f"{prefix}_{name}" for name in _REPLICA_KEYS)}
    variables = {
        key: text
        for key, text in os.environ.items()
        if not (key.partition("__")[0] in ignored or is_unset(text))
    }
    options = read_options(variables, prefix, {**_FAILOVER_TYPES, **types, "url": "str"})
    if not isinstance(options.get("failover", False), bool):
        raise ValueError(f"{prefix}_FAILOVER must be true or false")
    if "grace" in types or not options.get("failover"):
        options.pop("failover", None)
    for option in sorted(options.keys() - {*types, "url"}):
        raise ValueError(f"{prefix}_{option.upper()} needs a FailoverPool: call FailoverPool.from_env()")
    return options
