"""Reads a pool's options from text, such as environment variables, and finds the option that a name means."""

from __future__ import annotations

import difflib
import inspect
import json
import pkgutil
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from string import ascii_lowercase
from typing import Any

from .foreign import equivalent

_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
#: The arguments of connect() that libpq doesn't parse, and for which the text "False" would be true.
_TYPED_KWARGS = {"autocommit": "bool", "prepare_threshold": "int | None"}
#: The type of `label_limits`, whose keys are patterns and whose values are numbers.
_COUNTS = "Mapping[str, int]"
#: PostgreSQL's units of time, in milliseconds, and the other usual spellings of two of them.
_UNITS = {"ms": 1, "s": 1000, "sec": 1000, "m": 60_000, "min": 60_000, "h": 3_600_000, "d": 86_400_000}


def option_types(cls: type) -> dict[str, str]:
    """Return the annotation of each option of a pool class. Its signature is the one list of them."""
    parameters = inspect.signature(cls).parameters.values()
    return {each.name: str(each.annotation) for each in parameters if each.kind is each.KEYWORD_ONLY}


def is_unset(value: object) -> bool:
    """Return whether `value` is blank text, which is how a deployment passes a variable that is unset."""
    return isinstance(value, str) and not value.strip()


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


def equivalent_option(name: str) -> str | None:
    """Return our option that does the job of another library's option, if there is one."""
    ours = equivalent(name)
    return ours.option if ours else None


def closest_option(name: str, known: Iterable[str]) -> str | None:
    """Return the option that an unknown name probably means: its equivalent, or one that is spelt like it."""
    if name == "conninfo":
        return name
    return equivalent_option(name) or next(iter(difflib.get_close_matches(name, known, 1, 0.65)), None)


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
