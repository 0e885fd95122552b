"""The applications of the web benchmarks. The environment says what each does, and on which pool."""
