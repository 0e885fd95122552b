"""The doctor's checks of what sessions are doing. None shows a query's text, which may hold a secret."""

from __future__ import annotations

from .._connect.naming import SESSION_NAME
from .findings import GRANT, Finding, Inspection, Status
from .link import Row
from .output import counted, duration

#: Between two statements, any transaction is idle for a moment.
MOMENT = 1.0
#: A snapshot's age in transactions, at which it deserves advice and at which it is a problem.
OLD_XIDS, TOO_OLD_XIDS = 100_000, 10_000_000
#: A snapshot is a problem at this many times `max_age`.
TOO_OLD = 10

_IDLE = """
select pid, usename as role, application_name as application,
    extract(epoch from clock_timestamp() - state_change)::float seconds
from pg_stat_activity where state like 'idle in transaction%' order by seconds desc
"""
_BY_NAME = """
select application_name as name, count(*) sessions, count(*) - count(state) hidden,
    count(*) filter (where state = 'active') busy,
    count(*) filter (where state like 'idle in transaction%') in_transaction,
    extract(epoch from clock_timestamp() - max(coalesce(xact_start, state_change)))::float seconds
from pg_stat_activity where coalesce(backend_type, 'client backend') = 'client backend'
group by 1 order by sessions desc, 1
"""
# VACUUM ignores the snapshots of other VACUUMs. A standby's feedback shows as its WAL sender's snapshot.
_HOLDERS = """
select case when backend_type = 'walsender' or datid is null then 'standby' else 'session' end kind,
    pid::text id, usename as role, greatest(age(backend_xmin), age(backend_xid)) transactions,
    extract(epoch from clock_timestamp() - xact_start)::float seconds
from pg_stat_activity
where coalesce(backend_xmin, backend_xid) is not null and pid <> pg_backend_pid() and usesysid is not null
    and pid not in (select pid from pg_stat_progress_vacuum)
union all
select 'prepared transaction', gid, owner, age(transaction), extract(epoch from clock_timestamp() - prepared)
from pg_prepared_xacts
union all
select 'replication slot', slot_name, null, greatest(age(xmin), age(catalog_xmin)), null
from pg_replication_slots where coalesce(xmin, catalog_xmin) is not null
order by transactions desc, seconds desc nulls last
"""
_RELEASE = {
    "session": "Let it finish, or end it: SELECT pg_terminate_backend({id}). Keep transactions short.",
    "standby": "End the long query on that standby, or turn off its hot_standby_feedback.",
    "prepared transaction": "Finish it with COMMIT PREPARED or ROLLBACK PREPARED.",
    "replication slot": "Bring its consumer up to date, or drop it with pg_drop_replication_slot().",
}


def idle_in_transaction(inspection: Inspection) -> Finding:
    sessions = inspection.link.rows(_IDLE)
    data = {"count": len(sessions), "sessions": sessions[:10]}
    summary = f"No session {'' if inspection.privileged else 'of this role '}is idle in a transaction."
    unseen = "" if inspection.privileged else " Without pg_monitor, other roles' sessions could not be seen."
    if sessions:
        first = sessions[0]
        program = f', application "{first["application"]}"' if first["application"] else ""
        summary = (
            f"{counted(len(sessions), 'session')} idle in a transaction. The longest, for "
            f'{duration(first["seconds"])}, is pid {first["pid"]} (role "{first["role"]}"{program}).'
        )
        if first["seconds"] >= min(MOMENT, inspection.max_age):
            remedy = (
                "Commit before slow work outside the database, and set idle_in_transaction_session_timeout. "
                f"To free its locks now: SELECT pg_terminate_backend({first['pid']})."
            )
            status: Status = "problem" if first["seconds"] >= inspection.max_age else "advice"
            return Finding(status, summary + unseen, remedy, data)
    if unseen:
        return Finding("unseen", summary + unseen, GRANT, data)
    return Finding("ok", summary, None, data)


