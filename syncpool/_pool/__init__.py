"""One pool's machinery: its locked state, checkouts, validation, connects and maintenance."""
