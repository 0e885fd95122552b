"""Each pool behind one interface, with the settings that serve it best."""

from __future__ import annotations

import itertools
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import psycopg
import psycopg_pool
from dbutils.pooled_db import PooledDB
from psycopg import generators
from sqlalchemy import event
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.pool import QueuePool

import syncpool

SQL = "select %s::int"
READ = "select balance from accounts where id = %s"
WRITE = "update accounts set balance = balance + 1 where id = %s"
ACCOUNTS = 10_000
# The cheapest reset that leaves nothing behind: unlike DISCARD ALL, it keeps prepared statements.
RESET = (
    b"close all; set session authorization default; reset all; unlisten *; "
    b"select pg_advisory_unlock_all(); discard temp; discard sequences"
)
Kind = Literal["default", "bare", "safe", "floor"]


@dataclass
class Contender:
    name: str
    kind: Kind
    #: Borrow and return.
    empty: Callable[[], object]
    #: Borrow, run SQL in a transaction, commit and return.
    transaction: Callable[..., object]
    #: Get the rows of SQL in the pool's quickest way, where that isn't a transaction.
    query: Callable[[], object] | None = None

    def mixed(self) -> None:
        """One transaction in five updates a row, and the others read one."""
        key = random.randrange(ACCOUNTS)
        self.transaction(READ if key % 5 else f"{WRITE} returning balance", key)


def _reset(conn: psycopg.Connection[Any]) -> None:
    """One message, with no cursor and no switch to autocommit."""
    conn.pgconn.send_query(RESET)
    conn.wait(generators.execute(conn.pgconn))


def _with_blocks(name: str, kind: Kind, pool: Any) -> Contender:
    def empty() -> None:
        with pool.connection():
            pass

    def transaction(sql: Any = SQL, key: int = 1) -> None:
        with pool.connection() as conn:
            conn.execute(sql, [key]).fetchone()

    return Contender(name, kind, empty, transaction)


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

    return Contender(name, "safe" if safe else "bare", empty, transaction)


def _syncpool(stack: ExitStack, conninfo: str, size: int, cls: Any = syncpool.ConnectionPool) -> Contender:
    pool = stack.enter_context(cls(conninfo, min_size=size, open=True))
    contender = _with_blocks("syncpool" if cls is syncpool.ConnectionPool else cls.__name__, "default", pool)
    contender.query = lambda: pool.query(SQL, [1])
    return contender


def _psycopg_pool(stack: ExitStack, conninfo: str, size: int, safe: bool) -> Contender:
    check = psycopg_pool.ConnectionPool.check_connection if safe else None
    pool = psycopg_pool.ConnectionPool(
        conninfo, min_size=size, open=False, check=check, reset=_reset if safe else None
    )
    stack.enter_context(pool).wait()
    return _with_blocks("psycopg_pool", "safe" if safe else "bare", pool)


def _sqlalchemy(stack: ExitStack, conninfo: str, size: int, safe: bool) -> Contender:
    """The pool alone, with no Engine or Connection above it."""
    make_dialect: Any = PGDialect_psycopg
    creator: Any = lambda: psycopg.connect(conninfo)  # noqa: E731
    pool = QueuePool(
        creator, pool_size=size, max_overflow=0, pre_ping=safe, dialect=make_dialect(dbapi=psycopg)
    )
    stack.callback(pool.dispose)
    if safe:
        event.listen(pool, "reset", lambda conn, record, state: _reset(conn))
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
    return _dbapi("DBUtils", safe, pool.connection, (lambda conn: _reset(conn._con._con)) if safe else None)


def held(stack: ExitStack, conninfo: str, size: int) -> Contender:
    """No pool: each of up to `size` threads keeps a connection."""
    conns = itertools.cycle([stack.enter_context(psycopg.connect(conninfo)) for _ in range(size)])
    mine = threading.local()

    def transaction(sql: Any = SQL, key: int = 1) -> None:
        if not hasattr(mine, "conn"):
            mine.conn = next(conns)
        mine.conn.execute(sql, [key]).fetchone()
        mine.conn.commit()

    return Contender("A held connection", "floor", lambda: None, transaction)


@contextmanager
def contenders(conninfo: str, size: int) -> Iterator[list[Contender]]:
    with ExitStack() as stack:
        peers = (_psycopg_pool, _sqlalchemy, _dbutils)
        yield [
            _syncpool(stack, conninfo, size),
            _syncpool(stack, conninfo, size, syncpool.FailoverPool),
            *(peer(stack, conninfo, size, safe) for safe in (False, True) for peer in peers),
        ]
