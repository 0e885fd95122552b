"""The pool follows the primary, on real servers."""

import logging
import os
import subprocess
import time

import psycopg
import pytest

from syncpool import ConnectionPool, ConnectionRejected, FailoverPool, PoolTimeout
from syncpool._connect.naming import signed
from syncpool._connect.server import _QUESTIONS
from tests.testbed import Relay, new_local_server
from tests.testbed.names import NAME
from tests.testbed.programs import program

from ..helpers import backends, closes, in_thread, one, sleeping, until
from .helpers import BRISK, NEVER, port_of, use_through_checks, writes_reach


@pytest.mark.long
def test_name_moves_to_a_promoted_standby_while_the_old_primary_stays_up(pair, names, follow, caplog):
    old, new = pair.servers
    pool = follow(names.conninfo(old), min_size=3, open=True, name="shop")
    assert port_of(pool) == old.port
    pair.promote()
    names.point(new)
    writes_reach(pool, new)
    until(lambda: not backends(old))
    [move] = until(lambda: pool.moves)
    assert move.from_server == f"{NAME}:{names.port} ({names.address(old)})"
    assert move.to_server == f"{NAME}:{names.port} ({names.address(new)})"
    assert move.message == "the name or conninfo has moved; timeline 2 replaces 1"
    line = f"pool 'shop': failover from {move.from_server} to {move.to_server}: {move.message}"
    assert caplog.record_tuples == [("syncpool", logging.WARNING, signed(line))]
    assert pool.metrics().failovers == 1


@pytest.mark.long
def test_old_primary_returns_as_a_standby_and_the_name_moves_late(pair, names, follow):
    old, new = pair.servers
    pool = follow(names.conninfo(old), open=True)
    old.stop()
    pair.promote()
    pair.restore_standby(copy=False)
    with pytest.raises(PoolTimeout, match=r"no server takes writes: .* is a standby"):
        port_of(pool, timeout=2)
    names.point(new)
    writes_reach(pool, new)
    assert "the old server is a standby" in until(lambda: pool.moves)[0].message


def test_primary_in_a_host_list_is_made_read_only_in_place(pair, follow):
    old, new = pair.servers
    pool = follow(pair.conninfo(), min_size=3, check_interval=NEVER, ping_after=NEVER, open=True)
    old.alter(default_transaction_read_only="on")
    pair.promote()
    writes_reach(pool, new)
    assert pool.metrics().failovers == 1


@pytest.mark.long
def test_reads_alone_notice_a_server_made_read_only_and_wait_until_it_is_writable(pair, follow):
    pool = follow(pair.conninfo(), check_interval=BRISK, ping_after=NEVER, open=True)
    pair.primary.alter(default_transaction_read_only="on")
    with pytest.raises(PoolTimeout, match=r"is read-only; .* is a standby"):
        until(lambda: not pool.query("select 1", timeout=2))
    pair.primary.alter(default_transaction_read_only="off")
    writes_reach(pool, pair.primary)
    assert pool.moves == []


def test_primary_is_killed_and_the_standby_promoted(pair, follow):
    pool = follow(pair.conninfo(), min_size=3, check_interval=NEVER, timeout=30, open=True)
    pair.primary.stop("immediate")
    writer = in_thread(port_of, pool)
    until(lambda: pool.metrics().connect_errors)
    pair.promote()
    assert writer() == pair.primary.port
    assert "can't be reached" in until(lambda: pool.moves)[0].message


def test_function_that_gives_the_conninfo_is_followed(pair, follow):
    pool = follow(lambda: pair.primary.conninfo(), check_interval=BRISK, open=True)
    pair.promote()
    writes_reach(pool, pair.primary)
    assert pool.metrics().failovers == 1


def test_address_that_comes_to_lead_elsewhere_is_a_failover(pair, follow):
    with Relay((pair.primary.host, pair.primary.port)) as proxy:
        pool = follow(pair.primary.conninfo(port=proxy.port), open=True)
        with pool.connection():
            pair.promote()
            proxy.upstream = (pair.primary.host, pair.primary.port)
            assert port_of(pool) == pair.primary.port
        assert {port_of(pool) for _ in range(5)} == {pair.primary.port}
        assert [move.message for move in until(lambda: pool.moves)] == ["timeline 2 replaces 1"]
        pool.close()


@pytest.mark.long
def test_server_that_stops_answering_is_left_for_another_in_the_list(server, table, follow, relay):
    with new_local_server() as other:
        other.sql(f"alter role postgres password '{server.password}'; create table t (id int)")
        both = server.conninfo(host="127.0.0.1,127.0.0.1", port=f"{relay.port},{other.port}")
        pool = follow(both, ping_after=0, timeout=20)
        assert port_of(pool) == server.port
        relay.hang_new = True
        relay.freeze()
        assert port_of(pool) == other.port
        assert "stopped answering" in until(lambda: pool.moves)[0].message
        pool.close()
        relay.drop()


