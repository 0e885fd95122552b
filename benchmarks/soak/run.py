"""One soak, from starting the servers to the verdict."""

from __future__ import annotations

import time
from collections import Counter

from examples.demo import ledger
from tests.testbed.pair import Pair

from . import levels, verdict
from .faults import FAULTS, Stage, schedule
from .site import Site, open_site
from .terms import PAGES, PATIENCE, TENANTS, WORKERS, Stuck
from .traffic import Traffic

# Some commits take a while, so that faults find them in flight.
_SLOW_COMMITS = """
create function dawdle() returns trigger language plpgsql as 'begin perform pg_sleep(0.03); return null; end';
create constraint trigger dawdle after insert on ledger deferrable initially deferred
    for each row when (new.request % 4 = 0) execute function dawdle()
"""
_STATEMENTS = f"""
create table statements as
    select tenant, page from generate_series(0, {TENANTS - 1}) tenant, generate_series(0, {PAGES - 1}) page;
create role customer;
grant select on statements to customer;
alter table statements enable row level security;
create policy own on statements using (tenant::text = current_setting('soak.tenant', true))
"""


def soak(seconds: float, seed: int) -> bool:
    """Run the soak, and return whether every check passed."""
    with Pair(synchronous=True) as pair:
        ledger.create(pair.primary)
        pair.primary.sql(_SLOW_COMMITS)
        pair.primary.sql(_STATEMENTS)
        with open_site(pair.servers) as site:
            stage = Stage(pair, site, Traffic(site, seed), _choose_elders(site))
            findings: list[verdict.Finding] = []
            finished = False
            try:
                with stage.traffic.flowing():
                    for _ in range(5):
                        stage.traffic.await_service()
                before = levels.settled(stage)
                with stage.traffic.flowing():
                    _cause_faults(stage, seconds, seed)
                findings += verdict.judge_levels(before, levels.settled(stage, before))
                finished = True
            except Stuck as error:
                findings.append((error.check, str(error)))
                print(f"The end of gunicorn's log:\n{site.log()[-4000:]}")
            rows = ledger.read(pair.primary)
            findings += verdict.judge_ledger(stage.traffic.receipts, rows)
            findings += verdict.judge_deposits(stage.traffic.receipts, rows)
            findings += verdict.judge_exports(stage.traffic.receipts)
            findings += verdict.judge_receipts(stage.traffic.receipts, stage.traffic.stalls)
            findings += verdict.judge_log(site.log())
    verdict.announce(findings, finished)
    return not findings


def _choose_elders(site: Site) -> frozenset[int]:
    deadline = time.monotonic() + PATIENCE
    while len(workers := site.workers()) < WORKERS:
        if time.monotonic() > deadline:
            raise RuntimeError(f"the workers did not start. gunicorn said:\n{site.log()}")
        time.sleep(0.05)
    return frozenset(worker.pid for worker in workers[1:])


def _cause_faults(stage: Stage, seconds: float, seed: int) -> None:
    started = time.monotonic()
    caused: Counter[str] = Counter()
    stage.traffic.await_service()
    for fault, length, calm in schedule(seed):
        elapsed = time.monotonic() - started
        if elapsed >= seconds and len(caused) == len(FAULTS):
            break
        print(f"{elapsed:7.1f} s  {fault.name}, {length:.1f} s", flush=True)
        fault.cause(stage, length)
        caused[fault.name] += 1
        stage.traffic.await_service()
        if died := stage.elders - {worker.pid for worker in stage.site.workers()}:
            raise Stuck(f"worker {min(died)} died, and nobody had killed it")
        levels.await_few_backends(stage)
        time.sleep(calm)
    print(f"Faults: {caused.total()} in {elapsed:.0f} s: {verdict.tally(caused)}")
