"""The promises of the matrix.

To add one, write a function under `@promise`. It checks one cell, through `rig.app()` and `rig.way`. It lets
a refusal through, for the matrix to look up in `refusals.py`.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import psycopg
from psycopg import errors

from syncpool import CommitOutcomeUnknown, DeadlineExceeded, PoolTimeout, deadline
from syncpool._runtime.clock import Clock

from ..helpers import one, until
from .entries import ENTRIES
from .routes import PGPOOL, TRANSACTION
from .ways import WAYS, Loan

#: The seconds for a time limit. If one passes before the statement has begun, the next is tried.
LENGTHS = [0.01 * 3**n for n in range(8)]


@dataclass(frozen=True)
class Promise:
    check: Callable
    #: Each is passed to `check`, in cells of its own.
    cases: dict
    #: Says whether there is such a cell.
    where: Callable
    #: The entry points whose rows are quick tests even on a session pooler and on Pgpool.
    quick_entries: tuple


PROMISES = {}


def promise(cases, where=lambda cell: True, quick_entries=("connection", "query")):
    def register(check):
        PROMISES[check.__name__] = Promise(check, cases, where, quick_entries)
        return check

    return register


def expect(what, found, wanted):
    assert found == wanted, f"{what}: {found!r}, and not {wanted!r}"


def error_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error
    return None


def expect_error(error, wanted):
    assert isinstance(error, wanted), f"the caller got {error!r}, and not {wanted}"


def expect_whole(rig, app):
    """Check that the pool's only slot serves the next borrower, and that it gets its own answer."""
    expect("the next borrower read", app.call_as_next_borrower(lambda loan: rig.way.ask(loan, "'ok'")), "ok")


def ask_as_other_client(rig, app, expression):
    # psycopg can end a pipeline with a Flush after its Sync. PgBouncer then keeps the server session for that
    # client until its next statement.
    if rig.cell.way in ("executemany", "pipeline"):
        app.call(lambda loan: loan.execute("select 1"))
    with rig.route.connect() as other:
        return one(other, f"select ({expression})::text")


def lends_connection(cell):
    return ENTRIES[cell.entry].lends_connection


def can_send(cell):
    return hasattr(WAYS[cell.way], "send")


# The settings of the pool and of the loan hold.


class Setting(NamedTuple):
    values: dict
    expression: str
    #: The expression's value with the setting, and without.
    shown: str
    default: str


SETTINGS = {
    "role": Setting(
        {"role": "tenant", "app.tenant": "a"},
        "(select string_agg(owner, '' order by owner) from secrets)",
        "a",
        "ab",
    ),
    "search_path": Setting({"search_path": "other"}, "(select name from place)", "other", "public"),
    "statement_timeout": Setting(
        {"statement_timeout": "10min"}, "current_setting('statement_timeout')", "10min", "0"
    ),
    "isolation": Setting(
        {"default_transaction_isolation": "serializable"},
        "current_setting('transaction_isolation')",
        "serializable",
        "read committed",
    ),
    "read-only": Setting(
        {"default_transaction_read_only": "on"}, "current_setting('transaction_read_only')", "on", "off"
    ),
    "TimeZone": Setting(
        {"TimeZone": "Asia/Tokyo"},
        "timestamptz '2025-01-01 20:00+00'",
        "2025-01-02 05:00:00+09",
        "2025-01-01 20:00:00+00",
    ),
    "client_encoding": Setting({"client_encoding": "LATIN1"}, "chr(233) || length('é')", "é1", "é1"),
}
#: The cases of a promise that holds for settings from either source. Each names an argument of `Rig.app`.
SOURCES = {"the pool's": "settings", "the loan's": "loan_settings"}


def read_setting(rig, loan, setting):
    # Python writes an offset with its minutes, and COPY doesn't.
    value = rig.way.ask(loan, setting.expression)
    return value if isinstance(value, str) else str(value).removesuffix(":00")


