"""How long writes take to reach a new primary. All the pools go through each failover together."""

from __future__ import annotations

import atexit
import logging
import math
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psycopg

from tests.testbed import Pair
from tests.testbed.names import Names
from tests.testbed.namespace import Namespace, isolated

from .kit import Verdict, between, ends, now, start
from .pools import CONTENDERS, ERRORS, Pool

GIVE_UP = 12
WRITE = "insert into t values (1) returning current_setting('port')::int"


@contextmanager
def new_pair(synchronous: bool = False) -> Iterator[Pair]:
    with Pair(synchronous=synchronous) as pair:
        pair.primary.sql("create table t (id bigint)")
        pair.catch_up()
        yield pair


def everyone(conninfo: str) -> list[Pool]:
    return [make(conninfo, failover=True).warm() for make in CONTENDERS]


class Writer:
    """Writes until five in a row have reached the new primary. `arrival` gives the time of the first."""

    def __init__(self, pool: Pool, new_port: int) -> None:
        self.longest_checkout = 0.0
        self.arrival = start(self._write, pool, new_port)

    def _write(self, pool: Pool, new_port: int) -> float:
        streak: list[float] = []
        while len(streak) < 5:
            time.sleep(0.05)
            asked, lent, port = now(), None, None
            with suppress(*ERRORS):
                with pool.borrow() as loan:
                    lent = now()
                    answer = loan.sql(WRITE)
                port = answer
            self.longest_checkout = max(self.longest_checkout, (lent or now()) - asked)
            streak = [*streak, now()] if port == new_port else []
        return streak[0]


def _race(pools: list[Pool], new_port: int, fault: Callable[[], object], limit: float) -> list[Verdict]:
    """Times run from the end of `fault`, when the new primary can be found."""
    writers = [Writer(pool, new_port) for pool in pools]
    time.sleep(random.uniform(0.5, 2.5))  # so that the fault falls anywhere between two checks
    fault()
    found = now()
    verdicts = []
    for pool, writer in zip(pools, writers, strict=True):
        arrived = ends(writer.arrival, found + GIVE_UP - now())
        seconds = max(0.0, writer.arrival.result() - found) if arrived else math.inf
        late = writer.longest_checkout > pool.timeout + 0.5
        verdicts.append(Verdict(seconds < limit and not late, seconds, "checkout overran" if late else ""))
    return verdicts


def name_moves(phase: float) -> list[Verdict]:
    with new_pair() as pair, Names() as names:

        def fault() -> None:
            pair.promote()
            time.sleep(between(0, 2, phase))
            names.point(pair.primary)

        return _race(everyone(names.conninfo(pair.primary)), pair.standby.port, fault, 3)


def name_moves_late(phase: float) -> list[Verdict]:
    with new_pair() as pair, Names() as names:

        def fault() -> None:
            pair.primary.stop()
            pair.promote()
            pair.restore_standby(copy=False)
            time.sleep(between(1, 6, phase))
            names.point(pair.primary)

        return _race(everyone(names.conninfo(pair.primary)), pair.standby.port, fault, 3)


def _host_list(harm: Callable[[Pair], object], phase: float, limit: float) -> list[Verdict]:
    with new_pair() as pair:

        def fault() -> None:
            harm(pair)
            time.sleep(between(0.5, 6, phase))
            pair.promote()

        return _race(everyone(pair.conninfo()), pair.standby.port, fault, limit)


def read_only(phase: float) -> list[Verdict]:
    return _host_list(lambda pair: pair.primary.alter(default_transaction_read_only="on"), phase, 1)


def killed(phase: float) -> list[Verdict]:
    return _host_list(lambda pair: pair.primary.stop("immediate"), phase, 2)


def packets_dropped(phase: float) -> list[Verdict]:
    with new_pair() as pair:
        return isolated(_drop_packets, pair.servers, pair.standby.port, phase)


def _drop_packets(namespace: Namespace, new_port: int, phase: float) -> list[Verdict]:
    logging.disable()
    old, new = namespace.addresses

    def fault() -> None:
        namespace.drop_packets(old)
        time.sleep(between(0, 4, phase))
        with psycopg.connect(namespace.conninfo(new), autocommit=True) as conn:
            conn.execute("select pg_promote()")
        namespace.point("primary.test", new)

    namespace.point("primary.test", old)
    pools = everyone(namespace.conninfo("primary.test"))
    loans = [start(pool.sql, "select pg_sleep(100)") for pool in pools]
    verdicts = _race(pools, new_port, fault, 2.5)
    deadline = now() + GIVE_UP
    for loan, verdict in zip(loans, verdicts, strict=True):
        if verdict.held and not (ends(loan, deadline - now()) and loan.exception()):
            verdict.held, verdict.note = False, "loan hung"
    atexit.register(os._exit, 0)  # some pools would wait for their hung threads
    return verdicts
