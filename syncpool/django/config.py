"""Turns an entry of ``DATABASES`` into a pool, and refuses what can't work."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db.backends.postgresql.base import DatabaseWrapper

from .. import ConnectionPool, FailoverPool

_ADDRESS = "use NAME, USER, PASSWORD, HOST, PORT and OPTIONS, which the test runner and dbshell read too"
_RESERVED = {
    "conninfo": _ADDRESS,
    "kwargs": _ADDRESS,
    "open": "the pool opens on first use, in each process",
    "close_returns": "closing Django's connection always returns it",
}
_UTC = {"utc", "uct", "gmt", "universal", "zulu"}


def refusal(wrapper: DatabaseWrapper, problem: str) -> ImproperlyConfigured:
    return ImproperlyConfigured(f"DATABASES[{wrapper.alias!r}]: {problem}")


def pool_options(wrapper: DatabaseWrapper) -> Mapping[str, Any]:
    given = wrapper.settings_dict["OPTIONS"].get("pool")
    if given is None or isinstance(given, bool):
        return {}
    if not isinstance(given, Mapping):
        raise refusal(wrapper, f"OPTIONS['pool'] must be a dict, True or False, not {type(given).__name__}")
    return given


def shares_sessions(wrapper: DatabaseWrapper) -> bool:
    """True where each transaction, and each statement outside one, may get another server session."""
    return pool_options(wrapper).get("pooler") == "transaction"


def check_max_age(wrapper: DatabaseWrapper) -> None:
    if (age := wrapper.settings_dict.get("CONN_MAX_AGE", 0)) != 0:
        raise refusal(
            wrapper,
            f"CONN_MAX_AGE is {age!r}. Pooling doesn't support persistent connections. Each thread would "
            "keep one from the others: set it to 0, and limit their age with OPTIONS['pool']['max_lifetime']",
        )


def make_pool(wrapper: DatabaseWrapper) -> ConnectionPool[Any]:
    """The pool keeps `wrapper`, whose settings must never change, and asks it for each connect."""
    options = {"name": wrapper.alias, **pool_options(wrapper)}
    for name, reason in _RESERVED.items():
        if name in options:
            raise refusal(wrapper, f"OPTIONS['pool'] can't have {name!r}: {reason}")
    failover = options.pop("failover", False)
    if not isinstance(failover, bool):
        raise refusal(wrapper, f"OPTIONS['pool']['failover'] must be True or False, not {failover!r:.40}")
    for name in ("check_interval", "grace"):
        if name in options and not failover:
            raise refusal(wrapper, f"OPTIONS['pool'] has {name!r}, which needs 'failover': True beside it")
    if wrapper.settings_dict.get("CONN_HEALTH_CHECKS"):
        options.setdefault("ping_after", 0)
    options["settings"] = _session_settings(wrapper, options.get("settings"))

    def connect_arguments() -> dict[str, Any]:
        return {**wrapper.get_connection_params(), "autocommit": True}

    pool_class: type[ConnectionPool[Any]] = FailoverPool if failover else ConnectionPool
    try:
        # A function is checked only at a connect, so a pool that is never opened checks its present answer.
        pool_class(kwargs=connect_arguments(), **options)
        return pool_class(kwargs=connect_arguments, close_returns=True, **options)
    except (TypeError, ValueError) as error:
        raise refusal(wrapper, f"the pool refused OPTIONS. {error}") from None


def _session_settings(wrapper: DatabaseWrapper, given: object) -> object:
    """Add the time zone and the role, so that each reset restores them."""
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        return given  # for the pool to refuse
    zone, role = wrapper.timezone_name, wrapper.settings_dict["OPTIONS"].get("assume_role")
    ours = {"timezone": (zone, "TIME_ZONE"), "role": (role, "OPTIONS['assume_role']")}
    for name, value in given.items():
        wanted, source = ours.get(str(name).lower(), (None, ""))
        if wanted and value != wanted:
            raise refusal(
                wrapper,
                f"OPTIONS['pool']['settings'] has {name!r}, which Django needs to be {wanted!r}: "
                f"remove it, and use {source}",
            )
    if not shares_sessions(wrapper):
        return {**given, **{name: value for name, (value, _) in ours.items() if value}}
    if role:
        raise refusal(
            wrapper,
            "assume_role can't work with pooler='transaction', since queries outside atomic() would run as "
            "the login role. Remove it, and run: ALTER ROLE <login> SET role = <role>",
        )
    return given


def check_time_zone(wrapper: DatabaseWrapper, found: str | None) -> None:
    """For a session that isn't ours to set. Django takes each timestamp to be in the zone that it wants."""
    wanted = wrapper.timezone_name
    if wanted and _canonical(found or "") != _canonical(wanted):
        raise refusal(
            wrapper,
            f"Django needs the time zone {wanted!r} and the server's is {found!r}, which can't be changed "
            f"with pooler='transaction'. Run ALTER ROLE <login> SET timezone = '{wanted}', and restart "
            "the pooler",
        )


def _canonical(zone: str) -> str:
    zone = zone.lower()
    return "utc" if zone.removeprefix("etc/") in _UTC else zone
