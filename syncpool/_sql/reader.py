"""Says what SQL text may do. It sees every statement of a string, and errs towards yes.

It can't see inside a stored function. So it only ever adds to what the pool does, and never spares a reset.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, pairwise
from typing import Any, Literal, NamedTuple

from .lexer import NAME, mask, statements, unquote
from .settings import is_on

#: A longer text is read each time that it is sent, which costs less than sending it.
MAX_CACHED_LENGTH = 8192
#: How deep a DO block and the strings that it executes are followed.
_MAX_DEPTH = 3

#: State that stays on the session after its transaction, other than a setting.
Leftover = Literal["listen", "prepare", "temp", "lock", "cursor", "seed", "dblink"]

#: Words that come before a bracket in a query, and functions of PostgreSQL's own that change nothing.
_HARMLESS = frozenset(
    """select from where and or not in on as by any all some exists distinct union intersect except having
    filter over group when then else case like ilike between is join using lateral values array row limit
    offset with materialized copy explain analyze stdout zone varchar numeric char timestamp cast coalesce
    nullif greatest least extract count sum avg min max bool_and bool_or array_agg string_agg row_number rank
    upper lower length repeat replace substring substr trim concat left right position md5 format abs round
    floor ceil random now clock_timestamp date date_trunc date_part timezone to_char generate_series unnest
    json_agg jsonb_agg json_build_object jsonb_build_object row_to_json to_json to_jsonb to_tsvector
    to_tsquery to_regclass to_regtype current_setting current_schema current_database version pg_sleep
    pg_backend_pid pg_is_in_recovery inet_server_port currval lastval set_config statement_timestamp
    transaction_timestamp stddev stddev_pop stddev_samp variance var_pop var_samp dense_rank lag lead ntile
    first_value last_value age power sqrt mod ceiling sign strpos lpad rpad ltrim rtrim btrim reverse initcap
    char_length split_part regexp_replace array_length cardinality jsonb_array_length jsonb_typeof ts_rank
    plainto_tsquery websearch_to_tsquery gen_random_uuid make_interval to_timestamp""".split()  # noqa: SIM905
)
_WITHOUT_SNAPSHOT = frozenset(
    {"set", "reset", "show", "lock", "listen", "unlisten", "notify", "fetch", "move"}
)
_QUERIES = frozenset({"select", "values", "table", "with", "explain", "declare", "copy"})
_CONTROLS = frozenset({"begin", "start", "commit", "end", "rollback", "abort", "savepoint", "release"})
_SPELLINGS = {
    "time zone": "timezone",
    "schema": "search_path",
    "names": "client_encoding",
    "xml option": "xmloption",
    "session authorization": "session_authorization",
    "session characteristics": "default_transaction_isolation",
}

_OPENING = re.compile(r"[\s(]*(\w*)\s*(\w*)\s*(\w*)").match
# On reversed text, so that the search can skip from bracket to bracket.
_REVERSED_CALLS = re.compile(rf'\(\s*([{NAME}".]+)', re.A).findall
_REVERSED_HARMLESS = frozenset((schema + name)[::-1] for name in _HARMLESS for schema in ("", "pg_catalog."))
_LEADING_CALL = re.compile(rf'\Aselect\s+(?:\*\s*from\s+)?([{NAME}".]+)\s*\(', re.A).findall
_FROM_TABLE = re.compile(rf'\bfrom\s+[{NAME}".]+(?![{NAME}".]|\s*\()', re.A).search
_RUNS_ALONE = re.compile(
    r"vacuum|cluster|reindex|\w+\s+(?:database|system|tablespace|(?:unique\s+)?index\s+concurrently)\b"
).match
#: These commit as they go, so one that fails may leave an invalid index or a partition half detached.
_IN_STEPS = re.compile(r"(?:create|drop|reindex|alter)\b.*?\bconcurrently\b", re.S).match
#: Statements that name a function, or store a call of it, and don't run it.
_ONLY_DEFINES = re.compile(
    r"grant|revoke|comment|drop|(?:create|alter)\s+(?:or\s+replace\s+)?"
    r"(?:function|procedure|view|rule|policy|trigger)\b"
).match
_ASSIGNMENT = re.compile(r"\w+\s*:?=").match
_MODIFIES = re.compile(r'(?<!")\b(?:insert|update|delete|merge|into|create|execute|refresh)\b').search
_INTO = re.compile(r'(?<!")\binto\b').search
_SET = re.compile(
    r"(re)?set\s+(?:(local)\s+|session\s+(?!authorization|characteristics))?"
    r'(time\s+zone|xml\s+option|session\s+\w+|[\w$"]+(?:\s*\.\s*[\w$"]+)*)?\s*'
    r"((?:to|=)?\s*default\Z|(?<=zone\s)local\Z)?"
).match
_TEMPORARY = re.compile(
    r"create\s+(?:or\s+replace\s+)?"
    r'(?:(?:global\s+|local\s+)?temp(?:orary)?\b|\w+\s+(?:if\s+not\s+exists\s+)?"?pg_temp"?\s*\.)'
).match
_INTO_TEMPORARY = re.compile(
    r'(?<!insert )\binto\s+(?:(?:global\s+|local\s+)?temp(?:orary)?\s|"?pg_temp"?\s*\.)'
).search
_SESSION_CALLS = re.compile(
    r"\b(?:(?P<lock>pg_(?:try_)?advisory_lock(?:_shared)?)|(?P<seed>setseed)|(?P<dblink>dblink_connect(?:_u)?)"
    r'|(?P<sequence>currval|lastval))"?\s*\('
).finditer
_BRACKETS = re.compile(r'\bset_config"?\s*\(|[][(),]').finditer
_ARGUMENT = re.compile(r"\s*(?:('_*')|\$(\d{1,5})|(true|false|null))(?:\s*::\s*\w+)?\s*").fullmatch
_STRINGS = re.compile(r"'_*'").finditer
_BLOCK_WORDS = re.compile(r"\b(?:begin|then|else|loop)\b").sub


class Change(NamedTuple):
    """A change of a setting. Until `bind`, an int stands for the parameter with that index."""

    #: In lower case. Empty if it isn't known, and "all" for every setting but the role.
    name: Any
    #: It ends with its transaction.
    is_local: Any
    #: It goes back to the setting's default.
    is_reset: Any
    #: The text goes on with a statement that would run under it.
    is_followed: bool = False

    def bind(self, params: Sequence[Any] | None) -> Change:
        """Return the change that the statement makes with these parameters, as psycopg has dumped them."""

        def text(index: int) -> str | None:
            value = params[index] if params and 0 <= index < len(params) else b""
            return None if value is None else bytes(value).decode("latin-1").lower()

        name, is_local, is_reset, is_followed = self
        if type(name) is int:
            name = text(name) or ""
        if type(is_local) is int:
            is_local = (given := text(is_local) or "") == "\1" or is_on(given)
        return Change(
            name, is_local, text(is_reset) is None if type(is_reset) is int else is_reset, is_followed
        )


@dataclass(slots=True)
class Effects:
    """What a text may do. One object serves every use of that text, so nobody changes it."""

    count: int = 0
    #: The first word of the first statement.
    command: str = ""
    writes: bool = False
    takes_snapshot: bool = False
    #: It has a statement that begins or ends a transaction or a savepoint.
    controls: bool = False
    begins: bool = False
    commits: bool = False
    #: It commits or rolls back the whole transaction, and perhaps goes on after that.
    ends: bool = False
    goes_on_after_end: bool = False
    #: All that it does is to roll back, or to release a savepoint.
    unwinds: bool = False
    #: It prepares a transaction for a two-phase commit, or finishes one that is prepared.
    prepares_transaction: bool = False
    finishes_prepared: bool = False
    #: Outside a transaction, it can commit part of its work and go on.
    is_procedure: bool = False
    #: It can't run in a transaction, as VACUUM can't.
    runs_alone: bool = False
    #: It sends a notification, which the server doesn't count as a write until the commit.
    notifies: bool = False
    #: It is there to call the application's own code, which may do anything to the session.
    is_opaque: bool = False
    #: It is such a statement, or a query that calls any function which the pool can't see into.
    calls: bool = False
    #: It releases an advisory lock.
    unlocks: bool = False
    #: It reads what an earlier nextval() has left on the session.
    reads_sequence: bool = False
    deallocates: bool = False
    makes_temporary: bool = False
    changes: list[Change] = field(default_factory=list)
    leftovers: list[Leftover] = field(default_factory=list)
    #: It has any of the last six effects.
    touches_session: bool = False


#: Stands for no text at all.
NOTHING = Effects()


def read(sql: str, backslash_escapes: bool = False) -> Effects:
    """Return what the text may do. `backslash_escapes` stands for ``standard_conforming_strings = off``."""
    return (_read_cached if len(sql) <= MAX_CACHED_LENGTH else _read)(sql, backslash_escapes)


def read_stored(definition: str) -> Effects:
    """Return what a function or a view may do, given the server's own text of its definition."""
    body = definition.partition("\nAS ")[2]  # a function in standard SQL has no such string
    return read(f"do {body}" if body else f"select {definition}")


