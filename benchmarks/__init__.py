"""Speed beside other pools. Run with `make bench`."""
