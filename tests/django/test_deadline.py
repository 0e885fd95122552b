"""Each request has the project's deadline or its view's, under WSGI and ASGI."""

import pytest

from ..helpers import ids
from .helpers import database, run_django

#: `fetch` makes a request through the real handler of the kind that the test has chosen.
REQUESTS = """
        import asyncio, functools, logging, syncpool
        from django.core.handlers.asgi import ASGIHandler
        from django.core.handlers.wsgi import WSGIHandler
        from django.http import HttpResponse, StreamingHttpResponse
        from django.urls import path
        from tests.web.helpers import outlast_deadline, seconds

        syncpool._session.deadline.GRACE = 30  # so that a slow cancel cuts nothing
        for name in ("django.request", "syncpool"):
            logging.getLogger(name).addHandler(logging.NullHandler())

        def wsgi(url, method="GET"):
            environ = {"REQUEST_METHOD": method, "PATH_INFO": url, "wsgi.input": io.BytesIO()}
            response = WSGIHandler()(environ, lambda *args: None)
            body = b"".join(response)
            response.close()
            assert seconds() == "none"
            return response.status_code, body.decode()

        def asgi(url, method="GET"):
            async def exchange():
                inbox, sent = asyncio.Queue(), asyncio.Queue()
                inbox.put_nowait({"type": "http.request"})
                await ASGIHandler()({"type": "http", "method": method, "path": url}, inbox.get, sent.put)
                assert seconds() == "none"
                head, *rest = (sent.get_nowait() for _ in range(sent.qsize()))
                return head["status"], b"".join(each.get("body", b"") for each in rest).decode()
            return asyncio.run(exchange())
"""
OVERLOAD = "syncpool.django.middleware.OverloadMiddleware"


@pytest.mark.long
def test_which_deadline_a_request_has(server):
    program = """
        from django.core.management import BaseCommand, call_command
        from django.utils.decorators import method_decorator
        from django.views import View
        from django.views.decorators.cache import never_cache

        def around(get_response):
            def middleware(request):
                before = seconds()
                with syncpool.deadline(None):
                    response = get_response(request)
                if not response.streaming:
                    response.content = f"{before} {response.content.decode()} {seconds()}"
                return response
            return middleware

        def plain(request):
            return HttpResponse(seconds())

        async def awaited(request):
            return plain(request)

        async def chunks():
            yield seconds()

        class ByMethod(View):
            @syncpool.deadline(30)
            def get(self, request):
                return plain(request)

            def post(self, request):
                return plain(request)

        @method_decorator(syncpool.deadline(30), name="dispatch")
        class ByDispatch(View):
            def post(self, request):
                return plain(request)

        class Callable:
            @syncpool.deadline(30)
            def __call__(self, request):
                return plain(request)

        views = {
            "plain": plain,
            "own": never_cache(transaction.non_atomic_requests(syncpool.deadline(30)(plain))),
            "unlimited": syncpool.deadline(None)(plain),
            "async": syncpool.deadline(30)(awaited),
            "method": ByMethod.as_view(),
            "dispatch": ByDispatch.as_view(),
            "callable": Callable(),
            "wsgi": lambda request: StreamingHttpResponse(seconds() for _ in "1"),
            "asgi": lambda request: StreamingHttpResponse(chunks()),
        }
        urlpatterns += [path(name, view) for name, view in views.items()]

        for fetch in (wsgi, asgi):
            for url, method in [("/own", "GET"), ("/async", "GET"), ("/method", "GET"), ("/method", "HEAD"),
                                ("/dispatch", "POST"), ("/callable", "GET")]:
                assert fetch(url, method) == (200, "2 30 30"), (fetch, url, fetch(url, method))
            assert fetch("/unlimited") == (200, "2 none none")
            assert fetch("/plain") == fetch("/method", "POST") == (200, "2 2 2")
            assert fetch(f"/{fetch.__name__}") == (200, "none")

        from django.test import Client
        with syncpool.deadline(20):
            assert Client().get("/own").content == b"2 20 20"
            assert seconds() == "20"

        class Command(BaseCommand):
            def handle(self, **options):
                return f"{sql('select 1')} {seconds()}"

        assert call_command(Command(), stdout=io.StringIO()) == "1 none"

        urlpatterns.append(path("exit", lambda request: sys.exit()))
        try:
            wsgi("/exit")
        except SystemExit:
            print(seconds())
    """
    printed = run_django(
        REQUESTS + program,
        database(server, {"deadline": 5}),
        {"other": database(server, {"deadline": "2s"}), "third": database(server)},
        MIDDLEWARE=["__main__.around"],
        INSTALLED_APPS=["syncpool.django"],
    )
    assert printed == "none\n"


