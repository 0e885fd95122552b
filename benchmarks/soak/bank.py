"""A Flask application for several tenants, with an ORM, and the customers who use it.

A customer calls it through WSGI, on a thread of the worker, and so competes with the other borrowers.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import cast

import psycopg
from flask import Flask, Response, got_request_exception, request, stream_with_context
from sqlalchemy import BigInteger, func, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from examples.demo.workload import Outcome
from syncpool import DeadlineExceeded, PoolTimeout, deadline
from syncpool.flask import SyncPool
from syncpool.sqlalchemy import create_engine

from .terms import DIRECT, PAGES, TENANTS, Export, Job, Receipt, Strike

#: A customer sends a deposit so many times at most.
_TRIES = 3
#: The share of ``Retry-After`` that a customer waits. A short wait keeps the retry inside the same fault.
_HASTE = 0.02
#: The ways in which an export names its tenant. A transaction pooler rules out a setting made in SQL.
_EXPORTS = ("settings", "orm") if DIRECT else ("settings", "sql", "orm")
_PAGE = "select tenant from statements where page = {}"
_BECOME = "select set_config('role', 'customer', false), set_config('soak.tenant', '{}', false)"


class _Base(DeclarativeBase):
    pass


class Deposit(_Base):
    __tablename__ = "ledger"
    request: Mapped[int] = mapped_column(BigInteger, primary_key=True, autoincrement=False)


class Bank:
    def __init__(self, **options: object) -> None:
        app = self.app = Flask(__name__)
        app.config.update({f"SYNCPOOL_{name.upper()}": value for name, value in options.items()})
        app.logger.disabled = True  # each customer notes its own errors
        app.add_url_rule("/deposits/<int:number>", view_func=self._deposit, methods=["PUT"])
        app.add_url_rule("/exports/<int:tenant>/<way>", view_func=self._export)
        got_request_exception.connect(_note_error, app)
        self._db = SyncPool(app)
        self.pool = self._db.pool
        self._engine = create_engine(self.pool)

    def warm_up(self) -> None:
        """Have SQLAlchemy and Flask load what they need, which would otherwise look like a leak."""
        for way in _EXPORTS:
            self.app.test_client().get(f"/exports/0/{way}", buffered=True)

    def _deposit(self, number: int) -> str:
        """Make a deposit. It doesn't look for an earlier one, so a needless retry would double it."""
        with Session(self._engine) as session:
            deposit = Deposit(request=number)
            session.add(deposit)
            session.execute(select(func.pg_sleep(request.args.get("nap", type=float))))
            session.commit()
            time.sleep(float(request.args["pause"]))
            return str(deposit.request)  # the commit has expired it, so this takes a second loan

    def _export(self, tenant: int, way: str) -> Response:
        """Stream a tenant's statements. The pool's own role would see those of every tenant."""
        if way == "sql":
            self._db.connection.execute(_BECOME.format(tenant))
        else:
            self._db.use_settings({"role": "customer", "soak.tenant": tenant})
        pages = self._orm_pages() if way == "orm" else self._pages()
        return Response(stream_with_context(pages))

    def _pages(self) -> Iterator[str]:
        for page in range(PAGES):
            yield "".join(f"{tenant} " for (tenant,) in self._db.connection.execute(_PAGE.format(page)))

    def _orm_pages(self) -> Iterator[str]:
        with Session(self._engine) as session:
            for page in range(PAGES):
                tenants = session.scalars(text(_PAGE.format(page))).all()
                session.commit()  # so that each page has a loan of its own
                yield "".join(f"{tenant} " for tenant in tenants)


def _note_error(app: Flask, exception: Exception, **details: object) -> None:
    request.environ.get("soak.errors", []).append(exception)


def _cause_of(error: Exception) -> BaseException | None:
    return error.orig if isinstance(error, DBAPIError) else error


def _is_due_to_a_fault(error: Exception) -> bool:
    """Return whether a fault explains an error. A stream is refused if its tenant has been lost."""
    cause = _cause_of(error)
    if isinstance(cause, psycopg.ProgrammingError):
        return "has been lost" in str(cause)
    return isinstance(cause, (psycopg.OperationalError, psycopg.InternalError))


class Customer:
    """Makes a deposit, and sends it again if the answer has ``Retry-After``. Then it exports its rows."""

    def __init__(self, bank: Bank, job: Job) -> None:
        self.job = job
        self.receipt = Receipt(job.number)
        self._errors: list[Exception] = []
        self._client = bank.app.test_client()
        cast("dict[str, object]", self._client.environ_base)["soak.errors"] = self._errors

    def work(self) -> None:
        time.sleep(self.job.delay)
        self._deposit()
        if self.receipt.outcome is Outcome.OK:
            self._export()
        for error in self._errors:
            if not _is_due_to_a_fault(error):
                self.receipt.findings.append(("errors", repr(error)))
        self._errors.clear()

    def _deposit(self) -> None:
        job, receipt = self.job, self.receipt
        # Where another job aims its commit at the deadline, this one lets the deadline pass after its commit.
        query = {"nap": job.nap, "pause": 0 if job.commit_lead is None else job.deadline}
        for tries in range(_TRIES):
            with nullcontext() if tries or job.deadline is None else deadline(job.deadline):
                response = self._client.put(f"/deposits/{job.number}", query_string=query, buffered=True)
            receipt.statuses.append(response.status_code)
            if "Retry-After" not in response.headers:
                break
            receipt.strike = Strike.RETRY_AFTER
            time.sleep(int(response.headers["Retry-After"]) * _HASTE)
        status = receipt.statuses[-1]
        receipt.outcome = {200: Outcome.OK, 503: Outcome.FAILED}.get(status, Outcome.UNKNOWN)
        receipt.error = "" if status == 200 else f"status {status}"
        # Before the commit, either of these would have been a 503.
        if any(isinstance(_cause_of(error), (DeadlineExceeded, PoolTimeout)) for error in self._errors):
            receipt.strike = Strike.AFTER_COMMIT

    def _export(self) -> None:
        number = self.job.number
        export = self.receipt.export = Export(tenant=number // len(_EXPORTS) % TENANTS)
        try:
            with self._client.get(f"/exports/{export.tenant}/{_EXPORTS[number % len(_EXPORTS)]}") as response:
                if response.status_code == 200:
                    for chunk in response.iter_encoded():
                        export.rows += map(int, chunk.split())
                    export.is_whole = True
        except Exception as error:
            self._errors.append(error)
