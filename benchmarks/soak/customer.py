"""A customer of the bank or the shop. It calls through WSGI on a worker's thread, among the borrowers."""

from __future__ import annotations

import random
import time
from contextlib import nullcontext

import django.db
import psycopg
from sqlalchemy.exc import DBAPIError
from werkzeug.test import Client, TestResponse

from examples.demo.workload import Outcome
from syncpool import DeadlineExceeded, PoolTimeout, deadline

from .bank import Bank
from .shop import Shop
from .terms import TENANTS, Export, Job, Receipt, Strike

#: A customer sends a deposit so many times at most.
_TRIES = 3
#: The share of ``Retry-After`` that a customer waits. A short wait keeps the retry inside the same fault.
_HASTE = 0.02


class Customer:
    """Makes a deposit, and sends it again if the answer has ``Retry-After``. Then it exports its rows."""

    def __init__(self, sites: list[Bank | Shop], job: Job) -> None:
        self.job = job
        self._dice = random.Random(job.number)
        self._site = self._dice.choice(sites)
        self.receipt = Receipt(job.number, site=type(self._site).__name__)
        self._errors: list[Exception] = []
        self._client = Client(self._site.app)  # it keeps cookies

    def work(self) -> None:
        time.sleep(self.job.delay)
        self._deposit()
        if self.receipt.outcome is Outcome.OK:
            if self._site.has_receipts:
                self._expect_one_copy(self._send("GET", f"/receipts/{self.job.number}"))
            self.export(self._dice.choice(self._site.exports))
        for error in self._errors:
            if not _is_due_to_a_fault(error):
                self.receipt.findings.append(("errors", f"{self.receipt.site}: {error!r}"))
        self._errors.clear()

    def export(self, way: str) -> None:
        export = self.receipt.export = Export(tenant=self._dice.randrange(TENANTS))
        try:
            with self._send("GET", f"/exports/{export.tenant}/{way}", buffered=False) as response:
                if response.status_code == 200:
                    for chunk in response.iter_encoded():
                        export.rows += map(int, chunk.split())
                    export.is_whole = True
        except Exception as error:
            self._errors.append(error)

    def _deposit(self) -> None:
        job, receipt = self.job, self.receipt
        # Where another job aims its commit at the deadline, this one lets the deadline pass after its commit.
        query = f"nap={job.nap}&pause={0 if job.commit_lead is None else job.deadline}"
        path = f"/{self._dice.choice(['deposits', 'retried-deposits'])}/{job.number}?{query}"
        for tries in range(_TRIES):
            with nullcontext() if tries or job.deadline is None else deadline(job.deadline):
                response = self._send("PUT", path)
            receipt.statuses.append(response.status_code)
            if "Retry-After" not in response.headers:
                break
            receipt.strike = Strike.RETRY_AFTER
            time.sleep(int(response.headers["Retry-After"]) * _HASTE)
        self._expect_one_copy(response)
        status = receipt.statuses[-1]
        receipt.outcome = {200: Outcome.OK, 503: Outcome.FAILED}.get(status, Outcome.UNKNOWN)
        receipt.error = "" if status == 200 else f"status {status}"
        # Before the commit, either of these would have been a 503.
        is_late = any(isinstance(_cause_of(each), (DeadlineExceeded, PoolTimeout)) for each in self._errors)
        if is_late and status == 500:
            receipt.strike = Strike.AFTER_COMMIT

    def _expect_one_copy(self, response: TestResponse) -> None:
        if response.status_code == 200 and response.text != "1":
            self.receipt.findings.append(("reads", f"{response.request.path} found {response.text} copies"))

    def _send(self, method: str, path: str, buffered: bool = True) -> TestResponse:
        notes = {"soak.errors": self._errors}
        return self._client.open(path, method=method, buffered=buffered, environ_base=notes)


def _cause_of(error: Exception) -> BaseException | None:
    return error.__cause__ if isinstance(error, (DBAPIError, django.db.Error)) else error


def _is_due_to_a_fault(error: Exception) -> bool:
    """Return whether a fault explains an error. A stream is refused if its tenant has been lost."""
    cause = _cause_of(error)
    if isinstance(cause, psycopg.ProgrammingError):
        return "has been lost" in str(cause)
    return isinstance(cause, (psycopg.OperationalError, psycopg.InternalError))
