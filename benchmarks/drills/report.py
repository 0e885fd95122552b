"""The drills' results, as a table in reStructuredText and as data for the manual."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from rich.box import Box
from rich.table import Table
from rich.text import Text

from .catalog import Drill
from .kit import Verdict
from .pools import CONTENDERS

GRID = Box("+-++\n| ||\n+=++\n| ||\n+-++\n+-++\n| ||\n+-++\n")


def held(trials: Sequence[Verdict]) -> bool:
    return all(trial.held for trial in trials)


def _figures(trials: Sequence[Verdict]) -> list[float]:
    return [trial.figure for trial in trials if trial.figure is not None]


def better(theirs: Sequence[Verdict], ours: Sequence[Verdict]) -> bool:
    """It held more often, or as often and with a median that is lower by a tenth, and by 0.02 at least."""
    their_count, our_count = (sum(bool(trial.held) for trial in trials) for trials in (theirs, ours))
    if their_count != our_count or not (their_count and _figures(theirs) and _figures(ours)):
        return their_count > our_count
    their_median, our_median = (statistics.median(_figures(trials)) for trials in (theirs, ours))
    return their_median < min(0.9 * our_median, our_median - 0.02)


def cell(trials: Sequence[Verdict], ours: Sequence[Verdict], unit: str) -> Text:
    if any(trial.held is None for trial in trials):
        return Text("drill broke", "magenta")

    def show(figure: float) -> str:
        return "never" if math.isinf(figure) else f"{figure:.{0 if unit == 'failed' else 2}f}"

    count = sum(bool(trial.held) for trial in trials)
    text = "held" if held(trials) else f"FAILED {len(trials) - count} of {len(trials)}" if count else "FAILED"
    if figures := _figures(trials):
        median = statistics.median(figures)
        text += f": {show(median)}" + ("" if math.isinf(median) else f" {unit}")
        if show(min(figures)) != show(max(figures)):
            text += f" ({show(min(figures))} to {show(max(figures))})"
    text += "".join(f"; {note}" for note in dict.fromkeys(trial.note for trial in trials) if note)
    if all(trial.held is not None for trial in ours) and better(trials, ours):
        return Text(f"**BETTER** {text}", "bold yellow")
    return Text(text, "green" if held(trials) else "red")


def table(results: Mapping[Drill, list[list[Verdict]]]) -> Table:
    grid = Table(box=GRID, show_lines=True)
    grid.add_column("Drill and fault", width=24)
    grid.add_column("Outcome", width=20)
    for contender in CONTENDERS:
        grid.add_column(contender.name, width=15)
    rows = {drill: list(zip(*trials, strict=True)) for drill, trials in results.items()}
    for drill, columns in rows.items():
        cells = (cell(column, columns[0], drill.unit) for column in columns)
        grid.add_row(f"{drill.name}: {drill.fault} ({drill.pool})", drill.outcome, *cells)
    totals = (sum(map(held, column)) for column in zip(*rows.values(), strict=True))
    grid.add_row("Rows held", "", *(f"{total} of {len(rows)}" for total in totals))
    return grid


def figures(results: Mapping[Drill, list[list[Verdict]]]) -> dict[str, Any]:
    """Return the table's rows by name, in the form that is recorded."""
    rows = {}
    for drill, trials in results.items():
        columns = list(zip(*trials, strict=True))
        cells = {
            contender.name: {"held": held(column), "text": cell(column, columns[0], drill.unit).plain}
            for contender, column in zip(CONTENDERS, columns, strict=True)
        }
        rows[drill.name] = {
            "fault": drill.fault,
            "outcome": drill.outcome,
            "pool": drill.pool,
            "cells": cells,
        }
    return rows
