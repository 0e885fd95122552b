"""A request is one unit of work: its tenant, its limits and its commits follow every loan."""

import textwrap

import pytest

from tests.testbed import PgBouncer

from .helpers import database, run_django

pytestmark = pytest.mark.usefixtures("role", "table")
MIDDLEWARE = [f"syncpool.django.middleware.{name}Middleware" for name in ("Streaming", "Overload")]
SITE = """
import asyncio
import syncpool
from asgiref.sync import sync_to_async
from django.http import HttpResponse, StreamingHttpResponse
from django.test import AsyncClient, Client
from django.urls import path
def who():
    return sql("select current_user || '/' || coalesce(current_setting('app.tenant', true), '')")
def route(pattern):
    return lambda view: urlpatterns.append(path(pattern, view))
def body(response):
    return b"".join(response).decode()
def request(method, path):
    from django.core.handlers.wsgi import WSGIHandler
    environ = {"REQUEST_METHOD": method, "PATH_INFO": path.encode().decode("latin-1"), "HTTP_HOST": "a"}
    response = WSGIHandler()(environ | {"wsgi.input": io.BytesIO()}, lambda *args: None)
    response.body = body(response)
    response.close()
    return response
"""


def run(server, program, pool=None, **settings):
    settings = {"MIDDLEWARE": MIDDLEWARE, "ALLOWED_HOSTS": ["*"], "LOGGING_CONFIG": None, **settings}
    quiet = "import logging; logging.disable()\n"
    run_django(quiet + SITE + textwrap.dedent(program), database(server, pool), **settings)


@pytest.mark.parametrize("pooler", [None, "transaction"])
def test_tenant_holds_through_the_stream_and_the_error_page_and_reaches_no_other_request(server, pooler):
    program = """
        @route("<int:tenant>/<how>")
        def view(request, tenant, how):
            who()
            if tenant:
                connection.use_settings({"role": "visitor", "app.tenant": tenant})
            with connection.use_settings({"app.tenant": "inner"}):
                assert who().endswith("/inner")
            if how == "error":
                with transaction.atomic():
                    sql("select 1 / 0")
            return StreamingHttpResponse(who() for _ in "x") if how == "stream" else HttpResponse(who())

        def handler500(request):
            return HttpResponse(who())

        for how in ("plain", "stream", "error"):
            assert [request("GET", f"/{n}/{how}").body for n in (7, 0)] == ["visitor/7", "postgres/"], how
    """
    with PgBouncer(server, default_pool_size=1) as bouncer:
        server.sql("alter role postgres set timezone = 'UTC'")
        try:
            port = {"pooler": pooler}
            entry = database(server, port, **({"PORT": bouncer.port} if pooler else {}))
            source = "import logging; logging.disable()\n" + SITE + textwrap.dedent(program)
            run_django(source, entry, MIDDLEWARE=MIDDLEWARE, ALLOWED_HOSTS=["*"])
        finally:
            server.sql("alter role postgres reset timezone")


def test_requests_that_interleave_under_asgi_keep_their_own_tenants(server):
    program = """
        @route("<int:tenant>")
        async def view(request, tenant):
            connection.use_settings({"app.tenant": tenant})
            async def rows():
                for _ in "xy":
                    await asyncio.sleep(0)
                    yield await sync_to_async(who)()
            return StreamingHttpResponse(rows())

        async def fetch(tenant):
            response = await AsyncClient().get(f"/{tenant}")
            return b"".join([part async for part in response.streaming_content]).decode()

        async def main():
            return await asyncio.gather(*map(fetch, range(4))), await sync_to_async(who)()

        assert asyncio.run(main()) == ([f"postgres/{n}" * 2 for n in range(4)], "postgres/")
    """
    run(server, program)


def test_stream_keeps_what_the_views_sql_has_set(server):
    program = """
        sql("create or replace function become(id int) returns text language sql "
            "as $$ select set_config('app.tenant', id::text, false) $$")

        @route("<statement>")
        def view(request, statement):
            sql(statement)
            return StreamingHttpResponse(f"{connection.pool.metrics().in_use} {who()}" for _ in "x")

        assert request("GET", "/set role visitor").body == "1 visitor/"
        assert request("GET", "/select become(7)").body == "1 postgres/7"
        assert request("GET", "/select 1").body == "0 postgres/"
    """
    run(server, program)


