"""A Flask application's requests, which may outlast their first loan."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator

from flask import Response, stream_with_context

from .apps import new_app
from .kit import Site, Verdict, start, unless
from .pools import Contender

TENANTS, PAGES = 3, 10
CLIENTS, TRIES = 24, 5


def streamed_export(make: Contender, site: Site) -> Verdict:
    """Tenant 0 reads an export a row at a time. Before each row, the other tenants make a request."""
    name, rows = site.table(), range(TENANTS * PAGES)
    site.sql(
        f"insert into {name} select generate_series(0, {rows[-1]}); "
        f"create role {name}; grant select on {name} to {name}; "
        f"alter table {name} enable row level security; "
        f"create policy own on {name} using ((id % {TENANTS})::text = current_setting('app.tenant', true))"
    )
    app, db = new_app(make, site.login(options=f"-c role={name}"), size=2)

    @app.get("/export/<int:tenant>")
    def export(tenant: int) -> Response:
        db.use_tenant(tenant)

        def lines() -> Iterator[str]:
            yield "id\n"
            for page in range(PAGES):
                yield f"{db.sql(f'select (select id from {name} order by id offset {page} limit 1)')}\n"

        return Response(stream_with_context(lines()))

    @app.get("/ids/<int:tenant>")
    def ids(tenant: int) -> list[int]:
        db.use_tenant(tenant)
        return list(db.sql(f"select array(select id from {name} order by id)"))

    def ask(tenant: int) -> object:
        return app.test_client().get(f"/ids/{tenant}").json

    faults, exported = [], []
    with app.test_client().get("/export/0") as response:
        for line in response.iter_encoded():
            exported += [int(line)] if line.strip().isdigit() else []
            for tenant in range(1, TENANTS):
                if start(ask, tenant).result() != list(rows[tenant::TENANTS]):
                    faults.append("another request went wrong")
    own = set(rows[::TENANTS])
    faults += ["another's rows"] * bool(set(exported) - own) + ["rows missing"] * bool(own - set(exported))
    return unless(faults)


def retrying_clients(make: Contender, site: Site) -> Verdict:
    """A request commits an order, calls another service, and borrows again. A client resends on a 503."""
    site.sql(f"create table {site.name} (id int)")
    app, db = new_app(make, site.login(), size=2, timeout=0.3)
    stored, finished = [], []

    @app.post("/orders/<int:number>")
    def order(number: int) -> str:
        # Each loan outlasts the timeout, so the second borrow is sure to find the pool full for too long.
        db.sql(f"insert into {site.name} select {number} from pg_sleep(0.5)")
        db.release()
        stored.append(number)
        time.sleep(0.02)
        db.sql("select pg_sleep(0.1)")
        finished.append(number)
        return "ordered"

    def send(number: int) -> int:
        for _ in range(TRIES):
            if (status := app.test_client().post(f"/orders/{number}").status_code) != 503:
                break
        return status

    statuses = [client.result() for client in [start(send, number) for number in range(CLIENTS)]]
    if len(stored) == len(finished):
        raise RuntimeError("no request met the overload after its commit")
    rows = Counter(site.ids())
    return unless(
        ["stored twice"] * (max(rows.values()) > 1)
        + ["order lost"] * any(status == 200 and not rows[n] for n, status in enumerate(statuses))
    )
