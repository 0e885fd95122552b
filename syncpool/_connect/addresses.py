"""Takes a target apart into the servers that it names, and aims it at one of them."""

from __future__ import annotations

import socket
from typing import NamedTuple

import psycopg
from psycopg.pq.abc import PGconn

from ..errors import one_line
from .target import Target


class Address(NamedTuple):
    """One entry of a host list, or one of the IP addresses that its name stands for."""

    host: str
    ip: str
    port: str

    def __str__(self) -> str:
        via = f" ({self.ip})" if self.host and self.ip not in ("", self.host) else ""
        return one_line(f"{self.host or self.ip or 'the local socket'}:{self.port}{via}")

    @property
    def needs_lookup(self) -> bool:
        return bool(self.host) and not self.ip and not self.host.startswith(("/", "@"))

    def comes_from(self, entry: Address) -> bool:
        """Return whether this is `entry`, or an address that its name was resolved to."""
        return self == entry or (entry.needs_lookup and self._replace(ip="") == entry)


def entries(target: Target) -> list[Address]:
    """Return the entries of the target's host list, with no name looked up."""
    hosts, ips, ports = (target.effective.get(key, "").split(",") for key in ("host", "hostaddr", "port"))
    size = max(len(hosts), len(ips))
    if len(ports) not in (1, size) or any(len(part) != size and part != [""] for part in (hosts, ips)):
        raise ValueError("the lists in host, hostaddr and port must be as long as one another")
    columns = (part * size if len(part) == 1 else part for part in (hosts, ips, ports))
    return [
        Address(host.strip(), ip.strip(), port.strip() or "5432")
        for host, ip, port in zip(*columns, strict=True)
    ] + [Address(*address) for address in target.also]


def reached(pgconn: PGconn) -> Address:
    """Return the address that a connection was made to."""
    return Address(pgconn.host.decode(), pgconn.hostaddr.decode(), pgconn.port.decode())


def check_wants_primary(target: Target) -> None:
    """Raise `ValueError` if `target_session_attrs` asks for a standby."""
    wanted = target.effective.get("target_session_attrs", "any")
    if wanted not in ("any", "primary", "read-write"):
        raise ValueError(
            f"target_session_attrs is {wanted!r:.40}, and a FailoverPool uses only the primary: drop it, or "
            "use a ConnectionPool"
        )


def look_up(entry: Address) -> list[Address]:
    """Return the host's addresses. May block for as long as the resolver does."""
    try:
        answers = socket.getaddrinfo(
            entry.host, entry.port, proto=socket.IPPROTO_TCP, type=socket.SOCK_STREAM
        )
    except (OSError, UnicodeError) as error:
        raise psycopg.OperationalError(f"failed to resolve host {entry.host!r}: {error}") from None
    return list(dict.fromkeys(entry._replace(ip=str(answer[4][0])) for answer in answers))


def aimed(target: Target, address: Address) -> Target:
    """Return a target for this address alone. It keeps the name, for TLS and the password file."""
    pin = {"host": address.host, "hostaddr": address.ip, "port": address.port, "target_session_attrs": "any"}
    return Target(target.conninfo, target.kwargs | pin, target.effective | pin, origin=target.origin)
