"""Writes the `label_limits` that would keep a pool's long loans from crowding out the others."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from .load import LongLoan

MOST_PATTERNS = 3
#: A part of a path that differs from one request to the next: a number, a UUID or a route's parameter.
_IDENTIFIER = re.compile(
    r"(?<=/)(?:\d+|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?=/|$)|<[^<>/]*>", re.IGNORECASE
)


def cure_for(long: Sequence[LongLoan], size: int, limits: Mapping[str, int]) -> str:
    """Return a sentence on what to do about these loans. `limits` are the pool's present ones."""
    seen = Counter(loan.pattern or pattern_for(loan.label) for loan in long if loan.label)
    if not seen:
        return "Give that work a label and a limit in label_limits, or a pool of its own."
    # Together they get half of the pool, and there are never so many that they could fill it.
    patterns = [pattern for pattern, _ in seen.most_common(min(MOST_PATTERNS, size - 1))]
    share = max(1, size // 2 // max(1, len(patterns)))
    better = {**limits, **{pattern: min(share, limits.get(pattern, share)) for pattern in patterns}}
    if better == limits:
        return "Give that work a pool of its own."
    entries = ", ".join(f"{_quoted(pattern)}: {most}" for pattern, most in better.items())
    return f"Give that work a pool of its own, or cap it with label_limits={{{entries}}}"


def pattern_for(label: str) -> str:
    """Return a shell-style pattern for a label, and for the same path with other identifiers in it."""
    escaped = re.sub(r"[*?[]", r"[\g<0>]", label)
    return "".join(char if char.isprintable() else "?" for char in _IDENTIFIER.sub("*", escaped))


def _quoted(text: str) -> str:
    """Return text as a string literal that Python and JSON both read, and that is safe on a terminal."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(char if char.isprintable() else "?" for char in escaped) + '"'
