"""Random programs for the comparison with plain psycopg.

A program is a few loans, each followed by another borrower's `query()`. Its steps are Python source, so what
a failure prints is what was run. `replay.py` has the functions that they call.
"""

import random
from dataclasses import dataclass, replace
from textwrap import indent

from syncpool._sql.settings import DATE_FORMATS

ZONES = ["Asia/Tokyo", "America/New_York"]
SETTINGS = {
    "app.tenant": ["a", "b"],
    "statement_timeout": ["10min", "20min"],
    "TimeZone": ZONES,
    "search_path": ["other,public", "public"],
    "default_transaction_isolation": ["serializable", "repeatable read"],
}
#: These decide what a statement means when it is parsed.
PARSER_SETTINGS = ["TimeZone", "search_path"]
SHOW = "select *, (table place) from shown"


@dataclass(frozen=True)
class Step:
    """A statement, or a ``with`` block if it has a body. Unless it is caught, its error leaves its block."""

    source: str
    body: tuple | None = None
    is_caught: bool = True

    def __str__(self):
        if self.body is not None:
            return f"with {self.source}:\n" + indent("\n".join(map(str, self.body)) or "pass", "    ")
        return self.source + ("" if self.is_caught else "  # not caught")


@dataclass(frozen=True)
class Program:
    settings: dict
    autocommit: bool
    has_deadline: bool
    steps: tuple

    def __str__(self):
        pool = f"pool = ConnectionPool(settings={self.settings}, kwargs={{'autocommit': {self.autocommit}}})"
        notes = "# Each error is caught at its own step, unless that is marked."
        notes += " All of it runs under a deadline." if self.has_deadline else ""
        return "\n".join([notes, pool, *map(str, self.steps)])

    def simpler(self):
        """Yield each program that lacks one part of this one."""
        for steps in _without_one(self.steps):
            yield replace(self, steps=steps)
        for name in self.settings:
            yield replace(self, settings={key: value for key, value in self.settings.items() if key != name})
        if self.has_deadline:
            yield replace(self, has_deadline=False)


def _without_one(steps):
    for n in range(len(steps)):
        yield steps[:n] + steps[n + 1 :]
    for n, step in enumerate(steps):
        for body in _without_one(step.body or ()):
            yield (*steps[:n], replace(step, body=body), *steps[n + 1 :])


def random_program(seed, shares_sessions):
    """Return a seed's program. For a transaction pooler, it has only SQL that ends with its transaction."""
    return _Writer(random.Random(seed), shares_sessions).program()


