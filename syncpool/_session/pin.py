"""Keeps a loan behind a transaction pooler on the server that was measured."""

from __future__ import annotations

from collections.abc import Callable

import psycopg

from ..events import CloseReason
from .connection import PooledConnection
from .pinning import Pin, Question
from .protocol import NoAnswer
from .session import lent_session

_STARTED = b"select extract(epoch from pg_catalog.pg_postmaster_start_time())"
_IF_REPLAYED = b"select (%s where pg_catalog.pg_last_wal_replay_lsn() - '0/0' >= %%d)" % _STARTED


def pin(conn: PooledConnection, accepts: Callable[[str], bool], replayed: int, deadline: float) -> bool:
    """Keep a loan's transactions on a server that `accepts`. Return False if the first can't go there.

    `accepts` is given the start time of the server that answered, as in `Identity.started`. It is given
    an empty string if the server is short of the WAL position `replayed`, as it may be after a crash.
    """
    session, select = lent_session(conn), _IF_REPLAYED % replayed if replayed else _STARTED
    # A transaction of its own leaves the borrower's free to choose its isolation level and snapshot.
    question = Question(select, (b"begin isolation level read committed", select, b"commit"))
    try:
        return Pin(conn, session, question, accepts).take(deadline)
    except NoAnswer:
        return False
    except psycopg.Error as error:
        session.invalidate(CloseReason.LOST if session.is_lost else CloseReason.CHECK_FAILED, error)
        return False
    except BaseException:
        session.invalidate(CloseReason.INTERRUPTED)
        raise
