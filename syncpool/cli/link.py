"""A connection on which every wait has a deadline, and which sets nothing beyond a transaction."""

from __future__ import annotations

import json
import math
import os
import re
import selectors
import time
from contextlib import suppress
from typing import Any

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq.abc import PGresult

from .._config.conninfo import check_conninfo, check_parameters
from .._connect.target import CONNECT_TIMEOUT
from ..errors import one_line
from .output import Failure

Row = dict[str, Any]
ANSWER_TIMEOUT = 10.0
CANCEL_TIMEOUT = 2.0
_COPYING = (pq.ExecStatus.COPY_IN, pq.ExecStatus.COPY_OUT, pq.ExecStatus.COPY_BOTH)


class Refused(Failure):
    """The server answered a statement with an error, and the connection still works."""

    def __init__(self, result: PGresult) -> None:
        message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        super().__init__(message.decode(errors="replace"))
        self.sqlstate = (result.error_field(pq.DiagnosticField.SQLSTATE) or b"").decode()
        self.position = int(result.error_field(pq.DiagnosticField.STATEMENT_POSITION) or 1)


class Overdue(Failure):
    pass


def conninfo_from(words: tuple[str, ...]) -> str:
    """Return the conninfo in what psql would take, or in key=value pairs that are not in quotes."""
    if len(words) == 1 and re.fullmatch(r"[\w-]+", words[0]):
        words = (f"dbname={words[0]}",)
    if len(words) > 1 and not all(re.fullmatch(r"\w+=\S+", word) for word in words):
        raise Failure("CONNINFO must be one argument: put it in quotes")
    try:
        conninfo = check_conninfo(" ".join(words))
        check_parameters(conninfo, {})
    except ValueError as error:
        raise Failure(str(error)) from None
    return conninfo


def _connect_timeout(conninfo: str) -> int:
    """Return the whole seconds to allow a connect: the conninfo's, the environment's, or the pool's own."""
    given = conninfo_to_dict(conninfo).get("connect_timeout") or os.environ.get("PGCONNECT_TIMEOUT")
    try:
        # psycopg would take 0.5 for 0, which means no limit.
        return math.ceil(float(given or CONNECT_TIMEOUT))
    except (ValueError, OverflowError):
        raise Failure("connect_timeout must be a number of seconds, such as 5") from None


class Link:
    def __init__(self, conninfo: str) -> None:
        timeout = _connect_timeout(conninfo)
        started = time.perf_counter()
        try:
            self._conn = psycopg.connect(
                conninfo,
                connect_timeout=timeout,
                client_encoding="UTF8",
                fallback_application_name="syncpool",
            )
        except (psycopg.Error, UnicodeError) as error:
            cause = one_line(error).removeprefix("connection failed: ").partition(" Multiple connection")[0]
            raise Failure(f"could not connect: {cause}") from None
        self.connect_seconds = time.perf_counter() - started
        self.pgconn = self._conn.pgconn
        self._results: list[PGresult] = []

    def __enter__(self) -> Link:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        # A server goes on with a statement whose client has left.
        if self.pgconn.transaction_status == pq.TransactionStatus.ACTIVE:
            with suppress(psycopg.Error):
                self._conn.cancel_safe(timeout=CANCEL_TIMEOUT)
        self._conn.close()

    def rows(self, query: str) -> list[Row]:
        sql = (
            "set transaction read only; set local search_path = pg_catalog; "
            f"select coalesce(json_agg(found), '[]') from ({query}) found"
        )
        value = self.execute(sql.encode()).get_value(0, 0) or b""
        rows: list[Row] = json.loads(value.decode(errors="replace"))
        return rows

    def is_pooled(self) -> bool:
        """Return whether a pooler is in the path: one makes up the process id in its greeting."""
        return bool(self.rows("select pg_backend_pid() pid")[0]["pid"] != self.pgconn.backend_pid)

    def execute(self, sql: bytes, deadline: float | None = None) -> PGresult:
        self.pgconn.send_query(sql)
        return self.wait(deadline)

    def wait(self, deadline: float | None = None) -> PGresult:
        self.flush(deadline)
        while (result := self.receive()) is None:
            self._await(selectors.EVENT_READ, deadline)
        return result

    def flush(self, deadline: float | None) -> None:
        while self.pgconn.flush():
            self._await(selectors.EVENT_READ | selectors.EVENT_WRITE, deadline)
            self.pgconn.consume_input()

    def receive(self) -> PGresult | None:
        """Read what has arrived. Once the answer is whole, return its last result."""
        pgconn = self.pgconn
        pgconn.consume_input()
        while not pgconn.is_busy():
            result = pgconn.get_result()
            if result is None:
                last = self._results.pop()
                self._results.clear()
                if last.status == pq.ExecStatus.FATAL_ERROR:
                    raise Refused(last)
                return last
            if result.status in _COPYING:
                raise Failure("COPY to or from the client can't be measured: use SELECT or INSERT")
            self._results.append(result)
        return None

    def _await(self, events: int, deadline: float | None) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self.pgconn.socket, events)
            if not selector.select(ANSWER_TIMEOUT if deadline is None else deadline - time.perf_counter()):
                raise Overdue("the server did not answer in time")
