"""Every drill, in the table's order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from . import borrowers, deadlines, failovers, jobs, ledger, load, outages, overload, poolers, processes, web
from .kit import Site, Verdict
from .pools import Contender


@dataclass(frozen=True)
class Apart:
    """Each contender meets the fault in a process of its own, with a share of the common server."""

    function: Callable[[Contender, Site], Verdict]
    #: They go one after another, since together they would need more processor time than there is.
    in_turn: bool = False


@dataclass(frozen=True)
class Together:
    """All meet one fault, on servers of the drill's own. Its argument, 0 to 1, picks the outage's length."""

    function: Callable[[float], list[Verdict]]
    trials: int = 1


@dataclass(frozen=True)
class Drill:
    name: str
    fault: str
    outcome: str
    how: Apart | Together
    unit: str = ""
    #: No other drill runs beside it, since it loads the machine or is upset by load.
    alone: bool = False
    #: The class of syncpool's that the drill runs.
    pool: str = "ConnectionPool"


DRILLS = (
    Drill(
        "idle-ended",
        "The server ends every idle session",
        "No request fails, or takes 1 s",
        Apart(outages.idle_ended),
        "s",
        alone=True,
    ),
    Drill(
        "outage",
        "The server is down for 8 to 24 s",
        "Served within 2 s of its return",
        Together(outages.long_outage, trials=3),
        "s",
    ),
    Drill(
        "stampede",
        "20 pools of 10 wait on a stopped server",
        "One attempt at a time per pool, spread out; all recover",
        Apart(outages.stampede),
        "tries/s",
        alone=True,
    ),
    Drill(
        "idle-frozen",
        "Idle sessions freeze, with TCP up",
        "Served inside the timeout",
        Apart(outages.idle_frozen),
        "s",
    ),
    Drill(
        "fork",
        "A warm pool is forked",
        "The child has its own sessions; the parent's are untouched",
        Apart(processes.fork),
    ),
    Drill("fork-locked", "It is forked with its lock held", "The same", Apart(processes.fork_locked)),
    Drill("fork-on-loan", "It is forked with a loan open", "The same", Apart(processes.fork_on_loan)),
    Drill(
        "session-state",
        "A borrower leaves state on the server",
        "The next sees only what was configured",
        Apart(borrowers.session_state),
    ),
    Drill(
        "object-state",
        "A borrower changes the driver's connection",
        "The next sees none of it",
        Apart(borrowers.object_state),
    ),
    Drill(
        "kept-connection",
        "A connection is used after return",
        "It raises, and reaches nobody",
        Apart(borrowers.kept_connection),
    ),
    Drill("kept-cursor", "A driver cursor is used after return", "The same", Apart(borrowers.kept_cursor)),
    Drill(
        "abandoned",
        "Threads end without returning loans",
        "The pool recovers, with nothing committed",
        Apart(borrowers.abandoned),
    ),
    Drill(
        "interrupts",
        "A signal raises in a wait, a query or a return",
        "No slot is lost, no half-used connection lent",
        Apart(processes.interrupts),
    ),
    Drill("commit-fails", "A commit fails", "It raises", Apart(borrowers.commit_fails)),
    Drill("reset-fails", "A reset fails after a commit", "It doesn't raise", Apart(borrowers.reset_fails)),
    Drill(
        "commit-lost",
        "The link drops during a commit",
        "The error says that the outcome is unknown",
        Apart(borrowers.commit_lost),
    ),
    Drill(
        "stale-statement",
        "A migration makes a prepared statement stale",
        "No request fails",
        Apart(borrowers.stale_statement),
        "failed",
    ),
    Drill(
        "fairness",
        "32 threads on 4 connections",
        "The worst wait is under 2 fair turns",
        Apart(load.fairness),
        "turns",
        alone=True,
    ),
    Drill(
        "overload",
        "40 requests a second, each with a setting; 4 connections, a 70 ms link, timeout=1",
        "90% of capacity is served; no connection is closed",
        Apart(load.overload),
        alone=True,
    ),
    *(
        Drill(
            f"flood-{multiple}x",
            f"Requests of 0.1 s arrive at {multiple} times the pool's capacity, with queue_target=0.1",
            "90% of capacity is served; p99 is under 0.4 s after the first 2 s",
            Apart(partial(overload.flood, multiple), in_turn=True),
            "s",
            alone=True,
        )
        for multiple in (2, 5)
    ),
    Drill(
        "bursts",
        "Three bursts of 24 such requests, with the same settings",
        "No request fails",
        Apart(overload.bursts),
        "failed",
        alone=True,
    ),
    Drill(
        "starvation",
        "20 slow reports are offered to a pool of 4, with label_limits of 2",
        "The other requests' p99 is within twice the usual",
        Apart(overload.starvation),
        "s",
        alone=True,
    ),
    Drill(
        "deadline",
        "A transaction outlasts its deadline of 0.5 s",
        "It fails within 0.1 s; the server stops the work; the connection is kept",
        Apart(deadlines.slow_work),
        "s",
        alone=True,
    ),
    Drill(
        "deadline-frozen",
        "The link freezes in a statement with that deadline, with TCP up",
        "It fails within 1.5 s of the deadline",
        Apart(deadlines.frozen_link),
        "s",
    ),
    Drill(
        "late-cancel",
        "A write outlasts its deadline of 0.5 s; a proxy passes the cancel on late",
        "The cancel hits no later work, and hides no commit",
        Apart(deadlines.late_cancel),
        "s",
        alone=True,
    ),
    Drill(
        "streamed-export",
        "Flask streams a tenant's rows after the view has returned, while other tenants use the pool",
        "The export has all of its own rows, and none of another's",
        Apart(web.streamed_export),
    ),
    Drill(
        "retrying-clients",
        "24 clients resend on a 503; each request commits and borrows again; 2 connections, timeout=0.3",
        "Nothing is stored twice",
        Apart(web.retrying_clients),
        alone=True,
    ),
    Drill(
        "lost-lock",
        "The session with a job's advisory lock is killed, and a second run takes the lock",
        "The first run commits nothing afterwards",
        Apart(jobs.lost_lock),
    ),
    Drill(
        "shrink",
        "A burst, then a trickle, with max_idle=2",
        "Down to 2 connections within 4 s",
        Apart(load.shrink),
        "s",
    ),
    Drill(
        "cold-burst",
        "10 callers, a cold pool, a 300 ms link",
        "All served in under 2 connects' time",
        Apart(load.cold_burst),
        "connects",
        alone=True,
    ),
    Drill(
        "never-closed",
        "A script never closes its pool",
        "It exits within 2 s, and prints nothing",
        Apart(processes.never_closed),
        "s",
        alone=True,
    ),
    Drill(
        "pgpool",
        "Pgpool-II sends reads to a standby; a loan sets its tenant with SET LOCAL",
        "The next loan sees none of its rows, or the pool refuses Pgpool by name",
        Together(poolers.pgpool),
    ),
    Drill(
        "busy-pgbouncer",
        "PgBouncer's queue is 2 s long, with timeout=5",
        "No request fails; no connection is closed",
        Apart(poolers.busy_pgbouncer),
        pool="FailoverPool",
    ),
    Drill(
        "name-moves",
        "The name moves; the old primary stays up",
        "Writes follow within 3 s",
        Together(failovers.name_moves, trials=3),
        "s",
        pool="FailoverPool",
    ),
    Drill(
        "name-moves-late",
        "The old primary returns as a standby; the name moves late",
        "Writes work within 3 s of the move",
        Together(failovers.name_moves_late, trials=3),
        "s",
        pool="FailoverPool",
    ),
    Drill(
        "read-only",
        "A host list; the old primary is made read-only",
        "Writes work within 1 s",
        Together(failovers.read_only, trials=3),
        "s",
        pool="FailoverPool",
    ),
    Drill(
        "killed",
        "A host list; the primary is killed",
        "Writes work within 2 s",
        Together(failovers.killed, trials=3),
        "s",
        pool="FailoverPool",
    ),
    Drill(
        "packets-dropped",
        "The primary's packets are dropped; the name moves",
        "Writes work within 2.5 s; deadlines hold; loans end",
        Together(failovers.packets_dropped, trials=2),
        "s",
        pool="FailoverPool",
    ),
    Drill(
        "switchover",
        "A planned switchover under load",
        "No call fails, but for a commit in flight",
        Together(ledger.switchover, trials=2),
        "failed",
        pool="FailoverPool",
    ),
    Drill(
        "resolver",
        "The resolver fails, then hangs",
        "Live connections serve; deadlines hold; no pile of threads",
        Apart(outages.resolver),
        "s",
        pool="FailoverPool",
    ),
    Drill(
        "ledger",
        "20 failovers under load, with synchronous replication",
        "No acknowledged row is lost, and none doubled",
        Together(ledger.twenty_failovers),
        pool="FailoverPool",
    ),
)