def expect_setting(rig, app, setting):
    # The pool may apply settings in one way when they are new to it, and in another afterwards. They are new
    # to the first way, which therefore has a second loan.
    for _ in range(2 if rig.cell.way == app.ways[0] else 1):
        found = app.call(lambda loan: [read_setting(rig, loan, setting) for _ in range(2)])
        expect("the first two statements read", found, [setting.shown] * 2)
    if rig.route.name == TRANSACTION:
        expect("another client read", ask_as_other_client(rig, app, setting.expression), setting.default)


def is_repeated_refusal(cell):
    """A pool that refuses its settings lends nothing, so one way shows that. Each refusal is slow."""
    return (cell.case, cell.route) == ("client_encoding", TRANSACTION) and cell.way != "execute"


@promise(SETTINGS, where=lambda cell: not is_repeated_refusal(cell))
def pools_settings_hold(rig, setting):
    expect_setting(rig, rig.app(settings=setting.values), setting)


@promise(SETTINGS)
def loans_settings_hold_for_that_loan(rig, setting):
    app = rig.app(loan_settings=setting.values)
    expect_setting(rig, app, setting)
    found = app.call_as_next_borrower(lambda loan: read_setting(rig, loan, setting))
    expect("the next borrower read", found, setting.default)


@promise(SOURCES)
def read_only_setting_stops_a_write(rig, source):
    app, key = rig.app(**{source: SETTINGS["read-only"].values}), rig.new_key()
    error = error_of(app.call, lambda loan: rig.way.insert(loan, key, "none"))
    expect_error(error, errors.ReadOnlySqlTransaction)
    expect("rows committed", rig.committed(key), 0)


@promise(SOURCES)
def statement_timeout_ends_a_statement(rig, source):
    for seconds in LENGTHS:
        app, before = rig.app(**{source: {"statement_timeout": round(seconds * 1000)}}), rig.arrivals()
        error = error_of(app.call, lambda loan, stall=f"stall({seconds + 0.1})": rig.way.ask(loan, stall))
        if rig.arrivals() > before:
            return expect_error(error, errors.QueryCanceled)
    raise AssertionError(f"the statement never began: {error!r}")


@promise(SOURCES, where=lambda cell: can_send(cell) and lends_connection(cell))
def reset_goes_back_to_the_setting(rig, source):
    setting = SETTINGS["statement_timeout"]

    def work(loan):
        rig.way.send(loan, "set local statement_timeout = '20min'")
        rig.way.send(loan, "reset statement_timeout")
        return read_setting(rig, loan, setting)

    expect("after RESET, the loan read", rig.app(**{source: setting.values}).call(work), setting.shown)


@promise(
    {
        "after COMMIT": "commit; select current_setting('statement_timeout')",
        "after ROLLBACK": "rollback; select current_setting('statement_timeout')",
        "after RESET": "reset statement_timeout; select current_setting('statement_timeout')",
    },
    where=lambda cell: cell.way == "execute" and lends_connection(cell),
)
def settings_hold_to_the_end_of_a_string(rig, string):
    def work(loan):
        cursor = loan.conn.execute(string)
        cursor.nextset()
        return cursor.fetchone()[0]

    setting = SETTINGS["statement_timeout"]
    expect("the last statement read", rig.app(settings=setting.values).call(work), setting.shown)


# Behind a transaction pooler, settings change how a commit is sent, so some promises are checked both ways.

PLAIN_AND_SET = {"no settings": {}, "settings": {"app.tenant": "a"}}


def is_distinct(cell):
    return cell.case == "no settings" or cell.route == TRANSACTION


@promise(
    PLAIN_AND_SET,
    where=lambda cell: (
        cell.way == "execute" and (cell.entry == "query" or (cell.autocommit and cell.entry != "run"))
    ),
)
def statement_that_allows_no_transaction_runs(rig, settings):
    rig.app(loan_settings=settings).call(lambda loan: rig.way.send(loan, "vacuum place"))


# A loan leaves nothing behind.

