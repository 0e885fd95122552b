"""Where to connect: the checked `conninfo` and `kwargs`, and our defaults for what they leave out."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._config.conninfo import check_conninfo, check_kwargs, check_parameters, effective_parameters
from .._config.options import MAX_SECONDS, Options

CONNECT_TIMEOUT = 5

# No tcp_user_timeout: it also ends a healthy COPY whose server has stopped reading, as it does behind a lock.
_KEEPALIVES = {"keepalives_idle": 10, "keepalives_interval": 2, "keepalives_count": 5}
#: How long a statement may wait in a pooler's queue. It is no parameter of libpq's.
_QUEUE_TIME = "queue time"


class LoginArguments(dict[str, Any]):
    """What an integration's `kwargs` function returns, where it has more to say than arguments."""

    def __init__(
        self, kwargs: Mapping[str, Any], notes: object, connect: Callable[[], Any] | None = None
    ) -> None:
        super().__init__(kwargs)
        #: Becomes the session's `login_notes`.
        self.notes = notes
        #: Makes the connection in the pool's place.
        self.connect = connect


@dataclass(repr=False)
class Target:
    """The arguments for one connect."""

    conninfo: str
    kwargs: dict[str, Any]
    #: What libpq will use, with the environment and any service file taken into account, and `_QUEUE_TIME`.
    effective: dict[str, str] = field(default_factory=dict)
    #: When a function was asked for them, where it matters which answer is the newer.
    read_at: float = 0.0
    #: More servers to try with the same login, as (host, IP address, port).
    also: tuple[tuple[str, str, str], ...] = ()
    origin: LoginArguments | None = None

    @property
    def connect_timeout(self) -> float:
        """How long each question to a new connection may take.

        A pooler answers a login at once, but queues each statement. So there this is at least the pool's
        `timeout`, since any sooner answer can still serve a caller.
        """
        return max(self.login_timeout, float(self.effective.get(_QUEUE_TIME, 0)))

    @property
    def login_timeout(self) -> float:
        # psycopg waits 130 s where libpq would wait for ever, and never less than 2 s.
        given = int(self.effective["connect_timeout"])
        return max(given, 2) if given > 0 else 130

    @property
    def connect_limit(self) -> float:
        """How long a connect can take that is slow but not stuck."""
        hosts = self.effective.get("hostaddr") or self.effective.get("host", "")
        return self.login_timeout * (hosts.count(",") + 1) + 1

    @property
    def silence_limit(self) -> float:
        """How long sent data may go unacknowledged: as long as keepalives give an idle link."""
        if self.effective.get("keepalives") == "0" or "tcp_user_timeout" in self.effective:
            return math.inf
        idle, interval, probes = (int(self.effective[name]) for name in _KEEPALIVES)
        return idle + interval * probes if min(idle, interval, probes) > 0 else math.inf


def check_fixed_arguments(options: Options) -> Target:
    """Check, when the pool is made, whichever of `conninfo` and `kwargs` is not a function."""
    conninfo, kwargs = options.conninfo, options.kwargs
    if not (callable(conninfo) or callable(kwargs)):
        return build_target(conninfo, kwargs, options)
    # What a function returns may override the rest, so the whole is checked only at a connect.
    return _with_defaults("" if callable(conninfo) else conninfo, {} if callable(kwargs) else kwargs, options)


def build_target(conninfo: object, kwargs: object, options: Options) -> Target:
    """Return the checked arguments for one connect, with our defaults filled in."""
    target = _with_defaults(conninfo, kwargs, options)
    check_parameters(target.conninfo, target.kwargs)
    target.origin = kwargs if isinstance(kwargs, LoginArguments) else None
    return target


def _with_defaults(conninfo: object, kwargs: object, options: Options) -> Target:
    target = Target(check_conninfo(conninfo), check_kwargs(kwargs, options.connection_class))
    given = effective_parameters(target.conninfo, target.kwargs)
    for name, default in {"connect_timeout": CONNECT_TIMEOUT, **_KEEPALIVES}.items():
        # Rounded up, because psycopg would take a connect_timeout of 0.5 for 0, which means no limit.
        value = _whole_number(name, given[name]) if name in given else default
        target.kwargs[name] = value
        given[name] = str(value)
    target.effective = given | ({_QUEUE_TIME: str(options.timeout)} if options.route.has_pooler else {})
    return target


def _whole_number(name: str, text: str) -> int:
    if not re.fullmatch(r"\s*-?\d*\.?\d+\s*", text) or abs(float(text)) > MAX_SECONDS:
        raise ValueError(f"{name} must be a plain number, such as 5")
    return math.ceil(float(text))
