"""Turns a pool's arguments into its options, or says which one is wrong."""

from __future__ import annotations

import sys
import typing
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import psycopg

from . import options as checked
from .conninfo import CONNECT_ARGUMENTS, check_kwargs
from .foreign import equivalent
from .options import Options


def check_arguments(given: SimpleNamespace) -> Options:
    min_size, max_size = checked.sizes(given.min_size, given.max_size)
    cls = connection_class(given.connection_class)
    conninfo, kwargs, workers = given.conninfo, given.kwargs, given.num_workers
    reset_session = checked.reset_mode(given.reset_session)
    pooler = checked.pooler_mode(given.pooler, reset_session, given.reset)
    route = checked.Route(pooler)
    return Options(
        conninfo=checked.callback("conninfo", conninfo) if callable(conninfo) else conninfo,
        kwargs=(
            checked.callback("kwargs", kwargs)
            if callable(kwargs)
            else check_kwargs({} if kwargs is None else kwargs, cls)
        ),
        connection_class=cls,
        min_size=min_size,
        max_size=max_size,
        is_min_size_given=given.min_size is not None,
        timeout=checked.seconds("timeout", given.timeout),
        max_waiting=checked.count("max_waiting", given.max_waiting),
        queue_target=checked.queue_target(given.queue_target),
        label_limits=checked.label_limits(given.label_limits),
        max_idle=checked.seconds_or_never("max_idle", given.max_idle),
        max_lifetime=checked.seconds_or_never("max_lifetime", given.max_lifetime, zero=False),
        ping_after=checked.seconds("ping_after", given.ping_after),
        reset_session=False if route.shares_sessions else reset_session,
        settings=checked.session_settings(given.settings),
        leak_threshold=checked.seconds_or_never("leak_threshold", given.leak_threshold, zero=False),
        leak_stacks=checked.flag("leak_stacks", given.leak_stacks),
        configure=checked.callback("configure", given.configure),
        check=checked.callback("check", given.check),
        reset=checked.callback("reset", given.reset),
        reconnect_timeout=checked.seconds("reconnect_timeout", given.reconnect_timeout),
        reconnect_failed=checked.callback("reconnect_failed", given.reconnect_failed),
        num_workers=sys.maxsize if workers is None else checked.count("num_workers", workers, 1),
        route=route,
        most_idle=checked.MAX_COUNT if given.keeps_idle else 0,
        family=given.family,
    )


def connection_class(value: Any) -> type[psycopg.Connection[Any]]:
    """Return the class that the option `connection_class` names, or raise `TypeError`."""
    cls = typing.get_origin(value) or value  # Connection[DictRow] stands for Connection
    if isinstance(cls, type) and issubclass(cls, psycopg.AsyncConnection):
        raise TypeError("connection_class is async, and syncpool is synchronous: use psycopg.Connection")
    if not (isinstance(cls, type) and issubclass(cls, psycopg.Connection)):
        raise TypeError("connection_class must be psycopg.Connection or a subclass of it")
    return cls


def unknown_option(name: str, known: Collection[str]) -> TypeError:
    """Return the error for an option that the pool lacks, with the one that was probably meant."""
    ours = equivalent(name)
    if name in CONNECT_ARGUMENTS:
        hint = f" It is an argument of connect(): pass kwargs={{{name!r}: ...}}."
    elif name in ("check_interval", "grace"):
        hint = " It is an option of FailoverPool."
    elif ours and ours.option in known:
        hint = f" {ours.advice}" if ours.key else f" Did you mean {ours.option!r}?"
    else:
        hint = checked.suggestion(name, known)
    return TypeError(f"The pool has no option {name!r}.{hint}")
