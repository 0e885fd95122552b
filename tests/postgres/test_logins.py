"""Refused logins, steps of a connect that hang, and callers who wait for themselves."""

import gettext
import itertools
import os
import re
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psycopg
import pytest

from syncpool import ConnectionPool, ConnectionRejected, FailoverPool, PoolTimeout, Router, TooManyRequests
from syncpool._connect import refusals
from syncpool._runtime.clock import Clock
from tests.testbed import PgBouncer, Relay, new_local_server
from tests.testbed.programs import program
from tests.testbed.refuser import Refuser
from tests.testbed.server import free_port

from ..helpers import PATIENCE, backends, in_thread, stopped, until


@pytest.fixture(params=[ConnectionPool, FailoverPool, Router], ids=lambda cls: cls.__name__)
def make(request):
    """Makes a pool of each kind. A router's is the one for its primary."""
    with ExitStack() as stack:

        def make(conninfo, **options):
            replicas = [[]] if request.param is Router else []
            made = request.param(conninfo, *replicas, **{"min_size": 0, "max_size": 1, **options})
            stack.callback(made.close, 0)
            return made.pool if replicas else made

        yield make


@pytest.fixture
def release():
    """What hung calls wait for."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    home = tmp_path_factory.mktemp("tls")
    command = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-keyout", "key", "-out", "cert"]
    subprocess.run([program("openssl", "openssl"), *command], cwd=home, check=True, capture_output=True)
    return home


@pytest.fixture(scope="module")
def tls_server(certificate):
    with new_local_server() as server:
        owner = server.data.stat()
        for name in ("key", "cert"):
            (server.data / name).write_bytes((certificate / name).read_bytes())
            (server.data / name).chmod(0o600)
            os.chown(server.data / name, owner.st_uid, owner.st_gid)
        server.stop()
        server.configure(ssl="on", ssl_cert_file="cert", ssl_key_file="key")
        server.start()
        yield server


def refused(pool, cause=None):
    with pytest.raises(ConnectionRejected, match=cause) as caught:
        pool.getconn(timeout=PATIENCE)
    assert "can't be reached" not in str(caught.value)


def serves(pool):
    with suppress(PoolTimeout):
        return pool.query("select 1") == [(1,)]


def test_pgbouncer_that_wants_tls_is_a_refusal(make, tls_server):
    files = {"client_tls_key_file": tls_server.data / "key", "client_tls_cert_file": tls_server.data / "cert"}
    bouncer = PgBouncer(tls_server, client_tls_sslmode="require", **files)
    plain = bouncer.conninfo()
    bouncer.conninfo = lambda **overrides: tls_server.conninfo(
        port=bouncer.port, sslmode="require", **overrides
    )
    with bouncer:
        refused(make(plain, pooler="transaction"), "set sslmode=require.*SSL required")


def test_unmet_channel_binding_is_a_refusal(make, server):
    refused(make(server.conninfo(channel_binding="require")), "falls short of channel_binding")


def test_missing_service_file_is_a_refusal(make, server, monkeypatch):
    monkeypatch.setenv("PGSERVICEFILE", "/nonexistent")
    refused(make(server.conninfo(service="app")), "service file can't be used")


def test_bad_client_key_is_a_refusal_until_it_is_mended(make, tls_server, certificate, tmp_path):
    key = tmp_path / "key"
    pool = make(tls_server.conninfo(sslmode="require", sslcert=str(certificate / "cert"), sslkey=str(key)))
    refused(pool, "key can't be used.*not private key file")
    key.write_bytes((certificate / "key").read_bytes())
    key.chmod(0o666)
    refused(pool, "key can't be used.*world access")
    key.chmod(0o600)
    assert pool.query("select 1") == [(1,)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Endpoint ID is not specified. Either please upgrade", "which project"),
        ("connection is insecure (try using `sslmode=require`)", "only TLS"),
        ("This IP address 192.0.2.1 is not allowed to connect to this endpoint.", "client's address"),
        ("The password that was provided for the role app is wrong.", "the credentials"),
        ("This RDS proxy has no credentials for the role app.", "the credentials"),
        ("This RDS Proxy requires TLS connections.", "only TLS"),
        ("Tenant or user not found", "which project"),
        ("(ENOTFOUND) tenant/user postgres.abc not found", "which project"),
        ("your trial has ended", "the server refused the login.*your trial has ended"),
    ],
)
def test_refusal_of_a_provider_is_named(make, server, text, cause):
    with Refuser(text) as refuser:
        refused(make(server.conninfo(port=refuser.port)), cause)


def test_refusal_in_another_language_costs_one_login(server):
    with Refuser("ユーザーのパスワード認証に失敗しました", "28P01") as refuser:
        with ConnectionPool(server.conninfo(port=refuser.port), min_size=0, max_size=1) as pool:
            refused(pool, "the server refused the login.*パスワード認証")
        assert len(refuser.logins) == 1


CATALOGS = sorted(Path("/usr/share/locale").glob("*/LC_MESSAGES/postgres-*.mo"))
PASSING = re.compile(
    "the database system is|sorry, too many clients|too many connections|remaining connection"
)
LASTING = re.compile(
    r".*authentication failed for|no pg_hba|pg_hba.conf rejects|permission denied for database"
    r'|(role|database) "%s" (does not exist|is not permitted to log in)'
)


@pytest.mark.parametrize("catalog", CATALOGS, ids=lambda path: path.parts[-3])
def test_each_of_the_servers_translations_is_told_apart(server, catalog):
    with catalog.open("rb") as file:
        translations = gettext.GNUTranslations(file)._catalog
    with Refuser("") as refuser:
        for english, refuser.text in translations.items():
            if PASSING.match(str(english)) or LASTING.match(str(english)):
                with pytest.raises(psycopg.OperationalError) as caught:
                    psycopg.connect(server.conninfo(port=refuser.port))
                is_passing = refusals.cause_of(caught.value) == refusals.TEMPORARY
                assert is_passing == bool(PASSING.match(english)), refuser.text


@pytest.mark.parametrize(
    ("text", "sqlstate"),
    [
        ("データベースシステムは起動処理中です", "57P03"),
        ("désolé, trop de clients sont déjà connectés", "53300"),
        ("out of shared memory", "53200"),
        ("terminating connection due to administrator command", "57P01"),
        ("Couldn't connect to compute node", "XX000"),
        ("Control plane request failed", "XX000"),
        ("Max client connections reached", "XX000"),
        ("connection to database not available", "XX000"),
        ("too many failures, new connections are temporarily blocked", "XX000"),
        ("The IAM authentication failed because of too many competing requests.", "28000"),
    ],
)
def test_passing_trouble_is_waited_out(make, server, text, sqlstate):
    with Refuser(text, sqlstate) as refuser, Relay(("127.0.0.1", refuser.port)) as relay:
        pool = make(server.conninfo(port=relay.port))
        caller = in_thread(pool.query, "select 1", timeout=PATIENCE)
        until(lambda: caller.done() or pool.metrics().connect_errors >= 3)
        assert len(refuser.logins) <= pool.metrics().connect_errors + 3
        relay.upstream = (server.host, server.port)
        assert caller() == [(1,)]


@pytest.fixture(scope="module")
def german():
    """A server with a role `app`. It speaks German, if it was built with its translations."""
    with new_local_server() as server:
        server.sql("create role app login password 'app'")
        server.stop()
        locales = server.home / "locales"
        locales.mkdir()
        (locales / "de_DE.UTF-8").symlink_to("/usr/lib/locale/C.utf8")  # translations go by the name alone
        server.configure(lc_messages="de_DE.UTF-8")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LOCPATH", str(locales))
            server.start()
        yield server


def test_wrong_password_in_german_is_a_refusal(make, german):
    refused(make(german.conninfo(password="it's \\ wrong")), "Passwort|rejected the credentials")
    refused(make(german.conninfo(dbname="missing")), "existiert nicht|does not exist")


def test_full_server_in_german_is_waited_out(make, german):
    german.sql("alter role app connection limit 0")
    pool = make(german.conninfo(user="app", password="app"))
    caller = in_thread(pool.query, "select 1", timeout=PATIENCE)
    until(lambda: caller.done() or pool.metrics().connect_errors >= 4)
    german.sql("alter role app connection limit -1")
    assert caller() == [(1,)]


def test_pgbouncer_that_is_full_is_waited_out(make, server):
    with PgBouncer(server, max_client_conn=1) as bouncer:
        pool = make(bouncer.conninfo(), pooler="transaction")
        with until(lambda: attempt(psycopg.connect, bouncer.conninfo())):
            caller = in_thread(pool.query, "select 1", timeout=PATIENCE)
            until(lambda: caller.done() or pool.metrics().connect_errors >= 3)
        assert caller() == [(1,)]


@pytest.mark.long
def test_restart_behind_pgbouncer_is_waited_out(make, server):
    with PgBouncer(server, client_login_timeout=1) as bouncer:
        pool = make(bouncer.conninfo(), pooler="transaction")
        with stopped(server):
            caller = in_thread(pool.query, "select 1", timeout=PATIENCE)
            until(lambda: caller.done() or pool.metrics().connect_errors >= 2)
        assert caller() == [(1,)]


def attempt(function, *args):
    with suppress(psycopg.OperationalError):
        return function(*args)


@pytest.mark.parametrize("kind", ["known", "unknown", "token"])
def test_traffic_makes_fewer_than_ten_refused_logins_in_150_seconds(make, server, skip_ahead, kind):
    tokens = itertools.count() if kind == "token" else itertools.repeat(0)
    with Refuser("go away" if kind == "unknown" else "password authentication failed") as refuser:
        pool = make(server.conninfo(port=refuser.port), kwargs=lambda: {"password": f"p{next(tokens)}"})
        ends = Clock.now() + 145
        while Clock.now() < ends:
            refused(pool)
            skip_ahead(2)
        assert 5 <= len(refuser.logins) < 10
        assert pool.metrics().connect_errors <= len(refuser.logins)


def test_pause_ends_within_30_seconds_and_starts_over_with_new_credentials(make, server, role, skip_ahead):
    secret = {"password": "wrong"}
    pool = make(server.conninfo(user=role), kwargs=lambda: secret)
    for count in range(1, 9):
        refused(pool)
        assert pool.metrics().connect_errors == count
        skip_ahead(30)
    refused(pool)
    refused(pool, r"next login is in [23]\d\.\d s")
    secret["password"] = "early"
    refused(pool)
    server.sql("alter role visitor password 'early'")
    skip_ahead(2)
    assert pool.query("select current_user") == [(role,)]


def test_mended_password_file_ends_the_pause(make, server, role, tmp_path, monkeypatch):
    passfile = tmp_path / "pgpass"
    passfile.write_text("*:*:*:*:nonsense")
    passfile.chmod(0o600)
    monkeypatch.setenv("PGPASSFILE", str(passfile))
    pool = make(server.conninfo(user=role, password=None))
    refused(pool)
    passfile.write_text("*:*:*:*:sesame")
    assert pool.query("select current_user") == [(role,)]


@pytest.mark.parametrize("pool_class", [ConnectionPool, FailoverPool])
def test_host_that_refuses_does_not_pause_the_others(make_pool, server):
    port = free_port()
    with Refuser("password authentication failed") as refuser:
        pool = make_pool(
            server.conninfo(host="127.0.0.1,127.0.0.1", port=f"{refuser.port},{port}"), min_size=0
        )
        for _ in range(3):
            refused(pool)
        with Relay((server.host, server.port), ("127.0.0.1", port)):
            assert pool.query("select 1") == [(1,)]
            pool.close()


def test_host_list_keeps_its_preference_for_a_standby(pair):
    for wanted, chosen in (("prefer-standby", pair.standby), ("read-write", pair.primary)):
        with ConnectionPool(pair.conninfo(target_session_attrs=wanted), min_size=0) as pool:
            assert pool.query("select current_setting('port')::int") == [(chosen.port,)]


def hangs_once(function, release):
    calls = itertools.count()

    def wrapper(*args, **kwargs):
        if next(calls) == 0:
            release.wait()
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize("hung", ["conninfo", "kwargs"])
def test_pool_recovers_from_a_function_that_hangs(make, server, release, hung):
    arguments = {"conninfo": server.conninfo, "kwargs": dict}
    arguments[hung] = hangs_once(arguments[hung], release)
    pool = make(**arguments, timeout=0.5)
    until(lambda: serves(pool))


@pytest.mark.long
def test_pool_recovers_from_a_lookup_that_hangs(make, server, release, monkeypatch):
    resolve = socket.getaddrinfo
    look_up = hangs_once(resolve, release)
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda host, *args, **kwargs: (look_up if host == "db.test" else resolve)(
            server.host, *args, **kwargs
        ),
    )
    pool = make(server.conninfo(host="db.test"), timeout=0.5)
    until(lambda: serves(pool))


def test_stuck_threads_are_capped_and_a_late_result_is_used(make, server, release, skip_ahead):
    calls = []

    def conninfo():
        calls.append(1)
        release.wait()
        return server.conninfo()

    pool = make(conninfo, timeout=0.1)

    def press():
        assert not serves(pool)
        skip_ahead(31)

    until(lambda: press() or len(calls) >= 9)
    for _ in range(10):
        press()
    assert len(calls) == 9
    release.set()
    until(lambda: serves(pool))


def test_function_that_is_always_slower_than_the_limit_still_works(make, server, monkeypatch):
    monkeypatch.setattr("syncpool._runtime.bounded.LIMIT", 0.1)
    pool = make(lambda: time.sleep(0.5) or server.conninfo())
    assert pool.query("select 1", timeout=PATIENCE) == [(1,)]


def test_configure_that_hangs_loses_its_connection_and_not_the_slot(
    make, server, release, monkeypatch, caplog
):
    monkeypatch.setattr("syncpool._pool.connector.MIN_SET_UP_TIME", 0.5)
    pool = make(server.conninfo(), timeout=0.2, configure=hangs_once(lambda conn: None, release))
    until(lambda: serves(pool))
    assert "`configure` has not returned" in caplog.text
    until(lambda: len(backends(server)) == 1)
    kept = backends(server)
    release.set()
    until(lambda: not any(thread.name.endswith("-connect") for thread in threading.enumerate()))
    assert (pool.metrics().total, backends(server)) == (1, kept)


def test_timeout_says_when_the_caller_holds_a_connection(make, server):
    pool = make(server.conninfo(), max_waiting=1)
    own = r"This thread itself holds a connection of this pool \(label 'outer'"
    with pool.connection(label="outer"):
        with pytest.raises(PoolTimeout, match=own):
            pool.getconn(timeout=0.01)
        with pytest.raises(PoolTimeout) as caught:
            in_thread(pool.getconn, timeout=0.01)()
        assert "itself" not in str(caught.value)
        waiter = in_thread(pool.query, "select 1", timeout=PATIENCE)
        until(lambda: pool.metrics().waiting)
        with pytest.raises(TooManyRequests, match=own):
            pool.getconn()
    assert waiter() == [(1,)]


def test_router_recovers_from_a_replica_function_that_hangs(pair, release):
    replica = hangs_once(pair.standby.conninfo, release)
    with Router(pair.primary.conninfo(), [replica], timeout=1, check_interval=0.1) as router:

        def reads_on_standby():
            with suppress(PoolTimeout), router.replica() as conn:
                return conn.execute("select pg_is_in_recovery()").fetchone()[0]

        until(reads_on_standby)
