"""The engine's ``pool``: a QueuePool to SQLAlchemy and its listeners, whose queue is a syncpool pool's."""

from __future__ import annotations

import sys
import time
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from sqlalchemy import QueuePool, exc

from .. import ConnectionPool, PoolTimeout
from .._pool.context import detach, roll_back_and_return
from .._session.connection import checkout_of, pool_of
from ..pool import handle_of
from . import sessions
from .lender import Connection, Lender
from .record import Record
from .shared import SharedLender


class QueueTimeout(exc.TimeoutError, exc.OperationalError):
    """The pool is full. It is QueuePool's error for that, and has the pool's own in ``orig``."""


class Pool(QueuePool):
    _sqla_logger_namespace = "sqlalchemy.pool.impl.QueuePool"

    def __init__(self, like: Any, lender: Lender) -> None:
        """Take the place of the pool `like`, with its listeners."""
        most_idle = handle_of(lender.pool).options.most_idle
        size = min(most_idle, lender.pool.max_size)
        super().__init__(
            like._creator,
            pool_size=size,
            max_overflow=lender.pool.max_size - size,
            echo=like.echo,
            logging_name=like._orig_logging_name,
            reset_on_return=like._reset_on_return,
            dialect=like._dialect,
            _dispatch=like.dispatch,
        )
        self.lender = lender
        self._shared = lender if isinstance(lender, SharedLender) else None
        #: By session. Only the borrower of a session takes its record out, or puts it back.
        self._idle: WeakKeyDictionary[object, Record] = WeakKeyDictionary()
        self._lent: set[Record] = set()

    @property
    def syncpool(self) -> ConnectionPool[Any]:
        """The pool that the engine borrows from. For an engine that reads replicas, it is the primary's."""
        return self.lender.pool

    def recreate(self) -> Pool:
        self.lender.close_idle()  # for dispose(close=False). In a forked child, the parent's are out of reach
        return Pool(self, self.lender)

    def dispose(self) -> None:
        self.lender.close_idle()
        self.logger.info("Pool disposed. %s", self.status())

    def timeout(self) -> float:
        return self.lender.pool.timeout

    def checkedin(self) -> int:
        return sum(pool.metrics().idle for pool in self.lender.pools())

    def checkedout(self) -> int:
        return len(self._lent)

    def overflow(self) -> int:
        return self.checkedin() + self.checkedout() - self.size() if self.size() else 0

    def _do_get(self) -> Record:
        return sessions.resume(self.lender) or self.lend_to(None)

    def lend_to(self, successor: Record | None) -> Record:
        """Borrow a connection, and return its record. A `successor` gets one that is new to the engine."""
        if successor is not None:
            self.discard(successor)
        shared = self._shared
        while True:
            conn = self._borrow()
            record = self._idle.pop(checkout_of(conn).session, None)
            if record is None or not (successor or record._is_hard_or_soft_invalidated()):
                break
            conn.close()
        record = record or successor or Record(self)
        try:
            self._lent.add(record)
            record.begin(conn)
            sessions.watch(conn)
            if shared is not None and record.url is not None:
                shared.show(record.url)
        except BaseException as error:
            record.dbapi_connection = None  # nobody has been told of this connection
            self.discard(record)
            if isinstance(error, Exception):
                self.logger.debug("Error on connect(): %s", error)
            raise
        return record

    def _borrow(self) -> Connection:
        try:
            return self.lender.borrow()
        except PoolTimeout as error:
            if error.__cause__ is not None:  # the server is to blame, which `handle_error` hooks hear of
                raise
            raise QueueTimeout(None, None, error).with_traceback(sys.exc_info()[2]) from error

    def _do_return_conn(self, record: Any) -> None:
        transaction, record.transaction = record.transaction and record.transaction(), None
        if checkout_of(record.loan) is None:
            self.discard(record)
        elif record.dbapi_connection is None:
            self._lent.discard(record)
            conn, record.loan = record.loan, None
            detach(conn)
        elif record._soft_invalidate_time > record.starttime:
            record.close()
            self.discard(record)
        elif not sessions.keep(self.lender, record, transaction):
            self.give_back(record)

    def give_back(self, record: Record) -> None:
        """End a record's loan."""
        conn = record.loan
        self._lent.discard(record)
        if checkout := checkout_of(conn):
            try:
                sessions.spare_stream(conn)
                record.forget_what_the_return_clears()
            finally:
                record.loan, self._idle[checkout.session] = None, record
                roll_back_and_return(conn)

    def discard(self, record: Record) -> None:
        """End a record's loan, if that hasn't ended, and close its connection."""
        conn, record.loan = record.loan, None
        self._lent.discard(record)
        if conn is not None:
            conn.close()
            record.connection_closed()

    def _invalidate(self, connection: Any, exception: Any = None, _checkin: bool = True) -> None:
        """Replace every connection, as a hook has asked. After a mere loss, the pool checks the rest."""
        conn, record = connection.dbapi_connection, connection._connection_record
        is_lost = isinstance(exception, psycopg.Error) and conn is not None and conn.closed
        if not is_lost and (record is None or self._invalidate_time < record.starttime):
            self._invalidate_time = time.time()
            (pool_of(conn) or self.lender.pool).drain()
        if _checkin and connection.is_valid:
            connection.invalidate(exception)