def test_outside_a_request_settings_need_a_block(server):
    program = """
        with connection.use_settings({"app.tenant": 7}):
            close_old_connections()
            assert who() == "postgres/7"
        assert connection.use_settings({"app.tenant": 8})(who)() == "postgres/8"
        connection.use_settings({"app.tenant": 9})
        assert "needs a `with`" in str(error_of(who))
        assert "TIME_ZONE" in str(error_of(connection.use_settings, {"TimeZone": "Asia/Tokyo"}))
        assert who() == "postgres/"
    """
    run(server, program)


@pytest.mark.long
def test_worker_keeps_its_lock_between_jobs_or_hears_of_its_loss(server):
    program = """
        sql("select pg_advisory_lock(42); set role visitor; set app.tenant = 7")
        close_old_connections()
        assert who() == "postgres/"
        assert sql("select pg_advisory_unlock(42)")
        close_old_connections()
        assert connection.pool.metrics().in_use == 0
        pid = sql("select pg_backend_pid() from pg_advisory_lock(42)")
        connection.pool.query("select pg_terminate_backend(%s, 30000)", [pid])
        assert "advisory lock" in str(error_of(close_old_connections))
        assert sql("select 1") == 1
    """
    run(server, program)


def test_retry_is_invited_only_where_it_is_safe(server):
    program = """
        def late():
            with syncpool.deadline(0):
                sql("select 1")

        @route("<statement>")
        def view(request, statement):
            with transaction.atomic():
                sql(statement)
                transaction.on_commit(late)

        cases = [("GET", "/select 1"), ("POST", "/select 1"), ("PUT", "/delete from t")]
        answers = [(each.status_code, each.get("Retry-After")) for each in (request(*case) for case in cases)]
        assert answers == [(503, "1"), (503, None), (500, None)], answers
    """
    run(server, program)


def test_limit_matches_the_path_and_errors_show_only_the_route(server):
    program = """
        import contextvars

        @route("relatórios/<token>")
        def view(request, token):
            sql("select 1")
            second = contextvars.copy_context().run
            return HttpResponse(str(in_thread(second, error_of, connection.pool.getconn, 0.05)()))

        message = request("GET", "/relatórios/s3cret").body
        assert "GET /relatórios/<token>" in message and "* /relatórios/*" in message, message
        assert "s3cret" not in message
    """
    run(server, program, {"label_limits": {"* /relatórios/*": 1}})


def test_first_request_of_a_project_with_no_models_has_its_deadline(server):
    program = """
        @route("")
        def view(request):
            return HttpResponse(type(error_of(sql, "select pg_sleep(60)").__cause__).__name__)

        assert "syncpool.django.base" not in sys.modules
        assert request("GET", "/").body in ("DeadlineExceeded", "PoolTimeout")
        from syncpool._runtime import deadlines, scope
        assert deadlines.current_limit() is scope.current_scope() is None
    """
    run(server, program, {"deadline": 0.2}, MIDDLEWARE=[])


def test_command_settings_reach_the_threads_of_a_command(server):
    program = """
        from django.core.management import BaseCommand, call_command

        def timeout():
            try:
                return sql("show statement_timeout")
            finally:
                connection.close()

        class Worker(BaseCommand):
            def handle(self, **options):
                assert in_thread(timeout)() == "0"

        assert in_thread(timeout)() == "5s"
        call_command(Worker())
        assert in_thread(timeout)() == "5s"
    """
    run(
        server,
        program,
        {"settings": {"statement_timeout": "5s"}, "command_settings": {"statement_timeout": 0}},
    )


def test_block_around_a_view_reaches_its_stream_and_one_that_is_not_entered_reaches_nothing(server):
    program = """
        def tenants(get_response):
            def middleware(request):
                first, second = (connection.use_settings({"role": name}) for name in ("none", "visitor"))
                with first:
                    pass
                with second:
                    return get_response(request)
            return middleware

        @route("")
        @connection.use_settings({"app.tenant": 7})
        def view(request):
            return StreamingHttpResponse(who() for _ in "x")

        route("plain")(lambda request: StreamingHttpResponse(who() for _ in "x"))
        assert [request("GET", path).body for path in ("/", "/plain")] == ["visitor/7", "visitor/"]
    """
    run(server, program, MIDDLEWARE=["__main__.tenants"])


