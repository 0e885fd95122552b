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
    "psycopg._cursor_base": "BaseCursor",
    "psycopg._preparing": "Prepare PrepareManager",
    "psycopg.abc": "Buffer PQGen",
    "psycopg.connection": "Lock",
    "psycopg.errors": "error_from_result",
    "psycopg.generators": "copy_end copy_from copy_to fetch notifies",
    "psycopg.waiting": "wait wait_poll Wait Ready DefaultSelector",
    "Connection": "lock wait _adapters _autocommit _begin_statement _notice_handlers _notifies_backlog "
    "_notify_handlers _num_transactions _pipeline _prepared _read_only _tpc",
    "Cursor": "_conn _pgconn _tx",
    "Pipeline": "result_queue _conn",
    "Prepare": "NO YES SHOULD",
    "PrepareManager": "prepare_threshold prepared_max _counts _names _to_flush",
    "PostgresQuery": "query types params",
    "Ready": "R",
    "Wait": "R W RW",
}

#: Methods that we call or override, or whose generators we know by name, with their first parameters.
METHODS = {
    "Connection._check_connection_ok": "self",
    "Connection._commit_gen": "self",
    "Connection._exec_command": "self command",
    "Connection._get_tx_start_command": "self",
    "Connection._notice_handler": "wself res",
    "Connection._notify_handler": "wself pgn",
    "Connection._rollback_gen": "self",
    "Connection._set_autocommit_gen": "self",
    "Connection._set_deferrable_gen": "self",
    "Connection._set_isolation_level_gen": "self",
    "Connection._set_read_only_gen": "self",
    "Connection._should_cancel": "self",
    "Connection._start_query": "self",
    "Connection._tpc_prepare_gen": "self",
    "Cursor._check_results": "self results",
    "Cursor._convert_query": "self query params",
    "Cursor._execute_gen": "self query params prepare binary",
    "Cursor._execute_send": "self query force_extended binary",
    "Cursor._executemany_gen_pipeline": "self query params_seq returning",
    "Cursor._get_prepared": "self pgq prepare",
    "Cursor._make_row_maker": "self",
    "Cursor._maybe_prepare_gen": "self pgq prepare binary",
    "Cursor._raise_for_result": "self result",
    "Cursor._send_prepare": "self name query",
    "Cursor._send_query_prepared": "self name pgq binary",
    "Cursor._set_results": "self results",
    "Cursor._start_copy_gen": "self statement params",
    "Cursor._start_query": "self query",
    "Cursor._stream_fetchone_gen": "self first",
    "Cursor._stream_send_gen": "self query params",
    "Copy._read_gen": "self",
    "Copy._read_row_gen": "self",
    "Pipeline._communicate_gen": "self",
    "Pipeline._enter_gen": "self",
    "Pipeline._exit_gen": "self",
    "Pipeline._fetch_gen": "self flush",
    "Pipeline._sync_gen": "self",
    "PrepareManager.get": "self query prepare",
    "PrepareManager.key": "query",
    "PrepareManager.maintain_gen": "self conn",
    "PrepareManager.maybe_add_to_cache": "self query prep name",
    "PrepareManager.validate": "self key prep name results",
    "ServerCursor._close_gen": "self",
    "Transaction._enter_gen": "self",
    "Transaction._exit_gen": "self exc_type exc_val",
}

#: What psycopg's own methods must go on using, or our override or our value would have no effect. Public
#: methods are left out, since tracers wrap them.
USES = {
    "BaseCursor.__init__": "AdaptersMap adapters",
    "BaseCursor._stream_fetchone_gen": "_make_row",
    "Connection.__del__": "_pool",
    "Connection._commit_gen": "_exec_command",
    "Connection._exec_command": "_check_connection_ok",
    "Connection._get_tx_start_command": "_begin_statement",
    "Connection._rollback_gen": "_exec_command",
    "Connection._start_query": "_autocommit _exec_command",
    "Cursor._execute_gen": "_convert_query _start_query maintain_gen",
    "Cursor._get_prepared": "_prepared get",
    "Cursor._maybe_prepare_gen": "_check_results maybe_add_to_cache",
    "Cursor._start_copy_gen": "_convert_query _start_query",
    "Cursor._start_query": "_start_query",
    "Cursor._stream_send_gen": "_convert_query _start_query",
    "PrepareManager.get": "key",
    "PrepareManager.maybe_add_to_cache": "key",
    "Transaction._commit_gen": "_exec_command",
    "Transaction._enter_gen": "_exec_command",
    "Transaction._rollback_gen": "_exec_command",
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
        if code is None or code.co_name != method.partition(".")[2]:
            yield f"{method} is missing"
        elif code.co_varnames[: code.co_argcount + code.co_kwonlyargcount][: len(wanted)] != wanted:
            yield f"{method} no longer takes ({', '.join(wanted)})"
    for method, names in USES.items():
        code = owners.code_of(method)
        for name in names.split():
            if code is None or name not in (*code.co_names, *code.co_consts):
                yield f"{method} no longer uses {name}"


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
        if owner == "Pipeline":
            return psycopg.Pipeline(self["Connection"])
        if owner == "PrepareManager":
            return self["psycopg._preparing"].PrepareManager()
        if owner == "PostgresQuery":
            return self["psycopg._queries"].PostgresQuery(psycopg.adapt.Transformer())
        if owner == "BaseCursor":
            return self["psycopg._cursor_base"].BaseCursor
        if owner == "Prepare":
            return self["psycopg._preparing"].Prepare
        return getattr(self["psycopg.waiting"] if owner in ("Ready", "Wait") else psycopg, owner)


def closed_pgconn() -> pq.abc.PGconn:
    """Return a libpq connection that is closed, and has never been open."""
    pgconn = pq.PGconn.connect_start(b"-")  # not a valid conninfo
    pgconn.finish()
    return pgconn
