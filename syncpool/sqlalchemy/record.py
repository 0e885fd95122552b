"""SQLAlchemy's record of one physical connection. It gives each loan what the ``connect`` listeners made."""

from __future__ import annotations

import time
import weakref
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL
from sqlalchemy.pool.base import _ConnectionRecord

from .._pool.checkout import Checkout
from .._session import holdings as state
from .._session import template
from .._session.connection import checkout_of
from .lender import Connection

if TYPE_CHECKING:
    from sqlalchemy.orm import SessionTransaction


class Record(_ConnectionRecord):
    """Between loans, `dbapi_connection` is the last loan's object, which can no longer be used."""

    #: The connection object of the present loan. SQLAlchemy clears `dbapi_connection` before the return.
    loan: Connection | None = None
    #: The ORM's transaction that has the loan, if it will return the connection when it ends.
    transaction: weakref.ref[SessionTransaction] | None = None
    #: The engine through which that asked. Copies with other options share the pool.
    bind: object = None
    #: On a shared pool, the server's address.
    url: URL | None = None
    #: What the listeners have left on the connection object. None if they have to run for the next loan.
    _attributes: dict[str, Any] | None = None

    def __init__(self, pool: Any) -> None:
        super().__init__(pool, connect=False)
        self._owner = pool
        self._settings: dict[str, str] = {}
        self._first_info: dict[Any, Any] = {}

    def get_connection(self) -> Any:
        if self.dbapi_connection is None:  # a `checkout` listener has turned the last one down
            self._attributes = None
            self._owner.lend_to(self)
        return self.dbapi_connection

    def begin(self, conn: Connection) -> None:
        """Take a new loan of the record's connection."""
        self.dbapi_connection = self.loan = conn  # type: ignore[assignment]
        loan = checkout_of(conn).loan
        if loan.is_sandbox or self._attributes is None:
            try:
                loan.is_apart, loan.is_renewed = True, None
                self._set_up(conn)
            finally:
                loan.is_apart = False
            if (
                loan.is_sandbox
            ):  # it starts in a transaction, and is no pattern for loans outside rolled_back()
                self._attributes = None
        else:
            template.apply(conn, self._attributes)
            loan.defaults = self._settings

    def _set_up(self, conn: Connection) -> None:
        """Run the ``connect`` listeners, and note what they leave, since the return will clear that."""
        pool, session, before = self._owner, checkout_of(conn).session, dict(vars(conn))
        self.starttime, self.fresh = time.time(), True
        self.info.clear()
        if notes := session.login_notes:
            self.info.update(notes.info)
            self.record_info.update(notes.record_info)  # type: ignore[union-attr]
        session.watchers.add(self)
        pool.lender.prepare(conn, pool._dialect, self)
        pool._dialect.add_adapters(conn)
        if pool.dispatch.first_connect:
            pool.dispatch.first_connect.for_modify(pool.dispatch).exec_once_unless_exception(conn, self)
        pool.dispatch.connect.for_modify(pool.dispatch)._exec_w_sync_on_first_run(conn, self)
        pool._dialect.add_hstore(conn)
        self._settings, is_all = state.keep_settings(conn)
        self._first_info = self.info.copy()
        self._attributes = template.changes_since(conn, before) if is_all else None

    def forget_what_the_return_clears(self) -> None:
        """Take `info` back to how the listeners left it, if it may describe state that is about to end."""
        if self.loan is not None and state.is_changed(self.loan) and self.info != self._first_info:
            self.info.clear()
            self.info.update(self._first_info)

    def checkin(self, _fairy_was_created: bool = True) -> None:
        if self.fairy_ref is not None and self.fairy_ref() is None:
            self.transaction = None  # a weak reference may still lead to a session that is being collected
            checkout = checkout_of(self.loan)
            if isinstance(checkout, Checkout) and checkout.lender.is_current_process():
                checkout.lender.maintenance.report_collected(checkout, "its SQLAlchemy Session or Connection")
        loan = self.loan
        try:
            super().checkin(_fairy_was_created)
        except BaseException:  # if a listener has raised, SQLAlchemy would leave the slot taken
            if self.loan is loan:  # or else it has been returned, and the record may be another thread's
                self._owner.discard(self)
            raise

    def connection_closed(self) -> None:
        """Tell the listeners that the pool has closed the connection, unless SQLAlchemy has told them."""
        if self.loan is None and self.dbapi_connection is not None:
            conn, self.dbapi_connection = self.dbapi_connection, None
            self._owner.dispatch.close(conn, self)
