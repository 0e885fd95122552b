"""Turns an entry of ``DATABASES`` into a pool, and refuses what can't work."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, cast

from django.core.exceptions import ImproperlyConfigured
from django.db.backends.postgresql.base import DatabaseWrapper
from psycopg import IsolationLevel
from psycopg.conninfo import make_conninfo

from .. import ConnectionPool, FailoverPool, Router
from .._config.conninfo import check_parameters, check_value
from .._config.options import session_settings
from .._config.text import is_unset, option_types, parse_option
from . import replicas, requests

_ADDRESS = "use NAME, USER, PASSWORD, HOST, PORT and OPTIONS, which the test runner and dbshell read too"
_RESERVED = {
    "conninfo": _ADDRESS,
    "kwargs": _ADDRESS,
    "open": "the pool opens on first use, in each process",
    "close_returns": "closing Django's connection always returns it",
}
#: The type of each option that may be written as text. ``replicas`` has a form of its own.
_TYPES = {
    **option_types(ConnectionPool),
    **option_types(FailoverPool),
    "command_settings": "Settings | None",
    "failover": "bool",
    "max_lag": "float",
    "replica_fallback": "bool",
}
_SETTING_OF = {"dbname": "NAME", "user": "USER", "password": "PASSWORD", "host": "HOST", "port": "PORT"}
_PLACE = ("host", "hostaddr", "port")
_UTC = {"utc", "uct", "gmt", "universal", "zulu"}


def refusal(wrapper: DatabaseWrapper, problem: str) -> ImproperlyConfigured:
    """Return the error for a setting of this alias that can't work."""
    return ImproperlyConfigured(f"DATABASES[{wrapper.alias!r}]: {problem}")


def pool_options(wrapper: DatabaseWrapper) -> Mapping[str, Any]:
    """Return ``OPTIONS["pool"]``, with text converted to each option's type. Blank text counts as unset."""
    return {
        name: _option(wrapper, name) if name in _TYPES else value
        for name, value in _given(wrapper).items()
        if not (name in _TYPES and is_unset(value))
    }


def _option(wrapper: DatabaseWrapper, name: str, default: object = None) -> Any:
    """Return one of `pool_options`. Each checkout reads a few, and shouldn't convert them all."""
    value = _given(wrapper).get(name, default)
    if not isinstance(value, str):
        return value
    try:
        return default if is_unset(value) else parse_option(f"OPTIONS['pool'][{name!r}]", value, _TYPES[name])
    except ValueError as error:
        raise refusal(wrapper, str(error)) from error.__cause__


def _given(wrapper: DatabaseWrapper) -> Mapping[str, Any]:
    given = wrapper.settings_dict["OPTIONS"].get("pool")
    if given is None or isinstance(given, bool):
        return {}
    if not isinstance(given, Mapping):
        raise refusal(wrapper, f"OPTIONS['pool'] must be a dict, True or False, not {type(given).__name__}")
    return given


def shares_sessions(wrapper: DatabaseWrapper) -> bool:
    """Return whether each transaction, and each statement outside one, may get another server session."""
    return bool(_option(wrapper, "pooler") == "transaction")


def follows_primary(wrapper: DatabaseWrapper) -> bool:
    return bool(_option(wrapper, "failover")) or "replicas" in _given(wrapper)


def may_fall_back(wrapper: DatabaseWrapper) -> bool:
    """Return whether reads may go to the primary. With no replicas, as in tests, they must."""
    return _option(wrapper, "replica_fallback", True) or not _replicas(wrapper)


def command_settings(wrapper: DatabaseWrapper) -> dict[str, str]:
    """Return the server settings that a management command has on top of the pool's."""
    try:
        given = session_settings(_option(wrapper, "command_settings"))
    except (TypeError, ValueError) as error:
        raise refusal(wrapper, f"bad OPTIONS['pool']['command_settings']: {error}") from None
    check_django_settings(wrapper, "OPTIONS['pool']['command_settings']", given)
    return given


