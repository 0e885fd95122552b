"""How long writes take to reach a new primary. All the pools go through each failover together."""

from __future__ import annotations

import logging
import math
import random
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import psycopg
import psycopg_pool
import sqlalchemy
from psycopg.conninfo import make_conninfo
from rich.table import Table

import syncpool
from testbed import Pair
from testbed.names import Names
from testbed.namespace import Namespace, isolated

from .timing import Sample

POOLS = ("syncpool", "psycopg_pool", "SQLAlchemy")
SIZE = 4
GIVE_UP = 12
WRITE = "insert into t values (1) returning current_setting('port')::int"


def _writers(stack: ExitStack, conninfo: str) -> list[Callable[[], object]]:
    """The peers get their check, and the libpq options that help most. Each gives the server's port."""
    tuned = make_conninfo(
        conninfo, target_session_attrs="read-write", connect_timeout=2, tcp_user_timeout=2000
    )
    ours = stack.enter_context(syncpool.FailoverPool(conninfo, min_size=SIZE))
    check = psycopg_pool.ConnectionPool.check_connection
    theirs = stack.enter_context(psycopg_pool.ConnectionPool(tuned, min_size=SIZE, check=check, open=False))
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(tuned), pool_size=SIZE, pool_pre_ping=True
    )
    stack.callback(engine.dispose)

    def by_psycopg_pool() -> object:
        with theirs.connection(timeout=5) as conn:
            return conn.execute(WRITE).fetchall()[0][0]

    def by_sqlalchemy() -> object:
        with engine.begin() as conn:
            return conn.exec_driver_sql(WRITE).scalar()

    return [lambda: ours.query(WRITE)[0][0], by_psycopg_pool, by_sqlalchemy]


def _race(conninfo: str, new_port: int, fault: Callable[[], object]) -> list[float]:
    """Seconds from the end of `fault`, when the new primary can be found, to each first write there."""
    arrivals = [math.inf] * len(POOLS)
    over = threading.Event()

    def keep_writing(index: int, write: Callable[[], object]) -> None:
        while not over.wait(0.02):
            with suppress(psycopg.Error, sqlalchemy.exc.DBAPIError):
                if write() == new_port:
                    arrivals[index] = time.perf_counter()
                    return

    with ExitStack() as stack:
        threads = [
            threading.Thread(target=keep_writing, args=pair) for pair in enumerate(_writers(stack, conninfo))
        ]
        for thread in threads:
            thread.start()
            stack.callback(thread.join)
        stack.callback(over.set)
        time.sleep(random.uniform(0.5, 2.5))  # so that the fault falls anywhere between two checks
        fault()
        found = time.perf_counter()
        for thread in threads:
            thread.join(max(0.0, found + GIVE_UP - time.perf_counter()))
        return [max(0.0, arrival - found) for arrival in arrivals]


def _promote_later(pair: Pair) -> None:
    time.sleep(random.uniform(1, 3))  # so that no backoff is always caught at its worst
    pair.promote()


def name_moves(pair: Pair) -> list[float]:
    with Names() as names:

        def fault() -> None:
            pair.promote()
            names.point(pair.primary)

        return _race(names.conninfo(pair.primary), pair.standby.port, fault)


def name_moves_late(pair: Pair) -> list[float]:
    with Names() as names:

        def fault() -> None:
            pair.primary.stop()
            pair.promote()
            pair.restore_standby(copy=False)
            time.sleep(random.uniform(1, 3))
            names.point(pair.primary)

        return _race(names.conninfo(pair.primary), pair.standby.port, fault)


def made_read_only(pair: Pair) -> list[float]:
    def fault() -> None:
        pair.primary.alter(default_transaction_read_only="on")
        _promote_later(pair)

    return _race(pair.conninfo(), pair.standby.port, fault)


def killed(pair: Pair) -> list[float]:
    def fault() -> None:
        pair.primary.stop("immediate")
        _promote_later(pair)

    return _race(pair.conninfo(), pair.standby.port, fault)


def packets_dropped(pair: Pair) -> list[float]:
    return isolated(_drop_packets, pair.servers, pair.standby.port)


def _drop_packets(namespace: Namespace, new_port: int) -> list[float]:
    logging.disable(logging.WARNING)
    old, new = namespace.addresses

    def fault() -> None:
        namespace.drop_packets(old)
        with psycopg.connect(namespace.conninfo(new), autocommit=True) as conn:
            conn.execute("select pg_promote()")
        namespace.point("primary.test", new)

    namespace.point("primary.test", old)
    return _race(namespace.conninfo("primary.test"), new_port, fault)


DRILLS = (
    (name_moves, "The name moves, and the old primary stays up"),
    (name_moves_late, "The old primary returns as a standby, and the name moves late"),
    (made_read_only, "A host list, and the old primary is made read-only"),
    (killed, "A host list, and the primary is killed"),
    (packets_dropped, "The primary's packets are dropped, and the name moves"),
)


def recovery(rounds: int) -> Table:
    table = Table("Fault", *POOLS, title=f"Seconds until writes reach the new primary (inf: over {GIVE_UP})")
    for drill, fault in DRILLS:
        times = []
        for _ in range(rounds):
            with Pair() as pair:
                pair.primary.sql("create table t (id int)")
                pair.catch_up()
                times.append(drill(pair))
        table.add_row(fault, *(Sample(list(column)).show(2) for column in zip(*times, strict=True)))
    return table
