"""Django behind PgBouncer, whose one server session every client shares in turn."""

import psycopg

from tests.testbed import PgBouncer

from ..helpers import one
from .helpers import database, run_django


def test_session_mode_keeps_the_zone_and_the_role(server, role):
    program = """
        for _ in range(2):
            assert sql("select current_user || ' ' || current_setting('timezone')") == "visitor Asia/Tokyo"
            sql("set timezone = 'UTC'; reset role")
            connection.close()
    """
    with PgBouncer(server, "session") as bouncer:
        pool = {"pooler": "session", "max_size": 1}
        run_django(
            program, database(server, pool, {"assume_role": role}, PORT=bouncer.port, TIME_ZONE="Asia/Tokyo")
        )


def test_transaction_mode_leaves_nothing_on_the_session(server, role):
    program = """
        import logging
        from django.contrib.contenttypes.models import ContentType
        from django.core.management import call_command
        call_command("migrate", verbosity=0)
        ContentType.objects.create(app_label="a", model="b")

        def state():
            rows = ContentType.objects.iterator(chunk_size=1)
            next(rows)
            return sql("show statement_timeout"), sql("select count(*) from pg_cursors where name <> ''")

        assert transaction.atomic(state)() == ("5s", 1)
        assert state() == ("5s", 0)
        sql("drop table django_content_type, django_migrations")

        assert "SET timezone = 'Asia/Tokyo'" in str(error_of(sql, "select 1", None, "zoned"))
        assert connections["zoned"].pool.metrics().in_use == 0
        assert sql("select current_user", None, "acting") == "visitor"
        logging.getLogger("syncpool").addHandler(logging.NullHandler())
        assert "pooler" in str(error_of(sql, "select 1", None, "unaware"))
        connections["unaware"].close_pool()
    """
    server.sql("alter role postgres set timezone = 'Etc/UTC'")
    try:
        with PgBouncer(server, default_pool_size=1) as bouncer:
            pool = {"pooler": "transaction", "settings": {"statement_timeout": "5s"}}
            others = {
                "zoned": database(server, pool, PORT=bouncer.port, TIME_ZONE="Asia/Tokyo"),
                "acting": database(server, pool, {"assume_role": "visitor"}, PORT=bouncer.port),
                "unaware": database(server, PORT=bouncer.port),
            }
            default = database(server, pool, PORT=bouncer.port)
            run_django(program, default, others, INSTALLED_APPS=["django.contrib.contenttypes"])
            with psycopg.connect(bouncer.conninfo()) as conn:
                assert (one(conn, "show statement_timeout"), one(conn, "show timezone")) == ("0", "Etc/UTC")
    finally:
        server.sql("alter role postgres reset timezone")
