"""GeoDjango's PostGIS backend, with its connections borrowed from a pool."""

from __future__ import annotations

from django.contrib.gis.db.backends.postgis import base as postgis

from .. import base


class DatabaseWrapper(postgis.DatabaseWrapper, base.DatabaseWrapper):
    """GeoDjango's backend, with a pool for each alias. Set ``ENGINE`` to ``"syncpool.django.postgis"``.

    It takes the same settings as `syncpool.django.base.DatabaseWrapper`. Give a replica alias this engine
    too. Like GeoDjango's own, it needs GDAL and GEOS, and PostGIS on the server.

    :param settings_dict: The alias's entry in ``DATABASES``.
    :param alias: Its key there.
    """
