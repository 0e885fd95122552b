"""Faults that a borrower causes, and commits that go wrong."""

from __future__ import annotations

import gc

import psycopg
from psycopg.rows import dict_row, tuple_row
from psycopg.types.string import TextLoader

from tests.testbed import Relay

from .kit import Site, Verdict, error_of, start, unless, whole
from .pools import Contender


def session_state(make: Contender, site: Site) -> Verdict:
    name = site.name
    site.sql(
        f"create role {name}; create function {name}() returns text language sql "
        "as $$select set_config('app.c', 'left', false)$$"
    )
    # syncpool's `settings` has the startup options as its counterpart, which all five can take.
    pool = make(site.login(options="-c lock_timeout=7s"), size=1, configure="set work_mem = '7MB'")
    setting = "select current_setting('app.{}', true) = 'left'".format
    leavings = [
        ("SET", "set app.a = 'left'", setting("a")),
        ("SET", "do $$begin set app.b = 'left'; end$$", setting("b")),
        ("SET", f"select {name}()", setting("c")),
        ("settings", "set lock_timeout = '1s'", "select current_setting('lock_timeout') <> '7s'"),
        ("settings", "set work_mem = '1MB'", "select current_setting('work_mem') <> '7MB'"),
        (
            "lock",
            "select pg_advisory_lock(pg_backend_pid())",
            "select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()",
        ),
        ("table", "create temp table mine ()", "select to_regclass('pg_temp.mine')"),
        ("LISTEN", "listen news", "select count(*) from pg_listening_channels()"),
        # The view also lists the unnamed portal in which the question itself may run.
        (
            "cursor",
            "declare c cursor with hold for select 1",
            "select count(*) from pg_cursors where name <> ''",
        ),
        ("role", f"set role {name}", "select current_user <> session_user"),
    ]
    seen = []
    for what, leave, look in leavings:
        pool.sql(leave)
        if pool.sql(look):
            seen.append(what)
    return unless(seen)


def object_state(make: Contender, site: Site) -> Verdict:
    pool = make(site.login(), size=1)
    notices: list[object] = []
    with pool.borrow() as loan:
        loan.driver.read_only = True
        loan.driver.row_factory = dict_row
        loan.driver.adapters.register_loader("int4", TextLoader)
        loan.driver.add_notice_handler(notices.append)
    with pool.borrow() as loan:
        loan.sql("do $$begin raise notice 'private'; end$$")
        seen = {
            "attributes": loan.driver.read_only or loan.driver.row_factory is dict_row,
            "adapters": loan.driver.cursor(row_factory=tuple_row).execute("select 1").fetchone() == ("1",),
            "handlers": notices,
        }
    return unless([what for what, there in seen.items() if there])


def _used_after_return(make: Contender, site: Site, cursor: bool) -> Verdict:
    pool = make(site.login(), size=1)
    with pool.borrow() as old:
        use = old.driver.cursor().execute if cursor else old.sql
    with pool.borrow() as new:
        new.sql("set local app.owner = 'new'")
        raised = error_of(use, "set local app.owner = 'old'")
        if new.sql("show app.owner") != "new":
            return unless(["reached the next loan"])
    return unless([] if raised else ["no error"])


def kept_connection(make: Contender, site: Site) -> Verdict:
    return _used_after_return(make, site, cursor=False)


def kept_cursor(make: Contender, site: Site) -> Verdict:
    return _used_after_return(make, site, cursor=True)


def abandoned(make: Contender, site: Site) -> Verdict:
    pool, table = make(site.login()).warm(), site.table()
    for number in range(pool.needs.size):
        start(lambda n: pool.take().sql(f"insert into {table} values ({n})"), number).result()
    gc.collect()
    if not whole(pool):
        return unless(["slots lost"])
    return unless(["committed"] if site.ids() else [])


def commit_fails(make: Contender, site: Site) -> Verdict:
    pool = make(site.login(), size=1)
    error = error_of(pool.sql, f"insert into {site.table()} values (1), (1)")
    if not isinstance(getattr(error, "orig", error), psycopg.errors.UniqueViolation):
        return unless(["not the server's error"])
    return unless([] if whole(pool) else ["slot lost"])


def reset_fails(make: Contender, site: Site) -> Verdict:
    pool = make(site.login(), size=1, reset="select 1 / 0")
    if error_of(pool.sql, f"insert into {site.table()} values (1)"):
        return unless(["raised"])
    return unless([] if site.ids() == [1] and whole(pool) else ["row or slot lost"])


def commit_lost(make: Contender, site: Site) -> Verdict:
    """Any class of error will do, if a link that drops before the commit gives another."""
    kinds = []
    for statement in ("select pg_sleep(1)", f"insert into {site.slow_table()} values (1)"):
        with Relay((site.host, site.port)) as relay:
            pool = make(site.login(port=relay.port), size=1).warm()
            request = start(pool.sql, statement)
            site.await_sleep()
            relay.drop()
            error = request.exception()
            if error is None:
                return unless(["no error"])
            kinds.append(type(getattr(error, "orig", error)))
            site.sql("select pg_terminate_backend(pid, 5000) from unnest(%s::int[]) pid", [site.sessions()])
    return unless(["same error as before a commit"] if kinds[0] is kinds[1] else [])


def stale_statement(make: Contender, site: Site) -> Verdict:
    pool, table = make(site.login(), size=1), site.table()
    site.sql(f"insert into {table} values (1)")
    for _ in range(10):
        pool.sql(f"select * from {table}")
    site.sql(f"alter table {table} add column more int")
    errors = sum(error_of(pool.sql, f"select * from {table}") is not None for _ in range(10))
    return Verdict(not errors, errors)
