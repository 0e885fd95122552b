"""The cells that are refused. Each of these must be, and any other refusal fails its cell."""

import re
from dataclasses import dataclass

from django.core.exceptions import ImproperlyConfigured
from psycopg import ProgrammingError
from psycopg.errors import ActiveSqlTransaction

from syncpool import ConnectionRejected
from syncpool.errors import one_line

from .routes import TRANSACTION


@dataclass(frozen=True)
class Refusal:
    #: For each field of `Cell` that matters, its value or a tuple of them.
    cells: dict
    error: type
    #: What the message must name, as a pattern.
    cause: str

    def covers(self, cell):
        return all(
            getattr(cell, field) in (values if isinstance(values, tuple) else (values,))
            for field, values in self.cells.items()
        )

    def matches(self, error):
        return isinstance(error, self.error) and bool(re.search(self.cause, one_line(error), re.IGNORECASE))


def refused(error, cause, **cells):
    return Refusal(cells, error, cause)


LEAVE_STATE = ("nothing_reaches_the_next_borrower", "state_outlasts_a_commit", "state_holds_in_a_stream")


def outlives_transaction(case, cause):
    return refused(ProgrammingError, cause, promise=LEAVE_STATE, route=TRANSACTION, case=case)


def ends_with_query(case, cause):
    return refused(ProgrammingError, cause, promise=LEAVE_STATE, entry="query", case=case)


#: The first that covers a cell counts.
REFUSALS = [
    outlives_transaction("SET", "SET LOCAL"),
    outlives_transaction("SET ROLE", "SET LOCAL"),
    outlives_transaction("set_config", "set_config.*true"),
    outlives_transaction("advisory lock", "pg_advisory_xact_lock"),
    outlives_transaction("temporary table", "ON COMMIT DROP"),
    outlives_transaction("WITH HOLD", "WITH HOLD"),
    outlives_transaction("LISTEN", "LISTEN"),
    outlives_transaction("PREPARE", "PREPARE"),
    outlives_transaction("RESET ALL", "RESET"),
    outlives_transaction("setseed", "seed"),
    ends_with_query(("SET", "SET ROLE", "set_config"), "setting would end.*use_settings"),
    ends_with_query("advisory lock", "lock would end.*pool.connection"),
    ends_with_query("temporary table", "table would end.*pool.connection"),
    ends_with_query("WITH HOLD", "cursor would end.*pool.connection"),
    ends_with_query(("LISTEN", "PREPARE"), "(LISTEN|PREPARE) would end.*pool.connection"),
    refused(ProgrammingError, "RESET", promise="settings_hold_to_the_end_of_a_string", case="after RESET"),
    refused(
        ProgrammingError, "COMMIT|ROLLBACK", promise="settings_hold_to_the_end_of_a_string", route=TRANSACTION
    ),
    refused(
        ActiveSqlTransaction,
        "VACUUM.*settings",
        promise="statement_that_allows_no_transaction_runs",
        route=TRANSACTION,
        case="settings",
    ),
    refused(
        ConnectionRejected,
        "client_encoding",
        promise="pools_settings_hold",
        route=TRANSACTION,
        case="client_encoding",
    ),
    refused(
        ProgrammingError,
        "client_encoding",
        promise="loans_settings_hold_for_that_loan",
        route=TRANSACTION,
        case="client_encoding",
    ),
    # Django has one time zone for each alias, and loads every timestamp in it.
    refused(
        ImproperlyConfigured,
        "use TIME_ZONE",
        promise="loans_settings_hold_for_that_loan",
        entry="django",
        case="TimeZone",
    ),
    refused(
        ImproperlyConfigured,
        "ALTER ROLE .* SET timezone",
        promise="pools_settings_hold",
        entry="django",
        route=TRANSACTION,
        case="TimeZone",
    ),
]


def refusal_for(cell):
    return next((refusal for refusal in REFUSALS if refusal.covers(cell)), None)
