"""Random programs see the same rows, errors and commits on a loan as on a fresh psycopg connection.

``COMPARISON_SEEDS=5000`` runs that many programs on each route, and ``COMPARISON_SEEDS=70:71`` only seed 70.
"""

import os

import psycopg
import pytest

from syncpool import ConnectionPool

from ..helpers import PATIENCE
from .programs import random_program
from .reference import FreshConnections
from .replay import replay
from .routes import DIRECT, SESSION, TRANSACTION

SEEDS = range(*map(int, os.environ.get("COMPARISON_SEEDS", "30").split(":")))


def first_difference(program, route, admin):
    wanted = replay(program, FreshConnections(route.server, program.settings, program.autocommit), admin)
    route.drop_shared_session()  # A program must not depend on those that ran before it.
    options = {"settings": program.settings, "kwargs": {"autocommit": program.autocommit}}
    with ConnectionPool(route.conninfo, min_size=1, timeout=PATIENCE, pooler=route.pooler, **options) as pool:
        found = replay(program, pool, admin)
    for (step, plain), (_, pooled) in zip(wanted, found, strict=True):
        if plain != pooled:
            return f"at:       {step}\npsycopg:  {plain}\nsyncpool: {pooled}"
    return None


def shrink(program, difference, differs):
    """Take parts out of a program for as long as it still differs."""
    while True:
        for simpler in program.simpler():
            if found := differs(simpler):
                program, difference = simpler, found
                break
        else:
            return program, difference


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("route", [DIRECT, SESSION, TRANSACTION], indirect=True)
def test_loan_behaves_like_a_fresh_connection(route, seed):
    # Each route has programs of its own, so that a quick run covers more of them.
    program = random_program(f"{route.name} {seed}", shares_sessions=route.name == TRANSACTION)
    with psycopg.connect(route.server, autocommit=True) as admin:
        if difference := first_difference(program, route, admin):
            program, difference = shrink(
                program, difference, lambda each: first_difference(each, route, admin)
            )
            pytest.fail(f"{program}\n\n{difference}", pytrace=False)
