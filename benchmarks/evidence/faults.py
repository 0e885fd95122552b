"""The tables of how each pool meets faults."""

from __future__ import annotations

from collections import Counter

from .text import Data, grid, table


def rows_held(data: Data) -> dict[str, int]:
    """Count the drills that each contender held."""
    cells = [drill["cells"] for drill in data["drills"].values()]
    return {name: sum(row[name]["held"] for row in cells) for name in cells[0]}


def pools_run(data: Data) -> str:
    """Say in how many drills syncpool ran as each of its classes."""
    counts = Counter(drill["pool"] for drill in data["drills"].values())
    return ", ".join(f"{pool} in {count}" for pool, count in counts.items())


def drills(data: Data) -> str:
    if "drills" not in data:
        return ""
    held = rows_held(data)
    rows = []
    for name, drill in data["drills"].items():
        rows.append(
            [f"**{name}:** {drill['fault']}. *{drill['outcome']}.* syncpool ran as ``{drill['pool']}``."]
        )
        rows.append([drill["cells"][contender]["text"] for contender in held])
    rows += [["**Drills held**"], [f"{count} of {len(data['drills'])}" for count in held.values()]]
    return grid(list(held), rows, [20] * len(held))


def totals(data: Data) -> str:
    if "drills" not in data:
        return ""
    rows = [[name, f"{count} of {len(data['drills'])}"] for name, count in rows_held(data).items()]
    return table(["Pool", "Drills held"], rows)


def patroni(data: Data) -> str:
    rows, columns = [], []
    for fault, routes in data.get("patroni", {}).items():
        for route, cells in routes.items():
            rows.append([fault, route, *cells.values()])
            columns = list(cells)
    columns = [f"{name}, FailoverPool" if name == "syncpool" else name for name in columns]
    return table(["Leader", "Route", *columns], rows)
