"""Reads a pool's options from text, such as environment variables or an application's configuration."""

from __future__ import annotations

import inspect
import json
import math
import pkgutil
import re
from collections.abc import Mapping
from contextlib import suppress
from string import ascii_lowercase
from typing import Any

from .options import seconds_or_never

_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
#: The arguments of connect() that libpq doesn't parse, and for which the text "False" would be true.
_TYPED_KWARGS = {"autocommit": "bool", "prepare_threshold": "int | None"}
#: The type of `label_limits`, whose keys are patterns and whose values are numbers.
_COUNTS = "Mapping[str, int]"
#: PostgreSQL's units of time, in milliseconds, and the other usual spellings of two of them.
_UNITS = {"ms": 1, "s": 1000, "sec": 1000, "m": 60_000, "min": 60_000, "h": 3_600_000, "d": 86_400_000}
#: The options of SQLAlchemy's create_engine() that are about connecting or pooling, and ours for each.
_EQUIVALENTS = {
    "url": "conninfo",
    "creator": "conninfo",
    "connect_args": "kwargs",
    "client_encoding": "kwargs",
    "pool": "max_size",
    "pool_size": "max_size",
    "max_overflow": "max_size",
    "pool_timeout": "timeout",
    "pool_recycle": "max_lifetime",
    "pool_pre_ping": "ping_after",
    "pool_reset_on_return": "reset_session",
}


def option_types(cls: type) -> dict[str, str]:
    """Return the annotation of each option of a pool class. Its signature is the one list of them."""
    parameters = inspect.signature(cls).parameters.values()
    return {each.name: str(each.annotation) for each in parameters if each.kind is each.KEYWORD_ONLY}


def is_unset(value: object) -> bool:
    """Return whether `value` is blank text, which is how a deployment passes a variable that is unset."""
    return isinstance(value, str) and not value.strip()


def read_options(source: Mapping[Any, Any], prefix: str, types: Mapping[str, str]) -> dict[str, Any]:
    """Return the options in keys such as ``PREFIX_MAX_SIZE``, and ``PREFIX_SETTINGS__name`` for an entry.

    `types` has the annotation of each option. Any other key with the prefix raises `ValueError`.
    """
    options: dict[str, Any] = {}
    keys = [key for key in source if isinstance(key, str) and key.upper().startswith(f"{prefix.upper()}_")]
    for key in sorted(keys):  # a whole dict sorts before its entries
        name, is_entry, entry = key[len(prefix) + 1 :].partition("__")
        option, value = name.lower(), source[key]
        if option not in types or not key.startswith(f"{prefix}_{option.upper()}"):
            raise ValueError(f"{key!r} starts with {prefix}_, and the rest is no option's name in capitals")
        if is_unset(value):
            continue
        if not is_entry:
            options[option] = parse_option(key, value, types[option])
            continue
        entries = options.get(option, {})
        if not (types[option].startswith(("Settings", "Mapping")) and isinstance(entries, Mapping)):
            raise ValueError(f"{key!r} names an entry of {prefix}_{name}, which is not a dict")
        if option == "label_limits":  # labels are case-sensitive
            options[option] = {**entries, entry: parse_option(key, value, "int")}
        else:
            options[option] = {**entries, entry.lower(): value}
    if isinstance(kwargs := options.get("kwargs"), Mapping):
        options["kwargs"] = parse_kwargs(f"{prefix}_KWARGS", kwargs)
    return options


