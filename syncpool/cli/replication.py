"""The doctor's check of replica lag: note a position in the WAL, and see whether it is replayed in time.

The age of the last replayed commit won't do, since it grows while the primary is idle. Nor will comparing
what a standby has received with what it has replayed, since those agree on one that is cut off.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from .._connect.server import WITHHELD
from .._routing.lag import bytes_behind
from .findings import GRANT, Finding, Inspection
from .link import Refused, Row
from .output import amount, counted, duration

# A logical subscriber has a database, and a backup or an archiver replays nothing.
_REPLICAS = """
select r.application_name as name, host(r.client_addr) address, r.replay_lsn - '0/0' replayed
from pg_stat_replication r join pg_stat_activity a using (pid)
where a.datid is null and r.replay_lsn is not null
"""
_STANDBY = """
select pg_last_wal_receive_lsn() - '0/0' received, pg_last_wal_replay_lsn() - '0/0' replayed,
    pg_is_wal_replay_paused() paused, pid is not null and coalesce(status = 'streaming', true) streaming,
    extract(epoch from clock_timestamp() - last_msg_receipt_time)::float silent_seconds,
    (select setting::float / 1000 from pg_settings where name = 'wal_receiver_timeout') timeout
from (select) one left join pg_stat_wal_receiver on true
"""
_CATCH_UP = (
    "Look on the standby for paused replay, recovery_min_apply_delay, a long query that blocks replay, or a "
    "slow disk or link. Until then, read from the primary."
)
_HIDDEN_TIMELINE = (
    "A Router whose role lacks pg_read_all_stats uses no replica for about checkpoint_timeout (5 minutes by "
    "default) after each failover."
)
_GRANT_FOR_ROUTER = "For a Router's role: GRANT pg_read_all_stats TO <role>."


def replica_lag(inspection: Inspection) -> Finding:
    return _on_standby(inspection) if inspection.standby else _on_primary(inspection)


def _on_primary(inspection: Inspection) -> Finding:
    link = inspection.link
    absent = link.rows(
        "select slot_name from pg_replication_slots where slot_type = 'physical' and not active"
    )
    try:
        target = link.rows("select pg_current_wal_flush_lsn() - '0/0' lsn")[0]["lsn"]
        rows = _watch(inspection, _REPLICAS, lambda row: not replay_gap(row, target))
    except Refused as error:
        if not absent or error.sqlstate not in WITHHELD:
            raise
        target, rows = 0, []  # the slots are still a problem to report
    replicas = [
        {"name": r["name"], "address": r["address"], "behind_bytes": replay_gap(r, target)} for r in rows
    ]
    slots = [row["slot_name"] for row in absent]
    data = {"replicas": replicas, "inactive_slots": slots}
    faults = [
        f'Replica "{each["name"]}" ({each["address"] or "local"}) is more than {inspection.max_lag:g} s and '
        f"{amount(each['behind_bytes'])} behind."
        for each in replicas
        if each["behind_bytes"]
    ]
    remedies = [_CATCH_UP] if faults else []
    if slots:
        faults.append(f"No replica is connected to these slots, for which WAL is kept: {', '.join(slots)}.")
        remedies.append("Start the slot's replica, or drop the slot with pg_drop_replication_slot().")
    if faults:
        return Finding("problem", " ".join(faults), " ".join(remedies), data)
    if not inspection.privileged and link.rows("select pid from pg_stat_replication where state is null"):
        summary = f"Without pg_monitor, the replicas' positions could not be seen. {_HIDDEN_TIMELINE}"
        return Finding("unseen", summary, f"{GRANT} {_GRANT_FOR_ROUTER}", data)
    if not replicas:
        return Finding("ok", "No replica is connected.", None, data)
    summary = (
        f"{counted(len(replicas), 'replica')} connected, and none more than {inspection.max_lag:g} s behind."
    )
    return Finding("ok", summary, None, data)


def _on_standby(inspection: Inspection) -> Finding:
    target = inspection.link.rows(_STANDBY)[0]["received"] or 0
    (row,) = _watch(inspection, _STANDBY, lambda row: row["streaming"] and not replay_gap(row, target))
    behind, silence = replay_gap(row, target), row["silent_seconds"]
    data = {"behind_bytes": behind, **{key: row[key] for key in ("paused", "streaming", "silent_seconds")}}
    if row["paused"]:
        summary = f"Replay is paused, with {amount(behind)} received and not replayed."
        return Finding("problem", summary, "Run SELECT pg_wal_replay_resume().", data)
    # A standby asks an idle primary for a sign of life after half of wal_receiver_timeout.
    if not row["streaming"] or 0 < 0.75 * row["timeout"] < (silence or 0):
        summary = "This standby is not streaming from a primary, so its data may be of any age."
        remedy = "Check the primary, the link to it and primary_conninfo. The standby's log has the cause."
        return Finding("problem", summary, remedy, data)
    if behind:
        summary = (
            f"Replay is more than {inspection.max_lag:g} s and {amount(behind)} behind what has arrived."
        )
        return Finding("problem", summary, _CATCH_UP, data)
    summary = "This standby keeps up with what it receives, but only the primary knows whether that is all. "
    if silence is None:
        summary += "Without pg_monitor, when it last heard from the primary could not be seen."
        summary += "" if inspection.privileged else f" {_HIDDEN_TIMELINE}"
    else:
        summary += f"It last heard from the primary {duration(silence)} ago."
    return Finding("unseen", summary, "Run this against the primary, which measures each replica.", data)


def _watch(inspection: Inspection, query: str, is_well: Callable[[Row], bool]) -> list[Row]:
    deadline = time.perf_counter() + inspection.max_lag
    while True:
        is_last = time.perf_counter() >= deadline
        rows = inspection.link.rows(query)
        if is_last or all(map(is_well, rows)):
            return rows
        time.sleep(0.05)


def replay_gap(replica: Row, target: int) -> int:
    """Return the bytes of WAL from a row's ``replayed`` column to `target`. NULL means none is replayed."""
    return bytes_behind(int(replica["replayed"] or 0), target)
