"""A position as text that users store. docs/replicas.rst has the format; later releases must read it."""

from __future__ import annotations

import re

from .._connect.positions import Position

MAX_LENGTH = 100
_VERSION_1 = re.compile(r"1\.([0-9a-f]{1,16})\.([0-9a-f]{1,8})\.([0-9a-f]{1,16})")
_WORD = 1 << 64


def write(position: Position) -> str:
    return f"1.{position.cluster % _WORD:x}.{position.timeline:x}.{position.lsn:x}"


def read(token: object) -> Position:
    if not isinstance(token, str):
        raise TypeError(f"after must be a str from Router.position(), not {type(token).__name__}")
    if len(token) > MAX_LENGTH:
        raise ValueError(f"after has {len(token):,} characters, and a token has at most {MAX_LENGTH}")
    if match := _VERSION_1.fullmatch(token):
        cluster, timeline, lsn = (int(part, 16) for part in match.groups())
        # PostgreSQL shows the system identifier as a signed number.
        return Position(cluster - _WORD if cluster >= _WORD // 2 else cluster, timeline, lsn)
    if re.match(r"([2-9]|[1-9][0-9]+)\.", token):
        raise ValueError("after is a token in a newer format than this release of syncpool reads")
    raise ValueError(f"after is not a token from Router.position(): {token!a}")
