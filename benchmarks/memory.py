"""Memory over a million loans."""

from __future__ import annotations

import gc
import sys

import psutil
from rich.table import Table

import syncpool
from testbed import Server

from .contenders import SQL


def over_many_loans(server: Server, loans: int) -> Table:
    table = Table("Loans", "Python blocks", "Resident MiB", title="Memory; one loan in ten runs SQL")
    readings = []
    with syncpool.ConnectionPool(server.conninfo()) as pool:
        for number in range(1, loans + 1):
            if number % 20 == 0:
                pool.query(SQL, [number])
            else:
                with pool.connection() as conn:
                    if number % 10 == 0:
                        conn.execute(SQL, [number]).fetchone()
            if number % (loans // 4) == 0:
                gc.collect()
                readings.append(
                    (number, sys.getallocatedblocks(), psutil.Process().memory_info().rss / 2**20)
                )
    for number, blocks, resident in readings:
        table.add_row(f"{number:,}", f"{blocks:,}", f"{resident:.1f}")
    return table
