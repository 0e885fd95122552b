"""The example shop, and Django's test runner on it."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.testbed.gunicorn import Gunicorn

from ..helpers import PATIENCE, ROOT, backends, terminate

pytestmark = pytest.mark.slow

SHOP = ROOT / "examples/django_shop"
SETTINGS = """
import copy, multiprocessing
from storefront.settings import *
multiprocessing.set_start_method({method!r}, force=True)
DATABASES["default"]["OPTIONS"]["pool"]["failover"] = {failover}
DATABASES["mirror"] = copy.deepcopy(DATABASES["default"]) | {{"TEST": {{"MIRROR": "default"}}}}
"""
TESTS = """
import threading
from contextlib import suppress
from django.db import Error, connections
from django.test import TransactionTestCase
from storefront.models import Product

def name(wrapper):
    with wrapper.cursor() as cursor:
        cursor.execute("select current_database()")
        return cursor.fetchone()[0]

def borrow_and_stay():
    global stray
    stray = connections["default"]
    stray.inc_thread_sharing()
    name(stray)
    borrowed.set()
    threading.Event().wait()

for alias in connections:
    name(connections[alias])
borrowed = threading.Event()
threading.Thread(target=borrow_and_stay, daemon=True).start()
borrowed.wait()

class Checks:
    databases = "__all__"

    def test_only_the_test_database_is_in_reach(self):
        for alias in connections:
            self.assertRegex(name(connections[alias]), "^test_shop")
            connections[alias].close()
            self.assertRegex(name(connections[alias]), "^test_shop")
        Product.objects.create(name="from-a-test")
        self.assertEqual(Product.objects.using("mirror").get().name, "from-a-test")
        with suppress(Error):  # its loan on the real database has been cut
            self.assertRegex(name(stray), "^test_shop")

class First(Checks, TransactionTestCase): pass
class Second(Checks, TransactionTestCase): pass
"""


@pytest.fixture
def environment(server, tmp_path):
    server.sql("create database shop")
    path = os.pathsep.join(map(str, [ROOT, SHOP, tmp_path]))
    patient = {"SHOP_DEADLINE": "60s", "SHOP_QUEUE_TARGET": "60s"}  # a busy machine is not overload
    yield {**os.environ, **patient, "DATABASE_URL": server.conninfo(dbname="shop"), "PYTHONPATH": path}
    server.sql("drop database shop with (force)")


def manage(environment, *arguments):
    command = [sys.executable, "manage.py", *arguments]
    done = subprocess.run(command, cwd=SHOP, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_shop_sells_its_stock_exactly_once(server, environment):
    manage(environment, "migrate")
    manage(environment, "makemigrations", "--check")
    assert manage(environment, "restock", "tea", "30") == "tea: 30\n"
    assert "Ran 2 tests" in manage(environment, "test", "--noinput")

    def ask(*request):
        with closing(HTTPConnection("127.0.0.1", web.port, timeout=PATIENCE)) as http:
            http.request(*request, headers={"Content-Type": "application/x-www-form-urlencoded"})
            response = http.getresponse()
            return response.status, json.load(response)

    def buy(_):
        return ask("POST", "/products/tea/orders/", "quantity=1")[0]

    with Gunicorn("storefront.wsgi", "--preload", "--threads=8", env=environment) as web:
        with ThreadPoolExecutor(8) as clients:
            statuses = list(clients.map(buy, range(20)))
            sessions = backends(server)
            assert 1 <= len(sessions) <= 4
            terminate(server, *sessions)
            statuses += clients.map(buy, range(20))
        assert sorted(statuses) == [201] * 30 + [409] * 10
        assert ask("GET", "/products/") == (200, {"tea": 0})
        assert ask("GET", "/reports/sales/") == (200, {"tea": 30})


@pytest.mark.parametrize(
    ("workers", "method", "failover"), [(1, "fork", True), (2, "fork", False), (2, "spawn", False)]
)
def test_the_test_runner_keeps_off_the_real_database(
    server, environment, tmp_path, workers, method, failover
):
    """The real database has no tables, so a test that reached it would fail."""
    (tmp_path / "mirrored.py").write_text(SETTINGS.format(method=method, failover=failover))
    (tmp_path / "eager.py").write_text(TESTS)
    output = manage(environment, "test", "eager", "--settings=mirrored", f"--parallel={workers}", "--noinput")
    assert "Ran 2 tests" in output
    assert server.sql("select datname from pg_database where datname like '%shop%'") == [("shop",)]
