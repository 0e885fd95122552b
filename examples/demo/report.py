"""The pieces of the demo's output: a bar, a duration, and the few lines that end an act."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import mean

from rich.console import Console

from .ledger import Audit
from .workload import Workload


def bar(console: Console, value: float, full: float) -> str:
    """Return a bar that is ten characters long at `full` and above."""
    return ("#" if console.options.ascii_only else "■") * min(10, round(10 * value / max(1, full)))


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def summary(console: Console, workload: Workload) -> None:
    """Print what the clients saw, and the main figures of ``pool.metrics()``."""
    metrics = workload.pool.metrics()
    errors = Counter(request.error for request in workload.requests if request.error)
    wait, held = duration(metrics.wait_time.mean), duration(metrics.checkout_duration.mean)
    console.print()
    _line(console, "Requests", f"{len(workload.requests)} sent; errors: {_counts(errors)}")
    _line(console, "Checkouts", f"mean wait {wait}, held for {held}; {metrics.timeouts} timeouts")
    _line(console, "Connections", f"{metrics.connects} opened; closed: {_counts(metrics.closes)}")


def rates(console: Console, phases: Mapping[str, Sequence[int]]) -> None:
    _line(console, "Per second", ", ".join(f"{mean(each):.0f} {name}" for name, each in phases.items()))


def writes(console: Console, audit: Audit) -> None:
    found = f"{audit.missing} missing, {audit.duplicated} duplicated, {audit.unexpected} unexpected"
    _line(console, "Writes", f"{audit.acknowledged} acknowledged; {found}")
    if audit.unknown:
        _line(
            console, "", f"{audit.unknown} of unknown outcome, of which {audit.unknown_committed} committed"
        )


def verdict(console: Console, passed: bool, claim: str) -> bool:
    console.print(f"{'PASS' if passed else 'FAIL'}: {claim}", style="bold green" if passed else "bold red")
    console.print()
    return passed


def _line(console: Console, title: str, text: str) -> None:
    console.print(f"{title:<13}{text}")


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count) or "none"
