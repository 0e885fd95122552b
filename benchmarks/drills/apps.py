"""The five contenders in a Flask app: syncpool by its extension, and a peer by a user's own hooks."""

from __future__ import annotations

from typing import Any

import psycopg_pool
import sqlalchemy
from flask import Flask, Response, g

from syncpool.flask import SyncPool

from .kit import error_of, until
from .pools import Contender, Loan, Pool, Syncpool


class Extension:
    def __init__(self, app: Flask) -> None:
        self._db = SyncPool(app)
        self._db.pool.wait()

    def use_tenant(self, tenant: int) -> None:
        self._db.use_settings({"app.tenant": tenant})

    def sql(self, statement: str) -> Any:
        cursor = self._db.connection.execute(statement)
        return cursor.fetchall()[0][0] if cursor.description else None

    def release(self) -> None:
        self._db.release()


class Hooks:
    """Keeps a loan in `g` from its first use until the teardown, and answers a pool's timeout with a 503.

    At its best, it sets the tenant at each checkout, and answers with a 500 once the request has committed.
    """

    def __init__(self, app: Flask, pool: Pool) -> None:
        self._pool = pool
        app.after_request(self._commit)
        app.teardown_appcontext(self._give_back)
        for timeout in (psycopg_pool.PoolTimeout, sqlalchemy.exc.TimeoutError):
            app.register_error_handler(timeout, self._refuse)

    def use_tenant(self, tenant: int) -> None:
        g.tenant = tenant
        self._set_tenant()

    def sql(self, statement: str) -> Any:
        if "loan" not in g:
            g.loan = self._pool.take()
            if self._pool.best and "tenant" in g:
                self._set_tenant()
        return g.loan.sql(statement)

    def release(self) -> None:
        if "loan" in g:
            g.loan.handle.commit()
            g.has_committed = True
            self._give_back()

    def _set_tenant(self) -> None:
        self.sql(f"select set_config('app.tenant', '{g.tenant}', true)")

    def _commit(self, response: Response) -> Response:
        if response.status_code < 500:
            self.release()
        return response

    def _give_back(self, error: BaseException | None = None) -> None:
        loan: Loan | None = g.pop("loan", None)
        if loan:
            self._pool.give(loan)

    def _refuse(self, error: Exception) -> tuple[str, int]:
        return "busy", 500 if self._pool.best and "has_committed" in g else 503


def new_app(
    make: Contender, conninfo: str, size: int, timeout: float | None = None
) -> tuple[Flask, Extension | Hooks]:
    """Return an app with a full pool, and what its views use to reach the database."""
    app = Flask(__name__)
    if make.cls is not Syncpool:
        pool = make(conninfo, size=size, timeout=timeout)
        if not until(lambda: error_of(pool.warm) is None, 20):  # the timeout may be shorter than a connect
            raise TimeoutError("the pool did not fill")
        return app, Hooks(app, pool)
    app.config.update(SYNCPOOL_URL=conninfo, SYNCPOOL_MIN_SIZE=size, SYNCPOOL_MAX_SIZE=size)
    if timeout:
        app.config["SYNCPOOL_TIMEOUT"] = timeout
    return app, Extension(app)
