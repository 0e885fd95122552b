"""Checks a row of the matrix: the cells of one promise, through one entry point, on one route."""

import threading
from contextlib import closing, contextmanager
from itertools import product

from syncpool.errors import one_line

from ..helpers import PATIENCE
from .cells import Cell, Rig
from .entries import ENTRIES
from .promises import PROMISES
from .refusals import refusal_for


def cells_of(promise, entry, route_name):
    rest = product((False, True), PROMISES[promise].cases, ENTRIES[entry].ways)
    return list(filter(PROMISES[promise].where, (Cell(promise, entry, route_name, *each) for each in rest)))


def check_row(promise, entry, route):
    """Return a line for each cell that is neither right nor refused as `refusals.py` says."""
    failures = []
    with closing(Rig(route)) as rig:
        for cell in cells_of(promise, entry, route.name):
            with _ending_a_hang(rig) as has_hung:
                fault = _check_cell(rig, cell)
            if fault := "it hung" if has_hung.is_set() else fault:
                failures.append(f"[{cell}] {fault}")
                rig.start_afresh()
    return failures


@contextmanager
def _ending_a_hang(rig):
    has_hung = threading.Event()
    timer = threading.Timer(2 * PATIENCE, lambda: (has_hung.set(), rig.cut_loans()))
    timer.start()
    try:
        yield has_hung
    finally:
        timer.cancel()
        timer.join()


def _check_cell(rig, cell):
    rig.cell, promise, refusal = cell, PROMISES[cell.promise], refusal_for(cell)
    try:
        promise.check(rig, promise.cases[cell.case])
    except AssertionError as error:
        return one_line(error)
    except Exception as error:
        if refusal and refusal.matches(error):
            return None
        return f"{type(error).__name__}: {one_line(error)}" + (" (not the listed refusal)" if refusal else "")
    return refusal and f"it is right, but is listed as refused for {refusal.cause!r}"
