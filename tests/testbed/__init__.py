"""Real servers and faulty links for the tests, the benchmarks and the demo. Not part of the package."""

from .pair import Pair
from .pgbouncer import PgBouncer
from .pgpool import Pgpool
from .provision import new_local_server, new_server
from .relay import Relay
from .server import LocalServer, Server

__all__ = ["LocalServer", "Pair", "PgBouncer", "Pgpool", "Relay", "Server", "new_local_server", "new_server"]
