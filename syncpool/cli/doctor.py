"""`syncpool doctor`: runs the checks, and has those of the path to the server."""

from __future__ import annotations

import statistics
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from rich.table import Table

from .._connect import path, pgpool, poolers
from .._connect.hosting import Endpoint
from .._connect.server import WITHHELD
from .activity import idle_in_transaction, oldest_snapshot, timeouts, workers
from .capacity import connections, memory
from .findings import Finding, Inspection
from .link import Link, Refused
from .output import Failure, counted, show, text
from .replication import replica_lag

SLOW_CONNECT_MS = 1000
SLOW_ROUND_TRIP_MS = 10
_ANNOUNCE = "Give the pool pooler='transaction' or pooler='session', to match its pool_mode."
_STYLES = {"ok": "green", "advice": "yellow", "problem": "bold red", "unseen": "cyan"}


def connect_cost(inspection: Inspection) -> Finding:
    connects, trips = [inspection.link.connect_seconds], []
    with suppress(Failure):  # we may hold the last free slot
        for _ in range(2):
            with Link(inspection.conninfo) as link:
                connects.append(link.connect_seconds)
    for _ in range(9):
        started = time.perf_counter()
        inspection.link.execute(b"select 1")
        trips.append(time.perf_counter() - started)
    connect, trip = statistics.median(connects) * 1000, statistics.median(trips) * 1000
    data = {"connect_ms": connect, "round_trip_ms": trip}
    summary = (
        f"A connect takes {connect:,.1f} ms and a round trip {trip:,.2f} ms, so each reuse of a connection "
        f"saves the time of {connect / trip:,.0f} round trips."
    )
    remedies = []
    if connect >= SLOW_CONNECT_MS:
        remedies.append("Raise min_size and max_idle, so that callers seldom wait for a connect.")
    if trip >= SLOW_ROUND_TRIP_MS:
        remedies.append("Run the application nearer the server, and use pool.query() for single statements.")
    return Finding("advice" if remedies else "ok", summary, " ".join(remedies) or None, data)


def pooler(inspection: Inspection) -> Finding:
    link = inspection.link
    if hosted := _find_hosted_proxy(link):
        if hosted.pooler is None:
            return Finding(
                "ok", f"This is {hosted.name}, which needs no `pooler`.", None, {"detected": False}
            )
        remedy = f"Give the pool pooler={hosted.pooler!r}."
        return Finding("advice", f"{hosted.name} is in the path.", remedy, {"detected": True})
    if found := _find_pgpool(link):
        return _judge_pgpool(found, inspection)
    data = {"detected": inspection.pooled}
    if not inspection.pooled:
        return Finding("ok", "No pooler was detected in the path.", None, data)
    return Finding("advice", "A pooler such as PgBouncer is in the path.", _ANNOUNCE, data)


def _find_hosted_proxy(link: Link) -> Endpoint | None:
    """Return the hosted service's proxy that the link goes through, if the pool would recognise it."""
    hosted = poolers.known_endpoint(link.pgconn)
    return hosted if hosted and (hosted.pooler or path.is_own_session(hosted, link.execute)) else None


def _find_pgpool(link: Link) -> pgpool.Pgpool | None:
    client = link.execute(f"select {path.CLIENT}".encode())
    if path.is_direct(link.pgconn, [(client.get_value(0, n) or b"").decode() for n in range(client.nfields)]):
        return None
    try:
        nodes = link.execute(pgpool.QUESTION)
    except Refused:
        return None
    return pgpool.describe(nodes, link.execute)


def _judge_pgpool(found: pgpool.Pgpool, inspection: Inspection) -> Finding:
    link, data = inspection.link, {"detected": True, "pgpool": True}
    is_first_hop = not inspection.pooled or pgpool.has_backend(link.pgconn.backend_pid, link.execute)
    if hazard := found.hazard(link.pgconn, is_first_hop=is_first_hop):
        return Finding("problem", f"The pool will refuse this Pgpool-II: {hazard}.", pgpool.CURE, data)
    summary = "Pgpool-II is in the path, and keeps each session on one server."
    if is_first_hop:
        return Finding("ok", summary, None, data)
    remedy = _ANNOUNCE
    if found.splits_pipelines:
        remedy = "Run that pooler in session mode, and give the pool pooler='session'."
    return Finding("advice", f"{summary} A pooler such as PgBouncer is in the path too.", remedy, data)


def server_role(inspection: Inspection) -> Finding:
    (data,) = inspection.link.rows(
        "select current_setting('server_version') as version, pg_is_in_recovery() standby, "
        "current_setting('default_transaction_read_only')::bool read_only"
    )
    summary = f"PostgreSQL {data['version'].split()[0]}, a {'standby' if inspection.standby else 'primary'}"
    if inspection.standby:
        remedy = "To write, connect to the primary, or list every host and use FailoverPool."
        return Finding("advice", f"{summary}, which takes no writes.", remedy, data)
    if data["read_only"]:
        remedy = "To write, turn off default_transaction_read_only for the role, database or server."
        return Finding("advice", f"{summary}, where transactions are read-only by default.", remedy, data)
    return Finding("ok", f"{summary}.", None, data)


# The connects of connect_cost come last, so that they aren't counted among the server's sessions.
CHECKS = (
    connections,
    memory,
    idle_in_transaction,
    workers,
    oldest_snapshot,
    timeouts,
    server_role,
    replica_lag,
    pooler,
    connect_cost,
)


def examine(conninfo: str, **options: Any) -> dict[str, Any]:
    findings = []
    with Link(conninfo) as link:
        (facts,) = link.rows(
            "select pg_is_in_recovery() standby, pg_has_role('pg_read_all_stats', 'usage') privileged"
        )
        hosted = _find_hosted_proxy(link)
        pooled = hosted.pooler is not None if hosted else link.is_pooled()
        inspection = Inspection(conninfo, link, pooled=pooled, **facts, **options)
        for check in CHECKS:
            try:
                finding = check(inspection)
            except Refused as error:
                if check is connections or error.sqlstate not in WITHHELD:
                    raise Failure(f"could not check {check.__name__}: {error}") from None
                remedy = "Grant this role what the server refused, or run this as another."
                if error.sqlstate != "42501":
                    remedy = "No grant helps with this. Use the provider's own monitoring for it."
                finding = Finding("unseen", f"The server refused this check: {error}.", remedy)
            findings.append({"check": check.__name__, **asdict(finding)})
    statuses = {finding["status"] for finding in findings}
    status = next((status for status in ("problem", "advice") if status in statuses), "ok")
    return {"status": status, "findings": findings}


def present(report: dict[str, Any]) -> None:
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in report["findings"]:
        status, name = finding["status"], finding["check"].replace("_", " ").capitalize()
        table.add_row(
            text(status, _STYLES[status]), text(f"{name}:", "bold") + " " + text(finding["summary"])
        )
        if finding["remedy"]:
            table.add_row("", text("Remedy:", "bold") + " " + text(finding["remedy"]))
    count = [finding["status"] for finding in report["findings"]].count
    totals = (
        f"{counted(count('problem'), 'problem')}, {count('advice')} with advice, {count('unseen')} unseen."
    )
    show(table, "", totals)
