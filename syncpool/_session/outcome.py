"""Tells a commit that failed from one whose fate nobody knows."""

from __future__ import annotations

from typing import Any

import psycopg

from .._runtime.scope import Guard, Scope, current_scope
from .._sql.reader import NOTHING, Effects
from ..errors import CommitOutcomeUnknown, one_line
from .protocol import IDLE, INTRANS, Exchange, ask


class Fenced(psycopg.OperationalError):
    """A write was rolled back, because another server has become the primary."""


class CommitWatch:
    """Notes whether a borrower has, or may have, committed something on its connection."""

    def __init__(self) -> None:
        self.may_have_committed = False
        self._before_commit = False

    def wait_ended(self, last: Effects, status: int, autocommit: bool) -> None:
        """Record an exchange, which has left the transaction in `status`."""
        if autocommit or (last is not NOTHING and (status == IDLE or last.commits or last.goes_on_after_end)):
            self.may_have_committed = True

    def commit_began(self) -> None:
        self._before_commit, self.may_have_committed = self.may_have_committed, True

    def commit_refused(self) -> None:
        self.may_have_committed = self._before_commit


def has_written(loan: Any) -> Exchange[bool]:
    """Find out whether the open transaction has written anything. A NOTIFY is written only at the commit."""
    question = b"select pg_catalog.pg_current_xact_id_if_assigned() is not null"
    return loan.is_notify_pending or (yield from ask(loan.session.pgconn, question))


def guards_of(conn: Any, loan: Any) -> list[Guard]:
    """Return the locks under which the loan commits: its caller's, and those of its checkout or writes."""
    if conn._pool is None or loan.is_read_only or loan.session.is_read_only:  # a replica has no such lock
        return []
    scopes = [scope for inner in (current_scope(), loan.scope) if inner for scope in inner.chain()]
    own = [guard for scope in scopes for guard in scope.guards if _applies(guard, scope, loan)]
    return [*dict.fromkeys([*loan.guards, *own])]


def _applies(guard: Guard, scope: Scope, loan: Any) -> bool:
    # A connection outlasts the block that borrowed it. A thread with a copy of its context must not.
    is_left = scope.is_over and not ((inner := current_scope()) and scope in inner.chain())
    return guard.family == loan.session.family and not is_left


def lost_lock(guards: list[Guard], loan: Any) -> Exchange[psycopg.Error | None]:
    """Return the error for a lock that is lost. The server that would commit is asked, if it can be."""
    pgconn = loan.session.pgconn
    can_ask = pgconn.transaction_status in (IDLE, INTRANS) and not loan.is_unsynced
    for guard in guards:
        if error := guard.failure() or (can_ask and guard.failure((yield from ask(pgconn, guard.question)))):
            return error  # type: ignore[no-any-return]
    return None


def refusal(guards: list[Guard], loan: Any, writes_first: bool = False) -> Exchange[psycopg.Error | None]:
    """Return the error for a commit that must not be sent: without its lock, or on a former primary."""
    if guards and (error := (yield from lost_lock(guards, loan))):
        return error
    if loan.session.fence_reason and loan.session.pgconn.transaction_status == INTRANS:
        if writes_first or (yield from has_written(loan)):
            return fenced(loan.session.fence_reason)
        loan.nothing_pending()
    return None


def has_ended(conn: Any, loan: Any) -> bool:
    """Return whether an exchange that is over has left no transaction open."""
    pgconn = loan.session.pgconn
    if conn._pipeline is None:  # a pipeline that is not the borrower's holds the reset of a query()
        return pgconn.transaction_status == IDLE or bool(pgconn.pipeline_status)
    return not (loan.is_unsynced or pgconn.transaction_status != IDLE or conn._pipeline.result_queue)


def may_have_committed(loan: Any, error: psycopg.Error) -> bool:
    """Return whether an exchange that has raised may have committed a pending write all the same."""
    is_partial = loan.is_procedure_pending or (loan.last.commits and loan.last.count > 1)
    return is_partial or isinstance(error, CommitOutcomeUnknown)


def is_goodbye(error: psycopg.Error) -> bool:
    """Return whether the server, or a pooler that has lost it, hangs up after this error."""
    if severity := error.diag.severity_nonlocalized:
        return severity in ("FATAL", "PANIC")
    return error.diag.severity == "FATAL" or (error.sqlstate or "").startswith("08") or is_of_pgpool(error)


def is_of_pgpool(error: psycopg.Error) -> bool:
    """Return whether Pgpool-II gives up on the session, which it reports as an ordinary error.

    Unlike other poolers it names a source file, and unlike the server it gives the severity in one form only.
    """
    diag = error.diag
    return error.sqlstate in ("XX000", "57000") and bool(diag.source_file) and not diag.severity_nonlocalized


def is_verdict(error: psycopg.Error) -> bool:
    """Return whether the error is the server's own word that the work was not committed.

    A FATAL error isn't, as it can come just after a commit. Nor is class 08, which poolers send when they
    lose the server. The idle-in-transaction timeout is FATAL, but only strikes before the commit is read.
    """
    state = error.sqlstate or "08"
    return state == "25P03" or (error.diag.severity_nonlocalized == "ERROR" and not state.startswith("08"))


def unknown(cause: psycopg.Error) -> CommitOutcomeUnknown:
    """Return the error for a commit that was in flight when the connection was lost."""
    error = CommitOutcomeUnknown(
        "the connection was lost with a commit in flight, so the work may or may not have been committed. "
        f"Look in the database before you repeat it. The cause: {one_line(cause)}"
    )
    error.__cause__ = cause
    return error


def unreplicated() -> CommitOutcomeUnknown:
    """Return the error for a commit whose wait for a synchronous standby may have been cancelled."""
    return CommitOutcomeUnknown(
        "a cancel came as the work was being committed, perhaps before a synchronous standby had it. It is "
        "committed on the primary, and a failover may still lose it."
    )


def fenced(why: str) -> Fenced:
    """Return the error for a write that is refused because its server is no longer the primary."""
    return Fenced(f"nothing was committed: {why}, and a write on the old one would be lost. Borrow again.")


def on_old_primary(why: str) -> CommitOutcomeUnknown:
    """Return the error for a commit that was in flight when its server stopped being the primary."""
    return CommitOutcomeUnknown(
        f"{why} while a commit was in flight on the old one, so the work may or may not have survived. "
        "Look in the database before you repeat it."
    )


def aborted() -> psycopg.Error:
    """Return the error for a commit of a transaction that had failed."""
    return psycopg.errors.InFailedSqlTransaction(
        "nothing was committed: an earlier error aborted the transaction, and it has been rolled back. "
        "To carry on after an error, catch it outside a `with conn.transaction():` block, or call rollback()."
    )


def lost(why: str) -> psycopg.Error:
    """Return the error for a commit that was never sent, because the connection was lost."""
    return psycopg.OperationalError(
        f"nothing was committed: the connection was lost before the commit ({why})"
    )