def workers(inspection: Inspection) -> Finding:
    """Group sessions by the pool and process in their names, and point out those with none to spare."""
    named = [(SESSION_NAME.fullmatch(row.pop("name") or ""), row) for row in inspection.link.rows(_BY_NAME)]
    pools: list[Row] = [match.groupdict() | row for match, row in named if match]
    taken = [pool for pool in pools if pool["busy"] + pool["in_transaction"] == pool["sessions"]]
    lasting = [pool for pool in taken if pool["seconds"] >= min(MOMENT, inspection.max_age)]
    full = [pool for pool in taken if pool["sessions"] >= inspection.max_size]
    exhausted, data = [pool for pool in full if pool in lasting], {"pools": pools}
    summary = f"Sessions name {counted(len({pool['worker'] for pool in pools}), 'worker')}."
    if shown := exhausted or full or lasting:
        for pool in shown[:5]:
            summary += (
                f' Worker {pool["worker"]} has no free session in pool "{pool["pool"]}": '
                f"{pool['busy']} busy and "
                f"{pool['in_transaction']} idle in a transaction, for at least {duration(pool['seconds'])}."
            )
        summary += f" So it is with {len(shown) - 5} more." if shown[5:] else ""
        remedy = "In that process, pool.loans() and the log show which lines hold the connections."
        return Finding("problem" if exhausted else "advice", summary, remedy, data)
    if any(pool["hidden"] for pool in pools):
        return Finding("unseen", f"{summary} What other roles' are doing could not be seen.", GRANT, data)
    return Finding("ok", f"{summary} None is short of connections.", None, data)


def oldest_snapshot(inspection: Inspection) -> Finding:
    def severity(holder: Row) -> int:
        seconds, xids = (
            holder["seconds"] or -1,
            holder["transactions"],
        )  # a slot, or a hidden session, has no time
        if seconds >= TOO_OLD * inspection.max_age or xids >= TOO_OLD_XIDS:
            return 2
        return int(seconds >= inspection.max_age or xids >= OLD_XIDS)

    holder = max(inspection.link.rows(_HOLDERS), key=severity, default=None)
    if holder is None:
        return Finding("ok", "No snapshot holds back VACUUM.", None, {"holder": None})
    kind, data = holder["kind"], {"holder": holder}
    name = f"with pid {holder['id']}" if kind in ("session", "standby") else f'"{holder["id"]}"'
    age = "" if holder["seconds"] is None else f" and {duration(holder['seconds'])}"
    summary = (
        f"The oldest snapshot that holds back VACUUM is {counted(holder['transactions'], 'transaction')}"
        f"{age} old, and belongs to the {kind} {name}."
    )
    if not inspection.privileged:
        summary += " Without pg_monitor, how long other roles' transactions have run could not be seen."
    if level := severity(holder):
        return Finding("problem" if level == 2 else "advice", summary, _RELEASE[kind].format(**holder), data)
    return (
        Finding("ok", summary, None, data)
        if inspection.privileged
        else Finding("unseen", summary, GRANT, data)
    )


def timeouts(inspection: Inspection) -> Finding:
    wanted = {"statement_timeout": "30s", "idle_in_transaction_session_timeout": "30s"}
    names = [*wanted, "lock_timeout", "transaction_timeout"]
    (data,) = inspection.link.rows("select " + ", ".join(f"current_setting('{n}', true) {n}" for n in names))
    shown = [f"{name} is {'unset' if value == '0' else value}" for name, value in data.items() if value]
    summary = f"For this role and database, {', '.join(shown)}."
    unset = {name: value for name, value in wanted.items() if data[name] == "0"}
    # transaction_timeout, new in PostgreSQL 17, bounds all that the others do.
    if not unset or data["transaction_timeout"] not in (None, "0"):
        return Finding("ok", summary, None, data)
    remedy = (
        f"A stuck caller can keep its connection for ever. Unless the pool sets them already, give it "
        f"settings={unset}, or use ALTER ROLE ... SET."
    )
    return Finding("advice", summary, remedy, data)