def test_what_an_atomic_request_sets_reaches_its_stream_and_its_error_page(server):
    program = """
        from django.http import Http404
        connection.settings_dict["ATOMIC_REQUESTS"] = True

        @route("<how>")
        def view(request, how):
            sql("set local role visitor")
            if how == "missing":
                raise Http404
            return StreamingHttpResponse(who() for _ in "x") if how == "stream" else sql("select 1 / 0")

        handler404 = lambda request, exception: HttpResponse(who())
        handler500 = lambda request: HttpResponse(str(error_of(who)))
        assert [request("GET", path).body for path in ("/stream", "/missing")] == ["visitor/"] * 2
        assert "use_settings()" in request("GET", "/failure").body
    """
    run(server, program)


@pytest.mark.long
def test_error_page_under_asgi_uses_the_views_connection_and_returns_it(server):
    program = """
        from asgiref.testing import ApplicationCommunicator
        from django.core.handlers.asgi import ASGIHandler
        from django.http import Http404
        handler404 = lambda request, exception: HttpResponse(who())
        handler500 = lambda request: HttpResponse(who())

        @route("<how>")
        def view(request, how):
            sql("set app.tenant = 7")
            raise Http404 if how == "missing" else KeyError

        async def fetch(path):
            client = ApplicationCommunicator(ASGIHandler(), {"type": "http", "method": "GET", "path": path})
            await client.send_input({"type": "http.request"})
            _, page = await client.receive_output(30), await client.receive_output(30)
            await client.wait(30)
            return page["body"]

        pages = [asyncio.run(fetch(path)) for path in ("/missing", "/broken", "/no/route")]
        assert pages == [b"postgres/7", b"postgres/7", b"postgres/"], pages
        assert connection.pool.metrics().in_use == 0
    """
    run(server, program, {"max_size": 1, "timeout": 5}, MIDDLEWARE=[])


RECEIVER = """
        from django.db.backends.signals import connection_created

        def prepare(connection, **kwargs):
            sql("set search_path = common; set app.region = north")

        connection_created.connect(prepare)
        state = lambda: sql("select current_setting('search_path') || '/' || current_setting('app.region')")
"""


@pytest.mark.long
def test_use_settings_prevails_over_a_receiver_whose_settings_then_come_back(server):
    program = """
        @route("<when>")
        def view(request, when):
            if when == "late":
                sql("select 1")
            with connection.use_settings({"search_path": "acme"}):
                inside = state()
            return HttpResponse(f"{inside} {state()}")

        answers = [request("GET", when).body for when in ("/early", "/late")]
        assert answers == ["acme/north common/north"] * 2, answers
    """
    run(server, RECEIVER + program)


def test_worker_that_keeps_its_lock_keeps_a_receivers_settings(server):
    program = """
        sql("select pg_advisory_lock(42); set search_path = acme; set app.region = south")
        close_old_connections()
        assert state() == "common/north", state()
        assert sql("select pg_advisory_unlock(42)")
    """
    run(server, RECEIVER + program)


@pytest.mark.long
def test_async_job_hears_that_its_settings_need_a_block(server):
    program = """
        async def job():
            connection.use_settings({"app.tenant": 9})
            return await sync_to_async(error_of)(who), await sync_to_async(who)()

        error, after = asyncio.run(job())
        assert "needs a `with`" in str(error) and after == "postgres/"
    """
    run(server, program)


def test_block_that_one_thread_is_about_to_enter_reaches_no_other_thread_of_the_request(server):
    program = """
        from concurrent.futures import ThreadPoolExecutor
        from contextvars import copy_context

        @route("")
        def view(request):
            with ThreadPoolExecutor(1) as executor:
                context = copy_context()
                def in_thread(*call):
                    return executor.submit(context.run, *call).result()

                connection.use_settings({"app.tenant": 1})
                seen = [in_thread(who)]
                block = in_thread(connection.use_settings, {"app.tenant": 2})  # its `with` has yet to enter
                seen.append(who())
                in_thread(block.__enter__)
                seen += [in_thread(who), who()]
                in_thread(block.__exit__)
            return HttpResponse(" ".join(seen))

        assert request("GET", "/").body == "postgres/1 postgres/1 postgres/2 postgres/1"
    """
    run(server, program)


