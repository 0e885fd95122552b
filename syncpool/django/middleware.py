"""Middleware for a pool that is full, and for responses that stream. See docs/django.rst."""

from __future__ import annotations

import sys
from typing import cast

from django.core.signals import got_request_exception
from django.db import connections
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils.deprecation import MiddlewareMixin
from django.utils.log import log_response

from .. import CommitOutcomeUnknown
from .._session.holdings import traces_of
from .._web.requests import is_shed, retry_headers
from .base import DatabaseWrapper
from .requests import current_request

__all__ = ["OverloadMiddleware", "StreamingMiddleware", "release_connections"]

#: In ``request.META``: an overload error that was raised outside the view, and that Django has made a 500.
_OVERLOADED = "syncpool.overloaded"


class OverloadMiddleware(MiddlewareMixin):
    """Answers 503 when the database is overloaded. List it early in ``MIDDLEWARE``.

    That is for `PoolTimeout`, `TooManyRequests`, `DeadlineExceeded` and `NoReplica`, from the view or from a
    middleware that is listed after this one. Other database errors stay 500s, as does any error of a request
    that has committed a write. Only an idempotent method gets ``Retry-After``. The cause is logged to
    ``django.request``, and the client doesn't see it.
    """

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        """Return a 503 if the view raised an overload error."""
        if not _is_overload(exception):
            return None
        response = _unavailable(request)
        log_response(
            "Service Unavailable: %s: %s", request.path, str(exception), response=response, request=request
        )
        return response

    def process_response(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        """Replace the 500 that Django makes of an overload error in another middleware."""
        is_overload = response.status_code == 500 and _is_overload(request.META.pop(_OVERLOADED, None))
        return _unavailable(request) if is_overload else response


class StreamingMiddleware(MiddlewareMixin):
    """Calls `release_connections` before a streaming response is sent. List it first in ``MIDDLEWARE``.

    Without it, a request keeps its connections until the client has had the last chunk.
    """

    def process_response(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        """Return the request's connections if the response streams."""
        if response.streaming:
            release_connections()
        return response


def release_connections() -> None:
    """Return this thread's connections to their pools, except any that has something to lose.

    Call it before a long wait, such as in the generator of a streaming response. A connection stays if it has
    an open transaction, cursor or ``iterator()``, or may have session state, such as a ``SET`` or an advisory
    lock. In async code, call it through ``sync_to_async``.
    """
    for wrapper in cast("list[object]", connections.all(initialized_only=True)):
        if (
            isinstance(wrapper, DatabaseWrapper)
            and traces_of(wrapper.connection).is_empty
            and not wrapper._is_busy()
        ):
            wrapper.close()


def _is_overload(error: BaseException | None) -> bool:
    if error is None or isinstance(error, CommitOutcomeUnknown):  # a deadline may be its cause
        return False
    # Django raises its own OperationalError from the pool's.
    return is_shed(error, current_request()) or is_shed(error.__cause__, current_request())


def _unavailable(request: HttpRequest) -> HttpResponse:
    headers = retry_headers(request.method)
    return HttpResponse("Service Unavailable\n", status=503, content_type="text/plain", headers=headers)


def _note_overload(request: HttpRequest | None = None, **kwargs: object) -> None:
    if request is not None and _is_overload(sys.exc_info()[1]):
        request.META[_OVERLOADED] = sys.exc_info()[1]


got_request_exception.connect(_note_overload)
