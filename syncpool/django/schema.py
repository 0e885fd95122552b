"""Django's schema editor, which expects a transaction that an error has aborted to end quietly."""

from __future__ import annotations

from types import TracebackType

from django.db.backends.postgresql import schema
from psycopg.pq import TransactionStatus


class DatabaseSchemaEditor(schema.DatabaseSchemaEditor):
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        wrapper = self.connection
        if (
            kind is None
            and self.atomic_migration
            and not (wrapper.savepoint_ids or self.deferred_sql)
            and wrapper.connection.info.transaction_status == TransactionStatus.INERROR
        ):
            wrapper.set_rollback(True)  # the commit of a pooled connection would raise
        super().__exit__(kind, error, trace)
