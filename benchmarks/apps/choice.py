"""Where this process's connections come from."""

import os

from ..contenders import _reset as reset

URL = os.environ["BENCH_URL"]
SOURCE = os.environ["BENCH_SOURCE"]
SIZE = int(os.environ["BENCH_SIZE"])
#: psycopg_pool checks each connection and resets it, as in the other benchmarks.
SAFE = SOURCE.endswith("safe")
OURS = SOURCE.startswith("syncpool")
RESET_SESSION = not SOURCE.endswith("no reset")

__all__ = ["OURS", "RESET_SESSION", "SAFE", "SIZE", "SOURCE", "URL", "reset"]
