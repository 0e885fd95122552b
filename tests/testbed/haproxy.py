"""A throwaway HAProxy that sends each new connection to the leader of a Patroni cluster."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from .patroni import Patroni
from .ports import free_port
from .programs import program
from .service import Service

_CONFIGURATION = """\
global
    maxconn 200
listen primary
    bind 127.0.0.1:{port}
    mode tcp
    timeout connect 4s
    timeout client 30m
    timeout server 30m
    timeout check 2s
    option httpchk GET /primary
    default-server inter 500ms fall 2 rise 1 {on_down}
"""


@contextmanager
def haproxy(cluster: Patroni, *, shutdown_sessions: bool) -> Iterator[str]:
    """Yield a conninfo. Without `shutdown_sessions`, open connections stay on a leader that has failed."""
    port = free_port()
    on_down = "on-marked-down shutdown-sessions" if shutdown_sessions else ""
    with tempfile.NamedTemporaryFile("w", prefix="syncpool-", suffix=".cfg") as file:
        file.write(_CONFIGURATION.format(port=port, on_down=on_down))
        for member in cluster.members:
            file.write(f"    server {member.name} {member.host}:{member.port} check port {member.api_port}\n")
        file.flush()
        with Service([program("haproxy", "haproxy"), "-db", "-f", file.name], port=port):
            yield cluster.conninfo(host="127.0.0.1", port=port)
