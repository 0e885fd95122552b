"""Tells a write that the server's role forbids from one that the borrower's own read-only mode does."""

from __future__ import annotations

from psycopg.pq.abc import PGconn


class WriteAccess:
    """Whether one session's server takes writes, as far as the session has seen."""

    def __init__(self, pgconn: PGconn, is_behind_pooler: bool) -> None:
        self._link = pgconn
        self.is_behind_pooler = is_behind_pooler
        self._was_writable_at_login = False
        self._is_loan_read_only = False
        #: The server, not the borrower, is why a write was refused. Behind a pooler this is a suspicion.
        self.is_demoted = False

    @property
    def is_writable(self) -> bool:
        """Whether the server took writes at the last round trip."""
        status = self._link.parameter_status
        return b"on" not in (status(b"in_hot_standby"), status(b"default_transaction_read_only"))

    def set_up_ended(self) -> None:
        self._was_writable_at_login = self.is_writable

    def loan_set_read_only(self, is_set: bool) -> None:
        """Record whether the loan's own `settings` name `default_transaction_read_only`."""
        self._is_loan_read_only = is_set

    def write_refused(self, is_read_only_connection: bool) -> None:
        if self.is_behind_pooler:  # what it reports may be the greeting of another server
            self.is_demoted |= not (is_read_only_connection or self._is_loan_read_only)
        elif self._link.parameter_status(b"in_hot_standby") == b"on":
            self.is_demoted = True
        elif self._was_writable_at_login:
            self.is_demoted |= not (self.is_writable or self._is_loan_read_only)

    def server_answered(self, takes_writes: bool) -> None:
        """Replace a suspicion with what the server has said by SQL."""
        self.is_demoted = not takes_writes

    def take_demotion(self) -> bool:
        """Return `is_demoted`, and forget it."""
        was_demoted, self.is_demoted = self.is_demoted, False
        return was_demoted
