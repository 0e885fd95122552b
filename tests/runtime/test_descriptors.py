"""The pool acts on a descriptor only while that is still the connection's, with or without inodes."""

import os
import socket
import sys
from contextlib import ExitStack

import pytest

from syncpool._runtime import sockets
from syncpool._runtime.sockets import Socket

from ..helpers import AS_MACOS

pytestmark = pytest.mark.windows


@pytest.fixture(params=["native"] if sys.platform == "win32" else ["native", "as macOS"], autouse=True)
def system(request, monkeypatch):
    if request.param == "as macOS":
        monkeypatch.setattr(os, "fstat", os.fstat)  # so that these two are put back
        monkeypatch.setattr(sockets, "_KEEP_MODE", sockets._KEEP_MODE)
        exec(AS_MACOS, {})


@pytest.fixture
def connect():
    """Return both ends of a new TCP connection. All go to one listener, as a pool's do."""
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))

        def connect():
            near = stack.enter_context(socket.create_connection(listener.getsockname()))
            far = stack.enter_context(listener.accept()[0])
            near.setblocking(False)
            far.settimeout(30)
            return near, far

        yield connect


def reuse_number(connect):
    """Return a `Socket` that has been closed, and both ends of the connection that now has its number."""
    old, _ = connect()
    stale, number = Socket(old.fileno()), old.fileno()
    old.close()
    for _ in range(100):
        ends = connect()
        for near, far in (ends, ends[::-1]):
            if near.fileno() == number:
                far.settimeout(30)
                return stale, near, far
    raise AssertionError("the system never reused the number")


def test_own_socket_is_shut_and_its_descriptor_stays_open(connect):
    near, far = connect()
    Socket(near.fileno()).shut()
    assert far.recv(10) == b""
    assert near.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM


@pytest.mark.posix("is about fork")
def test_own_socket_is_detached_after_a_fork(connect):
    near, far = connect()
    Socket(near.fileno()).detach_after_fork()
    assert far.recv(10) == b""
    os.close(near.detach())


@pytest.mark.parametrize("action", [Socket.shut, Socket.detach_after_fork])
def test_connection_that_has_taken_over_the_number_is_left_alone(connect, action):
    stale, near, far = reuse_number(connect)
    action(stale)
    near.send(b"mine")
    assert far.recv(10) == b"mine"


@pytest.mark.posix("reads a POSIX flag")
def test_default_timeout_does_not_change_the_mode_of_a_socket_that_has_taken_over(connect):
    stale, near, _ = reuse_number(connect)
    near.setblocking(True)
    socket.setdefaulttimeout(5)
    try:
        stale.shut()
    finally:
        socket.setdefaulttimeout(None)
    assert os.get_blocking(near.fileno())


def test_socket_is_shut_when_it_cannot_be_duplicated(connect, monkeypatch):
    """Windows has no limit on descriptors that a test could lower, so the refusal is staged."""

    def refuse(fd):
        raise OSError(10024, "too many open sockets")

    near, far = connect()
    monkeypatch.setattr(sockets._socket, "dup", refuse)
    Socket(near.fileno()).shut()
    assert far.recv(10) == b""
