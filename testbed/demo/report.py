"""What is printed once a workload has ended."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import mean

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from syncpool import Timing

from .ledger import Audit
from .workload import Workload


def summary(console: Console, workload: Workload) -> None:
    metrics = workload.pool.metrics()
    _section(
        console,
        "What the clients saw",
        {
            "requests": str(len(workload.requests)),
            "errors": _counts(Counter(request.error for request in workload.requests if request.error)),
        },
    )
    _section(
        console,
        "pool.metrics()",
        {
            "connections": f"{metrics.total} ({metrics.idle} idle, {metrics.in_use} in use)",
            "checkouts": f"{metrics.checkouts} ({metrics.queued} queued, {metrics.timeouts} timeouts)",
            "wait time": _timing(metrics.wait_time),
            "checkout duration": _timing(metrics.checkout_duration),
            "connects": f"{metrics.connects}, and {metrics.connect_errors} that failed",
            "connect time": _timing(metrics.connect_time),
            "failovers": str(metrics.failovers),
            "leaks": str(metrics.leaks),
            "closes by reason": _counts(metrics.closes),
        },
    )


def rates(console: Console, phases: Mapping[str, Sequence[int]]) -> None:
    _section(console, "Requests per second", {name: f"{mean(each):.0f}" for name, each in phases.items()})


def writes(console: Console, audit: Audit) -> None:
    _section(
        console,
        "What the table holds",
        {
            "acknowledged writes": str(audit.acknowledged),
            "missing": str(audit.missing),
            "duplicated": str(audit.duplicated),
            "failed, yet stored": str(audit.unexpected),
            "unknown outcomes": f"{audit.unknown} ({audit.unknown_committed} of them committed)",
        },
    )


def verdict(console: Console, passed: bool, claim: str) -> bool:
    console.print()
    console.print(f"{'PASS' if passed else 'FAIL'}: {claim}", style="bold green" if passed else "bold red")
    return passed


def _section(console: Console, title: str, rows: Mapping[str, str]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(min_width=19)
    for row in rows.items():
        table.add_row(*row)
    console.print()
    console.print(title, style="bold")
    console.print(Padding.indent(table, 2))


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count) or "none"


def _timing(timing: Timing) -> str:
    return f"mean {timing.mean * 1000:.1f} ms, max {timing.max * 1000:.1f} ms"
