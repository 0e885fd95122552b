"""Turns recorded results into the tables and charts of docs/evidence.rst and benchmarks/README.rst.

On a page, a table stands between the comments ``.. table NAME`` and ``.. end``.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from .. import results
from . import costs, faults, speed
from .text import Data, grid

PAGE = Path(__file__).parents[2] / "docs/evidence.rst"
PAGES = [PAGE, Path(__file__).parents[1] / "README.rst"]
_PLACE = re.compile(r"^\.\. table (\S+)\n.*?^\.\. end$", re.MULTILINE | re.DOTALL)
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
    "drills-held": faults.totals,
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


def filled(pages: list[str], parts: dict[str, results.Result]) -> list[str]:
    """Return the pages with each table written anew."""
    data = {part: result.figures for part, result in parts.items()}
    tables = {name: make(data) for name, make in TABLES.items()} | {"machine": _machines(parts)}
    names = [place[1] for page in pages for place in _PLACE.finditer(page)]
    for name in tables:
        if names.count(name) != 1:
            raise ValueError(f"the pages need one '.. table {name}' with an '.. end' after it")
    return [_PLACE.sub(lambda at: f".. table {at[1]}\n\n{tables[at[1]]}\n\n.. end", page) for page in pages]
