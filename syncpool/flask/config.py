"""Makes a pool from an app's configuration, where any value may be a string from the environment."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import ConnectionPool, FailoverPool, Router, deadline
from .._config.text import keys_at_fault, option_types, parse_deadline, read_options
from ..pool import handle_of

_OWN_FLAGS = {"failover": False, "replica_cookie": True, "replica_fallback": True}
_OWN = {"url": "str", "replicas": "list", "max_lag": "float", "deadline": "float | None"}
_OWN |= dict.fromkeys(_OWN_FLAGS, "bool")


class Database:
    """What one extension has in one app."""

    def __init__(
        self, made: ConnectionPool[Any] | Router[Any], fallback: bool = True, cookie: str | None = None
    ) -> None:
        self.pool: ConnectionPool[Any] = made.pool if isinstance(made, Router) else made
        self.router = made if isinstance(made, Router) else None
        self.handle = handle_of(self.pool)
        self.family = self.handle.options.family
        self.fallback = fallback
        #: The cookie's name, if there is to be one.
        self.cookie = cookie


def make_database(config: Mapping[str, Any], prefix: str) -> Database:
    """Return the pool that the keys with this prefix describe, with its replicas if it has any."""
    options = read_options(config, prefix, option_types(ConnectionPool) | option_types(FailoverPool) | _OWN)
    options.pop("deadline", None)  # for `read_deadline`
    url = options.pop("url", None)
    if url is None:
        raise ValueError(
            f"{prefix}_URL is not set in app.config. Give it a 'postgresql://' URL before init_app(), or "
            f"export FLASK_{prefix}_URL and call app.config.from_prefixed_env()."
        )
    flags = {name: options.pop(name, default) for name, default in _OWN_FLAGS.items()}
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise ValueError(f"{prefix}_{name.upper()} must be true or false")
    failover, routed = flags["failover"], options.get("replicas") not in (None, [], ())
    if not routed:  # so that development needs no other configuration than production
        options = {name: value for name, value in options.items() if name not in _OWN}
    if not (failover or routed):
        for option in sorted(options.keys() - option_types(ConnectionPool).keys()):
            raise ValueError(
                f"{prefix}_{option.upper()} works only with {prefix}_FAILOVER = True, or replicas"
            )
    try:
        if not routed:
            return Database((FailoverPool if failover else ConnectionPool)(url, **options))
        router: Router[Any] = Router(url, **options)
    except (TypeError, ValueError) as error:
        keys = {option: f"{prefix}_{option.upper()}" for option in ("url", *options)}
        raise ValueError(f"bad {keys_at_fault(error, keys)}: {error}") from None
    cookie_name = f"{prefix.lower()}_position" if flags["replica_cookie"] else None
    return Database(router, flags["replica_fallback"], cookie_name)


def read_deadline(config: Mapping[str, Any], prefix: str) -> deadline | None:
    """Return the deadline for each request that the key with this prefix sets, if it sets one."""
    key = f"{prefix}_DEADLINE"
    seconds = parse_deadline(key, config.get(key))
    return None if seconds is None else deadline(seconds)
