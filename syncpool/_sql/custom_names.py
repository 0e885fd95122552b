"""Finds the names of the custom settings that a text may make, and the stored code that it may run."""

from __future__ import annotations

import re
from typing import NamedTuple

from .reader import set_config_calls, with_bodies

_NAME = r"[^\W\d][\w$]*"
_DOTTED_NAME = re.compile(rf"(?<![\w$]){_NAME}(?:\.{_NAME})+")
#: What a text may run: the functions that it calls, the triggers of tables that it writes, and views.
_REFERENCES = {
    "function": re.compile(rf"(?<![\w$])({_NAME}) ?\("),
    "table": re.compile(rf"\b(?:into|update|delete from|truncate) (?:{_NAME}\.)?({_NAME})"),
    "view": re.compile(rf"\b(?:from|join) (?:{_NAME}\.)?({_NAME})"),
}
_READS_TABLE = re.compile(rf"\b(?:from|join) (?!pg_){_NAME}(?:\.{_NAME})?(?![\w$.]| ?\()").search
#: A string that is the first part of a name, such as 'app.', or a pattern for one.
_IS_PART_OF_NAME = re.compile(r"\w*\.|[\w.%]*\.\w*%.*").fullmatch
#: A string that begins a SET, and leaves its name to be added.
_IS_OPEN_SET = re.compile(r"set (?:session )?([\w.]*)(?:%.*)?|set()").fullmatch
_NAME_ARGUMENT = re.compile(
    r"\s*(?:(?P<constant>'_*')|(?P<parameter>\$\d+)|[\w$.]+)(?:\s*::[\w. ]+)?\s*"
).fullmatch


class Findings(NamedTuple):
    #: Anything with a dot in it. The server knows nothing of those that aren't settings.
    names: set[str]
    #: Each is a kind of `_REFERENCES` and a name, as in "function set_tenant".
    references: set[str]
    #: A variable may hold a name that no text does, from a table or from parts.
    makes_names: bool
    #: It makes a setting for the session, under a name that may be in no text.
    hides_name: bool


def find(sql: str, *, is_sent: bool, is_fed: bool) -> Findings:
    """Read a statement that `is_sent`, or else stored code, which `is_fed` if its caller `makes_names`."""
    names, references = set[str](), set[str]()
    makes_names, has_variable, has_expression = is_fed, False, False
    for masked, text in with_bodies(sql):
        code, plain = _plain(masked), _plain(text)
        names.update(_DOTTED_NAME.findall(plain), _DOTTED_NAME.findall(code))
        references.update(
            f"{kind} {name}" for kind, uses in _REFERENCES.items() for name in uses.findall(code)
        )
        makes_names |= bool(_READS_TABLE(code) or _IS_PART_OF_NAME(plain))
        if text is not sql and (open_set := _IS_OPEN_SET(plain.lower())):
            has_variable, has_expression = True, has_expression or bool(open_set[1])
        for name, _, scope in set_config_calls(masked):
            if masked[slice(*scope)].strip() == "true":
                continue
            if not (argument := _NAME_ARGUMENT(masked, *name)):
                has_expression = True
            elif not (argument["constant"] or (is_sent and argument["parameter"])):
                has_variable = True
    return Findings(names, references, makes_names, has_expression or (has_variable and makes_names))


def _plain(text: str) -> str:
    return re.sub(r" ?\. ?", ".", " ".join(text.replace('"', "").split()))