@pytest.mark.long
def test_settings_whose_result_is_kept_hold_for_the_view_and_its_stream(server):
    program = """
        def middleware(get_response):
            def call(request):
                request.kept = connection.use_settings({"app.tenant": 7})
                return get_response(request)
            return call

        @route("")
        async def view(request):
            first = await sync_to_async(who)()
            return StreamingHttpResponse(f"{first} {who()}" for _ in "x")

        async def under_asgi():
            return await sync_to_async(body)(await AsyncClient().get("/"))

        assert request("GET", "/").body == asyncio.run(under_asgi()) == "postgres/7 postgres/7"
    """
    run(server, program, MIDDLEWARE=["__main__.middleware"])


def test_tasks_of_one_request_each_keep_the_tenant_that_they_have_set(server):
    program = """
        async def report(tenant):
            connection.use_settings({"app.tenant": tenant})
            await asyncio.sleep(0)
            return await sync_to_async(who)()

        async def in_block():
            with connection.use_settings({"app.tenant": "block"}):
                await asyncio.sleep(0)
                return await sync_to_async(who)()

        @route("")
        async def view(request):
            connection.use_settings({"app.tenant": "own"})
            seen = await asyncio.gather(in_block(), report(1), report(2))
            seen.append(await sync_to_async(who)())
            return StreamingHttpResponse(" ".join([*seen, who()]) for _ in "x")

        right = " ".join(f"postgres/{each}" for each in ("block", 1, 2, "own", "own"))
        assert request("GET", "/").body == right
        assert in_thread(body, Client().get("/"))() == right  # a server may stream on another thread
    """
    run(server, program, MIDDLEWARE=[])


def test_thread_keeps_the_tenant_with_which_it_began_and_a_task_can_set_the_requests(server):
    program = """
        from contextvars import copy_context

        @route("loop")
        def loop(request):
            contexts = []
            for tenant in range(3):
                connection.use_settings({"app.tenant": tenant})
                contexts.append(copy_context())
            return HttpResponse(" ".join(in_thread(each.run, who)() for each in contexts))

        async def log_in():
            connection.use_settings({"app.tenant": 7})

        @route("task")
        async def task(request):
            connection.use_settings({"role": "visitor"})
            await asyncio.create_task(log_in())
            return HttpResponse(await sync_to_async(who)())

        assert request("GET", "/loop").body == "postgres/0 postgres/1 postgres/2"
        assert request("GET", "/task").body == "visitor/7"
    """
    run(server, program)


def test_thread_that_serves_two_requests_takes_no_tenant_from_one_to_the_other(server):
    program = """
        from concurrent.futures import ThreadPoolExecutor
        from contextvars import copy_context

        @route("first")
        def first(request):
            connection.use_settings({"app.tenant": 1})
            own = executor.submit(copy_context().run, who).result()
            return HttpResponse(f"{own} {in_thread(get, '/second')().content.decode()}")

        route("second")(lambda request: HttpResponse(executor.submit(who).result()))
        with ThreadPoolExecutor(1) as executor:
            assert request("GET", "/first").body == "postgres/1 postgres/"
    """
    run(server, program, ALLOWED_HOSTS=["*"])


def test_block_covers_a_late_template_and_a_commit_hook_and_a_request_covers_its_file(server):
    program = """
        import pickle
        from django.http import FileResponse
        from django.template.response import SimpleTemplateResponse
        connection.settings_dict["ATOMIC_REQUESTS"] = True
        seen = []

        class Page(SimpleTemplateResponse):
            rendered_content = property(lambda self: who())

        class Report:
            def __init__(self):
                self.parts = (who().encode() for _ in "x")

            def read(self, size):
                return next(self.parts, b"")

        @route("page")
        @connection.use_settings({"role": "visitor"})
        @connection.use_settings({"app.tenant": 7})
        def page(request):
            transaction.on_commit(lambda: seen.append(who()))
            response = Page("none")
            response.add_post_render_callback(lambda done: pickle.dumps(done) and None)  # as a cache does
            return response

        @route("file")
        def file(request):
            connection.use_settings({"app.tenant": 8})
            return FileResponse(Report())

        route("plain")(lambda request: FileResponse(open(sys.executable, "rb")))
        assert (request("GET", "/page").body, seen) == ("visitor/7", ["visitor/7"])
        assert request("GET", "/file").body == "postgres/8"
        assert get("/plain").file_to_stream is not None  # so the server can use sendfile()
    """
    run(server, program)