def _read(sql: str, backslash_escapes: bool) -> Effects:
    effects, masked = Effects(), _mask(sql, backslash_escapes)
    followed = 0
    for start, end in statements(masked):
        if not masked.startswith(("set", "reset", "commit", "end", "rollback"), start):
            followed = len(effects.changes)
        _read_statement(effects, masked[start:end], sql[start:end])
    effects.changes[:followed] = [each._replace(is_followed=True) for each in effects.changes[:followed]]
    has_state = effects.changes or effects.leftovers or effects.makes_temporary
    effects.touches_session = bool(
        has_state or effects.calls or effects.reads_sequence or effects.deallocates
    )
    return effects


_read_cached = lru_cache(maxsize=512)(_read)


def _mask(sql: str, backslash_escapes: bool = False) -> str:
    # U+0130 is the one letter whose lower case is longer, which would shift every position after it.
    return mask(sql, backslash_escapes=backslash_escapes).replace("\u0130", "\u0131").lower()


def _read_statement(effects: Effects, masked: str, sql: str) -> None:
    """Add the effects of one statement, which is given both masked and as it was written."""
    first, second, third = _first_words(masked)
    effects.goes_on_after_end |= effects.ends
    effects.unwinds = first in ("rollback", "abort", "release") and (effects.unwinds or not effects.count)
    effects.count += 1
    effects.command = effects.command or first
    is_prepare = (first, second, third) == ("prepare", "transaction", "")
    if first in _CONTROLS or is_prepare:
        effects.controls = True
        effects.begins |= first in ("begin", "start")
        effects.prepares_transaction |= is_prepare
        if second == "prepared":
            effects.finishes_prepared = True
            effects.writes |= first == "commit"
        elif first in ("commit", "end", "prepare"):
            effects.commits = effects.ends = True
        elif first in ("rollback", "abort"):
            effects.ends |= "to" not in (second, third)
        return
    effects.takes_snapshot |= first not in _WITHOUT_SNAPSHOT
    effects.writes = effects.writes or _may_write(first, masked)
    effects.notifies |= first == "notify" or "pg_notify" in masked
    effects.runs_alone |= bool(_RUNS_ALONE(masked))
    effects.is_procedure |= first == "call" or bool(_IN_STEPS(masked))
    if first in ("call", "do", "execute"):
        effects.is_opaque = True
    elif first == "select" and effects.writes:
        calls = (
            _LEADING_CALL(masked) if _FROM_TABLE(masked) else [c[::-1] for c in _REVERSED_CALLS(masked[::-1])]
        )
        for name in [call.removeprefix("pg_catalog.") for call in calls]:
            effects.is_opaque |= not (name in _HARMLESS or name.startswith(("pg_", "nextval", "setval")))
    effects.calls |= effects.is_opaque or (first == "select" and effects.writes)
    effects.unlocks |= "advisory_unlock" in masked
    _read_session_state(effects, masked, sql, 0)


