"""The shipped dashboard's queries, on a real Prometheus that scrapes the example shop."""

import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.client import HTTPException
from typing import get_args
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import psycopg
import pytest

from syncpool.events import Refusal
from syncpool.prometheus import DASHBOARD
from tests.testbed.gunicorn import Gunicorn
from tests.testbed.ports import free_port
from tests.testbed.programs import program
from tests.testbed.service import Service

from ..helpers import PATIENCE, in_thread, run_python

BOARD = json.loads(DASHBOARD.read_text())
PANELS = {panel["title"]: panel for panel in BOARD["panels"]}
#: What Grafana would fill in. The interval covers the whole test.
VARIABLES = {"$job": "web", "$pool": ".*", "$__rate_interval": "10m"}


def fetch(url, body=None):
    request = Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        response = build_opener(ProxyHandler({})).open(request, timeout=PATIENCE)
    except HTTPError as error:
        response = error
    with response:
        return response.status, response.read()


def filled(query):
    return re.sub(r"\$\w+", lambda match: VARIABLES[match[0]], query)


class Prometheus(Service):
    def __init__(self, folder, target_port):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        job = {"job_name": "web", "static_configs": [{"targets": [f"127.0.0.1:{target_port}"]}]}
        config = folder / "prometheus.yml"  # JSON is YAML
        config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
        command = [
            str(program("prometheus", "prometheus")),
            f"--config.file={config}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        super().__init__(command, port=port)

    def ask(self, path, parameters):
        status, body = fetch(f"{self.url}/api/v1/{path}?{urlencode(parameters)}")
        assert status in (200, 503), body  # 503 while it starts
        return json.loads(body)["data"] if status == 200 else None

    def lines(self, target):
        """Return the legend of each line that a panel's query draws above zero."""
        data = self.ask("query", {"query": filled(target["expr"])})
        return [
            re.sub(r"{{(\w+)}}", lambda match, row=row: row["metric"][match[1]], target["legendFormat"])
            for row in (data["result"] if data else ())
            if float(row["value"][1]) > 0
        ]

    def await_panels(self, *titles):
        """Wait until each query of these panels has drawn above zero, and return the legends by panel."""
        return {
            title: {line for target in PANELS[title]["targets"] for line in self._await_lines(target)}
            for title in titles
        }

    def await_legends(self, title, legends):
        """Wait until a panel that has one query draws these lines above zero."""
        [target] = PANELS[title]["targets"]
        self._await_lines(target, legends)

    def _await_lines(self, target, wanted=frozenset()):
        for _ in range(PATIENCE * 10):
            if (lines := self.lines(target)) and wanted <= set(lines):
                return lines
            time.sleep(0.2)
        pytest.fail(f"{target['expr']} draws only {lines}")


@contextmanager
def customers(count, visit_once):
    """Keep `count` customers visiting, whatever answers they get."""
    closing = threading.Event()

    def visit():
        while not closing.wait(0.1):
            visit_once()

    visits = [in_thread(visit) for _ in range(count)]
    try:
        yield
    finally:
        closing.set()
        for result in visits:
            result()


@pytest.mark.slow
def test_every_panel_shows_what_befalls_the_example_shop(pair, tmp_path):
    stock = "from examples.flask_shop import app; app.test_cli_runner().invoke(args='stock tea 1000000')"
    run_python(stock, FLASK_SYNCPOOL_URL=pair.primary.conninfo())
    pair.catch_up()
    (tmp_path / "workers").mkdir()
    environment = {
        "FLASK_SYNCPOOL_URL": pair.conninfo(),
        "FLASK_SYNCPOOL_REPLICAS": json.dumps([pair.standby.conninfo()]),
        "FLASK_SYNCPOOL_MAX_SIZE": "2",
        "FLASK_SYNCPOOL_MAX_WAITING": "3",
        "FLASK_SYNCPOOL_DEADLINE": "2s",
        "FLASK_SYNCPOOL_TIMEOUT": "1500ms",
        "FLASK_SYNCPOOL_QUEUE_TARGET": "300ms",
        "FLASK_SYNCPOOL_LABEL_LIMITS": '{"export": 1}',
        "FLASK_SYNCPOOL_SETTINGS": '{"statement_timeout": "3s"}',  # a download has no deadline
        "PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "workers"),
    }

    def order():
        fetch(f"{shop.url}/orders", {"product": "tea", "quantity": 1})
        fetch(f"{shop.url}/products")

    def export():
        with suppress(HTTPException):  # the download breaks off
            fetch(f"{shop.url}/orders.jsonl")

    with (
        Gunicorn("examples.flask_shop:app", "--threads=16", env=environment) as shop,
        Prometheus(tmp_path, shop.port) as prometheus,
        customers(1, order),
    ):
        seen = prometheus.await_panels(
            "Connections", "Checkouts", "Wait time", "Time on loan", "Replica roles"
        )

        pair.standby.sql("select pg_wal_replay_pause()")
        seen |= prometheus.await_panels("Replica lag")
        pair.standby.sql("select pg_wal_replay_resume()")

        with customers(4, export), psycopg.connect(pair.primary.conninfo()) as blocker:
            blocker.execute("lock shop_orders")
            prometheus.await_legends("Refusals by limit", {"shop label_limits", "shop deadline"})
            with customers(8, order):
                prometheus.await_legends("Refusals by limit", {f"shop {each}" for each in get_args(Refusal)})
                seen |= prometheus.await_panels(
                    "Waiting callers", "Timeouts", "Overload and label limits", "Refusals by limit"
                )

        pair.primary.stop()
        pair.promote()
        seen |= prometheus.await_panels("Failovers", "Closes by reason")

        _, job, pool = BOARD["templating"]["list"]
        for variable, values in [(job, ["web"]), (pool, ["shop", "shop-replica-1"])]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
            assert prometheus.ask(f"label/{label}/values", {"match[]": series}) == values

    assert seen.keys() == PANELS.keys()
    assert seen["Replica lag"] == {"shop-replica-1"}
    assert seen["Failovers"] == {"shop"}
    assert {"shop timed out", "shop turned away"} <= seen["Timeouts"]
