"""A guest book that reads from replicas, and still shows each visitor their own entry at once.

export FLASK_SYNCPOOL_URL=postgresql://app@db1/book
export FLASK_SYNCPOOL_REPLICAS='postgresql://app@db2/book postgresql://app@db3/book'
flask --app replica_reads init
gunicorn --workers 4 'replica_reads:create_app()'

curl -c jar -d text=Hello localhost:8000/entries
curl -b jar localhost:8000/entries      # has "Hello", from any worker
curl localhost:8000/replicas
"""

from __future__ import annotations

from typing import Any

from flask import Flask, abort, request

from syncpool.flask import SyncPool

SCHEMA = "create table if not exists entries (id bigint generated always as identity primary key, text text)"
LONGEST = 500

db = SyncPool()


def create_app() -> Flask:
    app = Flask(__name__)
    app.config.update(
        SYNCPOOL_DEADLINE="25s",
        SYNCPOOL_QUEUE_TARGET=0.1,
        SYNCPOOL_SETTINGS={"statement_timeout": "30s", "idle_in_transaction_session_timeout": "30s"},
    )
    app.config.from_prefixed_env()
    db.init_app(app)

    @app.cli.command()
    def init() -> None:
        db.connection.execute(SCHEMA)

    @app.post("/entries")
    def sign() -> tuple[dict[str, int], int]:
        text = request.form["text"].strip()
        if not (0 < len(text) <= LONGEST and text.isprintable()):
            abort(400, f"text must be one line of 1 to {LONGEST} characters")
        [(number,)] = db.connection.execute("insert into entries (text) values (%s) returning id", [text])
        return {"id": number}, 201

    @app.get("/entries")
    def entries() -> dict[str, Any]:
        rows = db.replica.execute("select text from entries order by id desc limit 20").fetchall()
        [(on_replica,)] = db.replica.execute("select pg_is_in_recovery()")
        return {"entries": [text for (text,) in rows], "from": "replica" if on_replica else "primary"}

    @app.get("/replicas")
    def replicas() -> list[dict[str, Any]]:
        """As this worker sees them."""
        servers = db.router.metrics().replicas if db.router else ()
        return [{"role": server.role, "lag": server.lag, "fit": server.fit} for server in servers]

    return app
