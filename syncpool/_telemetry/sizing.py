"""Applies both sizing formulas to a fleet, and compares their answers."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from .._config.options import MAX_COUNT
from .._sizing.formulas import LARGEST_INPUT, SMALLEST_SIZE, demand, server_pool_size

__all__ = ["LARGEST_INPUT", "MAX_COUNT", "SMALLEST_SIZE", "sizing_report"]


def sizing_report(
    rate: float | None, ms: float | None, headroom: float, pools: int, cores: int | None, spindles: int
) -> dict[str, Any]:
    """Return `max_size` and each step to it. Pass `rate` and `ms` for the load, or `cores`, or all three."""
    report: dict[str, Any] = {"max_size": None, "pools": pools, "load": None, "server": None, "notes": []}
    if cores is not None:
        fleet = server_pool_size(cores, spindles)
        report["server"] = {"cores": cores, "spindles": spindles, "fleet": fleet, "share": fleet // pools}
        report["max_size"] = max(fleet // pools, SMALLEST_SIZE)
    if rate is not None and ms is not None:
        steps = asdict(demand(rate, ms, pools, headroom))
        report["max_size"] = steps.pop("size")
        report["load"] = {"queries_per_second": rate, "avg_query_ms": ms, "headroom": headroom, **steps}
    load, server, total = report["load"], report["server"], report["max_size"] * pools
    if load and server and load["fleet"] > server["fleet"]:
        report["notes"].append(
            f"The load needs {load['fleet']:,} connections, and the server can keep about "
            f"{server['fleet']:,} busy. Unless callers hold connections while the server is idle, larger "
            "pools won't help: make the queries cheaper, or add cores or replicas."
        )
    elif server and total > server["fleet"]:
        report["notes"].append(
            f"These pools may open {total:,} connections, and the server can keep about "
            f"{server['fleet']:,} busy. If they are often all in use, put PgBouncer in front."
        )
    return report
