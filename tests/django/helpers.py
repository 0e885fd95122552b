"""Django's settings are global, so each test runs its Django in a process of its own."""

import textwrap

from ..helpers import run_python

PRELUDE = """
import sys
sys.path += {path!r}
sys.modules["psycopg_pool"] = None  # as if it were not installed
import gc, io, os, threading
import django
from django.conf import settings
settings.configure(**{settings!r})
django.setup()
from django.core.exceptions import ImproperlyConfigured
from django.db import *
from django.db import transaction
from tests.helpers import in_thread, until
urlpatterns = []

def sql(query, params=None, using="default"):
    with connections[using].cursor() as cursor:
        cursor.execute(query, params)
        return cursor.fetchone()[0] if cursor.description else None

def error_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")

def get(path):
    from django.core.handlers.wsgi import WSGIHandler
    environ = dict(REQUEST_METHOD="GET", PATH_INFO=path, HTTP_HOST="localhost")
    response = WSGIHandler()(environ | {{"wsgi.input": io.BytesIO()}}, lambda *args: None)
    response.close()
    return response
"""


STOCK = "django.db.backends.postgresql"


def database(server, pool=None, options=(), **overrides):
    entry = {"ENGINE": "syncpool.django", "NAME": "postgres", "USER": "postgres"}
    entry |= {"PASSWORD": server.password, "HOST": server.host, "PORT": server.port}
    entry["OPTIONS"] = {"sslmode": "disable", "gssencmode": "disable", **dict(options)}
    if pool is not None:
        entry["OPTIONS"]["pool"] = pool
    return entry | overrides


def run_app(source, default, others=(), apps=(), **settings):
    """Run a program in a project with the app, and with Django's ENGINE in place of ours."""
    entries = {"default": default, **dict(others)}
    for entry in entries.values():
        entry["ENGINE"] = STOCK if entry["ENGINE"] == "syncpool.django" else entry["ENGINE"]
    return run_django(source, default, others, INSTALLED_APPS=[*apps, "syncpool.django"], **settings)


def run_django(source, default, others=(), path=None, **settings):
    """Run a program whose assertions must hold, and which must log no warning."""
    settings = {"DATABASES": {"default": default, **dict(others)}, "ROOT_URLCONF": "__main__", **settings}
    program = PRELUDE.format(settings=settings, path=[str(path)] if path else []) + textwrap.dedent(source)
    return run_python(program, PYTHONWARNINGS="error")