def test_commit_hook_takes_only_the_settings_of_its_blocks(server):
    program = """
        from django.test import TestCase

        def hook():
            sql("insert into t values (current_setting('app.tenant')::int)")

        with transaction.atomic(), connection.pool.lock("job"), connection.use_settings({"app.tenant": 7}):
            with TestCase.captureOnCommitCallbacks() as captured:
                transaction.on_commit(hook)
        assert captured == [hook] and captured[0].__qualname__ == "hook"
        assert sql("select id from t") == 7
    """
    run(server, program)


@pytest.mark.long
def test_decorator_covers_a_template_that_is_rendered_by_a_coroutine(server):
    program = """
        from django.template.response import SimpleTemplateResponse

        class Page(SimpleTemplateResponse):
            async def render(self):
                return HttpResponse(await sync_to_async(who)())

        route("")(connection.use_settings({"app.tenant": 7})(lambda request: Page("none")))
        assert asyncio.run(AsyncClient().get("/")).content == b"postgres/7"
    """
    run(server, program)


@pytest.mark.long
@pytest.mark.parametrize("job", ["in_transaction", "with_own_lock"])
def test_worker_hears_of_a_lock_that_is_lost_during_a_job(server, job):
    program = """
        def lose():
            connection.pool.query("select pg_terminate_backend(%s, 30000)", [pid])

        def in_transaction():
            error_of(transaction.atomic(lambda: (lose(), sql("select 1"))))

        def with_own_lock():
            sql("select pg_advisory_lock(2)")
            sql("select pg_advisory_unlock(2)")
            lose()

        pid = sql("select pg_backend_pid() from pg_advisory_lock(1)")
        close_old_connections()
        JOB()
        assert "advisory lock" in str(error_of(close_old_connections))
        close_old_connections()
        sql("select pg_advisory_lock(1)")
        pid = sql("select pg_backend_pid() from pg_advisory_lock(2)")
        sql("select pg_advisory_unlock_all()")
        JOB()
        close_old_connections()
    """
    run(server, program.replace("JOB", job))


@pytest.mark.long
def test_worker_keeps_a_held_cursor_when_another_is_closed(server):
    program = """
        with connection.chunked_cursor() as outer:
            outer.execute("select 7")
            with connection.chunked_cursor() as inner:
                inner.execute("select 8")
            close_old_connections()
            assert outer.fetchone() == (7,)
        close_old_connections()
        assert connection.pool.metrics().in_use == 0
    """
    run(server, program)


def test_atomic_raises_its_commits_own_error_and_borrows_nothing_after_a_loss(server):
    program = """
        sql("create or replace function die() returns trigger language plpgsql as "
            "$$ begin perform pg_terminate_backend(pg_backend_pid()), pg_sleep(30); return null; end $$")
        sql("create constraint trigger die after insert on t initially deferred "
            "for each row execute function die()")
        hooks = []

        @transaction.atomic
        def write():
            sql("insert into t values (1)")
            transaction.on_commit(lambda: hooks.append(1))

        assert isinstance(error_of(write).__cause__, syncpool.CommitOutcomeUnknown)
        assert connection.connection is None  # a checkout could fail, and say that nothing was run
        with transaction.atomic():
            sql("drop function die cascade")
        assert connection.get_autocommit() and not hooks
    """
    run(server, program)


@pytest.mark.parametrize("around", ["call", "middleware", "decorator"])
def test_generator_that_the_view_has_started_keeps_its_block(server, around):
    program = f"""
        import itertools

        def as_visitor():
            return connection.use_settings({{"role": "visitor", "app.tenant": "outer"}})

        def middleware(get_response):
            def respond(request):
                if {around == "call"}:
                    as_visitor()
                if {around != "middleware"}:
                    return get_response(request)
                with as_visitor():
                    return get_response(request)
            return respond

        def rows():
            with connection.use_settings({{"app.tenant": "inner"}}):
                yield who() + " "
                yield who() + " "
            yield who()

        def view(request):
            body = rows()
            return StreamingHttpResponse(itertools.chain([next(body)], body))

        async def fetch():
            response = await AsyncClient().get("/")
            return await sync_to_async(body)(response.streaming_content)

        route("")(as_visitor()(view) if {around == "decorator"} else view)
        assert request("GET", "/").body == asyncio.run(fetch()) == "visitor/inner visitor/inner visitor/outer"
        assert who() == "postgres/"
    """
    run(server, program, MIDDLEWARE=[*MIDDLEWARE, "__main__.middleware"])