def _first_words(masked: str) -> tuple[str, ...]:
    opening = _OPENING(masked)
    assert opening is not None
    return opening.groups()


def _may_write(first: str, masked: str) -> bool:
    if first not in _QUERIES:
        return first == "notify" or first not in _WITHOUT_SNAPSHOT | {"close", "discard", "deallocate"}
    if first == "copy" and not masked[4:].lstrip().startswith("("):
        return not re.search(r"\bto\s+stdout\b", masked)
    if ("into" in masked and _INTO(masked)) if first == "select" else _MODIFIES(masked):
        return True
    return "(" in masked and not _REVERSED_HARMLESS.issuperset(_REVERSED_CALLS(masked[::-1]))


def _read_session_state(effects: Effects, masked: str, sql: str, depth: int) -> None:
    """Add what one statement may do to the session. It may stand in a DO block, `depth` levels down."""
    first, second, _ = _first_words("" if depth and _ASSIGNMENT(masked) else masked)
    if first in ("set", "reset"):
        _read_set(effects, masked)
    elif first in ("listen", "prepare"):
        effects.leftovers.append("listen" if first == "listen" else "prepare")
    elif first == "declare" and re.search(r"\bwith\s+hold\b", masked):
        effects.leftovers.append("cursor")
    elif first == "deallocate" and masked.split()[-1] == "all":
        effects.deallocates = True
    elif (first, second) == ("discard", "all"):
        effects.deallocates = True
        effects.changes += Change("all", False, True), Change("session_authorization", False, True)
    elif first == "update" and second in ("pg_settings", "pg_catalog") and "pg_settings" in masked:
        effects.changes.append(Change("", False, False))
    elif "temp" in masked and _makes_temporary(first, masked, depth):
        effects.makes_temporary = True
        if not re.search(r"\bon\s+commit\s+drop\b", masked):
            effects.leftovers.append("temp")
    elif first == "do" or (depth and first == "execute"):
        _read_block(effects, masked, sql, depth + 1)
    elif depth and first in ("commit", "rollback", "call"):
        effects.is_procedure = True
    elif _ONLY_DEFINES(masked):
        return
    if "set_config" in masked:
        _read_set_configs(effects, masked, sql)
    if "advisory_l" in masked or "setseed" in masked or "dblink_c" in masked or "val" in masked:
        for call in _SESSION_CALLS(masked):
            if call.lastgroup == "sequence":
                effects.reads_sequence = True
            else:
                effects.leftovers.append(call.lastgroup)  # type: ignore[arg-type]


