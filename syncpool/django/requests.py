"""Opens a scope for each request, with its label, its deadline and its cookies.

Django's signals can't do this. Under ASGI their receivers run in another context than the view, and they are
given neither the request nor the response. So this wraps some steps of Django's request handler.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any, NamedTuple
from urllib.parse import quote

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers import exception
from django.core.handlers.base import BaseHandler
from django.core.signals import got_request_exception
from django.db import connections
from django.http import HttpRequest
from django.urls import ResolverMatch, get_urlconf

from .. import deadline
from .._config.text import parse_deadline
from .._pool.context import relabel
from .._runtime.blocks import layers_of_blocks
from .._runtime.deadlines import Limit, current_limit
from .._runtime.scope import Scope, current_scope
from .._runtime.streams import Stream, streams_code
from .._session import holdings as state
from .._web.deadlines import deadline_of_view, replace_deadlines
from .._web.requests import as_label, give_cookie, own_write, take_cookie
from . import callers, replicas, threads


class _Deadlines(NamedTuple):
    #: The one that was in force before the request began, such as a test's.
    outer: Limit | None
    default: deadline | None


#: Stands for whatever response the view gives.
_VIEW = object()
#: Threads that race to install agree on one wrapper for each method here, since no lock survives a fork.
_wrappers: dict[str, Callable[..., Any]] = {}


def family(alias: str) -> object:
    """Return what stands for an alias in a scope. It outlasts the alias's pool, which a test may replace."""
    return "django", alias


def current_request() -> Scope | None:
    """Return the scope of the request that is being served, if any."""
    scope = current_scope()
    return scope.unit if scope is not None and scope.unit.is_request else None


def seconds_for(alias: str, entry: Mapping[str, Any]) -> float | None:
    """Return the deadline in an entry of ``DATABASES``, or None if it has none."""
    pool = entry.get("OPTIONS", {}).get("pool")
    given = pool.get("deadline") if isinstance(pool, Mapping) and not entry.get("REPLICA_OF") else None
    try:
        return None if given is None else parse_deadline("OPTIONS['pool']['deadline']", given)
    except ValueError as error:
        raise ImproperlyConfigured(f"DATABASES[{alias!r}]: {error}") from None


def install() -> None:
    """Wrap Django's request handler, and open the scope of a request that has begun without that."""
    for name in _STEPS.keys() - _wrappers.keys():
        owner = exception if name == "sync_to_async" else BaseHandler
        step = getattr(owner, name)
        wrapper = wraps(step)(_STEPS[name](step))
        if _wrappers.setdefault(name, wrapper) is wrapper:
            setattr(owner, name, wrapper)
            got_request_exception.connect(_renew_for_error_page)
    # In a project with no models, Django loads the engine at the first query.
    if get_urlconf() is not None and current_request() is None and (request := callers.request_in_progress()):
        stack = ExitStack()
        stack.enter_context(_serving(request, is_late=True))
        threads.request_began(stack.close)
        if request.resolver_match:
            _resolved(request, request.resolver_match)


@contextmanager
def _serving(request: HttpRequest, is_late: bool = False) -> Iterator[Scope]:
    lengths = [seconds for each in connections.settings.items() if (seconds := seconds_for(*each))]
    default = deadline(min(lengths)) if lengths else None
    scope = Scope.for_request(current_scope())
    # The path may hold a secret, so it is matched and never shown.
    scope.label, scope.path = (
        as_label(f"{request.method} (no route)"),
        f"{request.method} {request.path_info}",
    )
    for name, alias in _cookies().items():
        take_cookie(scope, family(alias), request.COOKIES.get(name))
    scope.open(_Deadlines(current_limit(), default))
    try:
        with default or nullcontext():
            yield scope
    finally:
        scope.leave()
        if is_late or not scope.awaits_stream:
            scope.finish()


def _responding(get_response: Callable[..., Any]) -> Callable[..., Any]:
    def respond(handler: BaseHandler, request: HttpRequest) -> Any:
        with _serving(request) as scope:
            response = get_response(handler, request)
            _set_cookies(scope, response)
            return _following(scope, response)

    return respond


