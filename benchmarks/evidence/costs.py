"""The tables of what single things cost."""

from __future__ import annotations

from ..results import LOOPBACK
from .speed import WORKS
from .text import Data, ranged, rate, ratios, table


def trips(data: Data) -> str:
    if "trips" not in data:
        return ""
    columns = data["trips"]["transaction"], data["trips"]["settings"]
    rows = [
        [pool, *(f"{each[pool]:g}" if pool in each else "" for each in columns)]
        for pool in columns[0] | columns[1]
    ]
    return table(["Round trips", "One query", "With a setting"], rows)


def cpu(data: Data) -> str:
    rows = [[pool, *map(str, micros)] for pool, micros in data.get("cpu", {}).items()]
    return table(["µs a transaction", "Client", "Client's kernel", "Server and others", "Idle"], rows)


def instructions(data: Data) -> str:
    rows = []
    for work, counts in data.get("instructions", {}).items():
        (_, ours), (peer, theirs) = counts.items()
        thousands = (f"{count / 1000:,.0f}" for count in (ours, theirs))
        rows.append([WORKS[work], peer, *thousands, f"{ours / theirs:.2f}"])
    return table(["Thousands of instructions", "Peer", "syncpool's", "The peer's", "Ratio"], rows)


def empty(data: Data) -> str:
    rows = []
    for part, base in (("empty", "syncpool"), ("replica", "connection()")):
        rates = data.get(part, {}).get(LOOPBACK, {})
        for name, values in rates.items():
            title = name if part == "empty" else f"Router.{name}"
            ratio = "" if name == base else ranged(ratios(rates[base], values))
            if name != "connection()":
                rows.append([title, ranged([1e6 / each for each in values], 1), ratio])
    return table(["Empty loan", "µs", "Time ÷ syncpool's"], rows)


def exporters(data: Data) -> str:
    def cell(micros: float, percent: list[float]) -> str:
        low, median, high = percent
        return f"{micros:.0f} µs, {median:.1f}% ({low:.1f} to {high:.1f})"

    rows = [
        [name, cell(**costs["request"]), cell(**costs["transaction"])]
        for name, costs in data.get("exporters", {}).items()
    ]
    return table(["Added by", "To a Flask request", "To a transaction alone"], rows)


def scale(data: Data) -> str:
    titles = {
        "alone": "µs a loan, one thread",
        "queueing": "µs a loan, queueing",
        "peer": "The same in psycopg_pool",
        "connection": "Python's KiB a connection",
        "waiter": "Python's KiB a waiter",
    }
    rows = []
    for key, title in titles.items() if "scale" in data else ():
        small, large = data["scale"][f"{key}, small"], data["scale"][f"{key}, large"]
        rows.append([title, ranged(small, 1), ranged(large, 1), ranged(ratios(large, small))])
    return table(
        ["Cost", "10 connections, 32 threads", "100 connections, 320 threads", "Larger ÷ smaller"], rows
    )


def tenants(data: Data) -> str:
    rows = [
        [name, ranged(row["loan_us"], 1), str(row["threads"]), f"{row['idle_cpu_ms']:.1f}"]
        for name, row in data.get("tenants", {}).items()
    ]
    return table(["Pools", "µs a loan", "Threads when empty", "Idle CPU, ms a second"], rows)


def memory(data: Data) -> str:
    rows = [
        [f"{int(loans):,}", f"{reading['blocks']:,}", f"{reading['mib']:.1f}"]
        for loans, reading in data.get("memory", {}).items()
    ]
    return table(["After this many loans", "Python's memory blocks", "Resident MiB"], rows)


def script(data: Data) -> str:
    times = data.get("script", {})
    rows = [
        [name, ranged(values, 0), "" if name == "psycopg" else ranged(ratios(values, times["psycopg"]))]
        for name, values in times.items()
    ]
    return table(["Script on", "Milliseconds", "Time ÷ psycopg's"], rows)


def knee(data: Data) -> str:
    rows = [
        [
            size,
            *(rate(tool["rate"]) for tool in tools.values()),
            *(ranged(tool["p99"], 1) for tool in tools.values()),
        ]
        for size, tools in data.get("knee", {}).items()
    ]
    return table(
        ["Connections", "knee, a second", "pgbench, a second", "knee, p99 in ms", "pgbench, p99 in ms"], rows
    )


def link(data: Data) -> str:
    rows = []
    if delays := [
        figures["added_ms"] for part, figures in data.items() if part != "link" and "added_ms" in figures
    ]:
        rows.append(
            ["Least and most ms added, measured before each part", f"{min(delays):.2f} to {max(delays):.2f}"]
        )
    if "link" in data:
        rows += [
            ["ms added to a round trip", ranged(data["link"]["added_ms"])],
            ["µs of processor time for a round trip", ranged(data["link"]["cpu_micros"], 0)],
            [
                "% of the cores, under syncpool's transactions on 4 threads",
                ranged(data["link"]["cpu_percent"], 0),
            ],
        ]
    return table(["The relay", "Measured"], rows)
