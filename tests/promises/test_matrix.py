"""Each promise holds, or is refused with its cause, through every entry point and on every route.

A test is one row. It goes through the promise's cases, autocommit off and on, and each way to run SQL.
"""

from contextlib import closing
from itertools import product

import pytest

from .entries import ENTRIES
from .matrix import cells_of, check_row
from .promises import PROMISES
from .refusals import REFUSALS, refusal_for
from .routes import PGPOOL, ROUTES, SESSION
from .row_process import RowProcess

ROWS = [row for row in product(PROMISES, ENTRIES, ROUTES) if cells_of(*row)]


def marks_for(promise, entry, route):
    """The pool's own methods show what these two routes do, so their other rows count as slow."""
    is_quick = route not in (SESSION, PGPOOL) or entry in PROMISES[promise].quick_entries
    return [] if is_quick else [pytest.mark.slow]


@pytest.fixture(scope="session")
def row_process():
    with closing(RowProcess()) as process:
        yield process


@pytest.mark.parametrize(
    ("promise", "entry", "route"),
    [pytest.param(*row, marks=marks_for(*row)) for row in ROWS],
    indirect=["route"],
)
def test_promise_is_kept(promise, entry, route, row_process):
    check = row_process.check_row if ENTRIES[entry].needs_own_process else check_row
    if failures := check(promise, entry, route):
        pytest.fail("\n".join(failures), pytrace=False)


def test_each_listed_refusal_has_a_cell():
    used = [refusal_for(cell) for row in ROWS for cell in cells_of(*row)]
    assert [refusal for refusal in REFUSALS if refusal not in used] == []
