"""A threaded workload on a real server, and a report of what the pool did with it."""
