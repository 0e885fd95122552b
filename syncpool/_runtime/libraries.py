"""Finds functions in the libpq that an extension module is linked with."""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path


def linked_libpq(module_file: str) -> ctypes.CDLL | None:
    """Return a handle to the module's libpq, or None if we can't be sure of getting that very one.

    To pass one libpq's connection to another would crash the process.
    """
    if sys.platform == "win32":
        # A module's handle doesn't reach the libraries that it uses. A wheel keeps those in a folder beside
        # its package, under names that are unique.
        bundled = list(Path(module_file).parent.with_suffix(".libs").glob("libpq*.dll"))
        return ctypes.CDLL(str(bundled[0])) if len(bundled) == 1 else None
    else:
        # One that the program has loaded globally takes the place of the module's own.
        own, loaded = ctypes.CDLL(module_file), getattr(ctypes.CDLL(None), "PQstatus", None)
        addresses = {ctypes.cast(each, ctypes.c_void_p).value for each in (own.PQstatus, loaded) if each}
        return own if len(addresses) == 1 else None
