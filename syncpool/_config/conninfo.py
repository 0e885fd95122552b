"""Checks of the connection parameters, whether from `conninfo`, `kwargs`, the environment or a service file.

libpq, psycopg and the server all quote a value that they can't use, and a slip can move the password into any
value. So such values are refused before a connect, and no error from here quotes a value.
"""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from ..errors import one_line

MAX_CONNINFO_LENGTH = 100_000

_DEFAULTS = {option.keyword.decode(): option for option in pq.Conninfo.parse(b"")}
_VARIABLES = {keyword: option.envvar.decode() for keyword, option in _DEFAULTS.items() if option.envvar}
LIBPQ_KEYWORDS = frozenset(_DEFAULTS)
_CONNECT_ARGUMENTS = LIBPQ_KEYWORDS | {
    "autocommit",
    "context",
    "cursor_factory",
    "prepare_threshold",
    "row_factory",
}
#: These may hold any text, and nothing quotes them.
_SECRETS = {"password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key"}
#: Errors quote these, and each holds one name or a list of them.
_NAMES = {"dbname", "host", "service", "user"}
_URL_STARTS = ("postgresql://", "postgres://")

# The key, with a letter missing or doubled too, and its short forms.
_PASSWORD_KEY = r"(?:pas{1,3}w{1,2}(?:or|ro|o|r)?d|pwd|(?<![a-z])(?:pass|pw)|client_secret)"
_ENCODING_ADVICE = (
    "In a URL, percent-encode any @ / % ? & or space in the password; in key=value form, quote it."
)
_SEPARATOR_ADVICE = (
    "Put spaces between key=value pairs. In a URL, put ? before the first parameter and & between the others."
)


def check_conninfo(conninfo: object) -> str:
    """Return the conninfo without the space around it, or raise an error that names the mistake."""
    if not isinstance(conninfo, str):
        raise TypeError(
            f"conninfo must be a str, or a function that gives one, not {type(conninfo).__name__}"
        )
    if len(conninfo) > MAX_CONNINFO_LENGTH:
        raise ValueError(f"conninfo is over the limit of {MAX_CONNINFO_LENGTH:,} characters")
    if "\0" in conninfo:
        raise ValueError("conninfo holds a NUL character")
    conninfo = conninfo.strip()  # a URL read from a file ends in a newline
    params = None
    try:
        params = conninfo_to_dict(conninfo)
    except UnicodeError:
        problem = "it is not valid UTF-8."
    except psycopg.ProgrammingError as error:
        # libpq quotes the string after the cause, with marks that depend on its language.
        problem = re.split(r"[^\w /%-]", one_line(error))[0].strip() + "."
    if params is None:
        # Raised out here so that libpq's message doesn't travel along as the context.
        raise ValueError(f"conninfo {_explain(conninfo, problem)}")
    if conninfo.startswith(_URL_STARTS) and _has_stray_at(conninfo):
        raise ValueError(f"conninfo is malformed: it has a stray '@'. {_ENCODING_ADVICE}")
    for keyword, value in params.items():
        check_value(keyword, str(value), _in_conninfo(keyword))
    if not _is_port_list(str(params.get("port", ""))):
        raise ValueError(f"conninfo is malformed: the port is not a number up to 65535. {_ENCODING_ADVICE}")
    return conninfo


def check_kwargs(kwargs: object, cls: type[psycopg.Connection[Any]]) -> dict[str, Any]:
    """Return a copy of `kwargs`, or raise an error that names the mistake."""
    if not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict, or a function that gives one, not {type(kwargs).__name__}")
    if not has_own_connect(cls):
        for name in (str(name) for name in kwargs if name not in _CONNECT_ARGUMENTS):
            shown = repr(name) if re.fullmatch(r"[\w.-]{1,63}", name) else "a key"
            raise ValueError(f"kwargs has {shown}, which connect() does not take")
    for keyword, value in _libpq_part(kwargs).items():
        check_value(keyword, value, _in_kwargs(keyword))
    return dict(kwargs)


def has_own_connect(cls: type[psycopg.Connection[Any]]) -> bool:
    """Return whether a connection class overrides psycopg's `connect()`."""
    return any("connect" in vars(base) for base in cls.__mro__[: cls.__mro__.index(psycopg.Connection)])