#: Each is an expression, which every way can run.
LEFT_BY_EXPRESSIONS = {
    "set_config": "set_config('work_mem', '77MB', false)",
    "advisory lock": "pg_advisory_lock(7)::text",
    "setseed": "setseed(0.5)::text",
    "function": "leave_state()",
}
LEFT_BY_STATEMENTS = {
    "SET": "/* a comment */ set work_mem = '77MB'",
    "SET ROLE": "set role tenant",
    "RESET ALL": "reset all",
    "LISTEN": "listen litter",
    "PREPARE": "prepare litter as select 1",
    "temporary table": "create temporary table litter ()",
    "WITH HOLD": "declare litter cursor with hold for select 1",
}
#: Names all that is left on a session, or lost from it. The parameter is the first number after the seed.
LITTER = """concat_ws(', ',
    case when current_setting('work_mem') = '77MB' then 'a setting' end,
    case when current_user <> 'postgres' then 'a role' end,
    case when to_regclass('pg_temp.litter') is not null then 'a table' end,
    case when random() = {!r} then 'a seed' end,
    (select 'a lock' from pg_lock_status() where locktype = 'advisory' and pid = pg_backend_pid()),
    (select 'a channel' from pg_listening_channels()),
    (select 'a statement' from pg_prepared_statement() where name = 'litter'),
    (select 'a cursor' from pg_cursor() where name = 'litter'))"""


def can_leave(cell):
    if cell.case == "function":  # Nothing can see into a function, and a shared session can't be reset.
        return cell.route != TRANSACTION
    return cell.case in LEFT_BY_EXPRESSIONS or can_send(cell)


@promise(LEFT_BY_EXPRESSIONS | LEFT_BY_STATEMENTS, where=can_leave)
def nothing_reaches_the_next_borrower(rig, sql):
    app = rig.app(settings={"lock_timeout": "10min"})
    run = rig.way.ask if rig.cell.case in LEFT_BY_EXPRESSIONS else rig.way.send
    litter = LITTER.format(one(rig.admin, "select random() from setseed(0.5)"))
    try:
        app.call(lambda loan: run(loan, sql))
    finally:
        if rig.route.name == TRANSACTION:
            expect("another client found", ask_as_other_client(rig, app, litter), "")
        [found] = app.call(lambda loan: loan.execute(f"select {litter}, current_setting('lock_timeout')"))
        expect("the next borrower found", tuple(found), ("", "10min"))


@promise({"": None}, where=lends_connection)
def returned_connection_cannot_be_used(rig, _):
    app, key = rig.app(), rig.new_key()
    kept = app.call(lambda loan: rig.way.ask(loan, "'used'") and Loan(loan.conn))

    def use_kept_connection(loan=None):
        expect_error(error_of(rig.way.insert, kept, key, "none"), psycopg.InterfaceError)

    use_kept_connection()
    app.call(use_kept_connection)  # Its session now belongs to another loan.
    expect("rows committed", rig.committed(key), 0)


# Commit results are true.


def write(rig, app, fate, afterwards=lambda: None):
    """Insert two rows on a loan. Return the caller's error, the rows committed, and the number of tries."""
    key, tries = rig.new_key(), []

    def work(loan):
        tries.append(None)
        rig.way.insert(loan, key, fate)
        afterwards()

    return error_of(app.call, work), rig.committed(key), len(tries)


@promise(PLAIN_AND_SET, where=is_distinct)
def success_means_committed(rig, settings):
    app = rig.app(loan_settings=settings)
    expect("the error, rows and tries", write(rig, app, "none"), (None, 2, 1))
    expect("the next query() read", app.pool.query("select 'ok'"), [("ok",)])


@promise(PLAIN_AND_SET, where=is_distinct)
def borrowers_exception_rolls_back(rig, settings):
    app = rig.app(loan_settings=settings)
    error, rows, _ = write(rig, app, "none", afterwards=lambda: 1 / 0)
    expect_error(error, ZeroDivisionError)
    expect("rows committed", rows, 2 if app.commits_each_statement else 0)
    expect_whole(rig, app)


