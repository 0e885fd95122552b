"""Celery's and multiprocessing's children use a pool that their parent has used."""

import json
import sys
import threading
from multiprocessing.connection import Client

import pytest
from celery import Celery

from tests.testbed.server import free_port
from tests.testbed.service import Service

from ..helpers import until
from .broker import settings
from .traffic import checked_traffic, environment

pytestmark = pytest.mark.slow

DISPATCHER = """
import multiprocessing, signal, sys
from multiprocessing.connection import Listener
from tests.servers.app import record

with multiprocessing.get_context(sys.argv[1]).Pool(2) as workers:
    # The workers must not inherit this: one that waits for its queue can miss a handler written in Python.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with Listener(("127.0.0.1", int(sys.argv[2])), backlog=64) as listener:
        while True:
            caller = listener.accept()
            try:
                workers.apply_async(record, [caller.recv()], {}, caller.send, caller.send)
            except EOFError:
                pass
"""


@pytest.mark.parametrize(
    ("method", "pool_class"),
    [
        ("fork", "ConnectionPool"),
        ("fork", "FailoverPool"),
        ("forkserver", "ConnectionPool"),
        ("spawn", "ConnectionPool"),
    ],
)
def test_multiprocessing_workers_answer_truly(server, table, start, method, pool_class):
    port = free_port()
    command = [sys.executable, "-c", DISPATCHER, method, str(port)]
    start(Service(command, port=port, env=environment(server, pool_class)))

    def call(number):
        with Client(("127.0.0.1", port)) as dispatcher:
            dispatcher.send(number)
            if isinstance(answer := dispatcher.recv(), Exception):
                raise answer
            return answer

    with checked_traffic(server, call) as traffic:
        traffic.restart_database(workers=2)
    assert traffic.was_preloaded() == (method == "fork")


def test_celery_prefork_workers_answer_truly(server, table, start, tmp_path, pool_class):
    for name in ("queue", "outbox"):
        (tmp_path / name).mkdir()
    command = [sys.executable, "-m", "celery", "--app=tests.servers.tasks", "worker", "--pool=prefork"]
    command += ["--concurrency=2", "--without-mingle", "--without-gossip", "--without-heartbeat"]
    env = {**environment(server, pool_class.__name__), "BROKER_FOLDER": str(tmp_path)}
    worker = start(Service(command, env=env))
    config = settings(tmp_path)
    config["broker_transport_options"]["data_folder_out"] = str(tmp_path / "outbox")
    sending = threading.Lock()

    with Celery(set_as_current=False, **config) as client:

        def call(number):
            with sending:
                client.send_task("record", [number])
                # The transport writes in place, so a worker could read half a message.
                for message in (tmp_path / "outbox").iterdir():
                    message.rename(tmp_path / "queue" / message.name)
            answer = tmp_path / f"{number}.answer"
            until(answer.exists, patience=60)
            return json.loads(answer.read_text())

        with checked_traffic(server, call) as traffic:
            traffic.restart_database(workers=2)
    assert traffic.was_preloaded()
    assert "Traceback" not in worker.log()