def check_parameters(
    conninfo: str, kwargs: Mapping[str, Any], name_of: Callable[[str], str] | None = None
) -> None:
    """Check each value that a connect would use. `name_of` says what the user calls a key of `kwargs`."""
    given = {key: (str(value), _in_conninfo(key)) for key, value in conninfo_to_dict(conninfo).items()}
    given |= {key: (value, (name_of or _in_kwargs)(key)) for key, value in _libpq_part(kwargs).items()}
    for keyword, (value, source) in given.items():
        check_value(keyword, value, source)
    effective = effective_parameters(conninfo, kwargs)
    for keyword, variable in _VARIABLES.items():
        value = os.fsencode(os.environ.get(variable, "")).decode(errors="replace")  # libpq takes any bytes
        # A service file overrides the environment, except for the lookup that psycopg makes by itself.
        if value and keyword not in given and (effective.get(keyword, value) == value or keyword == "host"):
            check_value(keyword, value, variable)
            given[keyword] = value, variable
    if effective.get("dbname") == effective.get("user"):  # libpq's default
        effective.pop("dbname", None)
    for keyword in effective.keys() - given.keys():
        given[keyword] = effective[keyword], f"the service file's {keyword}"
        check_value(keyword, *given[keyword])
    for keyword, (value, source) in given.items():
        if keyword == "port" and not _is_port_list(value):
            raise ValueError(f"{source} is not a number up to 65535")
        # Beside a hostaddr, the host is only a name for TLS and the password file, and can be any text.
        if keyword == "host" and "hostaddr" not in effective and not all(map(_is_host, value.split(","))):
            raise ValueError(
                f"{source} is not a host name, an IP address or a socket's folder. Give the port, the user "
                "and the password separately, and put commas between hosts."
            )


def check_value(keyword: str, value: str, source: str) -> None:
    """Refuse a value that has swallowed a password or other parameters. The error calls it `source`."""
    if "\0" in value:
        raise ValueError(f"{source} holds a NUL character")
    if re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{source} is not valid UTF-8")
    if keyword in _SECRETS:
        return
    if keyword == "options":  # a custom setting may have any name
        value = re.sub(r"(?<!\S)(-c\s*|--)\w+\.[\w.]+=", "", value)
    if _holds_url(keyword, value):
        raise ValueError(f"{source} holds a URL, or part of one. It takes only the {keyword} itself.")
    if re.match(r"(ssl)?password\s*=", value) and source == _in_conninfo(keyword):
        raise ValueError(f"conninfo is malformed: {keyword}, the key before the password, has no value.")
    if re.search(rf"""{_PASSWORD_KEY}["']?\s*=""", value, re.I) or (
        keyword in _NAMES and re.search(rf"""[;&?"']\s?{_PASSWORD_KEY}""", value, re.I)
    ):
        raise ValueError(f"{source} has a password in it, after a wrong separator. {_SEPARATOR_ADVICE}")
    # After a semicolon or a space, only libpq's own keywords count: a role may be called CN=app; OU=it.
    if keyword in _NAMES and any(
        mark in "&?" or name.lower() in LIBPQ_KEYWORDS for mark, name in re.findall(r"([;&?\s])(\w+)=", value)
    ):
        raise ValueError(f"{source} has other parameters in it, after a wrong separator. {_SEPARATOR_ADVICE}")


def effective_parameters(conninfo: str, kwargs: Mapping[str, Any]) -> dict[str, str]:
    """Return what libpq will use, with the environment and any service file, less passwords and sslmode."""
    # libpq fills in its defaults, then stops at the impossible sslmode before it makes a socket.
    params = _libpq_part(kwargs) | {"sslmode": "-"}
    probe = pq.PGconn.connect_start(make_conninfo(conninfo, **params).encode())
    try:
        return {
            option.keyword.decode(): option.val.decode(errors="replace")
            for option in probe.info
            if option.val and option.keyword != b"sslmode" and option.dispchar != b"*"
        }
    finally:
        probe.finish()


def _libpq_part(kwargs: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(value) for key, value in kwargs.items() if key in LIBPQ_KEYWORDS and value is not None}


def _in_conninfo(keyword: str) -> str:
    return f"conninfo's {keyword}"


def _in_kwargs(keyword: str) -> str:
    return f"kwargs[{keyword!r}]"


