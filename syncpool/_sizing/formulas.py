"""The two formulas for a pool's size: what the load needs, and what the server can use."""

from __future__ import annotations

import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from numbers import Real

from .._config.options import count

#: With one connection, a single slow query holds up every other caller.
SMALLEST_SIZE = 2
LARGEST_INPUT = 10**9


@dataclass(frozen=True)
class Demand:
    """Little's law, step by step."""

    busy: float
    with_headroom: float
    fleet: int
    share: int
    size: int


def recommended_pool_size(
    *, queries_per_second: float, avg_query_ms: float, instances: int = 1, headroom: float = 2
) -> int:
    """Return the ``max_size`` for each of several pools that share a load, by Little's law. It is at least 2.

    Rate times time is the number of connections that are in use on average.

    :param queries_per_second: The rate of loans, over all the pools.
    :param avg_query_ms: How long a caller holds a connection, in milliseconds.
    :param instances: How many pools there are: one in each process.
    :param headroom: What to multiply the average by, to allow for bursts.
    """
    return demand(queries_per_second, avg_query_ms, instances, headroom).size


def demand(queries_per_second: float, avg_query_ms: float, instances: int, headroom: float) -> Demand:
    busy = _exact("queries_per_second", queries_per_second) * _exact("avg_query_ms", avg_query_ms) / 1000
    # Rounded to 12 digits, since the caller's own arithmetic, such as 0.1 + 0.2, is off in the last few.
    wanted = float(f"{float(busy * _exact('headroom', headroom, least=1)):.12g}")
    fleet = math.ceil(wanted)
    share = -(-fleet // count("instances", instances, least=1))
    return Demand(float(busy), wanted, fleet, share, max(share, SMALLEST_SIZE))


def server_pool_size(cores: int, spindles: int = 1) -> int:
    """Return how many active connections a server can use, from the whole fleet. An SSD is one spindle."""
    return count("cores", cores, least=1) * 2 + count("spindles", spindles)


def _exact(name: str, value: object, least: int = 0) -> Fraction:
    if isinstance(value, bool) or not isinstance(value, (Real, Decimal)):
        raise TypeError(f"{name} must be a number, not {value!r:.40}")
    if value != value or value < least or not value <= LARGEST_INPUT:
        raise ValueError(f"{name} must be from {least} to {LARGEST_INPUT:,}, not {value}")
    return Fraction(float(value))
