"""Pools Django's connections: add ``"syncpool.django"`` to ``INSTALLED_APPS``. See docs/django.rst."""

import django as _django
from django.core.exceptions import ImproperlyConfigured as _ImproperlyConfigured

# Django would replace an ImportError with its own message, that there is no such backend.
if _django.VERSION < (5, 2):
    raise _ImproperlyConfigured(
        f"syncpool.django needs Django 5.2 or later, and found {_django.get_version()}. "
        "Run: pip install 'Django>=5.2'"
    )
