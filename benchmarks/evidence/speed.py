"""The tables of throughput, and the comparisons that they make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import median

from ..results import LOOPBACK, NETWORK
from .text import Data, ranged, rate, ratios, table, unbroken

LINKS = (NETWORK, LOOPBACK)
WORKS = {
    "flask": "Flask view, one transaction",
    "django": "Django view, autocommit",
    "django-atomic": "Django view, ``ATOMIC_REQUESTS``",
    "flask-five": "Flask view, five queries",
    "django-five": "Django, five queries, autocommit",
    "django-atomic-five": "Django, five queries, atomic",
    "flask-production": "Flask view, checklist and tenant",
    "django-production": "Django view, checklist and tenant",
    "orm": "SQLAlchemy ORM, one transaction",
    "settings": "Transaction with ``settings``",
    "transaction": "Transaction, 4 threads",
    "queue": "32 threads on 4 connections",
    "free-threaded": "32 threads, free-threaded",
}


@dataclass(frozen=True)
class Comparison:
    part: str
    #: How the names of the peers end. The fastest of them is the one compared.
    kind: str
    beside: str

    def ratios(self, data: Data, link: str) -> list[float]:
        rates = data[self.part][link]
        fastest = max((values for name, values in rates.items() if name.endswith(self.kind)), key=median)
        return ratios(rates["syncpool"], fastest)


_FIVE = ("flask-five", "django-five", "django-atomic-five")
_VIEWS = ("flask", "django", "django-atomic", *_FIVE)
_PRODUCTION = ("flask-production", "django-production")
_THREADS = ("transaction", "queue", "free-threaded")
HEADLINE = (
    *(Comparison(part, "bare", "bare psycopg_pool") for part in _VIEWS),
    *(Comparison(part, "by hand", "psycopg_pool, set by hand") for part in _PRODUCTION),
    Comparison("orm", "pre-ping", "``QueuePool`` with pre-ping"),
    Comparison("settings", "bare", "bare psycopg_pool"),
    *(Comparison(part, "safe", "the fastest safe peer") for part in _THREADS),
)
_OTHER_PEERS = (
    *(Comparison(part, "safe", "safe psycopg_pool") for part in _VIEWS),
    Comparison("orm", "bare", "bare ``QueuePool``"),
    *(Comparison(part, "bare", "the fastest bare peer") for part in _THREADS),
)


def _compared(data: Data, comparisons: Sequence[Comparison]) -> str:
    def cell(values: list[float]) -> str:
        text = unbroken(ranged(values))
        return f"**{text}**" if round(median(values), 2) < 1 else text

    rows = [
        [WORKS[each.part], each.beside, *(cell(each.ratios(data, link)) for link in LINKS)]
        for each in comparisons
        if each.part in data
    ]
    return table(["Work", "Beside", *LINKS], rows)


def headline(data: Data) -> str:
    return _compared(data, HEADLINE)


def other_peers(data: Data) -> str:
    return _compared(data, _OTHER_PEERS)


def applications(data: Data) -> str:
    rows = [
        ["" if number else WORKS[part], pool, *(rate(data[part][link][pool]) for link in LINKS)]
        for part in (*_VIEWS, *_PRODUCTION, "orm", "settings")
        if part in data
        for number, pool in enumerate(data[part][NETWORK])
    ]
    return table(["Work", "Pool", *LINKS], rows)


def latency(data: Data) -> str:
    rows = []
    for part in (part for part in _FIVE if part in data):
        pools = data[part]["latency"]["pools"]
        titles = [WORKS[part], f"at {median(data[part]['latency']['offered']):,.0f} a second"]
        for title, pool in zip_longest(titles, pools, fillvalue=""):
            times = (f"{median(pools[pool][name]):,.1f}" for name in ("p50", "p95"))
            ratio = ranged(ratios(pools[pool]["p95"], pools["psycopg_pool, bare"]["p95"]))
            rows.append([title, pool, *times, "" if pool.endswith("bare") else unbroken(ratio)])
    return table(["Work", "Pool", "p50, ms", "p95, ms", "p95 ÷ the bare peer's"], rows)


def transactions(data: Data) -> str:
    titles = {
        "one-thread": "1 thread",
        "transaction": "4 threads",
        "queue": "32 threads",
        "free-threaded": "32, free-threaded",
        "mixed": "4 threads, mixed",
    }
    parts = [part for part in titles if part in data]
    tables = []
    for link in LINKS if parts else ():
        columns = [data[part][link] for part in parts]
        rows = [
            [pool, *(rate(each[pool]) if pool in each else "" for each in columns)] for pool in columns[0]
        ]
        tables.append(table([link, *(titles[part] for part in parts)], rows))
    return "\n\n".join(tables)
