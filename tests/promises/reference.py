"""What a pool is compared with: a fresh connection for each loan, with its settings as startup options."""

from contextlib import contextmanager

import psycopg
from psycopg.errors import InFailedSqlTransaction
from psycopg.pq import TransactionStatus

from .ways import rows_of


class TruthfulConnection(psycopg.Connection):
    """Has the pool's documented difference from psycopg: committing an aborted transaction raises."""

    def commit(self):
        is_aborted = self.info.transaction_status == TransactionStatus.INERROR
        super().commit()
        if is_aborted:
            raise InFailedSqlTransaction

    @contextmanager
    def transaction(self):
        is_aborted, depth = False, self._num_transactions
        try:
            with super().transaction() as transaction:
                yield transaction
                is_aborted = self.info.transaction_status == TransactionStatus.INERROR
        finally:
            # Older releases of psycopg go on counting a block whose entry failed. The pool mends that too.
            self._num_transactions = depth
        if is_aborted:
            raise InFailedSqlTransaction


class FreshConnections:
    """Has the methods of a pool that the programs call."""

    def __init__(self, conninfo, settings, autocommit):
        self._conninfo, self._settings, self._autocommit = conninfo, settings, autocommit

    @contextmanager
    def connection(self, settings):
        values = {name: value.replace(" ", r"\ ") for name, value in (self._settings | settings).items()}
        options = " ".join(f"-c {name}={value}" for name, value in values.items())
        conn = TruthfulConnection.connect(self._conninfo, options=options, autocommit=self._autocommit)
        try:
            with conn:
                yield conn
        finally:
            conn.close()  # psycopg leaves it open if the commit fails.

    def query(self, query, params=None, *, settings):
        with self.connection(settings) as conn:
            conn.autocommit = True
            return rows_of(conn.execute(query, params))
