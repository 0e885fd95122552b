"""Judges whether a Pgpool-II's configuration keeps a session on one server.

Pgpool sends SET to the primary and to the standby that it balances reads to, but `set_config()` and a
message of several statements to the primary alone. So the standby would get neither `settings` nor the reset.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from psycopg.pq.abc import PGconn, PGresult

from ..errors import ConnectionRejected

#: Pgpool answers this itself. To PostgreSQL it is an unknown setting, and the comment explains it in the log.
QUESTION = b"show pool_nodes /* syncpool asks whether the proxy is Pgpool-II: an error means no */"
#: Highest priority first.
_REDIRECT_LISTS = (
    "app_name_redirect_preference_list",
    "database_redirect_preference_list",
    "user_redirect_preference_list",
)
_REDIRECT = re.compile(r"\s*(?P<pattern>.*):(?P<target>\w+)(?:\((?P<share>[\d.]+)\))?\s*")
#: In these modes it sends every statement that isn't a plain read to all of its nodes.
_REPLICATING_MODES = ("native_replication", "snapshot_isolation")
CURE = (
    "Set load_balance_mode = off and memory_cache_enabled = off in pgpool.conf, or connect to PostgreSQL "
    "directly. To read from standbys, give their own addresses to syncpool.Router."
)

Rows = list[dict[str, str]]


class Pgpool:
    """What a Pgpool says of its nodes and settings."""

    def __init__(self, nodes: Rows, settings: Mapping[str, str]) -> None:
        self._settings = settings
        # A node that is down counts too: it can be attached at any time.
        self._standbys = [node for node in nodes if node["role"] not in ("primary", "main", "master")]
        self._nodes = nodes

    def hazard(self, pgconn: PGconn, *, is_first_hop: bool) -> str | None:
        """Return how this Pgpool could show one borrower's state to another, or None if it can't.

        Unless it `is_first_hop`, a pooler in front of it may log in under other names than `pgconn` has.
        """
        settings = self._settings
        mode = settings.get("backend_clustering_mode")
        if settings["memory_cache_enabled"] == "on":
            return "its query cache gives one borrower's rows to another, whatever their role and settings"
        if settings["load_balance_mode"] == "off" or mode == "raw" or len(self._nodes) == 1:
            return None
        if mode in _REPLICATING_MODES and not (
            settings["write_function_list"] or settings["read_only_function_list"]
        ):
            return None
        if all(self._stays_on_primary(*route) for route in self._routes(pgconn, is_first_hop)):
            return None
        return (
            "it can balance reads to a standby that gets neither `settings` nor the session reset, "
            "so one borrower's state would reach the next"
        )

    @property
    def splits_pipelines(self) -> bool:
        """Whether it commits between the statements of a pipeline, which would end their local settings."""
        return self._settings.get("backend_clustering_mode") in ("raw", "slony", *_REPLICATING_MODES)

    def _routes(self, pgconn: PGconn, is_first_hop: bool) -> list[tuple[str, float]]:
        """Return each target and share that the redirect lists may choose. No match has an empty target."""
        sent = {option.keyword: option.val for option in pgconn.info}
        application = sent[b"application_name"]
        if application is None:  # with an empty one, libpq sends no name at all
            application = sent[b"fallback_application_name"] or b""
        routes = []
        for setting, name in zip(_REDIRECT_LISTS, (application, pgconn.db, pgconn.user), strict=True):
            for text in filter(str.strip, self._settings.get(setting, "").split(",")):
                entry = _REDIRECT.fullmatch(text)
                if entry is None:
                    return [("unknown", 1.0)]
                route = entry["target"], float(entry["share"] or 1)
                matches = _matches(entry["pattern"], name.decode(errors="replace")) if is_first_hop else None
                if matches is not False:
                    routes.append(route)
                if matches and not entry["target"].isdigit():  # a numbered node is skipped while it is down
                    return routes
        return [*routes, ("", 1.0)]

    def _stays_on_primary(self, target: str, share: float) -> bool:
        primaries = [node for node in self._nodes if node not in self._standbys]
        if target == "primary" or any(target == node["node_id"] for node in primaries):
            if share >= 1:
                return True
        elif target not in ("", "standby"):
            return False
        if any(float(node["lb_weight"]) > 0 for node in self._standbys):
            return False
        # Where no candidate has any weight, Pgpool takes its first node.
        return self._nodes[0] in primaries or (
            not target and any(float(node["lb_weight"]) > 0 for node in primaries)
        )


def describe(nodes: PGresult, execute: Callable[[bytes], PGresult]) -> Pgpool:
    """Return the Pgpool that gave `nodes` as its answer to `QUESTION`."""
    settings = {row["item"]: row["value"] for row in _rows(execute(b"pgpool show all"))}
    return Pgpool(_rows(nodes), settings)


def has_backend(pid: int, execute: Callable[[bytes], PGresult]) -> bool:
    """Return whether Pgpool has a backend with this pid. It may greet a client with a standby's."""
    return any(row["pool_backendpid"] == str(pid) for row in _rows(execute(b"show pool_pools")))


def refusal(hazard: str) -> ConnectionRejected:
    """Return the error for a Pgpool that has this hazard."""
    return ConnectionRejected(f"Pgpool-II is in the path, and {hazard}. No `pooler` mode helps. {CURE}")


def refusal_of_transaction_mode() -> ConnectionRejected:
    """Return the error for pooler="transaction" behind a Pgpool that splits pipelines."""
    return ConnectionRejected(
        "Pgpool-II is in the path, and in its backend_clustering_mode query() would run without the "
        "settings of pooler='transaction'. Connect straight to Pgpool and leave `pooler` unset, or set "
        "backend_clustering_mode = 'streaming_replication' and load_balance_mode = off in pgpool.conf."
    )


def _matches(pattern: str, name: str) -> bool | None:
    """Return whether a redirect entry applies to `name`, or None if Pgpool may read it differently."""
    if not name:
        return False
    if re.search(r"[\\|]|\[[.=]|[(*+?]\?", pattern):  # where POSIX, or the anchors that it adds, differ
        return None
    try:
        return bool(re.fullmatch(pattern, name, re.I))
    except re.error:
        return None


def _rows(result: PGresult) -> Rows:
    names = [(result.fname(column) or b"").decode() for column in range(result.nfields)]
    return [
        {
            name: (result.get_value(row, column) or b"").decode(errors="replace")
            for column, name in enumerate(names)
        }
        for row in range(result.ntuples)
    ]
