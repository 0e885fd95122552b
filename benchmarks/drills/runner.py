"""Runs drills side by side, each in processes that can be killed."""

from __future__ import annotations

import logging
import multiprocessing
import os
import random
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from tests.testbed import Server, new_server

from .catalog import Apart, Drill
from .kit import Site, Verdict, start
from .pools import CONTENDERS

LANES = 6
PATIENCE = 300
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__])


def _serve(pipe: Connection, function: Callable[..., object], args: tuple[Any, ...]) -> None:
    def follow_parent() -> None:
        pipe.poll(None)  # the parent never writes, so this is its end
        os._exit(1)

    start(follow_parent)
    logging.disable()
    warnings.simplefilter("ignore")
    try:
        pipe.send(function(*args))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _isolated(function: Callable[..., object], *args: object) -> Any:
    """Gives None if it raised, crashed or hung."""
    ours, theirs = _processes.Pipe()
    process = _processes.Process(target=_serve, args=(theirs, function, args))
    with ours:
        with theirs:
            process.start()
        try:
            if ours.poll(PATIENCE):
                return ours.recv()
            process.kill()
        except EOFError:
            pass
        finally:
            process.join()
    return None


def _trial(drill: Drill, server: Server, phase: float) -> list[Verdict]:
    if isinstance(drill.how, Apart):
        function = drill.how.function
        with ThreadPoolExecutor(1 if drill.how.in_turn else len(CONTENDERS)) as turns:
            verdicts = list(turns.map(lambda make: _isolated(function, make, Site(server)), CONTENDERS))
    else:
        verdicts = _isolated(drill.how.function, phase) or [None] * len(CONTENDERS)
    print(f"ran {drill.name}", file=sys.stderr)
    return [verdict or Verdict(None) for verdict in verdicts]


def _phases(drill: Drill, rounds: int) -> list[float]:
    """One from each equal part of the range, so that short outages and long ones both get their turn."""
    count = rounds * (1 if isinstance(drill.how, Apart) else drill.how.trials)
    return [(part + random.random()) / count for part in range(count)]


def run(drills: Sequence[Drill], rounds: int) -> tuple[str, dict[Drill, list[list[Verdict]]]]:
    """Gives PostgreSQL's version, and for each drill its trials, each with a verdict for each contender."""
    results: dict[Drill, list[list[Verdict]]] = {drill: [] for drill in drills}
    trials = [(drill, phase) for drill in reversed(drills) for phase in _phases(drill, rounds)]  # slow first
    with new_server() as server:

        def run_one(trial: tuple[Drill, float]) -> None:
            results[trial[0]].append(_trial(trial[0], server, trial[1]))

        for alone in (True, False):
            with ThreadPoolExecutor(1 if alone else LANES) as lanes:
                list(lanes.map(run_one, [trial for trial in trials if trial[0].alone == alone]))
        return server.sql("show server_version")[0][0].split()[0], results