def _holds_url(keyword: str, value: str) -> bool:
    # A role may be called spiffe://cluster/app or IAM:ann@example.com, and a folder /cloudsql/a:b:c.
    if keyword in _NAMES and re.search(r"postgres(ql)?(\+\w+)?:/", value, re.I):
        return True
    login, _, place = value.rpartition("@")
    if keyword == "dbname" or (keyword == "user" and re.search("[:/]", place)):
        return ":" in login
    return ":" in login.partition("://")[2]


def _has_stray_at(url: str) -> bool:
    # libpq takes the login to end at the first @ that comes before any /, even if that is in a parameter.
    rest = url.partition("://")[2]
    login = match[0] if (match := re.match(r"[^@/]*@", rest)) else ""
    is_in_parameter = re.search("(^|&)password=", login.partition("?")[2])
    return bool(is_in_parameter) or "@" in rest.removeprefix(login).partition("?")[0]


def _is_port_list(text: str) -> bool:
    ports = [port.strip() for port in text.split(",")]
    return all(re.fullmatch(r"\+?[0-9]{1,9}", port) and int(port) <= 65535 for port in ports if port)


def _is_host(text: str) -> bool:
    host = text.strip()
    if re.match(r"[/@\\]|[A-Za-z]:[/\\]", host) or re.fullmatch(r"(?:[\w.-]|[^\0-\x7f])*", host):
        return True
    try:
        ipaddress.IPv6Address(host)
    except ValueError:
        return False
    return True


def _explain(conninfo: str, problem: str) -> str:
    """Say what is wrong with a conninfo that libpq can't parse. `problem` is libpq's own account."""
    if re.match(r"postgres(ql)?\+\w+://", conninfo):
        return "is an SQLAlchemy URL: drop the '+driver', so that it starts 'postgresql://'"
    if conninfo.lower().startswith("jdbc:"):
        return "is a JDBC URL: drop the 'jdbc:', as it must start with exactly 'postgresql://'"
    if not conninfo.startswith(_URL_STARTS):
        if re.match(r"""(\w+=)?["']?([\w+:]+://|postgres(ql)?[:/])""", conninfo):
            return "looks like a URL, so it must start with exactly 'postgresql://'"
        if re.match(r"[\w ]+=[^;=]*;[\w ]+=", conninfo):
            return "has semicolons between its pairs, as in ADO.NET or ODBC: put spaces between them"
        if problem.startswith("missing"):
            problem = "it is neither a postgresql:// URL nor a list of key=value pairs."
    if name := _unknown_parameter(conninfo):
        return f"has {name!r}, which is no connection parameter of libpq's"
    if problem.startswith(("invalid connection option", "invalid URI query parameter")):
        problem = "it has an unknown parameter, whose name is not shown as it may be part of the password."
    return f"is malformed: {problem} {_ENCODING_ADVICE}"


def _unknown_parameter(conninfo: str) -> str | None:
    """Return the first parameter that libpq doesn't know, unless its name could be part of a password."""
    for name, value, is_quoted in _pairs(conninfo):
        if name in _SECRETS and not is_quoted:
            break
        if name in LIBPQ_KEYWORDS or name == "requiressl" or (name, value) == ("ssl", "true"):
            continue
        # A password in base64 looks like a key with no value, and one that has lost its = like a long key.
        is_word = re.fullmatch(r"[A-Za-z][a-z]*(?:[_.-][a-z]+|[A-Z][a-z]+){0,7}", name) and value.strip("=")
        return name if is_word and len(name) < 64 and not re.search(_PASSWORD_KEY, name, re.I) else None
    return None


def _pairs(conninfo: str) -> Iterator[tuple[str, str, bool]]:
    """Yield the name and value of each parameter, and whether quotes show where the value ends."""
    if conninfo.startswith(_URL_STARTS):
        place, _, query = conninfo.partition("?")
        # With an @ after it, the ? may be inside the password, unless the @ is in the name of a user.
        if "@" in re.sub(r"(^|&)user=[^&/:]*(?=&|$)", "", query) or _has_stray_at(place):
            return
        for pair in query.split("&"):
            name, equals, value = pair.partition("=")
            if not equals:
                return
            yield name, value, False
    else:
        pattern = re.compile(r"\s*([^\s=]+)\s*=\s*('(?:\\.|[^\\'])*'(?!\S)|(?:\\.|\S)*)")
        position = 0
        while match := pattern.match(conninfo, position):
            position = match.end()
            yield match[1], match[2], bool(re.fullmatch(r"'(?:\\.|[^\\'])+'", match[2]))
