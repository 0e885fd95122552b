"""The five contenders behind one interface. What a peer gets beyond its defaults is here and in apps.py."""

from __future__ import annotations

import atexit
import os
import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import psycopg
import psycopg_pool
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import tuple_row

import syncpool

Connection = psycopg.Connection[Any]
ERRORS = (psycopg.Error, sqlalchemy.exc.SQLAlchemyError)
TIMEOUT = 5
LIFETIME = 60
CONNECT: dict[str, Any] = {
    "target_session_attrs": "read-write",
    "connect_timeout": 2,
    "tcp_user_timeout": 2000,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "keepalives_count": 2,
    "prepare_threshold": None,
}
#: Pools last as long as their process, since closing one that a fault has wedged may never end.
_kept: list[object] = []


@dataclass
class Needs:
    """What a drill asks of every contender alike."""

    conninfo: str
    size: int = 4
    #: Keep one connection, and grow to `size` on demand.
    elastic: bool = False
    max_idle: float | None = None
    failover: bool = False
    #: The limit on a checkout, in place of the contender's own.
    timeout: float | None = None
    #: The server is a pooler in transaction mode, where a session can't be reset.
    shared: bool = False
    #: The server is a proxy that gives each client its own session. syncpool has to be told of it.
    proxied: bool = False
    #: A statement for each new connection.
    configure: str | None = None
    #: A statement for the pool's reset hook.
    reset: str | None = None
    #: The wait that is wanted under overload. A peer at its best takes it as its checkout timeout.
    queue_target: float | None = None
    #: The most connections that reports may hold. A peer at its best moves that many to a second pool.
    report_limit: int | None = None
    #: The time that a request has. A peer at its best takes it as its checkout timeout.
    deadline: float | None = None


@dataclass
class Loan:
    #: Runs a statement in the contender's own way, and gives the first value.
    sql: Callable[[str], Any]
    driver: Connection
    #: What the contender itself hands to a borrower.
    handle: Any


class Unknown(Exception):
    """The peers' retry loop got an error from the commit."""


def _loan(conn: Connection) -> Loan:
    def sql(statement: str) -> Any:
        cursor = conn.cursor(row_factory=tuple_row).execute(statement)
        return cursor.fetchall()[0][0] if cursor.description else None

    return Loan(sql, conn, conn)


def _autocommit(conn: Connection, *statements: str | None) -> None:
    conn.autocommit = True
    for statement in filter(None, statements):
        conn.execute(statement)
    conn.autocommit = False