def hangs_pgpool(cell):
    """Pgpool 4.3 never finishes its answer if a commit fails at the Sync of one statement, for any client."""
    is_alone = cell.autocommit and cell.entry not in ("query", "run")
    return cell.route == PGPOOL and is_alone and cell.way in ("parameters", "stream")


@promise(PLAIN_AND_SET, where=lambda cell: is_distinct(cell) and not hangs_pgpool(cell))
def refused_commit_raises(rig, settings):
    app = rig.app(loan_settings=settings)
    error, rows, _ = write(rig, app, "conflict in the commit")
    expect_error(error, errors.UniqueViolation)
    expect("rows committed", rows, 0)
    expect_whole(rig, app)


@promise(PLAIN_AND_SET, where=is_distinct)
def swallowed_error_does_not_pass_for_a_commit(rig, settings):
    app, good, bad = rig.app(loan_settings=settings), rig.new_key(), rig.new_key()

    def work(loan):
        rig.way.insert(loan, good, "none")
        expect_error(error_of(rig.way.insert, loan, bad, "fail"), Exception)

    error = error_of(app.call, work)
    expect_error(error, type(None) if app.commits_each_statement else errors.InFailedSqlTransaction)
    expect("rows committed", (rig.committed(good), rig.committed(bad)), (0 if error else 2, 0))
    expect_whole(rig, app)


@promise(PLAIN_AND_SET, where=is_distinct)
def death_in_the_commit_is_an_unknown_outcome(rig, settings):
    app = rig.app(loan_settings=settings)
    error, _, tries = write(rig, app, "die in the commit")
    expect_error(error, CommitOutcomeUnknown)
    expect("tries", tries, 1)
    expect_whole(rig, app)


# A dead connection costs no slot, and is not lent.


@promise({"": None})
def death_in_a_statement_costs_no_slot(rig, _):
    app = rig.app()
    error, rows, _ = write(rig, app, "die")
    expect_error(error, psycopg.OperationalError)
    # The other ways send an autocommit statement in parts, and may hear of the death before the last.
    if not app.commits_each_statement or rig.cell.way in ("execute", "parameters"):
        is_unknown = isinstance(error, CommitOutcomeUnknown)
        expect(
            f"whether {type(error).__name__} is an unknown outcome", is_unknown, app.commits_each_statement
        )
    expect("rows committed", rows, 0)
    expect_whole(rig, app)


@promise({"": None})
def killed_idle_connection_is_not_lent(rig, _):
    app = rig.app()
    rig.route.kill_idle_connection(app.pool, rig.admin)
    expect("the error, rows and tries", write(rig, app, "none"), (None, 2, 1))


# A deadline ends the work, and tells the truth.


def write_under_deadline(rig, app, fate):
    """Write under ever longer deadlines until the rows reach their fate in time, and return that error.

    A busy machine can miss a deadline earlier than that, and what the caller is told must be true then too.
    It can also lose a cancel or have its loan cut, so only one of the tries has to be free of that.
    """
    for seconds in LENGTHS:
        expect_whole(rig, app)
        key, before = rig.new_key(), rig.arrivals()
        with deadline(seconds):
            error = error_of(app.call, lambda loan, key=key: rig.way.insert(loan, key, fate))
        if rig.end_work_that_goes_on() or isinstance(error, CommitOutcomeUnknown):
            continue
        expect(f"rows committed after {error!r}", rig.committed(key), 0 if error else 2)
        expect_error(error, (DeadlineExceeded, PoolTimeout, type(None)))
        if rig.arrivals() > before:
            return error
    raise AssertionError(f"no try ended its work with a known outcome, and the last raised {error!r}")


@promise(PLAIN_AND_SET, where=is_distinct)
def deadline_ends_a_statement(rig, settings):
    app = rig.app(loan_settings=settings)
    expect_error(write_under_deadline(rig, app, "stall"), DeadlineExceeded)
    expect_whole(rig, app)


