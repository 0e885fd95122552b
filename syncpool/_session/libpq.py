"""The calls into libpq that go round psycopg, through ctypes. The pool works without them.

They can't be had without ctypes, or where we can't tell which libpq is psycopg's.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from psycopg import pq
from psycopg.pq.abc import PGconn


def _find(name: str, result: str, *arguments: str) -> Callable[..., Any] | None:
    """Return a function of the libpq of psycopg's C module, or None. Types go by their names in ctypes."""
    with suppress(ImportError, OSError, AttributeError, TypeError):
        import ctypes

        from .._runtime.libraries import linked_libpq

        library = linked_libpq(str(sys.modules[pq.PGconn.__module__].__file__))
        prototype = ctypes.CFUNCTYPE(*(getattr(ctypes, kind, None) for kind in (result, *arguments)))  # type: ignore[arg-type]
        return None if library is None else prototype((name, library))
    return None


_get_cancel = _find("PQgetCancel", "c_void_p", "c_void_p") if pq.__impl__ != "python" else None
_cancel = _get_cancel and _find("PQcancel", "c_int", "c_void_p", "c_void_p", "c_int")
_free_cancel = _get_cancel and _find("PQfreeCancel", "void", "c_void_p")


def blocking_cancel(pgconn: PGconn) -> Callable[[], object]:
    """Return a function that sends a cancel request, and waits for the server with the GIL released.

    It fails by raising, or with False. psycopg's C module would keep the GIL for as long as the server is
    frozen, and so stop every thread. Where there is no way round that module, no request is sent.
    """
    if pq.__impl__ == "python":
        return pgconn.get_cancel().cancel
    if not (_get_cancel and _cancel and _free_cancel and (request := _get_cancel(pgconn.pgconn_ptr))):
        return lambda: False
    cancel = _cancel

    def send() -> bool:
        import ctypes

        message = ctypes.create_string_buffer(256)
        return bool(cancel(request, message, len(message)))

    weakref.finalize(send, _free_cancel, request).atexit = False  # at exit a thread may still be sending it
    return send
