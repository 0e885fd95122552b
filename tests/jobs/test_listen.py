"""`pool.listen()`: notifications on a connection that is kept up."""

import os
import signal
import threading

import psutil
import psycopg
import pytest

import syncpool
from syncpool._jobs import listener as listening
from syncpool._runtime import threads
from tests.testbed import PgBouncer

from ..helpers import PATIENCE, backends, in_thread, run_python, stopped, terminate, until


def is_reading(listener):
    """Return whether another thread is waiting for a notification."""
    if is_free := listener._reading.acquire(blocking=False):
        listener._reading.release()
    return not is_free


def notify(server, payload, channel="jobs"):
    server.sql("select pg_notify(%s, %s)", [channel, payload])


def payloads(listener, count=1):
    return [note.payload for note in listener.notifies(timeout=PATIENCE, stop_after=count)]


def test_notifies_reads_as_psycopgs_does_on_a_connection_of_its_own(pool, server):
    odd = 'Jöbs"; drop table t; --'
    with pool.listen("jobs", odd) as listener, pool.connection() as conn:
        assert list(listener.notifies(timeout=0)) == list(listener.notifies(timeout=0.05)) == []
        for channel, payload in (("jobs", "a"), ("JOBS", "unheard"), (odd, "ü"), ("jobs", "c")):
            conn.execute("select pg_notify(%s, %s)", [channel, payload])
        conn.commit()
        pid = conn.info.backend_pid
        assert list(listener.notifies(stop_after=2)) == [("jobs", "a", pid), (odd, "ü", pid)]
        assert until(lambda: list(listener.notifies(timeout=0))) == [psycopg.Notify("jobs", "c", pid)]
    assert list(listener.notifies()) == []


@pytest.mark.parametrize("channels", [(), ("",), ("ü" * 32,), ("a\0",), (["jobs"],), (7,)])
def test_a_bad_channel_is_refused(pool, channels):
    with pytest.raises((TypeError, ValueError), match="channel"):
        pool.listen(*channels)


@pytest.mark.parametrize("fault", ["terminate", "restart", "silence"])
def test_on_reconnect_runs_once_it_is_listening_again(make_pool, server, relay, monkeypatch, fault):
    monkeypatch.setattr(listening, "PING_AFTER", 0.05)
    pool, calls = make_pool(relay.conninfo), []
    with pool.listen("jobs", on_reconnect=lambda: calls.append(notify(server, "caught up"))) as listener:
        assert (list(listener.notifies(timeout=0.3)), calls) == ([], [])
        if fault == "terminate":
            terminate(server, *backends(server))
        elif fault == "restart":
            with stopped(server):
                assert list(listener.notifies(timeout=0.3)) == []
        else:
            relay.freeze()
        assert (payloads(listener), len(calls)) == (["caught up"], 1)
        relay.thaw()


def test_on_reconnect_that_raises_is_called_again(pool, server):
    results = iter([lambda: 1 / 0, lambda: notify(server, "caught up")])
    with pool.listen("jobs", on_reconnect=lambda: next(results)()) as listener:
        terminate(server, *backends(server))
        with pytest.raises(ZeroDivisionError):
            payloads(listener)
        assert payloads(listener) == ["caught up"]


def test_it_follows_the_primary_even_if_the_old_one_stays_up(pair):
    with syncpool.FailoverPool(pair.conninfo(), check_interval=0.1) as pool:
        with pool.listen("jobs", on_reconnect=lambda: notify(pair.primary, "moved")) as listener:
            pair.promote()
            assert payloads(listener) == ["moved"]


@pytest.mark.parametrize("state", ["listening", "connecting"])
def test_close_ends_a_reader_on_another_thread(make_pool, server, relay, state):
    # The connect must not end the wait by timing out.
    listener = make_pool(server.conninfo(port=relay.port, connect_timeout=2 * PATIENCE)).listen("jobs")
    if state == "connecting":
        relay.hang_new = True
        listener._link.disconnect()
    reader = in_thread(lambda: list(listener.notifies()))
    until(lambda: is_reading(listener) and len(relay.links) == 1 + relay.hang_new)
    listener.close()
    assert reader() == []
    relay.hang_new = False
    relay.thaw()