def check_settings(wrapper: DatabaseWrapper) -> None:
    """Raise what the first query would. A subclass's `get_connection_params` may do I/O, and isn't called."""
    entry = wrapper.settings_dict
    if entry.get("REPLICA_OF"):
        return
    check_name(wrapper)
    if (level := entry["OPTIONS"].get("isolation_level", 1)) not in list(IsolationLevel):
        problem = f"OPTIONS['isolation_level'] must be a psycopg.IsolationLevel, not {level!r:.40}"
        raise refusal(wrapper, problem)
    # A build step may run with no address at all, and an engine may have OPTIONS of its own.
    has_address = entry["NAME"] or entry["OPTIONS"].get("service")
    is_plain = has_address and not _overrides(
        cast("type", type(wrapper)), "get_connection_params", "get_new_connection"
    )
    params = DatabaseWrapper.get_connection_params(wrapper) if is_plain else {}
    make_pool(wrapper, params, lambda: params)


def configures_itself(wrapper: DatabaseWrapper) -> bool:
    """Return whether an engine sets the time zone and the role in its own way, so the pool must not."""
    return _overrides(
        cast("type", type(wrapper)), "_configure_connection", "_configure_timezone", "_configure_role"
    )


@cache
def _overrides(engine: type, *hooks: str) -> bool:
    others = [base for base in engine.__mro__ if not base.__module__.startswith(("django.", "syncpool."))]
    return any(hook in vars(base) for base in others for hook in hooks)


def check_name(wrapper: DatabaseWrapper) -> None:
    """Refuse a NAME that holds a password, before Django quotes it or names a test database after it."""
    try:
        check_value("dbname", str(wrapper.settings_dict["NAME"] or ""), "NAME")
    except ValueError as error:
        raise refusal(wrapper, str(error)) from None


def check_connection_params(wrapper: DatabaseWrapper, params: Mapping[str, Any]) -> None:
    """Make the pool's checks of where to connect, and name the setting that is wrong as Django does."""

    def setting(keyword: str) -> str:
        name = _SETTING_OF.get(keyword)
        return name if name and wrapper.settings_dict.get(name) else f"OPTIONS[{keyword!r}]"

    try:
        check_parameters("", params, setting)
    except ValueError as error:
        raise refusal(wrapper, str(error)) from None


def try_login(wrapper: DatabaseWrapper, params: dict[str, Any]) -> None:
    """Raise what a checkout would, unless the server accepts these parameters."""
    given = pool_options(wrapper)
    options = {name: given[name] for name in ("timeout", "connection_class", "pooler") if name in given}
    ConnectionPool(kwargs=params, name=wrapper.alias, open=True, reset_session=False, **options).close()


def make_pool(
    wrapper: DatabaseWrapper, params: dict[str, Any], get_params: Callable[[], dict[str, Any]]
) -> ConnectionPool[Any] | Router[Any]:
    """Return a pool or a router. It checks `params` now, and calls `get_params` for each connect."""
    options = {"name": wrapper.alias, **pool_options(wrapper)}
    for name, reason in _RESERVED.items():
        if name in options:
            raise refusal(wrapper, f"OPTIONS['pool'] can't have {name!r}: {reason}")
    routed = "replicas" in options
    for name in ("max_lag", "replica_fallback"):
        if name in options and not routed:
            raise refusal(wrapper, f"OPTIONS['pool'] has {name!r}, which needs 'replicas' beside it")
    for name in ("failover", "replica_fallback"):
        if not isinstance(flag := options.pop(name, False), bool):
            raise refusal(wrapper, f"OPTIONS['pool'][{name!r}] must be True or False, not {flag!r:.40}")
    failover = follows_primary(wrapper)
    for name in ("check_interval", "grace"):
        if name in options and not failover:
            raise refusal(wrapper, f"OPTIONS['pool'] has {name!r}, which needs 'failover': True beside it")
    _check_tenants(wrapper)
    command_settings(wrapper)
    options.pop("command_settings", None)
    requests.seconds_for(wrapper.alias, wrapper.settings_dict)
    options.pop("deadline", None)
    if wrapper.settings_dict.get("CONN_HEALTH_CHECKS"):
        options.setdefault("ping_after", 0)
    if age := wrapper.settings_dict.get("CONN_MAX_AGE"):
        options.setdefault("max_lifetime", age)
    options["settings"] = _session_settings(wrapper, options.get("settings"))

    def connect_arguments() -> dict[str, Any]:
        return {**get_params(), "autocommit": True}

    present = {**params, "autocommit": True}
    check_connection_params(wrapper, present)
    pool_class: type[ConnectionPool[Any]] = FailoverPool if failover else ConnectionPool
    try:
        if routed:
            del options["replicas"]
            return _make_router(present, connect_arguments, _replicas(wrapper), options)
        # A function is checked only at a connect, so a pool that is never opened checks its present answer.
        pool_class(kwargs=present, **options)
        return pool_class(kwargs=connect_arguments, close_returns=True, **options)
    except (TypeError, ValueError) as error:
        raise refusal(wrapper, f"the pool refused OPTIONS. {error}") from None


