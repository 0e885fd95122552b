"""Real servers and faulty links for the tests, the benchmarks and the demo. Not part of the package."""

from .provision import new_server
from .relay import Relay
from .server import LocalServer, Server

__all__ = ["LocalServer", "Relay", "Server", "new_server"]