@pytest.mark.long
def test_pool_that_has_sat_idle_checks_before_it_lends(pair, names, follow):
    pool = follow(names.conninfo(pair.primary), check_interval=BRISK, ping_after=NEVER, open=True)
    port_of(pool)

    def has_stopped_checking():
        before = names.lookups
        time.sleep(10 * BRISK)
        return names.lookups == before

    until(has_stopped_checking)
    pair.promote()
    names.point(pair.primary)
    assert port_of(pool) == pair.primary.port


def test_higher_timeline_wins_where_both_take_writes(pair, follow):
    running = follow(pair.conninfo(), check_interval=BRISK, open=True)
    pair.promote()
    assert port_of(follow(pair.conninfo())) == pair.primary.port
    writes_reach(running, pair.primary)


@pytest.mark.long
def test_name_that_flaps_back_is_not_followed_unless_an_operator_forces_it(pair, names, follow, caplog):
    old, new = pair.servers
    pool = follow(names.conninfo(old), check_interval=BRISK, open=True)
    pair.promote()
    names.point(new)
    writes_reach(pool, new)
    names.point(old)
    until(lambda: port_of(pool) == new.port and "not following" in caplog.text)
    use_through_checks(pool, names, new)
    pool.reconnect()
    assert port_of(pool) == new.port
    new.stop()
    with pytest.raises(PoolTimeout, match=r"is on timeline 1, behind the 2 .*reconnect\(force=True\)"):
        port_of(pool, timeout=2)
    new.start()
    writes_reach(pool, new)
    assert caplog.text.count("not following") == 1
    pool.reconnect(force=True)
    writes_reach(pool, old)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_remembers_the_timeline(pair, follow):
    old, new = pair.servers
    pair.promote()
    where = [new]
    pool = follow(lambda: where[0].conninfo(), open=True)
    if (child := os.fork()) == 0:
        try:
            where[0] = old
            port_of(pool, timeout=2)
        except PoolTimeout as error:
            os._exit(0 if "behind" in str(error) else 2)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_another_cluster_behind_the_name_is_followed_whatever_its_timeline(pair, names, follow):
    pair.promote()
    pool = follow(names.conninfo(pair.primary), check_interval=BRISK, open=True)
    with new_local_server() as green:
        green.sql(f"alter role postgres password '{pair.primary.password}'; create table t (id int)")
        names.point(green)
        writes_reach(pool, green)
        assert "another cluster" in until(lambda: pool.moves)[0].message


def test_server_that_withholds_the_wal_functions_is_followed_by_name(pair, names, follow):
    pair.primary.sql(
        "create role app login password 'app'; grant all on t to app;"
        "revoke execute on function pg_control_system() from public"
    )
    pair.catch_up()
    pool = follow(names.conninfo(pair.primary, user="app", password="app"), check_interval=BRISK)
    use_through_checks(pool, names, pair.primary)
    pair.promote()
    names.point(pair.primary)
    writes_reach(pool, pair.primary)


@pytest.mark.long
def test_loans_on_the_old_primary_get_their_grace_and_are_then_cut(pair, names, follow):
    old, new = pair.servers
    pool = follow(names.conninfo(old), check_interval=BRISK, grace=3)
    brief, stuck = pool.getconn(), pool.getconn()
    sleeper = in_thread(one, stuck, "select pg_sleep(600)")
    sleeping(old)
    pair.promote()
    names.point(new)
    until(lambda: pool.moves)  # with no checkout: loans alone keep the checks going
    assert one(brief, "select current_setting('port')::int") == old.port
    pool.putconn(brief)
    assert port_of(pool) == new.port
    with pytest.raises(psycopg.OperationalError, match="the pool ended this loan: the primary moved"):
        sleeper()
    pool.putconn(stuck)
    until(lambda: not backends(old))
    assert closes(pool)["cut"] == 1


@pytest.mark.long
def test_changing_answers_and_second_addresses_retire_nothing(pair, names, follow):
    primary, standby = pair.servers
    pool = follow(names.conninfo(primary), check_interval=BRISK, min_size=1, open=True)
    alias = names.new_address(primary)
    for answer in ([standby, primary], [primary, standby], [standby], [alias, primary], [alias], [primary]):
        names.point(*answer)
        use_through_checks(pool, names, primary)
        until(lambda: len(backends(primary)) == 1)
    assert (pool.moves, closes(pool)) == ([], {})