def has_tenants(wrapper: DatabaseWrapper) -> bool:
    return any(base.__module__.startswith("django_tenants.") for base in type(wrapper).__mro__)


def _check_tenants(wrapper: DatabaseWrapper) -> None:
    if has_tenants(wrapper) and shares_sessions(wrapper):
        raise refusal(
            wrapper,
            "django-tenants can't work with pooler='transaction'. It sets the search path on a session that "
            "other clients share, so queries would read other tenants' rows. Connect to PostgreSQL itself, "
            "or run the pooler in session mode and set pooler='session'",
        )
    if has_tenants(wrapper) and "replicas" in pool_options(wrapper):
        raise refusal(
            wrapper,
            "django-tenants can't work with 'replicas'. It selects the tenant on one alias only, so reads on "
            "a replica would use the public schema. Remove 'replicas', and use 'failover': True if need be",
        )


def _replicas(wrapper: DatabaseWrapper) -> list[str]:
    found = replicas.conninfos(_given(wrapper)["replicas"], wrapper.settings_dict["PORT"])
    return [] if replicas.is_under_test(wrapper.settings_dict) else found


def _make_router(
    present: dict[str, Any], get: Callable[[], dict[str, Any]], standbys: list[str], options: dict[str, Any]
) -> Router[Any]:
    """Return a router whose servers each have their own host and port, and share the other arguments."""

    def shared(arguments: dict[str, Any]) -> dict[str, Any]:
        dropped = (*_PLACE, "target_session_attrs")  # the router checks each server's role itself
        return {name: value for name, value in arguments.items() if name not in dropped}

    primary = make_conninfo(**{name: value for name, value in present.items() if name in _PLACE})
    Router(primary, standbys, kwargs=shared(present), **options)
    return Router(primary, standbys, kwargs=lambda: shared(get()), close_returns=True, **options)


def _session_settings(wrapper: DatabaseWrapper, given: object) -> object:
    """Add the time zone and the role, so that each reset restores them."""
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        return given  # for the pool to refuse
    check_django_settings(wrapper, "OPTIONS['pool']['settings']", given)
    ours = {} if configures_itself(wrapper) else _django_settings(wrapper)
    if not shares_sessions(wrapper):
        return {**given, **ours}
    # `check_time_zone` sees to the zone, which would cost each statement two round trips here.
    return {**given, **{name: value for name, value in ours.items() if name != "timezone"}}


def _django_settings(wrapper: DatabaseWrapper) -> dict[str, str]:
    """Return the server settings that Django's own keys decide."""
    both = {"timezone": wrapper.timezone_name, "role": wrapper.settings_dict["OPTIONS"].get("assume_role")}
    return {name: value for name, value in both.items() if value}


def check_django_settings(wrapper: DatabaseWrapper, place: str, given: Mapping[Any, object]) -> None:
    """Refuse a server setting that contradicts one of Django's own keys."""
    ours = _django_settings(wrapper)
    for name, value in given.items():
        wanted = ours.get(key := str(name).lower())
        if wanted and value != wanted:
            source = "TIME_ZONE" if key == "timezone" else "OPTIONS['assume_role']"
            raise refusal(
                wrapper,
                f"{place} has {name!r}, which Django needs to be {wanted!r}: remove it, and use {source}",
            )


def check_time_zone(wrapper: DatabaseWrapper, found: str | None) -> None:
    """Refuse a session, which isn't ours to set, if it is not in the zone that Django assumes."""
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
