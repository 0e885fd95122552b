"""Reading your own writes, and the stored format that carries them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from syncpool import Router
from syncpool._connect.positions import Position, end_of_last_record
from syncpool._routing import token

from ..helpers import run_python, until
from .conftest import login, reads_reach, served_by, write


def test_format_1_is_pinned():
    for text, position in [
        ("1.6953f1c2a07d3b4e.2.3000148", Position(0x6953F1C2A07D3B4E, 2, 0x3000148)),
        ("1.ffffffffffffffff.ffffffff.ffffffffffffffff", Position(-1, 2**32 - 1, 2**64 - 1)),
        ("1.0.0.0", Position(0, 0, 0)),
    ]:
        assert (token.read(text), token.write(position)) == (position, text)


@given(
    st.builds(
        Position, st.integers(-(2**63), 2**63 - 1), st.integers(0, 2**32 - 1), st.integers(0, 2**64 - 1)
    )
)
def test_any_position_survives_as_text_that_is_safe_in_a_cookie(position):
    text = token.write(position)
    assert re.fullmatch(r"[0-9a-f.]{7,44}", text)
    assert token.read(text) == position


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "not a token"),
        ("1.1.1.1\n", "not a token"),
        ("1.1.1.1'; drop table t", "not a token"),
        ("1.1.1.\u0661", "not a token"),
        ("2.1.1.1", "newer format"),
        ("1" * 10**6, "at most 100"),
        (b"1.1.1.1", "must be a str"),
    ],
    ids=range(7),
)
def test_bad_token_is_refused_before_any_connection(text, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Router("host=primary").replica(after=text)


def test_token_at_a_segment_boundary_is_reached_by_an_idle_replica(cluster, route):
    router = route()
    reads_reach(router, *cluster.standbys)

    def at_a_boundary():
        write(router)
        cluster.primary.sql("select pg_switch_wal()")
        return token.read(text := router.position()).lsn % 2**20 == 0 and text

    text = until(at_a_boundary)
    until(lambda: served_by(router, after=text) != cluster.primary.port)
    assert [end_of_last_record(8192 + n, 8192, 2**24) - 8192 for n in (24, 32, 40)] == [0, 32, 40]


def test_position_can_use_the_callers_connection(cluster, route):
    router = route(max_size=1)
    with router.primary() as conn:
        conn.execute("insert into t values (1)")
        conn.commit()
        text = router.position(conn)
    with router.replica(after=text) as conn:
        assert conn.execute("select id from t").fetchall() == [(1,)]
    reads_reach(router, *cluster.standbys)
    with router.replica(max_lag=60) as conn, pytest.raises(ValueError, match="connection to the primary"):
        router.position(conn)


PAIRS = """
import multiprocessing, sys, syncpool

router = syncpool.Router(sys.argv[1], sys.argv[2:], max_lag=60, timeout=60)

def reader(pipe):
    stale = on_replica = 0
    for number, token in iter(pipe.recv, None):
        with router.replica(after=token) as conn:
            sql = "select exists (select from t where id = %s), pg_is_in_recovery()"
            found, replica = conn.execute(sql, [number]).fetchone()
        stale, on_replica = stale + (not found), on_replica + replica
        pipe.send(None)
    pipe.send((stale, on_replica))

ours, theirs = multiprocessing.Pipe()
multiprocessing.get_context("fork").Process(target=reader, args=(theirs,), daemon=True).start()
theirs.close()
for number in range(10_000):
    with router.primary() as conn:
        if number % 10 == 0:
            conn.execute("set local synchronous_commit = off")
        conn.execute("insert into t values (%s)", [number])
    ours.send((number, router.position()))
    ours.recv()
ours.send(None)
print(*ours.recv())
"""


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_ten_thousand_reads_in_another_process_see_their_writes(cluster):
    cluster.primary.sql("create index on t (id)")
    cluster.standbys[0].alter(recovery_min_apply_delay="500ms")
    printed = run_python(PAIRS, *map(login, (cluster.primary, *cluster.standbys)), patience=550)
    stale, on_replicas = map(int, printed.split())
    print(f"replicas served {on_replicas / 100:.0f}%")
    assert stale == 0
    assert on_replicas > 0
