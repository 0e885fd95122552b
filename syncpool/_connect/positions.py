"""Asks a server how far it has got, by its WAL position or else by a snapshot. It needs no grant."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import psycopg

from .._session import protocol
from .._session.loan import Loan
from .._session.query import ask
from .._session.session import Session
from . import server as identity
from . import snapshots
from .hosting import SERVICES
from .server import Identity
from .snapshots import Snapshot

# A standby's receiver knows the present timeline, but shows it only to pg_read_all_stats. The control file
# shows it to all, and can trail. Neither is ever ahead of the truth.
_RECEIVED_TIMELINE = b"(select received_tli from pg_catalog.pg_stat_wal_receiver)"
_STANDBY_TIMELINE = (
    b"""pg_catalog.to_hex(greatest(%s,
(select min_recovery_end_timeline from pg_catalog.pg_control_recovery())))"""
    % _RECEIVED_TIMELINE
)
_SEES_RECEIVER = b"pg_catalog.pg_has_role('pg_read_all_stats', 'usage')"
_BY_WAL = b"""%s,
case when pg_catalog.pg_is_in_recovery() then %s else %s end,
case when pg_catalog.pg_is_in_recovery() then pg_catalog.pg_last_wal_replay_lsn()
     else pg_catalog.pg_current_wal_flush_lsn() end - '0/0', %s""" % (
    identity.WITH_CLUSTER,
    _STANDBY_TIMELINE,
    identity.WAL_TIMELINE,
    _SEES_RECEIVER,
)
_SHARES_STORAGE = b" or ".join(
    b"pg_catalog.to_regproc('%s') is not null" % service.shared_storage_function.encode()
    for service in SERVICES
    if service.shared_storage_function
)
#: What goes with a snapshot, from the fullest down.
_BESIDE_SNAPSHOT = tuple(
    b"select case when pg_catalog.pg_is_in_recovery() then %s end, %s, %s"
    % (timeline, _SEES_RECEIVER, _SHARES_STORAGE)
    for timeline in (_STANDBY_TIMELINE, b"null")
)

# The insert position is the only one that covers commits made with synchronous_commit=off.
_POSITION = b"""select (select system_identifier from pg_catalog.pg_control_system()),
pg_catalog.left(pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn()), 8),
pg_catalog.pg_current_wal_insert_lsn() - '0/0',
pg_catalog.current_setting('wal_block_size'),
pg_catalog.pg_size_bytes(pg_catalog.current_setting('wal_segment_size'))"""
# A transaction that has an ID ends in a commit record, which the server soon flushes with all before it.
_FLUSH = b"select pg_catalog.txid_current() where pg_catalog.pg_current_wal_flush_lsn() - '0/0' < %d"
_PAGE_HEADER = 24
_SEGMENT_HEADER = 40


class Progress(NamedTuple):
    """How far a server has got: as a WAL position, or else as a snapshot."""

    server: Identity
    #: What a standby has replayed, or a primary has flushed. 0 if there is a `snapshot`.
    lsn: int
    snapshot: Snapshot | None = None
    #: The role lacks pg_read_all_stats, so a standby may be on a later timeline than it shows.
    timeline_may_trail: bool = False
    #: The standby reads the primary's own storage, so it needs no timeline to show whose it is.
    shares_storage: bool = False


class Position(NamedTuple):
    """A place in the WAL, as a token holds it."""

    cluster: int
    timeline: int
    lsn: int


#: It is of no cluster, so no replica ever reaches it.
PRIMARY_ONLY = Position(0, 0, 0)


class ProgressReader:
    """Asks one server for its progress, and remembers what it withholds, so as to be refused only once."""

    def __init__(self) -> None:
        #: Whether to ask for a snapshot. The owner may set it, to match what another server can give.
        self.by_snapshot = False
        self._beside_snapshot = _BESIDE_SNAPSHOT

    def read(self, session: Session, deadline: float) -> Progress:
        """Return the server's progress, by the best question that it answers."""
        while True:
            by_snapshot, beside = self.by_snapshot, self._beside_snapshot
            try:
                return (
                    _by_snapshot(session, beside[0], deadline) if by_snapshot else progress(session, deadline)
                )
            except psycopg.Error as error:
                if error.sqlstate not in identity.WITHHELD or (by_snapshot and len(beside) == 1):
                    raise
            self.by_snapshot, self._beside_snapshot = True, beside[1:] if by_snapshot else beside


