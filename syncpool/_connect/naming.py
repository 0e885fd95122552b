"""Gives a pool's sessions its name, which the server shows as their `application_name`."""

from __future__ import annotations

import re
from dataclasses import replace

from psycopg.conninfo import conninfo_to_dict

from .target import Target

_KEYWORD = "fallback_application_name"
#: The server cuts a longer name short, and sends a notice.
_MAX_LENGTH = 63
#: The end of a long name is kept, since that tells a router's replicas apart.
_TAIL_LENGTH = 15


def with_name(target: Target, name: str) -> Target:
    """Return `target` with `name` for its sessions, unless the user has named them.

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
    return replace(target, kwargs=target.kwargs | {_KEYWORD: _as_shown(name)})


def _as_shown(name: str) -> str:
    """Return `name` in a form that every server and pooler leaves as it is: short, printable ASCII."""
    text = re.sub(r"[^ -~]", lambda match: match[0].encode("unicode_escape").decode(), name)
    if len(text) <= _MAX_LENGTH:
        return text
    return f"{text[: _MAX_LENGTH - _TAIL_LENGTH - 3]}...{text[-_TAIL_LENGTH:]}"
