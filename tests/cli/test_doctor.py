import os
import socket

import psycopg
import pytest

from syncpool.cli.replication import replay_gap
from tests.testbed import PgBouncer, Relay

from ..helpers import backends, in_thread, until


@pytest.fixture
def doctor(cli):
    """Gives one check's finding, having seen that the exit code and the remedies agree with them all."""

    def call(check, *arguments):
        done = cli("doctor", *arguments, "--json")
        findings = {finding["check"]: finding for finding in done.json["findings"]}
        assert done.code == any(finding["status"] == "problem" for finding in findings.values())
        assert all(bool(each["remedy"]) == (each["status"] != "ok") for each in findings.values())
        return findings[check]

    return call


def test_a_fleet_that_is_too_large_is_given_the_size_that_fits(cli, doctor):
    done = cli("doctor", "--instances", 50, "--max-size", 100)
    assert done.code == 1
    assert "5,000 connections" in done.prose and "max_size=5 or less" in done.prose
    finding = doctor("connections", "--instances", 50, "--workers", 8)
    assert "Even max_size=1" in finding["remedy"] and "PgBouncer" in finding["remedy"]


@pytest.mark.parametrize(("size", "status"), [(297, "ok"), (298, "problem")])
def test_reserved_slots_are_not_the_fleets(doctor, size, status):
    assert doctor("connections", "--max-size", size)["status"] == status


@pytest.mark.parametrize("scope", ["role app", "database shop"])
def test_the_limits_of_roles_and_databases_count(doctor, server, app, scope):
    server.sql(f"alter {scope} connection limit 7")
    finding = doctor("connections", app, "--workers", 2)
    assert (finding["status"], finding["data"]["max_size_that_fits"]) == ("problem", 3)
    assert scope.split()[1] in finding["summary"]


def test_a_superuser_is_told_of_a_limit_that_binds_others(doctor, server, app):
    server.sql("alter database shop connection limit 7")
    assert doctor("connections", "shop")["status"] == "advice"


def test_other_roles_sessions_are_counted_without_pg_monitor(doctor, server, app):
    with psycopg.connect(server.conninfo()):
        finding = doctor("connections", app, "--max-size", 297)
    assert finding["status"] == "advice" and "Other roles hold" in finding["summary"]


@pytest.mark.parametrize(("gigabytes", "status"), [(4, "ok"), (2, "advice"), (1, "problem")])
def test_memory_is_shown_with_its_assumptions(doctor, gigabytes, status):
    finding = doctor("memory", "--max-size", 100, "--memory-gb", gigabytes)
    assert finding["status"] == status and "assuming 10 MB each" in finding["summary"]
    assert finding["data"]["total_bytes"] == (32 + 100 * 10 + 100 * (4 + 2 * 4)) * 2**20


def test_a_session_idle_in_a_transaction_is_named_and_its_query_is_not(cli, doctor, server):
    assert doctor("idle_in_transaction")["status"] == "ok"
    with psycopg.connect(server.conninfo()) as conn:
        conn.execute("select 'hunter2'")
        assert doctor("idle_in_transaction")["status"] != "problem"
        finding = doctor("idle_in_transaction", "--max-age", 0)
        assert finding["status"] == "problem" and f"({conn.info.backend_pid})" in finding["remedy"]
        assert "hunter2" not in cli("doctor", "--json").out


def test_the_oldest_snapshot_is_found(doctor, server):
    with psycopg.connect(server.conninfo()) as old, psycopg.connect(server.conninfo()) as new:
        for conn in (old, new):
            conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            conn.execute("select 1")
            server.sql("select pg_current_xact_id()")
        assert doctor("oldest_snapshot")["status"] == "ok"
        finding = doctor("oldest_snapshot", "--max-age", 0)
        assert (finding["status"], finding["data"]["holder"]["id"]) == ("problem", str(old.info.backend_pid))


