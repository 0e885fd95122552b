"""Reads the settings that name replicas, and the aliases that read from them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from psycopg.conninfo import make_conninfo

#: In TEST, where other threads and the test runner's workers see it: the runner has set this alias up.
UNDER_TEST = "SYNCPOOL_UNDER_TEST"
_INHERITED = ("NAME", "USER", "PASSWORD", "HOST", "PORT", "TIME_ZONE", "DISABLE_SERVER_SIDE_CURSORS")
_HOST_AND_PORT = re.compile(r"(?:\[([^\]]+)\]|([^:\[\]]+))(?::(\d+))?")


def has_replicas(entry: Mapping[str, Any]) -> bool:
    """Return whether an entry lists replicas. An empty list counts, so development needs no other."""
    pool = entry.get("OPTIONS", {}).get("pool")
    return isinstance(pool, Mapping) and "replicas" in pool and not entry.get("REPLICA_OF")


def are_listed(entry: Mapping[str, Any]) -> bool:
    """Return whether reads can go anywhere but to the primary."""
    return bool(conninfos(entry["OPTIONS"]["pool"]["replicas"], None)) and not is_under_test(entry)


def is_under_test(entry: Mapping[str, Any]) -> bool:
    return UNDER_TEST in entry.get("TEST", ())


def mark_under_test(entry: dict[str, Any]) -> None:
    if entry.get("REPLICA_OF") or has_replicas(entry):
        entry["TEST"] = {**entry["TEST"], UNDER_TEST: True}


def inherit(alias: str, entry: dict[str, Any]) -> None:
    """Fill in a replica alias from its primary. Each thread does this, with the same result."""
    name = entry["REPLICA_OF"]
    primary = connections.settings.get(name) if isinstance(name, str) else None
    if primary is None or not has_replicas(primary):
        raise ImproperlyConfigured(
            f"DATABASES[{alias!r}]: REPLICA_OF must name an alias that has OPTIONS['pool']['replicas'], "
            "even if that is an empty list"
        )
    entry.update(
        {key: primary[key] for key in _INHERITED if key in primary},
        # A standby refuses serializable transactions.
        OPTIONS={key: value for key, value in primary["OPTIONS"].items() if key != "isolation_level"},
        TEST={**entry.get("TEST", {}), "MIRROR": name},
        ATOMIC_REQUESTS=False,
        AUTOCOMMIT=True,
        CONN_MAX_AGE=0,
    )


def conninfos(given: object, primary_port: object) -> list[str]:
    """Return a conninfo for each 'host' or 'host:port' in the ``replicas`` option."""
    if isinstance(given, str):
        given = given.replace(",", " ").split()
    if not isinstance(given, (list, tuple)):
        raise TypeError(f"replicas must be a list such as ['db2', 'db3:5433'], not {type(given).__name__}")
    usual_port = None if "," in str(primary_port) else str(primary_port or "") or None
    # "".split(",") is how an unset variable arrives.
    entries = [entry.strip() if isinstance(entry, str) else entry for entry in given]
    found = []
    for number, entry in enumerate(entries, 1):
        if entry == "":
            continue
        # The entry stays out of the message: it may be a URL with a password.
        if not isinstance(entry, str) or re.search(r"[=@,\s]|://", entry):
            raise ValueError(f"replica {number} must be one 'host' or 'host:port'. The login is the alias's")
        match = _HOST_AND_PORT.fullmatch(entry)
        if match is None or not 0 < int(match[3] or 1) < 65536:
            raise ValueError(f"replica {number} must be 'host', 'host:port' or '[IPv6 address]:port'")
        found.append(make_conninfo(host=match[1] or match[2], port=match[3] or usual_port))
    return found
