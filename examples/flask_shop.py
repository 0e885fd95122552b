"""A small shop that never sells more than it has. From this folder:

pip install '..[flask,prometheus,binary]'
export FLASK_SYNCPOOL_URL=postgresql://localhost/shop
flask --app flask_shop stock tea 10
flask --app flask_shop run
curl localhost:5000/orders --json '{"product": "tea", "quantity": 2}'
curl localhost:5000/metrics

With FLASK_SYNCPOOL_REPLICAS set too, the list of products is read from a replica.
"""

from collections.abc import Iterator

import click
import prometheus_client
import psycopg
from flask import Flask, Response, abort, request, stream_with_context
from flask.typing import ResponseReturnValue

import syncpool.prometheus
from syncpool.flask import SyncPool

SCHEMA = """
create table if not exists shop_products (name text primary key, stock int not null check (stock >= 0));
create table if not exists shop_orders (
    id bigint generated always as identity primary key,
    product text not null references shop_products,
    quantity int not null
);
"""

app = Flask(__name__)
app.config.update(
    SYNCPOOL_NAME="shop",
    SYNCPOOL_DEADLINE="25s",
    SYNCPOOL_QUEUE_TARGET=0.1,
    SYNCPOOL_LABEL_LIMITS={"export": 2},  # a loan's label is its endpoint
    SYNCPOOL_SETTINGS={"statement_timeout": "30s", "idle_in_transaction_session_timeout": "30s"},
)
app.config.from_prefixed_env()
db = SyncPool(app)
syncpool.prometheus.export(db.router or db.pool)


@app.cli.command()
@click.argument("product")
@click.argument("quantity", type=click.IntRange(min=0))
def stock(product: str, quantity: int) -> None:
    """Set the stock of a product."""
    db.connection.execute(SCHEMA)
    db.connection.execute(
        "insert into shop_products values (%s, %s) on conflict (name) do update set stock = excluded.stock",
        [product, quantity],
    )


@app.get("/products")
def products() -> ResponseReturnValue:
    return dict(db.replica.execute("select name, stock from shop_products").fetchall())


@app.post("/orders")
def order() -> ResponseReturnValue:
    match request.get_json():
        case {"product": str(product), "quantity": int(quantity)} if (
            product.isprintable() and type(quantity) is int and 0 < quantity <= 1000
        ):
            [(number,)] = db.connection.execute(
                "insert into shop_orders (product, quantity) values (%s, %s) returning id",
                [product, quantity],
            )
            # If this takes the stock below zero it raises, and the order above is rolled back.
            db.connection.execute(
                "update shop_products set stock = stock - %s where name = %s", [quantity, product]
            )
            return {"order": number}, 201
    abort(400, "Send a product's name, and a quantity from 1 to 1000.")


@app.get("/orders.jsonl")
def export() -> Response:
    def lines() -> Iterator[str]:
        with db.connection.cursor("export") as cursor:
            for (line,) in cursor.execute("select to_json(o)::text from shop_orders o order by id"):
                yield line + "\n"

    return Response(stream_with_context(lines()), mimetype="application/jsonl")


@app.get("/metrics")
def metrics() -> ResponseReturnValue:
    return prometheus_client.generate_latest(), {"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}


@app.errorhandler(psycopg.errors.CheckViolation)
def sold_out(error: Exception) -> ResponseReturnValue:
    return {"error": "not enough in stock"}, 409


@app.errorhandler(psycopg.errors.ForeignKeyViolation)
def unknown_product(error: Exception) -> ResponseReturnValue:
    return {"error": "no such product"}, 404
