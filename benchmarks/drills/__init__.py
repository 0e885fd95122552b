"""Faults, run on syncpool and on its peers. benchmarks/README.rst has the method."""
