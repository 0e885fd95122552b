"""Every name that this package takes from psycopg and that psycopg doesn't document, and the check for them.

A release can rename any of these. Where we call one, that fails loudly, but only once the call is reached.
Where we override or assign one, it would fail in silence.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

import psycopg
from psycopg import pq

#: What must exist, by owner: a module, or an instance of the class with that name.
ATTRIBUTES = {
    "psycopg._preparing": "Prepare PrepareManager",
    "psycopg.connection": "Lock",
    "psycopg.errors": "error_from_result",
    "psycopg.waiting": "wait wait_poll Wait DefaultSelector",
    "Connection": "lock wait _autocommit _num_transactions _pipeline _prepared",
    "Cursor": "_tx",
    "Pipeline": "result_queue",
    "Prepare": "NO YES",
    "PostgresQuery": "query types params",
    "Transaction": "pgconn",
    "handler": "func",
}

#: Methods that we call or override, with their first parameters.
METHODS = {
    "Connection._exec_command": "self command",
    "Connection._get_tx_start_command": "self",
    "Connection._start_query": "self",
    "Cursor._check_results": "self results",
    "Cursor._convert_query": "self query params",
    "Cursor._execute_send": "self query force_extended binary",
    "Cursor._get_prepared": "self pgq prepare",
    "Cursor._maybe_prepare_gen": "self pgq prepare binary",
    "Cursor._send_query_prepared": "self name pgq binary",
    "Cursor._set_results": "self results",
    "Cursor._stream_fetchone_gen": "self first",
    "Pipeline._exit_gen": "self",
    "Pipeline._sync_gen": "self",
    "PrepareManager.get": "self query prepare",
    "PrepareManager.key": "query",
    "PrepareManager.maybe_add_to_cache": "self query prep name",
    "PrepareManager.validate": "self key prep name results",
}

#: Names that some other method of these classes must go on using, or our override would have no effect.
USES = {
    "Connection": "_exec_command _pool",
    "Cursor": "_check_results _convert_query _execute_send _maybe_prepare_gen _start_query get",
    "Pipeline": "_exit_gen _sync_gen",
    "PrepareManager": "key",
    "Transaction": "_exec_command",
}

#: Used only if they are there.
OPTIONAL = "wait_c wait_connect wait_connect_gen find_libpq_full_path"


def find_changes() -> Iterator[str]:
    """Yield a sentence for each name that the installed psycopg doesn't have in the form that we need."""
    owners = _Owners()
    for owner, names in ATTRIBUTES.items():
        for name in names.split():
            if not hasattr(owners[owner], name):
                yield f"{owner}.{name} is missing"
    for method, parameters in METHODS.items():
        code, wanted = owners.code_of(method), tuple(parameters.split())
        if code is None:
            yield f"{method} is missing"
        elif code.co_varnames[: code.co_argcount + code.co_kwonlyargcount][: len(wanted)] != wanted:
            yield f"{method} no longer takes ({', '.join(wanted)})"
    for owner, names in USES.items():
        cls = owners[owner] if isinstance(owners[owner], type) else type(owners[owner])
        codes = [getattr(each, "__code__", None) for base in cls.__mro__ for each in vars(base).values()]
        used = {
            name for code in codes if code for name in (*code.co_names, *code.co_consts) if type(name) is str
        }
        for name in sorted({*names.split()} - used):
            yield f"{owner} no longer uses {name}"


class _Owners(dict[str, Any]):
    """Finds each owner when it is first asked for. One that can't be found is None, and so has no names."""

    def __missing__(self, owner: str) -> Any:
        try:
            self[owner] = self._find(owner)
        except (ImportError, AttributeError, TypeError):
            self[owner] = None
        return self[owner]

    def code_of(self, method: str) -> Any:
        owner, _, name = method.partition(".")
        return getattr(getattr(self[owner], name, None), "__code__", None)

    def _find(self, owner: str) -> Any:
        if "." in owner:
            return importlib.import_module(owner)
        if owner == "Connection":
            return psycopg.Connection(closed_pgconn())
        if owner in ("Pipeline", "Transaction"):
            return getattr(psycopg, owner)(self["Connection"])
        if owner == "handler":
            return self["Connection"].pgconn.notice_handler
        if owner == "PrepareManager":
            return self["psycopg._preparing"].PrepareManager()
        if owner == "PostgresQuery":
            return self["psycopg._queries"].PostgresQuery(psycopg.adapt.Transformer())
        if owner == "Prepare":
            return self["psycopg._preparing"].Prepare
        return getattr(psycopg, owner)


def closed_pgconn() -> pq.abc.PGconn:
    """Return a libpq connection that is closed, and has never been open."""
    pgconn = pq.PGconn.connect_start(b"-")  # not a valid conninfo
    pgconn.finish()
    return pgconn