class Pool(ABC):
    def __init__(self, needs: Needs, best: bool) -> None:
        self.reports = self
        if best and needs.report_limit:
            self.reports = type(self)(replace(needs, size=needs.report_limit, report_limit=None), best)
            needs = replace(needs, size=needs.size - needs.report_limit)
        if best:
            needs = replace(needs, timeout=needs.queue_target or needs.deadline or needs.timeout)
        self.needs, self.best = needs, best
        self.timeout: float = needs.timeout or (TIMEOUT if best else 30)
        self.resets = bool(needs.reset) or (best and not needs.shared)
        _kept.append(self)
        self.open()

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def borrow(self) -> AbstractContextManager[Loan]:
        """Commits on success, and always returns the connection."""

    @abstractmethod
    def take(self) -> Loan:
        """A loan that no block looks after."""

    @abstractmethod
    def give(self, loan: Loan) -> None: ...

    @abstractmethod
    def lock(self) -> AbstractContextManager[Any]:
        """The private lock that a checkout takes."""

    def sql(self, statement: str) -> Any:
        with self.borrow() as loan:
            return loan.sql(statement)

    @contextmanager
    def borrow_with(self, name: str, value: str) -> Iterator[Loan]:
        """Borrow with a setting that ends with the loan."""
        with self.borrow() as loan:
            loan.sql(f"select set_config('{name}', '{value}', true)")
            yield loan

    @contextmanager
    def borrow_within(self, seconds: float) -> Iterator[Loan]:
        """Borrow under a deadline. A peer at its best gives each statement the time that is left."""
        expires_at = time.monotonic() + seconds
        with self.borrow() as loan:

            def sql(statement: str) -> Any:
                left = max(1, round(1000 * (expires_at - time.monotonic())))
                loan.sql(f"set local statement_timeout = {left}")
                return loan.sql(statement)

            yield replace(loan, sql=sql) if self.best else loan

    @contextmanager
    def borrow_cancelling(self, seconds: float, autocommit: bool) -> Iterator[Loan]:
        """Borrow with a limit on a statement. A peer cancels from a timer, or at its best lets the server."""
        with self.borrow() as loan:
            loan.driver.autocommit = autocommit
            timer = threading.Timer(seconds, loan.driver.cancel_safe)
            if self.best:
                loan.sql(f"set statement_timeout = {round(1000 * seconds)}")  # the reset hook undoes it
            else:
                timer.start()
            try:
                yield loan
            finally:
                timer.cancel()

    @contextmanager
    def job(self, key: int) -> Iterator[Callable[[], AbstractContextManager[Loan]]]:
        """Wait for an advisory lock, and hold it. Gives the way to borrow for each of the job's transactions.

        A peer keeps a connection for the lock. At its best, it does all the job's work on that one.
        """
        with self.borrow() as holder:

            @contextmanager
            def on_holder() -> Iterator[Loan]:
                yield _loan(holder.driver)
                holder.driver.commit()

            with on_holder() as loan:
                loan.sql(f"select pg_advisory_lock({key})")
            try:
                yield on_holder if self.best else self.borrow
            finally:
                holder.sql(f"select pg_advisory_unlock({key})")

    def report(self, statement: str) -> None:
        """Run a statement as a report, which `Needs.report_limit` applies to."""
        self.reports.sql(statement)

    def warm(self) -> Pool:
        """Have every slot lent at once, and see that each answers."""
        loans = [self.take() for _ in range(self.needs.size)]
        for number, loan in enumerate(loans):
            if loan.sql(f"select {number}") != number:
                raise RuntimeError("a wrong answer")
            loan.handle.commit()
            self.give(loan)
        return self

    def run(self, statement: str) -> None:
        """The peers have no `run()`. At their best they get the loop that a careful user would write."""
        deadline = time.monotonic() + (TIMEOUT if self.best else 0)
        while True:
            committing = False
            try:
                with self.borrow() as loan:
                    loan.sql(statement)
                    committing = True
                return
            except ERRORS as error:
                if committing:
                    raise Unknown from error
                if time.monotonic() >= deadline:
                    raise
            time.sleep(random.uniform(0, 0.2))

    def _configure(self, conn: Connection) -> None:
        _autocommit(conn, self.needs.configure)

    def _reset(self, conn: Connection) -> None:
        if self.best:
            conn.row_factory, conn.read_only, conn.isolation_level = tuple_row, None, None
            _autocommit(conn, "discard all", self.needs.configure)
        _autocommit(conn, self.needs.reset)


class _PsycopgStyle(Pool):
    pool: Any

    def _options(self) -> dict[str, Any]:
        needs = self.needs
        options: dict[str, Any] = {"min_size": 1 if needs.elastic else needs.size, "max_size": needs.size}
        if needs.max_idle:
            options["max_idle"] = needs.max_idle
        if needs.configure:
            options["configure"] = self._configure
        if needs.timeout:
            options["timeout"] = needs.timeout
        if self.resets:
            options["reset"] = self._reset
        return options

    def close(self) -> None:
        self.pool.close(timeout=1)

    @contextmanager
    def borrow(self) -> Iterator[Loan]:
        with self.pool.connection() as conn:
            yield _loan(conn)

    def take(self) -> Loan:
        return _loan(self.pool.getconn())

    def give(self, loan: Loan) -> None:
        self.pool.putconn(loan.handle)


class Syncpool(_PsycopgStyle):
    def open(self) -> None:
        cls = syncpool.FailoverPool if self.needs.failover else syncpool.ConnectionPool
        needs, options = self.needs, self._options()
        if needs.queue_target:
            options["queue_target"] = needs.queue_target
        if needs.report_limit:
            options["label_limits"] = {"GET /reports/*": needs.report_limit}
        if needs.shared or needs.proxied:
            options["pooler"] = "transaction" if needs.shared else "session"
        self.pool = cls(needs.conninfo, **options)
        self.timeout = self.pool.timeout

    @contextmanager
    def borrow_within(self, seconds: float) -> Iterator[Loan]:
        with syncpool.deadline(seconds), self.borrow() as loan:
            yield loan

    @contextmanager
    def borrow_cancelling(self, seconds: float, autocommit: bool) -> Iterator[Loan]:
        with self.borrow_within(seconds) as loan:
            loan.driver.autocommit = autocommit
            yield loan

    @contextmanager
    def job(self, key: int) -> Iterator[Callable[[], AbstractContextManager[Loan]]]:
        with self.pool.lock(key, timeout=TIMEOUT):
            yield self.borrow

    def report(self, statement: str) -> None:
        with self.pool.connection(label="GET /reports/sales") as conn:
            conn.execute(statement)

    @contextmanager
    def borrow_with(self, name: str, value: str) -> Iterator[Loan]:
        with self.pool.connection(settings={name: value}) as conn:
            yield _loan(conn)

    def run(self, statement: str) -> None:
        self.pool.run(lambda conn: conn.execute(statement))

    def lock(self) -> AbstractContextManager[Any]:
        lock: AbstractContextManager[Any] = self.pool._handle.local().state._lock
        return lock


