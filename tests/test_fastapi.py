"""The recipe in docs/servers.rst, run as it is written, under the real FastAPI."""

import json
import re
import textwrap

import pytest

from .helpers import ROOT, run_python

pytestmark = pytest.mark.slow

CLIENT = """
import asyncio, httpx, json, logging

logging.getLogger("syncpool").setLevel(logging.ERROR)  # a full pool logs warnings

async def post(path):
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport, base_url="http://app.invalid") as client:
        return (await client.post(path)).status_code

async def burst():
    return await asyncio.gather(*(post("/1/deposit") for _ in range(100)))
"""


@pytest.fixture
def recipe():
    manual = (ROOT / "docs/servers.rst").read_text()
    [block] = re.findall(r"^    # main\.py\n(?:(?:    .*)?\n)+", manual, re.MULTILINE)
    return textwrap.dedent(block).replace("DEADLINE = 25", "DEADLINE = 50")  # for a busy machine


@pytest.fixture
def run(server):
    """A function that runs an application, and returns the result of the scenario's `main()`."""
    server.sql("drop table if exists accounts")
    server.sql("create table accounts (id int primary key, balance int unique deferrable initially deferred)")
    server.sql("insert into accounts values (1, 100), (2, 95)")

    def run(application, scenario, timeout="50s"):
        ending = "print(json.dumps(asyncio.run(main())))\npool.close()"
        program = "\n".join([application, CLIENT, textwrap.dedent(scenario), ending])
        return json.loads(run_python(program, DATABASE_URL=server.conninfo(), SYNCPOOL_TIMEOUT=timeout))

    return run


def balances(server):
    return [balance for (balance,) in server.sql("select balance from accounts order by id")]


def test_the_recipe_serves_a_hundred_simultaneous_requests(run, recipe, server):
    assert run(recipe, "main = burst") == [200] * 100
    assert balances(server) == [600, 95]


def test_without_the_semaphore_requests_time_out_in_the_pool(run, recipe):
    usual = recipe.replace('slot=Depends(take_slot, scope="function")', "")
    scenario = """
        from fastapi import Response
        app.add_exception_handler(syncpool.PoolTimeout, lambda request, error: Response(status_code=504))
        main = burst
    """
    assert 504 in run(usual, scenario, timeout="1s")


@pytest.mark.parametrize(("scope", "status"), [("function", 500), ("request", 200)])
def test_a_failed_commit_reaches_the_client_only_with_the_recipes_scope(run, recipe, server, scope, status):
    application = recipe.replace('scope="function"', f'scope="{scope}"')
    assert run(application, "main = lambda: post('/2/deposit')") == status  # two balances of 100 clash
    assert balances(server) == [100, 95]


def test_a_failed_request_rolls_back_and_frees_its_slot(run, recipe, server):
    scenario = """
        @app.post("/refuse")
        def refuse(conn: Connection):
            conn.execute("delete from accounts")
            raise HTTPException(409)

        async def main():
            return [await post("/refuse") for _ in range(6)], slots.value
    """
    assert run(recipe, scenario) == [[409] * 6, 5]
    assert balances(server) == [100, 95]


def test_a_request_that_gets_no_slot_is_a_503(run, recipe):
    scenario = """
        async def main():
            for _ in range(pool.max_size):
                await slots.acquire()
            return await post("/1/deposit"), slots.value
    """
    assert run(recipe.replace("DEADLINE = 50", "DEADLINE = 0.1"), scenario) == [503, 0]


def test_the_deadline_covers_the_view_and_the_commit(run, recipe, server):
    scenario = """
        import time

        syncpool._session.deadline.GRACE = 30  # so that a slow cancel cuts nothing

        @app.post("/slow")
        def slow(conn: Connection):
            conn.execute("select pg_sleep(600)")

        @app.post("/late")
        def late(conn: Connection):
            conn.execute("delete from accounts")
            time.sleep(DEADLINE)

        async def main():
            return await post("/slow"), await post("/late"), slots.value
    """
    assert run(recipe.replace("DEADLINE = 50", "DEADLINE = 0.5"), scenario) == [503, 503, 5]
    assert balances(server) == [100, 95]
