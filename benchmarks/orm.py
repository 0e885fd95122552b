"""One transaction that reads one row through SQLAlchemy's ORM."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial

from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Engine, create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import syncpool.sqlalchemy

from .bench import Bench, Figures
from .contenders import new_syncpool
from .speed import SIZE, compare
from .timing import Work

SOURCES = ("syncpool", "QueuePool, pre-ping", "QueuePool, bare")


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


def _read(engine: Engine) -> None:
    with Session(engine) as session, session.begin():
        session.get_one(Item, 7)


def reader(source: str, conninfo: str, stack: ExitStack) -> Work:
    """Return the transaction, on one of `SOURCES`."""
    if source == "syncpool":
        return partial(_read, syncpool.sqlalchemy.create_engine(new_syncpool(stack, conninfo, SIZE)))
    engine = create_engine(
        "postgresql+psycopg://",
        connect_args=conninfo_to_dict(conninfo),
        pool_size=SIZE,
        max_overflow=0,
        pool_pre_ping=source.endswith("pre-ping"),
    )
    stack.callback(engine.dispose)
    return partial(_read, engine)


def _rivals(conninfo: str, stack: ExitStack) -> dict[str, Work]:
    return {source: reader(source, conninfo, stack) for source in SOURCES}


def transaction(bench: Bench) -> Figures:
    return compare(bench, _rivals, 4, bench.pace(5, 4, 0.1))
