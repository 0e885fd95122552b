"""Names this process in messages, and with its pool in the `application_name` of each session."""

from __future__ import annotations

import os
import re
import socket
from dataclasses import replace

from psycopg.conninfo import conninfo_to_dict

from .target import Target

_KEYWORD = "fallback_application_name"
#: The server cuts a longer name short, and sends a notice.
_MAX_LENGTH = 63
#: The end of a long name is kept, since that tells a router's replicas apart.
_TAIL_LENGTH = 15
_MAX_HOST_LENGTH = 30
#: Matches the names that `with_name` gives.
SESSION_NAME = re.compile(r"(?P<pool>.*)@(?P<worker>[^@]*:\d+)")


def worker_name() -> str:
    """Return ``host:pid`` for this process."""
    host = socket.gethostname()
    short = host if len(host) <= _MAX_HOST_LENGTH else host.partition(".")[0]
    return f"{_as_shown(short, _MAX_HOST_LENGTH)}:{os.getpid()}"


def signed(message: str) -> str:
    """Return `message` with this process named at the end of its first line."""
    first, newline, rest = message.partition("\n")
    mark = f" [worker {worker_name()}]"
    return message if mark in first else first + mark + newline + rest


def with_name(target: Target, name: str) -> Target:
    """Return `target` with ``name@host:pid`` for its sessions, unless the user has named them.

    The name travels in the startup packet, so it costs no statement, and a reset comes back to it. libpq
    itself prefers any `application_name`.
    """
    if (
        _KEYWORD in target.effective
        or _KEYWORD in conninfo_to_dict(target.conninfo)  # an empty value is not in `effective`
        or target.kwargs.get(_KEYWORD) is not None
        # The server would let our name override this one.
        or re.search(r"(?<!\S)(-c\s*|--)application[_-]name=", target.effective.get("options", ""), re.I)
    ):
        return target
    worker = f"@{worker_name()}"
    return replace(
        target, kwargs=target.kwargs | {_KEYWORD: _as_shown(name, _MAX_LENGTH - len(worker)) + worker}
    )


def _as_shown(name: str, length: int) -> str:
    """Return `name` in a form that every server and pooler leaves as it is: short, printable ASCII."""
    text = re.sub(r"[^ -~]", lambda match: match[0].encode("unicode_escape").decode(), name)
    if len(text) <= length:
        return text
    return f"{text[: length - _TAIL_LENGTH - 3]}...{text[-_TAIL_LENGTH:]}"
