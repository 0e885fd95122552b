"""`syncpool size`: applies both sizing formulas to a fleet, and shows the working."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from rich.table import Table

from .._sizing.formulas import SMALLEST_SIZE, demand, server_pool_size
from .output import counted, show


def work_out(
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


def present(report: dict[str, Any]) -> None:
    load, server, pools = report["load"], report["server"], counted(report["pools"], "pool")
    table = Table("Step", "Working", "Connections", box=None, pad_edge=False)
    table.columns[2].justify = "right"
    rows = []
    if load:
        product = f"{load['queries_per_second']:,.12g} a second x {load['avg_query_ms']:,.12g} ms"
        rows += [
            ("In use on average", product, load["busy"]),
            ("With headroom", f"{load['busy']:,.12g} x {load['headroom']:.12g}, rounded up", load["fleet"]),
            ("For each pool", f"{load['fleet']:,} / {pools}, rounded up", load["share"]),
        ]
    if server:
        formula = f"{counted(server['cores'], 'core')} x 2 + {counted(server['spindles'], 'spindle')}"
        rows += [
            ("The server can use", formula, server["fleet"]),
            ("Each pool's part", f"{server['fleet']:,} / {pools}, rounded down", server["share"]),
        ]
    for step, working, result in rows:
        table.add_row(step, working, f"{result:,.12g}")
    floor = ", the least that is recommended" if (load or server)["share"] < SMALLEST_SIZE else ""
    show(table, "", f"Use max_size={report['max_size']}{floor}.", *report["notes"])
