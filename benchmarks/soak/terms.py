"""What the workers and the process that drives them agree on."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from enum import Enum

from examples.demo.workload import Outcome

WORKERS = 3
MAX_SIZE = 3
#: Threads in each request. There are more than connections, so some of them queue.
BORROWERS = 4
TIMEOUT = 1.0
QUEUE_TARGET = 0.1
#: The label of a report. Reports may hold one of a worker's connections.
REPORT = "GET /reports/ledger"
LABEL_LIMITS = {"GET /reports/*": 1}
#: Seconds for anything that must happen, on however busy a machine.
PATIENCE = 90.0
APPLICATION = "soak"
#: The table ``statements`` has one row for each tenant and page.
TENANTS = 5
PAGES = 3
STATEMENT_PAGE = "select tenant from statements where page = {}"
#: The driver sends numbered notifications, or calls, on this channel.
CHANNEL = "calls"
#: Seconds by which the standby replays each commit late, so that a read that came too soon would miss it.
REPLAY_DELAY = 0.02
#: In a worker behind PgBouncer, the servers' own address.
DIRECT = os.environ.get("SOAK_DIRECT") or None
#: In a worker, whether its threads are gevent's.
GEVENT = bool(os.environ.get("SOAK_GEVENT"))


class Stuck(Exception):
    """The run can't go on."""

    def __init__(self, message: str, check: str = "service") -> None:
        super().__init__(message)
        self.check = check


class Strike(Enum):
    """Where one of the pool's limits caught a borrower."""

    QUEUE = "deadline in the queue"
    STATEMENT = "deadline in a statement"
    BEFORE_COMMIT = "deadline before the commit"
    DURING_COMMIT = "deadline during the commit"
    AFTER_COMMIT = "deadline after the commit"
    RETRY_AFTER = "Retry-After"
    QUEUE_TARGET = "queue_target"
    LABEL_LIMIT = "label_limits"


@dataclass(frozen=True)
class Job:
    """One write to the ledger."""

    number: int
    #: "block", "getconn", "run", "query", "rollback" or "abandon". A "knock" only borrows, and has number 0.
    #: A "customer" writes through the Flask or the Django application.
    style: str
    #: Seconds that it sleeps on the server.
    nap: float
    #: Seconds until a signal raises KeyboardInterrupt in it. 0 means never.
    interrupt: float = 0.0
    #: Seconds for `syncpool.deadline`.
    deadline: float | None = None
    #: If given, it holds back its commit until this many seconds before the deadline. Negative means after.
    commit_lead: float | None = None
    label: str | None = None
    #: Seconds from the start of the request until it begins.
    delay: float = 0.0


@dataclass
class Export:
    """A streamed response, as far as it got."""

    tenant: int
    #: The tenant of each row.
    rows: list[int] = field(default_factory=list)
    is_whole: bool = False


@dataclass
class Receipt:
    """What a borrower was told, and what it saw."""

    number: int
    outcome: Outcome = Outcome.UNKNOWN
    error: str = ""
    #: When its checkout began and ended, by the system's monotonic clock.
    asked: float = 0.0
    answered: float = 0.0
    #: When its deadline passed, and when it was done.
    expires_at: float = math.inf
    ended: float = 0.0
    #: The start and end of each stretch of its request in which the worker stood still.
    stalls: list[tuple[float, float]] = field(default_factory=list)
    strike: Strike | None = None
    #: For a customer: its site, the status of each try at its deposit, and the export that followed.
    site: str = ""
    statuses: list[int] = field(default_factory=list)
    export: Export | None = None
    #: From the crew: a call that it has heard before it wrote and read again, or the server of one read.
    answers: int = 0
    read_from: str = ""
    #: Each is the name of a check, and what broke it.
    findings: list[tuple[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Census:
    """One worker at rest, holding as many loans as its pool will give."""

    loans: int
    threads: int
    descriptors: int
    #: Blocks that Python's allocator has out, which shows a small leak long before `resident` does.
    blocks: int
    resident: int
    thread_names: tuple[str, ...] = ()
