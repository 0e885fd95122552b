"""One-query applications for the web benchmark. The environment says how each gets its connections."""
