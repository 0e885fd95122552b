"""One soak, from starting the servers to the verdict."""

from __future__ import annotations

import time
from collections import Counter
from contextlib import ExitStack

from examples.demo import ledger
from tests.testbed.pair import Pair
from tests.testbed.pgbouncer import PgBouncer

from . import levels, verdict
from .faults import FAULTS, Stage, schedule
from .site import Site, open_site
from .terms import CHANNEL, PAGES, PATIENCE, REPLAY_DELAY, TENANTS, WORKERS, Stuck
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
_CREW = """
create table turns (id bigserial primary key, holder bigint not null);
create table notes (id bigserial primary key);
create table calls as select 0 as last
"""
_CALL = f"update calls set last = last + 1 returning last, pg_notify('{CHANNEL}', last::text)"


def soak(seconds: float, seed: int, pgbouncer: bool, gevent: bool) -> bool:
    """Run the soak, and return whether every check passed."""
    with Pair(synchronous=True) as pair, ExitStack() as stack:
        ledger.create(pair.primary)
        pair.primary.sql(_SLOW_COMMITS)
        pair.primary.sql(_STATEMENTS)
        pair.primary.sql(_CREW)
        for server in pair.servers:
            server.configure(recovery_min_apply_delay=f"{REPLAY_DELAY}s")
            server.sql("select pg_reload_conf()")
        bouncers = [stack.enter_context(PgBouncer(each, recent=True)) for each in pair.servers if pgbouncer]
        with open_site(pair.servers, bouncers, gevent) as site:
            stage = Stage(pair, bouncers, site, Traffic(site, seed), _choose_elders(site))
            findings: list[verdict.Finding] = []
            finished = False
            try:
                with stage.traffic.flowing():
                    for _ in range(5):
                        stage.traffic.await_service()
                        _await_crews(stage)
                before = levels.settled(stage)
                with stage.traffic.flowing():
                    _cause_faults(stage, seconds, seed)
                findings += verdict.judge_levels(before, levels.settled(stage, before))
                finished = True
            except Stuck as error:
                findings.append((error.check, str(error)))
                print(f"Stuck: {error}\nThe end of gunicorn's log:\n{site.log()[-4000:]}")
            rows = ledger.read(pair.primary)
            findings += verdict.judge_ledger(stage.traffic.receipts, rows)
            findings += verdict.judge_deposits(stage.traffic.receipts, rows)
            findings += verdict.judge_exports(stage.traffic.receipts)
            turns = pair.primary.sql("select holder from turns order by id")
            findings += verdict.judge_turns([holder for (holder,) in turns])
            findings += verdict.judge_reads(stage.traffic.receipts)
            findings += verdict.judge_receipts(stage.traffic.receipts)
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


def _await_crews(stage: Stage) -> None:
    """Notify until each worker has heard, written and read, and a holder of the lock has written."""
    sql, deadline = stage.pair.primary.sql, time.monotonic() + PATIENCE
    ((first, _),), turns = sql(_CALL), sql("select max(id) from turns")
    while True:
        time.sleep(0.3)
        answers = sum(call >= first for call in stage.traffic.answered.copy().values())
        if answers >= WORKERS and sql("select max(id) from turns") != turns:
            return
        if time.monotonic() > deadline and answers >= WORKERS:
            raise Stuck(f"no holder of the lock has written for {PATIENCE:.0f} s", "locks")
        if time.monotonic() > deadline:
            raise Stuck(f"in {PATIENCE:.0f} s, only {answers} workers heard, wrote and read", "listeners")
        sql(_CALL)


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
        stage.pair.primary.sql(_CALL)  # which a listener that is still away misses
        stage.traffic.await_service()
        if died := stage.elders - {worker.pid for worker in stage.site.workers()}:
            raise Stuck(f"worker {min(died)} died, and nobody had killed it")
        _await_crews(stage)
        levels.await_few_backends(stage)
        time.sleep(calm)
    print(f"Faults: {caused.total()} in {elapsed:.0f} s: {verdict.tally(caused)}")
