"""A ledger in several gunicorn workers, under seeded random faults. See benchmarks/README.rst."""
