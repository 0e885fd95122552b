"""The entry points, each as a small application around a pool of one connection.

To add one, subclass `App`, write its `lend`, and list it in `ENTRIES`.
"""

import io
import sys
from contextlib import closing, nullcontext
from functools import partial

import flask
import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.orm import Session

import syncpool.flask
import syncpool.sqlalchemy

from ..helpers import PATIENCE
from .ways import WAYS, Loan, rows_of


class App:
    #: The names of the ways to run SQL that it offers.
    ways = tuple(WAYS)
    #: Whether the borrower gets a connection, and so can run several statements on one loan.
    lends_connection = True
    #: Whether it serves requests, and so has `use_for_request` and `stream`.
    has_requests = False
    needs_own_process = False

    def __init__(self, route, autocommit, settings, loan_settings):
        self.route, self.autocommit, self.loan_settings = route, autocommit, loan_settings or None
        #: Whether a statement is committed before the borrower's work ends.
        self.commits_each_statement = autocommit
        # A ping would hide a checkout that doesn't look at the socket.
        options = {"min_size": 1, "max_size": 1, "timeout": PATIENCE, "ping_after": 600}
        self.start({**options, "pooler": route.pooler, "settings": settings})

    def start(self, options):
        self.pool = syncpool.ConnectionPool(
            self.route.conninfo, kwargs={"autocommit": self.autocommit}, **options
        )

    def close(self):
        self.pool.close(0)

    def lend(self, work, settings):
        """Call `work` with a `Loan` that has these settings, end the loan, and return the result."""
        raise NotImplementedError

    def lend_in_turn(self, works, ending):
        """Call each of `works` in one request or job, and end its transaction as the entry point does."""

        def in_turn(loan):
            return [_followed_by(getattr(loan.conn, ending), work(loan)) for work in works]

        return self.lend(in_turn, None)

    def use_settings(self, settings):
        """Return the entry point's block for these settings."""
        return self.pool.use_settings(settings)

    def call(self, work):
        """Run `work` on a loan that has the loan's settings. A framework's error is raised as psycopg's."""
        return self._unwrapping(self.lend, work, self.loan_settings)

    def call_as_next_borrower(self, work):
        """Run `work` on a loan that has no settings of its own."""
        return self._unwrapping(self.lend, work, None)

    def call_in_turn(self, *works, ending="commit"):
        """Run each of `works`, with a "commit" or a "rollback" after it, and return their results."""
        return self._unwrapping(self.lend_in_turn, works, ending)

    def call_and_stream(self, view, body):
        """Run `view` in a request, and `body` in its streamed response. Return what `body` returns."""
        return self._unwrapping(self.stream, view, body)

    def _unwrapping(self, function, *args):
        try:
            return function(*args)
        except Exception as error:
            if isinstance(error, psycopg.Error) or not isinstance(error.__cause__, psycopg.Error):
                raise
            cause = error.__cause__
        raise cause


class Connection(App):
    def lend(self, work, settings):
        with self.pool.connection(settings=settings) as conn:
            return work(Loan(conn))


class Query(App):
    ways = ("execute", "parameters")
    lends_connection = False

    def start(self, options):
        super().start(options)
        self.commits_each_statement = True

    def lend(self, work, settings):
        return work(Loan(None, partial(self.pool.query, settings=settings)))

    def lend_in_turn(self, works, ending):
        return [self.lend(work, None) for work in works]


class Run(App):
    def start(self, options):
        super().start(options)
        self.commits_each_statement = False

    def lend(self, work, settings):
        return self.pool.run(lambda conn: work(Loan(conn)), settings=settings)


class Flask(App):
    """Each loan is a request."""

    has_requests = True

    def start(self, options):
        app = flask.Flask(__name__)
        options = {**options, "url": self.route.conninfo, "kwargs": {"autocommit": self.autocommit}}
        app.config.update({f"SYNCPOOL_{name.upper()}": value for name, value in options.items()})
        self.db = syncpool.flask.SyncPool(app)
        self.pool = self.db.pool
        app.add_url_rule("/", "view", lambda: self.view())
        app.register_error_handler(Exception, self.fail)
        app.logger.disabled = True
        self.app = app

    def fail(self, error):
        # Flask passes a failed commit as a 500, or as a 503, that it makes while it handles the original.
        self.error = sys.exc_info()[1]
        return "", 500

    def lend(self, work, settings):
        results = []

        def view():
            if settings:
                self.db.use_settings(settings)
            results.append(work(Loan(self.db.connection)))
            return ""

        self.view = view
        if not get(self.app):
            raise self.error
        return results[0]

    def use_for_request(self, settings):
        self.db.use_settings(settings)

    def stream(self, view, body):
        results = []

        def chunks():
            results.append(body(Loan(self.db.connection)))
            yield ""

        def streaming_view():
            view(Loan(self.db.connection))
            return flask.stream_with_context(chunks())

        self.view = streaming_view
        if not get(self.app):
            raise self.error
        return results[0]