class PsycopgPool(_PsycopgStyle):
    def open(self) -> None:
        self._make()
        if self.best:
            os.register_at_fork(after_in_child=self._make)
            atexit.register(self.close)

    def _make(self) -> None:
        options = self._options()
        if self.best:
            options.update(kwargs=CONNECT, check=self._check, timeout=self.timeout, max_lifetime=LIFETIME)
            # Giving up early and starting again keeps its doubling backoff short.
            options.update(reconnect_timeout=2, reconnect_failed=lambda pool: pool.check())
            options.update(num_workers=3 if self.needs.elastic else max(3, self.needs.size))
        self.pool = psycopg_pool.ConnectionPool(self.needs.conninfo, open=True, **options)
        _kept.append(self.pool)
        if self.needs.queue_target or self.needs.deadline:
            self.pool.wait()  # its checkout timeout may be shorter than a connect

    def _check(self, conn: Connection) -> None:
        """Its own check, plus the role. Draining spares it a growing pause for each dead connection."""
        try:
            self.pool.check_connection(conn)
            if "on" in map(conn.info.parameter_status, ("in_hot_standby", "default_transaction_read_only")):
                raise psycopg.OperationalError("the server takes no writes")
        except psycopg.Error:
            conn.close()
            self.pool.drain()
            raise

    def lock(self) -> AbstractContextManager[Any]:
        lock: AbstractContextManager[Any] = self.pool._lock
        return lock


class SQLAlchemy(Pool):
    """Used through its Engine, which is what notices a lost connection and renews the pool."""

    def open(self) -> None:
        needs = self.needs
        kept = 1 if needs.elastic else needs.size
        options: dict[str, Any] = {"pool_size": kept, "max_overflow": needs.size - kept}
        options["pool_timeout"] = self.timeout
        if self.best:
            options.update(pool_pre_ping=True, pool_recycle=LIFETIME)
        connect = {**conninfo_to_dict(needs.conninfo), **(CONNECT if self.best else {})}
        self.engine = sqlalchemy.create_engine("postgresql+psycopg://", connect_args=connect, **options)
        if needs.configure:
            sqlalchemy.event.listen(self.engine, "connect", lambda conn, record: self._configure(conn))
        if self.resets:
            sqlalchemy.event.listen(self.engine, "reset", self._on_reset)
        if self.best:
            sqlalchemy.event.listen(self.engine, "handle_error", self._on_error)
            os.register_at_fork(after_in_child=lambda: self.engine.dispose(close=False))

    def _on_reset(self, conn: Connection, record: object, state: sqlalchemy.PoolResetState) -> None:
        if not state.terminate_only:
            conn.rollback()
            self._reset(conn)

    @staticmethod
    def _on_error(context: sqlalchemy.engine.ExceptionContext) -> None:
        if isinstance(context.original_exception, psycopg.errors.ReadOnlySqlTransaction):
            context.is_disconnect = True

    @staticmethod
    def _loan(conn: sqlalchemy.Connection) -> Loan:
        def sql(statement: str) -> Any:
            result = conn.exec_driver_sql(statement)
            return result.scalar() if result.returns_rows else None

        driver: Any = conn.connection.driver_connection
        return Loan(sql, driver, conn)

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def borrow(self) -> Iterator[Loan]:
        with self.engine.begin() as conn:
            yield self._loan(conn)

    def take(self) -> Loan:
        return self._loan(self.engine.connect())

    def give(self, loan: Loan) -> None:
        loan.handle.close()

    def lock(self) -> AbstractContextManager[Any]:
        lock: AbstractContextManager[Any] = vars(self.engine.pool)["_pool"].mutex
        return lock


@dataclass(frozen=True)
class Contender:
    name: str
    cls: type[Pool]
    best: bool = False

    def __call__(self, conninfo: str, **needs: Any) -> Pool:
        return self.cls(Needs(conninfo, **needs), self.best)


CONTENDERS = (
    Contender("syncpool", Syncpool),
    Contender("psycopg_pool, defaults", PsycopgPool),
    Contender("psycopg_pool, best", PsycopgPool, best=True),
    Contender("SQLAlchemy, defaults", SQLAlchemy),
    Contender("SQLAlchemy, best", SQLAlchemy, best=True),
)
