"""A Django project with views and a command, each of which calls a given function.

Importing this configures Django for the whole process.
"""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import django
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.core.management import BaseCommand, call_command
from django.core.signals import got_request_exception
from django.db import connection, connections, transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path

from .entries import get

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["localhost"], LOGGING_CONFIG=None, TIME_ZONE="UTC")
settings.INSTALLED_APPS = ["syncpool.django"]
django.setup()
_application = WSGIHandler()
settings.MIDDLEWARE = ["syncpool.django.middleware.StreamingMiddleware"]
_streaming_application = WSGIHandler()
_current = SimpleNamespace(function=None, body=None, result=None, error=None)


def _view(request):
    _current.result = _current.function()
    return HttpResponse()


@transaction.non_atomic_requests
def _view_that_is_not_atomic(request):
    return _view(request)


def _streaming_view(request):
    def chunks():
        _current.result = _current.body()
        yield ""

    _current.function()
    return StreamingHttpResponse(chunks())


def _note_error(**details):
    _current.error = sys.exc_info()[1]


class _Command(BaseCommand):
    requires_system_checks = ()

    def handle(self, **options):
        with transaction.atomic() if connection.settings_dict["ATOMIC_REQUESTS"] else nullcontext():
            _current.result = _current.function()


urlpatterns = [path("", _view), path("not-atomic", _view_that_is_not_atomic), path("stream", _streaming_view)]
got_request_exception.connect(_note_error)


def use_database(entry):
    connections.settings.update(connections.configure_settings({"default": entry}))
    connections["default"] = connections.create_connection("default")


def in_request(function, url="/", application=_application):
    _current.function = function
    if not get(application, url):
        raise _current.error
    return _current.result


def in_stream(function, body):
    _current.body = body
    return in_request(function, "/stream", _streaming_application)


def in_command(function):
    _current.function = function
    try:
        call_command(_Command())
    finally:
        connection.close()
    return _current.result