@pytest.mark.parametrize("closes", [False, True])
def test_a_signal_ends_the_wait(pool, server, closes):
    def handler(*args):
        if not closes:
            raise KeyboardInterrupt
        listener.close()

    previous, main = signal.signal(signal.SIGUSR1, handler), threading.get_ident()
    try:
        with pool.listen("jobs") as listener:
            sender = in_thread(
                lambda: until(lambda: is_reading(listener)) and signal.pthread_kill(main, signal.SIGUSR1)
            )
            if closes:
                assert list(listener.notifies()) == []
            else:
                with pytest.raises(KeyboardInterrupt):
                    list(listener.notifies())
            sender()
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.long
def test_a_slow_reader_leaves_the_backlog_with_the_server_and_misses_nothing(pool, server):
    count, memory = 20_000, psutil.Process(os.getpid()).memory_info
    with pool.listen("jobs", on_reconnect=pytest.fail) as listener:
        before = memory().rss
        flood = "select count(pg_notify('jobs', rpad(n::text, 7000))) from generate_series(1, %s) n"
        server.sql(flood, [count])
        for _ in range(20):
            until(lambda: next(listener.notifies(timeout=0), None))
        assert memory().rss - before < count * 7000 / 4
        last = sum(1 for _ in listener.notifies(timeout=PATIENCE, stop_after=count - 20))
        assert last == count - 20


def test_behind_a_transaction_pooler_it_needs_a_direct_address(make_pool, server):
    with PgBouncer(server) as bouncer, make_pool(bouncer.conninfo(), pooler="transaction") as pool:
        with pytest.raises(ValueError, match="direct address"):
            pool.listen("jobs")
        with pytest.raises(syncpool.ConnectionRejected, match="pooler"):
            pool.listen("jobs", conninfo=f"host={bouncer.host} port={bouncer.port}")
        with pool.listen("jobs", conninfo=f"host={server.host} port={server.port}") as listener:
            pool.query("notify jobs, 'through the pooler'")
            assert payloads(listener) == ["through the pooler"]


def test_a_refused_login_or_a_closed_pool_reaches_the_reader(make_pool, server, role):
    pool = make_pool(server.conninfo(user=role, password="sesame"))
    with pool.listen("jobs") as listener:
        server.sql(f"alter role {role} password 'changed'")
        terminate(server, *backends(server))
        with pytest.raises(syncpool.ConnectionRejected):
            payloads(listener)
        pool.close()
        with pytest.raises(syncpool.PoolClosed):
            payloads(listener)


def test_a_deadline_ends_the_wait_with_an_error_and_the_listener_goes_on(pool, server):
    with pool.listen("jobs", on_reconnect=pytest.fail) as listener:
        with syncpool.deadline(0.05), pytest.raises(syncpool.DeadlineExceeded):
            list(listener.notifies())
        notify(server, "later")
        assert payloads(listener) == ["later"]


def test_a_closed_pool_reaches_a_reader_that_has_a_direct_address(pool, server):
    with pool.listen("jobs", conninfo=f"host={server.host} port={server.port}") as listener:
        pool.close()
        with pytest.raises(syncpool.PoolClosed):
            list(listener.notifies(timeout=0))


def test_an_interrupt_as_a_connect_starts_does_not_stop_the_next_read(pool, server, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with pool.listen("jobs", on_reconnect=lambda: notify(server, "caught up")) as listener:
        listener._link.disconnect()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(threads, "start_or_call", interrupt)
            payloads(listener)
        assert payloads(listener) == ["caught up"]


def test_a_forked_child_listens_for_itself(server, pool_class):
    program = """
        import os, sys, warnings, syncpool
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        pool = getattr(syncpool, sys.argv[2])(sys.argv[1])
        with pool.listen("jobs", on_reconnect=lambda: pool.query("notify jobs, 'hello'")) as listener:
            if child := os.fork():
                os.waitpid(child, 0)
            print(*[note.payload for note in listener.notifies(stop_after=1)], flush=True)
    """
    assert run_python(program, server.conninfo(), pool_class.__name__) == "hello\n" * 2


def test_a_gevent_child_does_not_carry_on_its_parents_reconnect(server, pool_class):
    program = """
        from gevent import monkey; monkey.patch_all()
        import os, sys, time, syncpool
        from syncpool._jobs import link
        from tests.helpers import until
        link.backoff = lambda failures: 0.2
        with getattr(syncpool, sys.argv[2])(sys.argv[1]).listen("jobs") as listener:
            own, open_spare = listener._link, listener._link.pool.source.open_spare
            own.pool.source.open_spare = lambda attempt: print("connect", flush=True) or open_spare(attempt)
            own.disconnect()
            own._failures = 1
            own.connect(0)
            if not (child := os.fork()):
                time.sleep(0.3)  # the hub wakes the earlier sleeper first
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            until(lambda: own.connect(0))
    """
    assert run_python(program, server.conninfo(), pool_class.__name__) == "connect\n"