def test_callers_own_read_only_modes_retire_nothing(pair, names, follow):
    conninfo = names.conninfo(pair.primary)
    pool = follow(conninfo, check_interval=BRISK, min_size=1)
    read_only = {"default_transaction_read_only": "on"}
    for settings, first in [
        (None, "set transaction read only"),
        (None, "set default_transaction_read_only = on; commit"),
        (read_only, "select 1"),
    ]:
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction), pool.connection(settings=settings) as conn:
            conn.execute(first)
            conn.execute("insert into t values (1)")
        use_through_checks(pool, names, pair.primary, 2)
    readers = [
        follow(conninfo, ping_after=0, settings=read_only),
        follow(conninfo, ping_after=0, kwargs={"options": "-c default_transaction_read_only=on"}),
    ]
    for reader in readers:
        assert [reader.query("show transaction_read_only") for _ in range(3)] == [[("on",)]] * 3
    assert [closes(each) for each in (pool, *readers)] == [{}] * 3


def test_restart_is_no_failover(pair, follow):
    pool = follow(pair.conninfo(), min_size=2, open=True)
    pair.primary.stop()
    pair.primary.start()
    assert port_of(pool) == pair.primary.port
    assert pool.metrics().failovers == 0


def test_configure_never_runs_on_a_standby(pair, follow):
    seen = []
    pool = follow(pair.standby.conninfo(), configure=seen.append, timeout=1)
    with pytest.raises(PoolTimeout, match="is a standby"):
        pool.getconn()
    assert seen == []


def test_wrong_password_for_a_host_list_raises_at_once(pair, follow):
    with pytest.raises(ConnectionRejected, match="rejected the credentials") as caught:
        follow(pair.conninfo(password="hunter2"), timeout=60).getconn()
    assert "hunter2" not in str(caught.value)


def test_wrong_password_raises_at_once_with_a_member_down_and_is_not_repeated(pair, names, follow):
    pool = follow(names.conninfo(pair.primary, password="wrong"), check_interval=BRISK, timeout=60)
    names.point(pair.standby, pair.primary)
    pair.standby.stop()
    with pytest.raises(ConnectionRejected):
        pool.getconn()
    logins, lookups = names.relays[names.address(pair.primary)].links, names.lookups
    until(lambda: not pool.metrics().connecting)
    before = len(logins)
    until(
        lambda: (
            pool._handle.local().source.monitor.await_round(time.monotonic() + 30)
            or names.lookups > lookups + 3
        )
    )
    assert len(logins) == before


def test_passing_error_does_not_make_a_server_seem_another(server, follow, monkeypatch):
    pool = follow(server.conninfo(), open=True)
    with pool.connection(), monkeypatch.context() as patch:
        patch.setattr("syncpool._connect.server._QUESTIONS", (b"select 1/0", *_QUESTIONS[1:]))
        with pytest.raises(PoolTimeout, match="division by zero"):
            pool.getconn(timeout=1)
    assert pool.metrics().failovers == 0


def test_standby_is_recognised_where_serializable_is_the_default(pair, follow):
    pool = follow(pair.standby.conninfo(options="-c default_transaction_isolation=serializable"), timeout=1)
    with pytest.raises(PoolTimeout, match="is a standby"):
        pool.getconn()


def test_listener_can_write_the_failover_down(pair, follow):
    pool, ports = follow(pair.conninfo(), check_interval=BRISK, min_size=1, open=True), []
    pool.add_listener(lambda event: event.to_server and ports.append(port_of(pool)))
    pair.promote()
    writes_reach(pool, pair.primary)
    assert until(lambda: ports) == [pair.primary.port]


def test_run_takes_a_plain_pool_off_a_standby(pair, names):
    with ConnectionPool(names.conninfo(pair.standby), open=True) as pool:
        names.point(pair.primary)
        pool.run(lambda conn: conn.execute("insert into t values (1)"))
    assert pair.primary.sql("select id from t") == [(1,)]


def test_tls_and_the_password_file_see_the_name(pair, names, follow, tmp_path):
    server = pair.primary
    key, certificate = server.data / "server.key", server.data / "server.crt"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={NAME}"]
    command = [program("openssl", "openssl"), *request, "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    for path in (key, certificate):
        os.chown(path, server.data.stat().st_uid, -1)
    server.stop()
    server.configure(ssl="on")
    server.start()
    passfile = tmp_path / "pgpass"
    passfile.write_text(f"{NAME}:*:*:*:{server.password}\n")
    passfile.chmod(0o600)
    tls = {"sslmode": "verify-full", "sslrootcert": certificate, "passfile": passfile, "password": None}
    pool = follow(names.conninfo(server, **tls))
    assert pool.query("select ssl from pg_stat_ssl where pid = pg_backend_pid()") == [(True,)]


@pytest.mark.parametrize(
    ("conninfo", "options", "complaint"),
    [
        ("", {"check_interval": 0}, "check_interval must be more than 0"),
        ("", {"grace": -1}, "grace must be"),
        ("", {"check_intervl": 1}, "argument 'check_intervl'"),
        ("target_session_attrs=standby", {}, "uses only the primary"),
        ("host=a,b,c port=1,2", {}, "as long as one another"),
    ],
)
def test_bad_options_are_named(conninfo, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        FailoverPool(conninfo, **options)
