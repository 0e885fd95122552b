"""A Flask application for several tenants, with an ORM: one engine on its pool, and one from a URL."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import sqlalchemy
from flask import Flask, Response, got_request_exception, request, stream_with_context
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL, BigInteger, func, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

from syncpool.flask import SyncPool
from syncpool.sqlalchemy import create_engine, run

from .terms import DIRECT, LABEL_LIMITS, MAX_SIZE, PAGES, QUEUE_TARGET, STATEMENT_PAGE

_BECOME = "select set_config('role', 'customer', false), set_config('soak.tenant', '{}', false)"


class _Base(DeclarativeBase):
    pass


class Deposit(_Base):
    __tablename__ = "ledger"
    request: Mapped[int] = mapped_column(BigInteger, primary_key=True, autoincrement=False)


class Bank:
    #: The ways in which an export names its tenant. A transaction pooler rules out a setting made in SQL.
    exports = ("settings", "orm") if DIRECT else ("settings", "sql", "orm")
    has_receipts = False

    def __init__(self, url: str, **options: Any) -> None:
        limits = {"max_size": MAX_SIZE, "queue_target": QUEUE_TARGET, "label_limits": LABEL_LIMITS}
        config = {"url": url, "failover": True, "name": "bank", **limits, **options}
        app = self.app = Flask(__name__)
        app.config.update({f"SYNCPOOL_{name.upper()}": value for name, value in config.items()})
        app.logger.disabled = True  # each customer notes its own errors
        app.add_url_rule("/deposits/<int:number>", view_func=self._deposit, methods=["PUT"])
        app.add_url_rule("/retried-deposits/<int:number>", view_func=self._retried_deposit, methods=["PUT"])
        app.add_url_rule("/exports/<int:tenant>/<way>", view_func=self._export)
        got_request_exception.connect(_note_error, app)
        self._db = SyncPool(app)
        self.pool = self._db.pool
        self._engine = create_engine(self.pool)
        settings = {f"settings.{name}": value for name, value in options.pop("settings").items()}
        query: dict[str, Any] = {**conninfo_to_dict(url), "failover": True, **options, **settings}
        query["port"] = ",".join([query["port"]] * len(query["host"].split(",")))  # SQLAlchemy wants each
        own_url = URL.create("postgresql+syncpool", query={name: str(value) for name, value in query.items()})
        self.own_engine = sqlalchemy.create_engine(own_url, pool_size=1, max_overflow=1)

    def _deposit(self, number: int) -> str:
        with Session(self._engine) as session:
            _add(session, number)
            session.commit()
            return _count_later(session, number)

    def _retried_deposit(self, number: int) -> str:
        run(sessionmaker(self.own_engine), lambda session: _add(session, number))
        with Session(self.own_engine) as session:
            return _count_later(session, number)

    def _export(self, tenant: int, way: str) -> Response:
        """Stream a tenant's statements. The pool's own role would see those of every tenant."""
        if way == "sql":
            self._db.connection.execute(_BECOME.format(tenant))
        else:
            self._db.use_settings({"role": "customer", "soak.tenant": tenant})
        pages = self._orm_pages() if way == "orm" else self._pages()
        return Response(stream_with_context(pages))

    def _pages(self) -> Iterator[str]:
        for page in range(PAGES):
            yield "".join(
                f"{tenant} " for (tenant,) in self._db.connection.execute(STATEMENT_PAGE.format(page))
            )

    def _orm_pages(self) -> Iterator[str]:
        with Session(self._engine) as session:
            for page in range(PAGES):
                tenants = session.scalars(text(STATEMENT_PAGE.format(page))).all()
                session.commit()  # so that each page has a loan of its own
                yield "".join(f"{tenant} " for tenant in tenants)


def _add(session: Session, number: int) -> None:
    """Make a deposit. It doesn't look for an earlier one, so a needless retry would double it."""
    session.add(Deposit(request=number))
    session.execute(select(func.pg_sleep(request.args.get("nap", type=float))))


def _count_later(session: Session, number: int) -> str:
    """Return how many copies a committed deposit has. This takes a second loan."""
    time.sleep(float(request.args["pause"]))
    return str(session.scalar(select(func.count()).where(Deposit.request == number)))


def _note_error(app: Flask, exception: Exception, **details: object) -> None:
    request.environ.get("soak.errors", []).append(exception)
