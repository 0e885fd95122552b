"""Finds out what stands between a new connection and its server, and refuses what isn't safe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ipaddress import ip_address
from typing import NamedTuple

import psycopg
from psycopg.pq.abc import PGconn, PGresult

from .._config.options import Route
from .._runtime import sockets
from .._session import protocol
from . import pgpool, poolers
from .hosting import Endpoint

#: The server's view of its client. `is_direct` takes the three values.
CLIENT = (
    "pg_catalog.host(pg_catalog.inet_client_addr()) as address, pg_catalog.inet_client_port() as port, "
    "pg_catalog.current_setting('port') as server_port"
)
_SESSION = b"select pg_catalog.pg_backend_pid(), pg_catalog.current_setting('role')"
_FACTS = _SESSION + b", " + CLIENT.encode()
#: Of a process on Linux. PgBouncer greets its clients with a random number, which is nearly always higher.
_HIGHEST_PID = 1 << 22
#: No privilege, no such function, no such setting, not supported.
_WITHHELD = ("42501", "42883", "42704", "0A000")

#: The proxies that have said that they aren't Pgpool, with the addresses that the server saw them at. That
#: answer is an error in the server's log, so each is asked only once. A Pgpool is asked every time.
_not_pgpool: dict[tuple[bytes, bytes, bytes], set[str]] = {}

Execute = Callable[[bytes], PGresult]


class SessionFacts(NamedTuple):
    """What the server says of a session. Behind a transaction pooler nothing is known."""

    #: The session's role, if it has one of its own.
    role: str | None = None
    backend_pid: int | None = None
    #: The `trial` that was given to `inspect` has run without an error.
    has_passed_trial: bool = False
    #: The server's client is this connection's own socket.
    is_direct: bool = False


def inspect(pgconn: PGconn, route: Route, execute: Execute, trial: bytes = b"") -> SessionFacts:
    """Return what the server says of a new session. Raises `ConnectionRejected` for an unsafe path.

    If the session is the client's own, the SQL in `trial` is tried in the same round trip, and rolled back.
    """
    endpoint = pgconn.host, pgconn.hostaddr, pgconn.port
    hosted = poolers.known_endpoint(pgconn)
    if hosted and hosted.pooler:
        poolers.check_mode(hosted, route.pooler)
    is_shared = route.shares_sessions  # then each query waits in the pooler's queue, so none is spare
    if is_shared and (hosted or endpoint in _not_pgpool):
        return SessionFacts()
    may_be_direct = 0 < pgconn.backend_pid <= _HIGHEST_PID  # any other pid shows a proxy by itself
    facts = _facts_after(trial, pgconn, execute) if trial and may_be_direct and not hosted else None
    has_passed_trial = facts is not None
    if facts is None and (may_be_direct or not is_shared):
        facts = _try(pgconn, execute, _FACTS, _WITHHELD)
    if facts is None and not is_shared:
        facts = execute(_SESSION)
    pid, role, *client = protocol.first_row(facts) if facts else ("", "none")
    has_own_session = pid == str(pgconn.backend_pid)
    seen_at = client[0] if client else ""

    is_proxied = not (has_own_session and client and is_direct(pgconn, client))
    if hosted:  # so it is no Pgpool
        has_own_session = has_own_session or is_own_session(hosted, execute)
    elif is_proxied and seen_at not in _not_pgpool.get(endpoint, ()):
        if nodes := _try(pgconn, execute, pgpool.QUESTION, ("42704", "42601", "0A000")):
            found = pgpool.describe(nodes, execute)
            has_own_session = has_own_session or pgpool.has_backend(pgconn.backend_pid, execute)
            if hazard := found.hazard(pgconn, is_first_hop=has_own_session):
                raise pgpool.refusal(hazard)
            if is_shared and found.splits_pipelines:
                raise pgpool.refusal_of_transaction_mode()
        else:
            _not_pgpool.setdefault(endpoint, set()).add(seen_at)
    if not route.has_pooler and not has_own_session:
        raise poolers.unannounced()
    if is_shared:
        return SessionFacts()
    return SessionFacts(None if role == "none" else role, int(pid), has_passed_trial, not is_proxied)


def is_own_session(hosted: Endpoint, execute: Execute) -> bool:
    """Return whether the server bears out that this hosted proxy gives each client a session to itself."""
    return bool(hosted.evidence) and protocol.first_row(execute(hosted.evidence)) == ["t"]


def is_direct(pgconn: PGconn, client: Sequence[str]) -> bool:
    """Return whether the server's client, as `CLIENT` describes it, is this connection's own socket."""
    address, port, server_port = client
    own = sockets.local_address(pgconn.socket)
    if not isinstance(own, tuple):  # a Unix socket has no address, but its name holds the port
        return not address and server_port.encode() == (pgconn.port or b"5432")
    return port == str(own[1]) and ip_address(address) == ip_address(own[0].partition("%")[0])


def _facts_after(trial: bytes, pgconn: PGconn, execute: Execute) -> PGresult | None:
    """Return the facts, or None if `trial` fails. On another client's session, a division stops it first."""
    guard = b"select 1 / (pg_catalog.pg_backend_pid() = %d)::int" % pgconn.backend_pid
    # With BEGIN this late, an error leaves no transaction open. The rollback still undoes what came before.
    try:
        return execute(b";".join([guard, trial, b"begin", b"rollback", _FACTS]))
    except psycopg.Error:
        if pgconn.transaction_status != protocol.IDLE:
            raise
        return None


def _try(pgconn: PGconn, execute: Execute, sql: bytes, refusals: tuple[str, ...]) -> PGresult | None:
    """Return the result of `sql`, or None if the server answers with one of `refusals`."""
    try:
        return execute(sql)
    except psycopg.Error as error:
        if error.sqlstate not in refusals or pgconn.transaction_status != protocol.IDLE:
            raise
        return None