@pytest.mark.long
def test_the_deadline_covers_statements_and_the_commit_and_keeps_the_connection(server, table):
    program = """
        from tests.helpers import closes

        def slow(request):
            sql("insert into t values (1)")
            with transaction.atomic():
                sql("select pg_sleep(600)")

        def late(request):
            sql("insert into t values (2)")
            transaction.on_commit(lambda: print("committed"))
            outlast_deadline()
            return HttpResponse()

        @syncpool.deadline(60)
        def patient(request, number):
            sql("insert into t select %s from pg_sleep(0.35)", [number])
            return HttpResponse()

        urlpatterns += [path("slow", slow), path("late", late), path("<int:number>", patient)]
        connection.pool.open(wait=True)
        for number, fetch in enumerate((wsgi, asgi), 3):
            assert [fetch(url)[0] for url in ("/slow", "/late", f"/{number}")] == [503, 503, 200]
        assert (closes(connection.pool), connection.pool.metrics().in_use) == ({}, 0)
    """
    entry = database(server, {"deadline": "300ms", "max_size": 1}, ATOMIC_REQUESTS=True)
    assert run_django(REQUESTS + program, entry, MIDDLEWARE=[OVERLOAD]) == ""
    assert ids(server) == [3, 4]


@pytest.mark.long
def test_atomic_and_savepoints_unwind_after_a_deadline(server, table):
    program = """
        from contextlib import ExitStack

        def cancelled():
            sql("select pg_sleep(600)")

        def refused():
            outlast_deadline()
            sql("select 1")

        def attempt(ending):
            with ExitStack() as limit, transaction.atomic():  # the deadline is left last
                sql("insert into t values (9)")
                with transaction.atomic():
                    limit.enter_context(syncpool.deadline(0.05))
                    ending()

        pid = sql("select pg_backend_pid()")
        for number, ending in enumerate([cancelled, refused]):
            assert isinstance(error_of(attempt, ending).__cause__, syncpool.DeadlineExceeded)
            assert connection.get_autocommit() and not connection.savepoint_ids
            with transaction.atomic():  # this one outlives the deadline inside it, and commits
                sql("insert into t values (%s)", [number])
                assert isinstance(error_of(attempt, ending).__cause__, syncpool.DeadlineExceeded)
        assert sql("select pg_backend_pid()") == pid
    """
    run_django(REQUESTS + program, database(server))
    assert ids(server) == [0, 1]


@pytest.mark.long
def test_the_page_for_a_500_has_a_new_deadline(server):
    program = """
        def handler500(request):
            return HttpResponse(f"{seconds()} {sql('select 1')}", status=500)

        urlpatterns.append(path("late", syncpool.deadline(0)(lambda request: sql("select 1"))))
        assert wsgi("/late") == asgi("/late") == (500, "60 1")
    """
    run_django(REQUESTS + program, database(server, {"deadline": 60}), INSTALLED_APPS=["syncpool.django"])


@pytest.mark.long
def test_the_manuals_label_limit_and_queue_target_give_a_503(server):
    program = """
        def query(request):
            return HttpResponse(sql("select 1"))

        urlpatterns += [path("reports/monthly/", syncpool.deadline(0.1)(query)), path("orders/", query)]
        connection.pool.open(wait=True)
        with connection.pool.connection(label="GET /reports/yearly/"):
            for fetch in (wsgi, asgi):
                assert fetch("/orders/") == (200, "1")
                assert fetch("/reports/monthly/")[0] == fetch("/reports/monthly/", "HEAD")[0] == 503
            with connection.pool.connection():
                assert wsgi("/orders/")[0] == 503
    """
    pool = {"min_size": 2, "timeout": 600, "queue_target": "100ms", "label_limits": '{"* /reports/*": 1}'}
    run_django(REQUESTS + program, database(server, pool), MIDDLEWARE=[OVERLOAD])


def test_a_bad_deadline_is_refused_by_name(server):
    program = """
        from django.core import checks

        assert sql("select 1") == 1
        connection.close()
        for value, advice in [("soon", "number of seconds"), (True, "number of seconds"), ("0", "None"),
                              (-1, "finite"), ([2], "number of seconds")]:
            connection.settings_dict["OPTIONS"]["pool"] = {"deadline": value}
            [error] = checks.run_checks(tags=["syncpool"])
            assert error.msg.startswith("DATABASES['default']: OPTIONS['pool']['deadline'] must"), error.msg
            assert advice in error.msg and str(error_of(sql, "select 1")) == error.msg
        for value in ("", "none", None):
            connection.settings_dict["OPTIONS"]["pool"] = {"deadline": value}
            assert checks.run_checks(tags=["syncpool"]) == []
    """
    run_django(program, database(server, {"deadline": None}))


@pytest.mark.slow
def test_rest_frameworks_views_have_their_own_deadlines(server):
    program = """
        from rest_framework.decorators import action, api_view
        from rest_framework.routers import SimpleRouter
        from rest_framework.viewsets import ViewSet

        class Orders(ViewSet):
            def list(self, request):
                return HttpResponse(seconds())

            @action(detail=False)
            @syncpool.deadline(30)
            def export(self, request):
                return HttpResponse(seconds())

        @syncpool.deadline(40)
        @api_view()
        def report(request):
            return HttpResponse(seconds())

        router = SimpleRouter()
        router.register("orders", Orders, "orders")
        urlpatterns += [*router.urls, path("report", report)]
        assert [wsgi(url)[1] for url in ("/orders/", "/orders/export/", "/report")] == ["2", "30", "40"]
    """
    apps = ["django.contrib.auth", "django.contrib.contenttypes"]
    run_django(REQUESTS + program, database(server, {"deadline": 2}), INSTALLED_APPS=apps)
