"""Keeps a loan in step with its caller's scope: the settings that it runs under, and what it commits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg

from .._runtime.scope import Scope, current_scope
from .._sql.settings import normalized
from ..errors import CommitOutcomeUnknown
from .driver_session import DriverSession
from .statements import Statements


def attach(conn: Any, scope: Scope) -> None:
    """Put a connection that has just been lent under a scope. This does no I/O."""
    session = conn._session
    conn._scope, conn._first_settings = scope, scope.settings_for(session.family)
    if conn._first_settings and not session.is_sandbox:
        catch_up(conn, session)


def catch_up(conn: Any, session: DriverSession) -> Sequence[bytes]:
    """Bring a loan under the settings that are now in force. Return what must be sent for that at once."""
    scope, origin = (None, None) if conn._is_apart else (current_scope(), conn._scope)
    if (scope is None and origin is None and not session.is_following) or conn._pool is None:
        return ()
    if scope is not None and scope.unit.losses:
        refuse_after_loss(scope.unit, session.family)
    wanted = {} if scope is None else scope.settings_for(session.family)
    # A connection that is handed to another thread keeps its tenant, but takes none into another request.
    if origin not in (None, scope) and not (
        scope and scope.unit.is_request and scope.unit is not origin.unit
    ):
        wanted = {**origin.settings_for(session.family, only_open=True), **wanted}
    if not (wanted or session.is_following):
        return ()
    if own := getattr(conn, "_checkout", None) and conn._checkout.options.settings:
        # The loan's own settings prevail over the blocks that were open at its checkout, not later ones.
        later = {name: value for name, value in wanted.items() if conn._first_settings.get(name) != value}
        wanted = {**wanted, **normalized(own), **later}
    return session.change_settings({**conn._defaults, **wanted})


@contextmanager
def apart_from_scope(conn: Any) -> Iterator[None]:
    """Keep the scope's settings from a loan's statements, and the loan's commits from the scope."""
    conn._is_apart = True
    try:
        yield
    finally:
        del conn._is_apart


def set_defaults(conn: Any, settings: Mapping[str, str]) -> None:
    """Have a loan run under these settings, except where its scope has others."""
    conn._defaults = settings
    conn._session.follow_scope()
    catch_up(conn, conn._session)


def go_back_for_cursor(session: DriverSession, name: bytes) -> Sequence[bytes]:
    """Bring a loan under the settings of a server-side cursor, whose rows are made as they are fetched."""
    settings = session.statements.cursor_settings.get(name)
    return (
        () if settings is None or not session.is_following else session.change_settings(normalized(settings))
    )


def refuse_after_loss(unit: Scope, family: object) -> None:
    if what := unit.losses.get(family):
        raise psycopg.ProgrammingError(
            f"this request's SQL made {what}, which has been lost with its transaction or its connection, so "
            "further queries would run without it. Give settings to use_settings(), which applies them to "
            "every loan of the request. Take a lock in the code that needs it."
        )


def note_commit(conn: Any, session: DriverSession) -> None:
    """Record that the loan has committed a write, or may have."""
    if not (conn._read_only or conn._is_apart):
        for scope in {current_scope(), conn._scope, conn._also_told}:
            if scope is not None:
                scope.note_commit(session.family, conn)


def report_to(conn: Any, scope: Scope) -> None:
    """Have one more scope hear of a loan's commits."""
    conn._also_told = scope


def may_have_committed(statements: Statements, error: BaseException) -> bool:
    """Return whether an exchange that has raised may have committed a pending write all the same."""
    if isinstance(error, CommitOutcomeUnknown) or not isinstance(error, psycopg.Error):
        return True
    return statements.is_procedure_pending or (statements.last.commits and statements.last.count > 1)