def test_a_prepared_transaction_is_found_and_its_name_stays_text(cli, server):
    name = "\x1b]0;x\x07\x9b[/bold]:smile:"
    server.sql(f"begin; select pg_current_xact_id(); prepare transaction '{name}'")
    try:
        shown, as_json = cli("doctor", "--max-age", 0), cli("doctor", "--json")
    finally:
        server.sql(f"rollback prepared '{name}'")
    assert r"\x1b]0;x\x07\x9b[/bold]:smile:" in shown.out and "ROLLBACK PREPARED" in shown.prose
    assert not {"\x1b", "\x07", "\x9b"} & set(shown.out + as_json.out)


def test_unset_timeouts_are_only_advice(cli, doctor, server, app):
    assert (doctor("timeouts", app)["status"], cli("doctor", app).code) == ("advice", 0)
    server.sql("alter role app set statement_timeout = '1min'")
    assert "statement_timeout" not in doctor("timeouts", app)["remedy"]
    server.sql("alter role app set idle_in_transaction_session_timeout = '1min'")
    assert doctor("timeouts", app)["status"] == "ok"


def test_without_pg_monitor_it_says_what_it_could_not_see(doctor, server, app):
    with psycopg.connect(server.conninfo()) as conn:
        conn.execute("select pg_current_xact_id()")
        for check in ("idle_in_transaction", "oldest_snapshot"):
            finding = doctor(check, app, "--max-age", 0)
            assert finding["status"] == "unseen" and "GRANT pg_monitor" in finding["remedy"]
        server.sql("grant pg_monitor to app")
        assert doctor("idle_in_transaction", app, "--max-age", 0)["status"] == "problem"


def test_a_refused_view_costs_only_the_checks_that_need_it(cli, doctor, server, app):
    with psycopg.connect(server.conninfo(dbname="shop"), autocommit=True) as conn:
        conn.execute("revoke select on pg_prepared_xacts from public")
        assert "permission denied" in doctor("oldest_snapshot", app)["summary"]
        conn.execute("revoke select on pg_stat_activity from public")
        assert "could not check connections" in cli("doctor", app).complaint


def test_a_connect_is_compared_with_a_round_trip(doctor, server):
    with Relay((server.host, server.port), delay=0.012) as relay:
        finding = doctor("connect_cost", server.conninfo(port=relay.port))
    assert finding["status"] == "advice" and "nearer the server" in finding["remedy"]
    assert finding["data"].keys() == {"connect_ms", "round_trip_ms"}


def test_it_needs_only_one_slot(doctor, server, app):
    server.sql("alter role app connection limit 1")
    assert doctor("connect_cost", app, "--max-size", 1)["data"]["connect_ms"] > 0


def test_it_writes_nothing(doctor, small_server):
    next_xid = "select pg_snapshot_xmax(pg_current_snapshot())::text"
    small_server.alter(autovacuum="off")
    before = small_server.sql(next_xid)
    assert doctor("server_role", small_server.conninfo())["status"] == "ok"
    assert small_server.sql(next_xid) == before


@pytest.mark.parametrize("mode", ["session", "transaction", "statement"])
def test_a_pooler_is_detected_and_takes_the_fleets_connections(doctor, server, mode):
    assert doctor("pooler")["data"] == {"detected": False}
    with PgBouncer(server, mode) as bouncer:
        assert doctor("pooler", bouncer.conninfo())["data"] == {"detected": True}
        finding = doctor("connections", bouncer.conninfo(), "--instances", 500)
    assert finding["status"] == "unseen" and "max_client_conn above 5,000" in finding["remedy"]


@pytest.mark.long
def test_lag_is_not_the_age_of_the_last_commit(doctor, pair):
    age = "select now() - pg_last_xact_replay_timestamp() > '1 s'"
    until(lambda: pair.standby.sql(age)[0][0])
    finding = doctor("replica_lag", pair.primary.conninfo(), "--max-lag", 1)
    assert finding["status"] == "ok" and len(finding["data"]["replicas"]) == 1
    assert doctor("replica_lag", pair.standby.conninfo(), "--max-lag", 1)["status"] == "unseen"
    assert doctor("server_role", pair.standby.conninfo())["data"]["standby"]

    pair.primary.sql("create role plain login password 'sesame'")
    pair.catch_up()
    for server in pair.servers:
        finding = doctor("replica_lag", server.conninfo(user="plain", password="sesame"))
        assert finding["status"] == "unseen" and "Without pg_monitor" in finding["summary"]


