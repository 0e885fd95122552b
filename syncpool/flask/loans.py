"""The scope of each request or app context, and the loans that have been made in it."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, cast

import click
import psycopg
from flask import Flask, Request, current_app, g, has_app_context, has_request_context, request

from .._runtime.locks import new_lock
from .._runtime.scope import Scope, known_rollback, variable
from .._session import holdings as state
from .._web.requests import as_label, take_cookie

Connection = psycopg.Connection[Any]
CheckoutContext = AbstractContextManager[Connection]

# These are read many times in a request, and the way through a proxy costs ten times as much.
_g: Callable[[], object] = g._get_current_object
_request: Callable[[], Request] = request._get_current_object  # type: ignore[attr-defined]
current_flask: Callable[[], Flask] = current_app._get_current_object  # type: ignore[attr-defined]
SCOPE, LOANS, _HOME = "_syncpool_scope", "_syncpool_loans", "_syncpool_g"
#: In `g` or a request: the scope and the thread in which it was made.
AROUND = "_syncpool_around"
#: In `g`: the scope of its last request, during the teardown, and a mark that the teardown is over.
ENDED, IS_OVER = "_syncpool_ended", "_syncpool_is_over"

_rollbacks = itertools.count(1)


def find_scope(inner: Scope | None) -> Scope | None:
    """Return the scope of this request or app context, or `inner` if that is a block inside it.

    A request's is kept with the request, so that it follows that into its stream and its threads.
    """
    if has_request_context():
        asked = _request()
        if (scope := vars(asked).get(SCOPE) or _begin(asked, inner)) is None:
            return inner
        if scope.label is None:  # the URL may not have been matched at first
            scope.label = as_label(asked.endpoint)
        if vars(asked)[_HOME] is not _g():
            scope = _part_of(scope, inner)
    elif not has_app_context() or (scope := vars(_g()).get(SCOPE) or _begin(None, inner)) is None:
        return inner
    return inner if inner is not None and scope in inner.chain() else cast(Scope, scope)


def _part_of(unit: Scope, inner: Scope | None) -> Scope:
    """Return the scope of an app context inside a request, such as a thread's. Its settings are its own."""
    part: Scope | None = vars(_g()).get(SCOPE)
    if part is None or part.unit is not unit:
        outer = _around(inner)
        part = vars(_g())[SCOPE] = Scope(outer if outer is not None and outer.unit is unit else unit)
    return part


def _around(block: Scope | None) -> Scope | None:
    """Return the scope whose settings this app context begins with. A `block` may be inside that."""
    return _inner_of(vars(_g()).get(ENDED) or _maker_of(_g()), block)


def _maker_of(context: object) -> Scope | None:
    """Return the scope in which a context was made, if it is nested in that."""
    maker, thread = vars(context).get(AROUND, (None, None))
    # One that is made for a worker or for later would keep that tenant for good.
    if maker is None or thread != threading.get_ident() or maker.unit.is_over:
        return None
    return next((scope for scope in maker.chain() if not scope.is_over), None)


def _inner_of(scope: Scope | None, block: Scope | None) -> Scope | None:
    return block if scope is None or (block is not None and scope in block.chain()) else scope


def _begin(asked: Request | None, outer: Scope | None) -> Scope | None:
    if not (databases := current_flask().extensions.get("syncpool")):
        return None
    if asked is None:
        scope = _nested_unit(_around(outer))
        command = click.get_current_context(silent=True)
        scope.label = as_label(command.command_path) if command else None
        return vars(_g()).setdefault(SCOPE, scope)  # type: ignore[no-any-return]
    vars(asked)[_HOME] = _g()
    # A test_request_context() is part of the work that has made it, as a task does for url_for().
    maker = _maker_of(asked)
    scope = _nested_unit(_inner_of(maker, outer)) if maker else Scope.for_request(outer)
    vars(asked)[SCOPE], scope.is_request, scope.opener = scope, True, threading.get_ident()
    scope.is_nested, scope.previous = maker is not None, outer
    for database in databases.values():
        if database.cookie and database.family not in scope.writes:
            take_cookie(scope, database.family, asked.cookies.get(database.cookie))
    return scope


def _nested_unit(outer: Scope | None) -> Scope:
    scope = Scope(outer, is_unit=True)
    scope.writes.update(outer.unit.writes if outer else {})
    return scope


