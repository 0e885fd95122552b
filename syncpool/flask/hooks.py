"""Ends loans at the right points in the life of a request or an app context."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import flask
from click.exceptions import Exit
from flask import Flask, Response, g
from werkzeug.exceptions import HTTPException, InternalServerError, ServiceUnavailable
from werkzeug.wsgi import ClosingIterator

from .._routing.router import token_for
from .._runtime.scope import Scope, current_scope, finders, variable
from .._runtime.streams import Stream
from .._session.connection import loan_of, pool_of
from .._web.requests import give_cookie, is_shed, own_write, retry_headers
from .loans import (
    AROUND,
    ENDED,
    IS_OVER,
    LOANS,
    SCOPE,
    Connection,
    Loans,
    context_notes,
    current_loans,
    find_scope,
)

_LAST_REQUEST = "_syncpool_last_request"


def install(app: Flask) -> None:
    """Wrap the app's steps, so that each checkout is committed or rolled back at the right point."""
    finders[:] = [find_scope]
    # Flask has no hook for an exception that an error handler takes.
    for name in ("preprocess_request", "dispatch_request"):
        setattr(app, name, _rolling_back(getattr(app, name)))
    app.handle_exception = _shedding(app, app.handle_exception)  # type: ignore[method-assign]
    # Each of these follows all of the app's own functions for that step, in whatever order they were added.
    # Signals would too, but cost several times as much, and aren't sent once a function has raised.
    app.process_response = _committing(app, app.process_response)  # type: ignore[method-assign]
    for name, end in (("do_teardown_request", _end_request), ("do_teardown_appcontext", _end_context)):
        setattr(app, name, _followed_by(end, getattr(app, name)))
    app.do_teardown_appcontext = _after_request(app.do_teardown_appcontext)  # type: ignore[method-assign]
    app.app_context = _noting_surroundings(app.app_context)  # type: ignore[method-assign]
    app.test_request_context = _nesting(app.test_request_context)  # type: ignore[method-assign]
    flask.appcontext_pushed.connect(_resume_context, app)