def test_a_replica_that_does_not_replay_is_a_problem_from_both_ends(doctor, pair):
    pair.standby.alter(recovery_min_apply_delay="1h")
    pair.standby.stop()
    pair.standby.start()
    pair.primary.sql("insert into t values (1)")
    pair.primary.sql("insert into t select generate_series(2, 5000)")
    until(lambda: pair.primary.sql("select 1 from pg_stat_replication where flush_lsn - replay_lsn > 2^17"))
    for server in pair.servers:
        finding = doctor("replica_lag", server.conninfo(), "--max-lag", 0.1)
        assert finding["status"] == "problem" and "behind" in finding["summary"]
    pair.standby.sql("select pg_wal_replay_pause()")
    assert (
        "pg_wal_replay_resume" in doctor("replica_lag", pair.standby.conninfo(), "--max-lag", 0.1)["remedy"]
    )


@pytest.mark.parametrize("target", [2**20, 2**20 + 8], ids=["at a page boundary", "inside a page"])
@pytest.mark.parametrize("gap", [0, 40, 2**16])
def test_no_gap_is_too_small_to_count(target, gap):
    assert replay_gap({"received": target, "replayed": target - gap}, target) == gap


def test_a_replica_that_is_cut_off_is_never_called_well(doctor, pair):
    primary, standby = pair.servers
    with Relay((primary.host, primary.port)) as relay:
        standby.alter(primary_conninfo=primary.conninfo(port=relay.port, application_name="far"))
        until(
            lambda: primary.sql(
                "select 1 from pg_stat_replication where application_name = 'far' and replay_lsn > '0/0'"
            )
        )
        relay.freeze()
        primary.sql("insert into t values (1)")
        assert doctor("replica_lag", primary.conninfo(), "--max-lag", 0.1)["status"] == "problem"
        assert doctor("replica_lag", standby.conninfo())["status"] == "unseen"
    until(lambda: not standby.sql("select 1 from pg_stat_wal_receiver where status = 'streaming'"))
    assert "not streaming" in doctor("replica_lag", standby.conninfo(), "--max-lag", 0.1)["summary"]
    primary.sql("select pg_create_physical_replication_slot('gone')")
    assert doctor("replica_lag", primary.conninfo(), "--max-lag", 0.1)["data"]["inactive_slots"] == ["gone"]


def test_worker_with_no_free_session_is_pointed_out(doctor, server, app, make_pool):
    pool, worker = make_pool(name="shop", max_size=2), f"{socket.gethostname()}:{os.getpid()}"
    with psycopg.connect(server.conninfo(application_name="shop@other:7")), pool.connection() as stuck:
        stuck.execute("select pg_advisory_xact_lock(1)")
        pool.query("select 1")
        assert doctor("workers", "--max-size", 2, "--max-age", 0.001)["status"] == "ok"
        wait = in_thread(pool.query, "select pg_advisory_xact_lock(1)")
        until(lambda: backends(server, "wait_event = 'advisory'"))
        finding = doctor("workers", "--max-size", 2, "--max-age", 0.001)
        assert finding["status"] == "problem" and "other:7" not in finding["summary"]
        assert f'{worker} has no free session in pool "shop": 1 busy and 1 idle in' in finding["summary"]
        assert {each["worker"]: each["sessions"] for each in finding["data"]["pools"]} == {
            worker: 2,
            "other:7": 1,
        }
        assert doctor("workers", "--max-size", 3, "--max-age", 0.001)["status"] == "advice"
        assert doctor("workers", app)["status"] == "unseen"
    wait()