class Loans:
    """The open checkouts of one request or app context."""

    def __init__(self, request: Request | None) -> None:
        self.request = request
        scope = find_scope(
            inner := variable.get()
        )  # the first call links a new scope to the blocks around it
        #: The scope of this context, which takes its settings, and that of the whole request or job.
        self.own_scope = (scope if inner is None else find_scope(None)) or Scope(None)
        self.scope = self.own_scope.unit
        #: By extension, in order of first use.
        self.checkouts: dict[object, tuple[CheckoutContext, Connection]] = {}
        #: By extension: the last write when its connection to read from was chosen.
        self.read_after: dict[object, object] = {}
        #: The view, or a function that runs before it, is on the stack.
        self.in_view = False
        #: Its work has been rolled back after an exception, so what follows is an error handler's.
        self.has_failed = False
        #: Threads with a copy of the context share its loans. One at a time chooses and borrows.
        self.lock = new_lock()
        #: Nothing would commit a further loan.
        self.is_over = IS_OVER in context_notes()

    def borrow(self, owner: object, context: CheckoutContext) -> Connection:
        conn = context.__enter__()
        self.checkouts[owner] = context, conn
        # Either the end of the context sees the loan, or this sees the end.
        if self.is_over:
            error = RuntimeError(
                "this request or app context has ended, so nothing would commit its connection. A thread "
                "that outlasts it needs a context of its own: use `with app.app_context():`."
            )
            self.release(owner, error)
            raise error
        return conn

    def release(self, owner: object, error: BaseException | None = None) -> None:
        """Commit, or after an `error` roll back, and return the connection."""
        if checkout := self.checkouts.pop(owner, None):
            try:
                checkout[0].__exit__(None if error is None else type(error), error, None)
            except psycopg.Error:
                if not checkout[1].read_only:  # a loan that could only read loses nothing by a failed commit
                    raise

    def end(self, error: BaseException | None = None) -> None:
        """Release every loan, and allow no more. Once a commit has failed, the rest are rolled back."""
        self.is_over = True
        try:
            for owner in list(self.checkouts):  # a thread may release one meanwhile
                self.release(owner, error)
        except BaseException as failure:
            self.end(failure)
            raise

    def fail(self, error: BaseException) -> None:
        """Roll back. The error handlers keep the settings that the request's SQL has made, and its locks."""
        self.has_failed = True
        if checkouts := list(self.checkouts.items()):
            known_rollback.set(next(_rollbacks))
            self.own_scope.rollback = known_rollback.get()
        for owner, (_, conn) in checkouts:
            if isinstance(error, Exception) and not state.traces_of(conn).is_empty:
                state.refuse_unaware(conn, self.own_scope.rollback)  # a thread may have it in a variable
                state.hand_over(conn, self.scope)
                with suppress(psycopg.Error):
                    conn.rollback()
                    if state.held(conn):
                        continue
            self.release(owner, error)

    def commit(self, *, keeps: Callable[[Connection], bool]) -> None:
        """Commit every loan, and return each connection unless `keeps` says that it has seen to that one."""
        try:
            for owner, (_, conn) in list(self.checkouts.items()):
                if not keeps(conn):
                    self.release(owner)
        except BaseException as failure:
            self.fail(failure)
            raise

    def keep_for_stream(self, conn: Connection) -> bool:
        """Commit a loan that has, or may have, state which the stream needs. Return whether it must stay."""
        if state.traces_of(conn).is_empty:
            return False
        is_known = state.hand_over(conn, self.scope)
        if is_known or state.has_written(conn):  # or else the transaction may have a setting that is hidden
            conn.commit()
        with suppress(psycopg.Error):  # the work is committed
            return not is_known or bool(state.held(conn))
        return True


def context_notes() -> dict[str, Any]:
    """Return what is kept with the app context. Several requests may share one."""
    return _g().__dict__


def current_loans() -> Loans:
    """Return the loans of this request or app context. Raises RuntimeError outside both."""
    key, notes = _request() if has_request_context() else None, _g().__dict__
    try:
        return notes[LOANS][key]  # type: ignore[no-any-return]
    except KeyError:
        loans: Loans = notes.setdefault(LOANS, {}).setdefault(key, Loans(key))
    if IS_OVER in notes:  # the context may have ended just before it could see them
        loans.is_over = True
    return loans
