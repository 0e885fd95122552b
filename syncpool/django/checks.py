"""The system check that makes ``manage.py check`` report settings that can't work."""

from __future__ import annotations

from typing import Any

from django.apps import apps
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from . import config
from .creation import DatabaseCreation


def check_databases(**kwargs: object) -> list[checks.CheckMessage]:
    """Return an error for each alias whose first query would be refused. Nothing connects."""
    errors: list[checks.CheckMessage] = []
    for alias in connections:
        try:
            wrapper: Any = connections[alias]
            if isinstance(wrapper.creation, DatabaseCreation):
                errors += _check_backups(wrapper)
                if wrapper._is_pooled():
                    wrapper._check_engine()
                    config.check_settings(wrapper)
        except ImproperlyConfigured as error:
            # Another engine's trouble, such as a missing driver, matters only once that alias is used.
            if str(error).startswith(f"DATABASES[{alias!r}]"):
                errors.append(checks.Error(str(error), id="syncpool.E001"))
    return errors


def _check_backups(wrapper: Any) -> list[checks.CheckMessage]:
    """Return an error if naming our engine, or one that extends it, hides PostgreSQL from django-dbbackup."""
    alias, engine = wrapper.alias, wrapper.settings_dict["ENGINE"]
    if (
        not apps.is_installed("dbbackup")
        or wrapper.__class__ is not type(wrapper)  # the app pools it, and the ENGINE is the project's old one
        or config.has_tenants(wrapper)  # so it is here, with ORIGINAL_BACKEND
        or alias not in getattr(settings, "DBBACKUP_DATABASES", [alias])
        or engine in getattr(settings, "DBBACKUP_CONNECTOR_MAPPING", {})
        or "CONNECTOR" in getattr(settings, "DBBACKUP_CONNECTORS", {}).get(alias, {})
    ):
        return []
    problem = (
        f"DATABASES[{alias!r}]: django-dbbackup doesn't know the ENGINE {engine!r}, so it would write the "
        "models as JSON in place of running pg_dump, and a restore would lose tables."
    )
    cure = (
        "Go back to Django's ENGINE, and add 'syncpool.django' to INSTALLED_APPS. Or set "
        f"DBBACKUP_CONNECTOR_MAPPING = {{{engine!r}: 'dbbackup.db.postgresql.PgDumpBinaryConnector'}}."
    )
    return [checks.Error(problem, hint=cure, id="syncpool.E002")]
