"""Turns recorded results into the tables and charts of docs/evidence.rst.

On the page, a table stands between the comments ``.. table NAME`` and ``.. end``.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from .. import results
from . import costs, faults, speed
from .text import Data, grid

PAGE = Path(__file__).parents[2] / "docs/evidence.rst"
#: Each returns an empty string if the data has none of its parts.
TABLES: dict[str, Callable[[Data], str]] = {
    "headline": speed.headline,
    "other-peers": speed.other_peers,
    "applications": speed.applications,
    "latency": speed.latency,
    "transactions": speed.transactions,
    "trips": costs.trips,
    "cpu": costs.cpu,
    "instructions": costs.instructions,
    "empty": costs.empty,
    "exporters": costs.exporters,
    "scale": costs.scale,
    "tenants": costs.tenants,
    "memory": costs.memory,
    "script": costs.script,
    "knee": costs.knee,
    "link": costs.link,
    "drills": faults.drills,
    "patroni": faults.patroni,
}


def recorded() -> dict[str, results.Result]:
    return {path.stem: results.load(path.stem) for path in sorted(results.FOLDER.glob("*.json"))}


def _machines(parts: dict[str, results.Result]) -> str:
    """List each fact of the machine. Where parts differ in one, name those that are the exception."""
    users: dict[str, dict[str, list[str]]] = {}
    for part, result in parts.items():
        for name, value in result.machine.items():
            users.setdefault(name, {}).setdefault(value, []).append(part)
    rows = []
    for name, values in users.items():
        usual, *others = sorted(values, key=lambda value: -len(values[value]))
        rows.append(
            [name, "; ".join([usual, *(f"{each} (part: {', '.join(values[each])})" for each in others)])]
        )
    return grid(["Measured with", "Version"], rows, [14, 96])


def filled(page: str, parts: dict[str, results.Result]) -> str:
    """Return the page with each table written anew."""
    data = {part: result.figures for part, result in parts.items()}
    tables = {name: make(data) for name, make in TABLES.items()} | {"machine": _machines(parts)}
    for name, text in tables.items():
        place = re.search(rf"^\.\. table {name}\n(.*?)^\.\. end$", page, re.MULTILINE | re.DOTALL)
        if not place:
            raise ValueError(f"the page has no '.. table {name}' with an '.. end' after it")
        page = f"{page[: place.start(1)]}\n{text}\n\n{page[place.end(1) :]}"
    return page
