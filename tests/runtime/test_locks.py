import pytest

from ..helpers import run_python

pytestmark = pytest.mark.quick


@pytest.mark.posix("sends a POSIX signal")
def test_storm_of_real_signals_never_leaves_the_lock_held():
    program = """
        import signal
        from syncpool._runtime.locks import new_lock

        lock, armed, held = new_lock(), False, 0

        def strike(*args):
            global armed
            if armed:
                armed = False
                raise KeyboardInterrupt

        def spin():
            global armed
            armed = True
            while True:
                with lock:
                    pass

        signal.signal(signal.SIGALRM, strike)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        for _ in range(2000):
            try:
                spin()
            except KeyboardInterrupt:
                held += lock._is_owned()
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(held)
    """
    assert run_python(program) == "0\n"