def progress(session: Session, deadline: float) -> Progress:
    """Return the server's progress as a WAL position. Raises if the server withholds that."""
    (answer,) = identity.run_selects(session, [_BY_WAL], deadline)
    *_, lsn, sees_receiver = protocol.first_row(answer)
    return Progress(identity.read(answer), int(lsn or 0), timeline_may_trail=sees_receiver != "t")


def _by_snapshot(session: Session, beside: bytes, deadline: float) -> Progress:
    if not session.probe_sql:
        identity.identify(session, deadline)
    who, snapshot, rest = identity.run_selects(
        session, [session.probe_sql, snapshots.QUESTION, beside], deadline
    )
    server = identity.read(who)
    timeline, sees_receiver, shares_storage = protocol.first_row(rest)
    if timeline:
        server = replace(server, timeline=int(timeline, 16))
    return Progress(server, 0, snapshots.read(snapshot), sees_receiver != "t", shares_storage == "t")


def position(conn: psycopg.Connection[Any]) -> Position:
    """Return a place that a standby reaches only after all that the primary has committed so far.

    Return `PRIMARY_ONLY` if the server withholds it. A transaction that is open on `conn` is not harmed.
    """
    in_transaction = conn.pgconn.transaction_status == protocol.INTRANS
    try:
        answer = ask(conn, b"savepoint syncpool_position;" + _POSITION if in_transaction else _POSITION)
    except psycopg.Error as error:
        if error.sqlstate not in identity.WITHHELD:
            raise
        if in_transaction:
            ask(conn, b"rollback to syncpool_position; release syncpool_position")
        return PRIMARY_ONLY
    if in_transaction:
        ask(conn, b"release syncpool_position")
    cluster, timeline, lsn, page, segment = protocol.first_row(answer)
    return Position(int(cluster), int(timeline, 16), end_of_last_record(int(lsn), int(page), int(segment)))


def flush_to(conn: psycopg.Connection[Any], token: Position) -> None:
    """Have a primary flush its WAL up to a position, and so send it. `conn` must have no transaction.

    A position may follow records that no commit has flushed, which a quiet server holds back for long.
    """
    ask(conn, _FLUSH % token.lsn)


def has_replayed(conn: Any, loan: Loan, token: Position) -> protocol.Exchange[bool]:
    """Ask a loan's standby whether it has reached a position."""
    if conn._pipeline:
        yield from conn._pipeline._sync_gen()
    if loan.pin:
        yield from loan.pin.renew(conn, loan)
    answer = yield from protocol.select(loan.session.pgconn, _BY_WAL)
    return is_reached(identity.read(answer), int(protocol.first_row(answer)[-2] or 0), token)


def is_reached(server: Identity, replayed: int, token: Position) -> bool:
    """Return whether a server that has replayed this much shows all that the token stands for."""
    is_same = server.refusal == identity.STANDBY and (server.cluster, server.timeline) == token[:2]
    return is_same and replayed >= token.lsn


def end_of_last_record(insert_lsn: int, page: int, segment: int) -> int:
    """Return where the last WAL record ends.

    At a boundary the insert position is past the next header, where an idle standby never gets.
    """
    if insert_lsn % segment == _SEGMENT_HEADER:
        return insert_lsn - _SEGMENT_HEADER
    return insert_lsn - _PAGE_HEADER if insert_lsn % page == _PAGE_HEADER else insert_lsn