class _Writer:
    def __init__(self, rng, shares_sessions):
        self.rng, self.shares_sessions = rng, shares_sessions
        self.pool_settings = self.settings()
        #: The settings of the pool and of the loan that is being written.
        self.in_force = {}
        #: Whether that loan's steps may change `PARSER_SETTINGS`. If so, it has no statement whose meaning
        #: depends on when it was parsed, since plain psycopg itself then gives stale answers.
        self.moves_parser = False
        #: What the step that is being written may put in the column with the deferred constraint.
        self.conflicting_value = 1
        self.has_streamed = False

    def chance(self, probability):
        return self.rng.random() < probability

    def choose(self, *options):
        return self.rng.choice(options)

    def settings(self):
        names = self.rng.sample(list(SETTINGS), self.choose(0, 0, 1, 2, 3))
        return {name: self.choose(*SETTINGS[name]) for name in names}

    def program(self):
        steps = [step for _ in range(3) for step in (self.loan(), self.query())]
        return Program(self.pool_settings, self.chance(0.4), self.chance(0.5), tuple(steps))

    def loan(self):
        settings = self.settings()
        if self.chance(0.05):
            settings["default_transaction_read_only"] = "on"
        self.in_force, self.moves_parser = self.pool_settings | settings, self.chance(0.3)
        self.has_streamed, opening = False, ()
        if not self.shares_sessions and self.chance(0.25):
            statement = self.disguised(self.set_statement(self.choose(*PARSER_SETTINGS), "set"))
            opening = (Step(f"execute(conn, {statement!r}); conn.commit()"),)
        return Step(f"pool.connection(settings={settings}) as conn", opening + self.block(depth=0))

    def query(self):
        self.moves_parser, self.conflicting_value = False, 1
        return Step(f"pool.query({_arguments(self.returning_rows())}, settings={self.settings()})")

    def block(self, depth):
        steps = [self.step(depth) for _ in range(self.rng.randint(1, 4 if depth else 9))]
        if self.chance(0.2):
            steps.append(Step("raise Rollback" if depth and self.chance(0.4) else "1 / 0", is_caught=False))
        return tuple(steps)

    def step(self, depth):
        if depth < 2 and self.chance(0.15):
            return Step("conn.transaction()", self.block(depth + 1))
        source = self.control() if depth == 0 and self.chance(0.25) else self.sql()
        return Step(source, is_caught=self.chance(0.85))

    def control(self):
        return self.choose(
            "conn.commit()",
            "conn.commit()",
            "conn.rollback()",
            "conn.rollback()",
            "conn.autocommit = True",
            "conn.autocommit = False",
            "execute(conn, 'begin')",
            "execute(conn, 'savepoint mine')",
            "execute(conn, 'rollback to mine')",
        )

    def sql(self):
        way = self.choose(*["execute"] * 4, "string", "repeat", "executemany", "stream", "copy", "pipeline")
        # libpq's single-row mode can carry over from a stream into a pipeline, with no pool in between.
        if self.has_streamed and way in ("executemany", "pipeline"):
            way = "execute"
        self.has_streamed |= way == "stream"
        # In autocommit, plain psycopg misreports a refused commit of these three, so it is no model there.
        self.conflicting_value = None if way in ("executemany", "stream", "pipeline") else 1
        if way == "execute":
            query, params = self.statement()
            return f"execute(conn, {_arguments((self.disguised(query) if not params else query, params))})"
        if way == "string":
            # Only the last statement may be a RESET, since the pool refuses a string that goes on after one.
            queries = [self.without_parameters(self.statement) for _ in range(2)]
            first = SHOW if queries[0].startswith("reset") else queries[0]
            return f"execute(conn, {f'{first}; {queries[1]}'!r})"
        if way == "repeat":  # By default, psycopg prepares a statement at its sixth run.
            return f"[execute(conn, {_arguments(self.returning_rows())}) for _ in range(7)]"
        if way == "executemany":
            rows = [self.item() for _ in range(self.rng.randint(1, 3))]
            return f"executemany(conn, 'insert into items values (%s, %s) returning *', {rows})"
        if way == "stream":
            return f"stream(conn, {_arguments(self.returning_rows())})"
        if way == "copy" and self.chance(0.5):
            return f"copy_in(conn, {[self.item(), self.item()]})"
        if way == "copy":
            return f"copy_out(conn, {self.without_parameters(self.returning_rows)!r})"
        return f"pipeline(conn, {[self.statement() for _ in range(self.rng.randint(1, 3))]})"

    def without_parameters(self, write):
        while True:
            query, params = write()
            if params is None:
                return query

    def disguised(self, query):
        return self.choose("{}", "{}", "/* commit; */ {}", "-- set x\n{}", "select ';'; {}").format(query)

    def item(self):
        """Return a row, which may break the primary key, or the deferred constraint, or not be adaptable."""
        later = _Source("object()") if self.chance(0.08) else self.choose(None, None, self.conflicting_value)
        return self.rng.randint(1, 60), later

    def statement(self):
        if self.chance(0.6):
            return self.returning_rows()
        return (self.change_of_setting() if self.chance(0.7) else self.temporary_table()), None

    def returning_rows(self):
        if self.chance(0.1):
            return self.choose(("select 1 / 0", None), ("selec", None), ("select %s", [_Source("object()")]))
        options = [
            (SHOW, None),
            (SHOW, None),
            (SHOW + " where %s", [True]),
            ("insert into items values (%s, %s) returning *", self.item()),
            (f"insert into items values ({self.rng.randint(1, 60)}) returning *", None),
            ("select * from items order by id", None),
            ("select nextval('tickets')", None),
            ("select timestamptz '2025-01-01 20:00+00'", None),
        ]
        if not self.moves_parser:
            options += [
                ("select new_year()::text", None),
                ("select timestamptz '2025-01-01'::text where %s", [True]),
                ("insert into codes values (%s) returning code::text", ["007"]),
            ]
        if not self.shares_sessions and self.chance(0.3):
            options += [("select currval('tickets')", None), ("select count(*) from scratch", None)]
        return self.choose(*options)

    def set_statement(self, name, verb):
        value = self.choose(*SETTINGS[name])
        return f"{verb} {name} = {value if name == 'search_path' else repr(value)}"

    def change_of_setting(self):
        name = self.choose("app.tenant", "statement_timeout", *(PARSER_SETTINGS if self.moves_parser else ()))
        value = self.choose(*SETTINGS[name])
        options = [self.set_statement(name, "set local"), f"select set_config('{name}', '{value}', true)"]
        # A transaction pooler would take the RESET of a date format for the client's new choice.
        if (name in self.in_force and name not in DATE_FORMATS) or not self.shares_sessions:
            options += [f"reset {name}"]
        if not self.shares_sessions:
            options += [self.set_statement(name, "set"), f"select set_config('{name}', '{value}', false)"]
            options += ["reset all"] if self.moves_parser else []
        return self.choose(*options)

    def temporary_table(self):
        ending = " on commit drop" if self.shares_sessions or self.chance(0.3) else ""
        create = f"create temporary table scratch (n int){ending}"
        return self.choose(create, create, "insert into scratch values (1) returning n")


class _Source(str):
    """Is written into a step as it stands."""

    __repr__ = str.__str__


def _arguments(statement):
    query, params = statement
    return repr(query) if params is None else f"{query!r}, {params!r}"