@promise(PLAIN_AND_SET, where=is_distinct)
def deadline_in_a_commit_tells_the_truth(rig, settings):
    app = rig.app(loan_settings=settings)
    write_under_deadline(rig, app, "slow commit")
    expect_whole(rig, app)


@promise(PLAIN_AND_SET, where=lambda cell: is_distinct(cell) and lends_connection(cell))
def statement_after_the_deadline_commits_nothing(rig, settings):
    app, late, later = rig.app(loan_settings=settings), rig.new_key(), rig.new_key()

    def work(loan):
        with deadline(0.001):
            passed = Clock.now() + 0.001
            until(lambda: Clock.now() > passed)
            error = error_of(rig.way.insert, loan, late, "none")
        assert DeadlineExceeded in map(type, (error, error and error.__cause__)), f"the caller got {error!r}"
        with suppress(Exception):
            rig.way.insert(loan, later, "none")

    # The refusal aborts a transaction, so that catching it can't commit half of the work.
    error = error_of(app.call, work)
    expect_error(error, type(None) if app.commits_each_statement else errors.InFailedSqlTransaction)
    expect("rows committed", (rig.committed(late), rig.committed(later)), (0, 0 if error else 2))
    expect_whole(rig, app)


# The settings of `use_settings` hold for each statement in the block, and for no other.

#: A scope works alike on a session pooler, on Pgpool and with neither.
scope_promise = partial(promise, quick_entries=())
ROLE = SETTINGS["role"]
ENDINGS = {"commit": "commit", "rollback": "rollback"}


def has_requests(cell):
    return ENTRIES[cell.entry].has_requests


def can_end(cell):
    return cell.case == "commit" or lends_connection(cell)


def expect_no_tenant(rig, app):
    expression = "concat(current_user, current_setting('app.tenant', true))"
    if rig.route.name == TRANSACTION:
        expect("another client read", ask_as_other_client(rig, app, expression), "postgres")
    expect("the next borrower read", app.call(lambda loan: rig.way.ask(loan, expression)), "postgres")


@scope_promise({name: SETTINGS[name] for name in ("role", "search_path", "isolation")})
def blocks_settings_hold_for_its_loans(rig, setting):
    app, read = rig.app(), partial(read_setting, rig, setting=setting)
    with app.use_settings(setting.values):
        expect("two loans in the block read", [app.call(read), app.call(read)], [setting.shown] * 2)
    expect("the next borrower read", app.call(read), setting.default)


@scope_promise(ENDINGS, where=can_end)
def blocks_settings_outlast_a_transaction(rig, ending):
    app, read = rig.app(), partial(read_setting, rig, setting=ROLE)
    with app.use_settings(ROLE.values):
        expect("two transactions read", app.call_in_turn(read, read, ending=ending), ["a", "a"])
    expect_no_tenant(rig, app)


@scope_promise(ENDINGS, where=can_end)
def block_begins_and_ends_on_an_open_loan(rig, ending):
    app, read, block = rig.app(), partial(read_setting, rig, setting=ROLE), ExitStack()

    def begin(loan):
        before = read(loan)
        block.enter_context(app.use_settings(ROLE.values))
        return before, read(loan)

    def end(loan):
        with block:
            before = read(loan)
        return before, read(loan)

    # A rollback would take the server's settings back to those before the block began, or before it ended.
    with block:
        found = app.call_in_turn(begin, end, read, ending=ending)
    expect("three transactions read", found, [("ab", "a"), ("a", "ab"), "ab"])
    expect_no_tenant(rig, app)


@scope_promise({"": None})
def blocks_nest(rig, _):
    app, read = rig.app(), partial(read_setting, rig, setting=ROLE)

    def work(loan):
        with app.use_settings({"app.tenant": "b"}):
            inside = read(loan)
        return inside, read(loan)

    with app.use_settings(ROLE.values):
        expect("inside the inner block and after it, the loan read", app.call(work), ("b", "a"))
    expect_no_tenant(rig, app)


