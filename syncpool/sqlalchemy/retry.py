"""`run`: the pool's retries, for an ORM session."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

import psycopg
from psycopg import IsolationLevel
from sqlalchemy import Engine, event, exc
from sqlalchemy.orm import Session, scoped_session

from .._config.options import plain_function
from .._pool import retry
from . import sessions
from .pool import Pool

_Value = TypeVar("_Value")
_Session = TypeVar("_Session", bound=Session)


def run(
    sessionmaker: Callable[[], _Session],
    fn: Callable[[_Session], _Value],
    attempts: int = 3,
    *,
    isolation_level: IsolationLevel | str | None = None,
) -> _Value:
    """Call ``fn(session)``, commit, and return the result. Try again where `ConnectionPool.run` would.

    :param sessionmaker: Makes each attempt's session. That of a ``scoped_session`` is left open.
    :param fn: The work. It may run more than once, so it must have no effects outside the database.
    :param attempts: The most times to call it.
    :param isolation_level: That of each attempt's transaction on every bind, such as ``"serializable"``.
    :raises sqlalchemy.exc.InvalidRequestError: The session has a transaction open, or a bind that is not an
        engine of syncpool's.
    """
    once = partial(_once, plain_function("sessionmaker", sessionmaker), plain_function("fn", fn))
    return retry.run(once, attempts, isolation_level, exc.DBAPIError)


def _once(maker: Callable[[], Any], function: Callable[[Any], _Value], attempt: retry.Attempt) -> _Value:
    if not isinstance(session := maker(), Session):
        raise TypeError(f"sessionmaker must make a Session, and has made a {type(session).__name__}")
    if session.in_transaction():
        raise exc.InvalidRequestError(
            "run() needs a transaction of its own: commit or roll back the session first"
        )
    attempt.has_state = bool(sessions.kept_for(session))
    stays_open = attempt.has_state or isinstance(maker, scoped_session)
    get_bind, prepared = session.get_bind, cache(partial(_prepared, attempt.level))
    # The level has to be set ahead of the application's listeners, whose SQL would begin the transaction.
    vars(session)["get_bind"] = lambda *args, **kwargs: prepared(get_bind(*args, **kwargs))
    event.listen(session, "after_begin", watch := partial(_watch, attempt))
    try:
        session.begin()
        result = attempt.call(function, session)
        attempt.call(session.commit)
        return result
    except BaseException:
        with suppress(exc.SQLAlchemyError, psycopg.Error):  # the first error says more
            if attempt.scope.has_committed and not stays_open:
                session.close()  # rollback() would warn of a bind that has committed
            else:
                session.rollback()
        if not attempt.has_state:
            sessions.give_all_back(sessions.kept_for(session))
        raise
    finally:
        event.remove(session, "after_begin", watch)
        del vars(session)["get_bind"]
        for loan in attempt.loans.values():
            loan.commit_watch = None
        if not stays_open:
            session.close()


def _prepared(level: IsolationLevel | None, bind: Any) -> Engine:
    if not (isinstance(bind, Engine) and isinstance(bind.pool, Pool)):
        raise exc.InvalidRequestError(
            "run() needs a transaction of its own, on a connection that it can replace: bind the session "
            "to an engine of syncpool's, and not to a Connection or another engine"
        )
    name = level and level.name.replace("_", " ")
    is_ready = not name or bind.get_execution_options().get("isolation_level") == name
    return bind if is_ready else sessions.stand_in(bind, isolation_level=name)


def _watch(attempt: retry.Attempt, session: Session, transaction: object, connection: Any) -> None:
    _prepared(None, connection.engine)  # `bind_arguments` can name one without asking `get_bind`
    if (conn := connection.connection.dbapi_connection).autocommit:
        raise exc.InvalidRequestError("run() needs a transaction, and an AUTOCOMMIT engine begins none")
    if attempt.level and conn.isolation_level != attempt.level:  # the engine's own option has prevailed
        conn.isolation_level = attempt.level
    attempt.watch(conn)
