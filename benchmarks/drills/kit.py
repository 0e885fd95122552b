"""What drills are made of: a verdict, a share of a server, and threads that may never come back."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from tests.testbed import Server

from .pools import Pool

_Value = TypeVar("_Value")
now = time.monotonic


@dataclass
class Verdict:
    #: None if the drill itself broke, which says nothing of the contender.
    held: bool | None
    #: Lower is better. Infinite if what was waited for never came.
    figure: float | None = None
    note: str = ""


def unless(faults: list[str], figure: float | None = None) -> Verdict:
    return Verdict(not faults, figure, ", ".join(dict.fromkeys(faults)))


class Site(Server):
    """One contender's share of the common server. `name` is for its table and its application_name."""

    def __init__(self, server: Server) -> None:
        self.host, self.port, self.password = server.host, server.port, server.password
        self.name = f"drill_{secrets.token_hex(6)}"

    def login(self, **overrides: Any) -> str:
        return self.conninfo(application_name=self.name, **overrides)

    def sessions(self, where: str = "true") -> list[int]:
        query = f"select pid from pg_stat_activity where application_name = %s and {where}"
        return [pid for (pid,) in self.sql(query, [self.name])]

    def table(self) -> str:
        self.sql(f"create table {self.name} (id int unique deferrable initially deferred)")
        return self.name

    def slow_table(self) -> str:
        """A commit that wrote to it takes a second."""
        self.sql(
            f"create function {self.table()}() returns trigger language plpgsql "
            "as 'begin perform pg_sleep(1); return null; end'; "
            f"create constraint trigger slow after insert on {self.name} initially deferred "
            f"for each row execute function {self.name}()"
        )
        return self.name

    def ids(self) -> list[int]:
        return [number for (number,) in self.sql(f"select id from {self.name} order by id")]

    def await_sleep(self) -> None:
        if not until(lambda: self.sessions("wait_event = 'PgSleep'"), 20):
            raise TimeoutError("no session came to sleep")

    def start(self, mode: str = "") -> NoReturn:
        raise RuntimeError("other drills are using this server")

    stop = destroy = start


def start(function: Callable[..., _Value], *args: Any) -> Future[_Value]:
    """Run it on a thread that won't keep the process alive."""
    future: Future[_Value] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def ends(future: Future[Any], seconds: float) -> bool:
    return bool(wait([future], max(0.0, seconds)).done)


def error_of(function: Callable[..., object], *args: Any) -> Exception | None:
    try:
        function(*args)
    except Exception as error:
        return error
    return None


def until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = now() + seconds
    while not condition():
        if now() > deadline:
            return False
        time.sleep(0.05)
    return True


def between(low: float, high: float, phase: float) -> float:
    return low + (high - low) * phase


def whole(pool: Pool) -> bool:
    warming = start(pool.warm)
    return ends(warming, 10) and warming.exception() is None
