"""The pool's own exchanges with a server, below psycopg's cursors and with time limits."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any, TypeVar

import psycopg
from psycopg import pq, waiting
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGcancelConn, PGconn, PGresult

from .._runtime import sockets
from .._runtime.clock import Clock

_Value = TypeVar("_Value")
#: Yields what to wait for on the socket, and is sent what is ready. psycopg runs all its I/O in this way.
Exchange = Generator[Any, Any, _Value]

# Plain ints: the hot paths compare them with what libpq gives, and enum members are slow to look up.
IDLE = int(pq.TransactionStatus.IDLE)
ACTIVE = int(pq.TransactionStatus.ACTIVE)
INTRANS = int(pq.TransactionStatus.INTRANS)
INERROR = int(pq.TransactionStatus.INERROR)
UNKNOWN = int(pq.TransactionStatus.UNKNOWN)
FATAL_ERROR = int(pq.ExecStatus.FATAL_ERROR)
COMMAND_OK = int(pq.ExecStatus.COMMAND_OK)
TUPLES_OK = int(pq.ExecStatus.TUPLES_OK)
PIPELINE_SYNC = int(pq.ExecStatus.PIPELINE_SYNC)
_COPYING = {int(pq.ExecStatus.COPY_IN), int(pq.ExecStatus.COPY_OUT), int(pq.ExecStatus.COPY_BOTH)}
READABLE, _WRITABLE, _EITHER = map(waiting.Wait, (EVENT_READ, EVENT_WRITE, EVENT_READ | EVENT_WRITE))
_POLL_WAITS = {pq.PollingStatus.READING.value: READABLE, pq.PollingStatus.WRITING.value: _WRITABLE}

NEVER = math.inf
#: How often a timed wait looks at the clock.
TICK = 0.02


class NoAnswer(psycopg.OperationalError):
    """The server did not answer in time. The connection is left in mid-exchange."""


def until(gen: Exchange[_Value], deadline: float) -> Exchange[_Value]:
    """Run an exchange, and raise `NoAnswer` if it is still waiting at `deadline`."""
    try:
        wanted = next(gen)
        while True:
            events, is_late = (yield wanted), Clock.now() >= deadline
            # A last look: the answer may have come since the wait ended, while another thread had the GIL.
            wanted = gen.send(int(wanted) if is_late else events)
            if is_late:
                raise NoAnswer("the server did not answer in time")
    except StopIteration as stop:
        value: _Value = stop.value
        return value


def drive(pgconn: PGconn, gen: Exchange[_Value], deadline: float) -> _Value:
    """Wait on the socket until the exchange ends, and return its value. Raise `NoAnswer` at `deadline`."""
    if not sockets.SHUTDOWN_WAKES:
        gen = sockets.noticing_shutdown(gen, pgconn)
    if deadline == NEVER:
        return waiting.wait(gen, pgconn.socket, interval=0.1)
    return waiting.wait(until(gen, deadline), pgconn.socket, interval=TICK)


def handshake(poll: Callable[[], int], pgconn: PGconn | PGcancelConn, deadline: float) -> bool:
    """Carry a login or a cancel request that has been started to its end. Return whether it succeeded.

    psycopg's own loop opens a selector, which takes a second descriptor.
    """
    status: int = pq.PollingStatus.WRITING
    while pgconn.status != pq.ConnStatus.BAD and status in _POLL_WAITS:
        # The socket can change at each step.
        waiting.wait(until(ready(pgconn, _POLL_WAITS[status]), deadline), pgconn.socket, interval=TICK)
        status = poll()
    return status == pq.PollingStatus.OK


def ready(
    pgconn: PGconn | PGcancelConn, wanted: waiting.Wait, is_given_up: Callable[[], bool] = bool
) -> Exchange[bool]:
    """Wait until the socket is really ready. Return False if the caller gives up first.

    The wait's own word isn't enough: on Windows, and in early releases of psycopg 3.2, it says "ready" at
    the end of each interval. That is harmless before a read, but is no sign that the server is there.
    """
    while not ((yield wanted) and sockets.is_ready(pgconn.socket, wanted)):
        if is_given_up():
            return False
    return True


def flush(pgconn: PGconn) -> Exchange[None]:
    """Send all that libpq has buffered. This reads too, or a server that is writing would never read."""
    while pgconn.flush():
        if (yield _EITHER) & EVENT_READ:
            pgconn.consume_input()


def answers(pgconn: PGconn, results: list[PGresult]) -> Exchange[None]:
    """Read the answer to one message. What has come is kept, even if the link drops before the end."""
    if pgconn.flush():
        yield from flush(pgconn)
    while pgconn.is_busy() or not take_answer(pgconn, results):
        if (yield READABLE):
            pgconn.consume_input()


def take_answer(pgconn: PGconn, results: list[PGresult]) -> bool:
    """Take the results that libpq has in hand. Return whether they end the answer to a message."""
    while not pgconn.is_busy():
        if (result := pgconn.get_result()) is None:
            return True
        if result.status in _COPYING:  # libpq would return it for ever
            raise psycopg.ProgrammingError("a COPY was left unfinished")
        results.append(result)
    return False


def pipeline_answers(pgconn: PGconn, results: list[PGresult]) -> Exchange[None]:
    """Read a pipeline's results up to its next Sync. If the server hangs up and has said why, raise that."""
    try:
        if pgconn.flush():
            yield from flush(pgconn)
        while True:
            if pgconn.is_busy():
                if (yield READABLE):
                    pgconn.consume_input()
            elif (result := pgconn.get_result()) is None:
                if pgconn.transaction_status != ACTIVE:
                    raise psycopg.OperationalError("the connection is lost")
            elif (status := result.status) == PIPELINE_SYNC:
                return
            elif status in _COPYING:
                raise psycopg.ProgrammingError("query() can't run COPY: use cursor.copy() on a connection")
            else:
                results.append(result)
    except psycopg.OperationalError as lost:
        raise first_error(pgconn, results) or lost from None


