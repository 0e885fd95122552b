"""What a setting can affect, by its name, and the SQL that sets one. Names are taken in any case."""

from __future__ import annotations

import re
from collections.abc import Mapping

#: The client learns these from the server's reports, and needs them to write a statement or read its rows.
DATE_FORMATS = ("TimeZone", "DateStyle", "IntervalStyle")
QUOTING = ("client_encoding", "standard_conforming_strings")
#: RESET ALL leaves these. They are set last and in this order, as they can take away the right to set others.
IDENTITY = ("session_authorization", "role")
#: Each transaction starts afresh on these, however they were set.
PER_TRANSACTION = ("transaction_isolation", "transaction_read_only", "transaction_deferrable")

#: Neither the parser nor the planner reads these, nor a custom setting, whose name has a dot.
_IS_INERT = re.compile(
    r"\w*_timeout|(?:default_)?transaction_\w+|log_\w+|application_name|client_min_messages|synchronous_commit"
    r"|(?!plpgsql\.)[^.]*\..*",
    re.I | re.S,
).fullmatch
#: The server itself plans again after a change of these, but keeps the types of a statement's parameters.
_SERVER_REPLANS = ("search_path", "row_security", *IDENTITY)
#: SET takes these as a list of names, where set_config() takes one string.
_LISTS = ("search_path", "temp_tablespaces")
_LIST_ITEM = re.compile(r'\s*(?:"((?:[^"]|"")*)"|([^\s,"][^\s,]*))\s*(?:,(?!\Z)|\Z)').match
_MAX_NAME_BYTES = 63


def normalized(settings: Mapping[str, str]) -> dict[str, str]:
    """Return the settings under names that can be compared."""
    return {name.lower() if name.isascii() else name: value for name, value in settings.items()}


def affects_statements(name: str) -> bool:
    """Return whether a statement that was prepared under one value may be wrong under another."""
    return not _IS_INERT(name)


def affects_plans(name: str) -> bool:
    """Return whether the same holds for the plans that the server caches, as for a PL/pgSQL function."""
    return not _IS_INERT(name) and name.lower() not in _SERVER_REPLANS


def relevant(settings: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """Return those of `settings` that can change what a statement means, or how it is planned."""
    return tuple([item for item in settings.items() if not _IS_INERT(item[0])])


def is_on(value: str) -> bool:
    """Return whether PostgreSQL reads the text as true."""
    text = value.strip().lower()
    return text in ("on", "1") or (bool(text) and ("true".startswith(text) or "yes".startswith(text)))


def literal(text: str) -> bytes:
    """Return an expression for `text` that means the same whatever encoding or quoting a borrower has set."""
    if text.isascii():
        return _constant(text)
    return b"pg_catalog.convert_from(pg_catalog.decode('%s','hex'),'UTF8')" % text.encode().hex().encode()


def assignments(settings: Mapping[str, str | None], *, local: bool = False) -> list[bytes]:
    """Return a call of `set_config` for each setting. None takes one back to its default."""
    scope = b"true" if local else b"false"
    return [
        b"pg_catalog.set_config(%s,%s,%s)"
        % (literal(name), b"null" if value is None else literal(value), scope)
        for name, value in settings.items()
    ]


def apply_sql(settings: Mapping[str, str | None], *, local: bool = False) -> bytes:
    """Return one statement that sets `settings` for the session, or with `local` for the transaction."""
    return b"select " + b",".join(assignments(settings, local=local))


def set_sql(name: str, value: str | None, *, local: bool) -> bytes:
    """Return a statement for one setting. None is its default. Unlike a SELECT, SET takes no snapshot."""
    parts = name.split(".")
    values = _split_names(value) if value is not None and name.lower() in _LISTS else [value or ""]
    if not (values and all(0 < len(part.encode()) <= _MAX_NAME_BYTES for part in parts)):
        # SET would cut the name short, or quote a list that isn't one. This sets it whole, or says why not.
        return apply_sql({name: value}, local=local)
    target = b".".join(map(_identifier, parts))
    text = b"default" if value is None else b",".join(map(_constant, values))
    return b"set %s%s = %s" % (b"local " if local else b"", target, text)


def _split_names(text: str) -> list[str]:
    """Return the names in a list such as ``"$user", public``, or none if it is malformed."""
    names, position, text = [], 0, text.strip()
    while position < len(text):
        if not (item := _LIST_ITEM(text, position)):
            return []
        # Of a name without quotes, PostgreSQL lowers only the ASCII letters.
        names.append(item[2].encode().lower().decode() if item[2] else item[1].replace('""', '"'))
        position = item.end()
    return names or [""]


def _constant(text: str) -> bytes:
    text = text.replace("\\", "\\\\").replace("'", "''")
    if not text.isascii():
        text = "".join(char if char.isascii() else f"\\U{ord(char):08x}" for char in text)
    return b"E'%s'" % text.encode()


def _identifier(name: str) -> bytes:
    name = name.replace('"', '""')
    if name.isascii():
        return b'"%s"' % name.encode()
    return b'U&"%s"' % "".join(c if c.isascii() and c != "\\" else f"\\+{ord(c):06x}" for c in name).encode()
