"""Where this process's connections come from."""

import os

from ..contenders import _reset as reset

URL = os.environ["BENCH_URL"]
SOURCE = os.environ["BENCH_SOURCE"]
SIZE = int(os.environ["BENCH_SIZE"])
#: psycopg_pool checks each connection and resets it, as in the other benchmarks.
SAFE = SOURCE.endswith("safe")

__all__ = ["SAFE", "SIZE", "SOURCE", "URL", "reset"]
