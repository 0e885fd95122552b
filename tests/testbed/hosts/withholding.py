"""Makes a primary, and so its standbys, withhold the WAL functions. This can't be undone."""

from __future__ import annotations

from collections.abc import Iterable

from ..server import Server

_OF_PRIMARY = ("pg_current_wal_lsn", "pg_current_wal_flush_lsn", "pg_current_wal_insert_lsn")
_OF_STANDBY = ("pg_last_wal_receive_lsn", "pg_last_wal_replay_lsn")
WAL_FUNCTIONS = (*_OF_PRIMARY, *_OF_STANDBY)


def revoke(primary: Server, functions: Iterable[str] = WAL_FUNCTIONS) -> None:
    """Leave the functions to superusers."""
    primary.sql(f"revoke execute on function {', '.join(functions)} from public")


def imitate_aurora(primary: Server, *, logical: bool = False) -> None:
    """Have the functions fail as Aurora's do. With `logical` as its wal_level, the writer's still work.

    Where nothing is published about a function that a standby needs, it is taken to fail too.
    """
    lsn, timelines = "pg_lsn", "table (timeline_id int, min_recovery_end_timeline int)"
    receiver = "table (pid int, status text, received_tli int, last_msg_receipt_time timestamptz)"
    unsupported = dict.fromkeys(_OF_STANDBY, lsn) | {
        "pg_control_recovery": timelines,
        "pg_is_wal_replay_paused": "bool",
        "pg_stat_get_wal_receiver": receiver,
    }
    statements = ["set allow_system_table_mods = on"]
    for name, result in unsupported.items():
        message = f"Function {name}() is currently not supported for Aurora"
        statements += _failing(name, result, "0A000", message)
    if not logical:
        for name, result in (dict.fromkeys(_OF_PRIMARY, lsn) | {"pg_control_checkpoint": timelines}).items():
            statements += _failing(name, result, "55000", "wal_level must be set to 'logical'")
    statements += [
        "alter view pg_catalog.pg_stat_wal_receiver rename to real_pg_stat_wal_receiver",
        "create view pg_catalog.pg_stat_wal_receiver as select * from pg_stat_get_wal_receiver()",
        "grant select on pg_catalog.pg_stat_wal_receiver to public",
        "create function pg_catalog.aurora_version() returns text language sql as $$select '15.4.0'$$",
    ]
    primary.sql(";".join(statements))


def _failing(name: str, result: str, sqlstate: str, message: str) -> list[str]:
    # The server finds a built-in function's code by its OID, so it can't be replaced in place.
    body = f"begin raise sqlstate '{sqlstate}' using message = $m${message}$m$; end"
    return [
        f"alter function pg_catalog.{name}() rename to real_{name}",
        f"create function pg_catalog.{name}() returns {result} language plpgsql as $${body}$$",
    ]
