import gc
import os
import re
import shutil
import threading
import time

import freezegun
import pytest
from freezegun import freeze_time
from hypothesis import settings

import syncpool
from syncpool._runtime.clock import Clock
from tests.testbed import Pair, Relay, new_server
from tests.testbed import server as servers

from .helpers import backends, until

# freezegun reads every attribute of every module, and one of these goes looking for a Docker engine.
freezegun.configure(extend_ignore_list=["testcontainers"])
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
servers.SCRAM_ROUNDS = 1  # at the default, hashing passwords takes a tenth of the suite's time
if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 4 << 30:  # copies are cheaper there
    servers.FOLDER = "/dev/shm"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the core's tests, on ConnectionPool")
    parser.addoption("--windows", action="store_true", help="run only the tests that are meant for Windows")


def pytest_ignore_collect(collection_path, config):
    # The other test files, and their folders' conftest.py, can't even be imported without the extras.
    for option, marks in (("quick", "quick"), ("windows", "quick|windows")):
        if config.getoption(option):
            files = [collection_path] if collection_path.is_file() else collection_path.glob("**/test_*.py")
            marked = re.compile(rf"^pytestmark = .*mark\.({marks})".encode(), re.M)
            if not any(marked.search(file.read_bytes()) for file in files):
                return True
    return None


def is_quick(item):
    """Return whether a test of a quick file needs only one server, and not `FailoverPool`."""
    return not (item.get_closest_marker("slow") or "pair" in item.fixturenames or "FailoverPool" in item.name)


def runs_on_windows(item):
    return (item.get_closest_marker("windows") or is_quick(item)) and not item.get_closest_marker("posix")


def pytest_collection_modifyitems(config, items):
    for option, is_chosen in (("quick", is_quick), ("windows", runs_on_windows)):
        if config.getoption(option):
            config.hook.pytest_deselected(items=[item for item in items if not is_chosen(item)])
            items[:] = filter(is_chosen, items)


def pytest_collection_finish():
    # Many tests collect garbage, which is slow if it has to walk every imported module.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and "Docker" not in str(report.longrepr):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def server():
    with new_server() as server:
        yield server


@pytest.fixture(autouse=True)
def nothing_left_behind(request):
    """Fail a test that leaves one of the pool's threads, or a session on the server."""
    server = request.getfixturevalue("server") if "server" in request.fixturenames else None
    yield

    def leftovers():
        threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("syncpool")]
        return threads + sorted(backends(server) if server else ())

    def clean():
        if left := leftovers():
            gc.collect()
        return not left

    try:
        until(clean)
    except AssertionError:
        pytest.fail(f"left behind: {leftovers()}")


@pytest.fixture(params=[syncpool.ConnectionPool, syncpool.FailoverPool], ids=lambda cls: cls.__name__)
def pool_class(request):
    return request.param


@pytest.fixture
def make_pool(server, pool_class):
    pools = []

    def make(conninfo=None, **options):
        pools.append(pool_class(server.conninfo() if conninfo is None else conninfo, **options))
        return pools[-1]

    yield make
    for pool in pools:
        pool.close(0)


@pytest.fixture
def pool(make_pool):
    """One connection, so that each borrower follows the last on the same session."""
    return make_pool(min_size=1, open=True)


@pytest.fixture
def relay(server):
    with Relay((server.host, server.port)) as relay:
        relay.conninfo = server.conninfo(port=relay.port)
        yield relay


@pytest.fixture
def pair():
    """A primary with a table `t`, and its standby."""
    with Pair() as pair:
        pair.primary.sql("create table t (id int)")
        pair.catch_up()
        yield pair


@pytest.fixture
def table(server):
    """An empty table `t`. A row that breaks its `later` constraint fails only at the commit."""
    server.sql("drop table if exists t")
    server.sql("create table t (id int primary key, later int unique deferrable initially deferred)")


@pytest.fixture
def role(server):
    """A role `visitor`, with no privileges, whose password is `sesame`."""
    if not server.sql("select 1 from pg_roles where rolname = 'visitor'"):
        server.sql("create role visitor")
    server.sql("alter role visitor login password 'sesame'")
    return "visitor"


@pytest.fixture
def clock(monkeypatch):
    """freezegun's clock, standing still at the present, as the pool's. It has `tick(seconds)`."""
    start = Clock.now()
    # psycopg 3.2 keeps its connect deadline in 32 bits, which is too coarse for freezegun's large times.
    with freeze_time("2030-01-01", ignore=["_pytest", "tests", "threading", "queue", "psycopg"]) as frozen:
        origin = frozen()
        monkeypatch.setattr(Clock, "now", lambda: start + (frozen() - origin).total_seconds())
        frozen.sweep = lambda pool: pool._handle.local().maintenance.sweep()
        yield frozen
        monkeypatch.undo()


@pytest.fixture
def skip_ahead(monkeypatch):
    """Moves the pool's clock, which keeps running."""
    skipped = []
    monkeypatch.setattr(Clock, "now", lambda: time.monotonic() + sum(skipped))
    return skipped.append
