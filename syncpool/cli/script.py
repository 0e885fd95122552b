"""The SQL that `knee` repeats: reading it, keeping it read-only, and trying it once."""

from __future__ import annotations

import io
import json
import re
from dataclasses import dataclass
from pathlib import Path

from psycopg import pq

from .._sql import lexer, reader
from .link import Link, Overdue, Refused
from .output import Failure, amount

#: About a millisecond of a server's CPU: enough that one client can keep a large server busy.
BUILT_IN = "select sum(n) from generate_series(1, 10000) n"
MAX_BYTES = 2**20
_GUARD = "set transaction read only;"


@dataclass(frozen=True)
class Statement:
    text: str
    line: int


@dataclass(frozen=True)
class Script:
    name: str
    statements: list[Statement]
    allow_writes: bool

    @property
    def message(self) -> bytes:
        """One round trip. Each statement has its own guard, since the one before may be a COMMIT."""
        guard = "" if self.allow_writes else _GUARD
        return ";".join(guard + statement.text for statement in self.statements).encode()

    def rehearse(self, link: Link, deadline: float) -> None:
        if link.is_pooled():
            for statement in self.statements:
                if any(not (each.is_local or each.is_reset) for each in reader.read(statement.text).changes):
                    problem = "behind a pooler, SET would reach other clients: use SET LOCAL"
                    raise Failure(f"{self.name}, line {statement.line}: {problem}")
        try:
            for statement in self.statements:
                self._parse(link, statement, deadline)
            link.execute(self.message, deadline)
        except Refused as error:
            raise self.failure(error) from None
        except Overdue:
            raise Failure(f"{self.name} did not finish once in the time allowed: raise --seconds") from None
        if link.pgconn.transaction_status != pq.TransactionStatus.IDLE:
            raise Failure(f"{self.name} leaves a transaction open: end it with COMMIT")

    def failure(self, error: Refused) -> Failure:
        is_guarded = error.sqlstate == "25006" and not self.allow_writes
        hint = ". To let it write, pass --allow-writes" if is_guarded else ""
        return Failure(f"{self.name} failed: {error}{hint}")

    def _parse(self, link: Link, statement: Statement, deadline: float) -> None:
        """Have the server confirm that this is one whole statement, so that none slips past its guard."""
        link.pgconn.send_prepare(b"", statement.text.encode())
        try:
            link.wait(deadline)
        except Refused as error:
            if error.sqlstate == "42601":  # any other error may be cured by the statements before it
                line = statement.line + statement.text.count("\n", 0, error.position - 1)
                raise Failure(f"{self.name}, line {line}: {error}") from None


def load_script(path: Path | None, allow_writes: bool) -> Script:
    name, source = (str(path), _read(path)) if path else ("the built-in query", BUILT_IN)
    masked, statements = lexer.mask(source), []
    if fault := re.search(r"/\*|\\\w*", masked):
        problem = f"{fault[0]} is a command of psql or pgbench, and only SQL can be run"
        line = source.count("\n", 0, fault.start()) + 1
        raise Failure(
            f"{name}, line {line}: {'this comment is never closed' if fault[0] == '/*' else problem}"
        )
    line, counted_to = 1, 0
    for start, end in lexer.statements(masked):
        line, counted_to = line + source.count("\n", counted_to, start), start
        statements.append(Statement(source[start:end], line))
    if not statements:
        raise Failure(f"{name} holds no SQL statement")
    return Script(name, statements, allow_writes)


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise Failure(f"{path} is over the limit of {amount(MAX_BYTES)}")
        # UTF-8, unless a byte-order mark says otherwise.
        source = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise Failure(f"could not read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Failure(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8") from None
    if "\0" in source:
        raise Failure(f"{path} holds a NUL character. Save the file as UTF-8 text")
    return source
