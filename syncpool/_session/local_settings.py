"""Settings behind a transaction pooler, where each transaction has to set them for itself."""

from __future__ import annotations

import re
from collections.abc import Mapping

import psycopg
from psycopg.pq.abc import PGconn

from .._sql.settings import DATE_FORMATS, IDENTITY, QUOTING, is_on, normalized, set_sql

_ISOLATION_LEVELS = ("serializable", "repeatable read", "read committed", "read uncommitted")
#: The words of BEGIN for a default that is off, and for one that is on.
_MODES = {
    "default_transaction_read_only": (b" READ WRITE", b" READ ONLY"),
    "default_transaction_deferrable": (b" NOT DEFERRABLE", b" DEFERRABLE"),
}


class LocalSettings:
    """What each of a loan's transactions begins with. Raises if one of `settings` can't hold there."""

    __slots__ = ("changes_dates", "modes", "only_lifts_limits", "sets")

    def __init__(self, settings: Mapping[str, str], pgconn: PGconn) -> None:
        values = normalized(settings)
        for name in QUOTING:
            if name in values and not _is_in_force(pgconn, name, values.pop(name)):
                raise psycopg.ProgrammingError(
                    f"with pooler='transaction', {name} can't be in `settings`: psycopg would go on using "
                    "the value that it logged in with. Set it in the conninfo, or with ALTER ROLE ... SET."
                )
        #: psycopg learns of the new format only from an answer, so a statement can't travel with it.
        self.changes_dates = False
        for name in DATE_FORMATS:
            if value := values.get(name.lower()):
                self.changes_dates |= value.encode() != pgconn.parameter_status(name.encode())
        #: The server reads these defaults as a transaction begins, so they go into the BEGIN itself.
        self.modes = b"".join(
            [words[is_on(values[name])] for name, words in _MODES.items() if name in values]
        )
        if (level := values.get("default_transaction_isolation", "").lower()) in _ISOLATION_LEVELS:
            self.modes += b" ISOLATION LEVEL " + level.encode()
        #: A statement that allows no transaction can do without these.
        self.only_lifts_limits = all(
            name.endswith("_timeout") and re.fullmatch(r"0\s*[a-z]*", value) for name, value in values.items()
        )
        order = [name for name in values if name not in IDENTITY] + [
            name for name in IDENTITY if name in values
        ]
        self.sets = tuple([set_sql(name, values[name], local=True) for name in order])

    def opening(self, begin: bytes) -> tuple[bytes, ...]:
        """Return the statements to send for psycopg's `begin`, whose own modes come last, and so prevail."""
        return b"BEGIN" + self.modes + begin.removeprefix(b"BEGIN"), *self.sets


def _is_in_force(pgconn: PGconn, name: str, value: str) -> bool:
    reported = (pgconn.parameter_status(name.encode()) or b"").decode()
    if reported in ("on", "off"):
        return is_on(value) == is_on(reported)
    return re.sub(r"[\W_]", "", value).lower() == reported.replace("_", "").lower()
