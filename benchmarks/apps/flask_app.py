"""A Flask view that reads rows in a transaction, one with each query."""

from __future__ import annotations

import os

import psycopg
import psycopg_pool
from flask import Flask
from psycopg.sql import SQL

from syncpool.flask import SyncPool

from ..resets import reset
from .choice import BY_HAND, LIMITS, OURS, PRODUCTION, QUERIES, RESET_SESSION, SAFE, SIZE, TENANT, URL

app = Flask(__name__)


def read(conn: psycopg.Connection, number: int) -> dict[str, object]:
    keys = range(number, number + QUERIES)
    rows = [conn.execute("select name from items where id = %s", [key]).fetchall() for key in keys]
    return {"name": rows[0][0][0], "worker": os.getpid()}


if OURS:
    app.config.update(SYNCPOOL_URL=URL, SYNCPOOL_MIN_SIZE=SIZE, SYNCPOOL_MAX_SIZE=SIZE)
    app.config.update(SYNCPOOL_RESET_SESSION=RESET_SESSION)
    if PRODUCTION:
        app.config.update(SYNCPOOL_MAX_SIZE=10, SYNCPOOL_DEADLINE="25s", SYNCPOOL_QUEUE_TARGET=0.1)
        app.config.update(SYNCPOOL_LABEL_LIMITS={"reports.*": 2}, SYNCPOOL_SETTINGS=LIMITS)
    db = SyncPool(app)
    if PRODUCTION:
        app.before_request(lambda: db.use_settings({"app.tenant": TENANT}))

    def item(number: int) -> dict[str, object]:
        return read(db.connection, number)

elif PRODUCTION:
    # In autocommit mode the view can send BEGIN and the tenant in one message. The block still commits.
    kwargs = {"options": BY_HAND, "autocommit": True}
    pool = psycopg_pool.ConnectionPool(URL, min_size=SIZE, max_size=10, open=True, timeout=2, kwargs=kwargs)
    BEGIN = SQL("begin; set local app.tenant = {}")

    def item(number: int) -> dict[str, object]:
        with pool.connection() as conn:
            conn.execute(BEGIN.format(TENANT), prepare=False)
            return read(conn, number)

else:
    check = psycopg_pool.ConnectionPool.check_connection if SAFE else None
    pool = psycopg_pool.ConnectionPool(
        URL, min_size=SIZE, open=True, check=check, reset=reset if SAFE else None
    )

    def item(number: int) -> dict[str, object]:
        with pool.connection() as conn:
            return read(conn, number)


app.add_url_rule("/items/<int:number>", view_func=item)