@scope_promise({"": None})
def failed_blocks_settings_reach_no_later_loan(rig, _):
    app, key = rig.app(), rig.new_key()

    def work(loan):
        with app.use_settings({"app.tenant": "a"}):
            rig.way.insert(loan, key, "fail")

    expect_error(error_of(app.call, work), errors.DivisionByZero)
    expect_no_tenant(rig, app)


@scope_promise(ENDINGS, where=has_requests)
def requests_settings_hold_to_its_end(rig, ending):
    app, read = rig.app(), partial(read_setting, rig, setting=ROLE)

    def find_tenant(loan):
        before = read(loan)
        app.use_for_request(ROLE.values)
        return before, read(loan)

    expect("two transactions read", app.call_in_turn(find_tenant, read, ending=ending), [("ab", "a"), "a"])
    expect_no_tenant(rig, app)


# What the application's own SQL has left is not dropped in silence.

#: Each is the SQL that leaves it, an expression that shows it, and that expression's value.
STATES = {
    "SET ROLE": ("set role tenant", "current_user::text", "tenant"),
    "set_config": ("set_config('app.tenant', 'a', false)", "current_setting('app.tenant', true)", "a"),
    "advisory lock": (
        "pg_advisory_lock(7)::text",
        "(select 'held' from pg_lock_status() where locktype = 'advisory' and pid = pg_backend_pid())",
        "held",
    ),
}


def can_leave_state(cell):
    return cell.case != "SET ROLE" or can_send(cell)


def leave(rig, sql, loan):
    (rig.way.send if rig.cell.case == "SET ROLE" else rig.way.ask)(loan, sql)


def expect_state_gone(rig, app, expression, shown):
    found = app.call(lambda loan: rig.way.ask(loan, expression))
    assert found != shown, f"the next borrower read {found!r} too"


@scope_promise(STATES, where=can_leave_state)
def state_outlasts_a_commit(rig, state):
    app, (sql, expression, shown) = rig.app(), state
    _, found = app.call_in_turn(partial(leave, rig, sql), lambda loan: rig.way.ask(loan, expression))
    expect("after the commit, it read", found, shown)
    expect_state_gone(rig, app, expression, shown)


@scope_promise(STATES, where=lambda cell: has_requests(cell) and can_leave_state(cell))
def state_holds_in_a_stream(rig, state):
    app, (sql, expression, shown) = rig.app(), state
    found = app.call_and_stream(partial(leave, rig, sql), lambda loan: rig.way.ask(loan, expression))
    expect("the stream read", found, shown)
    expect_state_gone(rig, app, expression, shown)


@scope_promise({"": None}, where=has_requests)
def requests_settings_hold_in_its_stream(rig, _):
    app, read = rig.app(), partial(read_setting, rig, setting=ROLE)
    expect("the stream read", app.call_and_stream(lambda loan: app.use_for_request(ROLE.values), read), "a")
    expect_no_tenant(rig, app)


# `run()` doesn't repeat committed work.


def run_and_fail_once(rig, function):
    """Call `function` in another pool's `run()`, whose first try then fails. Return the error and tries."""
    tries = []

    def attempt(conn):
        tries.append(None)
        function()
        if len(tries) == 1:
            conn.execute("do $$ begin raise serialization_failure; end $$")

    return error_of(rig.other_pool().run, attempt), len(tries)


@scope_promise({"": None})
def commit_inside_run_ends_its_retries(rig, _):
    app, key = rig.app(), rig.new_key()
    error, tries = run_and_fail_once(rig, lambda: app.call(lambda loan: rig.way.insert(loan, key, "none")))
    expect("the tries and rows", (tries, rig.committed(key)), (1, 2))
    expect_error(error, errors.SerializationFailure)


@scope_promise({"": None}, where=lambda cell: cell.way == "execute" and not cell.autocommit)
def read_inside_run_leaves_its_retries(rig, _):
    app = rig.app()
    expect("the error and tries", run_and_fail_once(rig, lambda: expect_whole(rig, app)), (None, 2))
