"""Where an engine's connections come from. By default that is a pool of its own, made from its URL."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL, Dialect, NullPool, QueuePool, exc
from sqlalchemy.pool.base import _ConnectionRecord

from .. import ConnectionPool, ConnectionRejected, FailoverPool
from .._config.options import MAX_COUNT
from .._config.text import option_types, parse_kwargs, parse_option
from .._connect.target import LoginArguments
from .._pool.context import ORM_LABEL
from ..pool import handle_of

Connection = psycopg.Connection[Any]

_TYPES = {**option_types(ConnectionPool), **option_types(FailoverPool), "failover": "bool"}
_RESERVED = {
    "kwargs": "put each in the URL by itself, or in connect_args",
    "open": "the pool opens on first use",
    "close_returns": "the engine returns its connections itself",
}
#: The defaults of pool_size and max_overflow.
_USUAL_SIZES = 5, 10


class Lender:
    def __init__(self, pool: ConnectionPool[Any]) -> None:
        self.pool = pool

    def borrow(self) -> Connection:
        return self.pool.getconn(label=ORM_LABEL)  # type: ignore[no-any-return]

    def prepare(self, conn: Connection, dialect: Dialect, record: Any) -> None:
        """Do what comes before the ``connect`` listeners, when the engine first gets a connection."""

    def pools(self) -> list[ConnectionPool[Any]]:
        """Return the pools that it borrows from."""
        return [self.pool]

    def close_idle(self) -> None:
        """Close idle connections now, and others as they come back. None opens until it is needed."""
        for pool in self.pools():
            if local := handle_of(pool).existing():
                local.connector.rest()


def split_options(url: URL) -> tuple[URL, dict[str, Any]]:
    """Return the URL without the pool's options, and those options. ``settings.work_mem`` is one setting."""
    options: dict[str, Any] = {}
    found = []
    for key, text in sorted(url.query.items()):  # a whole dict sorts before its entries
        name, is_entry, entry = key.partition("__" if "__" in key.partition(".")[0] else ".")
        if name not in _TYPES:
            continue
        found.append(key)
        if name in _RESERVED:
            raise ValueError(f"the URL can't have {name!r}: {_RESERVED[name]}")
        if not isinstance(text, str):
            raise ValueError(f"the URL has {key!r} more than once")
        if not is_entry:
            options[name] = parse_option(f"the URL's {name}", text, _TYPES[name])
        elif name in ("settings", "label_limits") and isinstance(options.get(name, {}), dict):
            value = text if name == "settings" else parse_option(key, text, "int")
            options.setdefault(name, {})[entry] = value
        else:
            raise ValueError(f"the URL's {key!r} names an entry of {name}, which is not a dict")
    return url.difference_update_query(found), options


def own_lender(
    url: URL, usual: QueuePool | NullPool, dialect: Dialect, arguments: tuple[Any, Any] | None
) -> Lender:
    """Return a lender whose pool does what SQLAlchemy's `usual` one would have, with the URL's options.

    `arguments` are those for the dialect's ``connect()``, or None if the engine was given a ``creator``.
    """
    options = split_options(url)[1]
    if not isinstance(fails_over := options.pop("failover", False), bool):
        raise ValueError("the URL's failover must be true or false")
    if not fails_over and options.keys() & {"check_interval", "grace"}:
        raise TypeError("the URL's check_interval and grace are options of FailoverPool: add failover=true")
    defaults: dict[str, Any] = {"min_size": 0, "max_size": MAX_COUNT, "name": usual._orig_logging_name}
    most_idle = 0
    if isinstance(usual, QueuePool):
        size, overflow = usual.size(), usual._max_overflow
        if "max_size" in options and (size, overflow) != _USUAL_SIZES:
            raise exc.ArgumentError("give max_size in the URL, or pool_size and max_overflow, but not both")
        most_idle = options.get("max_size") or size or MAX_COUNT
        # QueuePool keeps pool_size connections for good. With max_size, the pool's own rule applies.
        defaults |= {"timeout": usual.timeout()} | ({} if "max_size" in options else {"max_idle": None})
        if overflow >= 0:
            defaults["max_size"] = min(size + overflow, MAX_COUNT)
    if usual._recycle >= 0:
        defaults["max_lifetime"] = max(usual._recycle, 0.001)
    if usual._pre_ping:
        defaults["ping_after"] = 0
    if arguments is None:
        login = partial(_by_creator, usual._invoke_creator, fails_over)
    else:
        login = partial(_by_arguments, dialect, *arguments, fails_over)
    pool = (FailoverPool if fails_over else ConnectionPool)(kwargs=login, **{**defaults, **options})
    handle_of(pool).options.most_idle = max(most_idle, pool.min_size)
    return Lender(pool)


def is_on_psycopg(dialect: Any) -> bool:
    """Return False if the engine was given another ``module``, which has to make the connections."""
    return dialect.loaded_dbapi is psycopg


def run_do_connect(dialect: Dialect, record: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Let the ``do_connect`` listeners change the arguments. Return the connection, if one has made it."""
    for listener in dialect.dispatch.do_connect:
        if (conn := listener(dialect, record, args, kwargs)) is not None:
            return conn
    return None


def _by_arguments(
    dialect: Dialect, given_args: tuple[Any, ...], given_kwargs: Mapping[str, Any], fails_over: bool
) -> LoginArguments:
    record, args, kwargs = _blank_record(), list(given_args), dict(given_kwargs)
    conn = run_do_connect(dialect, record, args, kwargs)
    if conn is None and is_on_psycopg(dialect):
        try:
            parameters = conninfo_to_dict(kwargs.pop("conninfo", args[0] if args else ""))
        except psycopg.ProgrammingError:  # its message may quote the password
            raise ConnectionRejected("the conninfo of connect_args or of do_connect is malformed") from None
        return LoginArguments(parameters | parse_kwargs("URL", kwargs), record)
    if conn is not None and fails_over:
        conn.close()
    answers = [(conn, args, kwargs)]

    def connect(record: Any) -> Any:
        try:
            conn, args, kwargs = answers.pop()
        except IndexError:  # connects that wait for a slow listener all get one answer
            args, kwargs = list(given_args), dict(given_kwargs)
            conn = run_do_connect(dialect, record, args, kwargs)
        return conn or dialect.connect(*args, **kwargs)

    return _by_creator(connect, fails_over, record)


def _by_creator(creator: Callable[[Any], Any], fails_over: bool, record: Any = None) -> LoginArguments:
    if fails_over:
        raise ConnectionRejected(
            "with failover=true the pool chooses the server, so no creator, module or do_connect listener "
            "can make the connection. Let a do_connect listener change the arguments instead."
        )
    record = record or _blank_record()

    def connect() -> Connection:
        if (conn := creator(record)).__class__ is not psycopg.Connection:
            conn.close()
            raise ConnectionRejected(
                f"a creator or a do_connect listener has made a {type(conn).__module__}."
                f"{type(conn).__name__}, and the pool needs a psycopg.Connection. For a subclass, put "
                "connection_class=package.module:name in the URL."
            )
        return conn

    return LoginArguments({}, record, connect)


def _blank_record() -> Any:
    """Return a record for a ``do_connect`` listener to write on. The engine's own takes over its notes."""
    return _ConnectionRecord(None, connect=False)  # type: ignore[arg-type]