def _makes_temporary(first: str, masked: str, depth: int) -> bool:
    if first == "explain":
        return "analy" in masked and bool(_TEMPORARY(masked, max(masked.find("create"), 0)))
    return bool(_TEMPORARY(masked) or (first in ("select", "with") and not depth and _INTO_TEMPORARY(masked)))


def _read_block(effects: Effects, masked: str, sql: str, depth: int) -> None:
    """Add what the body of a DO block may do to the session, or a string that such a block executes."""
    if depth > _MAX_DEPTH:
        effects.changes.append(Change("", False, False))
        return
    # The later strings of an EXECUTE are the middle of its statement, or its parameters.
    for string in islice(_STRINGS(masked), 2 if masked.startswith("do") else 1):
        body = unquote(sql[string.start() : string.end()])
        inner = _BLOCK_WORDS(lambda word: ";".ljust(len(word[0])), _mask(body))
        for start, end in statements(inner):
            _read_session_state(effects, inner[start:end], body[start:end], depth)


def _read_set(effects: Effects, masked: str) -> None:
    if not (found := _SET(masked)):  # as in SET"name"
        effects.changes.append(Change("", False, False))
        return
    words = " ".join((found[3] or "").split())
    name = _SPELLINGS.get(words) or words.replace('"', "").replace(" ", "")
    if name == "seed":
        effects.leftovers.append("seed")
    elif name not in ("transaction", "constraints"):
        effects.changes.append(Change(name, bool(found[2]), bool(found[1] or found[4])))


def _read_set_configs(effects: Effects, masked: str, sql: str) -> None:
    def value(start: int, end: int) -> str | int | None:
        """Return an argument's text, or its parameter's index. None is NULL, and "" is any expression."""
        if not (found := _ARGUMENT(masked, start, end)):
            return ""
        if found[1]:
            return unquote(sql[found.start(1) : found.end(1)]).lower()
        return int(found[2]) - 1 if found[2] else None if found[3] == "null" else found[3]

    for arguments in set_config_calls(masked):
        name, setting, scope = (value(*span) for span in arguments)
        is_local = scope if isinstance(scope, int) else is_on(scope or "")
        is_reset = setting if isinstance(setting, int) else setting is None
        effects.changes.append(Change("" if name is None else name, is_local, is_reset))


def set_config_calls(masked: str) -> Iterator[list[tuple[int, int]]]:
    """Yield, for each call of set_config() in masked text, where its three arguments start and end."""
    # For each open bracket of a set_config(), where its arguments start. For any other, None.
    open_brackets: list[list[int] | None] = []
    for sign in _BRACKETS(masked):
        if sign[0][-1] in "([":
            open_brackets.append([sign.end()] if len(sign[0]) > 1 else None)
        elif open_brackets and (starts := open_brackets[-1] if sign[0] == "," else open_brackets.pop()):
            starts.append(sign.end())
            if sign[0] != "," and len(starts) == 4:
                yield [(start, after - 1) for start, after in pairwise(starts)]


def with_bodies(sql: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield the text and each string in it, which may be a body of code, both masked and as written."""
    masked = _mask(sql)
    yield masked, sql
    for string in _STRINGS(masked) if depth < _MAX_DEPTH else ():
        yield from with_bodies(unquote(sql[string.start() : string.end()]), depth + 1)
