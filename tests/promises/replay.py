"""Runs a program, and records what each step returned or raised, and what had been committed after it."""

from contextlib import contextmanager, nullcontext
from functools import cache

import psycopg

import syncpool

from .ways import rows_of

COMMITTED = """select array(select items::text from items order by id),
    array(select code::text from public.codes union all select code from other.codes order by 1)"""
CLEAR = "delete from items; delete from public.codes; delete from other.codes; select setval('tickets', 1)"


def results_of(cursor):
    results = [(rows_of(cursor), cursor.rowcount, cursor.statusmessage)]
    while cursor.nextset():
        results.append((rows_of(cursor), cursor.rowcount, cursor.statusmessage))
    return results


class EitherError(Exception):
    """Stands for the error of a pipeline that may fail both in the client and on the server."""


@contextmanager
def _ignoring_which_error(parameters):
    """psycopg raises the server's error only if that arrives before it reaches an unadaptable parameter."""
    try:
        yield
    except psycopg.Error as error:
        if any(type(value) is object for values in parameters for value in values or ()):
            raise EitherError from error
        raise


def execute(conn, query, params=None):
    return results_of(conn.execute(query, params))


def executemany(conn, query, rows):
    cursor = conn.cursor()
    with _ignoring_which_error(rows):
        cursor.executemany(query, rows, returning=True)
    return results_of(cursor)


def stream(conn, query, params=None):
    return list(conn.cursor().stream(query, params))


def copy_in(conn, rows):
    with conn.cursor().copy("copy items (id, later) from stdin") as copy:
        for row in rows:
            copy.write_row(row)


def copy_out(conn, query):
    with conn.cursor().copy(f"copy ({query}) to stdout") as copy:
        return list(copy.rows())


def pipeline(conn, statements):
    with _ignoring_which_error(params for _, params in statements), conn.pipeline():
        cursors = [conn.execute(*statement) for statement in statements]
    return [results_of(cursor) for cursor in cursors]


def replay(program, pool, admin):
    """Return each step of a program with what came of it. The program starts from empty tables."""
    admin.execute(CLEAR)
    names = {each.__name__: each for each in (execute, executemany, stream, copy_in, copy_out, pipeline)}
    names |= {"pool": pool, "Rollback": psycopg.Rollback}
    seen = []

    def run(step):
        try:
            if step.body is None:
                result = eval(_compiled(step.source), names)
            else:
                manager, _, target = step.source.partition(" as ")
                with eval(manager, names) as names[target]:
                    for inner in step.body:
                        run(inner)
                result = None
            seen.append((step.source, repr(result)))
        except Exception as error:
            # Which of a pipeline's errors psycopg raises depends on when their answers arrive.
            is_echo = isinstance(error, psycopg.errors.PipelineAborted) and error.__context__
            seen.append((step.source, f"raised {type(is_echo or error).__name__}"))
            if not step.is_caught:
                raise

    with syncpool.deadline(600) if program.has_deadline else nullcontext():
        for step in program.steps:
            run(step)
            seen.append(
                (f"the committed rows after {step.source}", repr(admin.execute(COMMITTED).fetchone()))
            )
    return seen


@cache
def _compiled(source):
    try:
        return compile(source, "<step>", "eval")
    except SyntaxError:
        return compile(source, "<step>", "exec")