def parse_option(key: str, value: object, annotation: str) -> object:
    """Return the value that text stands for in an option of this type. Errors call the option `key`.

    Every float is a time in seconds, and may have a unit, as in "500ms". A number or a flag that can't be
    read is returned as text, so that the pool says what it wants.
    """
    kind = re.split(r"\W", annotation)[0]
    if type(value) is int and kind in ("bool", "str"):  # Flask's from_prefixed_env() has read it as JSON
        value = str(value)
    if annotation.startswith(_COUNTS) and isinstance(value, Mapping):
        return {name: parse_option(key, count, "int") for name, count in value.items()}
    if not isinstance(value, str):
        return value
    text = value.strip()
    word = text.lower()
    if word in ("none", "null") and annotation.endswith("None"):
        return None
    if kind == "bool":
        return _FLAGS.get(word, word)
    if kind in ("int", "float"):
        with suppress(ValueError):
            return int(text) if kind == "int" else _parse_seconds(word)
    elif annotation.startswith(_COUNTS):
        parsed = _parse_json(text, f'{key} must be a dict, or a JSON object such as {{"GET /reports/*": 2}}')
        return parse_option(key, parsed, annotation) if isinstance(parsed, dict) else parsed
    elif kind in ("Settings", "Mapping"):
        return _parse_json(text, f'{key} must be a dict, or a JSON object such as {{"name": "value"}}')
    elif kind == "list":
        return _parse_conninfos(key, text)
    elif kind in ("Callable", "type"):
        return _import(key, text)
    elif kind != "str":  # one of a few words
        return word
    return text


def parse_kwargs(key: str, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the `kwargs` option, with text converted where connect() needs another type."""
    parsed = dict(kwargs)
    for name in _TYPED_KWARGS.keys() & parsed.keys():
        parsed[name] = parse_option(name, parsed[name], _TYPED_KWARGS[name])
        if isinstance(parsed[name], str):
            raise ValueError(f"bad {key}: {name} must be of type {_TYPED_KWARGS[name]}")
    return parsed


def parse_deadline(setting: str, value: object) -> float | None:
    """Return the seconds in an application's setting, or None for no deadline. Errors call it `setting`."""
    given = None if is_unset(value) else parse_option(setting, value, "float | None")
    if given == 0 and not isinstance(given, bool):
        raise ValueError(f"{setting} must be more than 0 seconds. For no deadline, set it to None")
    try:
        seconds = seconds_or_never(setting, given)
    except TypeError as error:
        raise ValueError(str(error)) from None
    return None if seconds == math.inf else seconds


def equivalent_option(name: str) -> str | None:
    """Return our option that does the job of one of SQLAlchemy's, if there is one."""
    return _EQUIVALENTS.get(name)


def keys_at_fault(error: Exception, keys: Mapping[str, str]) -> str:
    """Return the keys to blame for a pool's error, which names options, as in "A or B".

    `keys` has the key of each option that was given, and "" for one that the program itself gave. The
    conninfo's is under "url", and is blamed if the error names no option.
    """
    words = re.findall(r"\w+", str(error).replace("conninfo", "url"))
    if words[:1] in (["replica"], ["replicas"]):
        words = ["replicas"]
    elif words[:1] in (["url"], ["kwargs"]):  # the advice that follows may name other options
        words = words[:1]
    named = [keys[word] for word in dict.fromkeys(words) if word in keys]
    return " or ".join(filter(None, named or [keys.get("url", "")]))


def _parse_seconds(text: str) -> float:
    number = text.rstrip(ascii_lowercase)
    unit = _UNITS.get(text[len(number) :])
    return float(number) * unit / 1000 if unit else float(text)


def _parse_json(text: str, complaint: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    raise ValueError(complaint)  # without the text or the decoder's error, which may hold a password


def _parse_conninfos(key: str, text: str) -> object:
    if text.startswith("["):
        complaint = f"{key} must be a list, a JSON array, or URLs with spaces or commas between them"
        return _parse_json(text, complaint)
    # A URL may have commas of its own, and a conninfo spaces, so split only where another URL starts.
    return re.split(r"[\s,]+(?=postgres(?:ql)?(?:\+\w+)?://)", text.strip(", "))


def _import(key: str, text: str) -> object:
    module, _, name = text.replace(":", ".").rpartition(".")
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{key} can't be imported: write it as 'package.module:name'") from error
