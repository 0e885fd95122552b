"""Each pool behind one interface, with the settings that serve it best."""

from __future__ import annotations

import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import psycopg
import psycopg_pool
from dbutils.pooled_db import PooledDB
from psycopg import generators
from sqlalchemy import event
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.pool import QueuePool

import syncpool

from .bench import ITEMS
from .resets import reset

SQL = "select %s::int"
READ = "select stock from items where id = %s"
WRITE = "update items set stock = stock + 1 where id = %s returning stock"


@dataclass
class Contender:
    name: str
    #: Borrow and return.
    empty: Callable[[], object]
    #: Borrow, run SQL in a transaction, commit and return.
    transaction: Callable[..., object]
    #: Get the rows of SQL in the pool's quickest way, where that isn't a transaction.
    query: Callable[[], object] | None = None

    def mixed(self) -> None:
        """One transaction in five updates a row, and the others read one."""
        key = random.randrange(ITEMS)
        self.transaction(READ if key % 5 else WRITE, key)


def _named(peer: str, safe: bool) -> str:
    return f"{peer}, {'safe' if safe else 'bare'}"


def _with_blocks(name: str, pool: Any) -> Contender:
    def empty() -> None:
        with pool.connection():
            pass

    def transaction(sql: Any = SQL, key: int = 1) -> None:
        with pool.connection() as conn:
            conn.execute(sql, [key]).fetchone()

    return Contender(name, empty, transaction)


def _dbapi(
    name: str, safe: bool, borrow: Callable[[], Any], clean: Callable[[Any], None] | None
) -> Contender:
    def empty() -> None:
        conn = borrow()
        if clean:
            clean(conn)
        conn.close()

    def transaction(sql: Any = SQL, key: int = 1) -> None:
        conn = borrow()
        cursor = conn.cursor()
        cursor.execute(sql, [key])
        cursor.fetchone()
        conn.commit()
        if clean:
            clean(conn)
        conn.close()

    return Contender(_named(name, safe), empty, transaction)


def new_syncpool(stack: ExitStack, conninfo: str, size: int, cls: Any = syncpool.ConnectionPool) -> Any:
    return stack.enter_context(cls(conninfo, min_size=size, max_size=size, open=True))


def new_psycopg_pool(stack: ExitStack, conninfo: str, size: int, safe: bool = False) -> Any:
    """It resets on its worker threads, so it gets one for each connection."""
    hooks: dict[str, Any] = (
        {"check": psycopg_pool.ConnectionPool.check_connection, "reset": reset} if safe else {}
    )
    pool = psycopg_pool.ConnectionPool(conninfo, min_size=size, num_workers=size, open=False, **hooks)
    stack.enter_context(pool).wait()
    return pool


def _syncpool(stack: ExitStack, conninfo: str, size: int) -> Contender:
    pool = new_syncpool(stack, conninfo, size)
    contender = _with_blocks("syncpool", pool)
    contender.query = lambda: pool.query(SQL, [1])
    return contender


def _psycopg_pool(stack: ExitStack, conninfo: str, size: int, safe: bool) -> Contender:
    return _with_blocks(_named("psycopg_pool", safe), new_psycopg_pool(stack, conninfo, size, safe))


def _sqlalchemy(stack: ExitStack, conninfo: str, size: int, safe: bool) -> Contender:
    """The pool alone, with no Engine or Connection above it."""
    make_dialect: Any = PGDialect_psycopg
    creator: Any = lambda: psycopg.connect(conninfo)  # noqa: E731
    pool = QueuePool(
        creator, pool_size=size, max_overflow=0, pre_ping=safe, dialect=make_dialect(dbapi=psycopg)
    )
    stack.callback(pool.dispose)
    if safe:
        event.listen(pool, "reset", lambda conn, record, state: reset(conn))
    return _dbapi("SQLAlchemy", safe, pool.connect, None)


def _dbutils(stack: ExitStack, conninfo: str, size: int, safe: bool) -> Contender:
    """Its check calls `ping()`, which psycopg lacks, and it has no reset hook. So both are supplied."""

    class Pingable(psycopg.Connection[Any]):
        def ping(self, reconnect: bool = False) -> None:
            self.pgconn.send_query(b"")
            self.wait(generators.execute(self.pgconn))

    def connect() -> psycopg.Connection[Any]:
        return Pingable.connect(conninfo)

    vars(connect).update(dbapi=psycopg, threadsafety=psycopg.threadsafety)
    pool = PooledDB(connect, mincached=size, maxconnections=size, blocking=True, ping=int(safe))
    stack.callback(pool.close)
    return _dbapi("DBUtils", safe, pool.connection, (lambda conn: reset(conn._con._con)) if safe else None)


def contenders(stack: ExitStack, conninfo: str, size: int) -> list[Contender]:
    peers = (_psycopg_pool, _sqlalchemy, _dbutils)
    return [
        _syncpool(stack, conninfo, size),
        _with_blocks("FailoverPool", new_syncpool(stack, conninfo, size, syncpool.FailoverPool)),
        *(peer(stack, conninfo, size, safe) for safe in (False, True) for peer in peers),
    ]
