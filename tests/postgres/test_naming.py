"""The name that the server shows for a pool's sessions."""

import os
import socket

import psycopg
import pytest

from syncpool import ConnectionPool, ConnectionRejected, Router
from tests.testbed import PgBouncer, Pgpool

from ..helpers import closes, one

#: The default name, less the process's part.
NAME = r"regexp_replace(application_name, '@[^@]*:\d+$', '')"
SHOWN = f"select {NAME} from pg_stat_activity where pid = pg_backend_pid()"
AWKWARD = 'it\'s a \\ "shop"; -c password=%s'


def shown(conninfo, **options):
    with ConnectionPool(conninfo, min_size=1, **{"name": "shop", **options}) as pool:
        return pool.query(SHOWN)[0][0]


def assert_name_comes_back(pool):
    for _ in range(3):
        with pool.connection() as conn:
            assert one(conn, SHOWN) == pool.name
            conn.execute("set application_name = 'borrower'")
    assert closes(pool) == {}


@pytest.mark.parametrize("reset_session", [True, "discard"])
def test_sessions_have_the_pools_name_after_each_reset(make_pool, reset_session):
    assert_name_comes_back(make_pool(name="shop", min_size=1, max_size=1, reset_session=reset_session))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (AWKWARD, AWKWARD),
        ("café 店", r"caf\xe9 \u5e97"),
        ("a\nb\0\x1b\x7f\ud800", r"a\nb\x00\x1b\x7f\ud800"),
        ("x" * 53, "x" * 53),
        ("x" * 80 + "-replica-2", "x" * 35 + "...xxxxx-replica-2"),
    ],
    ids=["punctuation", "letters", "controls", "longest", "too long"],
)
def test_any_name_reaches_the_server_as_text(server, monkeypatch, name, expected):
    monkeypatch.setattr(socket, "gethostname", lambda: "h" * (8 - len(str(os.getpid()))))
    assert shown(server.conninfo(), name=name) == expected


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("web1.example.test", "web1.example.test"),
        ("ip-10-1-2-3.eu-west-1.compute.internal", "ip-10-1-2-3"),
        ("shop-backend-production-7d9f8b6c5d-x2x4z", "shop-backend...d9f8b6c5d-x2x4z"),
        ("café", r"caf\xe9"),
    ],
)
def test_host_and_process_id_are_never_crowded_out(make_pool, monkeypatch, host, expected):
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    ((name,),) = make_pool(name="店" * 40).query("show application_name")
    assert name.endswith(f"@{expected}:{os.getpid()}") and len(name.encode()) == 63


@pytest.mark.parametrize("keyword", ["application_name", "fallback_application_name"])
@pytest.mark.parametrize("value", ["mine", ""])
def test_users_own_parameter_wins(server, keyword, value):
    assert shown(server.conninfo(**{keyword: value})) == value
    assert shown(server.conninfo(), kwargs=lambda: {keyword: value}) == value


def test_users_own_name_wins_from_anywhere_else(server, monkeypatch, tmp_path):
    assert shown(server.conninfo(), settings={"application_name": "mine"}) == "mine"
    for options in ("-c application_name=mine", "-c work_mem=5MB --application-name=mine"):
        assert shown(server.conninfo(options=options)) == "mine"
    (tmp_path / "services").write_text("[shop]\nfallback_application_name=mine\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    assert shown(server.conninfo(service="shop")) == "mine"
    monkeypatch.setenv("PGAPPNAME", "mine")
    assert shown(server.conninfo()) == "mine"


def test_class_with_its_own_connect_names_its_own_sessions(server):
    class Plain(psycopg.Connection):
        pass

    class Named(psycopg.Connection):
        @classmethod
        def connect(cls, conninfo="", **kwargs):
            return super().connect(conninfo, fallback_application_name="mine", **kwargs)

    assert shown(server.conninfo(), connection_class=Plain) == "shop"
    assert shown(server.conninfo(), connection_class=Named) == "mine"


def test_routers_checks_and_replicas_are_named_too(pair):
    names = f"select distinct {NAME} from pg_stat_activity where backend_type = 'client backend'"
    with Router(pair.primary.conninfo(), [pair.standby.conninfo()], name="shop") as router:
        with router.replica(fallback=False) as conn:
            assert conn.execute(names).fetchall() == [("shop-replica-1",)]
        with router.primary() as conn:
            assert one(conn, SHOWN) == "shop"


def test_name_survives_the_reset_behind_a_session_pooler(server):
    with (
        PgBouncer(server, "session") as bouncer,
        ConnectionPool(bouncer.conninfo(), name=AWKWARD, pooler="session", min_size=1, max_size=1) as pool,
    ):
        assert_name_comes_back(pool)


def test_pools_that_share_a_backend_keep_their_names(server):
    with PgBouncer(server, default_pool_size=1) as bouncer:
        for name in ("shop", AWKWARD, "shop"):
            assert shown(bouncer.conninfo(), name=name, pooler="transaction") == name


def test_name_survives_the_reset_behind_pgpool(pair):
    with Pgpool(*pair.servers, load_balance_mode="off") as pgpool:
        for name in ("shop", "shop", AWKWARD, AWKWARD):
            with ConnectionPool(pgpool.conninfo(), name=name, min_size=1, max_size=1) as pool:
                assert_name_comes_back(pool)


def test_pgpools_redirects_are_judged_by_the_name_that_is_sent(pair):
    with Pgpool(*pair.servers, app_name_redirect_preference_list="shop@.*:primary") as pgpool:
        assert shown(pgpool.conninfo()) == "shop"
        with pytest.raises(ConnectionRejected, match="can balance reads"):
            shown(pgpool.conninfo(application_name=""))
