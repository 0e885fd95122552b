"""What this process's view does, and where its connections come from."""

import os

URL = os.environ["BENCH_URL"]
SOURCE = os.environ["BENCH_SOURCE"]
#: The name of a part, such as ``django-atomic-five``.
WORK = os.environ["BENCH_WORK"]
#: A worker serves one request at a time.
SIZE = 1
ATOMIC = "atomic" in WORK
QUERIES = 5 if WORK.endswith("five") else 1
#: psycopg_pool checks each connection and resets it, as in the other benchmarks.
SAFE = SOURCE.endswith("safe")
OURS = SOURCE.startswith("syncpool")
RESET_SESSION = not SOURCE.endswith("reset off")

#: The settings of docs/production.rst are on, and each request sets its tenant.
PRODUCTION = WORK.endswith("production")
TENANT = "acme"
LIMITS = {"statement_timeout": "30s", "idle_in_transaction_session_timeout": "30s"}
#: The same limits as startup options, which cost the peer nothing for each request.
BY_HAND = " ".join(f"-c {name}={value}" for name, value in LIMITS.items())
