"""Asks a server which one it is, and whether it takes writes. It needs no grant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import psycopg
from psycopg.pq.abc import PGresult

from .._session import protocol
from .._session.session import Session

STANDBY = "is a standby"
# By SQL, because a pooler replays an old greeting. A client or a role that is read-only by its own choice
# says nothing about the server.
_ROLE = b"""select
case when pg_catalog.pg_is_in_recovery() then 'is a standby'
     when not pg_catalog.current_setting('default_transaction_read_only')::bool then ''
     when (select source from pg_catalog.pg_settings where name = 'default_transaction_read_only')
          in ('client', 'user', 'database user', 'session') then ''
     else 'is read-only' end,
extract(epoch from pg_catalog.pg_postmaster_start_time())"""
WITH_CLUSTER = _ROLE + b",\n(select system_identifier from pg_catalog.pg_control_system())"
#: The timeline in the control file. A promotion is in the second field at once, and in the first only after
#: a checkpoint.
_CONTROL_TIMELINE = b"""greatest((select timeline_id from pg_catalog.pg_control_checkpoint()),
(select min_recovery_end_timeline from pg_catalog.pg_control_recovery()))"""
WAL_TIMELINE = b"pg_catalog.left(pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn()), 8)"
_IF_PRIMARY = b",\ncase when not pg_catalog.pg_is_in_recovery() then %s end"
#: From the fullest down. A hosted service, or a revoked grant, can withhold any of the functions.
_QUESTIONS = (
    WITH_CLUSTER + _IF_PRIMARY % WAL_TIMELINE,
    WITH_CLUSTER + _IF_PRIMARY % (b"pg_catalog.to_hex(%s)" % _CONTROL_TIMELINE),
    WITH_CLUSTER,
    _ROLE,
)
#: A standby would refuse a default of SERIALIZABLE. SET TRANSACTION would pin the session on RDS Proxy.
_BEGIN = b"begin isolation level read committed;"
#: The least question, for the end of a loan. It leaves a transaction open, for the pool to roll back.
ROLE = _BEGIN + _ROLE
#: No privilege, no such function, not supported, not enabled.
WITHHELD = ("42501", "42883", "0A000", "55000")


@dataclass(frozen=True)
class Identity:
    """Which server answered, and whether it takes writes."""

    #: Why it takes no writes. Empty if it does.
    refusal: str
    started: str
    #: The system identifier, which a primary shares with its standbys. 0, like the timeline, if unknown.
    cluster: int = 0
    timeline: int = 0

    def is_same_server(self, other: Identity) -> bool:
        """Return whether both are one running process, at whatever address."""
        return (self.cluster, self.started) == (other.cluster, other.started)


def identify(session: Session, deadline: float) -> Identity:
    """Return the identity of a new session's server. The fullest question that works becomes its probe."""
    for question in _QUESTIONS:
        try:
            (answer,) = run_selects(session, [question], deadline)
            break
        except psycopg.Error as error:
            # After any other error, a lesser answer would make the server seem to be another.
            if error.sqlstate not in WITHHELD or question is _QUESTIONS[-1]:
                raise
    session.probe_sql = question
    return read(answer)


def ask(session: Session, deadline: float) -> Identity:
    """Return the identity of the server, for a session that `identify` has seen."""
    return read(run_selects(session, [session.probe_sql], deadline)[0])


def run_selects(session: Session, selects: Sequence[bytes], deadline: float) -> list[PGresult]:
    """Run the statements in one transaction and one round trip, and return their results.

    Like any probe, this leaves the answer pending if it raises `NoAnswer`.
    """
    session.send(_BEGIN + b";".join([*selects, b"commit"]))
    try:
        return session.drain_pending(deadline)[1:-1]
    except psycopg.Error:
        if session.pgconn.transaction_status == protocol.INERROR:
            session.send(b"rollback")
            session.drain_pending(deadline)
        raise


def read(answer: PGresult) -> Identity:
    """Return the identity in the answer to a session's `probe_sql`."""
    refusal, started, cluster, timeline, *_ = *protocol.first_row(answer), "", ""
    return Identity(refusal, started, int(cluster or 0), int(timeline or "0", 16))
