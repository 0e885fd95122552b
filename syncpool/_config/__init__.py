"""Options: their checks, and how they are read from text, a conninfo and the environment."""
