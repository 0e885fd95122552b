"""Threads and tasks of a request get its tenant and its transaction, or an error."""

import asyncio

import psycopg
import pytest

pytestmark = pytest.mark.usefixtures("table")
TENANT = "select nullif(current_setting('app.tenant', true), '')"


@pytest.mark.parametrize("tenants", ["aa", "ab"])
@pytest.mark.parametrize("copies_context", [False, True])
def test_connection_that_a_task_hands_to_a_thread_has_no_other_tasks_tenant(make, copies_context, tenants):
    app, db = make(max_size=2)

    async def task(tenant):
        db.use_settings({"app.tenant": tenant})
        with db.pool.connection() as conn:
            await asyncio.sleep(0)
            if copies_context:
                return (await asyncio.to_thread(conn.execute, TENANT)).fetchone()[0]
            return (await asyncio.get_running_loop().run_in_executor(None, conn.execute, TENANT)).fetchone()[
                0
            ]

    async def both():
        return await asyncio.gather(*map(task, tenants), return_exceptions=True)

    with app.test_request_context():
        found = asyncio.run(both())
    if copies_context or tenants == "aa":
        assert found == [*tenants]
    else:
        assert [type(each) for each in found] == [psycopg.ProgrammingError] * 2
        assert "copy of the caller's context" in str(found[0])
