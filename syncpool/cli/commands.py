"""The commands' arguments, help and exit codes."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import psycopg

from .. import __version__
from .._config.conninfo import check_value
from .._config.options import MAX_COUNT
from .._sizing.formulas import LARGEST_INPUT
from ..errors import one_line
from . import curve, doctor, knee, size
from .link import conninfo_from
from .output import Failure, show_json
from .script import load_script

_Decorator = Callable[[Callable[..., int]], Callable[..., int]]
PROBLEM, FAILED, INTERRUPTED = 1, 2, 130
_CONNINFO_HELP = (
    "CONNINFO is a postgresql:// URL, key=value pairs or a database's name. What it leaves out comes from "
    "the PG* variables, ~/.pgpass and the service file, as for psql."
)


def _number(*names: str, low: float, high: float, whole: bool = False, **attributes: Any) -> _Decorator:
    def convert(value: str) -> float:
        try:
            number = int(value) if whole else float(value)
            if low <= number <= high:  # also false of NaN
                return number
        except ValueError:
            pass
        raise ValueError(
            f"it must be a {'whole' if whole else 'plain'} number from {low} to {high}, not {value!r}"
        )

    return click.option(*names, type=convert, metavar="N", show_default=True, **attributes)


def _count(*names: str, low: int = 1, high: int = MAX_COUNT, **attributes: Any) -> _Decorator:
    return _number(*names, low=low, high=high, whole=True, **attributes)


_conninfo = click.argument("words", nargs=-1, metavar="[CONNINFO]")
_instances = _count("--instances", default=1, help="Machines or containers that run the application.")
_workers = _count("--workers", default=1, help="Processes on each instance. Each has its own pool.")
_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(__version__)
@click.pass_context
def syncpool(context: click.Context) -> None:
    """Size PostgreSQL connection pools, and check them against a server."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help(), err=True)
        context.exit(FAILED)


@syncpool.command("size", short_help="Work out max_size from the load, or the server's cores.")
@_number("--queries-per-second", "--qps", "rate", low=0, high=LARGEST_INPUT, help="The whole fleet's peak.")
@_number("--avg-query-ms", "ms", low=0, high=LARGEST_INPUT, help="How long a caller holds a connection.")
@_number("--headroom", low=1, high=1000, default=2, help="A factor for bursts.")
@_instances
@_workers
@_count("--cores", help="The server's physical cores.")
@_count("--spindles", low=0, default=1, help="The server's disks. An SSD counts as 1.")
@_json
def size_command(
    rate: float | None,
    ms: float | None,
    headroom: float,
    instances: int,
    workers: int,
    cores: int | None,
    spindles: int,
    as_json: bool,
) -> int:
    """Work out max_size, and show the working.

    The load needs rate x time x headroom connections (Little's law). The server can use
    cores x 2 + spindles. Give either side, or both to compare them.

    \b
    Example:
      syncpool size --qps 200 --avg-query-ms 20 --instances 4 --cores 8
    """
    if (rate is None) != (ms is None) or (rate is None and cores is None):
        raise Failure("give both --queries-per-second and --avg-query-ms, or --cores, or all three")
    if instances * workers > MAX_COUNT:
        raise Failure(f"--instances times --workers must be at most {MAX_COUNT}")
    _print(size.work_out(rate, ms, headroom, instances * workers, cores, spindles), size.present, as_json)
    return 0


@syncpool.command(
    "doctor", short_help="Check a server, and a fleet of pools against it.", epilog=_CONNINFO_HELP
)
@_conninfo
@_instances
@_workers
@_count("--max-size", default=10, help="Each pool's max_size.")
@_number("--memory-gb", low=0.01, high=10**6, help="The server's memory, which SQL can't see.")
@_number("--max-age", low=0, high=10**6, default=60, help="Seconds that a transaction may sit idle.")
@_number("--max-lag", low=0.1, high=3600, default=2, help="Seconds that a replica may be behind.")
@_json
def doctor_command(words: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Check a server, and a fleet of pools against it. This only reads.

    It checks connection limits, memory, idle transactions, old snapshots, timeouts, the server's role,
    replica lag, poolers and the cost of a connect. Connect as the application's role, whose limits and
    timeouts are the ones that count. It needs pg_monitor to see other roles' sessions.

    Exits with 0 if all is well or there is only advice, 1 on a problem, and 2 if it could not check.

    \b
    Example:
      syncpool doctor postgresql://app@db/shop --instances 6 --workers 4
    """
    report = doctor.examine(conninfo_from(words), **options)
    _print(report, doctor.present, as_json)
    return PROBLEM if report["status"] == "problem" else 0


@syncpool.command("knee", short_help="Measure how many connections a server can use.", epilog=_CONNINFO_HELP)
@_conninfo
@click.option(
    "--file",
    "-f",
    type=click.Path(path_type=Path, readable=False),
    help="SQL to repeat, in place of the built-in query. The whole file is one run.",
)
@click.option("--allow-writes", is_flag=True, help="Let the file write. Every run is committed.")
@_number("--seconds", low=0.1, high=86400, default=30, help="The time for all the steps together.")
@_count("--max-connections", high=1000, default=64, help="The last step, if the server has the slots free.")
@_json
def knee_command(
    words: tuple[str, ...],
    file: Path | None,
    allow_writes: bool,
    seconds: float,
    max_connections: int,
    as_json: bool,
) -> int:
    """Measure throughput and p99 as concurrency grows, and name the fewest connections that reach 90% of
    the peak.

    This loads the server fully, so it slows other clients. Ctrl-C stops it and shows what it has so far.

    \b
    Example:
      syncpool knee postgresql://app@staging/shop --file checkout.sql
    """
    if allow_writes and file is None:
        raise Failure("--allow-writes needs --file: the built-in query only reads")
    report = knee.explore(conninfo_from(words), load_script(file, allow_writes), seconds, max_connections)
    _print(report, curve.present, as_json)
    return INTERRUPTED if report["interrupted"] else 0


def _print(report: dict[str, Any], present: Callable[[dict[str, Any]], None], as_json: bool) -> None:
    (show_json if as_json else present)(report)


def run(arguments: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(syncpool.main(arguments, prog_name="syncpool", standalone_mode=False))
    except click.Abort:
        return INTERRUPTED
    except click.ClickException as error:
        message = error.format_message()
    except Failure as error:
        message = str(error)
    except psycopg.Error as error:
        message = f"the connection was lost: {error}"
    print(f"syncpool: {one_line(_without_conninfo(message, arguments))}", file=sys.stderr)
    return FAILED


def _without_conninfo(message: str, arguments: list[str]) -> str:
    """Return `message` with each argument that may hold a password hidden.

    A conninfo in the wrong place is quoted back as an unknown command, a bad number or a missing file.
    """
    for argument in arguments:
        value = re.sub(r"^(--[\w-]+=|-f)", "", argument)
        if _may_hold_password(value):
            for form in (repr(value)[1:-1], value, str(Path(value))):
                message = message.replace(form, "<conninfo>")
    return message


def _may_hold_password(text: str) -> bool:
    """Return whether `text` has a login, as in a URL, or a password's key in any spelling the pool knows."""
    try:
        check_value("application_name", text.encode(errors="replace").decode(), "text")  # takes any other
    except ValueError:
        return True
    return bool(re.search(":.*@", text, re.S))
