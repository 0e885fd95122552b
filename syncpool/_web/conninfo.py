"""The pool's checks of connection parameters, for integrations that connect or quote them without a pool."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from psycopg.conninfo import conninfo_to_dict

from .._config.conninfo import check_conninfo, check_parameters, check_value
from .._connect.target import CONNECT_TIMEOUT


def validate_conninfo(text: str) -> str:
    """Return the conninfo in `text`. Raises ValueError if it, or what the environment adds, is malformed."""
    conninfo = check_conninfo(text)
    check_parameters(conninfo, {})
    return conninfo


def validate_arguments(arguments: Mapping[str, Any], name_of: Callable[[str], str]) -> None:
    """Raise ValueError if an argument of connect() is malformed. `name_of` says what the user calls each."""
    check_parameters("", arguments, name_of)


def validate_database_name(name: object, setting: str) -> None:
    """Raise ValueError if a database's name holds a URL or a password. The error calls it `setting`."""
    check_value("dbname", str(name or ""), setting)


def may_hold_password(text: str) -> bool:
    """Return whether `text` has a login, as in a URL, or a password's key in any spelling the pool knows."""
    try:
        check_value("application_name", text.encode(errors="replace").decode(), "text")  # takes any other
    except ValueError:
        return True
    return bool(re.search(":.*@", text, re.S))


def connect_timeout(conninfo: str) -> int:
    """Return the whole seconds to allow a connect: the conninfo's, the environment's, or the pool's own."""
    given = conninfo_to_dict(conninfo).get("connect_timeout") or os.environ.get("PGCONNECT_TIMEOUT")
    try:
        # psycopg would take 0.5 for 0, which means no limit.
        return math.ceil(float(given or CONNECT_TIMEOUT))
    except (ValueError, OverflowError):
        raise ValueError("connect_timeout must be a number of seconds, such as 5") from None
