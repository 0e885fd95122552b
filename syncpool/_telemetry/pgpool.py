"""Reports what a pool would make of a Pgpool-II in the path, without making a pool."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from psycopg.pq.abc import PGconn, PGresult

from .._connect import path, pgpool


@dataclass(frozen=True)
class PgpoolReport:
    #: Why a pool would refuse it. None if a pool would accept it.
    hazard: str | None
    #: False if another pooler stands between the client and Pgpool.
    is_first_hop: bool
    #: It commits between a pipeline's statements, so ``pooler="transaction"`` can't work.
    splits_pipelines: bool
    #: What to do about a hazard.
    remedy: str = pgpool.CURE


def inspect_pgpool(
    pgconn: PGconn, execute: Callable[[bytes], PGresult], refused: type[Exception], *, is_pooled: bool
) -> PgpoolReport | None:
    """Return a report on the Pgpool-II that `pgconn` goes through, or None if there is none.

    `execute` runs a statement, and raises `refused` if the server answers with an error. `is_pooled` says
    that the process id in the greeting is not that of the backend which answers.
    """
    client = execute(f"select {path.CLIENT}".encode())
    if path.is_direct(pgconn, [(client.get_value(0, n) or b"").decode() for n in range(client.nfields)]):
        return None
    try:
        nodes = execute(pgpool.QUESTION)
    except refused:
        return None
    found = pgpool.describe(nodes, execute)
    is_first_hop = not is_pooled or pgpool.has_backend(pgconn.backend_pid, execute)
    return PgpoolReport(found.hazard(pgconn, is_first_hop=is_first_hop), is_first_hop, found.splits_pipelines)
