"""The app ``"syncpool.django"``, which gives the wrapper of each PostgreSQL alias a class that pools."""

from __future__ import annotations

import gc
import sys
from functools import cache, wraps
from typing import Any

from django.apps import AppConfig
from django.db import connections
from django.db.backends.base.base import NO_DB_ALIAS

_DJANGO_ENGINE = "django.db.backends.postgresql.base"


class SyncpoolConfig(AppConfig):
    name = "syncpool.django"
    label = "syncpool"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        _install()  # ready() would come after the models, and after the queries of other apps' ready()


@cache
def _install() -> None:
    may_have_wrappers = _DJANGO_ENGINE in sys.modules
    from .base import DatabaseWrapper, DjangoWrapper
    from .patching import mix_in

    def adopt(wrapper: Any) -> None:
        is_listed = wrapper.alias == NO_DB_ALIAS or wrapper.alias in connections.settings
        if is_listed and wrapper.settings_dict.get("OPTIONS", {}).get("pool") is not False:
            mix_in(DatabaseWrapper, wrapper)
            wrapper._set_up()

    @wraps(initialize := DjangoWrapper.__init__)
    def initialize_and_adopt(wrapper: DjangoWrapper, *args: Any, **kwargs: Any) -> None:
        initialize(wrapper, *args, **kwargs)
        adopt(wrapper)

    DjangoWrapper.__init__ = initialize_and_adopt  # type: ignore[method-assign,assignment]
    # An app that is listed earlier may have made wrappers, and Django has no list of other threads'.
    for each in gc.get_objects() if may_have_wrappers else ():
        if issubclass(type(each), DjangoWrapper) and hasattr(each, "validation"):  # the last that it is given
            adopt(each)
