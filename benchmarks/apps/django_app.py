"""A Django view that reads rows through the ORM, one with each query."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection, models
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import path
from psycopg.conninfo import conninfo_to_dict

from ..resets import reset
from .choice import ATOMIC, BY_HAND, LIMITS, OURS, PRODUCTION, QUERIES, RESET_SESSION, SAFE, SIZE, TENANT, URL

View = Callable[[HttpRequest], HttpResponse]


def tenant_middleware(get_response: View) -> View:
    def ours(request: HttpRequest) -> HttpResponse:
        connection.use_settings({"app.tenant": TENANT})  # type: ignore[attr-defined]
        return get_response(request)

    def by_hand(request: HttpRequest) -> HttpResponse:
        with connection.cursor() as cursor:
            cursor.execute("set app.tenant = %s", [TENANT])
        return get_response(request)

    return ours if OURS else by_hand


pool: dict[str, object] = {"min_size": SIZE, "max_size": SIZE}
pool |= {"reset_session": RESET_SESSION} if OURS else {"reset": reset if SAFE else None}
options: dict[str, object] = {**conninfo_to_dict(URL), "pool": pool}
middleware = [f"{__name__}.tenant_middleware"] if PRODUCTION else []
if PRODUCTION and OURS:
    pool.update(max_size=10, deadline="25s", queue_target=0.1, label_limits={"* /reports/*": 2})
    pool.update(settings=LIMITS, command_settings=dict.fromkeys(LIMITS, 0))
    middleware[:0] = [f"syncpool.django.middleware.{name}Middleware" for name in ("Streaming", "Overload")]
elif PRODUCTION:
    # In autocommit mode the tenant is set for the session, so it must be cleared before the next loan.
    pool.update(max_size=10, timeout=2, reset=partial(reset, sql=b"reset app.tenant"))
    options["options"] = BY_HAND
settings.configure(
    ALLOWED_HOSTS=["127.0.0.1"],
    INSTALLED_APPS=["syncpool.django"] if OURS else [],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": options.pop("dbname"),
            "OPTIONS": options,
            "CONN_HEALTH_CHECKS": SAFE,
            "ATOMIC_REQUESTS": ATOMIC,
        }
    },
    MIDDLEWARE=middleware,
    ROOT_URLCONF=__name__,
)
app = get_wsgi_application()


class Item(models.Model):
    id: models.IntegerField[int, int] = models.IntegerField(primary_key=True)
    name: models.TextField[str, str] = models.TextField()

    class Meta:
        app_label = "bench"
        db_table = "items"


def item(request: HttpRequest, number: int) -> JsonResponse:
    names = [Item._default_manager.get(id=key).name for key in range(number, number + QUERIES)]
    return JsonResponse({"name": names[0], "worker": os.getpid()})


urlpatterns = [path("items/<int:number>", item)]
