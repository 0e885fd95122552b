"""Each kind of worker gives true answers through a database restart, a HUP and `max_requests`."""

import psycopg
import pytest

from tests.testbed.gunicorn import Gunicorn

from ..helpers import backends, in_thread, until
from .traffic import checked_traffic, environment, get

pytestmark = pytest.mark.slow

PATCH = "from gevent import monkey; monkey.patch_all()\n"


@pytest.mark.parametrize(
    ("worker", "loading", "pool_class"),
    [
        ("sync", "in each worker", "ConnectionPool"),
        ("sync", "preload", "FailoverPool"),
        ("gthread", "in each worker", "FailoverPool"),
        ("gthread", "preload", "ConnectionPool"),
        ("gevent", "in each worker", "FailoverPool"),
        ("gevent", "preload", "ConnectionPool"),
        ("gevent", "preload", "FailoverPool"),
        ("gevent", "patch, then preload", "FailoverPool"),
    ],
)
def test_workers_answer_truly(server, table, start, tmp_path, worker, loading, pool_class):
    config = tmp_path / "gunicorn.conf.py"
    config.write_text(PATCH if "patch" in loading else "")
    arguments = [f"--config={config}", "--workers=2", f"--worker-class={worker}", "--keep-alive=0"]
    arguments += ["--preload"] * ("preload" in loading) + ["--threads=4"] * (worker == "gthread")
    web = start(Gunicorn("tests.servers.app", *arguments, env=environment(server, pool_class)))

    with checked_traffic(server, lambda number: get(web.port, number)) as traffic:
        traffic.restart_database(workers=2)
        first = traffic.pids()
        config.write_text("max_requests = 30\n")
        web.reload()
        # Two workers come of the HUP, and any more of `max_requests`.
        traffic.until(lambda: len(traffic.pids() - first) >= 4)
    assert traffic.was_preloaded() == ("preload" in loading)
    assert "Traceback" not in web.log()
    assert "gevent has" not in web.log()


@pytest.mark.parametrize("preload", [[], ["--preload"]], ids=["in each worker", "preload"])
def test_gevent_worker_serves_while_its_queries_wait(server, table, start, preload):
    env = environment(server, "ConnectionPool")
    web = start(Gunicorn("tests.servers.app", "--worker-class=gevent", *preload, env=env))
    with psycopg.connect(server.conninfo()) as gate:
        gate.execute("select pg_advisory_xact_lock(1)")
        held = [in_thread(get, web.port, "gate") for _ in range(2)]
        until(lambda: len(backends(server, "wait_event = 'advisory'")) == 2)
        assert get(web.port, 7)["echo"] == 7
    assert [answer() for answer in held] == ["through"] * 2
