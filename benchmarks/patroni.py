"""Run the ledger through the failovers of a real Patroni cluster, on syncpool and on a tuned psycopg_pool."""

from __future__ import annotations

import argparse
import logging
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import psycopg

from tests.testbed.haproxy import haproxy
from tests.testbed.patroni import PATIENCE, Member, Patroni

from . import results as records
from .drills.kit import ends, now, start, until
from .drills.ledger import WRITERS, Ledger
from .drills.pools import CONTENDERS
from .evidence import faults

FAULTS = ("switchover", "killed", "frozen")
SYNCPOOL, PEER = (each for each in CONTENDERS if each.name in ("syncpool", "psycopg_pool, best"))
#: Seconds that a pool gets to write, from the new leader's first commit until the old leader returns.
GIVE_UP = 15


@dataclass
class Result:
    #: Seconds from the promotion to the first write that the new leader acknowledged. Infinite if none came.
    resumed_after: float
    #: The same for a connection straight to the new leader, whose commits wait for a synchronous standby.
    direct_after: float
    #: Whether it was writing again in the end, once the old leader was back as a standby.
    recovered: bool
    #: What the audit of the rows found wrong.
    faults: list[str]
    ledger: Ledger


@dataclass
class Site:
    cluster: Patroni
    #: A conninfo for each way to reach the leader.
    routes: dict[str, str]


@contextmanager
def new_site() -> Iterator[Site]:
    with (
        Patroni() as cluster,
        haproxy(cluster, shutdown_sessions=True) as closing,
        haproxy(cluster, shutdown_sessions=False) as plain,
    ):
        cluster.leader().sql("create table t (id bigint, port int default current_setting('port')::int)")
        routes = {"host list": cluster.conninfo(), "HAProxy, shutdown-sessions": closing, "HAProxy": plain}
        yield Site(cluster, routes)


def run(site: Site, fault: str, patience: float = GIVE_UP) -> dict[tuple[str, str], Result]:
    """Put both pools, on every route, through one fault together. Results are by route and by contender.

    The old leader returns once syncpool has resumed, or `patience` is over, and the peer has had its chance.
    """
    cluster = site.cluster
    cluster.wait_until_whole()
    old, new = cluster.leader(), cluster.successor()
    with ExitStack() as stack:
        ledgers = {}
        for route, conninfo in site.routes.items():
            for contender in (SYNCPOOL, PEER):
                # With a connection for each writer and no more, a frozen leader leaves all of them on loan.
                pool = contender(conninfo, failover=True, size=WRITERS)
                stack.callback(pool.close)
                ledgers[route, contender.name] = stack.enter_context(Ledger(pool))
        if not _all_write(list(ledgers.values()), PATIENCE):
            raise RuntimeError("a pool could not write before the fault")

        promotion = start(_promotion, new)
        with _harmed(cluster, old, fault):
            promoted_at, committed_at = promotion.result(PATIENCE)
            _all_write([each for (_, name), each in ledgers.items() if name == SYNCPOOL.name], patience)
            _all_write(list(ledgers.values()), committed_at + GIVE_UP - now())
            returned_at = now()
        cluster.wait_until_whole()

        marks = {key: len(ledger.acknowledged) for key, ledger in ledgers.items()}
        _all_write(list(ledgers.values()), patience)
        for ledger in ledgers.values():
            ledger.over.set()
        for ledger in ledgers.values():
            ends_by = now() + patience
            for writer in ledger.writers:
                ends(writer, ends_by - now())

        on_new = {number for (number,) in new.sql("select id from t where port = %s", [new.port])}
        results = {}
        for key, ledger in ledgers.items():
            times = [at for n, at in ledger.acknowledged.items() if n in on_new and at <= returned_at]
            seconds = max(0.0, min(times, default=math.inf) - promoted_at)
            recovered = len(ledger.acknowledged) > marks[key]
            results[key] = Result(seconds, committed_at - promoted_at, recovered, ledger.audit(new), ledger)
        return results


@contextmanager
def _harmed(cluster: Patroni, leader: Member, fault: str) -> Iterator[None]:
    steps: dict[str, tuple[Callable[[], None], Callable[[], None]]] = {
        "switchover": (cluster.switch_over, lambda: None),
        "killed": (leader.stop, leader.start),
        "frozen": (leader.freeze, leader.thaw),
    }
    harm, heal = steps[fault]
    harm()
    try:
        yield
    finally:
        heal()


def _promotion(standby: Member) -> tuple[float, float]:
    """Wait until the standby has left recovery, and has then committed a write. Return both times."""
    while True:
        try:
            with psycopg.connect(standby.conninfo(), autocommit=True) as conn:
                while conn.execute("select pg_is_in_recovery()").fetchall()[0][0]:
                    time.sleep(0.02)
                promoted_at = now()
                conn.execute("insert into t values (-1)")
                return promoted_at, now()
        except psycopg.OperationalError:  # Patroni may restart it
            time.sleep(0.02)


def _all_write(ledgers: list[Ledger], seconds: float) -> bool:
    """Wait until each ledger has had more writes acknowledged than can have been in flight."""
    marks = [(ledger, len(ledger.acknowledged) + 2 * WRITERS) for ledger in ledgers]
    return until(lambda: all(len(ledger.acknowledged) > mark for ledger, mark in marks), seconds)


def _summary(times: list[float]) -> str:
    def show(seconds: float) -> str:
        return f"{seconds:.1f} s" if math.isfinite(seconds) else "never"

    text = show(statistics.median(times))
    if show(min(times)) != show(max(times)):
        text += f" ({show(min(times))} to {show(max(times))})"
    return text


def _cell(results: list[Result]) -> str:
    text = _summary([result.resumed_after for result in results])
    return ", ".join([text, *{fault for result in results for fault in result.faults}])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.patroni", description=__doc__)
    parser.add_argument("--only", action="append", choices=FAULTS, help="may be repeated")
    parser.add_argument("--rounds", type=int, default=1, metavar="N", help="run each fault N times")
    parser.add_argument("--record", action="store_true", help="save the results for docs/evidence.rst")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {args.rounds}")
    logging.disable()
    figures: dict[str, dict[str, dict[str, str]]] = {}
    everything: list[Result] = []
    with new_site() as site:
        postgres = site.cluster.leader().sql("show server_version")[0][0]
        for fault in args.only or FAULTS:
            rounds = [run(site, fault) for _ in range(args.rounds)]
            everything += [result for results in rounds for result in results.values()]
            figures[fault] = {
                route: {
                    "Direct": _summary([each[route, SYNCPOOL.name].direct_after for each in rounds]),
                    **{
                        pool.name: _cell([each[route, pool.name] for each in rounds])
                        for pool in (SYNCPOOL, PEER)
                    },
                }
                for route in site.routes
            }
    if args.record:
        records.save("patroni", figures, postgres, keep=FAULTS)
    print(faults.patroni({"patroni": figures}))
    print(f"\n{sum(len(result.ledger.acknowledged) for result in everything)} writes were acknowledged.")
    return int(any(result.faults for result in everything))


if __name__ == "__main__":
    sys.exit(main())