class Django(App):
    """A loan is a request, or a management command if it has settings, which are then ``command_settings``.

    Django is configured late, and only in a process of its own, because its settings are global.
    """

    has_requests = needs_own_process = True

    def start(self, options):
        from . import django_site

        self.site = django_site
        settings = dict(options["settings"])
        address = conninfo_to_dict(self.route.conninfo)
        database = {name.upper(): address.pop(name) for name in ("user", "password", "host", "port")}
        database |= {"ENGINE": "django.db.backends.postgresql", "NAME": address.pop("dbname")}
        database |= {"ATOMIC_REQUESTS": not self.autocommit, "TIME_ZONE": settings.pop("TimeZone", None)}
        pool = {**options, "settings": settings, "command_settings": self.loan_settings}
        self.site.use_database({**database, "OPTIONS": {**address, "pool": pool}})
        self.pool = self.site.connection.pool

    def close(self):
        self.site.connection.close()
        self.site.connection.close_pool()

    def lend(self, work, settings):
        borrow = partial(self._borrow, work)
        return self.site.in_command(borrow) if settings else self.site.in_request(borrow)

    def lend_in_turn(self, works, ending):
        def in_transaction(work):
            with self.site.transaction.atomic():
                result = self._borrow(work)
                self.site.transaction.set_rollback(ending == "rollback")
            return result

        return self.site.in_request(lambda: list(map(in_transaction, works)), "/not-atomic")

    def use_settings(self, settings):
        return self.site.connection.use_settings(settings)

    use_for_request = use_settings

    def stream(self, view, body):
        return self.site.in_stream(partial(self._borrow, view), partial(self._borrow, body))

    def _borrow(self, work):
        connection = self.site.connection

        def execute(query, params=None):
            with connection.cursor() as cursor:
                cursor.execute(query, params)
                return rows_of(cursor)

        connection.ensure_connection()
        return work(Loan(connection.connection, execute))


class SQLAlchemy(App):
    """A loan's settings come from `use_settings`. Transactions in turn are those of an ORM session."""

    def start(self, options):
        super().start(options)
        level = {"isolation_level": "AUTOCOMMIT"} if self.autocommit else {}
        self.engine = syncpool.sqlalchemy.create_engine(self.pool, **level)

    def lend(self, work, settings):
        with self.use_settings(settings) if settings else nullcontext(), self.engine.begin() as conn:
            return self._work_on(conn, work)

    def lend_in_turn(self, works, ending):
        with Session(self.engine) as session:
            end = getattr(session, ending)
            return [_followed_by(end, self._work_on(session.connection(), work)) for work in works]

    def _work_on(self, conn, work):
        def execute(query, params=None):
            result = conn.exec_driver_sql(query, params)
            return result.all() if result.returns_rows else []

        raw = conn.connection.driver_connection
        try:
            return work(Loan(raw, execute))
        except Exception:
            # SQLAlchemy doesn't see an error on the driver's connection, and would try to roll back.
            if raw.closed:
                conn.invalidate()
            raise


def _followed_by(end, result):
    end()
    return result


def get(application, path="/"):
    """Make a request of a WSGI application, and return whether it succeeded."""
    environ = {"REQUEST_METHOD": "GET", "PATH_INFO": path, "SERVER_NAME": "localhost", "SERVER_PORT": "80"}
    environ |= {"wsgi.input": io.BytesIO(), "wsgi.url_scheme": "http"}
    statuses = []
    with closing(application(environ, lambda status, headers: statuses.append(status))) as body:
        list(body)
    return statuses == ["200 OK"]


ENTRIES = {
    "connection": Connection,
    "query": Query,
    "run": Run,
    "flask": Flask,
    "django": Django,
    "sqlalchemy": SQLAlchemy,
}
