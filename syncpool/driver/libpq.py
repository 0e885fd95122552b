"""Sends a pipeline's Sync with the GIL released.

psycopg keeps it for that call, though not for its other sends. If the kernel then runs something else on that
core, such as a local server that the send has woken, all of the process's threads stand still.
"""

from __future__ import annotations

import ctypes
import sys

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGconn

# The symbol is looked up through psycopg's own module, and so in the very libpq that it uses.
_module = sys.modules[pq.PGconn.__module__]
_library = _module.impl.pq if pq.__impl__ == "python" else ctypes.CDLL(_module.__file__)
_sync = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("PQpipelineSync", _library))


def sync(pgconn: PGconn) -> None:
    if not _sync(pgconn.pgconn_ptr):  # that of a closed connection is None, which libpq refuses
        raise psycopg.OperationalError(f"sending failed: {pgconn.get_error_message()}")
