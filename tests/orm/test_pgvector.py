"""pgvector's real Python package under an engine. A text type stands in for the server's extension."""

import json
import textwrap

import pytest

from ..helpers import run_python

pytestmark = pytest.mark.slow

# A domain would not do: the server describes its values with the base type's oid.
STAND_IN = """
create type vector;
create function vector_in(cstring) returns vector language internal immutable strict as 'textin';
create function vector_out(vector) returns cstring language internal immutable strict as 'textout';
create type vector (input = vector_in, output = vector_out, like = text);
"""
LOANS = """
import json, logging, sqlalchemy

warnings, vectors = [], []
handler = logging.Handler(logging.WARNING)
handler.emit = lambda record: warnings.append(record.getMessage())
logging.getLogger("syncpool").addHandler(handler)
for _ in range(20):
    with engine.connect() as conn:
        vectors.append(conn.scalar(sqlalchemy.text("select '[1,2,3]'::vector")).to_list())
engine.dispose()
print(json.dumps([vectors, warnings]))
"""


@pytest.fixture
def warnings_of(server):
    """A function that reads a vector in 20 loans of a program's engine, and returns what was logged."""

    def run(program):
        printed = run_python(textwrap.dedent(program) + LOANS, DATABASE_URL=server.conninfo())
        vectors, warnings = json.loads(printed)
        assert vectors == [[1, 2, 3]] * 20
        return warnings

    server.sql(STAND_IN)
    yield run
    server.sql("drop type vector cascade")


@pytest.mark.parametrize("kind", ["url", "shared"])
def test_the_usual_listener_runs_once_and_works_for_every_loan(warnings_of, kind):
    make = {
        "url": 'sqlalchemy.create_engine("postgresql+syncpool://", connect_args={"conninfo": url})',
        "shared": "syncpool.sqlalchemy.create_engine(syncpool.ConnectionPool(url))",
    }
    program = f"""
        import logging, os, sqlalchemy, syncpool
        from pgvector.psycopg import register_vector

        url, calls = os.environ["DATABASE_URL"], []
        engine = {make[kind]}

        @sqlalchemy.event.listens_for(engine, "connect")
        def connect(conn, record):
            register_vector(conn)
            assert not calls
            calls.append(conn)
    """
    assert warnings_of(program) == []
