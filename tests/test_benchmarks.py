"""The benchmarks run, and their slow link is what it claims to be."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack

import psycopg
import pytest

from benchmarks.bench import Bench
from benchmarks.link import holding
from benchmarks.web import BY_HAND, environment
from tests.testbed import new_server

from .helpers import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the link's relay uses epoll"),
]


def test_link_holds_each_reply_and_passes_it_on_whole(server):
    with holding(server, 0.05) as link, psycopg.connect(link.conninfo, autocommit=True) as conn:
        started = time.monotonic()
        assert conn.execute("select repeat('ab', 100000)").fetchone() == ("ab" * 100_000,)
        assert time.monotonic() - started >= 0.05


def test_link_passes_on_the_servers_last_message_before_it_hangs_up(server):
    with holding(server, 0.05) as link, psycopg.connect(link.conninfo, autocommit=True) as conn:
        with pytest.raises(psycopg.errors.AdminShutdown):
            conn.execute("select pg_terminate_backend(pg_backend_pid()), pg_sleep(60)")


def test_part_prints_its_rows_and_no_others():
    command = [sys.executable, "-m", "benchmarks", "--only", "settings", "--effort", "0.1"]
    printed = subprocess.check_output(command, cwd=ROOT, encoding="utf-8")
    assert "psycopg_pool in a pipeline, bare" in printed
    assert "Flask view" not in printed


def test_production_views_read_a_table_that_needs_the_tenant():
    with ExitStack() as stack:
        bench = Bench(stack, stack.enter_context(new_server()), effort=1)
        for work in ("flask-production", "django-production"):
            for source in ("syncpool", BY_HAND):
                env = environment(bench, work, source, bench.server.conninfo())
                command = [sys.executable, "-m", "benchmarks.apps.repeat", "1"]
                subprocess.run(command, cwd=ROOT, env={**os.environ, **env}, check=True)
        with psycopg.connect(env["BENCH_URL"]) as conn:
            assert conn.execute("select from items").fetchall() == []
