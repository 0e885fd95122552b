"""The pool under gevent, patched at each of the moments that a program can choose."""

import textwrap

import pytest

from syncpool import ConnectionPool

from ..helpers import run_python

IMPORTS = """
import logging, os, sys, psycopg, syncpool
logging.basicConfig(stream=sys.stdout, level=logging.ERROR, format="%(message)s")
def new_pool(**options):
    return getattr(syncpool, sys.argv[2])(sys.argv[1], **{"timeout": 30, **options})
"""
PATCH = "import gevent, gevent.monkey; gevent.monkey.patch_all({})\n"
EITHER_ORDER = pytest.mark.parametrize(
    "prelude", [PATCH.format("") + IMPORTS, IMPORTS + PATCH.format("")], ids=["patch first", "import first"]
)
REMEDY = "monkey.patch_all()`, before any other import"


@pytest.fixture
def run(server, pool_class):
    # gevent warns that ssl was imported before it, which is no concern of libpq's.
    quiet = "import warnings; warnings.filterwarnings('ignore', 'Monkey-patching ssl')\n"

    def run(prelude, source, **environment):
        program = quiet + prelude + textwrap.dedent(source)
        return run_python(program, server.conninfo(), pool_class.__name__, **environment)

    return run


@EITHER_ORDER
def test_greenlets_take_turns_and_a_timeout_loses_no_slot(run, prelude):
    source = """
        pool = new_pool(max_size=2)
        with pool.connection() as conn:
            conn.execute("select pg_advisory_xact_lock(1)")
            try:
                with gevent.Timeout(0.2):
                    pool.query("select pg_advisory_xact_lock(1)")
            except gevent.Timeout:
                print("timed out")
        ask = lambda n: pool.query("select %s::int from pg_sleep(0.001)", [n])
        jobs = [gevent.spawn(ask, n) for n in range(50)]
        print([job.get()[0][0] for job in jobs] == list(range(50)), pool.metrics().in_use)
        pool.close()
    """
    assert run(prelude, source) == "timed out\nTrue 0\n"


@EITHER_ORDER
def test_connect_that_hangs_blocks_no_greenlet(run, prelude):
    source = """
        import socket
        with socket.create_server(("127.0.0.1", 0)) as silent:
            pool = new_pool(kwargs={"port": silent.getsockname()[1], "connect_timeout": 100})
            pool.open()
            with silent.accept()[0] as link:
                print(bool(link.recv(1)))
                pool.close(0)
    """
    assert run(prelude, source) == "True\n"


def test_each_greenlet_is_a_borrower_of_its_own(run):
    """close() cuts the loans of others, and leaves its caller's."""
    source = """
        pool = new_pool()
        mine = pool.getconn()
        theirs = gevent.spawn(lambda: pool.getconn()).get()
        pool.close(0)
        for conn in (mine, theirs):
            try:
                print(conn.execute("select 1").fetchone())
            except psycopg.OperationalError:
                print("cut")
    """
    assert run(IMPORTS + PATCH.format(""), source) == "(1,)\ncut\n"


def test_greenlets_can_still_share_an_unpooled_connection(run):
    source = """
        new_pool(open=True).close()
        with psycopg.connect(sys.argv[1]) as conn:
            jobs = [gevent.spawn(conn.execute, "select %s::int from pg_sleep(0.01)", [n]) for n in range(3)]
            print([job.get().fetchone()[0] for job in jobs])
    """
    assert run(IMPORTS + PATCH.format(""), source) == "[0, 1, 2]\n"


def test_child_does_not_carry_on_its_parents_connect(run):
    source = """
        import socket
        with socket.create_server(("127.0.0.1", 0)) as stand_in:
            pool = new_pool(kwargs={"port": stand_in.getsockname()[1], "sslmode": "require"})
            pool.open()
            with stand_in.accept()[0] as link:
                link.recv(8)  # asks whether the server speaks TLS
                reading, writing = os.pipe()
                if not os.fork():
                    link.sendall(b"S")
                    link.settimeout(1)
                    try:
                        link.recv(1)
                        os.write(writing, b"the child went on")
                    except TimeoutError:
                        os.write(writing, b"the child kept out")
                    os._exit(0)
                print(os.read(reading, 100).decode(), flush=True)  # blocks every greenlet of the parent
                os._exit(0)
    """
    prelude = PATCH.format("") + "import warnings; warnings.simplefilter('ignore')" + IMPORTS
    assert run(prelude, source) == "the child kept out\n"


def test_patching_after_first_use_is_logged_and_refused(run):
    source = f"""
        pool = new_pool(ping_after=1000)
        pool.query("select 1")
        heard = []
        logging.root.handlers[0].addFilter(lambda record: heard.append(record) or True)
        {PATCH.format("")}
        while not heard:
            gevent.sleep(0.01)
        for _ in range(2):
            try:
                pool.query("select 1")
            except RuntimeError as error:
                print("raised", error)
        print(new_pool().query("select 'a new pool works'")[0][0])
    """
    *complaints, last = run(IMPORTS, source).splitlines()
    assert sorted(line.startswith("raised") for line in complaints) == [False, True, True]
    assert all("after the pool was first used" in line and REMEDY in line for line in complaints)
    assert last == "a new pool works"


@pytest.mark.parametrize("pool_class", [ConnectionPool])
@pytest.mark.parametrize(
    ("arguments", "environment", "words"),
    [
        ("select=False", {}, ["has not patched select", REMEDY, "[(1,)]"]),
        ("thread=False, queue=False", {}, ["has not patched threading", REMEDY, "[(1,)]"]),
        ("queue=False", {}, ["raised gevent has patched threading but not queue", REMEDY]),
        ("", {"PSYCOPG_WAIT_FUNC": "wait_c"}, ["PSYCOPG_WAIT_FUNC is wait_c", "Unset it", "[(1,)]"]),
    ],
    ids=["select", "threading", "queue", "wait_c"],
)
def test_patching_that_leaves_something_blocking_is_named(run, arguments, environment, words):
    source = """
        try:
            print(new_pool().query("select 1"))
        except RuntimeError as error:
            print("raised", error)
    """
    printed = run(PATCH.format(arguments) + IMPORTS, source, **environment)
    assert [word for word in words if word not in printed] == []


@EITHER_ORDER
def test_each_greenlet_has_its_own_deadline(run, prelude):
    source = """
        syncpool._session.deadline.GRACE = 30  # so that a slow cancel cuts nothing
        pool = new_pool(max_size=2)
        def sleep(seconds, limit):
            try:
                with pool.connection() as conn, syncpool.deadline(limit):
                    return conn.execute("select 'done' from pg_sleep(%s)", [seconds]).fetchone()[0]
            except syncpool.DeadlineExceeded:
                return "stopped"
        jobs = [gevent.spawn(sleep, 50, 0.1), gevent.spawn(sleep, 0.3, None)]
        print(*[job.get() for job in jobs], sum(pool.metrics().closes.values()))
        pool.close()
    """
    assert run(prelude, source) == "stopped done 0\n"