def deliver_notifications(pgconn: PGconn) -> None:
    """Pass on the notifications that came with an answer, as psycopg does after each statement."""
    while notification := pgconn.notifies():
        if pgconn.notify_handler:
            pgconn.notify_handler(notification)


def encoding(pgconn: PGconn) -> str:
    """Return Python's name for the client encoding."""
    return psycopg.ConnectionInfo(pgconn).encoding


def first_error(pgconn: PGconn, results: list[PGresult]) -> psycopg.Error | None:
    """Return the first error among the results, if there is one."""
    for result in results:
        if result.status == FATAL_ERROR:
            return error_from_result(result, encoding=encoding(pgconn))
    return None


def raise_first_error(pgconn: PGconn, results: list[PGresult]) -> None:
    """Raise the first error among the results, if there is one."""
    # With the error in a variable, its traceback would keep the callers' frames in a cycle.
    for result in results:
        if result.status == FATAL_ERROR:
            raise error_from_result(result, encoding=encoding(pgconn))


def exchange(pgconn: PGconn, sql: bytes) -> Exchange[list[PGresult]]:
    """Send one message of SQL, and return its results. Raise the first error among them."""
    results: list[PGresult] = []
    pgconn.send_query(sql)
    yield from answers(pgconn, results)
    raise_first_error(pgconn, results)
    return results


def pipelined(pgconn: PGconn, steps: Sequence[bytes]) -> Exchange[list[PGresult]]:
    """Like `exchange`, for single statements. It also works in a pipeline that has nothing outstanding."""
    results: list[PGresult] = []
    if not (was_in_pipeline := pgconn.pipeline_status):
        pgconn.enter_pipeline_mode()
    for step in steps:
        pgconn.send_query_params(step, None)
    pgconn.pipeline_sync()
    yield from pipeline_answers(pgconn, results)
    if not was_in_pipeline:
        pgconn.exit_pipeline_mode()
    raise_first_error(pgconn, results)
    return results


def command(conn: Any, sql: bytes) -> Exchange[None]:
    """Run a command as psycopg runs its own, and in a pipeline wait for its answer too."""
    yield from conn._exec_command(sql)
    if conn._pipeline:
        yield from conn._pipeline._sync_gen()


def select(pgconn: PGconn, sql: bytes) -> Exchange[PGresult]:
    """Return the answer to a SELECT of one row, in a pipeline or outside one."""
    results = yield from pipelined(pgconn, [sql]) if pgconn.pipeline_status else exchange(pgconn, sql)
    return results[0]


def ask(pgconn: PGconn, question: bytes) -> Exchange[bool]:
    """Return the answer to a SELECT of one boolean."""
    return (yield from select(pgconn, question)).get_value(0, 0) == b"t"


def execute(pgconn: PGconn, sql: bytes, deadline: float) -> PGresult:
    """Run one message of SQL, and return its last result."""
    return drive(pgconn, exchange(pgconn, sql), deadline)[-1]


def first_row(result: PGresult) -> list[str]:
    """Return the first row as text, in which NULL is empty."""
    return [(result.get_value(0, column) or b"").decode() for column in range(result.nfields)]
