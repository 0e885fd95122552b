"""The charts, as SVG files that are the same whenever the data is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..results import LOOPBACK, NETWORK
from .faults import pools_run, rows_held
from .speed import HEADLINE, LINKS, WORKS
from .text import Data, quartiles

_COLOURS = {NETWORK: "#3f86d0", LOOPBACK: "#c3d0de"}
_LEGEND = {NETWORK: "0.5 ms added to each round trip", LOOPBACK: "Loopback"}
_BACKING = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}


def draw(data: Data, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    style = {"svg.fonttype": "none", "svg.hashsalt": "syncpool", "font.sans-serif": ["DejaVu Sans", "Arial"]}
    with matplotlib.rc_context(style):  # type: ignore[arg-type, unused-ignore]
        for chart, height in ((headline, 8.0), (transactions, 4.6), (drills, 2.4)):
            figure = Figure(figsize=(8, height), layout="constrained")
            axes = figure.subplots()
            axes.spines[["top", "right"]].set_visible(False)
            axes.invert_yaxis()
            chart(axes, data)
            figure.savefig(folder / f"{chart.__name__}.svg", metadata={"Date": None, "Creator": None})


def _bars(axes: Axes, rows: Mapping[str, Mapping[str, Sequence[float]]], style: str) -> None:
    """Draw each row's median on each link, with a line between its quartiles."""
    for link, offset in zip(LINKS, (-0.2, 0.2), strict=True):
        spreads = [quartiles(row[link]) for row in rows.values()]
        medians = [median for _, median, _ in spreads]
        errors = [
            [median - low for low, median, _ in spreads],
            [high - median for _, median, high in spreads],
        ]
        places = [number + offset for number in range(len(rows))]
        bars = axes.barh(
            places, medians, 0.38, xerr=errors, color=_COLOURS[link], ecolor="#444", label=_LEGEND[link]
        )
        axes.bar_label(
            bars, [format(median, style) for median in medians], padding=4, fontsize=9, bbox=_BACKING
        )
    axes.set_yticks(range(len(rows)), list(rows))
    axes.margins(x=0.1, y=0.02)
    axes.figure.legend(loc="outside upper right", ncols=2, frameon=False)


def headline(axes: Axes, data: Data) -> None:
    rows = {
        f"{WORKS[each.part]}\nbeside {each.beside}".replace("`", ""): {
            link: each.ratios(data, link) for link in LINKS
        }
        for each in HEADLINE
    }
    _bars(axes, rows, ".2f")
    axes.axvline(1, color="#b3261e", linewidth=1, linestyle="--", zorder=0)
    axes.set_xlabel("syncpool's speed ÷ the peer's (above 1, syncpool is faster)")


def transactions(axes: Axes, data: Data) -> None:
    rates = data["transaction"]
    pools = sorted(rates[NETWORK], key=lambda pool: -quartiles(rates[NETWORK][pool])[1])
    names = {"query()": "syncpool, query()", "FailoverPool": "syncpool, FailoverPool"}
    _bars(
        axes, {names.get(pool, pool): {link: rates[link][pool] for link in LINKS} for pool in pools}, ",.0f"
    )
    axes.set_xlabel("One-query transactions a second, 4 threads on 4 connections")


def drills(axes: Axes, data: Data) -> None:
    held = rows_held(data)
    colours = [_COLOURS[NETWORK if name.startswith("syncpool") else LOOPBACK] for name in held]
    axes.bar_label(axes.barh(list(held), list(held.values()), color=colours), padding=4)
    axes.set_xlim(0, len(data["drills"]))
    axes.set_xlabel(f"Drills held, of {len(data['drills'])}\nsyncpool ran as {pools_run(data)}")
