"""The ORMs' run() under load: what callers are told is true. Django needs a process of its own."""

import textwrap

import pytest

from ..django.helpers import database, run_app
from ..helpers import run_python

CLIENTS = """
import sqlalchemy as sa, syncpool, syncpool.sqlalchemy
from sqlalchemy.orm import sessionmaker

WRITE = "insert into ledger select {} from pg_sleep(0.005)"

class Django:
    def __init__(self):
        self.hooks = []

    def run(self, work, attempts):
        try:
            connection.run(lambda: work(None), attempts)
        except Error as error:
            raise error.__cause__ or error

    def write(self, _, number):
        sql(WRITE.format(number))
        transaction.on_commit(lambda: self.hooks.append(number))

    def close(self, timeout):
        connection.pool.close(timeout)

class Alchemy:
    def __init__(self, pool):
        self.maker, self.close = sessionmaker(syncpool.sqlalchemy.create_engine(pool)), pool.close

    def run(self, work, attempts):
        try:
            syncpool.sqlalchemy.run(self.maker, work, attempts)
        except sa.exc.DBAPIError as error:
            raise error.orig

    def write(self, session, number):
        session.execute(sa.text(WRITE.format(-number)))
"""

LEDGER = """
import contextlib, logging, psycopg
from examples.demo import ledger
from examples.demo.workload import Outcome, Workload
from tests.testbed import Pair, PgBouncer

logging.getLogger("syncpool").addHandler(logging.NullHandler())
with Pair(synchronous=True) as pair, contextlib.ExitStack() as stack:
    ledger.create(pair.primary)
    pair.standby.alter(synchronous_standby_names="")
    bouncer = mode and stack.enter_context(PgBouncer(pair.primary, mode, server_login_retry=0))
    conninfo = bouncer.conninfo() if mode else pair.conninfo(target_session_attrs="read-write")
    address = psycopg.conninfo.conninfo_to_dict(conninfo)
    options = {"max_size": 4, "timeout": 30, "pooler": mode}
    entry = connection.settings_dict
    entry.update(HOST=address["host"], PORT=address["port"], PASSWORD=address["password"])
    entry["OPTIONS"].update({} if mode else {"target_session_attrs": "read-write"})
    entry["OPTIONS"]["pool"] = {"failover": fails_over, **options}
    pool = (syncpool.FailoverPool if fails_over else syncpool.ConnectionPool)(conninfo, **options)
    clients = Django(), Alchemy(pool)
    loads = [Workload(client, client.write, threads=4, pause=0, retry=True) for client in clients]

    def serve_some():
        for load, start in [(load, len(load.requests)) for load in loads]:
            until(lambda: sum(each.outcome is Outcome.OK for each in load.requests[start:]) >= 40, 40)
            # A request that is still pausing would lose an attempt to each stop, and has only three.
            newest = max(each.number for each in load.requests)
            until(lambda: sum(each.number <= newest for each in load.requests) == newest, 40)

    with loads[0], loads[1]:
        for way in ("fast", "immediate"):
            serve_some()
            pair.primary.stop(way)
            pair.primary.start()
        serve_some()
        pair.primary.stop("immediate")
        pair.promote()
        if mode:
            bouncer.point(pair.primary)
        serve_some()
    rows = ledger.read(pair.primary)
    for client, load, sign in zip(clients, loads, (1, -1)):
        audit = ledger.audit(load.requests, [row * sign for row in rows if row * sign > 0])
        print(type(client).__name__, audit)
        # Each thread may have a commit in flight at each stop. A connection to a pooler can outlive its
        # server, and so may have one more when the failover is announced.
        assert audit.passed and audit.unknown <= (4 if fails_over and mode else 3) * 4, audit
        assert not (failed := [each for each in load.requests if each.outcome is Outcome.FAILED]), failed
        client.close(0)
    told = [each.number for each in loads[0].requests if each.outcome is Outcome.OK]
    assert sorted(clients[0].hooks) == sorted(told)
"""


@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.parametrize("mode", [None, "transaction"])
@pytest.mark.parametrize("fails_over", [False, True], ids=["ConnectionPool", "FailoverPool"])
def test_restarts_and_a_failover_lose_and_double_no_row(server, fails_over, mode):
    print(run_app(f"{CLIENTS}\nfails_over, mode = {fails_over}, {mode!r}\n{LEDGER}", database(server)))


@pytest.mark.long
@pytest.mark.parametrize("fails_over", [False, True], ids=["ConnectionPool", "FailoverPool"])
def test_greenlets_of_a_forked_child_retry_side_by_side(server, fails_over):
    program = f"""
        from gevent import monkey; monkey.patch_all()
        import os, warnings, django, gevent
        from django.conf import settings
        from django.db import Error, connection, transaction
        settings.configure(DATABASES={{"default": {database(server, {"failover": fails_over})!r}}})
        django.setup()
        def sql(query):
            with connection.cursor() as cursor:
                cursor.execute(query)
    """
    work = f"""
        pool = syncpool.{"FailoverPool" if fails_over else "ConnectionPool"}({server.conninfo()!r})
        clients, calls = (Django(), Alchemy(pool)), []

        def request(client, number):
            def work(session):
                client.write(session, number)
                calls.append((client, number))
                if calls.count((client, number)) == 1:
                    query = "select pg_terminate_backend(pg_backend_pid())"
                    session.execute(sa.text(query)) if session else sql(query)
            client.run(work, 3)

        for client in clients:
            request(client, 1)
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (child := os.fork()):
            for client in clients:
                request(client, 2)
            jobs = [gevent.spawn(request, client, number) for client in clients for number in range(3, 7)]
            gevent.joinall(jobs)
            os._exit(len(calls) != 24 or not all(job.successful() for job in jobs))
        assert os.waitpid(child, 0)[1] == 0
        for client in clients:
            request(client, 7)
    """
    server.sql("drop table if exists ledger; create table ledger (request bigint)")
    run_python(textwrap.dedent(program) + CLIENTS + textwrap.dedent(work))
    rows = server.sql("select request from ledger order by 1")
    server.sql("drop table ledger")
    assert rows == [(number,) for number in range(-7, 8) if number]


@pytest.mark.long
@pytest.mark.parametrize("client", ["Django()", "Alchemy(pool)"])
def test_write_on_a_former_primary_that_still_runs_moves_to_the_new_one(pair, client):
    program = f"""
        import logging, psycopg
        logging.getLogger("syncpool").addHandler(logging.NullHandler())
        pool = syncpool.FailoverPool({pair.conninfo()!r}, check_interval=0.1, grace=60)
        client, calls = {client}, []
        pool = connection.pool if isinstance(client, Django) else pool

        def work(session):
            calls.append(client.write(session, 1))
            if len(calls) == 1:
                with psycopg.connect({pair.standby.conninfo()!r}) as conn:
                    conn.execute("select pg_promote()")
                until(lambda: pool.metrics().failovers)

        client.run(work, 3)
        assert len(calls) == 2
    """
    pair.primary.sql("create table ledger (request bigint)")
    pair.catch_up()
    servers = pair.primary, pair.standby
    address = {"HOST": ",".join(s.host for s in servers), "PORT": ",".join(str(s.port) for s in servers)}
    options = {"failover": True, "check_interval": 0.1, "grace": 60}
    run_app(CLIENTS + textwrap.dedent(program), database(pair.primary, options, **address))
    assert [each.sql("select count(*) from ledger") for each in servers] == [[(0,)], [(1,)]]
