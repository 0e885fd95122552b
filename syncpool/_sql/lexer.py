"""Finds the comments, quotes and statements of SQL text as PostgreSQL does, in linear time."""

from __future__ import annotations

import re
from collections.abc import Iterator

#: For a character class: what may stand inside a name. PostgreSQL takes all beyond ASCII for letters.
NAME = r"\w$\x80-\U0010ffff"
# Whatever needs no masking. A dollar sign starts no quote inside a name, or before a parameter's number.
_PLAIN = re.compile(rf"""(?:[^'"$/\-]+|"[\w.]*"|-(?!-)|/(?!\*)|\$\d+|(?<=[{NAME}])\$)*""", re.A).match
_E_PREFIX = re.compile(rf"(?<![{NAME}])[eE]", re.A).match
_STRING = re.compile(r"'[^']*(?:''[^']*)*'?").match
# A string goes on, with its escapes, in another that follows on the next line.
_ESCAPE_STRING = re.compile(r"'[^'\\]*(?:(?:\\.|''|'[ \t]*[\r\n]\s*')[^'\\]*)*'?", re.S).match
_IDENTIFIER = re.compile(r'"[^"]*(?:""[^"]*)*"?').match
_DOLLAR_TAG = re.compile(r"\$[\w\x80-\U0010ffff]*\$", re.A).match
_LINE = re.compile(r"[^\r\n]*").match
_COMMENT_MARK = re.compile(r"/\*|\*/").search
_ATOMIC = re.compile(r"\bbegin\s+atomic\b(?!\s+end\s*\Z)", re.I).search


def mask(sql: str, *, backslash_escapes: bool = False) -> str:
    """Return text of the same length, in which only SQL's own words and signs are left.

    A comment becomes blanks, unless it is never closed. A string becomes ``'___'``, and a quoted name that is
    no plain word ``"___"``. `backslash_escapes` stands for ``standard_conforming_strings = off``.
    """
    parts, done = list[str](), 0
    while (start := _end_of(_PLAIN(sql, done))) < len(sql):
        first = sql[start]
        if first == "-":
            end, quote = _end_of(_LINE(sql, start)), " "
        elif first == "/":
            if not (end := _end_of_comment(sql, start)):
                return "".join([*parts, sql[done : start + 2].ljust(len(sql) - done)])
            quote = " "
        elif first == '"':
            end, quote = _end_of(_IDENTIFIER(sql, start)), '"'
        elif first == "'":
            has_prefix = start > done and bool(_E_PREFIX(sql, start - 1))
            end = _end_of((_ESCAPE_STRING if has_prefix or backslash_escapes else _STRING)(sql, start))
            start, quote = start - has_prefix, "'"
        elif tag := _DOLLAR_TAG(sql, start):
            closing = sql.find(tag[0], tag.end())
            end, quote = len(sql) if closing < 0 else closing + len(tag[0]), "'"
        else:
            end, quote = start + 1, "$"
        filler = " " if quote == " " else "_"
        parts += sql[done:start], (quote + filler * (end - start - 2) + quote)[: end - start]
        done = end
    return "".join([*parts, sql[done:]]) if parts else sql


def statements(masked: str) -> Iterator[tuple[int, int]]:
    """Yield where each statement of masked text starts and ends, less the blanks around it.

    A semicolon ends none inside brackets, as in a rule, or inside a function's ``BEGIN ATOMIC``.
    """
    start = end = depth = 0
    is_in_body = False
    for piece in masked.split(";"):
        end += len(piece)
        depth += piece.count("(") - piece.count(")")
        is_in_body = (
            piece.strip().lower() != "end" if is_in_body else end < len(masked) and bool(_ATOMIC(piece))
        )
        if end == len(masked) or not (depth > 0 or is_in_body):
            text = masked[start:end]
            if length := len(text.strip()):
                start += len(text) - len(text.lstrip())
                yield start, start + length
            start, depth = end + 1, 0
        end += 1


def unquote(literal: str) -> str:
    """Return what a string holds. Of its escapes, only those of a quote are undone."""
    if tag := _DOLLAR_TAG(literal):
        return literal[tag.end() :].removesuffix(tag[0])
    return literal.lstrip("eE")[1:-1].replace("''", "'").replace("\\'", "'")


def _end_of(match: re.Match[str] | None) -> int:
    assert match is not None
    return match.end()


def _end_of_comment(sql: str, position: int) -> int:
    """Return where the comment that starts at `position` ends, or 0 if it never does. Comments nest."""
    depth = 0
    while mark := _COMMENT_MARK(sql, position):
        position, depth = mark.end(), depth + (1 if mark[0] == "/*" else -1)
        if not depth:
            return position
    return 0