def _awaiting(get_response: Callable[..., Any]) -> Callable[..., Any]:
    async def respond(handler: BaseHandler, request: HttpRequest) -> Any:
        with _serving(request) as scope:
            response = await get_response(handler, request)
            if scope.has_committed and _cookies():
                await sync_to_async(_set_cookies)(scope, response)
            return _following(scope, response)

    return respond


def _following(scope: Scope, response: Any) -> Any:
    """Have a response that streams do so in the request's scope."""
    if not (response.streaming and streams_code(response)):
        return response
    stream, close = Stream(scope.scope_of_stream(response, _VIEW)), response.close

    def close_in_scope() -> None:
        try:
            with stream.resumed():
                close()
        finally:
            scope.finish()

    wrap: Any = stream.async_chunks if response.is_async else stream.chunks
    response.streaming_content = wrap(response.streaming_content)
    response.close, scope.awaits_stream = close_in_scope, True
    return response


def _cookies() -> dict[str, str]:
    """Return each alias that has replicas, by the name of its cookie."""
    entries = connections.settings.items()
    return {
        f"syncpool_position_{quote(alias, safe='')}": alias
        for alias, entry in entries
        if replicas.has_replicas(entry)
    }


def _set_cookies(scope: Scope, response: Any) -> None:
    for name, alias in _cookies().items() if scope.has_committed else ():
        primary: Any = connections[alias]
        if (write := own_write(scope, family(alias))) and replicas.are_listed(primary.settings_dict):
            give_cookie(
                response.set_cookie,
                name,
                primary.router,
                write,
                domain=settings.SESSION_COOKIE_DOMAIN,
                secure=bool(settings.SESSION_COOKIE_SECURE),
                samesite=settings.SESSION_COOKIE_SAMESITE or None,
            )


def _resolving(resolve_request: Callable[..., Any]) -> Callable[..., Any]:
    def resolve(handler: BaseHandler, request: HttpRequest) -> Any:
        # The view is known only here, since a middleware may choose the URLconf or the language.
        match = resolve_request(handler, request)
        _resolved(request, match)
        return match

    return resolve


def _resolved(request: HttpRequest, match: ResolverMatch) -> None:
    if (scope := current_request()) and isinstance(limits := scope.opener, _Deadlines):
        if (block := current_scope()) and block is not scope:  # a middleware has it open
            block.for_stream = layers_of_blocks(block)
            scope.streams += ((_VIEW, block),)
        relabel(scope, as_label(f"{request.method} /{match.route.removeprefix('^')}") or "")
        if limits.default and (own := deadline_of_view(match.func, request.method or "")):
            replace_deadlines(limits.outer, own)


def _renew_for_error_page(**kwargs: object) -> None:
    """Give the page for a 500 a deadline of its own, since the request's may be what has failed."""
    if (scope := current_request()) and isinstance(limits := scope.opener, _Deadlines) and limits.default:
        replace_deadlines(limits.outer, limits.default)


def _making_atomic(make_view_atomic: Callable[..., Any]) -> Callable[..., Any]:
    """Have what a view sets for the transaction of ``ATOMIC_REQUESTS`` reach its stream or its error page."""

    def make(handler: BaseHandler, view: Any) -> Any:
        aliases = [alias for alias, entry in connections.settings.items() if entry["ATOMIC_REQUESTS"]]
        if not aliases or iscoroutinefunction(view):
            return make_view_atomic(handler, view)

        @wraps(view)
        def handing_over(*args: Any, **kwargs: Any) -> Any:
            goes_on = True
            try:
                response = view(*args, **kwargs)
                goes_on = getattr(response, "streaming", False)
                return response
            finally:
                if goes_on and (request := current_request()):
                    for alias in aliases:
                        state.hand_over(connections[alias].connection, request, keeps_session=True)

        return make_view_atomic(handler, handing_over)

    return make


def _on_requests_thread(to_async: Callable[..., Any]) -> Callable[..., Any]:
    """Have an error page under ASGI use its request's thread, and so its connection, as it does under WSGI.

    On another thread it would borrow a second one. Requests that fail together could then fill the pool, and
    wait for each other.
    """
    return lambda function, **options: to_async(function, **{**options, "thread_sensitive": True})


_STEPS = {
    "get_response": _responding,
    "get_response_async": _awaiting,
    "resolve_request": _resolving,
    "make_view_atomic": _making_atomic,
    "sync_to_async": _on_requests_thread,
}
