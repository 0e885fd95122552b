"""Where to connect: checks of `conninfo` and `kwargs`, and our defaults for what they leave out."""

from __future__ import annotations

import math
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from ..errors import one_line
from ..options import MAX_SECONDS, Options, suggestion

CONNECT_TIMEOUT = 5
MAX_CONNINFO_LENGTH = 100_000

# No tcp_user_timeout: it also ends a healthy COPY whose server has stopped reading, as it does behind a lock.
_KEEPALIVES = {"keepalives_idle": 10, "keepalives_interval": 2, "keepalives_count": 5}

LIBPQ_KEYWORDS = frozenset(option.keyword.decode() for option in pq.Conninfo.parse(b""))
CONNECT_ARGUMENTS = LIBPQ_KEYWORDS | {
    "autocommit",
    "context",
    "cursor_factory",
    "prepare_threshold",
    "row_factory",
}
_ENCODING_ADVICE = (
    "In a URL, percent-encode any @ / % ? or space in the password; in key=value form, quote it."
)


@dataclass(repr=False)
class Target:
    """The arguments for one connect."""

    conninfo: str
    kwargs: dict[str, Any]
    #: What libpq will use, with the environment and any service file taken into account.
    effective: dict[str, str] = field(default_factory=dict)
    #: When a function was asked for them, where it matters which answer is the newer.
    read_at: float = 0.0
    #: More servers to try with the same login, as (host, IP address, port).
    also: tuple[tuple[str, str, str], ...] = ()

    @property
    def connect_timeout(self) -> float:
        # psycopg waits 130 s where libpq would wait for ever, and never less than 2 s.
        given = int(self.effective["connect_timeout"])
        return max(given, 2) if given > 0 else 130

    @property
    def patience(self) -> float:
        """How long a connect can take that is slow but not stuck."""
        hosts = self.effective.get("hostaddr") or self.effective.get("host", "")
        return self.connect_timeout * (hosts.count(",") + 1) + 1

    @property
    def silence_limit(self) -> float:
        """How long sent data may go unacknowledged: as long as keepalives give an idle link."""
        if self.effective.get("keepalives") == "0" or "tcp_user_timeout" in self.effective:
            return math.inf
        idle, interval, probes = (int(self.effective[name]) for name in _KEEPALIVES)
        return idle + interval * probes if min(idle, interval, probes) > 0 else math.inf


def connection_class(value: Any) -> type[psycopg.Connection[Any]]:
    cls = typing.get_origin(value) or value  # Connection[DictRow] stands for Connection
    if isinstance(cls, type) and issubclass(cls, psycopg.AsyncConnection):
        raise TypeError("connection_class is async, and syncpool is synchronous: use psycopg.Connection")
    if not (isinstance(cls, type) and issubclass(cls, psycopg.Connection)):
        raise TypeError("connection_class must be psycopg.Connection or a subclass of it")
    return cls


def check_conninfo(conninfo: object) -> str:
    """No error from here quotes the string: in a malformed one, any part may belong to the password."""
    if not isinstance(conninfo, str):
        raise TypeError(
            f"conninfo must be a str, or a function that gives one, not {type(conninfo).__name__}"
        )
    if len(conninfo) > MAX_CONNINFO_LENGTH:
        raise ValueError(f"conninfo is over the limit of {MAX_CONNINFO_LENGTH:,} characters")
    if "\0" in conninfo:
        raise ValueError("conninfo holds a NUL character")
    conninfo = conninfo.strip()  # a URL read from a file ends in a newline
    is_url = conninfo.startswith(("postgresql://", "postgres://"))
    if re.match(r"postgres(ql)?\+\w+://", conninfo):
        raise ValueError(
            "conninfo is an SQLAlchemy URL: drop the '+driver', so that it starts 'postgresql://'"
        )
    if not is_url and re.match(r"""["']?[\w+:]+://""", conninfo):
        raise ValueError("conninfo looks like a URL, so it must start with exactly 'postgresql://'")
    try:
        params = conninfo_to_dict(conninfo)
    except (psycopg.ProgrammingError, UnicodeError) as error:
        problem = _without_quotations(error)
    else:
        host, port = (str(params.get(key, "")) for key in ("host", "port"))
        if not re.fullmatch(r"[\d, ]*", port):
            problem = "the port is not a number."
        elif any(re.match(r"(ssl)?password\s*=", str(params[key])) for key in params.keys() - {"password"}):
            problem = "the key before the password has no value."
        elif is_url and (re.search("[^,]@", host) or re.match(r"\w+://[^/?]*/[^?]*@", conninfo)):
            problem = "it has a stray '@'."
        else:
            return conninfo
    # Raised out here so that libpq's message doesn't travel along as the context.
    raise ValueError(f"conninfo is malformed: {problem} {_ENCODING_ADVICE}")


