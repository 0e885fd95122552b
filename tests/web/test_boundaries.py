"""`help()` explains the integrations."""

import inspect

import pytest

from syncpool import flask, opentelemetry, prometheus, sqlalchemy
from syncpool.django import base, middleware, routing


@pytest.mark.parametrize(
    "public",
    [
        flask.SyncPool,
        *(member for name, member in vars(flask.SyncPool).items() if not name.startswith("_")),
        base.DatabaseWrapper,
        base.DatabaseWrapper.pool,
        base.DatabaseWrapper.router,
        base.DatabaseWrapper.close_pool,
        base.DatabaseWrapper.use_settings,
        routing.ReplicaRouter,
        middleware.release_connections,
        opentelemetry.export,
        prometheus.export,
        sqlalchemy.create_engine,
        sqlalchemy.engine_options,
    ],
    ids=lambda public: getattr(public, "fget", public).__qualname__,
)
def test_help_explains_each_parameter(public):
    names = inspect.signature(getattr(public, "fget", public)).parameters.keys() - {"self"}
    assert public.__doc__
    assert [name for name in names if f":param {name}:" not in public.__doc__] == []
