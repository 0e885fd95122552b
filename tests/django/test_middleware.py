"""A full pool gives a 503, and a streaming response holds no connection that it doesn't need."""

import pytest

from .helpers import STOCK, database, run_django


@pytest.mark.long
def test_overload_is_a_503_from_a_view_or_a_later_middleware(server):
    program = """
        import asyncio, logging
        from django.http import HttpResponse
        from django.test import AsyncClient
        from django.urls import path

        def querying(get_response):
            return lambda request: (request.path == "/early" and sql("select 1"), get_response(request))[1]

        logged = []
        handler = logging.Handler()
        handler.emit = lambda record: logged.append(record.getMessage())
        logging.getLogger("django.request").addHandler(handler)
        logging.getLogger("syncpool").addHandler(logging.NullHandler())
        urlpatterns.append(path("<int:n>", lambda request, n: HttpResponse(sql("select 1 / %s", [n]))))

        with connection.pool.connection(timeout=30):
            client = AsyncClient(raise_request_exception=False)
            paths = ("/1", "/early")
            for response in [*map(get, paths), *(asyncio.run(client.get(each)) for each in paths)]:
                assert (response.status_code, response["Retry-After"]) == (503, "1")
                assert response.content == b"Service Unavailable\\n"
        assert logged[0].startswith("Service Unavailable: /1: ") and "'default'" in logged[0], logged
        connection.settings_dict["OPTIONS"]["pool"] = True
        assert [get(path).status_code for path in ("/1", "/0")] == [200, 500]
    """
    run_django(
        program,
        database(server, {"max_size": 1, "timeout": 0.1}, ATOMIC_REQUESTS=True),
        MIDDLEWARE=["syncpool.django.middleware.OverloadMiddleware", "__main__.querying"],
    )


@pytest.mark.long
def test_a_stream_keeps_its_connection_only_for_an_open_iterator_or_transaction(server, table):
    program = """
        from django.core.handlers.wsgi import WSGIHandler
        from django.db import models
        from django.http import StreamingHttpResponse
        from django.urls import path
        from syncpool.django.middleware import release_connections

        class Row(models.Model):
            id = models.IntegerField(primary_key=True)
            class Meta:
                app_label, db_table = "rows", "t"

        def rows():
            return Row.objects.order_by("id").values_list("id", flat=True).iterator(chunk_size=1)

        def idle(request):
            return StreamingHttpResponse(range(Row.objects.count()))

        def started(request):
            next(rest := rows())
            return StreamingHttpResponse(rest)

        def events():
            for row in rows():
                release_connections()
                yield row
            with transaction.atomic():
                release_connections()
                yield Row.objects.count()
            release_connections()
            yield "end"

        urlpatterns += [path("idle", idle), path("started", started)]
        urlpatterns += [path("events", lambda request: StreamingHttpResponse(events()))]

        def chunks_and_loans(path):
            environ = {"REQUEST_METHOD": "GET", "PATH_INFO": path, "wsgi.input": io.BytesIO()}
            response = WSGIHandler()(environ, lambda *args: None)
            seen = [f"{chunk.decode()}:{connection.pool.metrics().in_use}" for chunk in response]
            response.close()
            return " ".join(seen)

        sql("insert into t values (1, 1), (2, 2), (3, 3)")
        assert chunks_and_loans("/idle") == "0:0 1:0 2:0"
        assert chunks_and_loans("/started") == "2:1 3:1"
        assert chunks_and_loans("/events") == "1:1 2:1 3:1 3:1 end:0"
    """
    run_django(program, database(server), MIDDLEWARE=["syncpool.django.middleware.StreamingMiddleware"])


@pytest.mark.long
def test_decorator_of_a_plain_pool_covers_a_stream_in_a_project_without_the_app(server):
    program = f"""
        import asyncio, syncpool
        from django.http import StreamingHttpResponse
        pool = syncpool.ConnectionPool({server.conninfo()!r})
        def body():
            yield pool.query("show app.tenant")[0][0]
        async def async_body():
            yield next(body())
        async def read(response):
            return [chunk async for chunk in response]
        view = pool.use_settings({{"app.tenant": 7}})(lambda make: StreamingHttpResponse(make()))
        print(list(view(body)), asyncio.run(read(view(async_body))))
    """
    assert run_django(program, database(server, ENGINE=STOCK)).strip() == "[b'7'] [b'7']"
