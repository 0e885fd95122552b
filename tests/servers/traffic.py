"""Concurrent callers of `app.record`, and the checks on all that they were told."""

import http.client
import itertools
import json
from contextlib import closing, contextmanager

from ..helpers import backends, ids, in_thread, stopped, until

CALLERS = 8


def environment(server, pool_class):
    return {"DATABASE_URL": server.conninfo(), "POOL_CLASS": pool_class}


def get(port, path):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        client.request("GET", f"/{path}", headers={"Connection": "close"})
        response = client.getresponse()
        body = response.read()
    assert response.status == 200, body
    return json.loads(body)


class Traffic:
    def __init__(self, server, call):
        self.server = server
        self.call = call
        #: Each is a number and its answer, which is None if the caller can't know whether it was written.
        self.answers = []
        self.running = True
        self.numbers = itertools.count()
        self.callers = [in_thread(self.keep_calling) for _ in range(CALLERS)]

    def keep_calling(self):
        while self.running:
            number = next(self.numbers)
            self.answers.append((number, self.call(number)))

    def until(self, condition):
        until(lambda: [caller() for caller in self.callers if caller.done()] or condition(), patience=60)

    def pids(self, since=0):
        return {answer["pid"] for _, answer in self.answers[since:] if answer}

    def restart_database(self, workers):
        """The processes that served before the restart must all serve after it."""
        self.until(lambda: len(self.pids()) == workers and len(self.answers) >= 40)
        if self.was_preloaded():
            session = next(answer for _, answer in self.answers if answer)["import"][1]
            assert int(session.split()[0]) in backends(self.server), "a child ended its parent's session"
        with stopped(self.server):
            mark = len(self.answers) + CALLERS  # past any that were already on their way
        self.until(lambda: len(self.pids(mark)) == workers and len(self.answers) >= mark + 40)
        assert self.pids(mark) == self.pids()

    def check(self):
        known = {number: answer for number, answer in self.answers if answer}
        unknown = {number for number, answer in self.answers if not answer}
        assert len(unknown) <= CALLERS  # only those whose commit met the restart
        assert [answer for number, answer in known.items() if answer["echo"] != number] == []
        assert [answer for answer in known.values() if answer["found"]] == []
        assert set(ids(self.server)) - unknown == known.keys()
        users = {(answer["pid"], answer["session"]) for answer in known.values()}
        users |= {tuple(answer["import"]) for answer in known.values()}
        assert len(users) == len({session for _, session in users}), "two processes shared a session"

    def was_preloaded(self):
        (preloaded,) = {answer["import"][0] != answer["pid"] for _, answer in self.answers if answer}
        return preloaded


@contextmanager
def checked_traffic(server, call):
    traffic = Traffic(server, call)
    try:
        yield traffic
    finally:
        traffic.running = False
        for caller in traffic.callers:
            caller()
    traffic.check()
