"""The SQL that takes a session back to its baseline."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from psycopg.pq.abc import PGresult

from .._sql.settings import apply_sql, assignments
from .statements import Statements

# With the SELECT below, DISCARD SEQUENCES and DISCARD TEMP, this is DISCARD ALL less prepared statements and
# plans. RESET ALL comes first, so that a borrower's statement_timeout can't cancel the rest.
_CLEAR = (b"reset all", b"set session authorization default", b"close all", b"unlisten *")
DROP_TEMP = b"discard temp"
DISCARD_PLANS = b"discard plans"
DISCARD_SEQUENCES = b"discard sequences"
DISCARD_ALL = b"discard all"
DEALLOCATE_ALL = b"deallocate all;"

#: The temporary schema stays once it has been made, so a session that has one is asked what is in it.
_TEMP_OBJECTS = (
    b"exists(select from pg_catalog.pg_depend where refobjid = pg_catalog.pg_my_temp_schema() "
    b"and refclassid = 'pg_catalog.pg_namespace'::pg_catalog.regclass) as temp"
)
_PREPARED_BY_SQL = b"exists(select from pg_catalog.pg_prepared_statements where from_sql) as prepared"
_CACHED_SEQUENCES = b"exists(select from pg_catalog.pg_sequence where seqcache > 1) as cached"
#: A seed that nobody can know, not even from the server's log.
RESEED = b"pg_catalog.setseed(pg_catalog.uuid_hash_extended(pg_catalog.gen_random_uuid(),0)/9.3e18)"
#: Whether a sequence has a cache is asked after a session's first loans that write, and then now and again.
_FIRST_WRITES, _EVERY = 16, 256


class Reset:
    """The reset of one session, whose settings are to be restored to `baseline`.

    DISCARD SEQUENCES clears currval(), but also throws away the values that a sequence has cached, so that
    each loan would use up a whole cache. It is left out for as long as the database has such a sequence,
    and no loan of this session has called currval() or lastval().
    """

    def __init__(self, baseline: Mapping[str, str]) -> None:
        #: The session may hold an earlier loan's currval().
        self.has_old_currval = False
        #: A loan has called currval() or lastval(), so others will.
        self.reads_sequences = False
        calls = [b"pg_catalog.pg_my_temp_schema()", b"pg_catalog.pg_advisory_unlock_all()"]
        self._calls = calls + assignments(baseline)
        self._has_temp_schema = self._has_cached_sequence = False
        self._writing_loans = 0
        self._usual = self._build([DISCARD_SEQUENCES], [])
        #: The reset of a session that no borrower has had.
        self.whole = b";".join([*self._usual, DROP_TEMP])
        #: Follows DISCARD ALL. Empty if there is nothing to restore.
        self.restore = apply_sql(baseline) if baseline else b""

    def after(self, loan: Any) -> tuple[bytes, ...]:
        """Return the statements that follow this loan, less `DROP_TEMP`, which a commit needn't wait for."""
        self._writing_loans += loan.has_written
        asks = loan.has_written and (self._writing_loans <= _FIRST_WRITES or not self._writing_loans % _EVERY)
        asks = asks and not self.reads_sequences
        keeps_sequences = asks or (self._has_cached_sequence and not self.reads_sequences)
        self.has_old_currval = keeps_sequences
        if not (keeps_sequences or self._has_temp_schema or loan.leftovers or loan.has_own_plans):
            return self._usual
        loan.notice_new_dates()
        discards = [DISCARD_SEQUENCES] * (not keeps_sequences) + [DISCARD_PLANS] * loan.has_own_plans
        extras = [_CACHED_SEQUENCES] * asks + [RESEED] * ("seed" in loan.leftovers)
        extras += [_PREPARED_BY_SQL] * ("prepare" in loan.leftovers) + [_TEMP_OBJECTS] * self._has_temp_schema
        return self._build(discards, extras)

    def answered(self, result: PGresult, statements: Statements, has_dropped_temp: bool) -> bytes:
        """Take in the result of the reset's SELECT. Return the SQL that is still to be sent, if any."""
        self._has_temp_schema = result.get_value(0, 0) != b"0"
        if result.nfields == len(self._calls) and not self._has_temp_schema:
            return b""
        extras = range(len(self._calls), result.nfields)
        found = {result.fname(column): result.get_value(0, column) == b"t" for column in extras}
        steps = []
        if found.get(b"temp", self._has_temp_schema):
            statements.forget()  # the next borrower's temporary tables may differ under the same names
            steps += [DROP_TEMP] * (not has_dropped_temp)
        if found.get(b"prepared"):
            statements.all_deallocated()
            steps.append(DEALLOCATE_ALL.rstrip(b";"))
        if b"cached" in found:
            self.has_old_currval = self._has_cached_sequence = found[b"cached"]
            steps += [DISCARD_SEQUENCES] * (not self._has_cached_sequence)
        return b";".join(steps)

    def _build(self, discards: list[bytes], extras: list[bytes]) -> tuple[bytes, ...]:
        return *_CLEAR, *discards, b"select " + b",".join(self._calls + extras)


def is_answer(result: PGresult) -> bool:
    """Return whether this is the result of a reset's SELECT."""
    return bool(result.ntuples) and result.fname(0) == b"pg_my_temp_schema"