def _rolling_back(step: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(step)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        loans = current_loans()
        before, loans.in_view = loans.in_view, True
        try:
            return step(*args, **kwargs)
        except BaseException as error:
            if not _is_answer(error):
                loans.fail(error)
            raise
        finally:
            loans.in_view = before

    return guarded


def _is_answer(error: BaseException) -> bool:
    """Return whether an exception only carries a response that is no error, as ``abort(redirect())`` does."""
    if not isinstance(error, HTTPException):
        return False
    return (getattr(error.response, "status_code", None) or error.code or 500) < 400


def _shedding(app: Any, handle_exception: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the step that gets the exceptions for which the app has no handler."""

    @wraps(handle_exception)
    def handle(*args: Any) -> Any:
        *context, error = args
        loans = current_loans()
        loans.fail(error)
        cause = getattr(error, "orig", error)  # SQLAlchemy wraps the driver's errors
        if not is_shed(cause, loans.scope):
            return handle_exception(*args)
        app.logger.error("503 for endpoint %s: %s", flask.request.endpoint, cause)
        response = app.make_response(app.handle_http_exception(*context, ServiceUnavailable()))
        for name, value in retry_headers(flask.request.method).items() if response.status_code == 503 else ():
            response.headers.setdefault(name, value)
        return app.finalize_request(*context, response, from_error_handler=True)

    return handle


def _committing(app: Flask, process_response: Callable[..., Response]) -> Callable[..., Response]:
    @wraps(process_response)
    def process(*args: Any, **kwargs: Any) -> Response:
        loans = current_loans()
        _roll_back_for(loans, args[-1] if args else kwargs["response"])
        response = process_response(*args, **kwargs)
        _roll_back_for(loans, response)
        # The response is complete and none of it is sent, so an exception from here makes it a 500.
        streams = _streams(response)
        if loans.checkouts:
            loans.commit(keeps=partial(_commit_early, app, loans, streams))
        if loans.scope.has_committed:
            _set_cookies(app, loans, response)
        if streams:
            _follow_stream(loans, response)
        return response

    return process


def _streams(response: Response) -> bool:
    """Return whether the body may be the application's code, and not a file or one of Werkzeug's pages."""
    if inspect.isgenerator(response.response):
        return True
    return response.is_streamed and not response.direct_passthrough and response.status_code < 300


def _roll_back_for(loans: Loans, response: Response) -> None:
    if response.status_code >= 500 and not loans.has_failed:
        loans.fail(InternalServerError())


def _commit_early(app: Flask, loans: Loans, streams: bool, conn: Connection) -> bool:
    """Do what has to come between a loan's commit and its return. Return whether the stream is to keep it."""
    if streams and loans.keep_for_stream(conn):
        return True
    for database in app.extensions["syncpool"].values():
        if (
            database.cookie
            and pool_of(conn) is database.pool
            and (loan := loan_of(conn))
            and loan.is_write_pending
            and not conn.read_only
        ):
            conn.commit()
            token_for(database.router, loans.scope.writes.get(database.family))  # while it has a connection
    return False


def _set_cookies(app: Flask, loans: Loans, response: Response) -> None:
    for database in app.extensions["syncpool"].values():
        if database.cookie and (write := own_write(loans.scope, database.family)):
            give_cookie(
                response.set_cookie,
                database.cookie,
                database.router,
                write,
                domain=app.config["SESSION_COOKIE_DOMAIN"] or None,
                secure=app.config["SESSION_COOKIE_SECURE"],
                samesite=app.config["SESSION_COOKIE_SAMESITE"] or "Lax",
            )


def _follow_stream(loans: Loans, response: Response) -> None:
    """Keep the request's scope, and any loan that it has kept, until its stream has ended."""
    body, scope, all_loans = response.response, loans.scope, context_notes()[LOANS]
    stream, left_open = Stream(scope.scope_of_stream(body, response)), variable.get()

    def end(error: BaseException | None) -> None:
        scope.awaits_stream = False
        try:
            with stream.resumed():
                try:
                    getattr(body, "close", bool)()
                except BaseException as failure:
                    error = failure
                    raise
                finally:
                    if all_loans.get(loans.request) is loans:  # later ones end with the app context
                        all_loans.pop(loans.request, None)
                    loans.end(error)
        finally:
            if left_open and variable.get() in [*left_open.chain()]:  # any other block is the reader's
                _leave_blocks(scope)
            scope.finish()

    def chunks() -> Iterator[Any]:
        scope.awaits_stream = False
        try:
            yield from stream.chunks(body)
        except BaseException as error:
            end(error)
            raise
        end(None)

    scope.awaits_stream = scope.has_stream = True
    response.response = ClosingIterator(chunks(), partial(end, GeneratorExit()))  # it may never begin


def _followed_by(
    end: Callable[[BaseException | None], None], teardown: Callable[..., None]
) -> Callable[..., None]:
    @wraps(teardown)
    def tear_down(*args: Any, **kwargs: Any) -> None:
        try:
            teardown(*args, **kwargs)
        except BaseException as error:
            end(error)
            raise
        exc = args[-1] if args else kwargs.get("exc")
        end(exc if isinstance(exc, BaseException) else None)

    return tear_down


def _end_request(exc: BaseException | None) -> None:
    loans = current_loans()
    context_notes()[_LAST_REQUEST] = loans.own_scope
    # A view that calls a function under copy_current_request_context() is torn down while it still runs.
    # And Flask tears a request down once before its stream, as well as after it.
    if loans.in_view or (loans.scope.awaits_stream and loans.scope.opener == threading.get_ident()):
        return
    del context_notes()[LOANS][loans.request]
    try:
        loans.end(exc)
    finally:
        if loans.scope.opener == threading.get_ident():
            loans.scope.finish()


def _after_request(teardown: Callable[..., None]) -> Callable[..., None]:
    """Have the teardown of an app context, where an ORM often commits, keep its request's settings."""

    @wraps(teardown)
    def tear_down(*args: Any, **kwargs: Any) -> None:
        notes = context_notes()
        notes[ENDED] = notes.pop(_LAST_REQUEST, None)
        try:
            teardown(*args, **kwargs)
        finally:
            if (scope := notes.pop(ENDED)) and scope.is_over and not scope.has_stream:
                _leave_blocks(scope)

    return tear_down


def _leave_blocks(request: Scope) -> None:
    """Take a block that a generator has left open off the thread, since it leads to its request's tenant."""
    if (inner := variable.get()) and request in inner.chain():
        request.leave()


def _noting_surroundings(app_context: Callable[[], Any]) -> Callable[[], Any]:
    """Have each app context know the one in which it was made, and any exception that was being handled."""

    @wraps(app_context)
    def make() -> Any:
        context = app_context()
        if flask.has_app_context():
            vars(context.g)[AROUND] = current_scope(), threading.get_ident()
        if (handled := sys.exc_info()[1]) is not None:
            context.g._syncpool_handled = handled
        return context

    return make


def _nesting(test_request_context: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(test_request_context)
    def make(*args: Any, **kwargs: Any) -> Any:
        context = test_request_context(*args, **kwargs)
        if flask.has_app_context():
            vars(context.request)[AROUND] = current_scope(), threading.get_ident()
        return context

    return make


def _resume_context(app: Flask, **kwargs: object) -> None:
    context_notes().pop(IS_OVER, None)  # a stream pushes its context again


def _end_context(exc: BaseException | None) -> None:
    notes = context_notes()
    notes[IS_OVER] = True
    try:
        if loans := notes.get(LOANS):
            _end_all(loans, exc)
    finally:
        if scope := notes.pop(SCOPE, None):
            scope.finish()


def _end_all(loans: dict[Any, Loans], exc: BaseException | None) -> None:
    # Before 8.2.2, click ends a failed command's context as if all were well. An exception that was being
    # handled before the context began is no failure of the context.
    if (raised := sys.exc_info()[1]) is not None and raised is not g.pop("_syncpool_handled", None):
        exc = raised if exc is None else exc
    if (isinstance(exc, SystemExit) and exc.code in (0, None)) or (
        isinstance(exc, Exit) and not exc.exit_code
    ):
        exc = None
    for key in [key for key in reversed(loans) if not loans[key].own_scope.awaits_stream]:
        loans.pop(key).end(exc)