def check_kwargs(kwargs: object, cls: type[psycopg.Connection[Any]]) -> dict[str, Any]:
    if not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict, or a function that gives one, not {type(kwargs).__name__}")
    if "connect" not in {
        name for base in cls.__mro__[: cls.__mro__.index(psycopg.Connection)] for name in vars(base)
    }:
        for name in kwargs.keys() - CONNECT_ARGUMENTS:
            hint = (
                " Did you mean 'dbname'?" if name == "database" else suggestion(str(name), CONNECT_ARGUMENTS)
            )
            raise ValueError(f"kwargs has {name!r}, which connect() does not take.{hint}")
    for name in LIBPQ_KEYWORDS & kwargs.keys():
        if "\0" in str(kwargs[name]):
            raise ValueError(f"kwargs[{name!r}] holds a NUL character")
    return dict(kwargs)


def check_fixed_arguments(options: Options) -> Target:
    """Check, when the pool is made, whichever of `conninfo` and `kwargs` is not a function."""
    conninfo, kwargs = options.conninfo, options.kwargs
    return build_target("" if callable(conninfo) else conninfo, {} if callable(kwargs) else kwargs, options)


def build_target(conninfo: object, kwargs: object, options: Options) -> Target:
    target = Target(check_conninfo(conninfo), check_kwargs(kwargs, options.connection_class))
    given = _effective(target.conninfo, target.kwargs)
    for name, default in {"connect_timeout": CONNECT_TIMEOUT, **_KEEPALIVES}.items():
        # Rounded up, because psycopg would take a connect_timeout of 0.5 for 0, which means no limit.
        value = _whole_number(name, given[name]) if name in given else default
        target.kwargs[name] = value
        given[name] = str(value)
    target.effective = given
    return target


def _effective(conninfo: str, kwargs: Mapping[str, Any]) -> dict[str, str]:
    params = {name: kwargs[name] for name in LIBPQ_KEYWORDS & kwargs.keys()}
    # libpq fills in its defaults, then stops at the impossible sslmode before it makes a socket.
    probe = pq.PGconn.connect_start(make_conninfo(conninfo, **{**params, "sslmode": "-"}).encode())
    try:
        return {
            option.keyword.decode(): option.val.decode(errors="replace")
            for option in probe.info
            if option.val and option.keyword != b"sslmode" and option.dispchar != b"*"
        }
    finally:
        probe.finish()


def _whole_number(name: str, text: str) -> int:
    if not re.fullmatch(r"\s*-?\d*\.?\d+\s*", text) or abs(float(text)) > MAX_SECONDS:
        raise ValueError(f"{name} must be a plain number, such as 5, not {text!r:.40}")
    return math.ceil(float(text))


def _without_quotations(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return "it is not valid UTF-8."
    text = one_line(error)
    if text.startswith('missing "="'):
        return "it is neither a postgresql:// URL nor a list of key=value pairs."
    cause, _, quoted = text.partition('"')
    hint = suggestion(quoted.rstrip('"'), LIBPQ_KEYWORDS) if re.search("option|parameter", cause) else ""
    return f"{cause.rstrip(': ')}.{hint}"
