"""A Django site for several tenants, with replicas. It has the same pages as the bank, and one more."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.core.signals import got_request_exception
from django.core.wsgi import get_wsgi_application
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, StreamingHttpResponse
from django.urls import path
from psycopg.conninfo import conninfo_to_dict

from .terms import PAGES, PATIENCE, QUEUE_TARGET, STATEMENT_PAGE

_DEPOSIT = "insert into ledger select %s from pg_sleep(%s)"
_COUNT = "select count(*) from ledger where request = %s"


class Shop:
    #: An export reads from either alias.
    exports = ("default", "replica")
    #: It has a page that counts a deposit's copies on a replica.
    has_receipts = True

    def __init__(self, url: str, **options: Any) -> None:
        address = conninfo_to_dict(url)
        # Either server may be the standby, so both are listed as replicas.
        options |= {"replicas": address["host"], "max_size": 2}
        options |= {"deadline": PATIENCE, "queue_target": QUEUE_TARGET}
        engine = "django.db.backends.postgresql"
        primary = {
            "ENGINE": engine,
            "NAME": address.pop("dbname"),
            "PORT": address.pop("port", ""),
            "ATOMIC_REQUESTS": True,
            "OPTIONS": {**address, "pool": options},
        }
        settings.configure(
            ALLOWED_HOSTS=["localhost"],
            DATABASES={"default": primary, "replica": {"ENGINE": engine, "REPLICA_OF": "default"}},
            INSTALLED_APPS=["syncpool.django"],
            MIDDLEWARE=[f"syncpool.django.middleware.{kind}Middleware" for kind in ("Streaming", "Overload")],
            ROOT_URLCONF=__name__,
        )
        self.app = get_wsgi_application()
        logging.getLogger("django.request").disabled = True  # each customer notes its own errors
        got_request_exception.connect(_note_error)


@transaction.non_atomic_requests
def _retried_deposit(request: HttpRequest, number: int) -> HttpResponse:
    connections["default"].run(lambda: _deposit(request, number))  # type: ignore[attr-defined]
    time.sleep(float(request.GET["pause"]))
    return _receipt(request, number)


def _deposit(request: HttpRequest, number: int) -> HttpResponse:
    connections["default"].cursor().execute(_DEPOSIT, [number, float(request.GET["nap"])])
    return HttpResponse(b"1")


@transaction.non_atomic_requests
def _receipt(request: HttpRequest, number: int) -> HttpResponse:
    with connections["replica"].cursor() as cursor:
        return HttpResponse(str(cursor.execute(_COUNT, [number]).fetchone()[0]))


def _export(request: HttpRequest, tenant: int, alias: str) -> StreamingHttpResponse:
    from syncpool.django.middleware import release_connections  # which needs the settings

    def pages() -> Iterator[str]:
        for page in range(PAGES):
            with connections[alias].cursor() as cursor:
                rows = cursor.execute(STATEMENT_PAGE.format(page)).fetchall()
            release_connections()  # so that each page has a loan of its own
            yield "".join(f"{tenant} " for (tenant,) in rows)

    connections["default"].use_settings({"role": "customer", "soak.tenant": tenant})  # type: ignore[attr-defined]
    return StreamingHttpResponse(pages())


def _note_error(request: HttpRequest, **details: object) -> None:
    request.META.get("soak.errors", []).append(sys.exc_info()[1])


urlpatterns = [
    path("deposits/<int:number>", _deposit),
    path("retried-deposits/<int:number>", _retried_deposit),
    path("receipts/<int:number>", _receipt),
    path("exports/<int:tenant>/<alias>", _export),
]
